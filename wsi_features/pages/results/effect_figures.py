"""The figure of a model's hazard ratios or odds ratios."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from wsi_features.evaluation.effects import IMAGE, IMAGE_AT_NEW_SITES, Effect, ratio_title
from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.scored import ModelResult
from wsi_features.pages.results.plotting import (
    CHANCE_LINE,
    EDGE,
    LETTER,
    LINE,
    NAME_LETTERS,
    colour_of,
    frame,
    longest_line,
)

_TERMS = {IMAGE: "Image", IMAGE_AT_NEW_SITES: "Image, sites held out"}
_WIDEST_RATIO = 50  # a longer interval ends in an arrow, so that one rare class does not squeeze the rest
_PLOT = 2.0  # inches, as are the next
_NUMBERS = 3.9  # all columns beside the plot


def effects_figure(result: Evaluation, model: ModelResult) -> Figure:
    """Draw a forest plot, with each term's ratio alone above its adjusted one."""
    terms: dict[str, list[Effect]] = {}
    for effect in result.effects[model]:
        name = textwrap.fill(_TERMS.get(effect.term, effect.term), NAME_LETTERS)
        terms.setdefault(f"{name}\n{textwrap.fill(effect.unit, NAME_LETTERS)}", []).append(effect)
    left = 2 * EDGE + 0.85 * LETTER * longest_line(terms)
    row_height = LINE * (0.8 + max(len(name.splitlines()) for name in terms))
    width = left + _PLOT + _NUMBERS
    figure, axes = frame(f"{textwrap.fill(model.name, 80)}\n \n ", width, row_height * len(terms), left)
    position = axes.get_position()
    axes.set_position((position.x0, position.y0, _PLOT / width, position.height))
    axes.title.set(x=(width / 2 - left) / _PLOT)
    target = result.target
    title = ratio_title(target)
    outcome = f" for {textwrap.shorten(target.classes[target.positive], NAME_LETTERS)}" if target.classes else ""
    low, high = _ratio_limits(result.effects[model])
    axes.set(xscale="log", xlim=(low, high), ylim=(len(terms) - 0.5, -0.5), xlabel=title + outcome)
    axes.xaxis.set_major_locator(LogLocator(subs=_steps(high / low)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, **CHANCE_LINE)
    axes.set_yticks(range(len(terms)), list(terms))
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    counted = "Positive" if target.classes else "Events"
    header = ["", f"{counted}/patients\nin the model", f"{title} (95% CI)", "p"]
    _write_row(axes, -0.5 - 0.9 * LINE / row_height, header, weight="bold")
    offset = 0.55 * LINE / row_height
    for row, effects in enumerate(terms.values()):
        for effect in effects:
            shift = 0.0
            if len(effects) > 1:
                shift = offset if effect.adjusted else -offset
            _draw_effect(axes, row + shift, effect)
    return figure


def _ratio_limits(effects: list[Effect]) -> tuple[float, float]:
    """Choose the ends of an axis that holds 1 and the intervals, with a margin."""
    ratios = [effect.ratio for effect in effects if effect.ratio]
    lowest = min(0.9, *(ratio.low for ratio in ratios))
    highest = max(1.1, *(ratio.high for ratio in ratios))
    return max(lowest / 1.1, 1 / _WIDEST_RATIO), min(highest * 1.1, _WIDEST_RATIO)


def _steps(span: float) -> list[float]:
    """Choose the ticks within each power of ten, for an axis whose ends lie that many times apart."""
    if span < 2:
        return [1, 1.2, 1.5, 6, 8]
    if span < 8:
        return [1, 1.5, 2, 3, 5, 7]
    return [1, 2, 5] if span < 150 else [1]


def _draw_effect(axes: Any, height: float, effect: Effect) -> None:
    colour = colour_of(int(effect.adjusted))
    cells = ["Adjusted" if effect.adjusted else "Alone", f"{effect.events:,}/{effect.patients:,}"]
    ratio = effect.ratio
    if not ratio:
        _write_row(axes, height, [*cells, "Not estimable", ""], color=colour)
        return
    _write_row(axes, height, [*cells, str(ratio), ratio.p_in_words], color=colour)
    left, right = axes.get_xlim()
    axes.plot(np.clip([ratio.low, ratio.high], left, right), [height] * 2, color=colour)
    marker = "s" if effect.adjusted else "o"
    axes.plot(ratio.value, height, marker, color=colour, markersize=3.5)
    if ratio.low < left:
        axes.plot(left, height, "<", color=colour, markersize=3.5, clip_on=False)
    if ratio.high > right:
        axes.plot(right, height, ">", color=colour, markersize=3.5, clip_on=False)


def _write_row(axes: Any, height: float, cells: list[str], **style: Any) -> None:
    for inches, cell in zip((0.12, 0.7, 1.75, 3.4), cells, strict=True):
        place = 1 + inches / _PLOT
        axes.text(place, height, cell, va="center", size=7, transform=axes.get_yaxis_transform(), **style)
