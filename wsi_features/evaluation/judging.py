"""A table of predictions, judged against its labels. Every number of a result comes from here."""

from __future__ import annotations

import shlex
from collections import Counter
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from wsi_features.base.errors import Warn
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
from wsi_features.evaluation.statistics.ratios import has_event
from wsi_features.evaluation.statistics.recognition import Neighbourhood, Recognition
from wsi_features.evaluation.statistics.survival import GroupComparison, compare_groups
from wsi_features.evaluation.table_one import TableOne, table_one
from wsi_features.tables.cells import some
from wsi_features.tables.groups import in_order
from wsi_features.training.model_folder import ModelFolder
from wsi_features.training.predictions import ModelPredictions, Predictions
from wsi_features.training.site_effects import UNKNOWN, are_held_out, predicting_sites, still_mixed
from wsi_features.training.targets import Target

_FEWEST_OF_AN_OUTCOME = 3
_FEWEST_NUMBERS = 10
_UNPAIRED = {
    NOT_IN_ALL: "Not every model has an answer for {} in every repeat.",
    NO_COVARIATE: "The clinical models have no answer for {}, for lack of a covariate.",
}


class Subgroup(NamedTuple):
    """A model's main metric among the patients with one value of a column."""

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
        self.horizon = horizon_of(self.scored, warn)
        self._warn_of_unpaired()
        self.calls = judge_calls(table, self.scored)  # under --max-error
        held_out_site = self.study.held_out_site if self.study else None
        for text in call_warnings(self.calls, held_out_site):
            warn(text)
        if not len(self._patients):
            return

        self._score()
        self.effects = effects_of(self.scored, table, warn)
        self.predicting_sites = self._predicting_sites()
        for title, sites in self.scored.sites.items():
            self._judge_site(title, sites)
            self._judge_features(title, sites)
        for title, groups in (self.scored.sites | self.scored.subgroups).items():
            self._score_subgroups(title, groups)

    @classmethod
    def of(cls, predictions: Predictions, warn: Warn, table: pd.DataFrame | None = None) -> Evaluation:
        """Evaluate what `train` or `predict` has found. A `table` may hold earlier answers too."""
        if table is None:
            table = prediction_table(predictions)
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
        reasons = {case.case_id: case.reason for case in self.scored.unscored if case.case_id not in scored}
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
        at_new_sites = whole._replace(estimate=self.new_site_metrics[model][self.main])
        return whole._replace(new_sites=at_new_sites)

    def source(self, model: ModelResult) -> ModelPredictions | None:
        """Return the model's record and features, if this run has applied it."""
        if not self.predictions:
            return None
        for source in self.predictions.models:
            if source.encoder == model.encoder and source.model == model.model:
                return source
        return None

    def is_mean_of(self, model: ModelResult, other: ModelResult) -> bool:
        """Whether a model is an ensemble, and the other one is among those that it averages."""
        source = self.source(model)
        return bool(source and self.source(other) in source.members)

    def is_held_out(self, title: str) -> bool:
        """Whether, for the main metrics, no model was tested on a site that it was trained on."""
        if self.study and self.study.folds:
            return are_held_out(self.study.sites[title], self.study.folds.numbers)
        return all(
            model.is_cross_validated and are_held_out(self.scored.sites[title], model.folds) for model in self.models
        )

    def is_held_out_at_new_sites(self, title: str) -> bool:
        """Whether the second cross-validation held out this column's values, as it may a scanner with its site."""
        designs = [model.new_sites for model in self.models if model.new_sites]
        if not designs:
            return False
        if title == self.held_out_site:
            return True
        return all(are_held_out(self.scored.sites[title], model.folds) for model in designs)

    @property
    def mixed_sites(self) -> list[str]:
        """List the titles of the sites that predict the outcome, and were not held out for the main metrics."""
        held_out = [title for title in self.scored.sites if self.is_held_out(title)]
        return still_mixed(self.predicting_sites, held_out)

    def _predicting_sites(self) -> list[str]:
        study = self.study
        if study and study.folds:  # a fixed split's table lacks the training patients, from whom a site is learned
            return predicting_sites(study.sites, study.target, np.asarray(study.cases.patients))
        return predicting_sites(self.scored.sites, self.target, self._patients)

    def _warn_of_unpaired(self) -> None:
        for reason, cause in _UNPAIRED.items():
            lacking = [case.slide_id or case.case_id for case in self.scored.unscored if case.reason == reason]
            if lacking:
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
        self.models = judged + [model for model in self.models if model not in judged]
        for first, second in combinations(judged, 2):
            difference = self.scores[first][main].minus(self.scores[second][main], main)
            self.differences.append((first, second, difference))
        if judged:
            self._warn_of_unscored_folds(judged[0])
        if self.target.task == "survival" and self.patient_count == len(self._patients):
            for model in judged:
                self._compare_risk_groups(model)

    def _warn_of_unscored_folds(self, model: ModelResult) -> None:
        folds = self.scores[model][self.main].folds
        unscored = folds.count(None)
        if unscored:
            self._warn(
                f"In {unscored} of {len(folds)} folds all patients have one outcome. Those folds have no "
                f"{TITLES[self.main]}, and are left out of its mean."
            )

    def _compare_risk_groups(self, model: ModelResult) -> None:
        factor = CROSS_VALIDATION_FACTORS["survival"] if model.is_cross_validated else 1
        comparison = compare_groups(self.target, model.is_high_risk, factor)
        if comparison:
            self.risk_groups[model] = comparison

    def _scores_of(self, scorer: Scorer, model: ModelResult) -> dict[str, Score]:
        scores = scorer.scores(model.predictions, model.calls, model.folds)
        if self.horizon:
            scores |= self.horizon.scores(model)
        return scores

    def _score_new_sites(self, scorer: Scorer, model: ModelResult, held_out: ModelResult) -> None:
        scores = self._scores_of(scorer, held_out)
        self.new_site_scores[model] = scores
        self.new_site_metrics[model] = {name: score.estimate(name) for name, score in scores.items()}
        if self.main in scores and self.main in self.scores[model]:
            self.falls[model] = self.scores[model][self.main].minus(scores[self.main], self.main)
        self.held_out_site = self._site_held_out_by(held_out)

    def _site_held_out_by(self, model: ModelResult) -> str:
        """Give the title of the column whose values this model's folds keep apart."""
        if self.study and self.study.held_out_site:
            return self.study.held_out_site
        for title, sites in self.scored.sites.items():
            if are_held_out(sites, model.folds):
                return title
        return "site"

    def _judge_site(self, title: str, sites: np.ndarray) -> None:
        """Score the site alone as a predictor, and warn if a model could have learned it."""
        estimate = site_alone(self.target, self._patients, sites)
        if estimate:
            self.site_scores[title] = estimate
        if title not in self.predicting_sites or self.is_held_out(title):
            return
        remedy = ""
        if self.is_held_out_at_new_sites(title):
            remedy = " Each model was also tested with that column's values held out."
        elif self.study and self.study.folds and title != self.study.held_out_site:
            remedy = f" Test that with --hold-out-by {shlex.quote(title)}."
        outcome = f'the outcome in "{self.name}"' if self.study else "the outcome"
        score = f", with {TITLES[self.main]} {estimate}" if estimate else ""
        if self.study and self.study.is_fixed_split:  # the warning is of all patients, and the score of the tested
            score = ""
        self._warn(
            f'The column "{title}" alone predicts {outcome}{score}, so a model may be learning where a slide comes '
            f"from.{remedy}"
        )

    def _judge_features(self, title: str, sites: np.ndarray) -> None:
        """Measure how well each encoder's features give the site away."""
        if not self.predictions:
            return
        case_of = {name: case for case, name in enumerate(self.predictions.study.cases.ids)}
        rows = np.flatnonzero([name in case_of for name in self.scored.ids.tolist()])
        if not len(rows):
            return
        cases = np.array([case_of[name] for name in self.scored.ids[rows].tolist()], int)
        patients = self._patients[rows]
        sites = sites[rows]
        _, first = np.unique(patients, return_index=True)  # a patient's other slides would be its neighbours
        bags_by_encoder = {model.encoder: model.bags for model in self.predictions.models if model.bags}
        for encoder, bags in bags_by_encoder.items():
            means = bags.means[cases]
            recognition = Neighbourhood(means, patients).recognition(sites, sites != UNKNOWN)
            if recognition:
                self.recognition[encoder, title] = recognition
            if self.target.classes:
                classes = self.target.values[rows[first]]
                self.robustness[encoder, title] = robustness_index(means[first], classes, sites[first])

    def _score_subgroups(self, title: str, groups: np.ndarray) -> None:
        for model in self.scored.models:
            self.subgroups[model, title] = []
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
        if not target.is_binary and target.task != "survival":
            return 0
        return len(set(self._patients[rows][has_event(target)]))

    def _subgroup(self, name: str, rows: np.ndarray, scorer: Scorer, model: ModelResult) -> Subgroup:
        target = self.target.of(rows)
        count = len(set(self._patients[rows]))
        if count > 1 and _has_one_outcome(target):
            return Subgroup(name, count, None, count, "one outcome")
        score = scorer.main(
            model.predictions[:, rows], model.folds[:, rows], is_cross_validated=model.is_cross_validated
        )
        fewest = _FEWEST_NUMBERS if target.task == "regression" else _FEWEST_OF_AN_OUTCOME
        if not score or score.rarest < fewest or 2 * score.patients < count:
            return Subgroup(name, count, None, count, "too few patients")
        return Subgroup(name, score.patients, score.estimate(self.main), count)


def _has_one_outcome(target: Target) -> bool:
    if target.task == "survival":
        return not target.events.any()
    return not np.ptp(target.values)


def _is_same_split(folds: np.ndarray, other_folds: np.ndarray) -> bool:
    """Whether two numberings of folds divide the cases alike."""
    pairs = set(zip(folds, other_folds, strict=True))
    return len(pairs) == len(set(folds)) == len(set(other_folds))


def _have_same_folds(first: ModelResult, second: ModelResult) -> bool:
    """Compare the repeats that both have."""
    repeats = min(first.repeats, second.repeats)
    return all(_is_same_split(first.folds[repeat], second.folds[repeat]) for repeat in range(repeats))
