"""The confusion matrix of a model's calls, as a figure."""

import textwrap

import numpy as np
from matplotlib.figure import Figure

from wsi_features.evaluation import curves
from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.scored import ModelResult
from wsi_features.pages.results.plotting import EDGE, HELD_OUT, INCHES, LETTER, LINE, frame, longest_line

_CLASS_LETTERS = 20


def confusion_figure(result: Evaluation, model: ModelResult) -> Figure:
    """Draw the counts of true against called classes, each shaded by its share of the true class."""
    target = result.target
    names = [textwrap.fill(name, _CLASS_LETTERS) for name in target.classes]
    longest = LETTER * longest_line(names)
    lines = max(len(name.splitlines()) for name in names)
    left = 3 * EDGE + LINE + longest
    cell_side = max(0.45, LINE * lines)
    side = max(INCHES - left - EDGE, 2.0, cell_side * len(names))
    is_rotated = longest > side / len(names)
    label_height = longest if is_rotated else LINE * lines
    below = 2 * EDGE + LINE + label_height
    title = textwrap.wrap(model.name, int(side / LETTER))
    if model.new_sites:
        title.append(f"In brackets: {HELD_OUT.lower()}")
    if model.repeats > 1:
        title.append(f"Summed over {model.repeats} repeats")
    figure, axes = frame("\n".join(title), left + side + EDGE, side, left, below)
    counts = curves.confusion(target, model).counts
    held_out = curves.confusion(target, model.new_sites).counts if model.new_sites else None
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    edges = np.arange(len(names) + 1) - 0.5
    axes.pcolormesh(edges, edges, shares, cmap="Blues", vmin=0, vmax=1, edgecolors="white")
    for (truth, call), count in np.ndenumerate(counts):
        share = shares[truth, call]
        text = f"{count:,}\n{share:.0%}"
        if held_out is not None:
            text += f"\n({held_out[truth, call]:,})"
        colour = "white" if share > 0.6 else "black"
        axes.text(call, truth, text, ha="center", va="center", size=7, color=colour)
    axes.set_xticks(range(len(names)), names, rotation=90 if is_rotated else 0)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Called", ylabel="True", ylim=(edges[-1], edges[0]))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure
