"""Scoring within folds, with 95% intervals from resampling the patients."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from wsi_features.evaluation.statistics.metrics import MAIN, POOLED, MetricRatio, main_ratios, other_ratios
from wsi_features.training.targets import Target

RESAMPLES = 1000
SEED = 0  # always the same, so that a table alone decides its intervals
# In cross-validation two patients meet twice: each trains the model that scores the other. Resampling the scores sees
# only one of those meetings, so on noise it finds about half of the variance. The factors come from simulation.
# R² needs all of that where a model fits noise, and has no Wilson interval to widen it further.
CROSS_VALIDATION_FACTORS = {"classification": 1.8, "survival": 1.8, "regression": 2.0}
_SHARES = (
    "auroc",
    "c_index",
    "sensitivity",
    "specificity",
    "balanced_accuracy",
    "average_precision",
    "accuracy",
    "auc_at_horizon",
    "share",
)
_COUNTS = ("sensitivity", "specificity", "accuracy")
_LIMITS = {
    "r2": (-np.inf, 1),
    "correlation": (-1, 1),
    "weighted_kappa": (-1, 1),
    "mae": (0, np.inf),
    "brier": (0, 2),
    "brier_at_horizon": (0, 1),
}

Part = tuple[int, np.ndarray]  # a repeat, and the cases of one of its folds


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


@dataclass(frozen=True, kw_only=True)
class Score:
    """One metric: its weighted mean over the folds, that on each resample, and each fold's own value if it has one."""

    value: float
    resampled: np.ndarray
    folds: list[float | None]
    patients: int  # in the folds that have a value
    rarest: int  # of those, the patients of the rarest class, or with an event
    size: float  # roughly the number of independent trials behind it, which limits Wilson's interval
    factor: float  # by which cross-validation widens its variance

    def estimate(self, metric: str) -> Estimate:
        variance = _variance(self.resampled, self.factor)
        quantile = _quantile(self.rarest)
        if metric not in _SHARES:
            low, high = _LIMITS[metric]
            value = min(max(self.value, low), high)
            margin = quantile * np.sqrt(variance)
            return Estimate(value, float(max(value - margin, low)), float(min(value + margin, high)))
        value = min(max(self.value, 0), 1)
        spread = value * (1 - value)
        if spread < 1e-9:  # no resample can show an error that the patients do not have
            return _wilson(value, self.size, 1.96)
        if variance < 1e-12:
            return Estimate(value, value, value)
        return _wilson(value, min(spread / variance, 4 * self.size), quantile)

    def minus(self, other: Score, metric: str) -> Estimate:
        """Give the paired difference from a score that the same Scorer has made."""
        value = self.value - other.value
        variance = _variance(self.resampled - other.resampled, max(self.factor, other.factor))
        margin = float(_quantile(min(self.rarest, other.rarest)) * np.sqrt(variance))
        if metric not in _SHARES:
            return Estimate(value, value - margin, value + margin)
        if min(self.value, other.value) > 1 - 1e-9:  # two perfect scores may hide a difference that no resample shows
            margin = 1 - _wilson(1, min(self.size, other.size), 1.96).low
        return Estimate(value, max(value - margin, -1), min(value + margin, 1))


class Scorer:
    """Score predictions against one target. The same resamples serve every model, so differences are paired.

    `patients` names each case's patient. `folds` (repeats, cases) has each case's fold, counted from 0, and
    `predictions` has a further axis for the outputs.
    """

    def __init__(self, target: Target, patients: np.ndarray, seed: int = SEED) -> None:
        self._target = target
        self._patients = np.unique(patients, return_inverse=True)[1]
        # Within each class, as the folds are drawn. A patient's slides are drawn together.
        self._strata = np.zeros(len(patients), int) if target.task == "regression" else target.strata(1)
        self._weights = resampled_weights(patients, self._strata, seed)

    def main(self, predictions: np.ndarray, folds: np.ndarray, *, is_cross_validated: bool = False) -> Score | None:
        """Score by the task's main metric, unless no fold has two outcomes. Several folds mean cross-validation."""
        target = self._target
        parts = parts_of(folds)
        if target.task == "regression":
            return self._r2(predictions[..., 0], parts, self._factor(folds, is_cross_validated))
        ratios = [
            main_ratios(target.of(rows), predictions[repeat, rows], self._weights[:, rows]) for repeat, rows in parts
        ]
        return self._combined(ratios, parts, self._factor(folds, is_cross_validated))

    def scores(self, predictions: np.ndarray, calls: np.ndarray, folds: np.ndarray) -> dict[str, Score]:
        """Score by every metric that is defined."""
        target = self._target
        parts = parts_of(folds)
        factor = self._factor(folds, is_cross_validated=False)
        by_fold = [
            other_ratios(target.of(rows), predictions[repeat, rows], calls[repeat, rows], self._weights[:, rows])
            for repeat, rows in parts
        ]
        scores = {MAIN[target.task]: self.main(predictions, folds)}
        for name in by_fold[0]:
            score = self._combined([ratios[name] for ratios in by_fold], parts, factor, is_count=name in _COUNTS)
            if name in POOLED:
                fold_values: list[float | None] = score.folds if score else [None] * len(parts)
                score = self._pooled(name, calls, factor, fold_values)
            scores[name] = score
        if len(np.unique(target.values)) < 2:
            scores.pop("balanced_accuracy", None)
        return {name: score for name, score in scores.items() if score}

    def _pooled(self, metric: str, calls: np.ndarray, factor: float, fold_values: list[float | None]) -> Score | None:
        """Score each repeat as a whole, and keep the folds' own values beside the result."""
        truth = self._target.values
        by_repeat = [[POOLED[metric](truth, row, self._weights)] for row in calls]
        whole_repeats = [(repeat, np.arange(len(truth))) for repeat in range(len(calls))]
        score = self._combined(by_repeat, whole_repeats, factor)
        return replace(score, folds=fold_values) if score else None

    def _factor(self, folds: np.ndarray, is_cross_validated: bool) -> float:
        if is_cross_validated or folds.max() > 0:
            return CROSS_VALIDATION_FACTORS[self._target.task]
        return 1

    def _r2(self, predicted: np.ndarray, parts: list[Part], factor: float) -> Score | None:
        """Compare each fold's squared error with the variance of all labels, since a small fold's own may be 0."""
        truth = self._target.values
        if not np.ptp(truth):
            return None
        errors = (predicted - truth) ** 2
        deviations = (truth - truth.mean()) ** 2
        share = errors.mean() / deviations.mean()
        # To first order, so that a resample of nearly equal labels divides by nothing small.
        weights = self._weights[1:]
        spreads = weights @ deviations - (weights @ (truth - truth.mean())) ** 2 / weights.sum(axis=1)
        resampled = 1 - share - (weights @ errors.mean(axis=0) - share * spreads) / deviations.sum()
        folds: list[float | None] = [float(1 - errors[part].mean() / deviations.mean()) for part in parts]
        count = len(np.unique(self._patients))
        return Score(
            value=float(1 - share),
            resampled=resampled,
            folds=folds,
            patients=count,
            rarest=count,
            size=count,
            factor=factor,
        )

    def _combined(
        self, by_fold: list[list[MetricRatio]], parts: list[Part], factor: float, *, is_count: bool = False
    ) -> Score | None:
        """Average over the folds, each by its weight, and then over the classes."""
        shares = []
        fold_values: list[list[float]] = [[] for _ in by_fold]
        is_used = np.zeros(len(self._patients), bool)
        for of_class in zip(*by_fold, strict=True):
            numerator = np.zeros(len(self._weights))
            denominator = np.zeros(len(self._weights))
            for ratio, values, (_, rows) in zip(of_class, fold_values, parts, strict=True):
                whole = float(ratio.denominator[0])  # the first weighting is the sample itself
                if whole > 0:
                    scale = (ratio.weight or whole) / whole
                    numerator += scale * ratio.numerator
                    denominator += scale * ratio.denominator
                    values.append(float(ratio.numerator[0]) / whole)
                    is_used[rows] = True
            if denominator[0]:
                shares.append(numerator / np.where(denominator > 0, denominator, np.nan))
        if not shares:
            return None
        mean = np.mean(shares, axis=0)
        strata = [1] if self._target.task == "survival" else np.unique(self._strata[is_used])
        rarest = min(len(np.unique(self._patients[is_used & (self._strata == stratum)])) for stratum in strata)
        last_repeat, _ = parts[-1]
        repeats = last_repeat + 1
        return Score(
            value=float(mean[0]),
            resampled=mean[1:],
            folds=[float(np.mean(values)) if values else None for values in fold_values],
            patients=len(np.unique(self._patients[is_used])),
            rarest=rarest,
            size=float(denominator[0]) / repeats if is_count else rarest,
            factor=factor,
        )


def resampled_weights(patients: np.ndarray, strata: np.ndarray, seed: int = SEED) -> np.ndarray:
    """Count how often each case is drawn, in a row for each resample. The first row has every case once."""
    _, first, numbers = np.unique(patients, return_index=True, return_inverse=True)
    counts = np.ones((RESAMPLES + 1, len(first)), np.float32)
    random = np.random.default_rng(seed)
    for stratum in np.unique(strata[first]):
        members = strata[first] == stratum
        size = int(members.sum())
        draws = random.integers(size, size=(RESAMPLES, size)) + size * np.arange(RESAMPLES)[:, None]
        counts[1:, members] = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
    return counts[:, numbers]


def parts_of(folds: np.ndarray) -> list[Part]:
    """List the cases of each fold of each repeat."""
    parts = []
    for repeat, row in enumerate(folds):
        for fold in np.unique(row):
            parts.append((repeat, np.flatnonzero(row == fold)))
    return parts


def _quantile(count: int) -> float:
    """Give the quantile of Student's t for a 95% interval from that many patients."""
    from scipy.special import stdtrit

    return float(stdtrit(max(count - 1, 2), 0.975))


def _variance(resampled: np.ndarray, factor: float) -> float:
    known = resampled[np.isfinite(resampled)]
    return float(factor * known.var()) if len(known) else 0


def _wilson(share: float, size: float, quantile: float) -> Estimate:
    """Give Wilson's interval, which stays true near 0 and 1, for a share of that many independent trials."""
    denominator = 1 + quantile**2 / size
    centre = (share + quantile**2 / (2 * size)) / denominator
    margin = quantile * np.sqrt(share * (1 - share) / size + quantile**2 / (4 * size**2)) / denominator
    low = min(max(centre - margin, 0), share)
    high = max(min(centre + margin, 1), share)
    return Estimate(share, float(low), float(high))
