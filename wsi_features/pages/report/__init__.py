"""OUT/report.html: one page, with its data inside, that opens offline."""

import re
import shlex
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from wsi_features.base.cores import usable_cores
from wsi_features.base.errors import RunError
from wsi_features.encoders.catalogue.names import folder_name
from wsi_features.engine.events import Emit, Note, stepping
from wsi_features.evaluation.statistics.recognition import Neighbourhood
from wsi_features.features.cohort import Cohort
from wsi_features.features.feature_sets import FeatureSet, PatchSet
from wsi_features.features.pictures.feature_space import Components, FeatureSpace
from wsi_features.features.samples import describe_samples
from wsi_features.features.shared_tissue import Outline, sharing_tissue
from wsi_features.features.slide import CohortSlide
from wsi_features.pages.methods import facts_of, features_paragraph
from wsi_features.pages.rendering import COLOURS, render
from wsi_features.pages.report.columns import describe_columns
from wsi_features.pages.report.flags import find_flags
from wsi_features.pages.report.rows import Described, describe
from wsi_features.pages.report.scope import choice_of, scope_of
from wsi_features.store.files import write_text
from wsi_features.store.folder import OutputFolder
from wsi_features.store.gone import remove
from wsi_features.store.report_flags import write_flags
from wsi_features.tables.disclosure import Disclosure, disclosure
from wsi_features.tools.status import status

_TITLE = b"<title>wsi-features report</title>"


def write_report(
    cohort: Cohort, patch_set: PatchSet, chosen: Disclosure, emit: Emit, *, is_main: bool, siblings: bool
) -> Path:
    """Write one encoder's page. Where a grid has several, report.html repeats that of the main one.

    It holds only the `chosen` columns. `siblings` says that the other encoders' pages are being written too.
    """
    out = patch_set.out.root
    names = [other.name for other in cohort.patch_sets() if other.grid == patch_set.grid]
    pages = {name: f"report-{folder_name(name)}.html" for name in names} if len(names) > 1 else {}
    paths = []
    if is_main:
        paths.append(_replaceable(out / "report.html"))
    if patch_set.name in pages:
        paths.append(_replaceable(out / pages[patch_set.name]))
    space = FeatureSpace(patch_set) if isinstance(patch_set, FeatureSet) else None
    described = _describe_slides(patch_set, space, emit)
    slides = [slide.row for slide in described]
    for row in slides:
        cells = cohort.table.columns.get(row["id"], {})
        row["columns"] = {title: cells.get(title, "") for title in chosen.shown}
    finished = [slide for slide in described if slide.row["state"] == "done"]
    rows = [slide.row for slide in finished]
    points = np.empty((0, 1))
    variance = None
    neighbourhood = None
    if finished and space:
        means = np.stack([slide.mean for slide in finished if slide.mean is not None]).astype(np.float64)
        points = Components.fit(means, 32).project(means)
        patients = np.array([cohort.table.patient_of[row["id"]] for row in rows], object)
        neighbourhood = Neighbourhood(means, patients)
        total_variance = means.var(axis=0).sum() or 1
        variance = (points[:, :2].var(axis=0) / total_variance).round(3).tolist()
        for row, point in zip(rows, points[:, :2].tolist(), strict=True):
            row["point"] = [float(f"{value:.4g}") for value in point]
    if finished:
        _add_flags(patch_set, finished, points)
    columns = describe_columns(slides, rows, neighbourhood)
    choice = choice_of(patch_set)
    folder = {"name": cohort.root.resolve().name, "depth": 2 if patch_set.grid else 1}
    text = page_of(
        {
            "slides": slides,
            "columns": columns,
            "variance": variance,
            "colours": COLOURS,
            "choice": choice,
            "folder": folder,
        },
        scope=scope_of(cohort, patch_set, chosen),
        heading=f"{'Features' if space else 'Patches'} in {out.resolve().name}",
        current=patch_set.name,
        pages={
            name: page for name, page in pages.items() if name == patch_set.name or siblings or (out / page).exists()
        },
        facts=facts_of(patch_set),
        methods=features_paragraph(patch_set) + (f" Only the patches {choice} were used." if choice else ""),
    )
    for path in paths:
        write_text(path, text)
    if is_main:
        _write_flags(out, slides, emit)
    sample = describe_samples(patch_set.files().values()) if isinstance(patch_set, FeatureSet) else ""
    if sample:
        emit(Note(f"{patch_set.label}: {sample}"))
    _remove_unused_pictures(out)
    return paths[0]


def _describe_slides(patch_set: PatchSet, space: FeatureSpace | None, emit: Emit) -> list[Described]:
    outcomes = status(patch_set).values()
    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        described = pool.map(partial(describe, patch_set, space), outcomes)
        return list(stepping(emit, "Drawing", described, len(outcomes)))


def _add_flags(patch_set: PatchSet, finished: list[Described], points: np.ndarray) -> None:
    """Flag, in their rows, the finished slides that stand out."""
    sources = {slide.row["id"]: slide.source for slide in finished}
    sharing = {}
    for slide_id, others in sharing_tissue(sources, partial(_outline, patch_set)):
        other = next(iter(others), None)  # one is enough, and each costs a comparison
        if other is not None:
            sharing[slide_id] = other
    rows = [slide.row for slide in finished]
    for index, kind, words in find_flags(rows, sharing, points):
        rows[index]["flags"].append([kind, words])


def write_reports(
    cohort: Cohort, encoder: str | None, emit: Emit, columns: Sequence[str] = ()
) -> Iterator[tuple[Path, str]]:
    """Write the page of each grid and encoder. Yield each page, with a few words on what it is.

    `columns` are put in even if they could identify someone.
    """
    chosen = disclosure(cohort.table, columns)
    for grid in cohort.outs:
        sets = [patch_set for patch_set in cohort.patch_sets(encoder) if patch_set.grid == grid]
        for patch_set in reversed(sets):
            path = write_report(cohort, patch_set, chosen, emit, is_main=patch_set is sets[0], siblings=not encoder)
            yield path, f"for {patch_set.name}"
    if "" not in cohort.outs:
        yield write_index(cohort.root), "which links to each grid's page"
    emit(Note(str(chosen).replace("It has", "The report has", 1)))


def _write_flags(out: Path, slides: list[dict[str, Any]], emit: Emit) -> None:
    """Write flags.csv, and say how to exclude the slides in it."""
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
    path = _replaceable(out / "report.html")
    write_text(path, render("grids.html", names=names, folder=out.resolve().name))
    return path


def _outline(patch_set: PatchSet, slide_id: str) -> Outline:
    slide = CohortSlide(patch_set, slide_id)
    if slide.file:
        return Outline.of_file(slide.file)
    assert slide.placed
    assert slide.bag
    return Outline.of_patches(slide.placed.coords, slide.placed.side, slide.bag.made_with.get("digest"))


def _replaceable(path: Path) -> Path:
    """Return the path, unless something other than a report of ours is there."""
    if path.exists() and _TITLE not in path.read_bytes()[:1024]:
        raise RunError(f"{path} is not a report of ours, and would be replaced.", "Move it away.")
    return path


def _remove_unused_pictures(out: Path) -> None:
    """Remove the pictures that no page shows, such as those of a slide that a list has since left out."""
    shown: set[bytes] = set()
    for page in out.glob("report*.html"):
        shown.update(re.findall(rb"report_files/([\w.]+)", page.read_bytes()))
    for picture in out.glob(f"report_files/{'[0-9a-f]' * 16}.*g"):
        if picture.name.encode() not in shown:
            remove(picture)
