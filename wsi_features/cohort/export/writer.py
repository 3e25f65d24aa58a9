"""A cohort rewritten for another tool, with a table to train from."""

import os
import shutil
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wsi_features.cohort.export.formats import FORMATS, STAMP_ATTRIBUTE, Exported, Format
from wsi_features.cohort.export.spreadsheet import FORMULA_STARTS, write_table
from wsi_features.cohort.export.tool_names import name_in
from wsi_features.cohort.export.vectors import export_vectors
from wsi_features.cohort.features import checked_blocks, checked_coords, measures_of
from wsi_features.cohort.patients import patient_of, patient_warnings
from wsi_features.cohort.stored import Cohort, opened
from wsi_features.cores import usable_cores
from wsi_features.engine.events import Event, Outcome
from wsi_features.engine.loop import Loop
from wsi_features.engine.pool import OneStepUnit, Pool
from wsi_features.engine.units import Output
from wsi_features.errors import RunError, UnitError
from wsi_features.options import DEFAULT_ENCODER, Runtime
from wsi_features.store.claims import Claims, live_claims
from wsi_features.store.feature_files import Header, is_whole_pt, read_header
from wsi_features.store.files import read_json, storing, write_json
from wsi_features.store.folder import EncoderFolder, WorkFolder
from wsi_features.store.hdf5 import open_h5
from wsi_features.store.identity import digest, last_seen

_GRID_SAMPLE = 200
_MAX_THREADS = 4


@dataclass(frozen=True)
class Export:
    features: Path
    exported: int
    left_out: list[tuple[str, str, str]]  # id, reason, remedy
    warnings: list[str]


@dataclass(frozen=True)
class _Layout:
    cohort: Cohort
    folder: EncoderFolder
    style: Format
    root: Path
    encoder: str  # as the other tool calls it
    overlap: int

    def paths(self, name: str) -> list[Path]:
        return [self.root / file for file in self.style.files(name, self.encoder)]


def export(
    cohort: Cohort, folder: EncoderFolder, format_name: str, to: Path, advance: Callable[[int, int], None]
) -> Export:
    recipe, ids = cohort.recipe(folder), cohort.slide_ids(folder)
    if recipe.pooling == "tokens":
        raise RunError(f"{folder.name} holds token grids, which those tools do not read.", "Export pooled features.")
    label = {"format": format_name, "encoder": folder.name, "recipe": recipe.to_json()}
    work = to / ".work"
    with storing(to):
        if any(path != work for path in to.glob("*")) and read_json(to / "export.json") != label:
            raise RunError(f"{to} holds other files, which this export could overwrite.", "Give --to a new folder.")
    write_json(to / "export.json", label, work)
    grid = recipe.patches.get("grid") or {}
    root = to / _trident_folder(folder, cohort.all_ids(folder), grid) if format_name == "trident" else to
    encoder = name_in(format_name, folder.name, recipe)
    layout = _Layout(cohort, folder, FORMATS[format_name], root, encoder, grid.get("overlap", 0))
    names = _file_names([*cohort.entries, *cohort.all_ids(folder), *ids])
    outcomes = _run([_SlideExport(layout, slide_id, names[slide_id]) for slide_id in ids], work, advance)
    exported = [slide_id for slide_id in ids if outcomes[slide_id].state == "done"]
    with storing(to):
        for slide_id in names.keys() - exported:  # an earlier export's, which a loader would pick up
            for path in layout.paths(names[slide_id]):
                if os.path.isfile(path):  # noqa: PTH113  False for a name too long
                    path.unlink(missing_ok=True)
    if format_name == "trident" and folder.name == DEFAULT_ENCODER != encoder:
        with suppress(OSError):  # scripts know it by the name that it first had
            (root / f"features_{folder.name}").symlink_to(f"features_{encoder}")
    table = {slide_id: cohort.entry(slide_id).columns for slide_id in exported}
    keys = {name: layout.style.key_columns(names[name], patient_of(table[name]) or names[name]) for name in exported}
    titles = list(
        dict.fromkeys([*layout.style.key_columns("", ""), *(title for row in table.values() for title in row)])
    )
    rows = ([(table[name] | keys[name]).get(title, "") for title in titles] for name in exported)
    write_table(to / "dataset.csv", titles, rows)
    left_out = [(name, outcomes[name].reason, outcomes[name].remedy) for name in ids if name not in table]
    write_table(to / "left_out.csv", ["slide_id", "reason", "remedy"], left_out)
    warnings = [*patient_warnings(table), *export_vectors(cohort, folder, {name: names[name] for name in exported}, to)]
    if encoder.endswith("_wsi_features"):
        warnings.append(f"In {format_name.upper()}, {folder.name} means other features, so these are called {encoder}.")
    return Export(root, len(exported), left_out, warnings)


def _run(units: list[OneStepUnit], work: Path, advance: Callable[[int, int], None]) -> dict[str, Outcome]:
    outcomes: dict[str, Outcome] = {}

    def collect(event: Event) -> None:
        if isinstance(event, Outcome):
            outcomes[event.id] = event
            advance(len(outcomes), len(units))

    stop, threads = threading.Event(), min(usable_cores(), _MAX_THREADS)
    loop: Loop[OneStepUnit, Output] = Loop(Claims(work / "claims", Runtime.lease_seconds), None, collect, stop)
    loop.run(units, [Output(WorkFolder("export", work, work / "files"))], lambda: Pool(threads, collect, stop))
    if not live_claims(work / "claims"):
        shutil.rmtree(work, ignore_errors=True)
    return outcomes


class _SlideExport(OneStepUnit):
    weight = 0

    def __init__(self, layout: _Layout, slide_id: str, name: str) -> None:
        self.id = slide_id
        self._layout = layout
        self._name = name
        self._paths = layout.paths(name)

    def finished(self, output: Output) -> Outcome | None:
        header = self._header()
        with suppress(Exception), open_h5(self._paths[0]) as h5:  # absent or damaged, it is written again
            is_current = h5[self._layout.style.dataset].attrs[STAMP_ATTRIBUTE] == self._stamp()
            if is_current and all(is_whole_pt(path) or read_header(path) for path in self._paths[1:]):
                return Outcome(self.id, output.name, "done", header.patches, skipped=True)
        return None

    def make(self, output: Output) -> Outcome:
        layout, stamp, header = self._layout, self._stamp(), self._header()
        with opened(layout.folder, self.id) as h5:
            coords, failed_coords = checked_coords(h5, header)
            slide = Exported(
                name=self._name,
                encoder=layout.encoder,
                shape=h5["features"].shape,
                blocks=checked_blocks(h5, header),
                coords=coords,
                measures=measures_of(layout.cohort.out, self.id, header, failed_coords),
                attributes=header.attributes,
                overlap=layout.overlap,
                stamp=stamp,
                staging=output.folder.unfinished(self.id),
            )
            layout.style.write(slide, self._paths)
        return Outcome(self.id, output.name, "done", header.patches)

    def _header(self) -> Header:
        found = self._layout.cohort.standing(self._layout.folder, self.id)
        if (outcome := found.outcome).state != "done" or found.header is None:
            raise UnitError(f"{outcome.state}: {outcome.reason}".strip(": "), outcome.remedy)
        return found.header

    def _stamp(self) -> str:
        paths = self._layout.folder.h5(self.id), self._layout.cohort.out.bag(self.id)
        return digest([last_seen(path.stat()) for path in paths if path.exists()])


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
