"""CLAM's command lines, translated into our options."""

import argparse

from wsi_features.base.errors import RunError
from wsi_features.base.options.extracting import MAX_PATCH_SIZE, ClamStyle
from wsi_features.cli.options import whole_number

_RENAMED = {
    "csv_path": "csv",
    "data_h5_dir": "bags",
    "data_dir": "bags",
    "data_slide_dir": "slides",
    "feat_dir": "out",
    "no_auto_skip": "overwrite",
    "model_name": "encoders",
}
_STYLE = ("slide_ext", "target_patch_size", "custom_downsample")


def add_clam_options(parser: argparse.ArgumentParser) -> None:
    about = "With --csv_path, a command line of extract_features_fp.py or extract_features.py works unchanged."
    add = parser.add_argument_group("CLAM's options", about).add_argument
    add("--csv_path", metavar="FILE", help="the slide list")
    add("--data_h5_dir", metavar="DIR", help="the parent of patches/, with bags of coordinates")
    add("--data_dir", metavar="DIR", help="the parent of patches/, with bags of pixels")
    add("--data_slide_dir", metavar="DIR", help="the folder of the slides")
    add("--slide_ext", metavar="EXT", help="default: .svs")
    add("--feat_dir", metavar="DIR", help="gets h5_files/ and pt_files/")
    add("--model_name", metavar="NAME", nargs=1, help="as --encoder")
    add("--no_auto_skip", action="store_true", default=None, help="as --overwrite")
    add(
        "--target_patch_size",
        metavar="N",
        type=whole_number("--target_patch_size"),
        help="default: 224; none with --data_dir or --custom_downsample",
    )
    add(
        "--custom_downsample",
        metavar="N",
        type=whole_number("--custom_downsample"),
        help="shrink each patch by this factor",
    )


def with_clam_options(arguments: argparse.Namespace, options: dict[str, object]) -> dict[str, object]:
    """Add to our options what CLAM's options on the command line mean, with CLAM's defaults."""
    values = {name: getattr(arguments, name) for name in (*_RENAMED, *_STYLE)}
    clam_options = {name: value for name, value in values.items() if value is not None}
    if not clam_options:
        return options
    if "csv_path" not in clam_options:
        first = next(iter(clam_options))
        raise RunError(f"--{first} is one of CLAM's options.", "Use it with --csv_path, or see --help for ours.")
    options = dict(options)
    for clam_name in clam_options.keys() & _RENAMED:
        our_name = _RENAMED[clam_name]
        if our_name in options:
            raise RunError(f"--{clam_name} says what another of the options says.", "Give only one of them.")
        options[our_name] = clam_options[clam_name]
    lacks_slides = "data_h5_dir" in clam_options and "slides" not in options
    if "bags" not in options or "out" not in options or lacks_slides:
        raise RunError(
            "This CLAM command line is incomplete.",
            "It needs --feat_dir, and either --data_h5_dir with --data_slide_dir, or --data_dir.",
        )
    encoders = options.get("encoders")
    if isinstance(encoders, list) and len(encoders) > 1:
        raise RunError("CLAM's layout holds one encoder.", "For several, use --csv and --out.")
    return {"transparent": "black", "precision": "fp32", **options, "clam": _style(arguments)}


def _style(arguments: argparse.Namespace) -> ClamStyle:
    extension = ".svs" if arguments.slide_ext is None else arguments.slide_ext
    target = arguments.target_patch_size
    downsample = arguments.custom_downsample
    if target is not None and target > MAX_PATCH_SIZE:
        raise RunError(f"--target_patch_size {target} is out of range.", f"Give at most {MAX_PATCH_SIZE}.")
    resize = target if target and target > 0 else None
    if downsample is None and arguments.data_dir is None:
        return ClamStyle(extension, 224 if target is None else resize)
    # The scripts from before April 2024: Pillow's default filter, and no resize unless asked.
    shrink = 1 if resize else max(downsample or 1, 1)
    return ClamStyle(extension, resize, "bicubic", shrink)
