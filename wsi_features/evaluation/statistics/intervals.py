"""Scoring within folds, with 95% intervals from resampling the patients."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wsi_features.evaluation.statistics.metrics import MAIN, Ratio, main_ratios, other_ratios
from wsi_features.training.folds import NOT_TESTED
from wsi_features.training.targets import Target

RESAMPLES = 1000
# In cross-validation two patients meet twice: each trains the model that scores the other. Resampling the scores sees
# only one of those meetings, so on noise it finds about half of the variance. The factors come from simulation.
# R² needs less, since a model that has found nothing predicts nearly the mean.
CROSS_VALIDATION_FACTORS = {"classification": 1.8, "survival": 1.8, "regression": 1.3}
_SHARES = ("auroc", "c_index", "sensitivity", "specificity", "balanced_accuracy", "average_precision", "accuracy")
_LIMITS = {"r2": (-np.inf, 1), "correlation": (-1, 1), "weighted_kappa": (-1, 1), "mae": (0, np.inf), "brier": (0, 2)}


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


@dataclass(frozen=True)
class Score:
    """One metric: its mean over the folds, that on each resample, and each fold's own value where it has one."""

    value: float
    resampled: np.ndarray
    folds: list[float | None]
    size: float  # the number of patients that it rests on most


class Scorer:
    """The same resamples serve every model, so that their differences are paired.

    `folds` (repeats, bags) has each bag's fold, counted from 0. `patients` has a number for each bag's patient.
    """

    def __init__(
        self, target: Target, patients: np.ndarray, folds: np.ndarray, seed: int, *, is_cross_validated: bool
    ) -> None:
        self._target = target
        self._folds = [(repeat, own == number) for repeat, own in enumerate(folds) for number in range(folds.max() + 1)]
        self._factor = CROSS_VALIDATION_FACTORS[target.task] if is_cross_validated else 1
        is_tested = (folds != NOT_TESTED).any(axis=0)
        # Within each class, as the folds are drawn. A patient's slides are drawn together.
        strata = np.zeros(len(patients), int) if target.task == "regression" else target.strata(1)
        names, first, owners = np.unique(patients[is_tested], return_index=True, return_inverse=True)
        counts, random = np.ones((RESAMPLES + 1, len(names)), np.float32), np.random.default_rng(seed)
        for stratum in np.unique(strata[is_tested][first]):
            members = strata[is_tested][first] == stratum
            size = int(members.sum())
            draws = random.integers(size, size=(RESAMPLES, size)) + size * np.arange(RESAMPLES)[:, None]
            counts[1:, members] = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
        self._weights = np.zeros((RESAMPLES + 1, len(patients)), np.float32)
        self._weights[:, is_tested] = counts[:, owners]
        present = [1] if target.task == "survival" else np.unique(strata[is_tested])
        self._rarest = min(
            (len(np.unique(patients[is_tested & (strata == stratum)])) for stratum in present), default=0
        )

    def main(self, predictions: np.ndarray) -> Score | None:
        """Score predictions (repeats, bags, outputs) by the task's main metric, unless no fold has two outcomes."""
        ratios = [
            main_ratios(self._target.of(rows), predictions[repeat, rows], self._weights[:, rows]) if rows.any() else []
            for repeat, rows in self._folds
        ]
        return self._combined(ratios)

    def scores(self, predictions: np.ndarray, calls: np.ndarray) -> dict[str, Score]:
        """Score by every metric that is defined."""
        by_name = defaultdict(list)
        for repeat, rows in self._folds:
            own = (self._target.of(rows), predictions[repeat, rows], calls[repeat, rows], self._weights[:, rows])
            for name, ratios in other_ratios(*own).items() if rows.any() else ():
                by_name[name].append(ratios)
        found = {MAIN[self._target.task]: self.main(predictions)}
        found |= {
            name: self._combined(ratios, is_count=name in ("sensitivity", "specificity", "accuracy"))
            for name, ratios in by_name.items()
        }
        return {name: score for name, score in found.items() if score}

    def estimate(self, metric: str, score: Score) -> Estimate:
        value, variance = score.value, self._variance(score.resampled)
        if metric not in _SHARES:
            low, high = _LIMITS[metric]
            margin = self._quantile * np.sqrt(variance)
            return Estimate(value, float(max(value - margin, low)), float(min(value + margin, high)))
        value = min(max(value, 0), 1)
        spread = value * (1 - value)
        if spread < 1e-9:  # no resample can show an error that the patients do not have
            return _wilson(value, score.size, 1.96)
        if variance < 1e-12:
            return Estimate(value, value, value)
        return _wilson(value, min(spread / variance, 4 * score.size), self._quantile)

    def difference(self, first: Score, second: Score) -> Estimate:
        value = first.value - second.value
        margin = float(self._quantile * np.sqrt(self._variance(first.resampled - second.resampled)))
        if self._target.task == "regression":
            return Estimate(value, value - margin, value + margin)
        if min(first.value, second.value) > 1 - 1e-9:  # two perfect scores may hide a difference that no resample shows
            margin = 1 - _wilson(1, first.size, 1.96).low
        return Estimate(value, max(value - margin, -1), min(value + margin, 1))

    @property
    def _quantile(self) -> float:
        from scipy.special import stdtrit

        return float(stdtrit(max(self._rarest - 1, 2), 0.975))

    def _variance(self, resampled: np.ndarray) -> float:
        known = resampled[np.isfinite(resampled)]
        return float(self._factor * known.var()) if len(known) else 0

    def _combined(self, by_fold: list[list[Ratio]], *, is_count: bool = False) -> Score | None:
        """Average over the folds, and then over the classes. In a resample, a fold counts by its share of it."""
        shares, fold_values, size = [], [list[float]() for _ in by_fold], 0.0
        for part in range(max(map(len, by_fold))):
            numerator, denominator = np.zeros((2, len(self._weights)))
            for ratios, values in zip(by_fold, fold_values, strict=True):
                if ratios and (whole := ratios[part].denominator[0]) > 0:
                    numerator += ratios[part].numerator / whole
                    denominator += ratios[part].denominator / whole
                    values.append(float(ratios[part].numerator[0] / whole))
                    size += whole
            if denominator[0]:
                shares.append(numerator / np.where(denominator > 0, denominator, np.nan))
        if not shares:
            return None
        mean, repeats = np.mean(shares, axis=0), self._folds[-1][0] + 1
        folds = [float(np.mean(values)) if values else None for values in fold_values]
        return Score(float(mean[0]), mean[1:], folds, size / repeats if is_count else self._rarest)


def _wilson(share: float, size: float, quantile: float) -> Estimate:
    """Give Wilson's interval, which stays true near 0 and 1, for a share of that many independent trials."""
    centre = (share + quantile**2 / (2 * size)) / (1 + quantile**2 / size)
    margin = quantile * np.sqrt(share * (1 - share) / size + quantile**2 / (4 * size**2)) / (1 + quantile**2 / size)
    return Estimate(share, float(min(max(centre - margin, 0), share)), float(max(min(centre + margin, 1), share)))
