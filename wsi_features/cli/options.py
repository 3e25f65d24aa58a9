"""The options that commands share."""

import argparse
from collections.abc import Callable
from dataclasses import fields

from wsi_features.options import (
    CHOICES,
    DEFAULT_ENCODER,
    DEFAULT_MAX_BAD_PATCHES,
    DEFAULT_OUT,
    SOURCES,
    Inputs,
    Models,
    Patches,
    Runtime,
    Vectors,
)

Add = Callable[..., object]
_GROUPS = (Inputs, Patches, Models, Runtime, Vectors, *SOURCES.values())
_NAMES = [
    *(item.name for group in _GROUPS for item in fields(group)),
    *("out", "overwrite", "redo", "redo_changed", "max_bad_patches", "mag", "no_pt", "slide_encoder"),
]


class _Once(argparse.Action):
    """A second value would silently replace the first."""

    def __call__(self, parser: argparse.ArgumentParser, given: argparse.Namespace, value: object, *_: object) -> None:
        if getattr(given, self.dest) not in (None, value):
            raise argparse.ArgumentError(
                self, "it is given twice; for several grids, write --grid 256@0.5 --grid 256@2"
            )
        setattr(given, self.dest, value)


def add_slide_options(parser: argparse.ArgumentParser) -> None:
    add: Add = parser.add_argument_group("input and output").add_argument
    add("--csv", metavar="FILE", help="the slide list, CSV or .xlsx (default: every slide under --slides)")
    add("--slides", metavar="DIR", help="a folder or an address to search for slides (default: the list's folder)")
    add_anonymous(add)
    add("--bags", metavar="DIR", help="existing bags, in DIR or DIR/patches (default: find the tissue and tile it)")
    add("--out", metavar="DIR", help=f"the output folder (default: {DEFAULT_OUT})")
    add("--id-column", metavar="NAME", help="the column that names the slides, if it has an unusual title")
    add_selection(add, "slides")
    add_redo_changed(add, "slides whose file, bag, mask, contours, annotations or mpp has changed")
    add("--no-pt", action="store_true", default=None, help="write only the .h5 files, which halves the disk space")
    add = add_image_encoder_options(parser)
    add("--slide-encoder", metavar="NAME", help="make the features that this method needs, and then its vectors")
    _add_max_patches(add)
    _add_patch_options(parser)
    _add_tissue_options(parser)
    add = add_runtime_options(parser)
    add("--shard", metavar="I/N", help="take only the I-th of N fixed parts of the list")
    add_scratch(add, "slides")


def add_anonymous(add: Add) -> None:
    add("--anonymous", action="store_true", default=None, help="read a public bucket without credentials")


def add_selection(add: Add, things: str) -> None:
    add("--limit", metavar="N", type=int, help=f"take only the first N {things}")
    add("--overwrite", action="store_true", default=None, help=f"redo finished {things}")
    add("--redo", help=argparse.SUPPRESS)


def add_redo_changed(add: Add, things: str) -> None:
    add("--redo-changed", action="store_true", default=None, help=f"redo only the finished {things}")


def add_encoder_options(parser: argparse.ArgumentParser, about: str, required: bool = False) -> Add:
    add = parser.add_argument_group("encoders").add_argument
    add("--encoder", metavar="NAME", action="append", dest="encoders", required=required, help=about)
    add("--weights", metavar="[NAME=]PATH", action="append", help="a local checkpoint (default: the model hub)")
    add(
        "--precision",
        choices=CHOICES["precision"],
        help="auto is what the folder records; else fp32 on a CPU, and the preset's on a GPU",
    )
    add("--store-dtype", choices=CHOICES["store_dtype"], help="float16 halves the files (default: float32)")
    return add


def add_image_encoder_options(parser: argparse.ArgumentParser) -> Add:
    about = f"a preset, timm:NAME, hf:REPO or FILE.py:FUNCTION; repeatable (default: {DEFAULT_ENCODER})"
    add = add_encoder_options(parser, about)
    add("--pooling", choices=CHOICES["pooling"], help="tokens stores the whole grid (default: as the authors pool)")
    add("--trust-remote-code", action="store_true", default=None, help="run the Python code of a model's repository")
    return add


def _add_max_patches(add: Add) -> None:
    add("--max-patches", metavar="N", type=int, help="give the slide encoder a fixed sample of each larger bag")


def add_vector_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = "mean, max, a slide encoder that `encoders` lists, or FILE.py:FUNCTION; repeatable"
    add("--with", metavar="METHOD", action="append", dest="methods", required=True, help=about)
    add("--by", metavar="COLUMN", help="a vector for each value of this column, such as case_id (default: each slide)")
    add("--encoder", metavar="NAME", dest="of_encoder", help="whose features (default: all that suit the method)")
    add("--weights", metavar="[METHOD=]PATH", action="append", help="a local checkpoint or repository")
    add("--trust-remote-code", action="store_true", default=None, help="run the code of titan, prism or gigapath")
    _add_max_patches(add)
    add("--overwrite", action="store_true", default=None, help="replace vectors of other weights or settings")
    add_runtime_options(parser, batches=False)


def _add_patch_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("patches")
    scale = group.add_mutually_exclusive_group().add_argument
    scale("--mpp", metavar="X", type=float, action=_Once, help="µm per pixel to tile at (default: the encoder's own)")
    scale("--mag", metavar="X", type=float, action=_Once, help="the same as a magnification: 20 is 0.5 µm per pixel")
    add = group.add_argument
    add(
        "--patch-size", metavar="N", type=int, action=_Once, help="in pixels at that scale (default: the encoder's own)"
    )
    add(
        "--grid",
        metavar="SIZE@MPP",
        action="append",
        help="repeatable: tile each grid into a folder such as OUT/256px_0.5mpp; `own` is each encoder's own",
    )
    add("--overlap", metavar="N", type=int, help="pixels that neighbouring patches share (default: 0)")
    add(
        "--transparent",
        choices=CHOICES["transparent"],
        help=f"what unscanned pixels become; CLAM and TRIDENT use black (default: {Patches.transparent})",
    )
    add("--stain", choices=CHOICES["stain"], help="normalise each slide's stain; pathology encoders seldom need it")
    add("--icc", action="store_true", default=None, help="convert to sRGB by the slide's colour profile")
    add(
        "--fast-pixels",
        action="store_true",
        default=None,
        help="read fractional levels and YCbCr JPEG 2000 faster, within 3 grey levels of OpenSlide",
    )
    add(
        "--half-size",
        action="store_true",
        default=None,
        help="decode tiles at half size where the patches are shrunk that much anyway; it changes the features",
    )
    add(
        "--max-bad-patches",
        metavar="F",
        type=float,
        help=f"the share of unreadable patches above which a slide fails (default: {DEFAULT_MAX_BAD_PATCHES})",
    )


def _add_tissue_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("tissue (a folder remembers these)").add_argument
    add("--tissue", metavar="MODEL", help="rules, hest, grandqc, FILE.onnx or FILE.py:FUNCTION (default: rules)")
    add("--artefacts", metavar="MODEL", help="grandqc takes out folds, pen, bubbles and blur (default: none)")
    add("--min-tissue", metavar="F", type=float, help="the share of a patch that must be tissue (default: 0.1)")
    add("--min-sharpness", metavar="F", type=float, help="drop blurred patches; from 0 to 1, try 0.5 (default: 0)")
    add("--annotations", metavar="DIR", help="drawn regions, as DIR/<id>.geojson (QuPath) or DIR/<id>.xml (ASAP)")
    add("--inside", metavar="CLASS", action="append", help="tile only the tissue in this class; repeatable")
    add("--outside", metavar="CLASS", action="append", help="leave out the tissue in this class; repeatable")


def add_runtime_options(parser: argparse.ArgumentParser, *, batches: bool = True) -> Add:
    """Returns the way to add to the group for clusters."""
    add: Add = parser.add_argument_group("speed (these never change the features beyond rounding)").add_argument
    add("--device", metavar="D", help="auto, cpu, cuda, cuda:0,1 or mps (default: auto)")
    add("--threads", metavar="N", type=int, help="for each worker (default: its share of the allotted cores)")
    add = add if batches else lambda *_, **__: None
    add("--backend", choices=CHOICES["backend"], help="auto compiles for a CPU with OpenVINO; eager is plain PyTorch")
    add("--batch-size", "--batch_size", metavar="N", type=int, help="items a step (default on a GPU: 128)")
    add("--compile", action="store_true", default=None, help="use torch.compile where PyTorch runs the model (GPUs)")
    add("--data-parallel", action="store_true", default=None, help="spread each batch over the GPUs with DataParallel")
    add(
        "--checkpoint-seconds",
        metavar="S",
        type=float,
        help=f"the most work that a kill can lose (default: {Runtime.checkpoint_seconds})",
    )

    add = parser.add_argument_group("clusters (the same command may run on any number of nodes at once)").add_argument
    add("--workers", metavar="N", type=int, help="worker processes (default: one for each GPU, or one on a CPU)")
    add(
        "--lease-seconds",
        metavar="S",
        type=float,
        help=f"how long a silent worker keeps its claim (default: {Runtime.lease_seconds})",
    )
    add(
        "--hang-seconds",
        metavar="S",
        type=float,
        help=f"how long without progress counts as a hang (default: {Runtime.hang_seconds})",
    )
    return add


def add_scratch(add: Add, things: str) -> None:
    add("--scratch", metavar="DIR", help=f"copy the next {things} to this local folder while the current one runs")
    add("--scratch-gb", metavar="N", type=float, help=f"the cap on those copies (default: {Runtime.scratch_gb})")


def add_ray_option(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Ray").add_argument
    add("--ray", metavar="ADDRESS", help="run the workers on this Ray cluster; `local` starts one")


def job_options(arguments: argparse.Namespace) -> dict[str, object]:
    """Those that were given."""
    options = {name: getattr(arguments, name, None) for name in _NAMES}
    return {name: value for name, value in options.items() if value is not None}
