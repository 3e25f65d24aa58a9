"""Curves and dots for the chart macro of assets/results.html, which draws a unit square."""

from dataclasses import dataclass

import numpy as np
from sklearn.metrics import roc_curve

from wsi_features.learning.targets import Target


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    y_title: str
    lines: list[tuple[str, str]]  # each with its name and its points
    x_range: tuple[float, float] = (0, 1)
    y_range: tuple[float, float] = (0, 1)
    has_diagonal: bool = True
    dots: tuple[tuple[float, float], ...] = ()


def chart_of(target: Target, predictions: np.ndarray) -> Chart:
    if target.task == "survival":
        return _kaplan_meier(target, predictions[:, 0])
    if target.task == "regression":
        pairs = np.column_stack([target.values, predictions[:, 0]])
        span = float(pairs.min()), float(pairs.max())
        dots = ((pairs - span[0]) / (span[1] - span[0])).round(3).tolist()
        return Chart("Predicted and true values", "True", "Predicted", [], span, span, dots=tuple(map(tuple, dots)))
    present = np.unique(target.values)
    lines = [
        (
            f"{target.classes[number]} against the rest",
            _points(*roc_curve(target.values == number, predictions[:, number])[:2]),
        )
        for number in (present[-1:] if len(target.classes) == 2 else present)
    ]
    return Chart("ROC curve", "False positive rate", "True positive rate", lines)


def survival_curve(times: np.ndarray, events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Kaplan and Meier's estimate, after each distinct time."""
    distinct, which, leaving = np.unique(times, return_inverse=True, return_counts=True)
    return distinct, np.cumprod(1 - np.bincount(which, events) / leaving[::-1].cumsum()[::-1])


def _kaplan_meier(target: Target, risks: np.ndarray) -> Chart:
    is_high, last, lines = risks > np.median(risks), float(target.values.max()) or 1, []
    for name, members in (("Lower risk", ~is_high), ("Higher risk", is_high)):
        if members.any():
            times, shares = survival_curve(target.values[members], target.events[members])
            steps = _points(np.append(0, np.repeat(times, 2)) / last, np.repeat(np.append(1, shares), 2)[:-1])
            lines.append((f"{name} ({members.sum():,} patients)", steps))
    return Chart(
        "Kaplan-Meier curves, split at the median risk",
        "Time",
        "Without the event",
        lines,
        (0, last),
        has_diagonal=False,
    )


def _points(xs: np.ndarray, ys: np.ndarray) -> str:
    return " ".join(dict.fromkeys(f"{x:.3f},{y:.3f}" for x, y in zip(xs, ys, strict=True)))
