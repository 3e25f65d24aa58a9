"""The one rule for whether a site predicts the outcome, and for whether the folds hold it out.

It decides both that `train` tests at new sites, and that a result is flagged.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from wsi_features.tables.cells import title_key
from wsi_features.training.folds import NOT_TESTED
from wsi_features.training.targets import Target

UNKNOWN = "unknown"
_STRICT_P = 0.01
# A small cohort cannot reach the p-value above, so a weaker one counts where the site explains much of the outcome.
_LENIENT_P = 0.05
_MUCH_EXPLAINED = 0.1


def predicting_sites(sites: Mapping[str, np.ndarray], target: Target, patients: np.ndarray) -> list[str]:
    """List the columns that predict the outcome. Hospitals come before scanners, and then the clearest is first."""
    p_values = {}
    for title, values in sites.items():
        p_value, explained = association(values, target, patients)
        if p_value < _STRICT_P or (p_value < _LENIENT_P and explained > _MUCH_EXPLAINED):
            p_values[title] = p_value
    return sorted(p_values, key=lambda title: (_is_scanner(title), p_values[title]))


def still_mixed(predicting: Sequence[str], held_out: Collection[str]) -> list[str]:
    """List those of the predicting columns that may have made the result, although these columns were held out."""
    mixed = [title for title in predicting if title not in held_out]
    if all(_is_scanner(title) for title in held_out):
        return mixed
    return [title for title in mixed if not _is_scanner(title)]  # held-out hospitals bring their own scanners


def are_held_out(sites: np.ndarray, folds: np.ndarray) -> bool:
    """Whether no known site of a tested fold lies outside it. `folds` has the numbers by repeat and case."""
    is_known = sites != UNKNOWN
    for numbers in folds:
        for fold in np.unique(numbers[numbers != NOT_TESTED]):
            tested_sites = set(sites[is_known & (numbers == fold)])
            if not tested_sites.isdisjoint(sites[numbers != fold]):
                return False
    return True


def association(sites: np.ndarray, target: Target, patients: np.ndarray) -> tuple[float, float]:
    """Test whether the patients' outcomes differ by site. Return the p-value, and the share explained beyond chance.

    This is Pearson's test for classes and Kruskal and Wallis's for numbers. For survival it compares log-rank scores.
    """
    from scipy.special import chdtrc

    _, first, patient_codes = np.unique(patients, return_index=True, return_inverse=True)
    scores = _sums(_scores(target), patient_codes) / np.bincount(patient_codes)[:, None]
    scores -= scores.mean(axis=0)
    _, site_codes = np.unique(sites[first], return_inverse=True)
    totals = _sums(scores, site_codes)
    spread = scores.T @ scores
    rank = np.linalg.matrix_rank(spread, 1e-9 * max(spread.max(), 1))
    freedom = site_codes.max() * rank
    if not freedom:
        return 1, 0
    between = totals.T @ (totals / np.bincount(site_codes)[:, None])
    statistic = (len(scores) - 1) * np.trace(between @ np.linalg.pinv(spread, 1e-9))
    p_value = float(chdtrc(freedom, statistic))
    explained = float((statistic - freedom) / (len(scores) * rank))
    return p_value, explained


def _scores(target: Target) -> np.ndarray:
    from scipy.stats import rankdata

    if target.classes:
        return np.eye(target.width)[target.values]
    if target.task == "survival":  # the events that are expected in that time, less those that happened
        return target.loss(np.zeros((len(target.values), 1)))[1]
    return rankdata(target.values)[:, None]


def _sums(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return np.column_stack([np.bincount(codes, column) for column in values.T])


def _is_scanner(title: str) -> bool:
    return title_key(title).startswith("scanner")
