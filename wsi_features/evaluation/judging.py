"""A study's predictions, judged against its labels."""

from __future__ import annotations

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from wsi_features.evaluation.statistics.confounding import robustness_index, site_alone
from wsi_features.evaluation.statistics.intervals import CROSS_VALIDATION_FACTORS, Estimate, Score, Scorer
from wsi_features.evaluation.statistics.metrics import CHANCE, MAIN, TITLES
from wsi_features.evaluation.statistics.recognition import Neighbourhood, Recognition
from wsi_features.evaluation.statistics.survival import GroupComparison, compare_groups
from wsi_features.training.predictions import Arm, Predictions


class Subgroup(NamedTuple):
    name: str
    patients: int
    estimate: Estimate | None


class Evaluation:
    """Each arm's metrics, the best arm first, and the checks that a reviewer asks for."""

    def __init__(self, predictions: Predictions, warn: Callable[[str], None]) -> None:
        self.predictions = predictions
        self.study = study = predictions.study
        self.main = MAIN[study.target.task]
        self.arms = self.predictions.arms
        self.scores: dict[Arm, dict[str, Score]] = {arm: {} for arm in self.predictions.arms}
        self.metrics: dict[Arm, dict[str, Estimate]] = {arm: {} for arm in self.predictions.arms}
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
            for title, groups in [*study.sites.items(), *study.subgroups.items()]:
                self._score_subgroups(title, groups[study.labelled])

    def _score(self) -> None:
        study, main, labelled = self.study, self.main, self.study.labelled
        scorer = Scorer(
            study.target, self._patients, self._folds, self._seed, is_cross_validated=study.is_cross_validated
        )
        for arm in self.predictions.arms:
            self.scores[arm] = scorer.scores(arm.predictions[:, labelled], arm.calls(study.target)[:, labelled])
            self.metrics[arm] = {name: scorer.estimate(name, score) for name, score in self.scores[arm].items()}
        if main not in self.scores[self.predictions.arms[0]]:
            where = "In every fold, the" if study.is_cross_validated else "The"
            remedy = " Use fewer folds." if study.is_cross_validated else ""
            self._warn(f"{where} scored patients all have one outcome, so there is no {TITLES[main]}.{remedy}")
            return
        self.arms = sorted(self.predictions.arms, key=lambda arm: -self.scores[arm][main].value)
        folds = self.scores[self.predictions.arms[0]][main].folds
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
            for arm in self.predictions.arms:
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
        for encoder, bags in {arm.encoder: arm.bags for arm in self.predictions.arms if arm.bags}.items():
            nearby = Neighbourhood(bags.means[study.labelled], self._patients)
            if recognised := nearby.recognition(sites, sites != "unknown"):
                self.recognition[encoder, title] = recognised
        if target.classes:
            first = np.unique(self._patients, return_index=True)[1]  # a patient's other slides would be its neighbours
            for encoder, bags in {arm.encoder: arm.bags for arm in self.predictions.arms if arm.bags}.items():
                means = bags.means[study.labelled[first]]
                self.robustness[encoder, title] = robustness_index(means, target.values[first], sites[first])

    def is_held_out(self, title: str) -> bool:
        """Whether no model was tested on a site that it was trained on."""
        sites = self.study.sites[title]
        return bool(self.study.folds) and len(set(zip(sites, self.study.fold_numbers[0], strict=True))) == len(
            set(sites)
        )

    def _score_subgroups(self, title: str, groups: np.ndarray) -> None:
        study = self.study
        self.subgroups |= {(arm, title): [] for arm in self.predictions.arms}
        for name in np.unique(groups[study.is_scored]).tolist():
            rows = np.flatnonzero((groups == name) & study.is_scored)
            scorer = Scorer(
                study.target.of(rows),
                self._patients[rows],
                self._folds[:, rows],
                self._seed,
                is_cross_validated=study.is_cross_validated,
            )
            for arm in self.predictions.arms:
                score = scorer.main(arm.predictions[:, study.labelled[rows]])
                estimate = scorer.estimate(self.main, score) if score else None
                self.subgroups[arm, title].append(Subgroup(name, len(set(self._patients[rows])), estimate))
