"""Whether the site predicts the outcome, and if so, the folds that test each patient as at a new hospital."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from wsi_features.tables.cells import title_key
from wsi_features.training.folds import NOT_TESTED, USUAL_FOLDS, Folds, lacking_patients, stratified
from wsi_features.training.targets import Target

_UNKNOWN = "unknown"
_SURELY = 0.01
# A small cohort cannot reach the p-value above, so a weaker one counts where the site explains much of the outcome.
_PROBABLY = 0.05
_MUCH = 0.1


class NewSites(NamedTuple):
    """The column of sites that predicts the outcome, with the folds that hold them out or the reason for none."""

    title: str | None = None
    folds: Folds | None = None
    why_not: str | None = None


def plan_new_sites(
    sites: Mapping[str, np.ndarray], target: Target, patients: np.ndarray, folds: Folds, seed: int
) -> NewSites:
    """Plan a second cross-validation, if a site predicts the outcome and `folds` have it on both sides."""
    mixed = [title for title in sites if not _is_held_out(sites[title], folds)]
    if any(title not in mixed and not _is_scanner(title) for title in sites):
        mixed = [title for title in mixed if not _is_scanner(title)]  # held-out hospitals bring their own scanners
    p_values = {}
    for title in mixed:
        p_value, explained = association(sites[title], target, patients)
        if p_value < _SURELY or (p_value < _PROBABLY and explained > _MUCH):
            p_values[title] = p_value
    if not p_values:
        return NewSites()
    title = min(p_values, key=lambda title: (_is_scanner(title), p_values[title]))
    groups = _linked(sites[title], patients)
    assigned = []
    if len(set(groups[sites[title] != _UNKNOWN])) > 1:
        assigned = [_assign(groups, target, seed + repeat) for repeat in range(len(folds.assigned))]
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
    return NewSites(title, Folds(np.stack(repeats).astype(str), False, groups))


def association(sites: np.ndarray, target: Target, patients: np.ndarray) -> tuple[float, float]:
    """Test whether the patients' outcomes differ by site. Return the p-value, and the share explained beyond chance.

    This is Pearson's test for classes and Kruskal and Wallis's for numbers. For survival it compares log-rank scores.
    """
    from scipy.special import chdtrc

    _, first, patient_codes = np.unique(patients, return_index=True, return_inverse=True)
    scores = _sums(_scores(target), patient_codes) / np.bincount(patient_codes)[:, None]
    scores -= scores.mean(axis=0)
    codes = np.unique(sites[first], return_inverse=True)[1]
    totals = _sums(scores, codes)
    spread = scores.T @ scores
    rank = np.linalg.matrix_rank(spread, 1e-9 * max(spread.max(), 1))
    freedom = codes.max() * rank
    if not freedom:
        return 1, 0
    between = totals.T @ (totals / np.bincount(codes)[:, None])
    statistic = (len(scores) - 1) * np.trace(between @ np.linalg.pinv(spread, 1e-9))
    return float(chdtrc(freedom, statistic)), float((statistic - freedom) / (len(scores) * rank))


def _scores(target: Target) -> np.ndarray:
    if target.classes:
        return np.eye(target.width)[target.values]
    if target.task == "survival":  # the events that are expected in that time, less those that happened
        return target.loss(np.zeros((len(target.values), 1)))[1]
    ascending = np.sort(target.values)
    ranks = (ascending.searchsorted(target.values) + ascending.searchsorted(target.values, "right")) / 2
    return ranks[:, None]


def _sums(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return np.column_stack([np.bincount(codes, column) for column in values.T])


def _is_scanner(title: str) -> bool:
    return title_key(title).startswith("scanner")


def _is_held_out(sites: np.ndarray, folds: Folds) -> bool:
    numbers = folds.numbers[0]
    is_known = sites != _UNKNOWN
    tested = (number for number in np.unique(numbers) if number != NOT_TESTED)
    return all(set(sites[is_known & (numbers == number)]).isdisjoint(sites[numbers != number]) for number in tested)


def _linked(sites: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """Give each bag a group. Sites that share a patient are one group, since they can only be held out together."""
    by_patient: dict[str, set[str]] = {}
    for patient, site in zip(patients, sites.tolist(), strict=True):
        by_patient.setdefault(patient, set()).update({*site.split(" + ")} - {_UNKNOWN})
    group_of = {name: name for names in by_patient.values() for name in names}
    for names in by_patient.values():
        if len(joined := {group_of[name] for name in names}) > 1:
            group_of = {name: min(joined) if group in joined else group for name, group in group_of.items()}
    return np.array([group_of.get(min(by_patient[patient], default=""), _UNKNOWN) for patient in patients])


def _assign(groups: np.ndarray, target: Target, seed: int) -> np.ndarray | None:
    """Put the groups into folds that can be trained without. Fewer folds are taken if more patients are then scored."""
    distinct = len(set(groups))
    most = min(USUAL_FOLDS, distinct, np.bincount(target.strata(USUAL_FOLDS)).max())
    best = None
    most_scored = 0
    for count in range(most, 1, -1):
        numbers = groups if count == distinct else stratified(target, count, seed, groups)
        numbers = np.unique(numbers, return_inverse=True)[1]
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
