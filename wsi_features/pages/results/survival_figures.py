"""The figures of a survival result."""

from matplotlib.figure import Figure

from wsi_features.evaluation import curves
from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.scored import ModelResult
from wsi_features.pages.results.plotting import INCHES, colour_of, frame, legend, metric_title


def kaplan_meier(result: Evaluation, arm: ModelResult) -> Figure:
    figure, axes = frame(metric_title(result, arm, "c_index"), 1.25 * INCHES, 2.5, left=0.9, below=1.4)
    longest = result.target.values.max()
    axes.set(ylabel="Share without the event", ylim=(0, 1.03), xlim=(0, 1.03 * longest or 1))
    axes.set_xlabel(_time_title(result))
    ticks = [tick for tick in axes.get_xticks() if 0 <= tick <= longest]
    under = axes.get_xaxis_transform()
    axes.text(-0.24, -0.22, "Number at risk", transform=axes.transAxes)
    lines = {}
    for row, (name, group) in enumerate(curves.risk_curves(result.target, arm).items()):
        colour = colour_of(int(name == "High risk"))
        (lines[name],) = axes.step(*group.curve, where="post", color=colour)
        axes.plot(*group.censored, "|", color=colour, markersize=4, markeredgewidth=0.6)
        height = -0.29 - 0.07 * row
        axes.text(-0.24, height, name, transform=axes.transAxes, color=colour)
        for tick in ticks:
            axes.text(tick, height, f"{(group.times >= tick).sum():,}", ha="center", color=colour, transform=under)
    if found := result.risk_groups.get(arm):
        ratio = "\nHazard ratio {:.2f} ({:.2f} to {:.2f})".format(*found.hazard_ratio) if found.hazard_ratio else ""
        axes.text(-0.24, -0.42, f"Log-rank {found.p_in_words}{ratio}", va="top", transform=axes.transAxes)
    legend(axes, lines, "upper right", title="At the same sites" if arm.new_sites else None, title_fontsize=7)
    return figure


def _time_title(result: Evaluation) -> str:
    if not result.study:
        return "Time"
    question = result.study.question
    return f"Months since {question.since}" if question.since else " or ".join(question.time)
