"""A slide at a chosen scale, cut into squares, for looking at more of it than an overview shows."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import cv2
import numpy as np

from wsi_features.base import liveness
from wsi_features.base.errors import ItemError
from wsi_features.base.pixels import WHITE, opaque
from wsi_features.slides.grid import NATIVE_TOLERANCE, best_level_for, choose_scale
from wsi_features.slides.readers.base import Slide
from wsi_features.slides.tissue.regions import RasterRegion, Region

SIDE = 512
_LARGEST_READ = 1024
_MAX_CELLS = 4_000_000

Measure = Callable[[list[np.ndarray]], Iterable[np.ndarray]]  # from each of some squares to (H, W, layers) uint8


class Blocks:
    """Squares of `SIDE` pixels, each of which stands for about `downsample` pixels of level 0."""

    def __init__(self, slide: Slide, downsample: float) -> None:
        levels = slide.info.levels
        level = best_level_for(levels, downsample * (1 + NATIVE_TOLERANCE))
        shrink = downsample / levels[level].downsample
        # Without a pyramid a square is read in pieces, so that memory stays bounded.
        halvings = max(0, math.ceil(math.log2(SIDE * shrink / _LARGEST_READ)))
        self._pieces = min(64, 2**halvings)  # along each side of a square
        self._level, self._read_size, _ = choose_scale(levels, downsample, SIDE // self._pieces)
        self._slide = slide
        self._footprint = self._pieces * self._read_size * levels[self._level].downsample
        self._columns = math.ceil(levels[0].width / self._footprint)
        self._rows = math.ceil(levels[0].height / self._footprint)

    def rasters(
        self,
        measure: Measure,
        *,
        if_damaged: Sequence[int],
        cell: int,
        within: Region | None,
        threads: int,
        batch_size: int = 1,
    ) -> list[RasterRegion]:
        """Measure the whole slide, averaged over `cell` pixels. The squares that miss `within` are 0.

        `if_damaged` has each layer's value for a square that cannot be read.
        """
        layers = len(if_damaged)
        most_cells = math.isqrt(_MAX_CELLS // (self._rows * self._columns))
        cells = max(1, min(SIDE // cell, most_cells))  # along each side of a square
        result = np.zeros((layers, self._rows * cells, self._columns * cells), np.uint8)
        places = list(self._touching(within))
        corners = [corner for place in places for _, corner in self._corners(*place)]
        self._slide.expect(self._level, np.reshape(corners, (-1, 2)), np.array(self._read_size))

        def fill(batch: list[tuple[int, int]]) -> None:
            measured = self._measured(measure, batch)
            for place in batch:
                values = measured.get(place, np.array([[if_damaged]], np.uint8))
                values = cv2.resize(values, (cells, cells), interpolation=cv2.INTER_AREA)
                column, row = place
                left = cells * column
                top = cells * row
                result[:, top : top + cells, left : left + cells] = np.moveaxis(np.atleast_3d(values), 2, 0)
            liveness.working.set()

        batches = [places[start : start + batch_size] for start in range(0, len(places), batch_size)]
        with ThreadPoolExecutor(threads, "blocks") as pool:
            for start in range(0, len(batches), 16 * threads):  # few at a time, so that an error or an exit is prompt
                list(pool.map(fill, batches[start : start + 16 * threads]))
        return [RasterRegion(layer, (self._footprint / cells,) * 2) for layer in result]

    def _measured(self, measure: Measure, places: list[tuple[int, int]]) -> dict[tuple[int, int], np.ndarray]:
        """Measure the squares at these places, leaving out those that cannot be read."""
        squares = {}
        for place in places:
            square = self._read(*place)
            if square is not None:
                squares[place] = square
        if not squares:
            return {}
        return dict(zip(squares, measure(list(squares.values())), strict=True))

    def _touching(self, region: Region | None) -> Iterator[tuple[int, int]]:
        """Yield the column and row of each square that touches the region, or of all squares without one."""
        columns = np.arange(self._columns)
        for row in range(self._rows):
            touching = columns
            if region:
                shares = region.coverage(columns * self._footprint, row * self._footprint, self._footprint)
                touching = columns[shares > 1e-9]
            for column in touching.tolist():
                yield column, row

    def _corners(self, column: int, row: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
        """Yield each piece that lies on the slide: its place in the square, and its corner in the level."""
        width, height, _ = self._slide.info.levels[self._level]
        for y, x in product(range(self._pieces), repeat=2):
            left = (column * self._pieces + x) * self._read_size
            top = (row * self._pieces + y) * self._read_size
            if left < width and top < height:
                yield (x, y), (left, top)

    def _read(self, column: int, row: int) -> np.ndarray | None:
        square = np.full((SIDE, SIDE, 3), 255, np.uint8)
        side = SIDE // self._pieces
        interpolation = cv2.INTER_AREA if self._read_size > side else cv2.INTER_LINEAR
        for (x, y), corner in self._corners(column, row):
            try:
                piece = opaque(self._slide.read_block(self._level, *corner, self._read_size, self._read_size), WHITE)
            except ItemError:
                return None
            area = np.s_[y * side : (y + 1) * side, x * side : (x + 1) * side]
            square[area] = cv2.resize(piece, (side, side), interpolation=interpolation)
        return square
