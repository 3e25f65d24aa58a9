"""The commands train and predict."""

import argparse
from contextlib import ExitStack

from rich.console import Console

from wsi_features.api.prediction.running import run_prediction
from wsi_features.api.results import Findings
from wsi_features.api.training import run_training
from wsi_features.base.options.declaring import home_expanded
from wsi_features.cli.options import given_options
from wsi_features.cli.progress import Display
from wsi_features.cli.runs import Stopped, run_part
from wsi_features.cli.text import console, plain_table
from wsi_features.engine.events import Event
from wsi_features.evaluation.effects import effect_lines
from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.scored import ModelResult
from wsi_features.evaluation.statistics.metrics import TITLES
from wsi_features.pages.results import answers, verdicts
from wsi_features.pages.results.horizon_words import horizon_summary

_SHOWN_DIFFERENCES = 6
_SHOWN_ANSWERS = 20


def train(arguments: argparse.Namespace) -> int:
    with Display() as display:
        findings = run_training(
            home_expanded(arguments.out), arguments.to, given_options(arguments), display, arguments.command_line
        )
    print_findings(findings)
    return int(bool(findings.failures))


def predict(arguments: argparse.Namespace) -> int:
    with ExitStack() as stack:
        display: Display | None = None

        def emit(event: Event) -> None:
            nonlocal display
            if display is None:  # it starts late, since an extraction has its own
                display = stack.enter_context(Display())
            display(event)

        options = given_options(arguments)
        try:
            findings = run_prediction(
                arguments.trained, arguments.inputs, arguments.to, options, run_part, emit, arguments.command_line
            )
        except Stopped as stop:
            return stop.status
    print_findings(findings)
    return int(findings.has_faulty_slides)


def print_findings(findings: Findings) -> None:
    """Print each label's patients, answers and metrics, and where the files are."""
    out = console()
    if not out.is_terminal:
        out.width = 160
    for label, result in findings.evaluations.items():
        out.print(f"\n{label}", style="bold")
        _print_flow(out, result)
        if answers.is_prediction(result):
            _print_prediction(out, result)
        if any(result.metrics.values()):
            _print_metrics(out, result)
            _print_checks(out, result)
        out.print(f"Predictions: {result.folder.root / 'predictions.csv'}")
    if findings.heatmaps:
        paths = list(findings.heatmaps.values())
        out.print(f"Heatmaps: {paths[0] if len(paths) == 1 else paths[0].parent}")
    out.print(f"Open {findings.page}")


def _print_flow(out: Console, result: Evaluation) -> None:
    patients = "; ".join(f"{count:,} {words}" for words, count in result.flow.steps() if count)
    out.print(f"Patients: {patients}.")
    lost = result.study.cases.slides_lost() if result.study else None
    if lost:
        slides = "; ".join(f"{count:,} left out, {step}" for step, count in lost.items())
        out.print(f"Slides of the remaining patients: {slides}.")


def _print_prediction(out: Console, result: Evaluation) -> None:
    first, *others = answers.shown_order(result)
    if others:
        out.print(f"The answer of {first.name}:")
    _print_answers(out, result, first)
    referred = answers.referred_in_words(result)
    if referred:
        out.print(referred)
    out.print(answers.testing_in_words(result, first))
    if others:
        out.print(f"The page shows the other models apart: {'; '.join(model.name for model in others)}.")
    out.print(answers.FOR_RESEARCH)


def _print_answers(out: Console, result: Evaluation, model: ModelResult) -> None:
    chosen = [answer for answer in answers.answers_of(result) if answer.is_chosen]
    shown = [answer for answer in chosen if not answer.is_earlier][:_SHOWN_ANSWERS]
    for answer in shown:
        by = "" if answer.model is model else f" by {answer.model.name}"
        out.print(f"{answer.name}{by}: {answer.words}.", *answer.doubts, style="yellow" if answer.doubts else None)
    if len(chosen) > len(shown):
        out.print(f"predictions.csv has the other {len(chosen) - len(shown):,}.")


def _print_metrics(out: Console, result: Evaluation) -> None:
    target = result.target
    metric_count = 3 if target.is_binary else 2
    names = list(result.metrics[result.models[0]])[:metric_count]
    titles = [TITLES[name] for name in names]
    if result.new_site_metrics:
        titles.insert(1, f"{titles[0]}, sites held out")
    table = plain_table("Encoder", "Model", *titles)
    table.columns[0].overflow = "fold"
    for model in result.models:
        cells = [str(result.metrics[model].get(name, "undefined")) for name in names]
        if result.new_site_metrics:
            cells.insert(1, verdicts.at_new_sites(result, model, names[0]) if model.new_sites else "")
        table.add_row(model.encoder, model.model, *cells)
    out.print(table)
    out.print("In brackets are 95% intervals.\n")
    rules = {model.name: verdicts.rule_for_calls(target, model) for model in result.models}
    if len(set(rules.values())) > 1:
        rules = {name: f"For {name}: {rule}" for name, rule in rules.items() if rule}
    for rule in dict.fromkeys(rules.values()):
        if rule:
            out.print(rule)
    first = answers.shown_order(result)[0]
    verdict = verdicts.expectation(result, first)
    if verdict:
        whose = f"For {first.name}: " if len(result.models) > 1 else ""
        out.print(whose + verdict.text, style="yellow" if verdict.is_flagged else None)


def _print_checks(out: Console, result: Evaluation) -> None:
    for calls in result.calls:
        out.print(f"Calls by {calls.title}: {calls.summary} {calls.verdict}", style="yellow" if calls.broken else None)
    where = ", at the same sites" if result.new_site_metrics else ""
    for number, (first, second, difference) in enumerate(result.differences):
        if number < _SHOWN_DIFFERENCES or result.is_mean_of(first, second) or result.is_mean_of(second, first):
            out.print(f"{TITLES[result.main]} of {first.name} minus that of {second.name}{where}: {difference}")
    leading = answers.shown_order(result)[0]  # the page has the other models' risk groups and learning curves
    groups = result.risk_groups.get(leading)
    if groups:
        ratio = f"hazard ratio {groups.hazard_ratio}, " if groups.hazard_ratio else ""
        out.print(f"High against low risk by {leading.name}{where}: {ratio}log-rank {groups.p_in_words}")
    for line in effect_lines(result.target, result.effects):
        out.print(line)
    at_horizon = horizon_summary(result, leading)
    if at_horizon:
        out.print(at_horizon)
    curve = result.learning_curves.get(leading)
    if curve:
        out.print(f"Learning curve of {leading.name}{where}: {curve.in_words}")
    for (encoder, title), index in result.robustness.items():
        value = "undefined, since it does not vary apart from the class" if index is None else f"{index:.2f}"
        out.print(f'Robustness index of {encoder} against the column "{title}": {value}')
