"""The folds of a learning curve: the same test patients, and parts of each model's training patients."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from wsi_features.base.errors import RunError
from wsi_features.training.folds import INNER_FOLDS, Folds, scarcest
from wsi_features.training.targets import Target

PERCENTS = (25, 50, 75)


def smaller_folds(
    folds: Folds, target: Target, patients: np.ndarray, seed: int, warn: Callable[[str], None]
) -> list[Folds]:
    """Make the folds of each point but the last, the smallest first. Each part lies within the next."""
    validation = folds.with_role("val") if folds.is_fixed else np.empty(0, int)
    trainable = [np.setdiff1d(part.known, validation) for part in folds.parts]
    ranks = [_ranks(target.of(cases), patients[cases], seed + number) for number, cases in enumerate(trainable)]
    smaller = []
    lacking = {}
    for percent in PERCENTS:
        parts = [cases[rank < percent / 100] for cases, rank in zip(trainable, ranks, strict=True)]
        limits = [scarcest(target.of(cases), patients[cases]) for cases in parts]
        fewest = min(limits, key=lambda limit: limit.folds)
        if fewest.folds < INNER_FOLDS:
            lacking[percent] = f"{percent}% of a fold's training patients hold only {fewest.patients} {fewest.words}"
        else:
            trained_on = tuple(np.union1d(cases, validation) for cases in parts)
            smaller.append(replace(folds, percent=percent, trained_on=trained_on))
    if not smaller:
        raise RunError(
            f"There are too few patients for a learning curve: {lacking[PERCENTS[-1]]}.",
            "Leave out --learning-curve, or add patients.",
        )
    for reason in lacking.values():
        warn(f"The learning curve lacks a point, since {reason}.")
    return smaller


def _ranks(target: Target, patients: np.ndarray, seed: int) -> np.ndarray:
    """Give each case its patient's place, from 0 to 1, in a random order of the patients with that outcome."""
    _, first, patient_numbers = np.unique(patients, return_index=True, return_inverse=True)
    strata = target.of(first).strata(len(PERCENTS) + 1)
    random = np.random.default_rng(seed)
    ranks = np.empty(len(first))
    for stratum in np.unique(strata):
        members = np.flatnonzero(strata == stratum)
        ranks[members] = (random.permutation(len(members)) + 0.5) / len(members)
    return ranks[patient_numbers]
