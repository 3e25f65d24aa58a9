"""The learning curve as a figure."""

import textwrap

import numpy as np
from matplotlib.figure import Figure

from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.statistics.metrics import CHANCE, TITLES
from wsi_features.pages.results.plotting import CHANCE_LINE, INCHES, LINE, NAME_LETTERS, colour_of, frame, legend

_MARKERS = "os^Dv"
_SPREAD = 0.06  # of the axis, over which the models' intervals at one size are set apart
_UNDER_AXES = 0.45  # inches
_HEIGHT = 2.2


def learning_curve(result: Evaluation) -> Figure:
    """Draw each model's main metric and its interval against the number of training patients."""
    models = [model for model in result.models if model in result.learning_curves]
    legend_lines = sum(len(textwrap.wrap(model.name, NAME_LETTERS)) for model in models)
    figure, axes = frame("", INCHES, _HEIGHT, below=_UNDER_AXES + LINE * (legend_lines + 1))
    sizes = np.array([point.patients for point in result.learning_curves[models[0]].points])
    lines = {}
    for number, model in enumerate(models):
        estimates = [point.estimate for point in result.learning_curves[model].points]
        values, lows, highs = np.array(estimates).T
        from_middle = number - (len(models) - 1) / 2
        places = sizes + _SPREAD * sizes[-1] * from_middle / len(models)
        colour = colour_of(number)
        axes.vlines(places, lows, highs, color=colour, linewidth=0.7)
        marker = _MARKERS[number % len(_MARKERS)]
        (lines[model.name],) = axes.plot(places, values, marker=marker, markersize=3.5, color=colour)
    axes.axhline(CHANCE[result.main], **CHANCE_LINE)
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.set_xlim(0, 1.08 * sizes[-1])
    axes.set_xlabel("Training patients of each model")
    axes.set_ylabel(f"{TITLES[result.main]}, with its 95% interval")
    legend(axes, lines, "upper left", bbox_to_anchor=(0, -_UNDER_AXES / _HEIGHT), borderaxespad=0)
    return figure
