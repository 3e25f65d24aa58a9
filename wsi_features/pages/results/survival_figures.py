"""The figures of a survival result."""

import re
import textwrap

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from wsi_features.evaluation import curves
from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.scored import ModelResult
from wsi_features.pages.results.plotting import INCHES, colour_of, frame, legend, metric_title

_MOST_STEPS = 7
_UNITS_IN_A_YEAR = {"month": 12, "week": 52, "day": 365}
_TITLE_LETTERS = 45


def kaplan_meier(result: Evaluation, model: ModelResult) -> Figure:
    figure, axes = frame(metric_title(result, model, "c_index"), 1.25 * INCHES, 2.5, left=0.9, below=1.4)
    longest = result.target.values.max()
    axis_end = 1.03 * longest if longest else 1
    axes.set(ylabel=_share_title(result), ylim=(0, 1.03), xlim=(0, axis_end))
    axes.set_xlabel(time_title(result))
    ticks = time_ticks(time_title(result), longest, result.scored.horizon)
    axes.set_xticks(ticks, [f"{tick:,g}" for tick in ticks])
    under = axes.get_xaxis_transform()
    axes.text(-0.24, -0.22, "Number at risk", transform=axes.transAxes)
    lines = {}
    for row, (name, group) in enumerate(curves.risk_curves(result.scored, model).items()):
        colour = colour_of(int(name == "High risk"))
        plural = "" if group.events == 1 else "s"
        label = f"{name}, {group.events:,} event{plural}"
        (lines[label],) = axes.step(*group.curve, where="post", color=colour)
        axes.fill_between(group.curve.x, group.low, group.high, step="post", color=colour, alpha=0.15, linewidth=0)
        axes.plot(*group.censored, "|", color=colour, markersize=4, markeredgewidth=0.6)
        height = -0.29 - 0.07 * row
        axes.text(-0.24, height, name, transform=axes.transAxes, color=colour)
        for tick in ticks:
            axes.text(tick, height, f"{(group.times >= tick).sum():,}", ha="center", color=colour, transform=under)
    comparison = result.risk_groups.get(model)
    if comparison:
        text = f"Log-rank {comparison.p_in_words}"
        if comparison.hazard_ratio:
            value, low, high = comparison.hazard_ratio
            text += f"\nHazard ratio {value:.2f} ({low:.2f} to {high:.2f})"
        axes.text(-0.24, -0.42, text, va="top", transform=axes.transAxes)
    legend(axes, lines, "best", title="At the same sites" if model.new_sites else None, title_fontsize=7)
    return figure


def time_ticks(title: str, longest: float, horizon: float | None) -> list[float]:
    """Choose round times: the horizon among them, and whole years if the title names a shorter unit."""
    step = _round_step(longest, horizon, _year_length(title))
    if step:
        return [float(step * number) for number in range(int(longest // step) + 1)]
    usual = MaxNLocator(_MOST_STEPS - 1, steps=[1, 2, 5, 10]).tick_values(0, longest or 1)
    ticks = [float(tick) for tick in usual if 0 <= tick <= longest]
    if not horizon or horizon > longest:
        return ticks
    clear_of_horizon = [tick for tick in ticks if abs(tick - horizon) > longest / 10]
    return sorted([horizon, *clear_of_horizon])


def _year_length(title: str) -> int | None:
    """Give the length of a year in the unit that the title names, if it names a shorter one."""
    for unit, count in _UNITS_IN_A_YEAR.items():
        if re.search(rf"(?<![a-z]){unit}", title.lower()):
            return count
    return None


def _round_step(longest: float, horizon: float | None, year: int | None) -> float | None:
    """Find the smallest part or multiple of the horizon, or else of a year, that gives few enough ticks."""
    base = horizon or year
    if not base:
        return None
    steps = [base * factor for factor in (1 / 6, 1 / 5, 1 / 4, 1 / 3, 1 / 2, 1, 2, 3, 4, 5, 10)]
    steps = [step for step in steps if step >= base or step % 1 == 0]
    if year and not horizon and longest > 3 * year:
        steps = [step for step in steps if step % year == 0]
    largest = min(longest, horizon) if horizon else longest  # a larger step would pass the horizon by
    for step in steps:
        if longest / step <= _MOST_STEPS:
            return step if step <= largest else None
    return None


def time_title(result: Evaluation) -> str:
    if not result.study:
        unit = result.scored.time_unit
        return f"Time in {unit}s" if unit else "Time"
    question = result.study.question
    title = f"Months since {question.since}" if question.since else " or ".join(question.time)
    return textwrap.fill(title, _TITLE_LETTERS, max_lines=1)


def _share_title(result: Evaluation) -> str:
    event = result.study.question.event if result.study else None
    if not event:
        return "Share without the event"
    return f"Share without the event\n(event: {textwrap.shorten(event, _TITLE_LETTERS)})"
