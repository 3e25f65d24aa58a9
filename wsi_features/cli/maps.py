"""The command map."""

import argparse

from rich import box
from rich.table import Table

from wsi_features.base.options.declaring import build, home_expanded
from wsi_features.base.options.reading import Reading
from wsi_features.base.options.training import MapMaking
from wsi_features.cli.options import given_options
from wsi_features.cli.progress import Display
from wsi_features.cli.text import console
from wsi_features.features.cohort import Cohort
from wsi_features.features.maps.areas import rounded_mm2
from wsi_features.features.maps.map_set import BoundMap
from wsi_features.features.maps.patch_map import AREAS_FILE
from wsi_features.maps.making import make_map


def make(arguments: argparse.Namespace) -> int:
    options, out = given_options(arguments), console()
    with Display() as display:
        cohort = Cohort(home_expanded(arguments.out), build(Reading, options), display)
        result = make_map(cohort, build(MapMaking, options), display)
    total = result.total
    table = Table("Class", "Patches", "mm²", "Share of the area", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, name in enumerate(result.map.classes):
        mm2 = "-" if total.mm2 is None else rounded_mm2(total.mm2[number])
        table.add_row(name, f"{total.patches[number]:,}", mm2, f"{total.shares[number]:.1%}")
    out.print(table)
    if total.is_estimated:
        out.print("The areas are estimated from a sample of the patches. extract --sample all measures them.")
    if tested := result.map.about.get("tested"):
        titles = "Drawn class", "Patches", "Patients", "Accuracy", "Precision"
        table = Table(*titles, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for item in tested:
            shares = ("-" if item[key] is None else f"{item[key]:.3f}" for key in ("accuracy", "precision"))
            table.add_row(item["class"], f"{item['patches']:,}", f"{item['patients']:,}", *shares)
        out.print("\nOn patients that the map did not see:")
        out.print(table)
        out.print("Accuracy is the share of a drawn class that was found, and precision that of the right calls.")
    out.print(f"Areas: {result.folder / AREAS_FILE}")
    if (sheet := result.folder / "typical.png").exists():
        out.print(f"Typical patches: {sheet}")
    if unnamed := [name for name in result.map.classes if name.isdigit()]:
        command = BoundMap(result.map, result.features).command
        out.print(f"To name a cluster: {command} --rename={unnamed[0]}=NAME", soft_wrap=True)
    return int(any(item.is_fault for item in result.left_out))
