"""Each metric of one fold, for many weightings of its cases at once.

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


class MetricRatio(NamedTuple):
    """A metric's numerator and denominator, for each weighting. Where the denominator is 0, it is undefined."""

    numerator: np.ndarray
    denominator: np.ndarray
    weight: float | None = None  # of its fold among the others, if that is not the denominator


def main_ratios(target: Target, predictions: np.ndarray, weights: np.ndarray) -> list[MetricRatio]:
    """Compute the AUROC or the C-index. `weights` is (weightings, cases)."""
    if target.task == "survival":
        return [_concordance(target, predictions[:, 0], weights)]
    return [auroc(target.values == number, predictions[:, number], weights) for number in judged_classes(target)]


def other_ratios(
    target: Target, predictions: np.ndarray, calls: np.ndarray, weights: np.ndarray
) -> dict[str, list[MetricRatio]]:
    """Compute the task's other metrics, by name."""
    truth = target.values
    everyone = np.ones(len(truth), bool)

    def mean(values: np.ndarray, among: np.ndarray) -> MetricRatio:
        return MetricRatio(weights @ (values * among).astype(float), weights @ among.astype(np.float32))

    if target.task == "survival":
        return {}
    if target.task == "regression":
        predicted = predictions[:, 0]
        spreads = _covariance(truth, truth, weights) * _covariance(predicted, predicted, weights)
        correlation = MetricRatio(_covariance(truth, predicted, weights), np.sqrt(np.maximum(spreads, 0)), len(truth))
        return {"correlation": [correlation], "mae": [mean(abs(truth - predicted), everyone)]}
    recalls = [mean(calls == truth, truth == number) for number in range(target.width)]
    judged = judged_classes(target)
    ratios = {}
    if target.is_binary:
        ratios["sensitivity"] = [recalls[target.positive]]
        ratios["specificity"] = [recalls[1 - target.positive]]
    ratios["balanced_accuracy"] = recalls
    ratios["average_precision"] = [
        _average_precision(truth == number, predictions[:, number], weights) for number in judged
    ]
    ratios["accuracy"] = [mean(calls == truth, everyone)]
    if target.is_ordered and not target.is_binary:
        ratios["weighted_kappa"] = [_quadratic_kappa(truth, calls, weights)]
    squared_errors = (predictions - np.eye(target.width)[truth]) ** 2
    ratios["brier"] = [mean(squared_errors[:, judged].sum(axis=1), everyone)]
    return ratios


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


def auroc(is_member: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> MetricRatio:
    members, others = _by_rank(is_member, scores, weights)
    above = members.cumsum(axis=1) - members / 2
    concordant = (above * others).sum(axis=1, dtype=float)
    pairs = members.sum(axis=1, dtype=float) * others.sum(axis=1)
    return MetricRatio(concordant, pairs)


def _average_precision(is_member: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> MetricRatio:
    members, others = _by_rank(is_member, scores, weights)
    true_positives = members.cumsum(axis=1)
    false_positives = others.cumsum(axis=1)
    precision = true_positives / np.maximum(true_positives + false_positives, 1)
    summed = (members * precision).sum(axis=1, dtype=float)
    has_others = others.any(axis=1)  # without them it is undefined
    return MetricRatio(np.where(has_others, summed, 0), np.where(has_others, true_positives[:, -1], 0))


def _covariance(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sum the products of the deviations from the weighted means."""
    first = first.astype(float) - float(first[0])
    second = second.astype(float) - float(second[0])
    return weights @ (first * second) - (weights @ first) * (weights @ second) / np.maximum(weights.sum(axis=1), 1)


def _quadratic_kappa(truth: np.ndarray, calls: np.ndarray, weights: np.ndarray) -> MetricRatio:
    agreement = 2 * _covariance(truth, calls, weights)
    return MetricRatio(agreement, agreement + weights @ (truth - calls).astype(float) ** 2)


# Kappa's chance agreement depends on the mix of grades, so it is taken over a whole repeat, and not within folds.
POOLED = {"weighted_kappa": _quadratic_kappa}


def _concordance(target: Target, risks: np.ndarray, weights: np.ndarray) -> MetricRatio:
    """Compute Harrell's C: of the pairs in which one patient is known to have had the event first, those ranked so."""
    times = target.values
    events = target.events
    concordant = np.zeros(len(weights))
    pairs = np.zeros(len(weights))
    block_count = int(events.sum()) * len(times) // _PAIRS_AT_ONCE + 1
    for rows in np.array_split(np.flatnonzero(events), block_count):
        is_first = (times[rows, None] < times) | ((times[rows, None] == times) & ~events)
        credit = is_first * (np.sign(risks[rows, None] - risks).astype(np.float32) + 1) / 2
        concordant += (weights @ credit.T * weights[:, rows]).sum(axis=1, dtype=float)
        pairs += (weights @ is_first.T.astype(np.float32) * weights[:, rows]).sum(axis=1, dtype=float)
    return MetricRatio(concordant, pairs)
