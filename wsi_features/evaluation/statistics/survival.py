"""Kaplan-Meier curves, and the comparison of two groups' survival."""

from typing import NamedTuple

import numpy as np

from wsi_features.evaluation.statistics.intervals import Estimate
from wsi_features.training.targets import Target


class GroupComparison(NamedTuple):
    log_rank_p: float
    hazard_ratio: Estimate | None  # None if one group has no event


def survival_curve(times: np.ndarray, events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct times, and Kaplan and Meier's estimate after each."""
    distinct, which, leaving = np.unique(times, return_inverse=True, return_counts=True)
    return distinct, np.cumprod(1 - np.bincount(which, events) / leaving[::-1].cumsum()[::-1])


def compare_groups(target: Target, is_high: np.ndarray, variance_factor: float = 1) -> GroupComparison | None:
    """Compare the high-risk group with the rest, by the log-rank test and by Cox's model with Breslow's ties."""
    from scipy.optimize import brentq
    from scipy.special import chdtrc

    times, deaths = np.unique(target.values[target.events], return_counts=True)
    high, low = (group.sum() - np.sort(target.values[group]).searchsorted(times) for group in (is_high, ~is_high))
    observed, at_risk = (target.events & is_high).sum(), high + low

    def high_shares(log_ratio: float) -> np.ndarray:
        return high * np.exp(log_ratio) / (high * np.exp(log_ratio) + low)

    def excess(log_ratio: float) -> float:
        return observed - deaths @ high_shares(log_ratio)

    shares = high_shares(0)
    variance = deaths @ (shares * (1 - shares) * (at_risk - deaths) / np.maximum(at_risk - 1, 1))
    if not variance:
        return None
    p = float(chdtrc(1, excess(0) ** 2 / (variance_factor * variance)))
    if excess(-10) * excess(10) >= 0:
        return GroupComparison(p, None)
    log_ratio = brentq(excess, -10, 10)
    shares = high_shares(log_ratio)
    margin = 1.96 * np.sqrt(variance_factor / (deaths @ (shares * (1 - shares))))
    return GroupComparison(p, Estimate(*np.exp([log_ratio, log_ratio - margin, log_ratio + margin]).tolist()))
