"""One encoder's features of all the slides of a grid, and which of those slides can be used."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from wsi_features.base.errors import RunError, UnitError
from wsi_features.base.remote.address import Address
from wsi_features.encoders.catalogue.names import folder_name
from wsi_features.encoders.catalogue.presets import Preset
from wsi_features.engine.events import LeftOut, Outcome, Words, label_of
from wsi_features.engine.reasons import EXAMPLES, by_reason, some_of
from wsi_features.engine.units import Empty
from wsi_features.extraction.status import SlideStatus
from wsi_features.extraction.status_index import StatusIndex
from wsi_features.features.feature_file import FeatureFile, NativeFile
from wsi_features.slides.lists.entry import Entry
from wsi_features.store.folder import EncoderFolder, OutputFolder, VectorFolder
from wsi_features.store.index import Index
from wsi_features.store.recipe import Recipe

_MOST_REASONS = 12


class StoredOutput(ABC):
    """What one encoder, or `tile`, has made in a folder. `status` and `verify` need no more than this."""

    name: str
    grid: str = ""  # with --grid, the name of its folder
    out: OutputFolder
    words = Words()
    units: Mapping[str, str]  # for each id, the unit that a worker claims to make it

    @property
    def index(self) -> Index | None:
        return None

    @property
    def label(self) -> str:
        return label_of(self.grid, self.name)

    @abstractmethod
    def outcome(self, item: str) -> Outcome: ...

    @abstractmethod
    def read_through(self, item: str) -> None:
        """Read every value of an item that is done. Raises UnitError."""

    def mark(self, item: str, reason: str) -> None:  # noqa: B027
        """Have the next run redo the item."""

    def distrust_index(self) -> None:
        """Read every file again from now on, whatever the index remembers."""
        if self.index:
            self.index.distrust()

    def save_index(self) -> None:
        """Keep what has been found out about the files, so that the next command is quicker."""
        if self.index:
            self.index.save()

    def outcomes(self) -> dict[str, Outcome]:
        outcomes = {unit_id: self.outcome(unit_id) for unit_id in self.units}
        self.save_index()
        return outcomes

    def is_called(self, name: str) -> bool:
        return name in (self.label, self.label.rpartition("/")[2])


class PatchSet(StoredOutput):
    """The slides of one grid. `slide_ids` are the chosen ones, and `all_ids` all that the folder knows."""

    all_ids: list[str]
    slide_ids: list[str]
    entry: Callable[[str], Entry]
    is_ours = True

    def stored_ids(self) -> list[str]:
        """List the slides that have features, whether or not a list names them."""
        return []

    def choose(self, slide_ids: list[str], entry: Callable[[str], Entry]) -> None:
        self.slide_ids = slide_ids
        self.entry = entry
        self.units = {slide_id: slide_id for slide_id in slide_ids}


class FeatureSet(PatchSet):
    """One encoder's features. What is derived from them goes into `folder`."""

    folder: EncoderFolder
    recipe: Recipe
    notes: Sequence[str] = ()  # what cannot be known of them
    choice: Mapping[str, list[str]] = {}  # the classes of --inside and --outside

    @property
    def whole(self) -> FeatureSet:
        """Return the same set with all its patches."""
        return self

    @property
    def meaning(self) -> dict[str, list[str]]:
        """Return the `choice` in a form that is the same however its classes were typed."""
        return {}

    def vectors(self, name: str) -> VectorFolder:
        """Find the place for a method's vectors of the chosen patches."""
        words = [name]
        for side, classes in self.choice.items():
            words.append(side)
            words += [class_name.lower() for class_name in classes]
        return self.folder.vectors(folder_name("-".join(words)))

    @abstractmethod
    def file(self, slide_id: str) -> FeatureFile:
        """Return the slide's features if they may be used. Raises Empty if it has no tissue, and else UnitError."""

    @property
    def identity(self) -> dict[str, Any]:
        """Return what a trained model records of them, so as to refuse others."""
        return {"recipe": self.recipe.to_json()}

    def files(self) -> dict[str, FeatureFile]:
        """Return the features of those chosen slides that have any."""
        return self.files_for(self.slide_ids)

    def files_for(self, slide_ids: Iterable[str]) -> dict[str, FeatureFile]:
        """Return the features of those of these slides that have any."""
        files, _ = files_of([self], slide_ids)
        return {slide_id: slide_files[0] for slide_id, slide_files in files.items()}

    def read_through(self, item: str) -> None:
        file = self.file(item)
        file.check()
        file.places()

    def could_be(self, preset: Preset) -> bool:
        """Whether these features, whose encoder is not known, may be that preset's."""
        return False

    def require_pooled(self) -> None:
        if self.recipe.pooling == "tokens":
            raise RunError(f"{self.label} holds token grids.", "Extract pooled features.")


class NativeFeatures(FeatureSet):
    """One encoder's features in an output folder that we wrote."""

    def __init__(self, out: OutputFolder, folder: EncoderFolder, grid: str) -> None:
        self.name = folder.name
        self.grid = grid
        self.out = out
        self.folder = folder

    @cached_property
    def recipe(self) -> Recipe:  # type: ignore[override]
        return stored_recipe(self.folder)

    @cached_property
    def sample(self) -> int | None:
        """Return how many patches of each slide the folder is meant to hold, or None for all."""
        return self.folder.stored_sample()

    def stored_ids(self) -> list[str]:
        folder = self.folder.h5("").parent
        names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208  many times quicker than a glob
        return sorted(name.removesuffix(".h5") for name in names if name.endswith(".h5") and not name.startswith("._"))

    def slide_status(self, slide_id: str) -> SlideStatus:
        entry = self.entry(slide_id)
        if isinstance(entry.slide, Address):  # only `verify` asks the network
            entry = replace(entry, slide=None)
        return replace(self._status_index.of(entry), wanted=self.sample)

    def outcome(self, item: str) -> Outcome:
        return self.slide_status(item).outcome

    def file(self, slide_id: str) -> NativeFile:
        path = self.folder.h5(slide_id)
        try:
            stat = path.stat()  # before the header is read, so that a newer file does not pass for it
        except OSError:
            stat = None
        status = self.slide_status(slide_id)
        if stat and status.header and status.is_usable:
            return NativeFile.of(path, stat, status.header)
        outcome = status.outcome
        if outcome.state == "empty":
            raise Empty(outcome.reason)
        raise UnitError(
            f"Its {self.label} features are not finished. {outcome.reason}".strip(),
            outcome.remedy or "Finish them with extract.",
        )

    @property
    def index(self) -> Index:
        return self._status_index.index

    @cached_property
    def _status_index(self) -> StatusIndex:
        return StatusIndex(self.out, self.folder, self.recipe)


def stored_recipe(folder: EncoderFolder) -> Recipe:
    recipe = folder.stored_recipe()
    if recipe is None:
        raise RunError(f"{folder.recipe_path} is damaged.", "Run extract again, which rewrites it.")
    return recipe


@dataclass(frozen=True)
class Usable:
    """The groups of slides that `usable` has kept, with their files in each set, and the slides that it has not."""

    groups: dict[str, list[str]]  # without the slides that have no tissue
    files: dict[FeatureSet, dict[str, FeatureFile]]
    left_out: list[LeftOut]


def usable(sets: Sequence[FeatureSet], groups: Mapping[str, Iterable[str]]) -> Usable:
    """Keep the groups of slides that are whole in every set, so that no bag silently lacks a slide."""
    result = Usable({}, {features: {} for features in sets}, [])
    for name, slides in groups.items():
        files, left_out = files_of(sets, slides)
        faulty = [slide.slide_id for slide in left_out if slide.is_fault]
        result.left_out.extend(left_out)
        if faulty:
            reason = f"{faulty[0]}, which is in the same bag, is left out."
            result.left_out.extend(LeftOut(slide_id, reason) for slide_id in files)
        elif files:
            result.groups[name] = list(files)
            for slide_id, slide_files in files.items():
                for features, file in zip(sets, slide_files, strict=True):
                    result.files[features][slide_id] = file
    for features in sets:
        features.save_index()
    return result


def files_of(sets: Sequence[FeatureSet], slides: Iterable[str]) -> tuple[dict[str, list[FeatureFile]], list[LeftOut]]:
    """Return each slide's file in every set, and the slides that lack one."""
    files = {}
    left_out = []
    for slide_id in slides:
        try:
            files[slide_id] = [features.file(slide_id) for features in sets]
        except Empty as error:
            left_out.append(LeftOut(slide_id, str(error)))
        except UnitError as error:
            left_out.append(LeftOut(slide_id, error.cause, error.remedy, is_fault=True))
    return files, left_out


def describe_left_out(left_out: Iterable[LeftOut], noun: str = "slide", listed_in: str = "") -> str:
    """Sum up who is left out, with a line for each kind of reason. `listed_in` says where the whole list is."""
    groups = by_reason((slide.slide_id, slide.reason) for slide in left_out)
    count = sum(len(group.names) for group in groups)
    lines = [f"{count:,} {noun}(s) are left out:"]
    lines += [f"  {some_of(group.names)}: {group.example}" for group in groups[:_MOST_REASONS]]
    others = [name for group in groups[_MOST_REASONS:] for name in group.names]
    if others:
        lines.append(f"  {some_of(others)}: For other reasons.")
    if listed_in and (others or any(group.varies or len(group.names) > EXAMPLES for group in groups)):
        lines.append(f"  The whole list is in {listed_in}.")
    return "\n".join(lines)
