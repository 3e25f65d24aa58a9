"""A result's figures, drawn with Matplotlib and saved as SVG and PDF."""

import io
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import matplotlib as mpl
from matplotlib.figure import Figure

from wsi_features.evaluation import curves
from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.scored import ModelResult
from wsi_features.evaluation.statistics.metrics import CHANCE, TITLES
from wsi_features.pages.results.confusion_figure import confusion_figure
from wsi_features.pages.results.effect_figures import effects_figure
from wsi_features.pages.results.figure_files import CREATOR, figure_name
from wsi_features.pages.results.flow_figure import flow_figure
from wsi_features.pages.results.forest import forest
from wsi_features.pages.results.horizon_figures import calibration_at_horizon
from wsi_features.pages.results.learning_figure import learning_curve
from wsi_features.pages.results.plotting import (
    CHANCE_LINE,
    DESIGN_MARKERS,
    EDGE,
    HELD_OUT,
    INCHES,
    LETTER,
    LINE,
    NAME_LETTERS,
    STYLE,
    colour_of,
    frame,
    legend,
    longest_line,
    metric_title,
    square,
)
from wsi_features.pages.results.survival_figures import kaplan_meier
from wsi_features.store.files import publish


class Drawn(NamedTuple):
    model: ModelResult | None
    title: str
    name: str  # of its files, without the ending
    svg: bytes


def write_figures(result: Evaluation) -> list[Drawn]:
    """Write each figure into the result's folder `figures`."""
    folder = result.folder
    drawn = []
    with mpl.rc_context(STYLE), warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        for model, title, figure in _figures(result):
            name = figure_name(model, title)
            contents = {kind: _saved(figure, kind) for kind in ("svg", "pdf")}
            for kind, content in contents.items():
                _write_bytes(folder.root / "figures" / f"{name}.{kind}", content, folder.work)
            drawn.append(Drawn(model, title, name, contents["svg"]))
    return drawn


def _write_bytes(path: Path, content: bytes, work: Path) -> None:
    publish(path, lambda file: file.write(content), work)


def _saved(figure: Figure, kind: str) -> bytes:
    """Give a figure's file. It has no date, so that the same result gives the same bytes."""
    content = io.BytesIO()
    date = "Date" if kind == "svg" else "CreationDate"
    figure.savefig(content, format=kind, metadata={"Creator": CREATOR, date: None})
    return content.getvalue()


def _figures(result: Evaluation) -> Iterator[tuple[ModelResult | None, str, Figure]]:
    judged = [model for model in result.models if result.main in result.metrics[model]]
    yield None, "Flow", flow_figure(result)
    if len(judged) > 1 or result.falls:
        yield None, "Comparison", _comparison(result, judged)
    if result.learning_curves:
        yield None, "Learning curve", learning_curve(result)
    for model in judged:
        if result.scored.subgroups:
            yield model, "Forest", forest(result, model)
        if result.target.classes:
            yield model, "ROC", _roc(result, model)
            yield model, "Calibration", _calibration(result, model)
        elif result.target.task == "regression":
            yield model, "Predictions", _scatter(result, model)
        else:
            yield model, "Kaplan-Meier", kaplan_meier(result, model)
            if result.horizon and model in result.horizon.calibration:
                yield model, "Calibration", calibration_at_horizon(result, model)
    for model in judged:
        if any(effect.ratio for effect in result.effects.get(model, ())):
            yield model, "Effects", effects_figure(result, model)
        if result.target.classes:
            yield model, "Confusion", confusion_figure(result, model)


def _comparison(result: Evaluation, models: list[ModelResult]) -> Figure:
    main = result.main
    names = [textwrap.fill(model.name, NAME_LETTERS) for model in models]
    left = 2 * EDGE + LETTER * longest_line(names)
    least_height = 0.45 if result.falls else 0.3
    most_lines = max((len(name.splitlines()) for name in names), default=0)
    row_height = max(least_height, LINE * most_lines)
    room_for_legend = " " if result.falls else ""
    figure, axes = frame(room_for_legend, left + INCHES, row_height * len(models), left)
    kinds = [("Same sites", result.scores, 0.0)]
    if result.falls:
        kinds = [("Same sites", result.scores, -0.17), (HELD_OUT, result.new_site_scores, 0.17)]
    lines = {}
    for number, (kind, scores, shift) in enumerate(kinds):
        for row, model in enumerate(models):
            score = scores.get(model, {}).get(main)
            if not score:
                continue
            value, low, high = score.estimate(main)
            folds = [fold for fold in score.folds if fold is not None]
            height = row + shift
            colour = colour_of(number)
            axes.plot(folds, [height] * len(folds), "|", color="0.6")
            axes.plot([low, high], [height] * 2, color=colour)
            (lines[kind],) = axes.plot(value, height, DESIGN_MARKERS[number], color=colour, markersize=4)
    if result.falls:
        legend(axes, lines, "lower center", ncols=2, bbox_to_anchor=(0.5, 1), borderaxespad=0)
    axes.axvline(CHANCE[main], **CHANCE_LINE)
    axes.set_yticks(range(len(models)), names)
    marks = " and each fold" if result.is_cross_validated else ""
    axes.set(xlabel=f"{TITLES[main]}, with its 95% interval{marks}", ylim=(len(models) - 0.5, -0.5))
    return figure


def _roc(result: Evaluation, model: ModelResult) -> Figure:
    """Draw each fold's curve faintly, and their mean at each specificity."""
    target = result.target
    figure, axes = square(metric_title(result, model, "auroc"), "1 - specificity", "Sensitivity")
    held_out = curves.roc_curves(target, model.new_sites) if model.new_sites else {}
    lines = {}
    for number, (name, roc) in enumerate(curves.roc_curves(target, model).items()):
        if target.is_binary and len(roc.folds) > 1:
            for fold in roc.folds:
                axes.plot(*fold, color=colour_of(0), alpha=0.25 / model.repeats**0.5, linewidth=0.6)
        label = f"{name} is positive" if target.is_binary else f"{name} against the rest"
        (lines[label],) = axes.plot([0, *roc.mean.x], [0, *roc.mean.y], color=colour_of(number))
        if name in held_out:
            mean = held_out[name].mean
            axes.plot([0, *mean.x], [0, *mean.y], ":", color=colour_of(number))
    if held_out:
        (lines[HELD_OUT],) = axes.plot([], [], ":", color="0.3")
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    legend(axes, lines, "lower right")
    return figure


def _calibration(result: Evaluation, model: ModelResult) -> Figure:
    figure, axes = square(metric_title(result, model, "brier"), "Predicted probability", "Observed share")
    held_out = curves.calibration_curves(result.target, model.new_sites) if model.new_sites else {}
    lines = {}
    for number, (name, curve) in enumerate(curves.calibration_curves(result.target, model).items()):
        (lines[name],) = axes.plot(*curve, "o-", markersize=3, color=colour_of(number))
        if name in held_out:
            axes.plot(*held_out[name], "s:", markersize=2, color=colour_of(number))
    if held_out:
        (lines[HELD_OUT],) = axes.plot([], [], ":", color="0.3")
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    legend(axes, lines, "upper left")
    return figure


def _scatter(result: Evaluation, model: ModelResult) -> Figure:
    title = metric_title(result, model, "r2")
    figure, axes = square(title, f"True {result.name}", f"Predicted {result.name}", left=0.85)
    points = {"Same sites": curves.scatter(result.target, model)}
    if model.new_sites:
        points[HELD_OUT] = curves.scatter(result.target, model.new_sites)
    lines = {}
    for kind, curve in points.items():
        (lines[kind],) = axes.plot(*curve, "o", markersize=3, alpha=0.6, markeredgewidth=0)
    low = min(min(curve.x.min(), curve.y.min()) for curve in points.values())
    high = max(max(curve.x.max(), curve.y.max()) for curve in points.values())
    margin = (high - low) / 30
    limits = (low - margin, high + margin)
    axes.set(xlim=limits, ylim=limits)
    if model.new_sites:
        legend(axes, lines, "upper left")
    return figure
