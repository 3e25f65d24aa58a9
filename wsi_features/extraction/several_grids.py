"""A slide as one unit for all of a run's grids, which passes the work on to its unit on each grid."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Generic, TypeVar

import numpy as np

from wsi_features.base.errors import UnitError
from wsi_features.base.options.extracting import Patches
from wsi_features.base.pixels import Picture
from wsi_features.engine.batches.items import EncoderOutput, Sink, UnitOfItems
from wsi_features.engine.events import Outcome
from wsi_features.engine.pool import OneStepUnit
from wsi_features.engine.units import Copy, Empty, Output, OutputT, Unit
from wsi_features.extraction.bag_pixels import open_for_bag
from wsi_features.extraction.portions import SinkOfSome
from wsi_features.extraction.slide_bag import SlideBag
from wsi_features.extraction.unit import SlideItems, SlideUnit
from wsi_features.slides.bags.dialects import Bag
from wsi_features.slides.lists.entry import Entry
from wsi_features.slides.readers.shared_slide import SharedSlide

UnitT = TypeVar("UnitT", bound=Unit)  # type: ignore[type-arg]


class _ByGrid(Unit[OutputT], Generic[OutputT, UnitT]):
    """A unit that passes each call on to the slide's unit on the output's grid."""

    def __init__(self, units: Mapping[str, UnitT]) -> None:
        self._units = units
        self._first = next(iter(units.values()))
        self.id = self._first.id

    @cached_property
    def weight(self) -> int:
        return self._first.weight

    @cached_property
    def needs_copy(self) -> bool:
        return self._first.needs_copy

    def known(self, output: OutputT) -> Outcome | None:
        return self._units[output.grid].known(output)

    def finished(self, output: OutputT) -> Outcome | None:
        return self._units[output.grid].finished(output)

    def repair(self, output: OutputT) -> None:
        self._units[output.grid].repair(output)

    def precheck(self) -> None:
        # A slide that is too coarse for one grid may suit another.
        *others, last = self._units.values()
        for unit in others:
            with suppress(UnitError):
                return unit.precheck()
        return last.precheck()

    def use_copy(self, copy: Copy) -> None:
        copy_once = cache(copy)
        for unit in self._units.values():
            unit.use_copy(lambda files: copy_once(tuple(files)))


class TilingOfGrids(_ByGrid[Output, SlideBag], OneStepUnit):
    """A slide to be tiled on each grid."""

    def make(self, output: Output) -> Outcome:
        return self._units[output.grid].make(output)


class SlideOfGrids(_ByGrid[EncoderOutput, SlideUnit], UnitOfItems):
    """A slide to be embedded on each grid, in one pass over its pixels."""

    def open(self) -> _MergedPatches:
        return _MergedPatches(self._units)

    def open_for(self, outputs: Sequence[EncoderOutput]) -> _MergedPatches:
        return _MergedPatches({output.grid: self._units[output.grid] for output in outputs})


class _MergedPatches:
    """The patches of all grids from top to bottom, so that a decoded tile is soon used by each, and dropped."""

    unrelated = False

    def __init__(self, units: Mapping[str, SlideUnit]) -> None:
        self._slides: dict[int, SharedSlide] = {}
        self._grids: dict[str, SlideItems] = {}
        self._errors: dict[str, Exception] = {}
        for name, unit in units.items():
            try:
                self._grids[name] = unit.open(self._open_shared)
            except (UnitError, Empty) as error:  # it ends only that grid
                self._errors[name] = error
            except BaseException:
                self.close()
                raise
        self._items = list(self._grids.values())
        tops = np.concatenate([[], *(items.tops for items in self._items)])
        order = np.argsort(tops, kind="stable")
        counts = [items.count for items in self._items]
        starts = np.cumsum([0, *counts])
        # By merged position: the number of the patch's grid, and its position in that grid.
        self._grid_number = np.repeat(np.arange(len(counts)), counts)[order]
        self._grid_position = order - starts[self._grid_number]
        self._positions = {name: np.flatnonzero(self._grid_number == number) for number, name in enumerate(self._grids)}
        self.count = len(order)
        self.read_shape = max((items.read_shape for items in self._items), default=(1, 1))

    def sink(self, output: EncoderOutput) -> Sink:
        if output.grid in self._errors:
            raise self._errors[output.grid]
        return SinkOfSome(self._grids[output.grid].sink(output), self._positions[output.grid])

    def start_at(self, position: int) -> None:
        for name, items in self._grids.items():
            items.start_at(int(np.searchsorted(self._positions[name], position)))
        for slide in self._slides.values():
            slide.announce()

    def load(self, position: int) -> Picture:
        items = self._items[self._grid_number[position]]
        return items.load(int(self._grid_position[position]))

    def load_strips(self, positions: list[int]) -> Iterator[tuple[list[int], Picture]]:
        wanted = np.array(positions)
        for number, (name, items) in enumerate(self._grids.items()):
            in_grid = wanted[self._grid_number[wanted] == number]
            if not len(in_grid):
                continue
            for together, strip in items.load_strips(self._grid_position[in_grid].tolist()):
                yield self._positions[name][together].tolist(), strip

    def name(self, position: int) -> str:
        items = self._items[self._grid_number[position]]
        return items.name(int(self._grid_position[position]))

    def close(self) -> None:
        for slide in self._slides.values():
            slide.resources.close()

    def _open_shared(self, entry: Entry, bag: Bag, options: Patches) -> SharedSlide:
        """Share one slide for each level, since a remote file fetches ahead along one list of tiles."""
        if bag.level not in self._slides:
            self._slides[bag.level] = SharedSlide(open_for_bag(entry, bag, options))
        return self._slides[bag.level]
