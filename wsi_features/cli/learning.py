"""The commands train and predict."""

import argparse
from contextlib import ExitStack

from rich import box
from rich.console import Console
from rich.table import Table

from wsi_features.cli.options import given_options
from wsi_features.cli.progress import Display
from wsi_features.cli.runs import run_job
from wsi_features.cli.text import console
from wsi_features.engine.events import Event
from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.statistics.metrics import TITLES
from wsi_features.evaluation.tables import flow_of, mean_threshold
from wsi_features.findings import Findings
from wsi_features.job import Job
from wsi_features.options.declaring import home_expanded
from wsi_features.pages.results.answers import FOR_RESEARCH, UNLIKE, answer_in_words
from wsi_features.predicting import run_prediction
from wsi_features.study import run_training

_SHOWN_DIFFERENCES = 6
_SHOWN_ANSWERS = 20


def train(arguments: argparse.Namespace) -> int:
    with Display() as display:
        found = run_training(
            home_expanded(arguments.out), arguments.to, given_options(arguments), display, arguments.command_line
        )
    print_findings(found)
    return int(bool(found.failures))


class _Stopped(Exception):
    """A signal has stopped the extraction. The argument is the exit status."""


def predict(arguments: argparse.Namespace) -> int:
    with ExitStack() as displays:
        shown: list[Display] = []

        def emit(event: Event) -> None:
            """Start the display late, since an extraction has its own."""
            if not shown:
                shown.append(displays.enter_context(Display()))
            shown[0](event)

        options, command = given_options(arguments), arguments.command_line
        try:
            found = run_prediction(arguments.trained, arguments.inputs, arguments.to, options, _extract, emit, command)
        except _Stopped as stop:
            return int(stop.args[0])
    print_findings(found)
    return int(any(item.is_fault for result in found.evaluations.values() for item in result.study.cases.all_left_out))


def _extract(job: Job) -> None:
    if (status := run_job(job, None, None)[0]) > 1:
        raise _Stopped(status)


def print_findings(found: Findings) -> None:
    out = console()
    out.width = out.width if out.is_terminal else 160
    for label, result in found.evaluations.items():
        out.print(f"\n{label}", style="bold")
        out.print(
            "Patients: " + "; ".join(f"{count:,} {words}" for words, count in flow_of(result.study) if count) + "."
        )
        if lost := result.study.cases.slides_lost():
            steps = "; ".join(f"{count:,} left out, {step}" for step, count in lost.items())
            out.print(f"Slides of the remaining patients: {steps}.")
        if not result.study.folds:
            _print_answers(out, result)
        if any(result.metrics.values()):
            _print_metrics(out, result)
        out.print(f"Predictions: {result.study.folder.root / 'predictions.csv'}")
    if found.heatmaps:
        path = next(iter(found.heatmaps.values()))
        out.print(f"Heatmaps: {path if len(found.heatmaps) == 1 else path.parent}")
    out.print(f"Open {found.page}")


def _print_answers(out: Console, result: Evaluation) -> None:
    study = result.study
    for bag, name in enumerate(study.cases.ids[:_SHOWN_ANSWERS]):
        for arm in result.arms:
            by = f" by {arm.name}" if len(result.arms) > 1 else ""
            doubt = f" {UNLIKE}" if arm.is_unlike(bag) else ""
            out.print(f"{name}{by}: {answer_in_words(study, arm, bag)}.{doubt}", style="yellow" if doubt else None)
    if len(study.cases) > _SHOWN_ANSWERS:
        out.print(f"predictions.csv has the other {len(study.cases) - _SHOWN_ANSWERS:,}.")
    out.print(FOR_RESEARCH)


def _print_metrics(out: Console, result: Evaluation) -> None:
    study, target = result.study, result.study.target
    names = list(result.metrics[result.arms[0]])[: 3 if target.is_binary else 2]
    table = Table(
        "Encoder", "Model", *(TITLES[name] for name in names), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False
    )
    table.columns[0].overflow = "fold"
    for arm in result.arms:
        table.add_row(arm.encoder, arm.model, *(str(result.metrics[arm].get(name, "undefined")) for name in names))
    out.print(table)
    remarks = ["In brackets are 95% intervals."]
    if target.is_binary:
        threshold = mean_threshold(study, result.arms[0].thresholds)
        remarks.append(
            f"{target.classes[target.positive]} is positive, and is called from a probability of {threshold:.2f}."
        )
    out.print(" ".join(remarks))
    for first, second, difference in result.differences[:_SHOWN_DIFFERENCES]:
        out.print(f"{TITLES[result.main]} of {first.name} minus that of {second.name}: {difference}")
    for arm, groups in result.risk_groups.items():
        ratio = f"hazard ratio {groups.hazard_ratio}, " if groups.hazard_ratio else ""
        out.print(f"High against low risk by {arm.name}: {ratio}log-rank p = {groups.log_rank_p:.2g}")
    for (encoder, title), index in result.robustness.items():
        value = "undefined, since they do not vary apart from the class" if index is None else f"{index:.2f}"
        out.print(f"Robustness index of {encoder} against the {title}s: {value}")
