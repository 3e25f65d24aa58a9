"""A result's figures, drawn with Matplotlib and saved as SVG and PDF."""

import io
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.figure import Figure

from wsi_features.evaluation import curves
from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.scored import ModelResult
from wsi_features.evaluation.statistics.metrics import CHANCE, TITLES
from wsi_features.pages.results.figure_files import CREATOR, figure_name
from wsi_features.store.files import publish

_INCHES = 3.5  # one column of a journal
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]  # Okabe and Ito's
_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={_COLOURS})",
    "axes.titley": 1.0,  # so that its place need not be searched for
    "legend.frameon": False,
    "legend.fontsize": 7,
    "lines.linewidth": 1.3,
    "text.parse_math": False,  # a class may be called $1
    "svg.fonttype": "none",
    "svg.hashsalt": "wsi-features",
    "pdf.fonttype": 42,
}
_CHANCE_LINE: Any = {"color": "0.7", "linewidth": 0.7, "linestyle": "--"}
_HELD_OUT = "Sites held out"
# Margins are reckoned from these inches, since Matplotlib's own layout draws each figure twice more.
_LINE = 0.14
_LETTER = 0.075
_EDGE = 0.12
_BELOW = 0.45
_LEFT = 0.6
_TITLE_LETTERS = 46
_NAME_LETTERS = 30
_LEGEND_LETTERS = 40


class Drawn(NamedTuple):
    arm: ModelResult | None
    title: str
    name: str  # of its files, without the ending
    svg: bytes


def write_figures(result: Evaluation) -> list[Drawn]:
    """Write each figure into the result's folder `figures`."""
    folder = result.folder
    drawn = []
    with mpl.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        for arm, title, figure in _figures(result):
            name = figure_name(arm, title)
            contents = {kind: _saved(figure, kind) for kind in ("svg", "pdf")}
            for kind, content in contents.items():
                publish(folder.root / "figures" / f"{name}.{kind}", lambda file: file.write(content), folder.work)  # noqa: B023
            drawn.append(Drawn(arm, title, name, contents["svg"]))
    return drawn


def _saved(figure: Figure, kind: str) -> bytes:
    content = io.BytesIO()
    date = "Date" if kind == "svg" else "CreationDate"
    figure.savefig(content, format=kind, metadata={"Creator": CREATOR, date: None})
    return content.getvalue()


def _figures(result: Evaluation) -> Iterator[tuple[ModelResult | None, str, Figure]]:
    judged = [arm for arm in result.arms if result.main in result.metrics[arm]]
    if len(judged) > 1 or result.falls:
        yield None, "Comparison", _comparison(result, judged)
    for arm in judged:
        if result.target.classes:
            yield arm, "ROC", _roc(result, arm)
            yield arm, "Calibration", _calibration(result, arm)
        elif result.target.task == "regression":
            yield arm, "Predictions", _scatter(result, arm)
        else:
            yield arm, "Kaplan-Meier", _kaplan_meier(result, arm)


def _title(result: Evaluation, arm: ModelResult, metric: str) -> str:
    lines = textwrap.wrap(arm.name, _TITLE_LETTERS)
    if found := result.metrics[arm].get(metric):
        lines.append(f"{TITLES[metric]} {found}")
    if found := result.new_site_metrics.get(arm, {}).get(metric):
        lines.append(f"{_HELD_OUT}: {found}")
    return "\n".join(lines)


def _frame(title: str, width: float, height: float, left: float = _LEFT, below: float = _BELOW) -> tuple[Figure, Any]:
    """Make a figure of that width, around axes of that height. All sizes are in inches."""
    whole = below + height + _EDGE + _LINE * len(title.splitlines())
    figure = Figure((width, whole))
    axes = figure.add_axes((left / width, below / whole, (width - left - _EDGE) / width, height / whole))
    axes.set_title(title)
    return figure, axes


def _square(title: str, x_title: str, y_title: str, left: float = _LEFT) -> tuple[Figure, Any]:
    figure, axes = _frame(title, _INCHES, _INCHES - left - _EDGE, left)
    axes.set(xlabel=textwrap.shorten(x_title, _TITLE_LETTERS), ylabel=textwrap.shorten(y_title, _TITLE_LETTERS))
    axes.axline((0, 0), slope=1, **_CHANCE_LINE)
    return figure, axes


def _legend(axes: Any, lines: dict[str, Any], place: str, **style: Any) -> None:
    names = [textwrap.fill(name, _LEGEND_LETTERS) for name in lines]
    axes.legend(lines.values(), names, loc=place, **style)  # by name, or one that begins with _ would be hidden


def _colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _comparison(result: Evaluation, arms: list[ModelResult]) -> Figure:
    main = result.main
    names = [textwrap.fill(arm.name, _NAME_LETTERS) for arm in arms]
    left = 2 * _EDGE + _LETTER * max(len(line) for name in names for line in name.splitlines())
    row_height = max(0.45 if result.falls else 0.3, *(_LINE * len(name.splitlines()) for name in names))
    room_for_legend = " " if result.falls else ""
    figure, axes = _frame(room_for_legend, left + _INCHES, row_height * len(arms), left)
    kinds = [("Same sites", result.scores, 0.0)]
    if result.falls:
        kinds = [("Same sites", result.scores, -0.17), (_HELD_OUT, result.new_site_scores, 0.17)]
    lines = {}
    for number, (kind, scores, shift) in enumerate(kinds):
        for row, arm in enumerate(arms):
            if score := scores.get(arm, {}).get(main):
                value, low, high = score.estimate(main)
                folds = [fold for fold in score.folds if fold is not None]
                axes.plot(folds, [row + shift] * len(folds), "|", color="0.6")
                axes.plot([low, high], [row + shift] * 2, color=_colour(number))
                (lines[kind],) = axes.plot(value, row + shift, "os"[number], color=_colour(number), markersize=4)
    if result.falls:
        _legend(axes, lines, "lower center", ncols=2, bbox_to_anchor=(0.5, 1), borderaxespad=0)
    axes.axvline(CHANCE[main], **_CHANCE_LINE)
    axes.set_yticks(range(len(arms)), names)
    axes.set(xlabel=f"{TITLES[main]}, with its 95% interval and each fold", ylim=(len(arms) - 0.5, -0.5))
    return figure


def _roc(result: Evaluation, arm: ModelResult) -> Figure:
    """Draw each fold's curve faintly, and their mean at each specificity."""
    target = result.target
    figure, axes = _square(_title(result, arm, "auroc"), "1 - specificity", "Sensitivity")
    held_out = curves.roc_curves(target, arm.new_sites) if arm.new_sites else {}
    lines = {}
    for number, (name, roc) in enumerate(curves.roc_curves(target, arm).items()):
        if target.is_binary and len(roc.folds) > 1:
            for fold in roc.folds:
                axes.plot(*fold, color=_colour(0), alpha=0.25 / arm.repeats**0.5, linewidth=0.6)
        label = name + (" is positive" if target.is_binary else " against the rest")
        (lines[label],) = axes.plot([0, *roc.mean.x], [0, *roc.mean.y], color=_colour(number))
        if name in held_out:
            mean = held_out[name].mean
            axes.plot([0, *mean.x], [0, *mean.y], ":", color=_colour(number))
    if held_out:
        (lines[_HELD_OUT],) = axes.plot([], [], ":", color="0.3")
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    _legend(axes, lines, "lower right")
    return figure


def _calibration(result: Evaluation, arm: ModelResult) -> Figure:
    figure, axes = _square(_title(result, arm, "brier"), "Predicted probability", "Observed share")
    held_out = curves.calibration_curves(result.target, arm.new_sites) if arm.new_sites else {}
    lines = {}
    for number, (name, curve) in enumerate(curves.calibration_curves(result.target, arm).items()):
        (lines[name],) = axes.plot(*curve, "o-", markersize=3, color=_colour(number))
        if name in held_out:
            axes.plot(*held_out[name], "s:", markersize=2, color=_colour(number))
    if held_out:
        (lines[_HELD_OUT],) = axes.plot([], [], ":", color="0.3")
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    _legend(axes, lines, "upper left")
    return figure


def _scatter(result: Evaluation, arm: ModelResult) -> Figure:
    title = _title(result, arm, "r2")
    figure, axes = _square(title, f"True {result.name}", f"Predicted {result.name}", left=0.85)
    points = {"Same sites": curves.scatter(result.target, arm)}
    if arm.new_sites:
        points[_HELD_OUT] = curves.scatter(result.target, arm.new_sites)
    lines = {}
    for kind, curve in points.items():
        (lines[kind],) = axes.plot(*curve, "o", markersize=3, alpha=0.6, markeredgewidth=0)
    low = min(values.min() for curve in points.values() for values in curve)
    high = max(values.max() for curve in points.values() for values in curve)
    limits = (low - (high - low) / 30, high + (high - low) / 30)
    axes.set(xlim=limits, ylim=limits)
    if arm.new_sites:
        _legend(axes, lines, "upper left")
    return figure


def _kaplan_meier(result: Evaluation, arm: ModelResult) -> Figure:
    figure, axes = _frame(_title(result, arm, "c_index"), 1.25 * _INCHES, 2.5, left=0.9, below=1.4)
    longest = result.target.values.max()
    axes.set(ylabel="Share without the event", ylim=(0, 1.03), xlim=(0, 1.03 * longest or 1))
    axes.set_xlabel(_time_title(result))
    ticks = [tick for tick in axes.get_xticks() if 0 <= tick <= longest]
    under = axes.get_xaxis_transform()
    axes.text(-0.24, -0.22, "Number at risk", transform=axes.transAxes)
    lines = {}
    for row, (name, group) in enumerate(curves.risk_curves(result.target, arm).items()):
        colour = _colour(int(name == "High risk"))
        (lines[name],) = axes.step(*group.curve, where="post", color=colour)
        axes.plot(*group.censored, "|", color=colour, markersize=4, markeredgewidth=0.6)
        height = -0.29 - 0.07 * row
        axes.text(-0.24, height, name, transform=axes.transAxes, color=colour)
        for tick in ticks:
            axes.text(tick, height, f"{(group.times >= tick).sum():,}", ha="center", color=colour, transform=under)
    if found := result.risk_groups.get(arm):
        ratio = "\nHazard ratio {:.2f} ({:.2f} to {:.2f})".format(*found.hazard_ratio) if found.hazard_ratio else ""
        axes.text(-0.24, -0.42, f"Log-rank {found.p_in_words}{ratio}", va="top", transform=axes.transAxes)
    _legend(axes, lines, "upper right", title="At the same sites" if arm.new_sites else None, title_fontsize=7)
    return figure


def _time_title(result: Evaluation) -> str:
    if not result.study:
        return "Time"
    question = result.study.question
    return f"Months since {question.since}" if question.since else " or ".join(question.time)
