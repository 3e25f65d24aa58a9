"""The options of train and predict."""

import argparse
from pathlib import Path

_FEATURES = "an output folder, or with --csv any folder of <id>.h5, such as CLAM's, TRIDENT's or STAMP's"


def add_training_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("features", metavar="FEATURES", type=Path, help=_FEATURES)
    add = parser.add_argument_group("what to predict").add_argument
    add("--label", metavar="COLUMN", help="a column of classes or numbers")
    add(
        "--time", metavar="COLUMN", help="for survival, in place of --label: the time to the event or to the last visit"
    )
    add("--event", metavar="COLUMN", help="for survival: 1 if the event happened, and 0 if not")
    add("--task", choices=("classification", "regression"), help="default: by the column's values")
    add(
        "--classes",
        metavar="A,B",
        nargs="+",
        help="the classes in order; of two, the second is positive (default: sorted)",
    )
    _add_selection(parser)
    add = parser.add_argument_group("models and folds").add_argument
    add(
        "--model",
        choices=("attention", "linear"),
        action="append",
        dest="models",
        help="repeatable (default: attention)",
    )
    add("--vectors", metavar="METHOD", help="for linear: the slide vectors that aggregate made (default: the mean)")
    add("--folds", metavar="N", type=int, help="default: 5")
    add("--hold-out-by", metavar="COLUMN", help="keep each of its values, such as each site, in one fold")
    add("--fold-column", metavar="COLUMN", help="take the folds from this column")
    add("--seed", metavar="N", type=int, help="default: 0")
    add("--epochs", metavar="N", type=int, help="for attention (default: 20, or more for few patients)")
    add("--overwrite", action="store_true", help="replace the training that --to holds")


def add_prediction_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trained", metavar="DIR", type=Path, help="the folder that was train's --to")
    parser.add_argument("features", metavar="FEATURES", type=Path, help=_FEATURES)
    _add_selection(parser)


def _add_selection(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input and output").add_argument
    add("--to", metavar="DIR", type=Path, required=True, help="a new folder for the results")
    add("--csv", metavar="FILE", type=Path, help="a list that chooses the slides, and their labels")
    add("--id-column", metavar="NAME", help="its column of ids, if that has an unusual title")
    add("--patient-column", metavar="NAME", help="the column of patients, if it is not case_id or patient")
    add("--site", metavar="COLUMN", action="append", default=[], help="a column to check as a site is; repeatable")
    add("--encoder", metavar="NAME", action="append", default=[], help="repeatable (default: all in the folder)")
    add("--device", metavar="D", default="auto", help="auto, cpu or cuda (default: auto)")
