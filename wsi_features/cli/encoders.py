"""The commands about encoders: encoders and fetch."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from wsi_features.base.options.extracting import SEGMENTERS, Models
from wsi_features.cli.text import console, plain_table
from wsi_features.encoders.catalogue.presets import Preset, presets, statistics_name
from wsi_features.encoders.slide.methods import Method, methods

_PUBLIC = (
    "name",
    "about",
    "aliases",
    "repo",
    "licence",
    "gated",
    "parameters",
    "dimensions",
    "pooling",
    "poolings",
    "mpp",
    "patch_size",
    "gpu_precision",
    "real_weights_tested",
    "note",
)
_TERMINAL_COLUMNS = ("Name", "Size", "Grid", "Licence", "Gated", "Tested with")


def encoders(arguments: argparse.Namespace) -> int:
    if arguments.slide and arguments.json:
        print(json.dumps([asdict(method) for method in _all_methods()], indent=2))
    elif arguments.slide:
        _print_methods()
    elif arguments.json:
        print(json.dumps([_public_record(preset) for preset in presets().values()], indent=2))
    elif arguments.markdown:
        print(markdown())
    else:
        _print_presets()
        _print_methods()
    return 0


def _all_methods() -> list[Method]:
    return [method for variants in methods().values() for method in variants]


def _public_record(preset: Preset) -> dict[str, Any]:
    record = {name: getattr(preset, name) for name in _PUBLIC}
    record["preprocessing"] = preset.preprocessing.settings()
    return record


def _print_presets() -> None:
    table = plain_table()
    for name in _TERMINAL_COLUMNS:
        table.add_column(name, no_wrap=name != "Licence", justify="right" if name == "Size" else "left")
    for preset in presets().values():
        cells = _cells(preset)
        table.add_row(*(cells[name] for name in _TERMINAL_COLUMNS))
    out = console()
    if not out.is_terminal:
        out.width = 120
    out.print(table)
    out.print("\nSize: values for a patch. Grid: pixels @ µm per pixel. Tested with: the real weights, or only")
    out.print("its structure, with made-up weights. --json has each recipe.\n")


def _print_methods() -> None:
    table = plain_table("Slide encoder", "Size", "Takes", "Licence")
    for method in _all_methods():
        table.add_row(method.name, str(method.dimensions or "-"), str(method.needs or "any features"), method.licence)
    console().print(table)
    console().print(
        "\nThese are for `aggregate --with` and `extract --slide-encoder`. None has met its published weights."
    )


def markdown() -> str:
    """Write the documentation's table of presets, with their notes below it."""
    rows = []
    for preset in presets().values():
        cells = _cells(preset)
        cells["Name"] = ", ".join(f"`{name}`" for name in (preset.name, *preset.aliases))
        rows.append(cells)
    titles = list(rows[0])
    lines = [_markdown_row(titles), _markdown_row(["---"] * len(titles))]
    lines += [_markdown_row(list(row.values())) for row in rows]
    notes = [f"- `{preset.name}`: {preset.note}" for preset in presets().values() if preset.note]
    return "\n".join([*lines, "", *notes])


def _markdown_row(cells: list[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def _cells(preset: Preset) -> dict[str, Any]:
    steps = preset.preprocessing
    resize = f"{steps.resize} {steps.interpolation}" if steps.resize else "as cut"
    crop = f", crop {steps.crop}" if steps.crop not in (None, steps.resize) else ""
    return {
        "Name": preset.name,
        "Model": preset.about,
        "Input": f"{resize}{crop}; {statistics_name(steps)}",
        "Pooling": preset.pooling,
        "Size": str(preset.dimensions),
        "Grid": f"{preset.patch_size} @ {preset.mpp:g}" if preset.mpp else "-",
        "On a GPU": preset.gpu_precision,
        "Licence": preset.licence,
        "Gated": "yes" if preset.gated else "no",
        "Tested with": "real weights" if preset.real_weights_tested else "structure",
    }


def fetch(arguments: argparse.Namespace) -> int:
    from wsi_features.encoders.slide.resolve import SlideEncoder
    from wsi_features.encoders.vision.resolve import resolve
    from wsi_features.extraction.segmenters import NamedModel

    if arguments.text:
        from wsi_features.encoders.text.files import find

        for name in arguments.names:
            print(f"{find(name, None)[0].name} is ready for offline runs.")
        return 0
    for role, segmenters in SEGMENTERS.items():
        for name in arguments.names:
            if name in segmenters:
                print(f"{NamedModel(role, name).identity} is ready for offline runs with --{role}.")
    encoders = [name for name in arguments.names if name not in (*SEGMENTERS["tissue"], *methods())]
    slide_encoders = [methods()[name][0] for name in arguments.names if name in methods()]
    for method in slide_encoders:
        if method.needs:
            encoders.extend(method.needs.encoders)
        if method.repo:
            folder = SlideEncoder(method, method.name).files[0].parent
            print(f"The slide encoder {method.name} is ready for offline runs, in {folder}.")
        elif not method.is_pooling:
            text = f"Warning: the slide encoder {method.name} is not on the hub. {method.note}"
            console(errors=True).print(text, style="yellow")
    for spec in resolve(Models(tuple(encoders), trust_remote_code=arguments.trust_remote_code)):
        print(f"{spec.name} is ready for offline runs (SHA-256 {spec.identity['weights_sha256'][:12]}...).")
    return 0
