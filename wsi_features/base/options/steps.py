"""The arguments that each step of a study file takes. They are the commands' own options, under their Python names."""

import os
from collections.abc import Callable
from dataclasses import MISSING, replace
from functools import cache
from pathlib import Path

from wsi_features.base.options import extracting, reading
from wsi_features.base.options import training as learning
from wsi_features.base.options.declaring import Option, options_of
from wsi_features.base.options.evaluating import Evaluating
from wsi_features.base.options.excluding import Excluding
from wsi_features.base.remote.address import Address

EXTRACT_GROUPS = (
    *(extracting.Inputs, extracting.Writing, extracting.Patches, extracting.Shorthands),
    *(extracting.Models, extracting.Vectors, extracting.Runtime),
)
AGGREGATE_GROUPS = (extracting.Vectors, reading.Reading, extracting.Machine)
_NAME_CODE = ("encoders", "methods", "encoder", "tissue", "artefacts", "slide_encoder")  # such as FILE.py:FUNCTION


def _place(name: str, default: object = MISSING, *, is_repeatable: bool = False) -> Option:
    """Declare a folder or a file that a command takes by position."""
    return Option(help=name, name=name, kind=Path, default=default, is_repeatable=is_repeatable)


def _chosen(group: type, *names: str) -> dict[str, Option]:
    return {name: item for name, item in options_of(group).items() if name in names}


def _renamed(options: dict[str, Option], **keys: str) -> dict[str, Option]:
    return {keys.get(name, name): item for name, item in options.items()}


@cache
def step_options() -> dict[str, dict[str, Option]]:
    """Return each command's options by their key in the file. An option's `name` is what the command calls it."""
    cohort = {"out": _place("out")} | options_of(reading.Reading)
    only_aggregate = ("methods", "by", "of_encoder")
    extract = {name: item for name, item in options_of(*EXTRACT_GROUPS).items() if name not in only_aggregate}
    aggregate = _renamed(options_of(*AGGREGATE_GROUPS), methods="method", of_encoder="encoder")
    aggregate["method"] = replace(aggregate["method"], default=("mean",))
    aggregate |= _chosen(extracting.Models, "weights") | _chosen(extracting.Writing, "overwrite")
    train = options_of(learning.Question, reading.Reading, learning.Design, learning.Selection)
    predict = {name: item for name, item in extract.items() if name in learning.FOR_EXTRACTING}
    predict |= _renamed(options_of(reading.Reading, learning.Selection, learning.Predicting), model="models")
    inputs = replace(_place("features", is_repeatable=True), parse=extracting.location)
    commands = {
        "tile": _renamed(extract, encoders="encoder"),
        "extract": _renamed(extract, encoders="encoder"),
        "exclude": {"out": _place("out"), "slides": Option(help="slides", name="slides", is_repeatable=True)}
        | options_of(Excluding),
        "map": cohort | options_of(learning.MapMaking),
        "aggregate": cohort | aggregate,
        "train": {"features": _place("features")} | train | {"to": _place("to", Path("model"))},
        "predict": {"model": _place("trained"), "features": inputs, "to": _place("to", Path("predictions"))} | predict,
        "evaluate": {"tables": _place("tables", is_repeatable=True), "to": _place("to", Path("evaluation"))}
        | options_of(Evaluating),
        "report": cohort | _chosen(reading.Showing, "encoder", "column"),
        "export": cohort | options_of(reading.Exporting, reading.Showing),
    }
    return {name: {key: item for key, item in options.items() if item.help} for name, options in commands.items()}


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
        return f"{with_paths(options_of(extracting.Models)['encoders'], name, change, exists)}={change(path)}"
    if option.name == "slides":  # those of exclude are ids, or tables of them
        return change(text) if is_table_name(text) else text
    if option.name not in _NAME_CODE or text.startswith("timm:"):
        return text
    if text.startswith("hf:"):
        return f"hf:{change(text[3:])}" if exists(text[3:]) else text
    if ".py:" in text:
        file, _, function = text.rpartition(":")
        return f"{change(file)}:{function}"
    return change(text) if text.endswith(".onnx") else text


def is_table_name(name: str | os.PathLike[str]) -> bool:
    return Path(name).suffix.lower() in (".csv", ".tsv", ".txt", ".xlsx")
