"""Where the site predicts the outcome, the folds that test each patient as at a new hospital."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wsi_features.training.folds import USUAL_FOLDS, Folds, lacking_patients, stratified
from wsi_features.training.site_effects import UNKNOWN, are_held_out, predicting_sites, still_mixed
from wsi_features.training.targets import Target


class NewSites(NamedTuple):
    """The column of sites that predicts the outcome, with the folds that hold them out or the reason for none."""

    title: str | None = None
    folds: Folds | None = None
    why_not: str | None = None


def plan_new_sites(
    sites: Mapping[str, np.ndarray], target: Target, patients: np.ndarray, folds: Folds, seed: int
) -> NewSites:
    """Plan a second cross-validation, if a site predicts the outcome and `folds` have it on both sides.

    The test patients of a fixed split are only tested: they decide neither these folds nor their models.
    """
    held_out = [title for title in sites if are_held_out(sites[title], folds.numbers)]
    mixed = still_mixed(predicting_sites(sites, target, patients), held_out)
    if not mixed:
        return NewSites()
    title = mixed[0]
    groups = _linked(sites[title], patients)
    trainable = np.flatnonzero(folds.is_trainable)
    assigned = []
    if len(set(groups[folds.is_trainable & (sites[title] != UNKNOWN)])) > 1:
        seeds = range(seed, seed + len(folds.assigned))
        assigned = [_assign(groups[trainable], target.of(trainable), repeat_seed) for repeat_seed in seeds]
    usable = [numbers for numbers in assigned if numbers is not None]
    if not usable:
        return NewSites(
            title,
            why_not=f"The column {title!r} predicts the outcome, and its sites cannot be held out: too few of them "
            "have patients of each outcome. No figure for a new hospital can be given, and the result may only show "
            "that the model tells the sites apart.",
        )
    alike = [numbers for numbers in usable if numbers.max() == usable[0].max()]
    repeats = [alike[repeat % len(alike)] for repeat in range(len(assigned))]
    if folds.is_fixed:
        return NewSites(title, _with_test_cases(repeats[0], groups, trainable))
    return NewSites(title, Folds(np.stack(repeats).astype(str), False, groups))


def _with_test_cases(numbers: np.ndarray, groups: np.ndarray, trainable: np.ndarray) -> Folds:
    """Add a fixed split's test cases to the folds of its trainable ones, each where its site is held out."""
    fold_of = dict(zip(groups[trainable], numbers, strict=True))
    assigned = [fold_of.get(group, 0) for group in groups]  # any fold will do for a site that none has learned from
    folds = Folds(np.array([assigned]).astype(str), False, groups)
    return replace(folds, trained_on=tuple(np.intersect1d(part.known, trainable) for part in folds.parts))


def _linked(sites: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """Give each case a group. Sites that share a patient are one group, since they can only be held out together."""
    by_patient: dict[str, set[str]] = {}
    for patient, site in zip(patients, sites.tolist(), strict=True):
        known_sites = set(site.split(" + ")) - {UNKNOWN}
        by_patient.setdefault(patient, set()).update(known_sites)
    group_of = {name: name for names in by_patient.values() for name in names}
    for names in by_patient.values():
        joined = {group_of[name] for name in names}
        if len(joined) > 1:
            group_of = {name: min(joined) if group in joined else group for name, group in group_of.items()}
    first_sites = [min(by_patient[patient], default="") for patient in patients]
    return np.array([group_of.get(site, UNKNOWN) for site in first_sites])


def _assign(groups: np.ndarray, target: Target, seed: int) -> np.ndarray | None:
    """Put the groups into folds that can be trained without. Fewer folds are taken if more patients are then scored."""
    distinct = len(set(groups))
    most = min(USUAL_FOLDS, distinct, np.bincount(target.strata(USUAL_FOLDS)).max())
    best = None
    most_scored = 0
    for count in range(most, 1, -1):
        assigned = groups if count == distinct else stratified(target, count, seed, groups)
        _, numbers = np.unique(assigned, return_inverse=True)
        tested = [numbers == number for number in np.unique(numbers)]
        if len(tested) < 2 or any(lacking_patients(target.of(~rows)) for rows in tested):
            continue
        scored = sum(rows.sum() for rows in tested if _can_be_scored(target.of(rows)))
        if scored > most_scored:
            best = numbers
            most_scored = scored
    return best


def _can_be_scored(target: Target) -> bool:
    if target.task == "survival":
        return bool((target.events & (target.values < target.values.max())).any())
    return len(np.unique(target.values)) > 1
