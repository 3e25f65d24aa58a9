"""The check command."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import pandas as pd
from rich.table import Table

from wsi_features.base.errors import printable
from wsi_features.base.wording import duration
from wsi_features.cli.options import given_options
from wsi_features.cli.progress import Display
from wsi_features.cli.text import console, counted, plain_table, print_group, print_warnings, size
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
        _print_json(job, results, measure=arguments.measure)
    else:
        for grid, result in results.items():
            _print_findings(grid, result)
            _print_needs(result, _forecast(job, grid, result) if arguments.measure else None)
        if len(results) > 1:
            disk_bytes = sum(result.disk_bytes for result in results.values())
            console().print(f"\nAll grids together need about {size(disk_bytes)}.")
    all_ready = all(slide.ok for result in results.values() for slide in result.slides)
    return 0 if all_ready else 1


def _print_json(job: Job, results: dict[str, Preflight], *, measure: bool) -> None:
    by_grid = {}
    for grid, result in results.items():
        by_grid[grid] = asdict(result)
        if measure:
            by_grid[grid]["forecast"] = asdict(_forecast(job, grid, result))
    # A folder with a single grid has no name for it.
    print(json.dumps(by_grid.get("") or {"grids": by_grid}, indent=2))


def _print_findings(grid: str, result: Preflight) -> None:
    out = console()
    if grid:
        out.print(f"\n{grid}", style="bold")
    ready = [slide for slide in result.slides if slide.ok]
    if ready:
        out.print(_table(pd.DataFrame([_table_row(slide) for slide in ready])))
    doubts = [(slide.slide_id, text, "") for slide in ready for text in slide.warnings]
    failures = [(slide.slide_id, slide.reason, slide.remedy) for slide in result.slides if not slide.ok]
    print_group(out, "Worth a look", "yellow", doubts, "--json")
    print_group(out, "Will fail", "red", failures, "--json")
    out.print()
    print_warnings(out, result.warnings)
    tiling = result.tiling
    scale = f" of {tiling.patch_size} px at {tiling.mpp:g} µm/px" if tiling else ""
    about = "about " if any(slide.estimated for slide in result.slides) else ""
    slides = counted(len(result.slides), "slide")
    patches = counted(result.patches, "patch")
    out.print(f"{len(ready):,} of {slides} ready: {about}{patches}{scale}.")
    if result.sample:
        whole = sum(slide.patches or 0 for slide in result.slides)
        out.print(f"That is a sample of {result.sample:,} from each slide, out of {about}{whole:,} patches in all.")


def _print_needs(result: Preflight, forecast: Forecast | None) -> None:
    """Print the disk space that the run needs and, if they were measured, its time and cores."""
    out = console()
    disk_bytes = forecast.disk_bytes if forecast else result.disk_bytes
    out.print(f"Disk space: about {size(disk_bytes)} needed, {size(result.free_bytes)} free.")
    if forecast:
        for sentence in _forecast_in_words(forecast):
            out.print(sentence)


def _forecast(job: Job, grid: str, result: Preflight) -> Forecast:
    from wsi_features.tools.check.forecast import forecast

    job = replace(job, out=job.out / grid, models=replace(job.models, encoders=result.encoders))
    return forecast(job, result, lambda note: console(errors=True).print(str(note)))


def _forecast_in_words(forecast: Forecast) -> Iterator[str]:
    cores = counted(forecast.cores, "core")
    needed = forecast.cores_per_gpu
    yield (
        f"Reading: {forecast.reading_rate:,.0f} patches/s on one core, and {forecast.opening_seconds:.1f} s to open a "
        f"slide (timed on {counted(forecast.slides_timed, 'slide')})."
    )
    yield f"Model: {forecast.model_rate:,.0f} patches/s on {forecast.devices[0] if needed else cores}."
    machine = f"{counted(len(forecast.devices), 'GPU')} and {cores}" if needed else f"{cores}, without a GPU"
    yield f"The whole cohort takes about {duration(3600 * forecast.hours)} on {machine}."
    if needed:
        available = forecast.cores // len(forecast.devices)
        warning = f" With {available}, it will wait for reading." if available < needed - 1 else ""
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
    table = plain_table()
    for name in shown.columns:
        table.add_column(name, justify="left" if name in ("slide", "scanner", "from") else "right", overflow="fold")
    for row in shown.itertuples(index=False):
        table.add_row(*(value if isinstance(value, str) else f"{value:,}" for value in row))
    return table
