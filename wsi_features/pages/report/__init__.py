"""OUT/report.html: one page, with its data inside, that opens offline."""

import json
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from wsi_features.cohort.status import status
from wsi_features.cohort.stored import Cohort, opened
from wsi_features.cores import usable_cores
from wsi_features.engine.events import Outcome
from wsi_features.errors import RunError, UnitError
from wsi_features.pages.report import pictures
from wsi_features.pages.report.components import Components
from wsi_features.pages.report.flags import find_flags
from wsi_features.slides.bags.dialects import read_bag
from wsi_features.slides.lists.entries import Entry
from wsi_features.store.feature_files import blocks, read_header
from wsi_features.store.files import write_text
from wsi_features.store.folder import EncoderFolder, OutputFolder
from wsi_features.store.identity import digest

_INLINE_SLIDES = 100  # beyond this the pictures go into a folder, and are loaded when looked at
_SAMPLED_SLIDES = 200
_SAMPLED_ROWS = 64
_TITLE = b"<title>wsi-features report</title>"


@dataclass(frozen=True)
class _Palette:
    """The cohort's first three principal components as red, green and blue."""

    components: Components
    low: np.ndarray
    high: np.ndarray

    def colours(self, rows: np.ndarray) -> np.ndarray:
        shares = (self.components.project(rows) - self.low) / np.maximum(self.high - self.low, 1e-12)
        return (25 + 205 * np.clip(np.nan_to_num(shares), 0, 1)).astype(np.uint8)


def write_report(cohort: Cohort, folder: EncoderFolder, advance: Callable[[int, int], None]) -> Path:
    out = cohort.out.root
    path = _ours(out / "report.html")
    everything, _ = status(cohort)
    outcomes = [outcome for outcome in everything if outcome.encoder == folder.name]
    palette = _palette(folder, [outcome.id for outcome in outcomes if outcome.state == "done"])
    inline = len(outcomes) <= _INLINE_SLIDES

    def describe(outcome: Outcome) -> tuple[dict[str, Any], str | None, np.ndarray | None]:
        entry = cohort.entry(outcome.id)
        try:
            return _describe(out, folder, entry, outcome, palette, inline)
        except UnitError as error:
            damaged = replace(outcome, state="failed", patches=0, reason=error.cause, remedy=error.remedy)
            return _describe(out, folder, entry, damaged, palette, inline)

    slides, finished, sources, means = [], [], [], []
    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        for slide, source, mean in pool.map(describe, outcomes):
            slides.append(slide)
            if mean is not None:
                finished.append(slide)
                sources.append(source)
                means.append(mean)
            advance(len(slides), len(outcomes))
    if finished:
        stacked = np.stack(means)
        for slide, point in zip(finished, Components.fit(stacked, 2).project(stacked), strict=True):
            slide["point"] = [float(f"{value:.4g}") for value in point]
        for index, kind, words in find_flags(finished, sources, stacked):
            finished[index]["flags"].append([kind, words])
    recipe = cohort.recipe(folder)
    data = {
        "title": out.resolve().name,
        "encoder": folder.name,
        "recipe": {"precision": recipe.precision, "pooling": recipe.pooling, "grid": recipe.patches["grid"]},
        "others": {
            name: Counter(outcome.state for outcome in everything if outcome.encoder == name)
            for name in sorted({outcome.encoder for outcome in everything} - {folder.name})
        },
        "slides": slides,
    }
    write_text(path, _page(data))
    shown = {slide.get(kind) for slide in slides for kind in ("map", "thumbnail")}
    for picture in out.glob(f"report_files/{'[0-9a-f]' * 16}.*g"):  # of slides that a list has since left out
        if f"report_files/{picture.name}" not in shown:
            picture.unlink(missing_ok=True)
    return path


def write_index(out: Path) -> Path:
    """For the folder of several grids."""
    names = [grid.root.name for grid in OutputFolder(out).grids() if (grid.root / "report.html").exists()]
    links = "".join(f'<li><a href="{name}/report.html">{name}</a>' for name in names)
    head = f'<!doctype html><html lang="en"><meta charset="utf-8">{_TITLE.decode()}'
    write_text(path := _ours(out / "report.html"), f"{head}<h1>A report for each grid</h1><ul>{links}</ul>")
    return path


def _ours(path: Path) -> Path:
    if path.exists() and _TITLE not in path.read_bytes()[:1024]:
        raise RunError(f"{path} is not a report of ours, and would be replaced.", "Move it away.")
    return path


def _page(data: dict[str, Any]) -> str:
    """No `<` is left in the data, so no id can end its script element."""
    page, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return page.replace("/* style */", style).replace("/* script */", script).replace("/* data */", text)


def _vectors(block: np.ndarray) -> np.ndarray:
    rows = np.nan_to_num(block.astype(np.float32), posinf=0, neginf=0)
    return rows.mean(axis=1) if rows.ndim == 3 else rows


def _palette(folder: EncoderFolder, done: list[str]) -> _Palette | None:
    samples = []
    for slide_id in done[:: len(done) // _SAMPLED_SLIDES + 1]:
        with suppress(UnitError), opened(folder, slide_id) as h5:  # it is named when its turn comes
            samples.append(_vectors(h5["features"][:: len(h5["features"]) // _SAMPLED_ROWS + 1]))
    if not samples:
        return None
    components = Components.fit(rows := np.concatenate(samples), 3)
    low, high = np.percentile(components.project(rows), [2, 98], axis=0)
    return _Palette(components, low, high)


def _describe(
    out: Path, folder: EncoderFolder, entry: Entry, outcome: Outcome, palette: _Palette | None, inline: bool
) -> tuple[dict[str, Any], str | None, np.ndarray | None]:
    """The slide's row, the digest of its file, and its mean feature."""
    slide: dict[str, Any] = {
        name: getattr(outcome, name) for name in ("id", "state", "patches", "lost", "reason", "remedy")
    }
    slide |= {"columns": entry.columns, "flags": [], "mpp": None, "field": None, "scanner": ""}
    with suppress(UnitError):
        if (bag := OutputFolder(out).bag(entry.id)).exists() and (doubt := read_bag(bag).doubt):
            slide["flags"].append(["implausible tissue", doubt])
    picture = None if inline else out / "report_files" / digest(entry.id)[:16]
    coords, footprint, source, mean = np.empty((0, 2), np.int64), 0, None, None
    if outcome.state == "done" and palette:
        with opened(folder, entry.id) as h5:
            if (header := read_header(folder.h5(entry.id))) is None:
                raise ValueError("it has changed meanwhile")
            coords, attributes, colours, sums = h5["coords"][:], header.attributes, [], []
            source = header.source.get("slide")
            for _, block in blocks(h5["features"]):
                colours.append(palette.colours(rows := _vectors(block)))
                sums.append(rows.sum(axis=0))
        mean, footprint = np.sum(sums, axis=0) / len(coords), int(attributes.get("patch_size_level0", 1))
        width, height = np.maximum(coords.max(axis=0) + footprint, 1)
        extent = attributes.get("level0_width", width), attributes.get("level0_height", height)
        slide["map"] = pictures.link(
            pictures.feature_map(coords, footprint, extent, np.concatenate(colours)), "png", picture
        )
        slide["scanner"] = attributes.get("scanner", "")
        if mpp := attributes.get("level0_mpp"):
            slide |= {
                "mpp": round(mpp, 4),
                "patch_mpp": round(attributes["mpp"], 4),
                "field": round(mpp * footprint, 1),
            }
    # A slide that failed may be one that crashes its reader.
    path = entry.slide if outcome.state in ("done", "empty") else None
    thumbnail = pictures.thumbnail(OutputFolder(out).overlay(entry.id), path, entry.scene, coords, footprint)
    slide["thumbnail"] = pictures.link(thumbnail, "jpeg", picture)
    return slide, source, mean
