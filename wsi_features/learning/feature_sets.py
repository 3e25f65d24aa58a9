"""The features that a model can be trained on: each encoder and grid of an output folder, or another tool's folder."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from wsi_features.cohort.stored import Cohort, grid_folders
from wsi_features.engine.events import label_of
from wsi_features.errors import RunError, UnitError, parsing
from wsi_features.slides.lists.entries import read_labels
from wsi_features.sources.slides.standing import Condition
from wsi_features.store.feature_files import Header, blocks
from wsi_features.store.feature_rows import row_blocks
from wsi_features.store.folder import EncoderFolder, OutputFolder
from wsi_features.store.hdf5 import attributes_of, open_h5

_DATASETS = ("features", "feats")
_LEAVE_OUT = "Make it again, or leave it out of the list."

Table = dict[str, dict[str, str]]  # by slide and title


@dataclass(frozen=True)
class FeatureFile:
    path: Path
    dataset: str
    count: int
    width: int
    dtype: str
    offset: int | None  # of the rows, if they lie in one piece
    header: Header | None = None  # if it is ours

    def blocks(self) -> Iterator[np.ndarray]:
        if self.header:
            yield from row_blocks(self.path, self.header)
            return
        with parsing(UnitError, f"{self.path} is damaged", _LEAVE_OUT), open_h5(self.path) as h5:
            values = h5[self.dataset]
            for block in (block for _, block in blocks(values)) if values.ndim == 2 else [values[:]]:
                yield block.reshape(-1, self.width).astype(np.float32, copy=False)

    def take(self, rows: np.ndarray) -> np.ndarray:
        """`rows` ascend."""
        if self.offset is not None:
            return np.asarray(self.mapped(0, self.count)[rows], np.float32)
        found, start = [], 0
        for block in self.blocks():
            found.append(block[rows[(start <= rows) & (rows < start + len(block))] - start])
            start += len(block)
        return np.concatenate(found)

    def mapped(self, start: int, stop: int) -> np.ndarray:
        """Those rows, if all lie in one piece. Their memory is let go with the array."""
        assert self.offset is not None
        offset = self.offset + start * self.width * np.dtype(self.dtype).itemsize
        return np.memmap(self.path, self.dtype, "c", offset, (stop - start, self.width))

    def coords(self) -> np.ndarray | None:
        with open_h5(self.path) as h5:
            return h5["coords"][:] if "coords" in h5 else None


@dataclass(frozen=True, eq=False)
class FeatureSet:
    name: str
    identity: dict[str, Any]  # our recipe, or as much as another tool's files say
    files: dict[str, FeatureFile]
    unfinished: dict[str, str]  # with the reasons; a slide that is in neither has no tissue
    cohort: Cohort | None = None
    folder: EncoderFolder | None = None
    scanners: dict[str, str] = field(default_factory=dict)


def open_features(
    root: Path, csv: Path | None, id_column: str | None, encoders: Collection[str], warnings: list[str]
) -> tuple[list[FeatureSet], Table]:
    """With the slides' labels. `encoders` chooses among the sets, if it names any."""
    if not root.is_dir():
        raise RunError(
            f"{root} is not a folder.", "Give the folder that was extract's --out, or a folder of .h5 files."
        )
    if (root / "recipe.json").exists() and OutputFolder(root.parent).lists.is_dir():  # one encoder's folder
        root, encoders = root.parent, encoders or [root.name]
    is_ours = OutputFolder(root).grids() or any(OutputFolder(root).encoders())
    sets, table = (_ours if is_ours else _foreign)(root, csv, id_column, encoders, warnings)
    for name in encoders:
        if not any(_is_named(item.name, [name]) for item in sets):
            raise RunError(f"{root} has no features called {name}.", "Check --encoder.")
    return sets, table


def _is_named(name: str, wanted: Collection[str]) -> bool:
    return not wanted or name in wanted or name.rpartition("/")[2] in wanted


def _ours(
    root: Path, csv: Path | None, id_column: str | None, encoders: Collection[str], warnings: list[str]
) -> tuple[list[FeatureSet], Table]:
    sets, table = [], Table()
    for grid, path in grid_folders(root).items():
        cohort = Cohort(path, csv, id_column)
        warnings += cohort.warnings
        for folder in cohort.encoder_folders():
            if not _is_named(name := label_of(grid, folder.name), encoders):
                continue
            if cohort.recipe(folder).pooling == "tokens":
                warnings.append(f"{name} holds token grids, and is left out.")
                continue
            table |= {slide_id: cohort.entry(slide_id).columns for slide_id in cohort.slide_ids(folder)}
            sets.append(our_set(name, cohort, folder))
    for item in sets:
        assert item.cohort and item.folder
        item.unfinished.update(dict.fromkeys(table.keys() - item.cohort.slide_ids(item.folder), "It was not run."))
    return sets, table


def our_set(name: str, cohort: Cohort, folder: EncoderFolder) -> FeatureSet:
    recipe = cohort.recipe(folder)
    found = FeatureSet(name, {"recipe": recipe.to_json()}, {}, {}, cohort, folder)
    for slide_id in cohort.slide_ids(folder):
        stands = cohort.standing(folder, slide_id)
        if (
            (header := stands.header)
            and stands.condition in (Condition.DONE, Condition.NO_PT)
            and not (stands.note or stands.mark)
        ):
            layout = header.patches, header.width, recipe.stored_dtype, header.offset
            found.files[slide_id] = FeatureFile(folder.h5(slide_id), "features", *layout, header)
            found.scanners[slide_id] = header.attributes.get("scanner", "")
        elif stands.outcome.state != "empty":
            found.unfinished[slide_id] = stands.outcome.reason or "It has no features yet."
    return found


def _foreign(
    root: Path, csv: Path | None, id_column: str | None, encoders: Collection[str], warnings: list[str]
) -> tuple[list[FeatureSet], Table]:
    by_folder: dict[Path, dict[str, Path]] = defaultdict(dict)
    for place, _, names in os.walk(root, followlinks=True):
        for name in sorted(name for name in names if name.endswith(".h5") and not name.startswith(".")):
            by_folder[Path(place)][name.removesuffix(".h5")] = Path(place, name)
    by_folder = {folder: paths for folder, paths in sorted(by_folder.items()) if _holds_features(list(paths.values()))}
    if not by_folder:
        raise RunError(
            f"{root} holds no .h5 files of features.", "Give the folder that was extract's --out, or another tool's."
        )
    if csv is None:
        raise RunError(f"{root} is not an output folder of ours, so it has no labels.", "Give them with --csv LIST.")
    known = {name + ending for paths in by_folder.values() for name in paths for ending in ("", ".h5")}
    table = {
        entry.id.removesuffix(".h5"): entry.columns for entry in read_labels(csv, id_column, known, warnings.append)
    }
    sets = []
    for folder, paths in by_folder.items():
        parts = [part for part in folder.relative_to(root).parts if part != "h5_files"]
        own = root.absolute().parent if root.name == "h5_files" else root.absolute()
        if _is_named(name := "/".join(parts) or own.resolve().name, encoders) and not paths.keys().isdisjoint(table):
            sets.append(_foreign_set(name, paths, table))
    if not sets and not encoders:
        raise RunError(f"{root} has none of the slides of {csv}, such as {next(iter(table))}.h5.", "Check the list.")
    return sets, table


def _holds_features(paths: list[Path]) -> bool:
    for path in paths[:10]:
        with suppress(Exception), open_h5(path) as h5:  # a damaged one is named later
            return any(name in h5 for name in _DATASETS) and "ids" not in h5
    return False


def _foreign_set(name: str, paths: dict[str, Path], table: Table) -> FeatureSet:
    found = FeatureSet(name, {}, {}, {slide_id: "It has no .h5 file." for slide_id in table if slide_id not in paths})
    for slide_id, path in ((slide_id, paths[slide_id]) for slide_id in table if slide_id in paths):
        try:
            with parsing(UnitError, f"{path} is damaged", _LEAVE_OUT), open_h5(path) as h5:
                values = h5[dataset := next((name for name in _DATASETS if name in h5), _DATASETS[0])]
                if values.size != (count := ([1, *values.shape])[-2]) * (width := values.shape[-1]):
                    raise ValueError(f"its features have the shape {values.shape}, not (N, D)")
                stated = attributes_of(h5, ["extractor"]) | attributes_of(values, ["encoder"])
                file = FeatureFile(path, dataset, count, width, values.dtype.str, values.id.get_offset())
        except UnitError as error:
            found.unfinished[slide_id] = error.cause
            continue
        identity = {"width": width} | ({"extractor": str(next(iter(stated.values())))} if stated else {})
        if count and found.identity not in ({}, identity):
            raise RunError(
                f"{path} has other features than the files beside it: {identity}, not {found.identity}.", _LEAVE_OUT
            )
        if count:
            found.identity.update(identity)
            found.files[slide_id] = file
    return found
