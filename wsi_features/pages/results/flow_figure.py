"""The flow of patients, from those who were listed to those who were scored."""

import textwrap
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.scored import NO_LABEL
from wsi_features.pages.results.plotting import EDGE, LINE
from wsi_features.training.study import Study

_WIDTH = 5.2  # all sizes are in inches
_BOX = 1.5
_GAP = 0.2
_PADDING = 0.08
_LETTER = 0.066
_STEM = EDGE + _BOX / 2
_SIDE = EDGE + _BOX + _GAP
_PEN: Any = {"color": "0.2", "linewidth": 0.7}


def flow_figure(result: Evaluation) -> Figure:
    flow = result.flow
    left_out = [(_in_words(step, result.study), count) for step, count in flow.left_out.items()]
    included = flow.listed - sum(flow.left_out.values()) if flow.predicted is None else flow.predicted
    parts = {}  # of a fixed split, beside the test patients
    if flow.training:
        parts["Training"] = flow.training
    if flow.validation:
        parts["Validation"] = flow.validation
    unscored = list(flow.unscored.items())
    unlabelled = included - sum(parts.values()) - sum(flow.unscored.values()) - flow.scored
    if unlabelled:
        unscored.append((NO_LABEL, unlabelled))

    figure = Figure()
    axes = figure.add_axes((0, 0, 1, 1))
    listed = [f"Patients listed (n = {flow.listed:,})"]
    if flow.answered_earlier:
        listed.append(f"and {flow.answered_earlier:,} from earlier runs")
    depth = _box(axes, EDGE, EDGE, _BOX, listed)
    depth = _descend(axes, depth, "Left out", left_out)
    if unscored or (parts and left_out):
        heading = "Included" if parts else "Predicted"
        depth = _box(axes, EDGE, depth, _BOX, [f"{heading} (n = {included:,})"])
        depth = _descend(axes, depth, "Not scored", unscored)

    last_boxes = [[f"{title} (n = {count:,})"] for title, count in parts.items()]
    heading = "Test" if parts else "Scored"
    last_boxes.append([f"{heading} (n = {flow.scored:,})", *_outcomes(result)])
    bottom = depth
    for number, lines in enumerate(last_boxes):
        left = EDGE + number * (_BOX + _GAP)
        if number:
            axes.plot([_STEM, left + _BOX / 2], [depth - _GAP] * 2, **_PEN)
            _arrow(axes, (left + _BOX / 2, depth - _GAP), (left + _BOX / 2, depth))
        bottom = max(bottom, _box(axes, left, depth, _BOX, lines))
    width = _WIDTH if left_out or unscored else 2 * EDGE + len(last_boxes) * (_BOX + _GAP) - _GAP
    figure.set_size_inches(width, bottom + EDGE)
    axes.set(xlim=(0, width), ylim=(bottom + EDGE, 0))
    axes.set_axis_off()
    return figure


def _in_words(step: str, study: Study | None) -> str:
    if study and step in study.criteria:
        return study.criteria[step].in_figure
    return step


def _outcomes(result: Evaluation) -> list[str]:
    target = result.target
    lines = []
    if len(target.values) != result.patient_count:
        lines.append(f"{len(target.values):,} slides")
    if target.task == "survival":
        lines.append(f"{target.events.sum():,} with an event")
    for number, name in enumerate(target.classes):
        lines.append(f"{name}: {(target.values == number).sum():,}")
    return lines


def _descend(axes: Any, top: float, title: str, reasons: list[tuple[str, int]]) -> float:
    """Draw the arrow to the next box, and beside it who leaves on the way. Return where it ends."""
    bottom = top + 2 * _GAP
    if reasons:
        lines = [f"{title} (n = {sum(count for _, count in reasons):,})"]
        lines += [f"{count:,} {reason}" for reason, count in reasons]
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
