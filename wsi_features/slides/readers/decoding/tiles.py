"""Rectangles out of a level's stored tiles, decoding each of them once."""

from __future__ import annotations

import struct
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from wsi_features.errors import ItemError, UnitError, brief
from wsi_features.jpeg import CORRUPT_JPEG
from wsi_features.pixels import MAX_PIXELS_AT_ONCE
from wsi_features.slides.limits import CONVERT, MAX_SLIDE_SIDE
from wsi_features.slides.readers.base import paste
from wsi_features.slides.readers.storage.slide_file import Range, SlideFile

_CACHE_BYTES = 256 << 20
DECODING_ERRORS = (ValueError, RuntimeError, LookupError, TypeError, ArithmeticError, struct.error)


class CorruptTile(ItemError):
    """The data is certainly damaged, and not merely unusual."""


Piece = tuple[SlideFile, int, int]  # with the offset and the number of bytes
Decode = Callable[[list[bytes], int], np.ndarray]  # from the bytes of a tile's pieces, and its index


@dataclass(frozen=True)
class StoredTiles:
    """How a format stores one level. Tiles are numbered row by row."""

    width: int
    height: int
    tile_width: int
    tile_height: int
    channels: int
    sizes: np.ndarray  # the bytes of each tile, 0 where nothing was scanned
    pieces: Callable[[int], Sequence[Piece]]
    decode: Decode
    decode_half: Decode | None = None  # for a codec that gives half the size in less time
    fetch_ahead: Callable[[list[int]], None] | None = None  # for a decoder that fetches the tiles itself

    def halved(self) -> StoredTiles | None:
        if not self.decode_half or self.tile_width % 2 or self.tile_height % 2:
            return None
        return replace(
            self,
            width=-(-self.width // 2),
            height=-(-self.height // 2),
            tile_width=self.tile_width // 2,
            tile_height=self.tile_height // 2,
            decode=self.decode_half,
            decode_half=None,
        )


@dataclass(slots=True)
class _Slot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    pixels: np.ndarray | None = None


class TiledLevel:
    """A tiled level decodes and caches its own tiles. `extent` is its size, if the stored tiles cover more."""

    def __init__(self, stored: StoredTiles, extent: tuple[int, int] | None = None) -> None:
        require_side(stored.width, stored.height)
        require_tile(stored.tile_width, stored.tile_height)
        self.stored = stored
        self.extent = extent or (stored.width, stored.height)
        self.columns, self._rows = -(-stored.width // stored.tile_width), -(-stored.height // stored.tile_height)
        if len(stored.sizes) != self.columns * self._rows:
            raise ValueError("its table of tiles does not match its size")
        self._missing = (stored.sizes == 0).tobytes()
        self._capacity = max(2, _CACHE_BYTES // (stored.tile_width * stored.tile_height * stored.channels))
        self._uses = np.zeros(len(stored.sizes), np.int32).data  # quicker to index than the array
        self._cache: OrderedDict[int, _Slot] = OrderedDict()
        self._lock = threading.Lock()

    def expect(self, corners: np.ndarray, sizes: np.ndarray) -> None:
        """Count the coming reads of each tile, so that it is kept exactly until its last."""
        extent, tile = (self.stored.width, self.stored.height), (self.stored.tile_width, self.stored.tile_height)
        begin, end = np.clip(corners, 0, extent), np.clip(corners + sizes, 0, extent)
        inside = (end > begin).all(axis=1)
        first, beyond = begin[inside] // tile, (end[inside] - 1) // tile + 1
        steps = np.zeros((self._rows + 1, self.columns + 1), np.int32)
        for rows, columns, sign in ((first, first, 1), (first, beyond, -1), (beyond, first, -1), (beyond, beyond, 1)):
            np.add.at(steps, (rows[:, 1], columns[:, 0]), sign)
        with self._lock:
            self._uses = steps.cumsum(0).cumsum(1)[:-1, :-1].ravel().data
            self._cache.clear()
        needed = np.flatnonzero((np.asarray(self._uses) > 0) & (self.stored.sizes > 0)).tolist()
        if self.stored.fetch_ahead:
            self.stored.fetch_ahead(needed)
        elif needed and any(file.is_remote for file, _, _ in self.stored.pieces(needed[0])):
            for file, ranges in self._ranges(needed).items():
                file.expect(ranges)

    def hold(self, left: int, top: int, width: int, height: int) -> None:
        """Fetch a rectangle's tiles for OpenSlide, which also reads the marker before a piece, and beyond it."""
        columns, rows = self._span(left, top, width, height)
        for file, ranges in self._ranges(row * self.columns + column for row in rows for column in columns).items():
            file.hold([(offset - 16, count + 8192) for offset, count in ranges if count])

    def _ranges(self, indices: Iterable[int]) -> dict[SlideFile, list[Range]]:
        ranges = defaultdict(list)
        for index in indices:
            for file, offset, count in self.stored.pieces(index):
                ranges[file].append((offset, count))
        return ranges

    def fullest_corner(self) -> tuple[int, int]:
        """Return the corner of the tile with the most bytes, which is the likeliest to show tissue."""
        row, column = divmod(int(np.argmax(self.stored.sizes)), self.columns)
        return column * self.stored.tile_width, row * self.stored.tile_height

    def is_whole(self, left: int, top: int, width: int, height: int) -> bool:
        """Whether all of the rectangle was scanned."""
        if min(left, top) < 0 or left + width > self.extent[0] or top + height > self.extent[1]:
            return False
        columns, rows = self._span(left, top, width, height)
        starts = (row * self.columns for row in rows)
        return not any(1 in self._missing[start + columns.start : start + columns.stop] for start in starts)

    def read(self, left: int, top: int, width: int, height: int) -> np.ndarray:
        if self.is_whole(left, top, width, height):
            return self.read_band([left], top, width, height)
        result = np.zeros((height, width, 4), np.uint8)
        columns, rows = self._span(left, top, width, height)
        indices = [
            index for row in rows for column in columns if not self._missing[index := row * self.columns + column]
        ]
        for index, slot in zip(indices, self._take_slots(indices, [1] * len(indices)), strict=True):
            row, column = divmod(index, self.columns)
            x, y = column * self.stored.tile_width - left, row * self.stored.tile_height - top
            pixels = self._pixels(index, slot)[max(-y, 0) : height - y, max(-x, 0) : width - x]
            paste(pixels, result[max(y, 0) :, max(x, 0) :][: len(pixels), : pixels.shape[1]])
        return result

    def read_band(self, lefts: Sequence[int], top: int, width: int, height: int) -> np.ndarray:
        """Read the whole rectangle that holds those at `lefts`, which ascend. It counts as a read of each."""
        tile_width, tile_height = self.stored.tile_width, self.stored.tile_height
        left, right = lefts[0], lefts[-1] + width
        columns, rows = self._span(left, top, right - left, height)
        uses = [0] * len(columns)
        for start in lefts:
            for column in range(start // tile_width, (start + width - 1) // tile_width + 1):
                uses[column - columns.start] += 1
        indices = [row * self.columns + column for row in rows for column in columns]
        slots = self._take_slots(indices, uses * len(rows))
        for index, slot in zip(indices, slots, strict=True):  # first those that no other thread is busy with
            if slot.pixels is None and not slot.lock.locked():
                self._pixels(index, slot)
        tiles = [self._pixels(index, slot) for index, slot in zip(indices, slots, strict=True)]
        band = np.empty((height, right - left, self.stored.channels), np.uint8)
        for number, row in enumerate(rows):
            y, parts = row * tile_height - top, tiles[number * len(columns) : (number + 1) * len(columns)]
            parts = [tile[max(-y, 0) : height - y] for tile in parts]
            parts[-1] = parts[-1][:, : right - columns[-1] * tile_width]
            parts[0] = parts[0][:, left - columns[0] * tile_width :]
            # One call for a row of tiles, where NumPy would hand the GIL over for each.
            cv2.hconcat(parts, band[max(y, 0) : y + tile_height])
        return band

    def _span(self, left: int, top: int, width: int, height: int) -> tuple[range, range]:
        stored = self.stored
        x0, y0, x1, y1 = max(left, 0), max(top, 0), min(left + width, stored.width), min(top + height, stored.height)
        if x1 <= x0 or y1 <= y0:
            return range(0), range(0)
        return (
            range(x0 // stored.tile_width, (x1 - 1) // stored.tile_width + 1),
            range(y0 // stored.tile_height, (y1 - 1) // stored.tile_height + 1),
        )

    def _take_slots(self, indices: list[int], uses: list[int]) -> list[_Slot]:
        slots = []
        with self._lock:
            for index, count in zip(indices, uses, strict=True):
                slots.append(self._cache.pop(index) if index in self._cache else _Slot())
                self._uses[index] -= count
                if self._uses[index] > 0:
                    self._cache[index] = slots[-1]
            while len(self._cache) > self._capacity:
                self._cache.popitem(last=False)
        return slots

    def _pixels(self, index: int, slot: _Slot) -> np.ndarray:
        if slot.pixels is None:
            with slot.lock:
                if slot.pixels is None:
                    slot.pixels = self._decode(index)
        return slot.pixels

    def _decode(self, index: int) -> np.ndarray:
        stored = self.stored
        row, column = divmod(index, self.columns)
        width = min(stored.tile_width, stored.width - column * stored.tile_width)
        height = min(stored.tile_height, stored.height - row * stored.tile_height)
        try:
            # An OSError fails the whole slide.
            pixels = stored.decode([file.read(offset, count) for file, offset, count in stored.pieces(index)], index)
            if pixels.shape != (height, width, stored.channels):
                pixels = pixels[:height, :width]
                if pixels.shape != (height, width, stored.channels):
                    raise ValueError("it has the wrong size")
        except DECODING_ERRORS as error:
            kind = CorruptTile if str(error).startswith(CORRUPT_JPEG) else ItemError
            raise kind(f"Tile {index} is damaged: {brief(error)}.") from error
        return pixels


def require_side(width: int, height: int) -> None:
    if not 0 < min(width, height) <= max(width, height) <= MAX_SLIDE_SIDE:
        raise UnitError(
            f"It claims {width:,} × {height:,} pixels; the limit is 1 to {MAX_SLIDE_SIDE:,} a side.",
            "The file is probably damaged; copy it again.",
        )


def require_tile(width: int, height: int) -> None:
    if width * height > MAX_PIXELS_AT_ONCE:
        raise UnitError(
            f"It is stored in pieces of {width:,} × {height:,} pixels; the limit is {MAX_PIXELS_AT_ONCE:,} pixels.",
            CONVERT,
        )
