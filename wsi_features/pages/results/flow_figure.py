"""The flow of patients, from those who were listed to those who were scored."""

import re
import textwrap
from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from wsi_features.evaluation.judging import Evaluation
from wsi_features.pages.results.plotting import EDGE, LINE

_WIDTH = 5.2  # all sizes are in inches
_BOX = 1.5
_GAP = 0.2
_PADDING = 0.08
_LETTER = 0.066
_STEM = EDGE + _BOX / 2
_SIDE = EDGE + _BOX + _GAP
_PEN: Any = {"color": "0.2", "linewidth": 0.7}
_PARTS = {"used for training": "Training", "used for stopping and calibration": "Validation"}


def flow_figure(result: Evaluation) -> Figure:
    steps = dict(result.flow)
    left_out = _reasons(steps, "left out, ")
    included = steps.get("predicted", steps["listed"] - sum(left_out.values()))
    parts = {title: steps[step] for step, title in _PARTS.items() if step in steps}
    unscored = _reasons(steps, "not scored, ")
    if unlabelled := included - sum(parts.values()) - sum(unscored.values()) - steps["scored"]:
        unscored["without a label"] = unlabelled

    figure = Figure()
    axes = figure.add_axes((0, 0, 1, 1))
    listed = [f"Patients listed (n = {steps['listed']:,})"]
    if earlier := steps.get("answered earlier"):
        listed.append(f"and {earlier:,} from earlier runs")
    depth = _box(axes, EDGE, EDGE, _BOX, listed)
    depth = _descend(axes, depth, "Left out", left_out)
    if unscored or (parts and left_out):
        depth = _box(axes, EDGE, depth, _BOX, [f"{'Included' if parts else 'Predicted'} (n = {included:,})"])
        depth = _descend(axes, depth, "Not scored", unscored)

    last = [[f"{title} (n = {count:,})"] for title, count in parts.items()]
    last.append([f"{'Test' if parts else 'Scored'} (n = {steps['scored']:,})", *_outcomes(result)])
    bottom = depth
    for number, lines in enumerate(last):
        left = EDGE + number * (_BOX + _GAP)
        if number:
            axes.plot([_STEM, left + _BOX / 2], [depth - _GAP] * 2, **_PEN)
            _arrow(axes, (left + _BOX / 2, depth - _GAP), (left + _BOX / 2, depth))
        bottom = max(bottom, _box(axes, left, depth, _BOX, lines))
    width = _WIDTH if left_out or unscored else 2 * EDGE + len(last) * (_BOX + _GAP) - _GAP
    figure.set_size_inches(width, bottom + EDGE)
    axes.set(xlim=(0, width), ylim=(bottom + EDGE, 0))
    axes.set_axis_off()
    return figure


def _reasons(steps: Mapping[str, int], start: str) -> dict[str, int]:
    return {step.removeprefix(start): count for step, count in steps.items() if step.startswith(start)}


def _in_words(reason: str) -> str:
    return re.sub(r"^not meeting (.+)!=$", r"without a value of \1", reason)


def _outcomes(result: Evaluation) -> list[str]:
    target = result.target
    heading = [] if len(target.values) == result.patient_count else [f"{len(target.values):,} slides"]
    if target.task == "survival":
        return [*heading, f"{target.events.sum():,} with an event"]
    return [*heading, *(f"{name}: {(target.values == number).sum():,}" for number, name in enumerate(target.classes))]


def _descend(axes: Any, top: float, title: str, reasons: Mapping[str, int]) -> float:
    """Draw the arrow to the next box, and beside it who leaves on the way. Return where it ends."""
    bottom = top + 2 * _GAP
    if reasons:
        lines = [f"{title} (n = {sum(reasons.values()):,})"]
        lines += [f"{count:,} {_in_words(reason)}" for reason, count in reasons.items()]
        end = _box(axes, _SIDE, top + _GAP / 2, _WIDTH - _SIDE - EDGE, lines)
        middle = (top + _GAP / 2 + end) / 2
        _arrow(axes, (_STEM, middle), (_SIDE, middle))
        bottom = end + _GAP
    _arrow(axes, (_STEM, top), (_STEM, bottom))
    return bottom


def _box(axes: Any, left: float, top: float, width: float, texts: list[str]) -> float:
    """Draw a box whose first text is its title, and return where it ends."""
    letters = int((width - 2 * _PADDING) / _LETTER)
    depth = top + _PADDING
    for number, text in enumerate(texts):
        joined = text.replace("n = ", "n\xa0=\xa0")  # so that a count is not torn apart
        for line in textwrap.wrap(joined, letters, subsequent_indent="   " if number else ""):
            weight = "normal" if number else "bold"
            axes.text(left + _PADDING, depth + LINE / 2, line.replace("\xa0", " "), va="center", weight=weight)
            depth += LINE
    axes.add_patch(Rectangle((left, top), width, depth + _PADDING - top, fill=False, **_PEN))
    return depth + _PADDING


def _arrow(axes: Any, start: tuple[float, float], end: tuple[float, float]) -> None:
    axes.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "shrinkA": 0, "shrinkB": 0, **_PEN})
