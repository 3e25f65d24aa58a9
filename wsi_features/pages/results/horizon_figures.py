"""The calibration of the probabilities at a horizon, as a figure."""

from matplotlib.figure import Figure

from wsi_features.evaluation.horizon import BRIER
from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.scored import ModelResult
from wsi_features.pages.results.plotting import HELD_OUT, colour_of, legend, metric_title, square

_GROUPS = "Groups of patients, with 95% intervals"
_LINE_STYLES = ("o-", "s:")  # at the same sites, and with the sites held out


def calibration_at_horizon(result: Evaluation, model: ModelResult) -> Figure:
    horizon = result.horizon
    assert horizon
    figure, axes = square(
        metric_title(result, model, BRIER),
        f"Predicted probability by {horizon.words}",
        "Observed share (Kaplan-Meier)",
    )
    designs = {"Same sites": model, HELD_OUT: model.new_sites} if model.new_sites else {_GROUPS: model}
    lines = {}
    highest = 0.1
    for number, (name, tested) in enumerate(designs.items()):
        groups = horizon.calibration[tested].groups if tested in horizon.calibration else []
        points = [(group.predicted, group.observed) for group in groups if group.observed]
        colour = colour_of(number)
        for predicted, observed in points:
            axes.plot([predicted] * 2, [observed.low, observed.high], color=colour, linewidth=0.7)
            highest = max(highest, predicted, observed.high)
        (lines[name],) = axes.plot(
            [predicted for predicted, _ in points],
            [observed.value for _, observed in points],
            _LINE_STYLES[number],
            color=colour,
            markersize=3,
        )
    limits = (-0.02 * highest, min(1.15 * highest, 1.02))
    axes.set(xlim=limits, ylim=limits)
    legend(axes, lines, "upper left")
    return figure
