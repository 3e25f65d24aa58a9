"""How good predictions are, with intervals from resampling the patients."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import sklearn
from sklearn import metrics

from wsi_features.learning.targets import Target

DRAWS = 1000
MAIN = {"classification": "auroc", "regression": "r2", "survival": "c_index"}
CHANCE = {"auroc": 0.5, "r2": 0, "c_index": 0.5}
TITLES = {"auroc": "AUROC", "balanced_accuracy": "Balanced accuracy", "average_precision": "Average precision"}
TITLES |= {"accuracy": "Accuracy", "r2": "R²", "mae": "Mean absolute error", "c_index": "C-index"}
_PAIRS_AT_ONCE = 4_000_000


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray) -> "Estimate":
        """From the value on all patients, followed by those on the draws."""
        drawn = values[1:][np.isfinite(values[1:])]
        return cls(float(values[0]), *np.percentile(drawn if len(drawn) else values[:1], [2.5, 97.5]).tolist())

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


class Resampled:
    """The same draws of patients serve every model, so that their differences are paired."""

    def __init__(self, target: Target, seed: int, draws: int = DRAWS) -> None:
        self._target = target
        # Within each class, so that no draw lacks one.
        strata = np.zeros(len(target.values)) if target.task == "regression" else target.strata(1)
        self._counts, random = np.ones((draws + 1, len(strata)), np.float32), np.random.default_rng(seed)
        for stratum in np.unique(strata):
            size = int((members := strata == stratum).sum())
            self._counts[1:, members] = random.multinomial(size, np.full(size, 1 / size), draws)

    def scores(self, predictions: np.ndarray, *, only_main: bool = False) -> dict[str, np.ndarray]:
        """By metric: the value on all patients, and then on each draw. Empty if the patients have one outcome."""
        target, truth = self._target, self._target.values
        if target.task == "survival":
            return {"c_index": found} if np.isfinite((found := self._concordance(predictions[:, 0]))[0]) else {}
        if len(present := np.unique(truth)) < 2:
            return {}
        if target.task == "regression":
            main = self._each(metrics.r2_score, truth, predictions[:, 0])
            return {"r2": main} | ({} if only_main else {"mae": self._mean(abs(truth - predictions[:, 0]))})
        judged = present[-1:] if len(target.classes) == 2 else present  # of several, each against the rest

        def over_classes(metric: Callable[..., float]) -> np.ndarray:
            return np.mean([self._each(metric, truth == number, predictions[:, number]) for number in judged], axis=0)

        if only_main:
            return {"auroc": over_classes(_area_under_roc)}
        is_right = predictions.argmax(axis=1) == truth
        return {
            "auroc": over_classes(_area_under_roc),
            "balanced_accuracy": np.mean([self._mean(is_right, truth == number) for number in present], axis=0),
            "average_precision": over_classes(_average_precision),
            "accuracy": self._mean(is_right),
        }

    def _mean(self, values: np.ndarray, among: np.ndarray | None = None) -> np.ndarray:
        among = np.ones(len(values)) if among is None else among.astype(float)
        return self._counts @ (values * among) / (self._counts @ among)

    def _each(self, metric: Callable[..., float], truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        with (
            sklearn.config_context(assume_finite=True, skip_parameter_validation=True),
            warnings.catch_warnings(action="ignore"),
        ):
            return np.array([metric(truth, predicted, sample_weight=counts) for counts in self._counts])

    def _concordance(self, risks: np.ndarray) -> np.ndarray:
        """Harrell's: of the pairs in which one patient is known to have had the event first, those ranked so."""
        times, events, counts = self._target.values, self._target.events, self._counts
        right, pairs = np.zeros((2, len(counts)))
        for rows in np.array_split(np.flatnonzero(events), int(events.sum()) * len(times) // _PAIRS_AT_ONCE + 1):
            is_first = (times[rows, None] < times) | (times[rows, None] == times) & ~events
            credit = is_first * (np.sign(risks[rows, None] - risks).astype(np.float32) + 1) / 2
            right += (counts @ credit.T * counts[:, rows]).sum(axis=1, dtype=float)
            pairs += (counts @ is_first.T.astype(np.float32) * counts[:, rows]).sum(axis=1, dtype=float)
        return right / np.where(pairs > 0, pairs, np.nan)


# From scikit-learn's curves, since its own scores spend twice as long on checking their input as on the work.
def _area_under_roc(truth: np.ndarray, scores: np.ndarray, sample_weight: np.ndarray) -> float:
    false, true, _ = metrics.roc_curve(
        truth, scores, pos_label=True, sample_weight=sample_weight, drop_intermediate=False
    )
    return float(np.trapezoid(true, false))


def _average_precision(truth: np.ndarray, scores: np.ndarray, sample_weight: np.ndarray) -> float:
    precision, recall, _ = metrics.precision_recall_curve(truth, scores, pos_label=True, sample_weight=sample_weight)
    return float(-np.diff(recall) @ precision[:-1])


def main_score(target: Target, predictions: np.ndarray) -> float | None:
    scores = Resampled(target, 0, draws=0).scores(predictions, only_main=True)
    return float(scores[MAIN[target.task]][0]) if scores else None
