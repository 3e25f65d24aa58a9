"""The `wsi-features` command. Nothing heavy is imported until a command has been chosen."""

import argparse
import difflib
import io
import os
import shlex
import signal
import sys
import textwrap
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path

from wsi_features import __version__
from wsi_features.cli.clam import add_clam_options
from wsi_features.cli.learning_options import add_prediction_options, add_training_options
from wsi_features.cli.options import add_anonymous, add_ray_option, add_slide_options, add_vector_options
from wsi_features.cli.other_options import INPUTS, add_mining_options
from wsi_features.cli.submit import add_slurm_options
from wsi_features.errors import as_reportable, printable, without_secrets
from wsi_features.options import EXPORT_FORMATS

_ORDER_OF_WORK = {
    "1. Get ready": ("demo", "encoders", "fetch", "check"),
    "2. Make features": ("tile", "extract", "submit", "status"),
    "3. Look at them": ("verify", "report", "view"),
    "4. Use them": ("aggregate", "train", "predict", "export"),
    "Other inputs than slides": (*INPUTS, "mine"),
}


def build_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="wsi-features",
        description="Patch features from whole-slide images, for multiple-instance learning.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(
        dest="command", metavar="COMMAND", required=True, help="one of those below; each has its own --help"
    )

    def command(name: str, module: str, about: str, usage: str | None = None) -> argparse.ArgumentParser:
        usage = usage and f"%(prog)s {usage}"
        child = commands.add_parser(name, description=about, usage=usage, allow_abbrev=False)
        child.add_argument("--debug", action="store_true", help="show tracebacks")
        child.set_defaults(module=module, function=name.split()[0])
        return child

    cohort = "[SLIDE... | --csv FILE] [--slides DIR] [--bags DIR] [--out DIR] [--encoder NAME]... [options]"
    extract = command("extract", "runs", "Turn slides into patch features; run it again to resume.", cohort)
    add_slide_options(extract)
    add_ray_option(extract)
    add_clam_options(extract)

    demo = command("demo", "demo", "Draw small slides, and take them from features to a tested model.")
    demo.add_argument("--out", metavar="DIR", default="demo", help="default: demo")
    demo.add_argument("--weights", metavar="PATH", help="a local ResNet-18 checkpoint (default: the model hub)")

    check = command("check", "check", "Examine a cohort before a run; it writes nothing.", cohort)
    check.add_argument("--json", action="store_true", help="print every finding as JSON")
    check.add_argument(
        "--measure", action="store_true", help="also load the model, time a few slides, and forecast hours and cores"
    )
    add_slide_options(check)

    add_slide_options(
        command("tile", "runs", "Only find the tissue and place the patches, so that you can look first.", cohort)
    )

    listing = command("encoders", "models", "List the preset encoders of patches and of slides.")
    formats = listing.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print each with its whole recipe, as JSON")
    formats.add_argument("--markdown", action="store_true", help="print the table of the documentation")

    listing.add_argument("--slide", action="store_true", help="only the slide encoders")

    fetch = command("fetch", "models", "Download weights ahead of a run on nodes without internet access.")
    fetch.add_argument("names", metavar="NAME", nargs="+", help="an encoder, a slide encoder, hest or grandqc")
    fetch.add_argument("--text", action="store_true", help="they are text models, or the text side of a dual encoder")
    fetch.add_argument("--trust-remote-code", action="store_true", help="also fetch the code of an hf: repository")

    about = "Run extract on SLURM, as an array that requeues itself. It takes the other inputs too."
    submit = command("submit", "submit", about, cohort.replace("SLIDE... | ", ""))
    add_slurm_options(submit)
    add_slide_options(submit)

    def after_run(name: str, module: str, about: str) -> argparse.ArgumentParser:
        child = command(name, module, about)
        child.add_argument("out", metavar="OUT", help="the output folder")
        return child

    status = after_run("status", "status", "Say how each slide, or other input, of an output folder stands.")
    status.add_argument("--json", action="store_true", help="print a row for each slide and encoder as JSON")

    aggregate = after_run("aggregate", "runs", "Make one vector for each slide or patient from its patches' features.")
    add_vector_options(aggregate)
    add_ray_option(aggregate)

    verify = after_run("verify", "after_the_run", "Check every stored value; the next run repairs what is wrong.")
    report = after_run("report", "after_the_run", "Write OUT/report.html, with pictures, batch effects and outliers.")
    export = after_run("export", "after_the_run", "Rewrite the features for another tool, with a table to train from.")
    view = after_run(
        "view", "after_the_run", "Look at the slides, down to their cells, with maps over them, in a browser."
    )
    view.add_argument("--port", metavar="N", type=int, default=0, help="default: 0, which takes a free one")
    view.add_argument("--no-browser", action="store_true", help="only print the address")
    for child in (verify, report, export, view):
        child.add_argument("--encoder", metavar="NAME", help="which of the folder's encoders")
    for child in (status, aggregate, verify, report, export, view):
        child.add_argument("--csv", metavar="FILE", type=Path, help="a list that chooses the slides, and their labels")
        child.add_argument("--id-column", metavar="NAME", help="its column of ids, if that has an unusual title")
    for child in (export, view):
        about = "a folder of train or predict, for its attention; repeatable"
        child.add_argument("--model", metavar="DIR", type=Path, action="append", default=[], help=about)
    for child in (verify, report, export, view):
        child.add_argument("--slides", metavar="DIR", help="where the slides are now, if they have moved")
        add_anonymous(child.add_argument)
    verify.add_argument("--recompute", metavar="N", type=int, default=0, help="embed N patches of each slide again")
    verify.add_argument("--against", metavar="DIR", type=Path, help="compare with features from CLAM or TRIDENT")
    verify.add_argument("--weights", metavar="PATH", help="where the checkpoint is now, if it has moved")
    verify.add_argument("--trust-remote-code", action="store_true", help="as for extract")
    export.add_argument("--format", required=True, choices=EXPORT_FORMATS, help="whose layout to write")
    export.add_argument("--shards", action="store_true", help="for patches: a WebDataset shard for each slide")
    export.add_argument("--image-format", choices=("png", "jpg"), default="png", help="for patches (default: png)")
    export.add_argument("--lease-seconds", metavar="S", type=float, help="as for extract")
    export.add_argument("--to", required=True, metavar="DIR", type=Path, help="a new folder")

    about = "Train a model on the features, and test it by cross-validation over patients."
    add_training_options(command("train", "learning", about, "FEATURES --label COLUMN --to DIR [options]"))
    about = "Apply a trained model to another cohort."
    add_prediction_options(command("predict", "learning", about, "DIR FEATURES --to DIR2 [options]"))

    for name, (add_options, about, usage) in INPUTS.items():
        add_options(here := command(name, "runs", about, usage))
        add_ray_option(here)
        here.set_defaults(function="other_input")
        add_slurm_options(queued := command(f"submit {name}", "submit", f"On SLURM: {about}", usage))
        add_options(queued)

    usage = "(--queries PATH --documents PATH --positives FILE | --dataset PATH --encoder NAME) [options]"
    add_mining_options(mine := command("mine", "mining", "Find hard negatives by exact inner product.", usage))
    add_ray_option(mine)
    parser.epilog = _overview(commands.choices)
    return parser, commands.choices


def _overview(commands: Mapping[str, argparse.ArgumentParser]) -> str:
    lines = []
    for title, names in _ORDER_OF_WORK.items():
        lines.append(f"{title}:")
        for name in names:
            lines += textwrap.wrap(f"  {name:<11}{commands[name].description}", 100, subsequent_indent=" " * 13)
        lines.append("")
    return "\n".join(
        [*lines, "Exit status: 0 all done or empty; 1 some input failed; 2 the run cannot go on; 128+N signal N."]
    )


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser, commands = build_parser()
    words = list(sys.argv[1:] if argv is None else argv)
    if " ".join(words[:2]) in commands:
        words[:2] = [" ".join(words[:2])]
    if not words:
        parser.exit(2, parser.format_help())
    if words[0] not in commands and words[0] not in parser._option_string_actions:
        guess = (
            [f"extract {words[0]} ..."] if words[0].startswith("-") else difflib.get_close_matches(words[0], commands)
        )
        parser.error(f"there is no command {words[0]!r} ({f'did you mean {guess[0]}?' if guess else 'see --help'})")
    arguments, unknown = parser.parse_known_args(words)
    if unknown and arguments.command in ("extract", "tile", "check"):
        from wsi_features.slides.readers.names import suffix_of

        arguments.files = [word for word in unknown if suffix_of(word.partition("?")[0]) and not word.startswith("-")]
        unknown = [word for word in unknown if word not in arguments.files]
    if unknown:
        chosen = commands[arguments.command]
        close = difflib.get_close_matches(unknown[0].split("=")[0], list(chosen._option_string_actions), n=1)
        hint = f" (did you mean {close[0]}?)" if close else ""
        if not unknown[0].startswith("-"):
            hint = " (each value needs its own option before it, as in --encoder A --encoder B)"
        chosen.error(printable(without_secrets(f"unrecognized arguments: {' '.join(unknown)}{hint}")))
    arguments.command_line = shlex.join(["wsi-features", *(sys.argv[1:] if argv is None else argv)])
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    _reopen_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # clusters often run with an ASCII locale
            stream.reconfigure(errors="backslashreplace")
    arguments = parse(argv)
    if arguments.debug:
        import logging

        logging.basicConfig(format="%(message)s")
        logging.getLogger("wsi_features").setLevel(logging.DEBUG)
    try:
        status = getattr(import_module(f"{__package__}.{arguments.module}"), arguments.function)(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `status --json | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:  # noqa: BLE001  no traceback without --debug
        if arguments.debug:
            sys.excepthook(type(error), error, error.__traceback__)
        from wsi_features.cli.text import console

        problem = as_reportable(error)
        console(errors=True).print(f"Error: {problem.cause}\n{problem.remedy}".strip())
        return 2


def _reopen_closed_streams() -> None:
    """Or the next file that is opened would get their number, and with it whatever a library prints."""
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
    os.close(number)
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", closefd=False)
