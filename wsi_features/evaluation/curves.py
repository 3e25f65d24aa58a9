"""The curves, confusion counts and worst misses that a result shows. All repeats count in each."""

from typing import NamedTuple

import numpy as np

from wsi_features.evaluation.scored import ModelResult, Scored
from wsi_features.evaluation.statistics.metrics import judged_classes
from wsi_features.evaluation.statistics.survival import kaplan_meier
from wsi_features.training.targets import Target

_CALIBRATION_BINS = 10
_CASES_IN_A_BIN = 15


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray


class Roc(NamedTuple):
    mean: Curve  # the area under it is the class's AUROC
    folds: list[Curve]


class Confusion(NamedTuple):
    counts: np.ndarray  # by true and called class, summed over the repeats
    repeats: int
    thresholds: list[float]  # those that were used, from the lowest; none with more than two classes


class Miss(NamedTuple):
    case: int  # its place among the scored cases
    name: str
    truth: str  # such as "It is LUAD"
    answer: str  # such as "LUSC (the probability of LUAD is 0.12)"


class RiskCurve(NamedTuple):
    curve: Curve
    low: np.ndarray  # the 95% band, at the curve's times
    high: np.ndarray
    censored: Curve
    times: np.ndarray  # each patient's, so that `(times >= t).sum()` is the number at risk
    events: int


def roc_curves(target: Target, result: ModelResult) -> dict[str, Roc]:
    """Give each judged class's curve in each fold, and their mean, in which a fold counts by its pairs."""
    from sklearn.metrics import roc_curve

    by_class = {}
    for number in judged_classes(target):
        curves = []
        pair_counts = []
        for folds, predictions in zip(result.folds, result.predictions, strict=True):
            for fold in np.unique(folds):
                in_fold = folds == fold
                is_member = target.values[in_fold] == number
                pair_count = is_member.sum() * (~is_member).sum()
                if pair_count:
                    false_positive_rates, true_positive_rates, _ = roc_curve(is_member, predictions[in_fold, number])
                    curves.append(Curve(false_positive_rates, true_positive_rates))
                    pair_counts.append(pair_count)
        if curves:
            by_class[target.classes[number]] = Roc(_mean_curve(curves, pair_counts), curves)
    return by_class


def _mean_curve(curves: list[Curve], weights: list[int]) -> Curve:
    corners = np.unique(np.concatenate([curve.x for curve in curves]))
    steps = (corners[:, None] + [-1e-12, 1e-12]).ravel()  # both ends of a vertical stretch
    heights = np.average([np.interp(steps, *curve) for curve in curves], axis=0, weights=weights)
    return Curve(steps.clip(0, 1), heights)


def calibration_curves(target: Target, result: ModelResult) -> dict[str, Curve]:
    """Give each judged class's mean probability and observed share, in bins of equal size."""
    truth = np.tile(target.values, result.repeats)
    wanted_bins = np.clip(len(target.values) // _CASES_IN_A_BIN, 2, _CALIBRATION_BINS)
    bin_count = min(wanted_bins, len(truth))
    by_class = {}
    for number in judged_classes(target):
        probabilities = result.predictions[..., number].ravel()
        bins = np.array_split(np.argsort(probabilities, kind="stable"), bin_count)
        predicted = [probabilities[rows].mean() for rows in bins]
        observed = [(truth[rows] == number).mean() for rows in bins]
        by_class[target.classes[number]] = Curve(np.array(predicted), np.array(observed))
    return by_class


def scatter(target: Target, result: ModelResult) -> Curve:
    """Give a point for each case and repeat: the true number, and the predicted one."""
    return Curve(np.tile(target.values, result.repeats), result.predictions[..., 0].ravel())


def risk_curves(scored: Scored, result: ModelResult) -> dict[str, RiskCurve]:
    """Give the Kaplan-Meier curves of the two risk groups. A patient counts once, where most of their slides are."""
    target = scored.target
    outcomes = np.column_stack([scored.patients, target.values, target.events])
    _, first, patients = np.unique(outcomes, axis=0, return_index=True, return_inverse=True)
    is_high = np.bincount(patients, result.is_high_risk) > np.bincount(patients) / 2
    by_group = {}
    for name, rows in (("Low risk", first[~is_high]), ("High risk", first[is_high])):
        if len(rows):
            by_group[name] = _risk_curve(target.of(rows))
    return by_group


def _risk_curve(group: Target) -> RiskCurve:
    times, shares, low, high = kaplan_meier(group.values, group.events)
    censored_times = np.unique(group.values[~group.events])
    return RiskCurve(
        curve=Curve(np.append(0, times), np.append(1, shares)),
        low=np.append(1, low),
        high=np.append(1, high),
        censored=Curve(censored_times, shares[times.searchsorted(censored_times)]),
        times=group.values,
        events=int(group.events.sum()),
    )


def confusion(target: Target, result: ModelResult) -> Confusion:
    counts = np.zeros((target.width, target.width), int)
    np.add.at(counts, (np.tile(target.values, result.repeats), result.calls.ravel()), 1)
    thresholds = result.used_thresholds if target.is_binary else []
    return Confusion(counts, result.repeats, thresholds)


def misses(scored: Scored, result: ModelResult, most: int = 6) -> list[Miss]:
    """List the cases with the largest mean error over the repeats. A class that was called rightly is no error."""
    target = scored.target
    errors = _errors(target, result).mean(axis=0)
    worst = np.argsort(-errors, kind="stable")[:most].tolist()
    return [
        Miss(case, str(scored.ids[case]), _truth(target, case), _answer(target, result, case))
        for case in worst
        if errors[case] > 0
    ]


def _errors(target: Target, result: ModelResult) -> np.ndarray:
    """Measure how wrong each answer is, by repeat and case."""
    from scipy.stats import rankdata

    if target.classes:
        of_true_class = result.predictions[:, np.arange(len(target.values)), target.values]
        return np.where(result.calls != target.values, 1 - of_true_class, 0)
    if target.task == "regression":
        return abs(result.predictions[..., 0] - target.values)
    excess = rankdata(result.predictions[..., 0], axis=1) - rankdata(-target.values)
    return np.where(target.events, abs(excess), excess)  # a censored time shows only that a high risk was wrong


def _truth(target: Target, case: int) -> str:
    value = target.values[case]
    if target.classes:
        return f"It is {target.classes[value]}"
    if target.task == "regression":
        return f"It is {value:.4g}"
    outcome = "The event came" if target.events[case] else "It was still without the event"
    return f"{outcome} at {value:.4g}"


def _answer(target: Target, result: ModelResult, case: int) -> str:
    mean = result.predictions[:, case].mean(axis=0)
    averaged = f", on average over {result.repeats} repeats" if result.repeats > 1 else ""
    if target.task == "regression":
        return f"{mean[0]:.4g}{averaged}"
    if target.task == "survival":
        group = "high" if result.is_high_risk[case] else "low"
        return f"{group} risk ({mean[0]:+.2f}{averaged})"
    truth = target.values[case]
    wrong = [call for call in result.calls[:, case].tolist() if call != truth]
    called = " or ".join(target.classes[call] for call in sorted(set(wrong)))
    measure = "probability"
    if result.repeats > 1:
        called += f" in {len(wrong)} of {result.repeats} repeats"
        measure = "mean probability"
    return f"{called} (the {measure} of {target.classes[truth]} is {mean[truth]:.3g})"
