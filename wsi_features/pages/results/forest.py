"""The forest plot of the subgroups: a model's main metric in each, with the patients and the events."""

import textwrap
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from wsi_features.evaluation.judging import Evaluation, Subgroup
from wsi_features.evaluation.scored import ModelResult
from wsi_features.evaluation.statistics.metrics import CHANCE, TITLES
from wsi_features.pages.results.plotting import (
    CHANCE_LINE,
    DESIGN_MARKERS,
    EDGE,
    HELD_OUT,
    LETTER,
    LINE,
    NAME_LETTERS,
    colour_of,
    legend,
    longest_line,
)
from wsi_features.training.targets import Target

_COUNT = 0.75  # all sizes are in inches
_PLOT = 2.0
_VALUE = 1.5
_BELOW = 0.45
_MOST_EMPTY_ROWS = 3


class _Row(NamedTuple):
    name: str
    group: Subgroup | None = None  # a heading has none
    is_heading: bool = False


def forest(result: Evaluation, model: ModelResult) -> Figure:
    rows = _rows(result, model)
    names = [textwrap.fill(_typeset(row.name), NAME_LETTERS, max_lines=3) for row in rows]
    has_held_out = model in result.falls
    heights = [_row_height(row, name) for row, name in zip(rows, names, strict=True)]
    events = textwrap.fill(_events_title(result.target), 10, max_lines=3)
    left = 0.15 + LETTER * max(10, longest_line(names))
    patients_place = EDGE + left + _COUNT * 0.8
    events_place = EDGE + left + _COUNT * 1.8
    start = (events_place if events else patients_place) + 0.2
    width = start + _PLOT + _VALUE + EDGE
    title = textwrap.fill(model.name, int(width / LETTER) - 4)
    is_partial = any(row.group and row.group.patients != row.group.in_group for row in rows)
    footer_lines = 0
    if has_held_out:
        footer_lines += 1  # the legend
    if is_partial:
        footer_lines += 1  # the note
    below = _BELOW + 1.5 * LINE * footer_lines
    above = EDGE + LINE * (len(title.splitlines()) + max(len(events.splitlines()), 1) + 1)
    whole = above + sum(heights) + below
    figure = Figure((width, whole))
    axes = figure.add_axes((start / width, below / whole, _PLOT / width, sum(heights) / whole))

    def write(x: float, depth: float, text: str, va: str = "center", **style: Any) -> None:
        """Write a text at so many inches from the left edge, and below the top of the first row."""
        figure.text(x / width, 1 - (above + depth) / whole, text, va=va, **style)

    value_place = start + _PLOT + 0.15
    write(EDGE, EDGE - above, title, va="top")
    heading: Any = {"va": "bottom", "weight": "bold"}
    write(patients_place, 0, "Patients", ha="right", **heading)
    write(events_place, 0, events, ha="right", **heading)
    write(value_place, 0, f"{TITLES[result.main]} (95% CI)", **heading)
    lines = {}
    top = 0.0
    for row, name, height in zip(rows, names, heights, strict=True):
        middle = top + height / 2
        top += height
        if row.is_heading:
            write(EDGE, middle, name, weight="bold")
        else:
            write(EDGE + 0.12, middle, name, weight="normal")
        group = row.group
        if not group:
            continue
        write(patients_place, middle, f"{group.in_group:,}", ha="right")
        write(events_place, middle, f"{group.events:,}" if events else "", ha="right")
        kinds = [("Same sites", group, 0.0)]
        if group.new_sites:
            kinds = [("Same sites", group, -LINE / 2), (HELD_OUT, group.new_sites, LINE / 2)]
        for number, (kind, tested, shift) in enumerate(kinds):
            colour = colour_of(number)
            depth = middle + shift
            write(value_place, depth, _value_in_words(tested), color=colour if has_held_out else "black")
            if tested.estimate:
                value, low, high = tested.estimate
                axes.plot([low, high], [depth] * 2, color=colour)
                (lines[kind],) = axes.plot(value, depth, DESIGN_MARKERS[number], color=colour, markersize=4)
    axes.axvline(CHANCE[result.main], **CHANCE_LINE)
    axes.axvline(result.metrics[model][result.main].value, color=colour_of(0), linewidth=0.7, linestyle=":")
    axes.set(xlabel=TITLES[result.main], ylim=(top, 0), yticks=[])
    axes.spines["left"].set_visible(False)
    if has_held_out:
        legend(axes, lines, "upper center", ncols=2, bbox_to_anchor=(0.5, -_BELOW / top), borderaxespad=0)
    if is_partial:
        note = "* Without the patients whose fold has nobody in their group to compare them with."
        write(EDGE, top + below - LINE, note, size=7)
    return figure


def _row_height(row: _Row, name: str) -> float:
    intervals = 2 if row.group and row.group.new_sites else 1
    return 0.06 + LINE * max(len(name.splitlines()), intervals)


def _value_in_words(group: Subgroup) -> str:
    """Give the estimate or why there is none, with a star if it rests on only a part of the group."""
    words = str(group.estimate) if group.estimate else group.reason
    return words if group.patients == group.in_group else f"{words}*"


def _rows(result: Evaluation, model: ModelResult) -> list[_Row]:
    rows = [_Row("All patients", result.whole_group(model), is_heading=True)]
    for title in result.scored.subgroups:
        groups = result.subgroups[model, title]
        empty = [group for group in groups if not group.estimate]
        if len(empty) > _MOST_EMPTY_ROWS:
            groups = [group for group in groups if group.estimate]
            patients = sum(group.in_group for group in empty)
            events = sum(group.events for group in empty)
            groups.append(Subgroup(f"{len(empty)} other groups", patients, None, patients, "too few in each", events))
        rows.append(_Row(title, is_heading=True))
        rows += [_Row(group.name, group) for group in groups]
    return rows


def _typeset(name: str) -> str:
    """Write a condition's sign as a journal does."""
    return name.replace(">=", "≥").replace("<=", "≤").replace("!=", "≠")


def _events_title(target: Target) -> str:
    if target.is_binary:
        name = target.classes[target.positive]
        return name if name[:1].isalpha() else f"Class {name}"
    return "Events" if target.task == "survival" else ""
