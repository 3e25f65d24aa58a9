"""Getting a slide its bag, as a step of extraction or as a unit of its own."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from wsi_features.base.errors import RemoteError, UnitError
from wsi_features.base.remote.address import Address
from wsi_features.engine.events import Emit, Note, Outcome
from wsi_features.engine.pool import OneStepUnit
from wsi_features.engine.units import Copy, Empty, Output
from wsi_features.extraction.bag_files import NewBag
from wsi_features.extraction.precut_tiles import given_bag
from wsi_features.extraction.segmenters import TissueFinder
from wsi_features.extraction.status import REDO_CHANGED, SlideInputs
from wsi_features.slides.bags.dialects import Bag
from wsi_features.slides.doubts import scale_doubt
from wsi_features.slides.lists.entry import Entry
from wsi_features.slides.readers import open_slide
from wsi_features.slides.readers.resolution import resolution_of
from wsi_features.slides.readers.storage.files import is_read_by_ranges, slide_files
from wsi_features.slides.tissue.tiling import Tiling, plan_scale
from wsi_features.store.feature_files import read_header
from wsi_features.store.files import refresh
from wsi_features.store.folder import OutputFolder

NO_TISSUE = "No tissue was found, or less than --min-tissue of any patch."


@dataclass(frozen=True)
class BagRules:
    """What the slides of one run share in getting their bags."""

    out: OutputFolder
    tiling: Tiling | None
    emit: Emit
    finder: TissueFinder
    overwrite: bool = False
    redo_changed: bool = False
    encoders: Collection[str] = ()  # those that this run embeds with
    copies_local: bool = False  # slides on a disk go to scratch too
    new_list: bool = False  # then every slide is looked at first; a worker that joins or resumes need not


class SlideBag(OneStepUnit):
    """One slide's bag: the one that was given, the one that an earlier run made, or a new one.

    It is the unit of `tile`. In `extract`, each slide's unit has one.
    """

    def __init__(self, entry: Entry, rules: BagRules) -> None:
        self.id = entry.id
        self.entry = entry
        self.rules = rules
        self.copy: Path | None = None  # of the slide, on scratch
        self._new: NewBag | None = None

    @cached_property
    def weight(self) -> int:
        try:
            if self.entry.tiles:
                return len(self.entry.tiles.names())
            path = self.entry.bag or self.entry.required_slide()
            return sum(file.stat().st_size for file in slide_files(path) or [path])
        except (OSError, UnitError):
            return 0

    def inputs(self) -> SlideInputs:
        return SlideInputs(self.rules.out, self.entry, self.rules.tiling)

    def warn(self, text: str) -> None:
        self.rules.emit(Note(text, warning=True, about=self.entry.id))

    def check_slide(self) -> None:
        """Raise UnitError if it is quick to see that the slide cannot get a bag."""
        entry = self.entry
        rules = self.rules
        entry.require_valid()
        if entry.bag or not rules.tiling or self._bag_of_deleted_slide(self.inputs()):
            return
        path = entry.required_slide()
        if rules.new_list and isinstance(path, Path) and not rules.out.bag(entry.id).exists():
            with open_slide(path, scene=entry.scene) as slide:
                scale_doubt(entry, slide.info)
                slide_mpp = resolution_of(slide.info, entry.mpp).required()
                plan_scale(slide.info, slide_mpp, rules.tiling)

    @cached_property
    def needs_copy(self) -> bool:
        slide = self.entry.slide
        with suppress(RemoteError):  # opening it says why
            return isinstance(slide, Address) and not is_read_by_ranges(slide)
        return False

    def use_copy(self, copy: Copy) -> None:
        slide = self.entry.slide
        local_files = slide_files(slide) if isinstance(slide, Path) and self.rules.copies_local else None
        if local_files:
            self.copy = copy(local_files)
        elif slide and self.needs_copy:
            with suppress(OSError, RemoteError):
                self.copy = copy(slide_files(slide) or [slide])

    def finished(self, output: Output) -> Outcome | None:
        if self.entry.bag is None and self.entry.slide is None:
            self.check_slide()
        bag = self.existing(self.inputs())
        if bag is None:
            return None
        return Outcome(self.id, output.name, "done", _patch_count(bag), skipped=True)

    def make(self, output: Output) -> Outcome:
        bag = self.get(self.inputs())
        for text in bag.doubt.splitlines():
            self.warn(text)
        return Outcome(self.id, output.name, "done", _patch_count(bag))

    def repair(self, output: Output) -> None:
        """Only notice the bags that other hosts have written: a damaged one is tiled again."""
        out = self.rules.out
        refresh(out.root, out.bag(self.entry.id).parent, out.contours(self.entry.id).parent)

    def existing(self, inputs: SlideInputs) -> Bag | None:
        """Return the existing bag, without tiling or writing."""
        self.entry.require_valid()
        if self.entry.bag:
            return given_bag(self.entry)
        bag = self._bag_of_deleted_slide(inputs)
        if bag:
            return bag
        if inputs.own_bag is None or self.rules.overwrite:
            return None
        inputs.own_bag.require_ours()
        bag = inputs.own_bag.current(inputs.fingerprint)
        if bag is None or inputs.own_bag.may_be_misplaced():
            return None
        return bag

    def get(self, inputs: SlideInputs, *, retile: bool = False) -> Bag:
        """Return the bag, for the holder of the claim. The features of all encoders must line up with it."""
        bag = None if retile and inputs.own_bag else self.existing(inputs)
        if bag:
            self._check_against_features(bag)
            return bag
        self._check_against_features(self._tiled(inputs).bag)
        return self._save(inputs)

    def restore(self, inputs: SlideInputs, wanted: str) -> None:
        """Tile again, and keep the bag if it has this digest."""
        if inputs.own_bag:
            inputs.own_bag.require_ours()
        if self._tiled(inputs).bag.digest == wanted:
            self._save(inputs)

    def drop_unsaved(self) -> None:
        """Drop a bag that was tiled but not saved, since it keeps the slide's overview in memory."""
        self._new = None

    def _tiled(self, inputs: SlideInputs) -> NewBag:
        assert inputs.own_bag
        if self._new is None:
            self._new = inputs.own_bag.make(self.rules.finder, self.copy)
        return self._new

    def _save(self, inputs: SlideInputs) -> Bag:
        assert inputs.own_bag
        new = self._tiled(inputs)
        self._new = None
        return inputs.own_bag.save(new)

    def _bag_of_deleted_slide(self, inputs: SlideInputs) -> Bag | None:
        """Return the empty bag of a slide that has gone, since such a slide stays empty."""
        if not inputs.own_bag or inputs.has_slide:
            return None
        bag = inputs.own_bag.stored
        return bag if bag and not len(bag.coords) else None

    def _check_against_features(self, bag: Bag) -> None:
        """Refuse a bag that some encoder's features were not made from, or with --redo-changed mark those faulty."""
        rules = self.rules
        slide_id = self.entry.id
        for folder in rules.out.encoders():
            is_redone = folder.name in rules.encoders and (rules.overwrite or rules.redo_changed)
            if is_redone or folder.fault(slide_id).exists():
                continue
            header = read_header(folder.h5(slide_id))
            if not header or not header.recipe or header.source["bag"] == bag.digest:
                continue
            if not rules.redo_changed:
                self.drop_unsaved()
                raise UnitError(
                    f"{folder.h5(slide_id)} was made from another bag: the grid, mask, mpp or slide differs.",
                    REDO_CHANGED,
                )
            folder.mark_faulty(slide_id, "Its bag has been replaced since, so its rows no longer line up.")
            text = f"Some slides have new bags, which outdates their {folder.name} features. Run {folder.name} again."
            rules.emit(Note(text, warning=True))


def _patch_count(bag: Bag) -> int:
    if not len(bag.coords):
        raise Empty(bag.why_empty or NO_TISSUE)
    return len(bag.coords)
