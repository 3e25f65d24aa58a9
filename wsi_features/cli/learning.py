"""The commands train and predict."""

import argparse

from rich import box
from rich.table import Table

from wsi_features.cli.options import given_options
from wsi_features.cli.progress import Display
from wsi_features.cli.readers import open_cohort
from wsi_features.cli.text import console, print_warnings
from wsi_features.learning import prediction, training
from wsi_features.learning.evaluation import Evaluation
from wsi_features.learning.metrics import TITLES
from wsi_features.options.declaring import build
from wsi_features.options.learning import Design, Question, Selection
from wsi_features.study import conclude

_SHOWN_DIFFERENCES = 5


def train(arguments: argparse.Namespace) -> int:
    given = given_options(arguments)
    given["classes"] = arguments.classes and [name.strip() for text in arguments.classes for name in text.split(",")]
    question, selection, design = build(Question, given), build(Selection, given), build(Design, given)
    with Display() as display:
        result = training.train(open_cohort(arguments), arguments.to, question, selection, design, display)
    return _print(result, design.seed, arguments.command_line)


def predict(arguments: argparse.Namespace) -> int:
    selection = build(Selection, given_options(arguments))
    with Display() as display:
        result = prediction.predict(arguments.trained, open_cohort(arguments), arguments.to, selection, display)
    return _print(result, 0, arguments.command_line)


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
