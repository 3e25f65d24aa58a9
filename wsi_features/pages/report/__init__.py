"""OUT/report.html: one page, with its data inside, that opens offline."""

import base64
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wsi_features.cohort import pictures
from wsi_features.cohort.components import Components
from wsi_features.cores import usable_cores
from wsi_features.engine.events import Outcome
from wsi_features.errors import RunError, UnitError
from wsi_features.pages.methods import facts_of, features_paragraph
from wsi_features.pages.rendering import COLOURS, data_address, render
from wsi_features.pages.report.columns import describe_columns
from wsi_features.pages.report.flags import find_flags
from wsi_features.pages.subjects import Patches, Subject, map_layer
from wsi_features.remote.address import Address
from wsi_features.slides.bags.dialects import read_bag
from wsi_features.store.claims import is_claimed, live_claims
from wsi_features.store.files import publish, write_text
from wsi_features.store.folder import OutputFolder
from wsi_features.store.identity import digest

_INLINE_SLIDES = 100  # beyond this the pictures go into a folder, and are loaded when looked at
_TITLE = b"<title>wsi-features report</title>"
_SIDE = 1400


class _Described(NamedTuple):
    row: dict[str, Any]
    source: str | None = None  # a digest of the slide's file
    mean: np.ndarray | None = None


def write_report(
    subject: Subject, advance: Callable[[int, int], None], *, is_main: bool = True, siblings: bool = False
) -> Path:
    """In a folder of several encoders each has a page of its own, and report.html repeats that of the main one.

    `siblings` says that the other encoders' pages are being written too.
    """
    out, names = subject.cohort.out.root, [folder.name for folder in subject.cohort.out.encoders()]
    pages = {name: f"report-{name}.html" for name in names} if len(names) > 1 else {}
    paths = [_ours(out / name) for name in (is_main and "report.html", pages.get(subject.name)) if name]
    claims, described = live_claims(subject.cohort.out.claims), []
    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        for item in pool.map(partial(_describe, subject, claims), subject.ids):
            described.append(item)
            advance(len(described), len(subject.ids))
    slides, finished = [item.row for item in described], [item for item in described if item.row["state"] == "done"]
    rows, variance = [item.row for item in finished], None
    points = np.empty((0, 1))
    if finished and subject.folder:
        means = np.stack([item.mean for item in finished if item.mean is not None]).astype(np.float64)
        points = Components.fit(means, 32).project(means)
        variance = (points[:, :2].var(axis=0) / (means.var(axis=0).sum() or 1)).round(3).tolist()
        for row, point in zip(rows, points[:, :2].tolist(), strict=True):
            row["point"] = [float(f"{value:.4g}") for value in point]
    for index, kind, words in find_flags(rows, [item.source for item in finished], points) if finished else ():
        rows[index]["flags"].append([kind, words])
    columns = describe_columns(slides, rows if subject.folder else [], points)
    text = page_of(
        {"slides": slides, "columns": columns, "variance": variance, "colours": COLOURS},
        heading=f"{'Features' if subject.folder else 'Patches'} in {out.resolve().name}",
        current=subject.name,
        pages={name: page for name, page in pages.items() if name == subject.name or siblings or (out / page).exists()},
        facts=facts_of(subject.cohort, subject.folder),
        methods=features_paragraph(subject.cohort, subject.folder),
    )
    for path in paths:
        write_text(path, text)
    _remove_unused_pictures(out)
    return paths[0]


def page_of(data: dict[str, Any], **values: object) -> str:
    return render("report.html", data=data, **values)


def write_index(out: Path) -> Path:
    """For the folder of several grids."""
    names = [grid.root.name for grid in OutputFolder(out).grids() if (grid.root / "report.html").exists()]
    write_text(path := _ours(out / "report.html"), render("grids.html", names=names, folder=out.resolve().name))
    return path


def _ours(path: Path) -> Path:
    if path.exists() and _TITLE not in path.read_bytes()[:1024]:
        raise RunError(f"{path} is not a report of ours, and would be replaced.", "Move it away.")
    return path


def _remove_unused_pictures(out: Path) -> None:
    """Such as those of a slide that a list has since left out."""
    shown = {
        name for page in out.glob("report*.html") for name in re.findall(rb"report_files/([\w.]+)", page.read_bytes())
    }
    for picture in out.glob(f"report_files/{'[0-9a-f]' * 16}.*g"):
        if picture.name.encode() not in shown:
            picture.unlink(missing_ok=True)


def _describe(subject: Subject, claims: set[str], slide_id: str) -> _Described:
    outcome = subject.outcome(slide_id)
    if outcome.state != "done" and is_claimed(slide_id, claims):
        outcome = Outcome(slide_id, outcome.encoder, "running")
    try:
        return _described(subject, outcome)
    except UnitError as error:
        return _described(subject, replace(outcome, state="failed", patches=0, reason=error.cause, remedy=error.remedy))


def _described(subject: Subject, outcome: Outcome) -> _Described:
    entry, patches = subject.cohort.entry(outcome.id), subject.patches(outcome)
    row: dict[str, Any] = {
        name: getattr(outcome, name) for name in ("id", "state", "patches", "lost", "reason", "remedy")
    }
    row |= {"columns": entry.columns, "numbers": {}, "flags": [], "mpp": None, "field": None, "scanner": ""}
    row["file"] = entry.slide.name if entry.slide else ""
    if outcome.state == "failed":
        row["cause"] = _cause(outcome, row["file"])
    with suppress(UnitError):
        if (path := subject.cohort.out.bag(entry.id)).exists() and (doubt := read_bag(path).doubt):
            row["flags"].append(["implausible tissue", doubt])
    source, mean, layers = patches.header.source.get("slide") if patches and patches.header else None, None, {}
    if patches:
        row |= {"extent": patches.placed.extent, "scanner": patches.attributes.get("scanner", "")} | _scales(patches)
        layers["tiled"] = patches.chequered
        if patches.header:
            points, mean = subject.space.project(entry.id)
            layers["features"] = subject.space.colours(points)
        for name, colours in layers.items():
            row[name] = map_layer(patches.placed, colours)
            row[name]["image"] = _kept(subject, row[name]["image"])
    # A slide that failed may be one that crashes its reader, and one at an address is slow to reach.
    is_distant = isinstance(entry.slide, Address) and subject.cohort.out.overlay(entry.id).exists()
    is_read = outcome.state in ("done", "empty") and not is_distant
    clean = pictures.thumbnail(subject.cohort.out, entry, _SIDE) if is_read else None
    if image := clean or subject.overlay(entry.id):
        row |= {"thumbnail": _kept(subject, data_address(image)), "is_drawn_on": not clean}
    return _Described(row, source, mean)


def _scales(patches: Patches) -> dict[str, float]:
    if not (mpp := patches.attributes.get("level0_mpp")):
        return {}
    return {
        "mpp": round(mpp, 4),
        "patch_mpp": round(patches.attributes["mpp"], 4),
        "field": round(mpp * patches.placed.side, 1),
    }


def _cause(outcome: Outcome, file: str) -> str:
    """The reason without what is particular to the slide, so that like failures are counted together."""
    names = "|".join(re.escape(name) for name in (file, outcome.id) if name)
    text = re.sub(
        rf"\S*(?<![^\W_])({names})(?![^\W_])(\S*[^\s.,:;])?|(?<!\S)[\w.:~-]*/\S*/\S*[^\s.,:;]", "…", outcome.reason
    )
    return re.sub(r"\d+([.,]\d+)*", "#", text)


def _kept(subject: Subject, address: str) -> str:
    """A picture's data address, or for a large cohort the file that it is saved in."""
    if len(subject.ids) <= _INLINE_SLIDES:
        return address
    kind, content = re.split(r"[/;,]", address, maxsplit=3)[1::2]
    if not (path := subject.cohort.out.root / "report_files" / f"{digest(content)[:16]}.{kind}").exists():
        publish(path, lambda file: file.write(base64.b64decode(content)))
    return f"report_files/{path.name}"
