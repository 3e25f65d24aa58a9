"""The commands train and predict."""

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields

from rich import box
from rich.table import Table

from wsi_features.cli.text import console, duration, print_warnings
from wsi_features.learning import prediction, training
from wsi_features.learning.evaluation import Evaluation
from wsi_features.learning.metrics import TITLES
from wsi_features.learning.patients import Question
from wsi_features.study import conclude, select

_LINE_SECONDS = 15
_SHOWN_DIFFERENCES = 5


class _Progress(ExitStack):
    """A bar on a terminal, and plain lines in a log."""

    def say(self, text: str) -> None:
        console(errors=True).print(text)

    def task(self, title: str, total: int) -> Callable[[], None]:
        self.close()
        show, done, began = self.enter_context(progress_bar(title)), 0, time.monotonic()
        said = began

        def advance() -> None:
            nonlocal done, said
            show(done := done + 1, total)
            if done == total:
                self.close()
                self.say(f"{title} took {duration(time.monotonic() - began)}")
            elif time.monotonic() - said > _LINE_SECONDS and not console(errors=True).is_interactive:
                said = time.monotonic()
                self.say(f"{title}: {done:,} of {total:,}; {duration((said - began) * (total - done) / done)} left")

        return advance


def train(arguments: argparse.Namespace) -> int:
    classes = arguments.classes and [name.strip() for text in arguments.classes for name in text.split(",")]
    question = Question(arguments.label, arguments.time, arguments.event, arguments.task, classes)
    given = {
        item.name: value for item in fields(training.Design) if (value := getattr(arguments, item.name)) is not None
    }
    with _Progress() as progress:
        design = training.Design(**given)
        result = training.train(arguments.features, arguments.to, question, _selection(arguments), design, progress)
    return _print(result, design.seed, arguments.command_line)


def predict(arguments: argparse.Namespace) -> int:
    with _Progress() as progress:
        result = prediction.predict(
            arguments.trained, arguments.features, arguments.to, _selection(arguments), progress
        )
    return _print(result, 0, arguments.command_line)


def _selection(given: argparse.Namespace) -> training.Selection:
    return select(given.csv, given.id_column, given.patient_column, given.encoder, given.site, given.device)


def _print(result: Evaluation, seed: int, command: str) -> int:
    page, out = conclude(result, seed, command), console()
    if names := list(result.arms[0].metrics)[:2]:
        table = Table(
            "Encoder", "Model", *(TITLES[name] for name in names), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False
        )
        table.columns[0].overflow = "fold"
        for arm in sorted(result.arms, key=lambda arm: -arm.metrics[result.main].value):
            table.add_row(arm.encoder, arm.model, *(str(arm.metrics[name]) for name in names))
        out.print()
        out.print(table)
        out.print(f"In brackets are 95% intervals, by patient. {result.caveat}".strip(), end="\n\n")
    for first, second, found in result.differences[:_SHOWN_DIFFERENCES]:
        out.print(f"{TITLES[result.main]} of {first.name} less that of {second.name}: {found}")
    for (encoder, title), index in result.robustness.items():
        out.print(f"Robustness index of {encoder} against {title}: {index:.2f}")
    print_warnings(out, result.warnings)
    out.print(f"Predictions for {len(result.patients.ids):,} patients: {result.folder.root / 'predictions.csv'}")
    out.print(f"Open {page}")
    return 0
