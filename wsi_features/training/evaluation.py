"""A study's predictions, judged against its labels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from wsi_features.errors import RunError
from wsi_features.options.learning import Design, Question
from wsi_features.tables.labels import read_column
from wsi_features.training.bags import FeatureBags
from wsi_features.training.cases import Cases
from wsi_features.training.folds import Folds
from wsi_features.training.model_folder import ModelFolder
from wsi_features.training.statistics.confounding import robustness_index, site_alone
from wsi_features.training.statistics.intervals import CROSS_VALIDATION_FACTORS, NOT_TESTED, Estimate, Score, Scorer
from wsi_features.training.statistics.metrics import CHANCE, MAIN, TITLES
from wsi_features.training.statistics.recognition import Neighbourhood, Recognition
from wsi_features.training.statistics.survival import GroupComparison, compare_groups
from wsi_features.training.targets import Target
from wsi_features.training.trained import NO_ENCODER

_MOST_NUMBERED_GROUPS = 10


@dataclass(eq=False, kw_only=True)
class Arm:
    """One model on one set of features. Its arrays are by repeat and bag, with NaN where a bag is not tested."""

    record: Mapping[str, Any]
    bags: FeatureBags | None
    predictions: np.ndarray  # the classes' probabilities, or one number
    thresholds: np.ndarray
    is_older: bool = False  # an earlier release trained some of its folds
    distances: np.ndarray | None = None  # by bag, from the training slides; over 1 is unlike them

    @property
    def encoder(self) -> str:
        return self.record["encoder"]

    @property
    def model(self) -> str:
        return self.record["model"]

    @property
    def name(self) -> str:
        return self.model if self.encoder == NO_ENCODER else f"{self.encoder}, {self.model}"

    @property
    def is_high_risk(self) -> np.ndarray:
        return self.predictions[..., 0] > self.thresholds

    def is_unlike(self, bag: int) -> bool:
        return self.distances is not None and bool(self.distances[bag] > 1)

    def calls(self, target: Target) -> np.ndarray:
        return np.array([target.calls(*own) for own in zip(self.predictions, self.thresholds, strict=True)])


@dataclass(eq=False, kw_only=True)
class Study:
    """What `train` or `predict` has found. Only a training has `folds` and `design`."""

    folder: ModelFolder
    question: Question
    cases: Cases
    labelled: np.ndarray  # the bags that `target` is of
    target: Target
    folds: Folds | None = None
    design: Design | None = None
    sites: dict[str, np.ndarray]
    subgroups: Sequence[str]
    arms: list[Arm]
    device: str = "cpu"

    @cached_property
    def fold_numbers(self) -> np.ndarray:
        """Return each bag's fold in each repeat, or NOT_TESTED."""
        return self.folds.numbers if self.folds else np.zeros((1, len(self.cases)), int)

    @property
    def is_cross_validated(self) -> bool:
        return bool(self.fold_numbers.max() > 0)

    @property
    def is_scored(self) -> np.ndarray:
        """Whether each labelled bag is tested."""
        return self.fold_numbers[0, self.labelled] != NOT_TESTED


class Subgroup(NamedTuple):
    name: str
    patients: int
    estimate: Estimate | None


class Evaluation:
    """Each arm's metrics, the best arm first, and the checks that a reviewer asks for."""

    def __init__(self, study: Study, warn: Callable[[str], None]) -> None:
        self.study, self.main = study, MAIN[study.target.task]
        self.arms = study.arms
        self.scores: dict[Arm, dict[str, Score]] = {arm: {} for arm in study.arms}
        self.metrics: dict[Arm, dict[str, Estimate]] = {arm: {} for arm in study.arms}
        self.differences: list[tuple[Arm, Arm, Estimate]] = []
        self.site_scores: dict[str, Estimate] = {}
        self.robustness: dict[tuple[str, str], float | None] = {}  # by encoder and column
        self.recognition: dict[tuple[str, str], Recognition] = {}  # likewise
        self.subgroups: dict[tuple[Arm, str], list[Subgroup]] = {}
        self.risk_groups: dict[Arm, GroupComparison] = {}
        self._warn = warn
        self._seed = study.design.seed if study.design else 0
        self._folds = study.fold_numbers[:, study.labelled]
        self._patients = np.unique(study.cases.patients[study.labelled], return_inverse=True)[1]
        if len(study.labelled):
            self._score()
            for title, sites in study.sites.items():
                self._judge_site(title, sites[study.labelled])
            for title, groups in [*study.sites.items(), *self._subgroup_columns()]:
                self._score_subgroups(title, groups[study.labelled])

    def _score(self) -> None:
        study, main, labelled = self.study, self.main, self.study.labelled
        scorer = Scorer(
            study.target, self._patients, self._folds, self._seed, is_cross_validated=study.is_cross_validated
        )
        for arm in study.arms:
            self.scores[arm] = scorer.scores(arm.predictions[:, labelled], arm.calls(study.target)[:, labelled])
            self.metrics[arm] = {name: scorer.estimate(name, score) for name, score in self.scores[arm].items()}
        if main not in self.scores[study.arms[0]]:
            where = "In every fold, the" if study.is_cross_validated else "The"
            remedy = " Use fewer folds." if study.is_cross_validated else ""
            self._warn(f"{where} scored patients all have one outcome, so there is no {TITLES[main]}.{remedy}")
            return
        self.arms = sorted(study.arms, key=lambda arm: -self.scores[arm][main].value)
        folds = self.scores[study.arms[0]][main].folds
        if unscored := folds.count(None):
            self._warn(
                f"In {unscored} of {len(folds)} folds all patients have one outcome. Those folds have no "
                f"{TITLES[main]}, and are left out of its mean."
            )
        for first, second in combinations(self.arms, 2):
            self.differences.append(
                (first, second, scorer.difference(self.scores[first][main], self.scores[second][main]))
            )
        if study.target.task == "survival" and not study.cases.per_slide:
            scored, factor = study.is_scored, CROSS_VALIDATION_FACTORS["survival"] if study.is_cross_validated else 1
            for arm in study.arms:
                if found := compare_groups(study.target.of(scored), arm.is_high_risk[0, labelled][scored], factor):
                    self.risk_groups[arm] = found

    def _judge_site(self, title: str, sites: np.ndarray) -> None:
        study, target = self.study, self.study.target
        if found := site_alone(target, self._patients, sites, self._seed):
            self.site_scores[title] = found
        if found and found.low > CHANCE[self.main]:
            remedy = "" if self.is_held_out(title) or not study.folds else f" Test that with --hold-out-by {title}."
            self._warn(
                f"The {title} alone predicts {study.question.name}, with {TITLES[self.main]} {found}, so a model may "
                f"be learning the {title}.{remedy}"
            )
        for encoder, bags in {arm.encoder: arm.bags for arm in study.arms if arm.bags}.items():
            nearby = Neighbourhood(bags.means[study.labelled], self._patients)
            if recognised := nearby.recognition(sites, sites != "unknown"):
                self.recognition[encoder, title] = recognised
        if target.classes:
            first = np.unique(self._patients, return_index=True)[1]  # a patient's other slides would be its neighbours
            for encoder, bags in {arm.encoder: arm.bags for arm in study.arms if arm.bags}.items():
                means = bags.means[study.labelled[first]]
                self.robustness[encoder, title] = robustness_index(means, target.values[first], sites[first])

    def is_held_out(self, title: str) -> bool:
        """Whether no model was tested on a site that it was trained on."""
        sites = self.study.sites[title]
        return bool(self.study.folds) and len(set(zip(sites, self.study.fold_numbers[0], strict=True))) == len(
            set(sites)
        )

    def _subgroup_columns(self) -> Iterator[tuple[str, np.ndarray]]:
        """Name each bag's group in each column of --subgroup. Many numbers are split at their median."""
        cases = self.study.cases
        for title in map(cases.table.title, self.study.subgroups):
            cells = {str(bag): " + ".join(own) for bag, own in enumerate(cases.column(title))}
            with suppress(RunError):  # an unclear column is taken as text
                labels = read_column(title, cells)
                if not labels.classes and len(set(labels.values.values())) > _MOST_NUMBERED_GROUPS:
                    median = np.median(list(labels.values.values()))
                    cells |= {
                        bag: f"{'over' if value > median else 'up to'} {median:g}"
                        for bag, value in labels.values.items()
                    }
            yield title, np.array([cell or "unknown" for cell in cells.values()])

    def _score_subgroups(self, title: str, groups: np.ndarray) -> None:
        study = self.study
        self.subgroups |= {(arm, title): [] for arm in study.arms}
        for name in np.unique(groups[study.is_scored]).tolist():
            rows = np.flatnonzero((groups == name) & study.is_scored)
            scorer = Scorer(
                study.target.of(rows),
                self._patients[rows],
                self._folds[:, rows],
                self._seed,
                is_cross_validated=study.is_cross_validated,
            )
            for arm in study.arms:
                score = scorer.main(arm.predictions[:, study.labelled[rows]])
                estimate = scorer.estimate(self.main, score) if score else None
                self.subgroups[arm, title].append(Subgroup(name, len(set(self._patients[rows])), estimate))
