"""A slide as a unit for the engine."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from wsi_features.encoders.preprocessing import Picture, resample
from wsi_features.engine.events import Emit, Note, Outcome
from wsi_features.engine.units import Empty, Target
from wsi_features.errors import UnitError
from wsi_features.job import Job
from wsi_features.slides.bags import Bag, bag_files, read_bag
from wsi_features.slides.entries import Entry
from wsi_features.slides.finding import slide_files, slide_fingerprint
from wsi_features.slides.patches import PatchSource, SlidePatches, StoredPatches
from wsi_features.slides.readers import open_slide
from wsi_features.slides.resolution import resolution_of
from wsi_features.slides.tiling import plan_scale
from wsi_features.sources.slide_bags import WHOLE_FILE_BYTES, Tiler, require_same_rows
from wsi_features.store.feature_files import Header, Placement, pt_matches, read_header, write_h5, write_pt
from wsi_features.store.files import digest, fingerprint, publish, storing
from wsi_features.store.folder import EncoderFolder
from wsi_features.store.parts import Rows

NO_TISSUE = "No tissue was found, or less than --min-tissue of any patch."
_REDO = "Choose another output folder, or replace it with --overwrite."


@dataclass(frozen=True)
class SlideRun:
    """What the slides of one run share."""

    job: Job
    tiler: Tiler
    emit: Emit
    note_scale: Callable[[str, float], None]  # a slide, and its patches' side in µm
    new_list: bool = False  # then every slide is looked at first; a worker that joins or resumes need not


class SlideUnit:
    def __init__(self, entry: Entry, run: SlideRun) -> None:
        self.id = entry.id
        self.weight = _size(entry.bag or entry.slide)
        self._entry = entry
        self.run = run

    def settled(self, target: Target) -> Outcome | None:
        folder, path = target.folder, target.folder.h5(self.id)
        header = read_header(path) if path.exists() and not folder.fault(self.id).exists() else None
        if header is None or (self.run.job.redo and header.source.get("redo") != self.run.job.redo):
            return None
        if header.recipe is None:
            raise UnitError(f"{path} was made by another tool, so nothing says how, or that it is complete.", _REDO)
        if header.recipe != target.recipe and (changes := target.recipe.differences(header.recipe)):
            raise UnitError(f"{path} was made with another recipe: {'; '.join(changes)}.", _REDO)
        self._require_same_source(header, path)
        if not pt_matches(folder.pt(self.id), header) and not _derive_pt(folder, self.id, header):
            return None
        return Outcome(self.id, target.name, "done", header.patches, header.lost, skipped=True)

    def vet(self) -> None:
        entry = self._entry
        if entry.problem:
            raise entry.problem
        if entry.bag is None:
            path = entry.required_slide()
            if self.run.new_list and not self.run.tiler.out.bag(self.id).exists():
                with open_slide(path) as slide:
                    plan_scale(slide.info, resolution_of(slide.info, entry.mpp).required(), self.run.tiler.tiling)

    def use_copy(self, copy: Callable[[list[Path]], Path]) -> None:
        if self._entry.slide and (files := slide_files(self._entry.slide)):
            self._entry = replace(self._entry, slide=copy(files))

    def open(self) -> SlideItems:
        bag = self.bag()
        run, entry = self.run, self._entry
        require_same_rows(run.tiler.out, self.id, bag, run.tiler.redone)
        if not len(bag.coords):
            self._remove_redone_features()
            raise Empty("Its bag has no patches." if entry.bag else NO_TISSUE)
        return self.items(bag)

    def items(self, bag: Bag) -> SlideItems:
        run, entry = self.run, self._entry
        identity = {"bag": bag.digest, "bag_origin": self._bag_origin()}
        if entry.bag and bag.pixels:
            if not bag.has_coords:
                run.emit(Note("Bags of pixels without coords get the coordinates (-1, -1).", warning=True))
            return SlideItems(self, StoredPatches(entry.bag), bag, identity, {"patch_size_level0": bag.footprint})
        with ExitStack() as cleanup:
            slide = cleanup.enter_context(open_slide(entry.required_slide(), run.job.patches.fast_pixels))
            grid = bag.grid(slide.info.levels)
            patches = SlidePatches(slide, grid, run.job.patches.transparent, run.job.patches.icc)
            attributes: dict[str, Any] = {"patch_size_level0": grid.footprint, "icc_applied": bool(patches.to_srgb)}
            attributes |= {"level0_width": slide.info.levels[0].width, "level0_height": slide.info.levels[0].height}
            attributes["scanner"] = slide.info.device
            if slide_mpp := resolution_of(slide.info, entry.mpp).mpp:
                microns = slide_mpp * slide.info.levels[grid.level].downsample * grid.read_size
                attributes |= {"mpp": microns / grid.size, "level0_mpp": slide_mpp}
                run.note_scale(self.id, microns)
            cleanup.pop_all()
        return SlideItems(self, patches, bag, identity | {"slide": self._slide_fingerprint}, attributes)

    def bag(self) -> Bag:
        entry, tiler = self._entry, self.run.tiler
        if entry.problem:
            raise entry.problem
        if entry.bag:
            return read_bag(entry.bag)
        return tiler.existing(entry, self._slide_fingerprint) or tiler.make(entry, self._slide_fingerprint)

    @cached_property
    def _slide_fingerprint(self) -> str:
        return slide_fingerprint(self._entry.required_slide())

    def _bag_origin(self) -> str:
        """A shortcut to knowing that the bag is unchanged: CLAM's are slow to read, and ours slower to make."""
        if self._entry.problem:
            raise self._entry.problem
        if path := self._entry.bag:
            return digest(
                [fingerprint(file, whole_below=WHOLE_FILE_BYTES) for file in bag_files(path) if file.exists()]
            )
        return digest(self.run.tiler.inputs(self._entry, self._slide_fingerprint))

    def _require_same_source(self, header: Header, path: Path) -> None:
        if "slide" in header.source:
            if self._entry.slide is None:  # people delete slides that are done, to make room for the next
                self.run.emit(Note("Some finished slides are gone; their features are kept unchecked.", warning=True))
                return
            if header.source["slide"] != self._slide_fingerprint:
                raise UnitError(f"{path} was made from another slide than {self._entry.slide}.", _REDO)
        has_bag = self._entry.bag or self.run.tiler.out.bag(self.id).exists()
        known_unchanged = header.source["bag_origin"] == self._bag_origin() and has_bag
        if not known_unchanged and header.source["bag"] != self.bag().digest:
            raise UnitError(f"{path} was made from another bag: its coordinates or its patch size differ.", _REDO)

    def _remove_redone_features(self) -> None:
        for folder in self.run.tiler.out.encoders():
            if folder.name in self.run.tiler.redone:
                _remove(folder, self.id)


class SlideItems:
    """Positions count along the reading order; the bag's order is restored when the file is written."""

    def __init__(
        self, unit: SlideUnit, patches: PatchSource, bag: Bag, identity: dict[str, str], attributes: dict[str, Any]
    ) -> None:
        self._unit = unit
        self._patches = patches
        self._coords = bag.coords
        self.identity = identity
        self.count = len(bag.coords)
        downsample = clam.downsample if (clam := unit.run.job.clam) else 1
        self.shape = (max(1, patches.shape[0] // downsample), max(1, patches.shape[1] // downsample))
        self._attributes = attributes | {"patch_size": self.shape[1]}
        if "mpp" in attributes:
            self._attributes["mpp"] *= patches.shape[1] / self.shape[1]

    @property
    def positions(self) -> np.ndarray:
        """Of each row of the bag."""
        return np.argsort(self._patches.order)

    def start_at(self, position: int) -> None:
        self._patches.expect(self._patches.order[position:])

    def load(self, position: int) -> Picture:
        picture = self._patches.read(int(self._patches.order[position]))
        if picture.shape == self.shape:
            return picture
        return Picture(resample(picture.pixels, self.shape, "bicubic"), self.shape)  # CLAM's --custom_downsample

    def finish(self, target: Target, rows: Rows) -> Outcome:
        unit, folder, redo = self._unit, target.folder, self._unit.run.job.redo
        path = folder.h5(unit.id)
        existed = path.exists()  # one that appears from now on is another worker's, and stays
        if (outcome := unit.settled(target)) is None:
            positions = self.positions
            kept = np.isin(positions, rows.positions)
            placement = Placement(positions[kept], self._coords[kept], self._coords[~kept], self._attributes)

            def write(file: BinaryIO) -> None:
                write_h5(file, rows, placement, target.recipe, self.identity | ({"redo": redo} if redo else {}))
                if existed or not path.exists():
                    folder.pt(unit.id).unlink(missing_ok=True)  # never an old .pt beside a new .h5

            publish(path, write, folder.unfinished(unit.id), replace=existed)
            folder.fault(unit.id).unlink(missing_ok=True)
            outcome = unit.settled(target)  # reads the file back, and derives the .pt from it
        if outcome is None:
            raise UnitError(f"{folder.h5(unit.id)} does not read back as it was written.", "Check the storage.")
        return replace(outcome, skipped=False)

    def close(self) -> None:
        self._patches.close()


def _derive_pt(folder: EncoderFolder, slide_id: str, header: Header) -> bool:
    """False, leaving neither file, if the `.h5`'s values no longer have the checksum that it records."""
    publish(folder.pt(slide_id), lambda file: write_pt(file, folder.h5(slide_id)), folder.unfinished(slide_id))
    if pt_matches(folder.pt(slide_id), header):
        return True
    if read_header(folder.h5(slide_id)) == header:
        _remove(folder, slide_id)
    return False


def _remove(folder: EncoderFolder, slide_id: str) -> None:
    with storing(folder.root):
        folder.pt(slide_id).unlink(missing_ok=True)
        folder.h5(slide_id).unlink(missing_ok=True)
        folder.fault(slide_id).unlink(missing_ok=True)


def _size(path: Path | None) -> int:
    with suppress(OSError):
        if path:
            return sum(file.stat().st_size for file in slide_files(path) or [path])
    return 0
