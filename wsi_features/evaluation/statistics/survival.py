"""Kaplan-Meier curves, and the comparison of two groups' survival."""

from typing import NamedTuple

import numpy as np

from wsi_features.evaluation.statistics.intervals import Estimate
from wsi_features.training.targets import Target


class GroupComparison(NamedTuple):
    log_rank_p: float
    hazard_ratio: Estimate | None  # None if it would be 0 or infinite
    variance_factor: float = 1  # by which cross-validation widens the test and the interval

    @property
    def is_widened(self) -> bool:
        return self.variance_factor > 1

    @property
    def p_in_words(self) -> str:
        widened = " (widened for cross-validation)" if self.is_widened else ""
        return f"p = {self.log_rank_p:.2g}{widened}"


class Survival(NamedTuple):
    """Kaplan and Meier's estimate after each distinct time, with its pointwise 95% interval."""

    times: np.ndarray
    shares: np.ndarray
    low: np.ndarray
    high: np.ndarray


def kaplan_meier(times: np.ndarray, events: np.ndarray) -> Survival:
    """Estimate the survival curve, with Greenwood's interval on the log-log scale, which stays between 0 and 1."""
    from statsmodels.duration.survfunc import SurvfuncRight

    distinct = np.unique(times)
    with np.errstate(all="ignore"):  # a share of 0 or 1 has no interval on that scale
        fit = SurvfuncRight(times, events.astype(int))
        passed = fit.surv_times.searchsorted(distinct, side="right")
        shares = np.append(1, fit.surv_prob)[passed]
        errors = np.append(0, fit.surv_prob_se)[passed]
        power = np.exp(np.nan_to_num(1.96 * errors / (shares * -np.log(shares))))
        return Survival(distinct, shares, shares**power, shares ** (1 / power))


def compare_groups(target: Target, is_high: np.ndarray, variance_factor: float = 1) -> GroupComparison | None:
    """Compare the high-risk group with the rest, by the log-rank test and by Cox's model with Efron's ties."""
    from scipy.special import chdtrc
    from statsmodels.duration.hazard_regression import PHReg
    from statsmodels.duration.survfunc import survdiff

    if is_high.all() or not is_high.any():
        return None
    times = target.values.astype(float)
    events = target.events.astype(int)
    both_at_risk = times <= min(times[is_high].max(), times[~is_high].max())
    is_informative = target.events & both_at_risk
    if not is_informative.any():
        return None
    try:
        statistic = survdiff(times, events, is_high.astype(int))[0]
    except np.linalg.LinAlgError:  # all who were at risk had their event at once
        return None
    p = float(chdtrc(1, statistic / variance_factor))
    if len(set(is_high[is_informative])) < 2:
        return GroupComparison(p, None, variance_factor)
    fit = PHReg(times, is_high[:, None].astype(float), events, ties="efron").fit()
    margin = 1.96 * np.sqrt(variance_factor) * fit.bse[0]
    ratios = np.exp(fit.params[0] + np.array([0, -margin, margin]))
    return GroupComparison(p, Estimate(*ratios.tolist()), variance_factor)
