"""A study's figures, drawn with Matplotlib and saved as SVG and PDF."""

import io
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from wsi_features.encoders.catalogue.names import folder_name
from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.statistics.metrics import CHANCE, TITLES
from wsi_features.evaluation.statistics.survival import survival_curve
from wsi_features.store.files import publish
from wsi_features.training.predictions import Arm
from wsi_features.training.targets import Target

_INCHES = 3.5  # one column of a journal
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]  # Okabe and Ito's
_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={_COLOURS})",
    "legend.frameon": False,
    "legend.fontsize": 7,
    "lines.linewidth": 1.3,
    "text.parse_math": False,  # a class may be called $1
    "svg.fonttype": "none",
    "svg.hashsalt": "wsi-features",
    "pdf.fonttype": 42,
}
_CREATOR = "wsi-features"
_CALIBRATION_BINS = 10


class Drawn(NamedTuple):
    arm: Arm | None
    title: str
    name: str  # of its files, without the ending
    svg: bytes


def write_figures(result: Evaluation) -> list[Drawn]:
    """Write each figure into the study's folder `figures`, and remove those of ours that an earlier run left."""
    folder, drawn = result.study.folder, []
    with mpl.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        for arm, title, figure in _figures(result):
            name = folder_name("-".join([*([arm.encoder, arm.model] if arm else []), title.lower().replace(" ", "_")]))
            contents = {kind: _saved(figure, kind) for kind in ("svg", "pdf")}
            for kind, content in contents.items():
                publish(folder.root / "figures" / f"{name}.{kind}", lambda file: file.write(content), folder.work)  # noqa: B023
            drawn.append(Drawn(arm, title, name, contents["svg"]))
    names = {item.name for item in drawn}
    older = [
        path
        for path in folder.root.glob("figures/*.svg")
        if path.stem not in names and _CREATOR.encode() in path.read_bytes()
    ]
    folder.remove([*older, *(path.with_suffix(".pdf") for path in older)])
    return drawn


def _saved(figure: Figure, kind: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(
        content, format=kind, metadata={"Creator": _CREATOR, "Date" if kind == "svg" else "CreationDate": None}
    )
    figure.set_layout_engine("none")  # it stays as it has been laid out
    return content.getvalue()


def _figures(result: Evaluation) -> Iterator[tuple[Arm | None, str, Figure]]:
    study, judged = result.study, [arm for arm in result.arms if result.main in result.metrics[arm]]
    if len(judged) > 1:
        yield None, "Comparison", _comparison(result, judged)
    bags, target = study.labelled[study.is_scored], study.target.of(study.is_scored)
    for arm in judged:
        predictions = arm.predictions[0, bags]
        if target.classes:
            yield arm, "ROC", _roc(result, arm, target, predictions, study.fold_numbers[0, bags])
            yield arm, "Calibration", _calibration(result, arm, target, predictions)
        elif target.task == "regression":
            yield arm, "Predictions", _scatter(result, arm, target.values, predictions[:, 0])
        else:
            yield arm, "Kaplan-Meier", _kaplan_meier(result, arm, target, arm.is_high_risk[0, bags])


def _square(title: str, x_title: str, y_title: str) -> tuple[Figure, Any]:
    figure = Figure((_INCHES, _INCHES), layout="constrained")
    axes = figure.subplots()
    axes.set(title=title, xlabel=x_title, ylabel=y_title)
    axes.axline((0, 0), slope=1, color="0.7", linewidth=0.7, linestyle="--")
    return figure, axes


def _legend(axes: Any, lines: dict[str, Any], place: str) -> None:
    axes.legend(lines.values(), lines.keys(), loc=place)  # by name, or one that begins with _ would be hidden


def _comparison(result: Evaluation, arms: list[Arm]) -> Figure:
    figure = Figure((1.5 * _INCHES, 0.8 + 0.3 * len(arms)), layout="constrained")
    axes = figure.subplots()
    for row, arm in enumerate(arms):
        value, low, high = result.metrics[arm][result.main]
        folds = [own for own in result.scores[arm][result.main].folds if own is not None]
        axes.plot(folds, [row] * len(folds), "|", color="0.6")
        axes.errorbar(
            value, row, xerr=[[value - low], [high - value]], fmt="o", color=_COLOURS[0], markersize=4, capsize=2
        )
    axes.axvline(CHANCE[result.main], color="0.7", linewidth=0.7, linestyle="--")
    axes.set_yticks(range(len(arms)), [arm.name for arm in arms])
    axes.set(xlabel=f"{TITLES[result.main]}, with its 95% interval and each fold", ylim=(len(arms) - 0.5, -0.5))
    return figure


def _roc(result: Evaluation, arm: Arm, target: Target, predictions: np.ndarray, folds: np.ndarray) -> Figure:
    """Draw each fold's curve faintly, and their mean at each specificity."""
    from sklearn.metrics import roc_curve

    figure, axes = _square(f"{arm.name}\nAUROC {result.metrics[arm]['auroc']}", "1 - specificity", "Sensitivity")
    steps, lines = np.linspace(0, 1, 501), dict[str, Any]()
    for number in [target.positive] if target.is_binary else range(target.width):
        is_member = target.values == number
        judged = [rows for rows in (folds == fold for fold in np.unique(folds)) if len(set(is_member[rows])) == 2]
        curves = [roc_curve(is_member[rows], predictions[rows, number])[:2] for rows in judged]
        for curve in curves if target.is_binary and len(curves) > 1 else ():
            axes.plot(*curve, color=_COLOURS[0], alpha=0.25, linewidth=0.6)
        if curves:
            mean = np.mean([np.interp(steps, *curve) for curve in curves], axis=0)
            name = target.classes[number] + (" is positive" if target.is_binary else " against the rest")
            (lines[name],) = axes.plot([0, *steps], [0, *mean], color=_COLOURS[len(lines) % len(_COLOURS)])
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    _legend(axes, lines, "lower right")
    return figure


def _calibration(result: Evaluation, arm: Arm, target: Target, predictions: np.ndarray) -> Figure:
    title = f"{arm.name}\nBrier score {result.metrics[arm]['brier']}"
    figure, axes = _square(title, "Predicted probability", "Observed share")
    lines = {}
    for number in [target.positive] if target.is_binary else range(target.width):
        bins = np.array_split(np.argsort(predictions[:, number]), np.clip(len(predictions) // 15, 2, _CALIBRATION_BINS))
        points = [(predictions[rows, number].mean(), (target.values[rows] == number).mean()) for rows in bins]
        (lines[target.classes[number]],) = axes.plot(*np.transpose(points), "o-", markersize=3)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    _legend(axes, lines, "upper left")
    return figure


def _scatter(result: Evaluation, arm: Arm, truth: np.ndarray, predicted: np.ndarray) -> Figure:
    name = result.study.question.name
    figure, axes = _square(f"{arm.name}\nR² {result.metrics[arm]['r2']}", f"True {name}", f"Predicted {name}")
    axes.plot(truth, predicted, "o", markersize=3, alpha=0.6, markeredgewidth=0)
    low, high = min(truth.min(), predicted.min()), max(truth.max(), predicted.max())
    limits = (low - (high - low) / 30, high + (high - low) / 30)
    axes.set(xlim=limits, ylim=limits)
    return figure


def _kaplan_meier(result: Evaluation, arm: Arm, target: Target, is_high: np.ndarray) -> Figure:
    figure = Figure((1.2 * _INCHES, 1.1 * _INCHES), layout="constrained")
    axes, table = figure.subplots(2, sharex=True, height_ratios=(7, 1))
    title = f"{arm.name}\nC-index {result.metrics[arm]['c_index']}"
    axes.set(title=title, ylabel="Share without the event", ylim=(0, 1.03), xlim=(0, 1.03 * target.values.max() or 1))
    axes.set_xlabel(" or ".join(result.study.question.time))
    axes.tick_params(labelbottom=True)
    groups = {name: target.of(rows) for name, rows in (("Low risk", ~is_high), ("High risk", is_high)) if rows.any()}
    lines, ticks = {}, [tick for tick in axes.get_xticks() if 0 <= tick <= target.values.max()]
    for row, (name, group) in enumerate(groups.items()):
        times, shares = survival_curve(group.values, group.events)
        (lines[name],) = axes.step([0, *times], [1, *shares], where="post", color=_COLOURS[row])
        censored = np.unique(group.values[~group.events])
        axes.plot(
            censored, shares[times.searchsorted(censored)], "|", color=_COLOURS[row], markersize=4, markeredgewidth=0.6
        )
        for tick in ticks:
            table.text(tick, row, f"{(group.values >= tick).sum():,}", ha="center", va="center", color=_COLOURS[row])
    table.set_yticks(range(len(groups)), list(groups))
    table.set_title("Number at risk", loc="left")
    table.set_ylim(len(groups) - 0.5, -0.5)
    table.tick_params(length=0, labelbottom=False, pad=14)
    table.spines[:].set_visible(False)
    if found := result.risk_groups.get(arm):
        ratio = "\nHazard ratio {:.2f} ({:.2f} to {:.2f})".format(*found.hazard_ratio) if found.hazard_ratio else ""
        axes.text(0.03, 0.03, f"Log-rank p = {found.log_rank_p:.2g}{ratio}", transform=axes.transAxes)
    _legend(axes, lines, "upper right")
    return figure
