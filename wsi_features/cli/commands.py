"""Each command, with the groups of options that it takes."""

import argparse
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wsi_features import __version__
from wsi_features.base.options.declaring import options_of
from wsi_features.base.options.evaluating import Evaluating
from wsi_features.base.options.excluding import Excluding
from wsi_features.base.options.extracting import (
    Images,
    Inputs,
    Machine,
    Mining,
    Models,
    Patches,
    Prompts,
    Runtime,
    Shards,
    Sharing,
    Shorthands,
    Tissue,
    Vectors,
    Writing,
)
from wsi_features.base.options.reading import Exporting, Reading, Serving, Showing, Verifying
from wsi_features.base.options.training import FOR_EXTRACTING, Design, MapMaking, Predicting, Question, Selection
from wsi_features.cli.clam import add_clam_options
from wsi_features.cli.options import Once, Section
from wsi_features.cli.parser import Parser
from wsi_features.cli.shown_options import FIRST, HIDDEN
from wsi_features.cli.submit import add_slurm_options

_ORDER_OF_WORK = {
    "1. Get ready": ("demo", "encoders", "fetch", "check"),
    "2. Make features": ("tile", "extract", "submit", "status"),
    "3. Look at them": ("verify", "report", "view", "exclude"),
    "4. Use them": ("map", "aggregate", "train", "predict", "evaluate", "export", "forget"),
    "All of it from one file": ("run",),
    "Other inputs than slides": ("images", "shards", "prompts", "mine"),
}
_FEATURES = "an output folder, or another tool's folder of features"
_SLIDES_USAGE = "[--csv FILE] [--slides DIR] [--bags DIR] [--out DIR] [--encoder NAME]... [options]"
_FILES = "input and output"
_SPEED = "speed (these never change the features beyond rounding)"
_CLUSTERS = "clusters (the same command may run on any number of nodes at once)"


class _Commands:
    def __init__(self, parser: Parser) -> None:
        about = "one of those below; each has its own --help"
        self.parsers: Any = parser.add_subparsers(dest="command", metavar="COMMAND", required=True, help=about)

    def add(self, name: str, function: str, about: str, usage: str | None = None) -> Parser:
        """Add a command. `function` names what runs it, as module.name within `cli`, and is imported only then."""
        if usage:
            usage = f"%(prog)s {usage}"
        parser: Parser = self.parsers.add_parser(name, description=about, usage=usage, allow_abbrev=False)
        parser.register("action", None, Once)
        parser.add_argument("--debug", action="store_true", help="show tracebacks")
        module, _, function = function.partition(".")
        parser.set_defaults(module=module, function=function)
        return parser

    def add_reader(self, name: str, function: str, about: str, usage: str = "OUT [options]") -> Parser:
        """Add a command that reads a folder of features, with the options that choose its cohort."""
        parser = self.add(name, function, about, usage)
        parser.add_argument("out", metavar=usage.split()[0], help=_FEATURES)
        Section(parser, "the cohort").add(Reading)
        return parser


def build_parser() -> tuple[Parser, dict[str, Parser]]:
    """Return the program's parser, and that of each command by its name."""
    parser = Parser(
        prog="wsi-features",
        description="From whole-slide images to patch features, and to a multiple-instance model tested by patient.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = _Commands(parser)
    _add_preparing(commands)
    _add_extracting(commands)
    _add_reading(commands)
    _add_learning(commands)
    _add_other_inputs(commands)
    _add_mine(commands)
    for name, command in commands.parsers.choices.items():
        command.hide(HIDDEN.get(name, "").split())
        if name in FIRST:
            command.show_first(FIRST[name].split())
    parser.epilog = _overview(commands.parsers.choices)
    return parser, commands.parsers.choices


def _add_preparing(commands: _Commands) -> None:
    demo = commands.add("demo", "demo.demo", "Draw small slides, and take them from features to a tested model.")
    demo.add_argument("--out", metavar="DIR", default="demo", help="default: demo")
    demo.add_argument("--weights", metavar="PATH", help="a local ResNet-18 checkpoint (default: the model hub)")

    listing = commands.add("encoders", "encoders.encoders", "List the preset encoders of patches and of slides.")
    formats = listing.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print each with its whole recipe, as JSON")
    formats.add_argument("--markdown", action="store_true", help="print the table of the documentation")
    listing.add_argument("--slide", action="store_true", help="only the slide encoders")

    fetch = commands.add("fetch", "encoders.fetch", "Download weights ahead of a run on nodes without internet access.")
    fetch.add_argument("names", metavar="NAME", nargs="+", help="an encoder, a slide encoder, hest or grandqc")
    fetch.add_argument("--text", action="store_true", help="they are text models, or the text side of a dual encoder")
    fetch.add_argument("--trust-remote-code", action="store_true", help="also fetch the code of an hf: repository")


def _add_extracting(commands: _Commands) -> None:
    usage = f"[SLIDE...] {_SLIDES_USAGE}"
    extract = commands.add("extract", "runs.extract", "Turn slides into patch features; run it again to resume.", usage)
    check = commands.add("check", "check.check", "Examine a cohort before a run; it writes nothing.", usage)
    check.add_argument("--json", action="store_true", help="print every finding as JSON")
    about = "also load the model, time a few slides, and forecast hours and cores"
    check.add_argument("--measure", action="store_true", help=about)
    about = "Only find the tissue and place the patches, so that you can look first."
    tile = commands.add("tile", "runs.tile", about, "[SLIDE...] [--csv FILE] [--slides DIR] [--out DIR] [options]")
    about = "Run extract on SLURM, as an array that requeues itself. It takes the other inputs too."
    submit = commands.add("submit", "submit.submit", about, _SLIDES_USAGE)
    add_slurm_options(submit)
    for parser in (extract, check, tile, submit):
        Section(parser, _FILES).add(Inputs, "csv", "slides", "bags").add(Writing).add(Inputs)
        Section(parser, "encoders").add(Models).add(Shorthands, "slide_encoder").add(Vectors, "max_patches")
        Section(parser, "tissue (a folder remembers these)").add(Tissue)
        Section(parser, "patches").add(Patches, "mpp").add(Shorthands, "mag").add(Patches)
        _add_runtime(parser, copies=True)
    _add_ray(extract)
    add_clam_options(extract)


def _add_reading(commands: _Commands) -> None:
    about = "Say how each slide of a folder stands, or, given a STUDY.toml, what is out of date."
    status = commands.add_reader("status", "feature_folders.status", about)
    status.add_argument("--json", action="store_true", help="print a row for each slide and encoder as JSON")

    about = "Make one vector for each slide or patient from its patches' features."
    aggregate = commands.add_reader("aggregate", "runs.aggregate", about, "OUT --with METHOD [options]")
    vectors = Section(aggregate, "vectors").add(Vectors, "methods", required=True).add(Vectors)
    vectors.add(Models, "weights")
    vectors.add(Writing, "overwrite", help="replace vectors of other weights or settings")
    Section(aggregate, _SPEED).add(Machine)
    Section(aggregate, _CLUSTERS).add(Sharing)
    _add_ray(aggregate)

    verify = commands.add_reader(
        "verify", "verify.verify", "Check every stored value; the next run repairs what is wrong."
    )
    Section(verify, "checks").add(Showing, "encoder").add(Verifying)

    about = "Write OUT/report.html, with pictures, batch effects and outliers."
    report = commands.add_reader("report", "feature_folders.report", about)
    Section(report, "the page").add(Showing, "encoder", "column")

    about = "Look at the slides, down to their cells, with maps over them, in a browser."
    view = commands.add_reader("view", "feature_folders.view", about)
    Section(view, "the viewer").add(Showing).add(Serving)

    about = "Rewrite the features for another tool, with a table to train from."
    export = commands.add_reader("export", "feature_folders.export", about, "OUT --format F --to DIR [options]")
    Section(export, "the export").add(Exporting).add(Showing).add(Sharing, "lease_seconds")

    about = "Leave slides out of every later result, with a reason for the methods."
    exclude = commands.add("exclude", "feature_folders.exclude", about, "OUT SLIDE... (--reason TEXT | --undo)")
    exclude.add_argument("out", metavar="OUT", help=_FEATURES)
    about = "a slide's id, or a table of them such as the report's flags.csv"
    exclude.add_argument("names", metavar="SLIDE", nargs="+", help=about)
    Section(exclude, "the exclusion").add(Excluding)

    about = "Bring a whole study up to date: make again only what is out of date."
    run = commands.add("run", "studies.run", about, "STUDY.toml")
    run.add_argument("study", metavar="STUDY.toml", help="a table for each step, with its Python arguments as keys")

    about = "Remove all that a folder holds of some patients."
    forget = commands.add_reader("forget", "feature_folders.forget", about, "OUT PATIENT... [options]")
    forget.add_argument("patients", metavar="PATIENT", nargs="+", help="as the list names them, or a TCGA barcode")


def _add_learning(commands: _Commands) -> None:
    about = "Give every patch a score for each of some classes, and measure their areas."
    usage = "OUT --name NAME (--learn | --clusters K | --text PROMPT... | --from FILE) [options]"
    map_command = commands.add_reader("map", "maps.make", about, usage)
    Section(map_command, "the map").add(MapMaking)

    about = "Train a model on the features, and test it by cross-validation over patients."
    train = commands.add_reader("train", "training.train", about, "FEATURES --label COLUMN --to DIR [options]")
    question = Section(train, "what to predict").add(Question, without=["classes"])
    question.add(Question, "classes", action="extend", nargs="+")
    Section(train, "models and folds").add(Design)

    about = "Apply a trained model to slides, or to their features, and draw what it saw."
    predict = commands.add("predict", "training.predict", about, "MODEL INPUT... --to DIR [options]")
    predict.add_argument("trained", metavar="MODEL", type=Path, help="train's folder, or its model.safetensors")
    about = "slides or their addresses, a folder of slides, a list, or a folder of features"
    predict.add_argument("inputs", metavar="INPUT", nargs="+", help=about)
    Section(predict, "the cohort").add(Reading)
    for parser in (train, predict):
        parser.add_argument("--to", metavar="DIR", type=Path, required=True, help="a new folder for the results")
        Section(parser, "machine, features and further results").add(Selection)
    extracting = Section(predict, "models, and extracting slides for them").add(Predicting).add(Sharing, "workers")
    for group in (Inputs, Models, Writing, Runtime):
        names = [name for name in FOR_EXTRACTING if name in options_of(group)]
        if names:
            extracting.add(group, *names)

    about = "Score tables of predictions, from any program, and compare them on the same patients."
    evaluate = commands.add("evaluate", "evaluating.evaluate", about, "TABLE... --to DIR [options]")
    evaluate.add_argument("tables", metavar="TABLE", nargs="+", help="a table like predictions.csv, or train's folder")
    evaluate.add_argument("--to", metavar="DIR", type=Path, required=True, help="a new folder for the results")
    Section(evaluate, "the tables").add(Evaluating)


def _add_other_inputs(commands: _Commands) -> None:
    inputs = {
        "images": (Images, "Embed loose images, each to a .pt file.", "[--manifest FILE] [--root DIR] [--out DIR]"),
        "shards": (Shards, "Copy WebDataset shards, adding an embedding to every sample.", "--src DIR --dest DIR"),
        "prompts": (Prompts, "Embed texts, each to a .pth file.", "--jsonl FILE --encoder NAME [--out DIR]"),
    }
    for name, (group, about, usage) in inputs.items():
        direct = commands.add(name, "runs.other_input", about, f"{usage} [options]")
        submitted = commands.add(f"submit {name}", "submit.submit", f"On SLURM: {about}", f"{usage} [options]")
        add_slurm_options(submitted)
        _add_input_options(direct, group)
        _add_input_options(submitted, group)
        _add_ray(direct)


def _add_input_options(parser: Parser, group: type) -> None:
    """Add the options for images, shards or prompts."""
    files = Section(parser, _FILES).add(group).add(Inputs, "limit").add(Writing, "overwrite", "redo")
    files.add(Writing, "redo_changed" if group is Shards else "out")
    encoders = Section(parser, "encoders")
    if group is Prompts:
        models = "hf:REPO or a folder: T5, CLIP, BERT-like, or a FLUX-style pipeline"
        encoders.add(Models, "encoders", required=True, help=models)
        pooling = "default: CLIP's own; for other models the mean of the real tokens"
        encoders.add(Models, "pooling", choices=("mean", "cls"), help=pooling)
        encoders.add(Models, without=["trust_remote_code"])
    else:
        encoders.add(Models)
    _add_runtime(parser, copies=group is Shards)


def _add_mine(commands: _Commands) -> None:
    usage = "(--queries PATH --documents PATH --positives FILE | --dataset PATH --encoder NAME) [options]"
    mine = commands.add("mine", "mining.mine", "Find hard negatives by exact inner product.", usage)
    files = Section(mine, _FILES).add(Mining).add(Inputs, "limit").add(Writing, "overwrite", "redo")
    files.add(
        Writing, "out", metavar="PATH", help="a JSON Lines file (default: mined.jsonl); for a dataset, a folder (mined)"
    )
    about = "plip, a CLIP-like hf:REPO, or a FILE.py:FUNCTION that returns a DualEncoder"
    Section(mine, "encoders").add(Models, "encoders", help=about).add(Models, "weights", "precision", "store_dtype")
    _add_runtime(mine, copies=False)
    _add_ray(mine)


def _add_runtime(parser: Parser, *, copies: bool) -> None:
    """Add the options for speed and for clusters. `copies` says that the inputs can be copied to scratch."""
    speed = Section(parser, _SPEED)
    clusters = Section(parser, _CLUSTERS).add(Sharing)
    if copies:
        clusters.add(Runtime, "scratch", "scratch_gb")
    speed.add(Runtime, without=["scratch", "scratch_gb"])


def _add_ray(parser: Parser) -> None:
    group = parser.add_argument_group("Ray")
    group.add_argument("--ray", metavar="ADDRESS", help="run the workers on this Ray cluster; `local` starts one")


def _overview(commands: Mapping[str, Parser]) -> str:
    lines = []
    for title, names in _ORDER_OF_WORK.items():
        lines.append(f"{title}:")
        for name in names:
            lines += textwrap.wrap(f"  {name:<11}{commands[name].description}", 100, subsequent_indent=" " * 13)
        lines.append("")
    lines.append("Exit status: 0 all done or empty; 1 some input failed; 2 the run cannot go on; 128+N signal N.")
    return "\n".join(lines)
