"""OUT/report.html: one page, with its data inside, that opens offline."""

import base64
import re
import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wsi_features.cohort.checks.status import status
from wsi_features.cohort.feature_sets import FeatureSet, PatchSet
from wsi_features.cohort.pictures.feature_space import Components, FeatureSpace
from wsi_features.cohort.reader import Cohort
from wsi_features.cohort.slide import CohortSlide
from wsi_features.cores import usable_cores
from wsi_features.encoders.catalogue.names import folder_name
from wsi_features.engine.events import Emit, Note, Outcome, stepping
from wsi_features.errors import RunError, UnitError
from wsi_features.evaluation.statistics.recognition import Neighbourhood
from wsi_features.pages.methods import facts_of, features_paragraph
from wsi_features.pages.rendering import COLOURS, data_address, map_layer, render
from wsi_features.pages.report.columns import describe_columns
from wsi_features.pages.report.flags import find_flags
from wsi_features.remote.address import Address
from wsi_features.store.files import publish, write_text
from wsi_features.store.flags import write_flags
from wsi_features.store.folder import OutputFolder
from wsi_features.store.identity import digest

_INLINE_SLIDES = 100  # beyond this the pictures go into a folder, and are loaded when looked at
_TITLE = b"<title>wsi-features report</title>"
_SIDE = 1400
_RED = np.array([255, 0, 0], np.uint8)
_GREENS = np.array([[0, 220, 90], [0, 175, 60]], np.uint8)  # two, so that single patches show


class _Described(NamedTuple):
    row: dict[str, Any]
    source: str | None = None  # a digest of the slide's file
    mean: np.ndarray | None = None


def write_report(
    cohort: Cohort, patch_set: PatchSet, emit: Emit, *, is_main: bool = True, siblings: bool = False
) -> Path:
    """Write one encoder's page. Where a grid has several, report.html repeats that of the main one.

    `siblings` says that the other encoders' pages are being written too.
    """
    out = patch_set.out.root
    names = [other.name for other in cohort.patch_sets() if other.grid == patch_set.grid]
    pages = {name: f"report-{folder_name(name)}.html" for name in names} if len(names) > 1 else {}
    paths = [_ours(out / name) for name in (is_main and "report.html", pages.get(patch_set.name)) if name]
    space = FeatureSpace(patch_set) if isinstance(patch_set, FeatureSet) else None
    outcomes = status(patch_set).values()
    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        coming = pool.map(partial(_describe, patch_set, space), outcomes)
        described = list(stepping(emit, "Drawing", coming, len(outcomes)))
    for item in described:
        item.row["columns"] = cohort.table.columns.get(item.row["id"], {})
    slides, finished = [item.row for item in described], [item for item in described if item.row["state"] == "done"]
    rows, variance = [item.row for item in finished], None
    points, nearby = np.empty((0, 1)), None
    if finished and space:
        means = np.stack([item.mean for item in finished if item.mean is not None]).astype(np.float64)
        points = Components.fit(means, 32).project(means)
        nearby = Neighbourhood(means, np.array([cohort.table.patient_of[row["id"]] for row in rows], object))
        variance = (points[:, :2].var(axis=0) / (means.var(axis=0).sum() or 1)).round(3).tolist()
        for row, point in zip(rows, points[:, :2].tolist(), strict=True):
            row["point"] = [float(f"{value:.4g}") for value in point]
    for index, kind, words in find_flags(rows, [item.source for item in finished], points) if finished else ():
        rows[index]["flags"].append([kind, words])
    columns = describe_columns(slides, rows, nearby)
    text = page_of(
        {"slides": slides, "columns": columns, "variance": variance, "colours": COLOURS},
        heading=f"{'Features' if space else 'Patches'} in {out.resolve().name}",
        current=patch_set.name,
        pages={
            name: page for name, page in pages.items() if name == patch_set.name or siblings or (out / page).exists()
        },
        facts=facts_of(patch_set),
        methods=features_paragraph(patch_set),
    )
    for path in paths:
        write_text(path, text)
    if is_main:
        _write_flags(out, slides, emit)
    _remove_unused_pictures(out)
    return paths[0]


def write_reports(cohort: Cohort, encoder: str | None, emit: Emit) -> Iterator[tuple[Path, str]]:
    """Write the page of each grid and encoder. Yield each page, with a few words on what it is."""
    for grid in cohort.outs:
        sets = [patch_set for patch_set in cohort.patch_sets(encoder) if patch_set.grid == grid]
        for patch_set in reversed(sets):
            path = write_report(cohort, patch_set, emit, is_main=patch_set is sets[0], siblings=not encoder)
            yield path, f"for {patch_set.name}"
    if "" not in cohort.outs:
        yield write_index(cohort.root), "which links to each grid's page"


def _write_flags(out: Path, slides: list[dict[str, Any]], emit: Emit) -> None:
    rows = []
    for slide in slides:
        if slide["flags"]:
            kinds, details = zip(*slide["flags"], strict=True)
            rows.append([slide["id"], " and ".join(dict.fromkeys(kinds)), " ".join(details)])
    path = write_flags(out, rows)
    if rows:
        command = shlex.join(["wsi-features", "exclude", str(out), str(path)])
        emit(Note(f"{len(rows):,} slide(s) are flagged. Keep the rows of those to leave out, and run: {command}"))


def page_of(data: dict[str, Any], **values: object) -> str:
    return render("report.html", data=data, **values)


def write_index(out: Path) -> Path:
    """Write the page that links the reports of several grids."""
    names = [grid.root.name for grid in OutputFolder(out).grids() if (grid.root / "report.html").exists()]
    write_text(path := _ours(out / "report.html"), render("grids.html", names=names, folder=out.resolve().name))
    return path


def _ours(path: Path) -> Path:
    if path.exists() and _TITLE not in path.read_bytes()[:1024]:
        raise RunError(f"{path} is not a report of ours, and would be replaced.", "Move it away.")
    return path


def _remove_unused_pictures(out: Path) -> None:
    """Remove the pictures that no page shows, such as those of a slide that a list has since left out."""
    shown = {
        name for page in out.glob("report*.html") for name in re.findall(rb"report_files/([\w.]+)", page.read_bytes())
    }
    for picture in out.glob(f"report_files/{'[0-9a-f]' * 16}.*g"):
        if picture.name.encode() not in shown:
            picture.unlink(missing_ok=True)


def _describe(patch_set: PatchSet, space: FeatureSpace | None, outcome: Outcome) -> _Described:
    try:
        return _described(CohortSlide(patch_set, outcome.id), space, outcome)
    except UnitError as error:
        slide = CohortSlide(patch_set, outcome.id)
        slide.file = None
        return _described(
            slide, space, replace(outcome, state="failed", patches=0, reason=error.cause, remedy=error.remedy)
        )


def _described(slide: CohortSlide, space: FeatureSpace | None, outcome: Outcome) -> _Described:
    entry, patch_set = slide.entry, slide.patch_set
    row: dict[str, Any] = {
        name: getattr(outcome, name) for name in ("id", "state", "patches", "lost", "reason", "remedy")
    }
    row |= {"classes": {}, "numbers": {}, "flags": [], "mpp": None, "field": None}
    row |= {"file": entry.slide.name if entry.slide else "", "scanner": slide.attributes.get("scanner", "")}
    row |= _scales(slide.attributes)
    if outcome.state == "failed":
        row["cause"] = _cause(outcome, row["file"])
    if slide.bag and slide.bag.doubt:
        row["flags"].append(["implausible tissue", slide.bag.doubt])
    # A slide that failed may be one that crashes its reader, and one at an address is slow to reach.
    is_distant = isinstance(entry.slide, Address) and patch_set.out.overlay(entry.id).exists()
    clean = slide.thumbnail(_SIDE) if outcome.state in ("done", "empty") and not is_distant else None
    if image := clean or slide.overlay():
        row |= {"thumbnail": _kept(patch_set, data_address(image)), "is_drawn_on": not clean}
    mean, layers = None, {}
    if space and slide.file:
        points, mean = space.project(slide.file)
        layers["features"] = space.colours(points)
    if placed := slide.placed:
        row["extent"] = placed.extent
        lost, greens = slide.places[1], _GREENS[(placed.coords // placed.side).sum(axis=1) % 2]
        with_lost = placed._replace(coords=np.vstack([placed.coords, lost]))
        layers["tiled"] = np.vstack([greens, np.tile(_RED, (len(lost), 1))])
        for name, colours in layers.items():
            row[name] = map_layer(with_lost if name == "tiled" else placed, colours)
            row[name]["image"] = _kept(patch_set, row[name]["image"])
    source = slide.file.slide_digest if slide.file else slide.bag.made_with.get("slide") if slide.bag else None
    return _Described(row, source, mean)


def _scales(attributes: dict[str, Any]) -> dict[str, float]:
    if not (mpp := attributes.get("level0_mpp")):
        return {}
    return {
        "mpp": round(mpp, 4),
        "patch_mpp": round(attributes["mpp"], 4),
        "field": round(mpp * attributes["patch_size_level0"], 1),
    }


def _cause(outcome: Outcome, file: str) -> str:
    """Return the reason without what is particular to the slide, so that like failures are counted together."""
    names = "|".join(re.escape(name) for name in (file, outcome.id) if name)
    text = re.sub(
        rf"\S*(?<![^\W_])({names})(?![^\W_])(\S*[^\s.,:;])?|(?<!\S)[\w.:~-]*/\S*/\S*[^\s.,:;]", "…", outcome.reason
    )
    return re.sub(r"\d+([.,]\d+)*", "#", text)


def _kept(patch_set: PatchSet, address: str) -> str:
    """Return a picture's data address, or for a large cohort the file that it is saved in."""
    if len(patch_set.slide_ids) <= _INLINE_SLIDES:
        return address
    kind, content = re.split(r"[/;,]", address, maxsplit=3)[1::2]
    if not (path := patch_set.out.root / "report_files" / f"{digest(content)[:16]}.{kind}").exists():
        publish(path, lambda file: file.write(base64.b64decode(content)))
    return f"report_files/{path.name}"
