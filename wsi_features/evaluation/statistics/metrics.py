"""Each metric of one fold, for many weightings of its bags at once.

A metric is a ratio, such as rightly ranked pairs over all pairs. For several classes, it is a mean of ratios.
"""

from typing import NamedTuple

import numpy as np

from wsi_features.training.targets import Target

MAIN = {"classification": "auroc", "regression": "r2", "survival": "c_index"}
CHANCE = {"auroc": 0.5, "r2": 0, "c_index": 0.5}
TITLES = {
    "auroc": "AUROC",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "balanced_accuracy": "Balanced accuracy",
    "average_precision": "Average precision",
    "accuracy": "Accuracy",
    "weighted_kappa": "Weighted kappa",
    "brier": "Brier score",
    "r2": "R²",
    "correlation": "Correlation",
    "mae": "Mean absolute error",
    "c_index": "C-index",
    "auc_at_horizon": "AUC at the horizon",
    "brier_at_horizon": "Brier score at the horizon",
}
_PAIRS_AT_ONCE = 4_000_000


class Ratio(NamedTuple):
    """A ratio has a value for each weighting. Where the denominator is 0, the metric is undefined."""

    numerator: np.ndarray
    denominator: np.ndarray
    weight: float | None = None  # of its fold among the others, if that is not the denominator


def main_ratios(target: Target, predictions: np.ndarray, weights: np.ndarray) -> list[Ratio]:
    """Compute the AUROC or the C-index. `weights` is (weightings, bags)."""
    if target.task == "survival":
        return [_concordance(target, predictions[:, 0], weights)]
    return [auroc(target.values == number, predictions[:, number], weights) for number in judged_classes(target)]


def other_ratios(
    target: Target, predictions: np.ndarray, calls: np.ndarray, weights: np.ndarray
) -> dict[str, list[Ratio]]:
    """Compute the task's other metrics, by name."""
    truth, everyone = target.values, np.ones(len(target.values), bool)

    def mean(values: np.ndarray, among: np.ndarray) -> Ratio:
        return Ratio(weights @ (values * among).astype(float), weights @ among.astype(np.float32))

    if target.task == "survival":
        return {}
    if target.task == "regression":
        predicted = predictions[:, 0]
        spreads = _covariance(truth, truth, weights) * _covariance(predicted, predicted, weights)
        correlation = Ratio(_covariance(truth, predicted, weights), np.sqrt(np.maximum(spreads, 0)), len(truth))
        return {"correlation": [correlation], "mae": [mean(abs(truth - predicted), everyone)]}
    recalls = [mean(calls == truth, truth == number) for number in range(target.width)]
    squared_errors = ((predictions - np.eye(target.width)[truth]) ** 2)[:, judged_classes(target)].sum(axis=1)
    found = (
        {"sensitivity": [recalls[target.positive]], "specificity": [recalls[1 - target.positive]]}
        if target.is_binary
        else {}
    )
    found |= {
        "balanced_accuracy": recalls,
        "average_precision": [
            _average_precision(*_by_rank(truth == number, predictions[:, number], weights))
            for number in judged_classes(target)
        ],
        "accuracy": [mean(calls == truth, everyone)],
    }
    if target.is_ordered and not target.is_binary:
        found["weighted_kappa"] = [_quadratic_kappa(truth, calls, weights)]
    return found | {"brier": [mean(squared_errors, everyone)]}


def judged_classes(target: Target) -> list[int]:
    """List the classes that are each judged against the rest."""
    return [target.positive] if target.is_binary else list(range(target.width))


def _by_rank(is_member: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sum the members' weights and the others' at each distinct score, from the highest down."""
    order = np.argsort(-scores, kind="stable")
    starts = np.flatnonzero(np.diff(scores[order], prepend=np.inf))
    ranked = weights[:, order]
    members = ranked * is_member[order]
    if len(starts) == len(scores):
        return members, ranked - members
    return np.add.reduceat(members, starts, axis=1), np.add.reduceat(ranked - members, starts, axis=1)


def auroc(is_member: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> Ratio:
    members, others = _by_rank(is_member, scores, weights)
    above = members.cumsum(axis=1) - members / 2
    return Ratio((above * others).sum(axis=1, dtype=float), members.sum(axis=1, dtype=float) * others.sum(axis=1))


def _average_precision(members: np.ndarray, others: np.ndarray) -> Ratio:
    found = members.cumsum(axis=1)
    precision = found / np.maximum(found + others.cumsum(axis=1), 1)
    has_others = others.any(axis=1)
    return Ratio((members * precision).sum(axis=1, dtype=float) * has_others, found[:, -1] * has_others)


def _covariance(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sum the products of the deviations from the weighted means."""
    first, second = (values - values[0] for values in (first.astype(float), second.astype(float)))
    return weights @ (first * second) - (weights @ first) * (weights @ second) / np.maximum(weights.sum(axis=1), 1)


def _quadratic_kappa(truth: np.ndarray, calls: np.ndarray, weights: np.ndarray) -> Ratio:
    agreement = 2 * _covariance(truth, calls, weights)
    return Ratio(agreement, agreement + weights @ (truth - calls).astype(float) ** 2)


# Kappa's chance agreement depends on the mix of grades, so it is taken over a whole repeat, and not within folds.
POOLED = {"weighted_kappa": _quadratic_kappa}


def _concordance(target: Target, risks: np.ndarray, weights: np.ndarray) -> Ratio:
    """Compute Harrell's C: of the pairs in which one patient is known to have had the event first, those ranked so."""
    times, events = target.values, target.events
    right, pairs = np.zeros((2, len(weights)))
    for rows in np.array_split(np.flatnonzero(events), int(events.sum()) * len(times) // _PAIRS_AT_ONCE + 1):
        is_first = (times[rows, None] < times) | ((times[rows, None] == times) & ~events)
        credit = is_first * (np.sign(risks[rows, None] - risks).astype(np.float32) + 1) / 2
        right += (weights @ credit.T * weights[:, rows]).sum(axis=1, dtype=float)
        pairs += (weights @ is_first.T.astype(np.float32) * weights[:, rows]).sum(axis=1, dtype=float)
    return Ratio(right, pairs)
