"""The status of a slide's features for one encoder. Every command asks `slide_status`, which only reads."""

import math
import os
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from wsi_features.base.errors import UnitError
from wsi_features.engine.events import Outcome
from wsi_features.engine.notes import read_note
from wsi_features.extraction import older_bags
from wsi_features.extraction.bag_files import WHOLE_FILE_BYTES, NativeBag
from wsi_features.extraction.damage import any_reads
from wsi_features.extraction.precut_tiles import tiles_digest
from wsi_features.slides.bags.dialects import Bag, bag_files, read_bag
from wsi_features.slides.doubts import VOUCHED_FOR
from wsi_features.slides.lists.entry import Entry
from wsi_features.slides.lists.vouching import VOUCHED, is_unvouched
from wsi_features.slides.readers import open_slide
from wsi_features.slides.readers.resolution import PLAUSIBLE_MPP
from wsi_features.slides.readers.storage.files import identifying_files, is_present, slide_fingerprint
from wsi_features.slides.tissue.tiling import Tiling
from wsi_features.store.feature_files import Header, is_another_tools_pt, pt_matches, read_header
from wsi_features.store.files import read_json
from wsi_features.store.folder import EncoderFolder, OutputFolder
from wsi_features.store.gone import retry_if_stale
from wsi_features.store.hdf5 import open_h5
from wsi_features.store.identity import InputWatch, digest, fingerprint
from wsi_features.store.recipe import Recipe

RERUN = "Run the same extract command again."
REDO_CHANGED = "Add --redo-changed to redo only such slides (--overwrite redoes all), or choose another output folder."
_FROM_DAMAGED = "from a damaged copy, and what could not be read then can be read now"
_OVERWRITE = "Choose another output folder, or replace it with --overwrite."


class FileState(Enum):
    """The condition of a slide's feature files."""

    DONE = auto()
    NO_PT = auto()  # the .h5 is right, and the .pt can be derived from it
    ABSENT = auto()
    DAMAGED = auto()
    CHANGED = auto()  # they were made from other inputs
    MAYBE_CHANGED = auto()  # only tiling again tells whether the new mask or mpp gives other patches
    BLOCKED = auto()  # they are not ours, or of another recipe, or cannot be read


_PENDING = (FileState.NO_PT, FileState.ABSENT, FileState.DAMAGED)


@dataclass(frozen=True)
class Mark:
    """A record that features are faulty, left by `verify` or by a run that has replaced the slide's bag."""

    reason: str
    recomputed: bool


@dataclass(frozen=True)
class SlideStatus:
    """Whether a slide is finished, and if not, why.

    `condition` is what the files show. `note` is what the last run said, which a new run does not heed.
    """

    slide_id: str
    encoder: str
    condition: FileState
    reason: str = ""
    remedy: str = ""
    header: Header | None = None
    lacks_bag: bool = False  # our own bag has gone, or is another one, though the features are right
    note: Outcome | None = None
    mark: Mark | None = None
    lacks_slide: bool = False  # it has features, but has gone and so was not compared with them
    has_better_copy: bool = False  # patches that its features lack can be read now
    wanted: int | None = 0  # how many patches it should have, where that is asked; None is all

    @property
    def is_short(self) -> bool:
        """Whether it holds a sound sample, but a smaller one than is wanted."""
        if not (self.header and self.header.sample) or self.condition not in (FileState.DONE, FileState.NO_PT):
            return False
        return self.wanted is None or self.header.sample < self.wanted

    @property
    def is_usable(self) -> bool:
        """Whether its features may be read. Every reader goes by this."""
        return self.condition in (FileState.DONE, FileState.NO_PT) and not (self.note or self.mark)

    @property
    def outcome(self) -> Outcome:
        if self.note:
            return self.note
        if self.mark:
            return Outcome(self.slide_id, self.encoder, "pending", reason=self.mark.reason, remedy=RERUN)
        if self.header and (self.is_short or self.condition is FileState.DONE):
            return self._with_features(self.header)
        if self.condition in _PENDING:
            return Outcome(self.slide_id, self.encoder, "pending", reason=self.reason, remedy=self.remedy)
        return Outcome(self.slide_id, self.encoder, "failed", reason=self.reason, remedy=self.remedy)

    def _with_features(self, header: Header) -> Outcome:
        done = Outcome(self.slide_id, self.encoder, "done", header.patches, header.lost, doubts=header.doubts)
        done = replace(done, sample_of=header.attributes.get("bag_patches"))
        if not self.is_short:
            return done
        reason = f"It has only a sample of {header.sample:,} patches so far."
        remedy = f"Run extract with --sample {self.wanted or 'all'}."
        return replace(done, state="pending", reason=reason, remedy=remedy)


class _Change(NamedTuple):
    """How a slide's inputs differ from those that its features were made from."""

    condition: FileState
    made: str  # it completes "The file was made ..."


class SlideInputs:
    """A slide's files as they are now. One that has gone cannot be compared, and so changes nothing.

    With `thorough`, a slide is read even if its size and times are those that the features record.
    """

    def __init__(self, out: OutputFolder, entry: Entry, tiling: Tiling | None, *, thorough: bool = False) -> None:
        self.thorough = thorough
        self.entry = entry
        self.own_bag = NativeBag(out, entry, tiling) if tiling and not entry.bag else None

    @cached_property
    def has_slide(self) -> bool:
        return self.entry.slide is not None and is_present(self.entry.slide)

    @cached_property
    def watch(self) -> InputWatch:
        return InputWatch(identifying_files(self.entry.required_slide()))

    @property
    def seen(self) -> str:
        return digest([self.watch.seen, self.entry.scene or 1])

    @cached_property
    def fingerprint(self) -> str:
        return slide_fingerprint(self.entry.required_slide(), self.entry.scene)

    def bag_origin(self, slide: str) -> str:
        """Digest the bag's files, or the inputs of our own bag. `slide` is the slide's fingerprint.

        It shows quickly that a bag is unchanged: CLAM's are slow to read, and ours slower to make.
        """
        if self.own_bag:
            return digest(self.own_bag.inputs(slide))
        files = bag_files(self.entry.bag) if self.entry.bag and not self.entry.tiles else []
        return digest([fingerprint(file, whole_below=WHOLE_FILE_BYTES) for file in files if file.exists()])

    def can_compare_bag(self) -> bool:
        """Whether the bag, or all that our own is made from, is there to compare with the features."""
        if self.own_bag:
            paths = [self.entry.mask, self.entry.annotations]
        elif self.entry.bag:
            paths = [self.entry.bag]
        else:
            return False
        return all(os.path.isfile(path) for path in paths if path)  # noqa: PTH113  False for a name too long


def tiling_of(recipe: Recipe) -> Tiling | None:
    grid = recipe.patches.get("grid")
    return Tiling.from_settings(grid) if grid else None


def slide_status(
    folder: EncoderFolder, recipe: Recipe, inputs: SlideInputs, just_read: Header | None = None
) -> SlideStatus:
    """Judge a slide's files. `just_read` is the header of its `.h5`, if the caller has that already."""
    slide_id = inputs.entry.id
    note = read_note(folder, slide_id)
    mark = _read_mark(folder, slide_id)
    try:
        status = retry_if_stale(_judge, folder, recipe, inputs, just_read)
        if note and note.state == "empty" and not retry_if_stale(_is_still_empty, inputs):
            note = None
        if note and note.state == "empty" and inputs.own_bag and inputs.own_bag.stored:
            note = replace(note, doubts=tuple(inputs.own_bag.stored.doubt.splitlines()))
    except UnitError as error:
        status = SlideStatus(slide_id, folder.name, FileState.BLOCKED, error.cause, error.remedy)
    except OSError as error:
        cause = f"Cannot read {error.filename}: {error.strerror}."
        status = SlideStatus(slide_id, folder.name, FileState.BLOCKED, cause, "Check its permissions and the storage.")
    lacks_slide = bool(status.header and "slide" in status.header.source and not inputs.has_slide)
    return replace(status, note=note, mark=mark, lacks_slide=lacks_slide)


def _read_mark(folder: EncoderFolder, slide_id: str) -> Mark | None:
    if not folder.fault(slide_id).exists():
        return None
    stored = read_json(folder.fault(slide_id))
    if not isinstance(stored, dict):
        stored = {}
    return Mark(str(stored.get("reason", "verify found it faulty.")), bool(stored.get("recomputed")))


def _judge(folder: EncoderFolder, recipe: Recipe, inputs: SlideInputs, just_read: Header | None) -> SlideStatus:
    slide_id = inputs.entry.id
    h5 = folder.h5(slide_id)
    pt = folder.pt(slide_id)
    exists = h5.exists()
    header = (just_read or read_header(h5)) if exists else None

    def status(condition: FileState, reason: str = "", remedy: str = "", *, lacks_bag: bool = False) -> SlideStatus:
        return SlideStatus(slide_id, folder.name, condition, reason, remedy, header, lacks_bag)

    if (header and header.recipe is None) or (not exists and is_another_tools_pt(pt)):
        cause = f"{h5 if exists else pt} was made by another tool, so nothing says how, or that it is complete."
        return status(FileState.BLOCKED, cause, _OVERWRITE)
    if header is None or header.recipe is None:
        if exists:
            return status(FileState.DAMAGED, "Its .h5 file is truncated or damaged.", RERUN)
        if any(folder.unfinished(slide_id).glob("*.part")):
            return status(FileState.ABSENT, "Part of it is saved.", RERUN)
        return status(FileState.ABSENT)
    differences = recipe.differences(header.recipe)
    if differences:
        return status(FileState.BLOCKED, f"{h5} was made with another recipe: {'; '.join(differences)}.", _OVERWRITE)
    change, lacks_bag = _change_of_inputs(header, inputs)
    if change:
        return status(change.condition, f"{h5} was made {change.made}.", REDO_CHANGED, lacks_bag=lacks_bag)
    if _was_misread(header, inputs):
        cause = f"{h5} was made by an earlier release, which read a preview, other scenes or wrong colours."
        return status(FileState.CHANGED, cause, REDO_CHANGED)
    if header.lost and _reads_lost_patches(h5, header, inputs):
        changed = status(FileState.CHANGED, f"{h5} was made {_FROM_DAMAGED}.", REDO_CHANGED)
        return replace(changed, has_better_copy=True)
    vouched = [text.removesuffix(VOUCHED_FOR) for text in header.doubts if text.endswith(VOUCHED_FOR)]
    if vouched and is_unvouched(inputs.entry.columns):
        remedy = f"Give it yes in the {VOUCHED} column again; or mend its file or its mpp, and add --redo-changed."
        return status(FileState.CHANGED, f"{vouched[0]}The list no longer vouches for it.", remedy)
    if not pt_matches(pt, header) and (pt.exists() or folder.keeps_pt):
        reason = "Its .pt file is truncated or damaged." if pt.exists() else "Its .pt file is missing."
        return status(FileState.NO_PT, reason, RERUN, lacks_bag=lacks_bag)
    return status(FileState.DONE, lacks_bag=lacks_bag)


def _change_of_inputs(header: Header, inputs: SlideInputs) -> tuple[_Change | None, bool]:
    """Return how the inputs have changed, if they have; and whether our own bag is lacking."""
    entry = inputs.entry
    if entry.tiles:
        return _change_of_tiles(header, inputs), False
    is_from_slide = "slide" in header.source  # and not from pixels in the bag
    if is_from_slide:
        if not inputs.has_slide:  # people delete slides that are done, to make room for the next
            return None, False
        may_differ = inputs.thorough or header.slide_seen != inputs.seen
        if may_differ and header.source["slide"] != inputs.fingerprint:
            return _Change(FileState.CHANGED, f"from another slide than {entry.slide}"), False
    lacks_bag = False
    if inputs.can_compare_bag():
        change, lacks_bag = _change_of_bag(header, inputs)
        if change:
            return change, lacks_bag
    used_mpp = header.attributes.get("level0_mpp")
    lowest, highest = PLAUSIBLE_MPP
    if is_from_slide and entry.mpp and entry.mpp != used_mpp and lowest <= entry.mpp <= highest:
        return _change_of_mpp(used_mpp, entry.mpp), False
    return None, lacks_bag


def _change_of_bag(header: Header, inputs: SlideInputs) -> tuple[_Change | None, bool]:
    """Return how the bag has changed, if it has; and whether our own bag is lacking."""
    entry = inputs.entry
    source = header.source
    slide_fingerprint_then = source.get("slide", "")
    has_same_origin = source["bag_origin"] == inputs.bag_origin(slide_fingerprint_then)
    bag = None
    lacks_bag = False
    if inputs.own_bag:
        bag = inputs.own_bag.current(slide_fingerprint_then)
        lacks_bag = bag is None
        if lacks_bag and inputs.own_bag.has_better_copy:
            return _Change(FileState.MAYBE_CHANGED, _FROM_DAMAGED), True
    elif entry.bag and not has_same_origin:
        bag = read_bag(entry.bag)
    if header.lost and "slide" not in source and not has_same_origin:
        return _Change(FileState.CHANGED, f"from a damaged copy of {entry.bag}"), False
    if bag and bag.digest != source["bag"]:
        where = entry.bag or "that it now has"
        return _Change(FileState.CHANGED, f"from another bag: its rows do not match the bag {where}"), False
    if not bag and not has_same_origin:
        made = "from another bag: its mask, its contours, its annotations or its mpp has changed"
        return _Change(FileState.MAYBE_CHANGED, made), True
    return None, lacks_bag


def _change_of_mpp(used: float | None, listed: float) -> _Change:
    before = f"the mpp {used:g}" if used else "no mpp"
    return _Change(FileState.CHANGED, f"with {before}, not {listed:g}")


def _was_misread(header: Header, inputs: SlideInputs) -> bool:
    """Say whether the features show another picture than the file gives today. Only suspect slides are opened."""
    if not older_bags.has_misread_format(inputs.entry):
        return False
    if "level0_width" not in header.attributes or not inputs.has_slide:
        return False
    bag = _bag_of(inputs)
    return bag is not None and older_bags.features_were_misread(header, bag, inputs.entry)


def _bag_of(inputs: SlideInputs) -> Bag | None:
    if inputs.entry.bag and inputs.can_compare_bag():
        return read_bag(inputs.entry.bag)
    return inputs.own_bag.stored if inputs.own_bag else None


def _reads_lost_patches(h5: Path, header: Header, inputs: SlideInputs) -> bool:
    """Try some of the lost patches, but only if the slide has been written since, so that none is redone for ever."""
    entry = inputs.entry
    if "slide" not in header.source or not inputs.has_slide or header.slide_seen == inputs.seen:
        return False
    bag = _bag_of(inputs)
    if bag is None:
        return False
    with open_h5(h5) as file:
        lost = file["failed_coords"][:].tolist()
    is_fast = bool(header.recipe and header.recipe.patches.get("fast_pixels"))
    with open_slide(entry.required_slide(), is_fast, bag.scene(entry.scene)) as slide:
        grid = bag.grid(slide.info.levels)
        return any_reads(slide.read_patch, [(grid.level, x, y, grid.read_size) for x, y in lost])


def _change_of_tiles(header: Header, inputs: SlideInputs) -> _Change | None:
    tiles = inputs.entry.tiles
    assert tiles
    seen = tiles.seen()
    may_differ = seen and (inputs.thorough or seen != header.slide_seen)
    if may_differ and header.source["bag_origin"] != tiles_digest(tiles.path, tiles.names()):
        made = f"from other tiles than {tiles.path} now holds: one was added, removed or changed"
        return _Change(FileState.CHANGED, made)
    mpp = inputs.entry.mpp
    used_mpp = header.attributes.get("mpp")
    if mpp and not math.isclose(mpp, used_mpp or 0):
        return _change_of_mpp(used_mpp, mpp)
    return None


def _is_still_empty(inputs: SlideInputs) -> bool:
    if inputs.entry.tiles:
        return not (inputs.entry.tiles.path.is_dir() and inputs.entry.tiles.names())
    if not inputs.can_compare_bag():
        return True
    if inputs.entry.bag:
        return not len(read_bag(inputs.entry.bag).coords)
    if inputs.own_bag is None or inputs.own_bag.stored is None or not inputs.has_slide:
        return True
    bag = inputs.own_bag.current(inputs.fingerprint)
    return bag is not None and not len(bag.coords)
