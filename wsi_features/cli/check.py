"""The check command."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd
from rich import box
from rich.table import Table

from wsi_features.base.errors import printable
from wsi_features.base.wording import duration
from wsi_features.cli.options import given_options
from wsi_features.cli.progress import Display
from wsi_features.cli.text import console, counted, print_group, print_warnings, size
from wsi_features.jobs.job import Job

if TYPE_CHECKING:
    from wsi_features.tools.check.forecast import Forecast
    from wsi_features.tools.check.preflight import Preflight

_TABLE_ROWS = 30


def check(arguments: argparse.Namespace) -> int:
    from wsi_features.tools.check.preflight import check

    with Display() as display:
        job = Job.from_options(**given_options(arguments))
        results = check(job.slides, job.models, display)
    if arguments.json:
        found = {
            name: asdict(result) | ({"forecast": asdict(_forecast(job, name, result))} if arguments.measure else {})
            for name, result in results.items()
        }
        print(json.dumps(found.get("") or {"grids": found}, indent=2))
    else:
        for name, result in results.items():
            _print(name, result, partial(_forecast, job, name, result) if arguments.measure else lambda: None)
        if len(results) > 1:
            console().print(
                f"\nAll grids together need about {size(sum(item.disk_bytes for item in results.values()))}."
            )
    return int(not all(item.ok for result in results.values() for item in result.slides))


def _print(name: str, result: Preflight, measure: Callable[[], Forecast | None]) -> None:
    failed = [(item.slide_id, item.reason, item.remedy) for item in result.slides if not item.ok]
    out = console()
    if name:
        out.print(f"\n{name}", style="bold")
    if usable := [_table_row(item) for item in result.slides if item.ok]:
        out.print(_table(pd.DataFrame(usable)))
    noted = [(item.slide_id, text, "") for item in result.slides if item.ok for text in item.warnings]
    print_group(out, "Worth a look", "yellow", noted, "--json")
    print_group(out, "Will fail", "red", failed, "--json")
    out.print()
    print_warnings(out, result.warnings)
    grid = f" of {tiling.patch_size} px at {tiling.mpp:g} µm/px" if (tiling := result.tiling) else ""
    about = "about " if any(item.estimated for item in result.slides) else ""
    slides, patches = counted(len(result.slides), "slide"), counted(result.patches, "patch")
    out.print(f"{len(usable):,} of {slides} ready: {about}{patches}{grid}.")
    if result.sample:
        whole = sum(item.patches or 0 for item in result.slides)
        out.print(f"That is a sample of {result.sample:,} from each slide, out of {about}{whole:,} patches in all.")
    forecast = measure()
    out.print(f"Disk space: about {size((forecast or result).disk_bytes)} needed, {size(result.free_bytes)} free.")
    for line in _sentences(forecast) if forecast else ():
        out.print(line)


def _forecast(job: Job, grid: str, result: Preflight) -> Forecast:
    from wsi_features.tools.check.forecast import forecast

    job = replace(job, out=job.out / grid, models=replace(job.models, encoders=result.encoders))
    return forecast(job, result, lambda note: console(errors=True).print(str(note)))


def _sentences(forecast: Forecast) -> Iterator[str]:
    cores, needed = counted(forecast.cores, "core"), forecast.cores_per_gpu
    yield (
        f"Reading: {forecast.reading_rate:,.0f} patches/s on one core, and {forecast.opening_seconds:.1f} s to open a "
        f"slide (timed on {counted(forecast.slides_timed, 'slide')})."
    )
    yield f"Model: {forecast.model_rate:,.0f} patches/s on {forecast.devices[0] if needed else cores}."
    machine = f"{counted(len(forecast.devices), 'GPU')} and {cores}" if needed else f"{cores}, without a GPU"
    yield f"The whole cohort takes about {duration(3600 * forecast.hours)} on {machine}."
    if needed:
        have = forecast.cores // len(forecast.devices)
        warning = f" With {have}, it will wait for reading." if have < needed - 1 else ""
        yield f"Request {needed} cores for each GPU.{warning}"
    else:
        yield "For the cores that a GPU needs, run this on a node that has one."


def _table_row(finding: Any) -> dict[str, Any]:
    # pandas cannot hold a file name that is not UTF-8.
    return {name: printable(value) if isinstance(value, str) else value for name, value in asdict(finding).items()}


def _table(slides: pd.DataFrame) -> Table:
    """Make a table with a row for each slide of a small cohort, or for each scanner and resolution of a large one."""
    shown = pd.DataFrame(
        {
            "scanner": slides["scanner"].fillna("-"),
            "µm/px": [f"{value:.3g}" if pd.notna(value) else "-" for value in slides["mpp"]],
            "from": slides["mpp_source"].fillna("-"),
            "patch µm": [f"{value:.0f}" if pd.notna(value) else "-" for value in slides["field_of_view_um"]],
            "patches": slides["patches"].astype(int),
        }
    )
    if len(shown) <= _TABLE_ROWS:
        shown.insert(0, "slide", slides["slide_id"])
    else:
        groups = shown.groupby(list(shown.columns[:-1]))["patches"].agg(slides="size", patches="sum")
        shown = groups.reset_index().nlargest(_TABLE_ROWS, "slides")
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in shown.columns:
        table.add_column(name, justify="left" if name in ("slide", "scanner", "from") else "right", overflow="fold")
    for row in shown.itertuples(index=False):
        table.add_row(*(value if isinstance(value, str) else f"{value:,}" for value in row))
    return table
