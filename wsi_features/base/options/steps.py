"""The arguments that each step of a study file takes. They are the commands' own options, under their Python names."""

import os
from collections.abc import Callable
from dataclasses import MISSING, replace
from functools import cache
from pathlib import Path

from wsi_features.base.options import extracting, reading, training
from wsi_features.base.options.declaring import Option, options_of
from wsi_features.base.options.evaluating import Evaluating
from wsi_features.base.options.excluding import Excluding
from wsi_features.base.remote.address import Address

EXTRACT_GROUPS = (
    extracting.Inputs,
    extracting.Writing,
    extracting.Patches,
    extracting.Shorthands,
    extracting.Models,
    extracting.Vectors,
    extracting.Runtime,
)
AGGREGATE_GROUPS = (extracting.Vectors, reading.Reading, extracting.Machine)
# The options whose value may name a file of code or a model, such as FILE.py:FUNCTION.
_CODE_OPTIONS = ("encoders", "methods", "encoder", "tissue", "artefacts", "slide_encoder")

Options = dict[str, Option]  # by their key in the file


@cache
def step_options() -> dict[str, Options]:
    """Return each command's options by their key in the file. An option's `name` is what the command calls it."""
    cohort = {"out": _positional("out"), **options_of(reading.Reading)}
    extract = _renamed(_extract_options(), encoders="encoder")
    commands = {
        "tile": extract,
        "extract": extract,
        "exclude": {
            "out": _positional("out"),
            "slides": Option(help="slides", name="slides", is_repeatable=True),
            **options_of(Excluding),
        },
        "map": cohort | options_of(training.MapMaking),
        "aggregate": cohort | _aggregate_options(),
        "train": {
            "features": _positional("features"),
            **options_of(training.Question, reading.Reading, training.Design, training.Selection),
            "to": _positional("to", Path("model")),
        },
        "predict": _predict_options(),
        "evaluate": {
            "tables": _positional("tables", is_repeatable=True),
            "to": _positional("to", Path("evaluation")),
            **options_of(Evaluating),
        },
        "report": cohort | _chosen(reading.Showing, "encoder", "column"),
        "export": cohort | options_of(reading.Exporting, reading.Showing),
    }
    return {command: _without_hidden(options) for command, options in commands.items()}


def _extract_options() -> Options:
    only_aggregate = ("methods", "by", "of_encoder")
    return {name: option for name, option in options_of(*EXTRACT_GROUPS).items() if name not in only_aggregate}


def _aggregate_options() -> Options:
    options = _renamed(options_of(*AGGREGATE_GROUPS), methods="method", of_encoder="encoder")
    options["method"] = replace(options["method"], default=("mean",))
    options |= _chosen(extracting.Models, "weights")
    options |= _chosen(extracting.Writing, "overwrite")
    return options


def _predict_options() -> Options:
    options = {
        "model": _positional("trained"),
        "features": replace(_positional("features", is_repeatable=True), parse=extracting.location),
        "to": _positional("to", Path("predictions")),
    }
    options |= {name: option for name, option in _extract_options().items() if name in training.FOR_EXTRACTING}
    options |= _renamed(options_of(reading.Reading, training.Selection, training.Predicting), model="models")
    return options


def _positional(name: str, default: object = MISSING, *, is_repeatable: bool = False) -> Option:
    """Declare a folder or a file that a command takes by position."""
    return Option(help=name, name=name, kind=Path, default=default, is_repeatable=is_repeatable)


def _chosen(group: type, *names: str) -> Options:
    return {name: option for name, option in options_of(group).items() if name in names}


def _renamed(options: Options, **keys: str) -> Options:
    return {keys.get(name, name): option for name, option in options.items()}


def _without_hidden(options: Options) -> Options:
    return {key: option for key, option in options.items() if option.help}


def with_paths(option: Option, text: str, change: Callable[[str], str], exists: Callable[[str], bool]) -> str:
    """Change the path in an option's value, if it holds one. That may be a part of it, as in `FILE.py:FUNCTION`."""
    if Address.parse(text):
        return text
    if option.kind is Path or option.parse is extracting.location:
        return change(text)
    if option.name == "weights":
        name, separator, path = text.partition("=")
        if not separator or exists(text):
            return change(text)
        encoder = with_paths(options_of(extracting.Models)["encoders"], name, change, exists)
        return f"{encoder}={change(path)}"
    if option.name == "slides":  # those of exclude are ids, or tables of them
        return change(text) if is_table_name(text) else text
    if option.name not in _CODE_OPTIONS or text.startswith("timm:"):
        return text
    if text.startswith("hf:"):
        repository = text.removeprefix("hf:")
        return f"hf:{change(repository)}" if exists(repository) else text
    if ".py:" in text:
        file, _, function = text.rpartition(":")
        return f"{change(file)}:{function}"
    return change(text) if text.endswith(".onnx") else text


def is_table_name(name: str | os.PathLike[str]) -> bool:
    return Path(name).suffix.lower() in (".csv", ".tsv", ".txt", ".xlsx")
