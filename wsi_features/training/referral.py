"""Calling only the cases that are clear, so that at most a given share of each class gets the wrong call.

This is class-conditional conformal prediction. A class is called only if its probability exceeds a *limit*, which
nearly no held-out training patient of the other class has exceeded. All other cases are referred.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from wsi_features.base.errors import RunError
from wsi_features.tables.cells import value_key
from wsi_features.training.models.calibration import mean_threshold
from wsi_features.training.models.protocol import FittingTask
from wsi_features.training.novelty import describe_training_set, relative_distances
from wsi_features.training.targets import Target

if TYPE_CHECKING:
    from wsi_features.training.bags import FeatureBags
    from wsi_features.training.folds import Folds
    from wsi_features.training.passes import Fold
    from wsi_features.training.predictions import ModelPredictions
    from wsi_features.training.study import Study

REFER = "refer"
NEVER = 1.0  # a limit that no probability exceeds
_ROUNDING = 1e-9  # or 0.07 * 100 would decide a rank


@dataclass(frozen=True, eq=False)
class Referral:
    """What decides whether one model's predictions are called."""

    max_error: float
    limits: np.ndarray  # by repeat, case and class
    is_unlike: np.ndarray | None = None  # by repeat and case, in a training; a prediction has its models' `distances`

    @classmethod
    def of_record(cls, record: Mapping[str, Any], case_count: int) -> Referral | None:
        """Take the limits from a model's file, if it has them."""
        if "referral" not in record:
            return None
        return cls(record["referral"]["max_error"], np.tile(record["referral"]["limits"], (1, case_count, 1)))


def require_two_classes(target: Target) -> None:
    if not target.is_binary:
        problem = f"has {len(target.classes)} classes" if target.classes else "is no class"
        raise RunError(
            f"--max-error is for two classes, and this outcome {problem}.",
            "Leave it out, or make two classes with --relabel." if target.classes else "Leave it out.",
        )
    for name in target.classes:
        if value_key(name) == REFER:
            raise RunError(
                f"A class is called {name}, which --max-error writes for a case that gets no call.",
                f"Rename it with --relabel {name}=NEW.",
            )


def fewest_patients(max_error: float) -> int:
    """Count the held-out patients that a class needs before the other class can be called at all."""
    return int(np.ceil(1 / max_error - _ROUNDING)) - 1


def conformal_limit(chances: np.ndarray, patients: np.ndarray, max_error: float) -> float:
    """Find the value that a new patient like these exceeds with a probability of at most `max_error`.

    A patient with several slides counts once, with the highest.
    """
    names, numbers = np.unique(patients, return_inverse=True)
    highest = np.zeros(len(names))
    np.maximum.at(highest, numbers, chances)
    rank = int(max_error * (len(names) + 1) + _ROUNDING)
    return float(np.sort(highest)[-rank]) if rank else NEVER


def limits_of(task: FittingTask, held_out: np.ndarray, patients: np.ndarray, max_error: float) -> np.ndarray:
    """Set one fold's limit for each class, from its outputs for `task.held_out`."""
    if any(np.isin(split.held_out, split.fitted).any() for split in task.splits):  # none could be spared
        return np.full(2, NEVER)
    chances = task.target.predictions(held_out)
    limits = []
    for call in range(2):
        is_other = task.target.values[task.held_out] != call
        limits.append(conformal_limit(chances[is_other, call], patients[task.held_out][is_other], max_error))
    return np.array(limits)


def mean_limits(folds: Sequence[Fold], patients: np.ndarray, max_error: float) -> np.ndarray:
    """Give the limits for the mean of these folds' probabilities.

    None lies below the threshold, so a call is always the class that is predicted.
    """
    target = folds[0].task.target
    by_fold = np.array([limits_of(fold.task, fold.outputs[fold.task.held_out], patients, max_error) for fold in folds])
    threshold = mean_threshold([fold.state for fold in folds], target)
    least = np.where(np.arange(2) == target.positive, threshold, 1 - threshold)
    return np.where((by_fold == NEVER).any(axis=0), NEVER, np.maximum(by_fold.mean(axis=0), least))


class Referrer:
    """Sets the limits of a training's models. Those of a fold rest on its own training patients alone."""

    def __init__(self, max_error: float, study: Study) -> None:
        self._max_error = max_error
        self._study = study
        self._patients = study.cases.patients
        self._unlike: dict[tuple[str, bytes, bytes], np.ndarray] = {}  # by encoder and cases; its models share them

    def set_limits(self, model: ModelPredictions, validations: Sequence[Sequence[Fold]]) -> dict[str, Any]:
        """Give a model its `referral`, and return what its file holds of that.

        `validations` has the model's folds, and then those with the sites held out if there are any.
        """
        assert self._study.folds
        bag_sets = [member.bags for member in (model, *model.members) if member.bags]
        model.referral = self._referral(self._study.folds, validations[0], bag_sets)
        if model.new_sites and self._study.new_sites:
            model.new_sites.referral = self._referral(self._study.new_sites, validations[1], bag_sets)
        limits = mean_limits(validations[0], self._patients, self._max_error)
        return {"max_error": self._max_error, "limits": limits.tolist()}

    def _referral(self, fold_set: Folds, folds: Sequence[Fold], bag_sets: Sequence[FeatureBags]) -> Referral:
        limits = np.full((*fold_set.assigned.shape, 2), np.nan)
        is_unlike = np.zeros(fold_set.assigned.shape, bool)
        groups = [folds] if fold_set.is_fixed else [[fold] for fold in folds]
        for group in groups:
            tested = (group[0].repeat, group[0].tested)
            limits[tested] = mean_limits(group, self._patients, self._max_error)
            learned_from = [np.union1d(fold.task.fitted, fold.task.held_out) for fold in group]
            known = np.unique(np.concatenate(learned_from))
            for bags in bag_sets:
                is_unlike[tested] |= self._are_unlike(bags, known, group[0].tested)
        return Referral(self._max_error, limits, is_unlike)

    def _are_unlike(self, bags: FeatureBags, known: np.ndarray, tested: np.ndarray) -> np.ndarray:
        key = (bags.features.label, known.tobytes(), tested.tobytes())
        if key not in self._unlike:
            means = [bags.slide_means(case) for case in known.tolist()]
            patients = np.repeat(self._patients[known], [len(rows) for rows in means])
            state = describe_training_set(np.concatenate(means), patients)
            distances = [relative_distances(state, bags.slide_means(case)).max() for case in tested.tolist()]
            self._unlike[key] = np.array(distances) > 1
        return self._unlike[key]
