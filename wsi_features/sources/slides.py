"""A slide as a unit for the engine."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from wsi_features.encoders.preprocessing import Picture
from wsi_features.engine.events import Emit, Note, Outcome
from wsi_features.engine.gathering import Gathering
from wsi_features.engine.units import Empty, Target
from wsi_features.errors import ItemError, UnitError
from wsi_features.job import Job
from wsi_features.slides.bags import Bag, bag_files, read_bag
from wsi_features.slides.entries import Entry
from wsi_features.slides.finding import slide_files, slide_fingerprint
from wsi_features.slides.readers import open_slide
from wsi_features.slides.resolution import resolution_of
from wsi_features.slides.tiling import plan_scale
from wsi_features.sources.bag_pixels import BagPixels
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
        identity = {"bag": bag.digest, "bag_origin": self._bag_origin()}
        if not bag.pixels:
            identity["slide"] = self._slide_fingerprint
        elif not bag.has_coords:
            run.emit(Note("Bags of pixels without coords get the coordinates (-1, -1).", warning=True))
        items = SlideItems(self, entry, bag, identity)
        if items.microns:
            run.note_scale(self.id, items.microns)
        return items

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


class SlideItems(BagPixels):
    """The bag's order is restored when the file is written."""

    def __init__(self, unit: SlideUnit, entry: Entry, bag: Bag, identity: dict[str, str]) -> None:
        job = unit.run.job
        super().__init__(entry, bag, job.patches, job.clam.downsample if job.clam else 1)
        self.unit, self.identity = unit, identity
        self.first_loss = ""
        self._coords = bag.coords

    def sink(self, target: Target) -> _BagSink:
        return _BagSink(self, target)

    def load(self, position: int) -> Picture:
        try:
            return super().load(position)
        except ItemError as error:
            self.first_loss = self.first_loss or error.cause
            raise

    def publish(self, target: Target, rows: Rows) -> Outcome:
        unit, folder, redo = self.unit, target.folder, self.unit.run.job.redo
        path = folder.h5(unit.id)
        existed = path.exists()  # one that appears from now on is another worker's, and stays
        if (outcome := unit.settled(target)) is None:
            positions = self.positions
            kept = np.isin(positions, rows.positions)
            placement = Placement(positions[kept], self._coords[kept], self._coords[~kept], self.attributes)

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


class _BagSink(Gathering):
    def __init__(self, items: SlideItems, target: Target) -> None:
        super().__init__(target, items.unit.id, items.identity, items.count)
        self._items = items

    def append(self, stop: int, positions: np.ndarray, rows: np.ndarray) -> None:
        super().append(stop, positions, rows)
        items, lost = self._items, self.covered - self.kept
        if lost > items.unit.run.job.max_bad_patches * items.count + 1e-9 or lost == items.count:
            self.target.folder.clear_unfinished(items.unit.id)  # so that the next run reads those patches again
            raise UnitError(
                f"At least {lost:,} of {items.count:,} patches cannot be read. {items.first_loss}".strip(),
                "Copy the file again, or raise --max-bad-patches to leave them out.",
            )

    def finish(self) -> Outcome:
        return self._items.publish(self.target, self.rows())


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
