"""The look that all figures of a result share."""

import textwrap
from collections.abc import Iterable
from typing import Any

from matplotlib.figure import Figure

from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.scored import ModelResult
from wsi_features.evaluation.statistics.metrics import TITLES

INCHES = 3.5  # one column of a journal
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]  # Okabe and Ito's
STYLE: Any = {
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
CHANCE_LINE: Any = {"color": "0.7", "linewidth": 0.7, "linestyle": "--"}
HELD_OUT = "Sites held out"
DESIGN_MARKERS = ("o", "s")  # at the same sites, and with the sites held out
# Margins are reckoned from these inches, since Matplotlib's own layout draws each figure twice more.
LINE = 0.14
LETTER = 0.075
EDGE = 0.12
_BELOW = 0.45
_LEFT = 0.6
_TITLE_LETTERS = 46
NAME_LETTERS = 30
_LEGEND_LETTERS = 40


def metric_title(result: Evaluation, model: ModelResult, metric: str) -> str:
    lines = textwrap.wrap(model.name, _TITLE_LETTERS)
    estimate = result.metrics[model].get(metric)
    if estimate:
        lines.append(f"{TITLES[metric]} {estimate}")
    at_new_sites = result.new_site_metrics.get(model, {}).get(metric)
    if at_new_sites:
        lines.append(f"{HELD_OUT}: {at_new_sites}")
    return "\n".join(lines)


def longest_line(labels: Iterable[str]) -> int:
    """Count the letters in the longest line of these wrapped labels."""
    return max(len(line) for label in labels for line in label.splitlines())


def frame(title: str, width: float, height: float, left: float = _LEFT, below: float = _BELOW) -> tuple[Figure, Any]:
    """Make a figure of that width, around axes of that height. All sizes are in inches."""
    whole = below + height + EDGE + LINE * len(title.splitlines())
    figure = Figure((width, whole))
    axes = figure.add_axes((left / width, below / whole, (width - left - EDGE) / width, height / whole))
    axes.set_title(title)
    return figure, axes


def square(title: str, x_title: str, y_title: str, left: float = _LEFT) -> tuple[Figure, Any]:
    """Make a figure with square axes and their diagonal."""
    figure, axes = frame(title, INCHES, INCHES - left - EDGE, left)
    axes.set(xlabel=textwrap.shorten(x_title, _TITLE_LETTERS), ylabel=textwrap.shorten(y_title, _TITLE_LETTERS))
    axes.axline((0, 0), slope=1, **CHANCE_LINE)
    return figure, axes


def legend(axes: Any, lines: dict[str, Any], place: str, **style: Any) -> None:
    names = [textwrap.fill(name, _LEGEND_LETTERS) for name in lines]
    axes.legend(lines.values(), names, loc=place, **style)  # by name, or one that begins with _ would be hidden


def colour_of(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]
