"""The command map."""

import argparse
from typing import Any

from rich.console import Console

from wsi_features.base.options.declaring import build, home_expanded
from wsi_features.base.options.reading import Reading
from wsi_features.base.options.training import MapMaking
from wsi_features.cli.options import given_options
from wsi_features.cli.progress import Display
from wsi_features.cli.text import console, plain_table
from wsi_features.features.cohort import Cohort
from wsi_features.features.maps.areas import rounded_mm2
from wsi_features.features.maps.map_set import BoundMap
from wsi_features.features.maps.patch_map import AREAS_FILE
from wsi_features.maps.making import make_map


def make(arguments: argparse.Namespace) -> int:
    options = given_options(arguments)
    out = console()
    with Display() as display:
        cohort = Cohort(home_expanded(arguments.out), build(Reading, options), display)
        result = make_map(cohort, build(MapMaking, options), display)
    total = result.total
    table = plain_table("Class", "Patches", "mm²", "Share of the area")
    for number, name in enumerate(result.map.classes):
        mm2 = "-" if total.mm2 is None else rounded_mm2(total.mm2[number])
        table.add_row(name, f"{total.patches[number]:,}", mm2, f"{total.shares[number]:.1%}")
    out.print(table)
    if total.is_estimated:
        out.print("The areas are estimated from a sample of the patches. extract --sample all measures them.")
    tested = result.map.about.get("tested")
    if tested:
        _print_accuracy(out, tested)
    out.print(f"Areas: {result.folder / AREAS_FILE}")
    sheet = result.folder / "typical.png"
    if sheet.exists():
        out.print(f"Typical patches: {sheet}")
    unnamed = [name for name in result.map.classes if name.isdigit()]
    if unnamed:
        command = BoundMap(result.map, result.features).command
        out.print(f"To name a cluster: {command} --rename={unnamed[0]}=NAME", soft_wrap=True)
    return int(any(slide.is_fault for slide in result.left_out))


def _print_accuracy(out: Console, rows: list[dict[str, Any]]) -> None:
    """Print how well a learned map found each drawn class."""
    table = plain_table("Drawn class", "Patches", "Patients", "Accuracy", "Precision")
    for row in rows:
        shares = ["-" if row[key] is None else f"{row[key]:.3f}" for key in ("accuracy", "precision")]
        table.add_row(row["class"], f"{row['patches']:,}", f"{row['patients']:,}", *shares)
    out.print("\nOn patients that the map did not see:")
    out.print(table)
    out.print("Accuracy is the share of a drawn class that was found, and precision that of the right calls.")
