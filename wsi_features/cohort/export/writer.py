"""A cohort rewritten for another tool, with a table to train from."""

import os
import shutil
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from wsi_features.cohort.export.ecosystems import ECOSYSTEMS
from wsi_features.cohort.export.formats import FORMATS
from wsi_features.cohort.export.spreadsheet import FORMULA_STARTS, write_table
from wsi_features.cohort.export.tool_names import name_in
from wsi_features.cohort.export.units import FeaturesExport, Layout, PicturesExport
from wsi_features.cohort.export.vectors import export_vectors
from wsi_features.cohort.feature_space import FeatureSpace
from wsi_features.cohort.patients import patient_of, patient_warnings
from wsi_features.cohort.stored import Cohort
from wsi_features.cores import usable_cores
from wsi_features.engine.events import Event, Outcome
from wsi_features.engine.loop import Loop
from wsi_features.engine.pool import OneStepUnit, Pool
from wsi_features.engine.units import Output
from wsi_features.errors import RunError, UnitError, missing_extra
from wsi_features.options import DEFAULT_ENCODER, Runtime
from wsi_features.store.claims import Claims
from wsi_features.store.feature_files import read_header
from wsi_features.store.files import read_json, storing, write_json
from wsi_features.store.folder import EncoderFolder, WorkFolder

_GRID_SAMPLE = 200
_MAX_THREADS = 4


@dataclass(frozen=True)
class Export:
    features: Path
    exported: int
    left_out: list[tuple[str, str, str]]  # id, reason, remedy
    warnings: list[str]


@dataclass(frozen=True)
class Request:
    format: str
    to: Path
    models: Sequence[Path] = ()  # for qupath: folders of train or predict
    shards: bool = False
    image_format: str = "png"
    lease_seconds: float = Runtime.lease_seconds


def export(
    cohort: Cohort, folder: EncoderFolder | None, request: Request, advance: Callable[[int, int], None]
) -> Export:
    """Without `folder` it is only tiled, which does for the pictures."""
    to, work = request.to, request.to / ".work"
    ids, everyone = (
        (cohort.slide_ids(folder), cohort.all_ids(folder)) if folder else (cohort.chosen or cohort.listed, [])
    )
    names = _file_names([*cohort.entries, *everyone, *ids])
    warnings: list[str] = []
    label: dict[str, object] = {"format": request.format}
    label |= {"encoder": folder.name, "recipe": cohort.recipe(folder).to_json()} if folder else {}
    units: dict[str, PicturesExport] | dict[str, FeaturesExport]
    if request.format == "patches":
        label |= {"shards": request.shards, "image_format": request.image_format}
        units = {
            name: PicturesExport(cohort, folder, name, to / names[name], request.shards, request.image_format)
            for name in names
        }
        root, style = to, FORMATS["clam"]  # for its table
    else:
        assert folder
        layout = _layout(cohort, folder, request)
        units = {name: FeaturesExport(layout, name, names[name]) for name in names}
        root, style = layout.root, layout.style
        if layout.encoder.endswith("_wsi_features"):
            warnings.append(
                f"In {request.format.upper()}, {folder.name} means other features, "
                f"so these are called {layout.encoder}."
            )
    with storing(to):
        if any(path != work for path in to.glob("*")) and read_json(to / "export.json") != label:
            raise RunError(f"{to} holds other files, which this export could overwrite.", "Give --to a new folder.")
    write_json(to / "export.json", label, work)
    outcomes = _run(
        [units[slide_id] for slide_id in ids], Claims(work / "claims", request.lease_seconds), work, advance
    )
    exported = [slide_id for slide_id in ids if outcomes[slide_id].state == "done"]
    with storing(to):
        for slide_id in names.keys() - exported:  # an earlier export's, which a loader would pick up
            for path in filter(os.path.isfile, units[slide_id].paths):  # False for a name too long
                path.unlink(missing_ok=True)
    if folder and request.format == "trident" and folder.name == DEFAULT_ENCODER != layout.encoder:
        with suppress(OSError):  # scripts know it by the name that it first had
            (root / f"features_{folder.name}").symlink_to(f"features_{layout.encoder}")
    table = {slide_id: cohort.entry(slide_id).columns for slide_id in exported}
    keys = {name: style.key_columns(names[name], patient_of(table[name]) or names[name]) for name in exported}
    titles = list(dict.fromkeys([*style.key_columns("", ""), *(title for row in table.values() for title in row)]))
    rows = ([(table[name] | keys[name]).get(title, "") for title in titles] for name in exported)
    write_table(to / "dataset.csv", titles, rows)
    left_out = [(name, outcomes[name].reason, outcomes[name].remedy) for name in ids if name not in table]
    write_table(to / "left_out.csv", ["slide_id", "reason", "remedy"], left_out)
    if folder and request.format not in ("patches", "qupath"):
        warnings += export_vectors(cohort, folder, {name: names[name] for name in exported}, to)
    return Export(root, len(exported), left_out, [*patient_warnings(table), *warnings])


def _layout(cohort: Cohort, folder: EncoderFolder, request: Request) -> Layout:
    recipe, name, style = cohort.recipe(folder), request.format, (FORMATS | ECOSYSTEMS)[request.format]
    if recipe.pooling == "tokens":
        raise RunError(f"{folder.name} holds token grids, which those tools do not read.", "Export pooled features.")
    if style.library and not find_spec(style.library):
        raise missing_extra(name, f"--format {name}")
    grid = recipe.patches.get("grid") or {}
    root = request.to / _trident_folder(folder, cohort.all_ids(folder), grid) if name == "trident" else request.to
    encoder = name_in(name, folder.name, recipe) if name in FORMATS else folder.name
    return Layout(
        cohort, folder, style, root, encoder, grid.get("overlap", 0), request.models, FeatureSpace(cohort, folder)
    )


def _run(
    units: list[OneStepUnit], claims: Claims, work: Path, advance: Callable[[int, int], None]
) -> dict[str, Outcome]:
    outcomes: dict[str, Outcome] = {}

    def collect(event: Event) -> None:
        if isinstance(event, Outcome):
            outcomes[event.id] = event
            advance(len(outcomes), len(units))

    stop, threads = threading.Event(), min(usable_cores(), _MAX_THREADS)
    loop: Loop[OneStepUnit, Output] = Loop(claims, None, collect, stop)
    loop.run(units, [Output(WorkFolder("export", work, work / "files"))], lambda: Pool(threads, collect, stop))
    if not claims.live():
        shutil.rmtree(work, ignore_errors=True)
    return outcomes


def _file_names(slide_ids: Iterable[str]) -> dict[str, str]:
    """An id as it is, unless a spreadsheet would run it, or it is not UTF-8: the table must name the very file."""
    names = {slide_id: slide_id for slide_id in slide_ids}
    taken = set(names)
    for slide_id in sorted(names):
        name = "".join(chr(ord(letter) - 0xDC00) if "\udc80" <= letter <= "\udcff" else letter for letter in slide_id)
        while name.lstrip(" ").startswith(FORMULA_STARTS) or (name != slide_id and name in taken):
            name = f"_{name}"
        names[slide_id] = name
        taken.add(name)
    return names


def _trident_folder(folder: EncoderFolder, ids: list[str], grid: dict[str, float]) -> str:
    sizes, scales = [], []
    for slide_id in ids:
        with suppress(UnitError):
            if (header := read_header(folder.h5(slide_id))) and header.recipe:
                sizes.append(header.attributes["patch_size"])
                scales += [header.attributes["mpp"]] if "mpp" in header.attributes else []
        if len(sizes) == _GRID_SAMPLE:
            break
    mpp = grid.get("mpp") or (np.median(scales) if scales else None)
    magnification = f"{float(f'{10 / mpp:.2g}'):g}x" if mpp else "unknown"
    return f"{magnification}_{int(np.median(sizes or [0]))}px_{grid.get('overlap', 0)}px_overlap"
