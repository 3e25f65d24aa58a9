"""A table of predictions, judged against its labels. Every number of a result comes from here."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from wsi_features.evaluation.effects import Effect, effects_of
from wsi_features.evaluation.flow import Flow
from wsi_features.evaluation.horizon import horizon_of
from wsi_features.evaluation.learning_curve import LearningCurve, learning_curves
from wsi_features.evaluation.prediction_table import prediction_table
from wsi_features.evaluation.referral import call_warnings, judge_calls
from wsi_features.evaluation.scored import NO_COVARIATE, NO_LABEL, NOT_IN_ALL, ModelResult, scored_cases
from wsi_features.evaluation.statistics.confounding import robustness_index, site_alone
from wsi_features.evaluation.statistics.intervals import CROSS_VALIDATION_FACTORS, Estimate, Score, Scorer
from wsi_features.evaluation.statistics.metrics import MAIN, TITLES
from wsi_features.evaluation.statistics.recognition import Neighbourhood, Recognition
from wsi_features.evaluation.statistics.survival import GroupComparison, compare_groups
from wsi_features.evaluation.table_one import TableOne, table_one
from wsi_features.tables.cells import some
from wsi_features.tables.groups import in_order
from wsi_features.training.model_folder import ModelFolder
from wsi_features.training.predictions import ModelPredictions, Predictions
from wsi_features.training.site_effects import UNKNOWN, are_held_out, predicting_sites, still_mixed

Warn = Callable[[str], None]
_FEWEST_OF_AN_OUTCOME = 3
_FEWEST_NUMBERS = 10
_UNPAIRED = {
    NOT_IN_ALL: "Not every model has an answer for {} in every repeat.",
    NO_COVARIATE: "The clinical models have no answer for {}, for lack of a covariate.",
}


class Subgroup(NamedTuple):
    name: str
    patients: int  # those that the estimate rests on; without one, all in the group
    estimate: Estimate | None
    in_group: int
    reason: str = ""  # why there is no estimate: "one outcome" or "too few patients"
    events: int = 0  # the patients in the group with an event, or of the positive class
    new_sites: Subgroup | None = None  # the same group with the sites held out


class Evaluation:
    """Each model's metrics, the best model first, and the checks that a reviewer asks for.

    The numbers come from the table alone. The `predictions` of `train` or `predict` add the flow of patients, and the
    checks that need features. The module `curves` has what the figures show.
    """

    def __init__(self, table: pd.DataFrame, root: Path, warn: Warn, predictions: Predictions | None = None) -> None:
        self.table = table
        self.folder = ModelFolder(root)
        self.predictions = predictions
        self.study = predictions.study if predictions else None
        self.scored = scored_cases(table)
        self.target = self.scored.target
        self.name = "survival" if self.target.task == "survival" else "label"
        if self.study:
            self.name = self.study.question.name
        self.main = MAIN[self.target.task]
        self.models = list(self.scored.models)
        self.scores: dict[ModelResult, dict[str, Score]] = {model: {} for model in self.models}
        self.metrics: dict[ModelResult, dict[str, Estimate]] = {model: {} for model in self.models}
        self.differences: list[tuple[ModelResult, ModelResult, Estimate]] = []
        self.held_out_site: str | None = None  # the title of the sites that were also held out
        self.new_site_scores: dict[ModelResult, dict[str, Score]] = {}
        self.new_site_metrics: dict[ModelResult, dict[str, Estimate]] = {}
        self.falls: dict[ModelResult, Estimate] = {}  # the main metric minus that at new sites
        self.predicting_sites: list[str] = []  # the titles of the sites that predict the outcome
        self.site_scores: dict[str, Estimate] = {}
        self.robustness: dict[tuple[str, str], float | None] = {}  # by encoder and column
        self.recognition: dict[tuple[str, str], Recognition] = {}  # likewise
        self.subgroups: dict[tuple[ModelResult, str], list[Subgroup]] = {}
        self.risk_groups: dict[ModelResult, GroupComparison] = {}
        self.effects: dict[ModelResult, list[Effect]] = {}
        self.learning_curves: dict[ModelResult, LearningCurve] = {}
        self._warn = warn
        self._patients = self.scored.patients
        self.horizon = horizon_of(self.scored, self.study.question if self.study else None, warn)
        self._warn_of_unpaired()
        self.calls = judge_calls(table, self.scored)  # under --max-error
        for text in call_warnings(self.calls, self.study.held_out_site if self.study else None):
            warn(text)
        if len(self._patients):
            self._score()
            self.effects = effects_of(self.scored, table, warn)
            if self.effects and root and self.folder.has_other_effects:
                warn(f"{self.folder.effects} is not as we wrote it, so it stays. Move it, and run this again for ours.")
            self.predicting_sites = self._predicting_sites()
            for title, sites in self.scored.sites.items():
                self._judge_site(title, sites)
                self._judge_features(title, sites)
            for title, groups in (self.scored.sites | self.scored.subgroups).items():
                self._score_subgroups(title, groups)

    @classmethod
    def of(cls, predictions: Predictions, warn: Warn, table: pd.DataFrame | None = None) -> Evaluation:
        """Evaluate what `train` or `predict` has found. A `table` may hold earlier answers too."""
        table = prediction_table(predictions) if table is None else table
        return cls(table, predictions.study.folder.root, warn, predictions)

    @property
    def is_cross_validated(self) -> bool:
        return any(model.is_cross_validated for model in self.models)

    @property
    def patient_count(self) -> int:
        """Count the patients who are scored."""
        return len(set(self.scored.case_ids))

    @property
    def flow(self) -> Flow:
        """Count the patients from those listed to those scored."""
        scored = set(self.scored.case_ids)
        reasons = {item.case_id: item.reason for item in self.scored.unscored if item.case_id not in scored}
        steps = Counter(reasons.values())
        in_table = self.table["case_id"].nunique()
        study = self.study
        if not study:
            return Flow(listed=in_table, left_out=steps, scored=len(scored))
        cases = study.cases
        left_out = cases.flow()
        unscored = {step: count for step, count in steps.items() if step != NO_LABEL}
        flow = Flow(listed=cases.listed, left_out=left_out, unscored=unscored, scored=len(scored))
        if not study.folds:
            answered = set(self.table["case_id"])
            unanswered = set(cases.patients) - answered
            if unanswered:  # only a clinical model was asked for
                left_out = left_out | {NO_COVARIATE: len(unanswered)}
            earlier = answered - set(cases.patients)
            return replace(flow, left_out=left_out, answered_earlier=len(earlier), predicted=in_table)
        if study.folds.is_fixed:
            training = set(cases.patients[study.folds.with_role("train")])
            validation = set(cases.patients[study.folds.with_role("val")])
            return replace(flow, training=len(training), validation=len(validation))
        return flow

    @cached_property
    def table_one(self) -> TableOne:
        return table_one(self.table, self.scored, self.study, self.name)

    def whole_group(self, model: ModelResult) -> Subgroup:
        """Give the main metric of all scored patients, in the form of a subgroup's."""
        count = self.patient_count
        events = self._events(np.arange(len(self._patients)))
        whole = Subgroup("all", count, self.metrics[model][self.main], count, events=events)
        if model not in self.falls:
            return whole
        return whole._replace(new_sites=whole._replace(estimate=self.new_site_metrics[model][self.main]))

    def source(self, model: ModelResult) -> ModelPredictions | None:
        """Return the model's record and features, if this run has applied it."""
        sources = self.predictions.models if self.predictions else []
        return next((item for item in sources if (item.encoder, item.model) == (model.encoder, model.model)), None)

    def is_mean_of(self, model: ModelResult, other: ModelResult) -> bool:
        """Whether a model is an ensemble, and the other one is among those that it averages."""
        source = self.source(model)
        return bool(source and self.source(other) in source.members)

    def is_held_out(self, title: str) -> bool:
        """Whether, in the main figures, no model was tested on a site that it was trained on."""
        if self.study and self.study.folds:
            return are_held_out(self.study.sites[title], self.study.folds.numbers)
        return all(
            model.is_cross_validated and are_held_out(self.scored.sites[title], model.folds) for model in self.models
        )

    def is_held_out_at_new_sites(self, title: str) -> bool:
        """Whether the second cross-validation held out this column's values, as it may a scanner with its site."""
        designs = [model.new_sites for model in self.models if model.new_sites]
        if designs and title == self.held_out_site:
            return True
        return bool(designs) and all(are_held_out(self.scored.sites[title], model.folds) for model in designs)

    @property
    def mixed_sites(self) -> list[str]:
        """List the titles of the sites that predict the outcome, and may have made the main figures."""
        return still_mixed(self.predicting_sites, list(filter(self.is_held_out, self.scored.sites)))

    def _predicting_sites(self) -> list[str]:
        study = self.study
        if study and study.folds:  # a fixed split's table lacks the training patients, from whom a site is learned
            return predicting_sites(study.sites, study.target, np.asarray(study.cases.patients))
        return predicting_sites(self.scored.sites, self.target, self._patients)

    def _warn_of_unpaired(self) -> None:
        for reason, cause in _UNPAIRED.items():
            if lacking := [item.slide_id or item.case_id for item in self.scored.unscored if item.reason == reason]:
                self._warn(
                    f"{cause.format(some(lacking))} So that all models are scored on the same patients, "
                    f"{len(lacking):,} case(s) are left out."
                )
        for first, second in combinations(self.models, 2):
            if not _have_same_folds(first, second):
                self._warn(
                    f"The folds of {first.name} are not those of {second.name}. Each is scored within its own, so "
                    "their difference is paired by patient, but also holds the luck of the folds."
                )
            elif len(first.folds) != len(second.folds):
                self._warn(
                    f"{first.name} has {len(first.folds)} repeat(s), and {second.name} has {len(second.folds)}. Those "
                    "that both have use the same folds, but each model is scored over all of its own."
                )

    def _score(self) -> None:
        main = self.main
        scorer = Scorer(self.target, self._patients)
        for model in self.models:
            self.scores[model] = self._scores_of(scorer, model)
            self.metrics[model] = {name: score.estimate(name) for name, score in self.scores[model].items()}
            if model.new_sites:
                self._score_new_sites(scorer, model, model.new_sites)
        self.learning_curves = learning_curves(self.predictions, self.scored, scorer, self.scores)
        judged = [model for model in self.models if main in self.scores[model]]
        if len(judged) < len(self.models):
            where = "In every fold, the" if self.is_cross_validated else "The"
            remedy = " Use fewer folds." if self.is_cross_validated else ""
            self._warn(f"{where} scored patients all have one outcome, so there is no {TITLES[main]}.{remedy}")
        judged.sort(key=lambda model: -self.scores[model][main].value)
        self.models = [*judged, *(model for model in self.models if model not in judged)]
        for first, second in combinations(judged, 2):
            self.differences.append((first, second, self.scores[first][main].minus(self.scores[second][main], main)))
        folds = self.scores[judged[0]][main].folds if judged else []
        if unscored := folds.count(None):
            self._warn(
                f"In {unscored} of {len(folds)} folds all patients have one outcome. Those folds have no "
                f"{TITLES[main]}, and are left out of its mean."
            )
        if self.target.task == "survival" and self.patient_count == len(self._patients):
            for model in judged:
                factor = CROSS_VALIDATION_FACTORS["survival"] if model.is_cross_validated else 1
                if found := compare_groups(self.target, model.is_high_risk, factor):
                    self.risk_groups[model] = found

    def _scores_of(self, scorer: Scorer, model: ModelResult) -> dict[str, Score]:
        scores = scorer.scores(model.predictions, model.calls, model.folds)
        return scores | self.horizon.scores(model) if self.horizon else scores

    def _score_new_sites(self, scorer: Scorer, model: ModelResult, held_out: ModelResult) -> None:
        scores = self._scores_of(scorer, held_out)
        self.new_site_scores[model] = scores
        self.new_site_metrics[model] = {name: score.estimate(name) for name, score in scores.items()}
        if self.main in scores and self.main in self.scores[model]:
            self.falls[model] = self.scores[model][self.main].minus(scores[self.main], self.main)
        titles = (title for title, sites in self.scored.sites.items() if are_held_out(sites, held_out.folds))
        self.held_out_site = (self.study and self.study.held_out_site) or next(titles, "site")

    def _judge_site(self, title: str, sites: np.ndarray) -> None:
        if found := site_alone(self.target, self._patients, sites):
            self.site_scores[title] = found
        if title not in self.predicting_sites or self.is_held_out(title):
            return
        remedy = ""
        if self.is_held_out_at_new_sites(title):
            remedy = " Each model was also tested with that column's values held out."
        elif self.study and self.study.folds and title != self.study.held_out_site:
            remedy = f" Test that with --hold-out-by {shlex.quote(title)}."
        outcome = f'the outcome in "{self.name}"' if self.study else "the outcome"
        score = f", with {TITLES[self.main]} {found}" if found else ""
        if self.study and self.study.is_fixed_split:  # the warning is of all patients, and the score of the tested
            score = ""
        self._warn(
            f'The column "{title}" alone predicts {outcome}{score}, so a model may be learning where a slide comes '
            f"from.{remedy}"
        )

    def _judge_features(self, title: str, sites: np.ndarray) -> None:
        if not self.predictions:
            return
        bag_of = {name: bag for bag, name in enumerate(self.predictions.study.cases.ids)}
        cases = np.flatnonzero([name in bag_of for name in self.scored.ids.tolist()])
        bags = np.array([bag_of[name] for name in self.scored.ids[cases].tolist()], int)
        patients = self._patients[cases]
        sites = sites[cases]
        first = np.unique(patients, return_index=True)[1]  # a patient's other slides would be its neighbours
        features = {model.encoder: model.bags for model in self.predictions.models if model.bags and len(cases)}
        for encoder, feature_bags in features.items():
            means = feature_bags.means[bags]
            if recognised := Neighbourhood(means, patients).recognition(sites, sites != UNKNOWN):
                self.recognition[encoder, title] = recognised
            if self.target.classes:
                classes = self.target.values[cases[first]]
                self.robustness[encoder, title] = robustness_index(means[first], classes, sites[first])

    def _score_subgroups(self, title: str, groups: np.ndarray) -> None:
        self.subgroups |= {(model, title): [] for model in self.scored.models}
        for name in in_order(groups.tolist()):
            rows = np.flatnonzero(groups == name)
            scorer = Scorer(self.target.of(rows), self._patients[rows])
            for model in self.models:
                group = self._subgroup(name, rows, scorer, model)._replace(events=self._events(rows))
                if model.new_sites and model in self.falls and title in self.scored.subgroups:
                    group = group._replace(new_sites=self._subgroup(name, rows, scorer, model.new_sites))
                self.subgroups[model, title].append(group)

    def _events(self, rows: np.ndarray) -> int:
        """Count the patients of these cases who had an event, or are of the positive class."""
        target = self.target.of(rows)
        if target.is_binary:
            return len(set(self._patients[rows][target.values == target.positive]))
        return len(set(self._patients[rows][target.events])) if target.task == "survival" else 0

    def _subgroup(self, name: str, rows: np.ndarray, scorer: Scorer, model: ModelResult) -> Subgroup:
        target = self.target.of(rows)
        count = len(set(self._patients[rows]))
        has_one_outcome = not target.events.any() if target.task == "survival" else not np.ptp(target.values)
        if has_one_outcome and count > 1:
            return Subgroup(name, count, None, count, "one outcome")
        score = scorer.main(
            model.predictions[:, rows], model.folds[:, rows], is_cross_validated=model.is_cross_validated
        )
        fewest = _FEWEST_NUMBERS if target.task == "regression" else _FEWEST_OF_AN_OUTCOME
        if not score or score.rarest < fewest or 2 * score.patients < count:
            return Subgroup(name, count, None, count, "too few patients")
        return Subgroup(name, score.patients, score.estimate(self.main), count)


def _lie_apart(groups: np.ndarray, folds: np.ndarray) -> bool:
    """Whether, in each repeat, each group lies in one fold."""
    return all(len(set(zip(groups, numbers, strict=True))) == len(set(groups)) for numbers in folds)


def _have_same_folds(first: ModelResult, second: ModelResult) -> bool:
    """Compare the repeats that both have."""
    return all(
        _lie_apart(one, other[None]) and _lie_apart(other, one[None])
        for one, other in zip(first.folds, second.folds, strict=False)
    )
