"""A slide as a unit for the engine."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from wsi_features.base.errors import RemoteError, UnitError, printable
from wsi_features.engine.batches.gathering import Gathering
from wsi_features.engine.batches.items import EncoderOutput, Sink, UnitOfItems
from wsi_features.engine.events import Note, Outcome
from wsi_features.engine.units import Copy, Empty
from wsi_features.extraction.bag_pixels import BagPixels, Opener, open_for_bag
from wsi_features.extraction.portions import Portion, SinkOfSome
from wsi_features.extraction.precut_tiles import TileWatch
from wsi_features.extraction.slide_bag import NO_TISSUE, SlideBag
from wsi_features.extraction.status import FileState, SlideInputs, SlideStatus
from wsi_features.slides.bags.dialects import Bag
from wsi_features.slides.doubts import doubts_about
from wsi_features.slides.lists.entry import Entry
from wsi_features.slides.readers import open_slide
from wsi_features.store.feature_files import Header, Placement, pt_matches, read_header, write_h5, write_pt
from wsi_features.store.files import publish, refresh, storing, write_text
from wsi_features.store.folder import EncoderFolder
from wsi_features.store.identity import InputWatch, digest
from wsi_features.store.parts import Parts

if TYPE_CHECKING:
    from wsi_features.extraction.source import SlideSource

_DECIDING_PIXELS = ("bag", "slide", "colours", "stain")


class SlideUnit(UnitOfItems):
    """One slide on one grid, to be embedded. `source` has what the slides of the run share."""

    def __init__(self, entry: Entry, source: SlideSource) -> None:
        self.id = entry.id
        self.source = source
        self.entry = entry
        self._bag = SlideBag(entry, source.rules)
        self._has_retiled = False
        self._has_better_copy = False
        self._before_copy: InputWatch | None = None

    @cached_property
    def weight(self) -> int:
        return self._bag.weight

    @cached_property
    def needs_copy(self) -> bool:
        return self._bag.needs_copy

    def known(self, output: EncoderOutput) -> Outcome | None:
        status = self.source.status_index(output).known(self.entry)
        if status:
            with suppress(UnitError):  # `finished` raises it again
                return self._outcome(status, output)
        return None

    def finished(self, output: EncoderOutput) -> Outcome | None:
        return self._outcome(self._status(output), output)

    def finished_as_seen(self, output: EncoderOutput, seen: str) -> Outcome | None:
        """Do as `finished` does, straight after a watch has found the inputs to be as they were `seen`."""
        return self._outcome(self.status_as_seen(output, seen), output)

    def status_as_seen(self, output: EncoderOutput, seen: str) -> SlideStatus:
        entry = self.entry
        if entry.tiles:  # a later change is noticed by the next run, since the features record what was seen
            entry = replace(entry, tiles=replace(entry.tiles, just_seen=seen))
        return self.source.status_index(output).of(entry)

    def _status(self, output: EncoderOutput) -> SlideStatus:
        return self.source.status_index(output).of(self.entry)

    def _outcome(self, status: SlideStatus, output: EncoderOutput) -> Outcome | None:
        """Return the outcome of a finished slide, or None if there is work to do. Raise if this run may not do it."""
        if self._is_replaced(status, output) or replace(status, wanted=output.sample).is_short:
            return None
        if status.lacks_slide:
            why = self.entry.no_slide
            text = f"cannot be reached. {why.remedy} Their" if isinstance(why, RemoteError) else "are gone; their"
            self.source.rules.emit(Note(f"Some finished slides {text} features are kept unchecked.", warning=True))
        elif status.header and status.header.recipe:
            self.entry.require_valid()
        if status.lacks_bag and not self._has_retiled:
            return None
        if status.condition is FileState.DONE and status.header:
            done = replace(status, note=None, mark=None).outcome
            return replace(done, skipped=True)
        has_changed = status.condition in (FileState.CHANGED, FileState.MAYBE_CHANGED)
        if status.condition is FileState.BLOCKED or (has_changed and not self.source.rules.redo_changed):
            raise UnitError(status.reason, status.remedy)
        return None

    def smaller_sample(self, output: EncoderOutput, identity: Mapping[str, str]) -> Header | None:
        """Return the header of a sample that this run may build on, since it was made from the very same pixels."""
        status = replace(self._status(output), wanted=output.sample)
        if not status.header or not status.is_short or self._is_replaced(status, output):
            return None
        is_same = all(status.header.source.get(name) == identity.get(name) for name in _DECIDING_PIXELS)
        return status.header if is_same else None

    def precheck(self) -> None:
        self._bag.check_slide()

    def use_copy(self, copy: Copy) -> None:
        self._before_copy = self._bag.inputs().watch if isinstance(self.entry.slide, Path) else None
        self._bag.use_copy(copy)

    def repair(self, output: EncoderOutput) -> None:
        """Restore what needs no encoder: our own bag, and the `.pt`."""
        folder = output.folder
        self._bag.repair(output)
        refresh(folder.h5(self.id).parent, folder.pt(self.id).parent, folder.fault(self.id).parent)
        status = self._status(output)
        if status.header is None or self._is_replaced(status, output):
            return
        if status.lacks_bag and not self._has_retiled:
            self._has_retiled = True
            self.entry.require_valid()
            self._bag.restore(self._bag.inputs(), status.header.source["bag"])
            if not self.source.rules.redo_changed:
                self._bag.drop_unsaved()
            status = self._status(output)
        if status.has_better_copy:
            self._has_better_copy = True
        if status.condition is FileState.NO_PT and status.header:
            _derive_pt(folder, self.id, status.header)

    def open(self, opener: Opener = open_for_bag) -> SlideItems:
        entry = self.entry
        inputs = self._bag.inputs()
        watch = self._start_watch(inputs)
        bag = self._bag_with_patches(inputs)
        identity = self._identity(inputs, bag)
        if not entry.tiles and bag.pixels and entry.bag:
            watch = InputWatch([entry.bag])
        self._warn_of_missing_coords(bag)
        entry_to_read = replace(entry, slide=self._bag.copy or entry.slide)
        items = SlideItems(self, entry_to_read, bag, identity, watch or inputs.watch, opener)
        items.slide_seen = "" if bag.pixels else inputs.seen
        if entry.tiles:
            items.slide_seen = items.watch.seen
        if items.grave_doubt:
            items.close()
            raise items.grave_doubt
        doubts = self._warn_of_doubts(bag, items.warnings)
        if doubts:
            items.attributes["doubts"] = "\n".join(doubts)
        if items.microns:
            self.source.scales.note(self.id, items.microns)
        return items

    def _start_watch(self, inputs: SlideInputs) -> InputWatch | None:
        """Look at the slide or the tiles before they are read, so that a change meanwhile is noticed."""
        watch = self._before_copy
        if watch is None and inputs.has_slide:
            watch = inputs.watch
        if self.entry.tiles:
            watch = TileWatch(self.entry.tiles)
        return watch

    def _bag_with_patches(self, inputs: SlideInputs) -> Bag:
        """Get the bag, and raise Empty if it has no patches."""
        # What could not be read was taken for tissue, so a better copy of the slide may have other patches.
        bag = self._bag.get(inputs, retile=self._has_better_copy and self.source.rules.redo_changed)
        if len(bag.coords):
            return bag
        self._warn_of_empty_slide(inputs, bag)
        self._remove_redone_features()
        if self.entry.bag:
            raise Empty("Its bag has no patches.")
        raise Empty(bag.why_empty or NO_TISSUE)

    def _identity(self, inputs: SlideInputs, bag: Bag) -> dict[str, str]:
        """Return what the features will record of the inputs that they were made from."""
        entry = self.entry
        identity = {"bag": bag.digest, "bag_origin": inputs.bag_origin("" if entry.bag else inputs.fingerprint)}
        if entry.tiles:
            identity["bag_origin"] = bag.pixels or ""
        elif not (bag.pixels and entry.bag):
            identity["slide"] = inputs.fingerprint
        return identity

    def _warn_of_missing_coords(self, bag: Bag) -> None:
        if bag.has_coords:
            return
        emit = self.source.rules.emit
        if self.entry.tiles:
            emit(Note("The names of some bags' tiles give no sure positions, so those bags get no maps."))
        elif bag.pixels and self.entry.bag:
            emit(Note("Bags of pixels without coords get the coordinates (-1, -1).", warning=True))

    def _is_replaced(self, status: SlideStatus, output: EncoderOutput) -> bool:
        """Whether this run redoes the slide, whatever its files hold."""
        header = status.header
        if output.redo:
            return header is None or header.source.get("redo") != output.redo or status.mark is not None
        is_another_tools = header is not None and header.recipe is None
        return status.mark is not None and not is_another_tools

    def _warn_of_doubts(self, bag: Bag, about_slide: Iterable[str]) -> list[str]:
        """Warn of the bag's doubts and of those about the slide, and return each once."""
        texts = bag.doubt.splitlines() + [printable(text) for text in about_slide]
        doubts = list(dict.fromkeys(texts))
        for text in doubts:
            self._bag.warn(text)
        return doubts

    def _warn_of_empty_slide(self, inputs: SlideInputs, bag: Bag) -> None:
        # The tissue may be in another scene, or in colours that we do not take for it.
        if inputs.own_bag and inputs.has_slide:
            with open_slide(self._bag.copy or self.entry.required_slide(), scene=self.entry.scene) as slide:
                self._warn_of_doubts(bag, doubts_about(self.entry, slide, None))

    def _remove_redone_features(self) -> None:
        rules = self.source.rules
        for folder in rules.out.encoders():
            if folder.name not in rules.encoders:
                continue
            header = read_header(folder.h5(self.id))
            is_ours = header is not None and header.recipe is not None
            is_damaged = header is None and folder.h5(self.id).exists()
            if rules.overwrite or is_ours or is_damaged:
                _remove(folder, self.id)


class SlideItems(BagPixels):
    """An open slide's patches, in reading order. The bag's order is restored when the file is written."""

    unrelated = False
    slide_seen = ""

    def __init__(
        self, unit: SlideUnit, entry: Entry, bag: Bag, identity: dict[str, str], watch: InputWatch, opener: Opener
    ) -> None:
        source = unit.source
        preprocessings = [spec.preprocessing for spec in source.encoders]
        super().__init__(entry, bag, source.options.patches, source.downsample, preprocessings, opener)
        self.unit = unit
        self.watch = watch
        self.identity = dict(identity)
        if self.recoloured:  # an early release misread such a slide, so its parts must not be joined with ours
            self.identity["colours"] = "stream"
        if self.stain:
            self.identity["stain"] = digest(self.attributes["stain_fit"].tolist())
        self._coords = bag.coords
        self._tile_names = np.array(bag.tile_names, object)
        self._is_needed = np.zeros(self.count, bool)  # by position, whether any sink takes it

    @property
    def tops(self) -> np.ndarray:
        """Return the patches' tops, by position."""
        return self._coords[self._patches.order, 1]

    def sink(self, output: EncoderOutput) -> Sink:
        smaller = self.unit.smaller_sample(output, self.identity)
        portion = Portion(self._coords, self.positions, output.sample, output.folder.h5(self.unit.id), smaller)
        sink = SinkOfSome(_BagSink(self, output, portion), portion.to_embed)
        self._is_needed[list(sink.needed)] = True
        return sink

    def start_at(self, position: int) -> None:
        # A tile that is announced for a patch outside the sample would be fetched, and kept for a use that never comes.
        remaining = self._patches.order[position:]
        self._patches.expect(remaining[self._is_needed[position:]])

    def name(self, position: int) -> str:
        if len(self._tile_names):
            return f"the tile {self._tile_names[position]}"
        x, y = self._coords[self._patches.order[position]]
        return f"the patch at ({x}, {y})"

    def publish(self, output: EncoderOutput, portion: Portion, embedded: Parts) -> Outcome:
        """Write the feature files, unless another worker has finished them, and check that they read back."""
        path = output.folder.h5(self.unit.id)
        existed = path.exists()  # one that appears from now on is another worker's, and stays
        outcome = self.unit.finished(output) if existed else None
        if outcome is None:
            self._write_files(output, portion, embedded, existed)
            outcome = self.unit.finished_as_seen(output, self.watch.seen)
        if outcome is None:
            raise UnitError(f"{path} does not read back as it was written, or an input has changed.", "Run again.")
        return replace(outcome, skipped=False)

    def _write_files(self, output: EncoderOutput, portion: Portion, embedded: Parts, existed: bool) -> None:
        unit = self.unit
        folder = output.folder
        path = folder.h5(unit.id)
        rows = portion.rows(embedded)
        placement = self._placement(portion, rows.positions)
        source = dict(self.identity)
        if output.redo:
            source["redo"] = output.redo

        def write(file: BinaryIO) -> None:
            write_h5(file, rows, placement, output.recipe, source, self.slide_seen)
            if existed or not path.exists():
                folder.pt(unit.id).unlink(missing_ok=True)  # never an old .pt beside a new .h5

        publish(path, write, folder.unfinished(unit.id), replace=existed)
        folder.fault(unit.id).unlink(missing_ok=True)
        header = unit.status_as_seen(output, self.watch.seen).header
        if header and header.recipe and folder.keeps_pt:
            _derive_pt(folder, unit.id, header)

    def _placement(self, portion: Portion, with_rows: np.ndarray) -> Placement:
        positions = self.positions
        has_row = np.isin(positions[portion.bag_rows], with_rows)
        kept = portion.bag_rows[has_row]
        lost = portion.bag_rows[~has_row]
        placement = Placement(positions[kept], self._coords[kept], self._coords[lost], self.attributes)
        if len(self._tile_names):
            placement = replace(placement, tiles=self._tile_names[kept], failed_tiles=self._tile_names[lost])
        if portion.sample:
            attributes = self.attributes | {"sample": portion.sample, "bag_patches": self.count}
            placement = replace(placement, attributes=attributes, bag_rows=kept)
        return placement


class _BagSink(Gathering):
    """Saves a slide's rows for one encoder, and gives up when too many patches cannot be read."""

    def __init__(self, items: SlideItems, output: EncoderOutput, portion: Portion) -> None:
        self._items = items
        self._portion = portion
        identity = items.identity | portion.identity
        folder = output.folder.unfinished(items.unit.id)
        # Saved losses hold only for the very file that had them: a whole copy may have the same fingerprint.
        self._damage_mark = folder / f"damaged-{items.watch.seen}"
        super().__init__(output, items.unit.id, identity, len(portion.to_embed), items.watch)
        if self.covered > self.kept and not self._damage_mark.exists():
            output.confirm()
            with storing(folder):
                for part in folder.glob("*.part"):
                    part.unlink(missing_ok=True)
            # Begin again, now that no parts are left to resume from.
            super().__init__(output, items.unit.id, identity, len(portion.to_embed), items.watch)

    def seal(self) -> None:
        super().seal()
        if self.covered > self.kept and not self._damage_mark.exists():
            write_text(self._damage_mark, "", self._damage_mark.parent)

    def append(self, stop: int, positions: np.ndarray, rows: np.ndarray, losses: Mapping[int, str]) -> None:
        super().append(stop, positions, rows, losses)
        lost = self.covered - self.kept
        count = len(self._portion.bag_rows)
        allowed = self._items.unit.source.options.max_bad_patches * count
        if self._portion.sample:  # or one unlucky patch would fail a small sample of a slide that passes as a whole
            allowed = math.ceil(allowed - 1e-9)
        if lost > allowed + 1e-9 or lost == count:
            self.require_unchanged()
            raise self.give_up(
                f"At least {lost:,} of {count:,} patches cannot be read. {self.reason()}",
                "Copy the file again, or raise --max-bad-patches to leave them out.",
            )

    def finish(self) -> Outcome:
        self.require_unchanged()
        return self._items.publish(self.output, self._portion, self)


def _derive_pt(folder: EncoderFolder, slide_id: str, header: Header) -> None:
    """Derive the `.pt`, and leave neither file if the `.h5`'s values no longer have the checksum that it records."""
    publish(folder.pt(slide_id), lambda file: write_pt(file, folder.h5(slide_id)), folder.unfinished(slide_id))
    if not pt_matches(folder.pt(slide_id), header) and read_header(folder.h5(slide_id)) == header:
        _remove(folder, slide_id)


def _remove(folder: EncoderFolder, slide_id: str) -> None:
    with storing(folder.root):
        folder.pt(slide_id).unlink(missing_ok=True)
        folder.h5(slide_id).unlink(missing_ok=True)
        folder.fault(slide_id).unlink(missing_ok=True)
