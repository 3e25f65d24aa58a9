"""The figures of a survival result."""

import re
import textwrap

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from wsi_features.evaluation import curves
from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.scored import ModelResult
from wsi_features.pages.results.plotting import INCHES, colour_of, frame, legend, metric_title

_MOST_STEPS = 7
_A_YEAR = {"month": 12, "week": 52, "day": 365}
_TITLE_LETTERS = 45


def kaplan_meier(result: Evaluation, model: ModelResult) -> Figure:
    figure, axes = frame(metric_title(result, model, "c_index"), 1.25 * INCHES, 2.5, left=0.9, below=1.4)
    longest = result.target.values.max()
    axes.set(ylabel=_share_title(result), ylim=(0, 1.03), xlim=(0, 1.03 * longest or 1))
    axes.set_xlabel(time_title(result))
    ticks = time_ticks(time_title(result), longest, result.scored.horizon)
    axes.set_xticks(ticks, [f"{tick:,g}" for tick in ticks])
    under = axes.get_xaxis_transform()
    axes.text(-0.24, -0.22, "Number at risk", transform=axes.transAxes)
    lines = {}
    for row, (name, group) in enumerate(curves.risk_curves(result.scored, model).items()):
        colour = colour_of(int(name == "High risk"))
        label = f"{name}, {group.events:,} event{'' if group.events == 1 else 's'}"
        (lines[label],) = axes.step(*group.curve, where="post", color=colour)
        axes.fill_between(group.curve.x, group.low, group.high, step="post", color=colour, alpha=0.15, linewidth=0)
        axes.plot(*group.censored, "|", color=colour, markersize=4, markeredgewidth=0.6)
        height = -0.29 - 0.07 * row
        axes.text(-0.24, height, name, transform=axes.transAxes, color=colour)
        for tick in ticks:
            axes.text(tick, height, f"{(group.times >= tick).sum():,}", ha="center", color=colour, transform=under)
    if found := result.risk_groups.get(model):
        ratio = "\nHazard ratio {:.2f} ({:.2f} to {:.2f})".format(*found.hazard_ratio) if found.hazard_ratio else ""
        axes.text(-0.24, -0.42, f"Log-rank {found.p_in_words}{ratio}", va="top", transform=axes.transAxes)
    legend(axes, lines, "best", title="At the same sites" if model.new_sites else None, title_fontsize=7)
    return figure


def time_ticks(title: str, longest: float, horizon: float | None) -> list[float]:
    """Choose round times: the horizon among them, and whole years if the title names a shorter unit."""
    units = (count for unit, count in _A_YEAR.items() if re.search(rf"(?<![a-z]){unit}", title.lower()))
    year = next(units, None)
    base = horizon or year
    if base:
        steps = [base * factor for factor in (1 / 6, 1 / 5, 1 / 4, 1 / 3, 1 / 2, 1, 2, 3, 4, 5, 10)]
        steps = [step for step in steps if step >= base or not step % 1]
        if year and not horizon and longest > 3 * year:
            steps = [step for step in steps if not step % year] or steps
        step = next((step for step in steps if longest / step <= _MOST_STEPS), np.inf)
        if step <= min(longest, base if horizon else longest):
            return [float(step * number) for number in range(int(longest // step) + 1)]
    usual = MaxNLocator(_MOST_STEPS - 1, steps=[1, 2, 5, 10]).tick_values(0, longest or 1)
    ticks = [float(tick) for tick in usual if 0 <= tick <= longest]
    if not horizon or horizon > longest:
        return ticks
    return sorted([horizon, *(tick for tick in ticks if abs(tick - horizon) > longest / 10)])


def time_title(result: Evaluation) -> str:
    if not result.study:
        return "Time"
    question = result.study.question
    title = f"Months since {question.since}" if question.since else " or ".join(question.time)
    return textwrap.fill(title, _TITLE_LETTERS, max_lines=1)


def _share_title(result: Evaluation) -> str:
    event = result.study and result.study.question.event
    if not event:
        return "Share without the event"
    return f"Share without the event\n(event: {textwrap.shorten(event, _TITLE_LETTERS)})"
