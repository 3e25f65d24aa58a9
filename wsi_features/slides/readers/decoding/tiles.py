"""Rectangles out of a level's stored tiles, decoding each of them once."""

from __future__ import annotations

import struct
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from wsi_features.base.buffers import reused_buffer
from wsi_features.base.errors import ItemError, UnitError, brief
from wsi_features.base.jpeg import CORRUPT_JPEG
from wsi_features.base.mosaic import Mosaic, Tile
from wsi_features.base.pixels import MAX_PIXELS_AT_ONCE
from wsi_features.slides.limits import CONVERT, MAX_SLIDE_SIDE
from wsi_features.slides.readers.base import paste
from wsi_features.slides.readers.storage.slide_file import Range, SlideFile

_CACHE_BYTES = 256 << 20
_SAMPLE_BYTES = 4 << 20  # kept of what is read before any reads are announced, since the patches will need it too
DECODING_ERRORS = (ValueError, RuntimeError, LookupError, TypeError, ArithmeticError, struct.error)


class CorruptTile(ItemError):
    """The data is certainly damaged, and not merely unusual."""


Piece = tuple[SlideFile, int, int]  # with the offset and the number of bytes
Decode = Callable[[list[bytes], int], np.ndarray]  # from the bytes of a tile's pieces, and its index
DecodeInto = Callable[[list[bytes], int, np.ndarray], np.ndarray]  # the same, into that array if the tile has its shape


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
    decode_into: DecodeInto | None = None  # for a codec that can write into our memory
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
            decode_into=None,
        )


class _Slot:
    """A tile's memory, which the first thread to need it fills."""

    __slots__ = ("is_decoded", "lock", "tile")

    def __init__(self, tile: Tile) -> None:
        self.tile = tile
        self.lock = threading.Lock()
        self.is_decoded = False


class TiledLevel:
    """Reads a level by decoding and caching its tiles. `extent` is its size, if the stored tiles cover more."""

    def __init__(self, stored: StoredTiles, extent: tuple[int, int] | None = None) -> None:
        require_side(stored.width, stored.height)
        require_tile(stored.tile_width, stored.tile_height)
        self.stored = stored
        self.extent = extent or (stored.width, stored.height)
        self.columns = -(-stored.width // stored.tile_width)
        self._rows = -(-stored.height // stored.tile_height)
        if len(stored.sizes) != self.columns * self._rows:
            raise ValueError("its table of tiles does not match its size")
        self._missing = (stored.sizes == 0).tobytes()
        tile_bytes = stored.tile_width * stored.tile_height * stored.channels
        self._capacity = max(2, _CACHE_BYTES // tile_bytes)
        self._sample_room = _SAMPLE_BYTES // tile_bytes
        self._uses = np.zeros(len(stored.sizes), np.int32).data  # quicker to index than the array
        self._cache: OrderedDict[int, _Slot] = OrderedDict()
        self._lock = threading.Lock()

    def expect(self, corners: np.ndarray, sizes: np.ndarray) -> None:
        """Count the coming reads of each tile, so that it is kept exactly until its last."""
        extent = (self.stored.width, self.stored.height)
        tile = (self.stored.tile_width, self.stored.tile_height)
        begin = np.clip(corners, 0, extent)
        end = np.clip(corners + sizes, 0, extent)
        inside = (end > begin).all(axis=1)
        first = begin[inside] // tile
        beyond = (end[inside] - 1) // tile + 1
        # Each rectangle is marked at its four corners, and summing along both axes then fills it with ones.
        steps = np.zeros((self._rows + 1, self.columns + 1), np.int32)
        for rows, columns, sign in ((first, first, 1), (first, beyond, -1), (beyond, first, -1), (beyond, beyond, 1)):
            np.add.at(steps, (rows[:, 1], columns[:, 0]), sign)
        with self._lock:
            self._uses = steps.cumsum(0).cumsum(1)[:-1, :-1].ravel().data
            self._cache = OrderedDict((index, slot) for index, slot in self._cache.items() if self._uses[index] > 0)
            self._sample_room = 0
        needed = np.flatnonzero((np.asarray(self._uses) > 0) & (self.stored.sizes > 0)).tolist()
        if self.stored.fetch_ahead:
            self.stored.fetch_ahead(needed)
        elif needed and any(file.is_remote for file, _, _ in self.stored.pieces(needed[0])):
            for file, ranges in self._ranges(needed).items():
                file.expect(ranges)

    def hold(self, left: int, top: int, width: int, height: int) -> None:
        """Fetch a rectangle's tiles for OpenSlide, which also reads the marker before a piece, and beyond it."""
        columns, rows = self._span(left, top, width, height)
        for file, ranges in self._ranges(self._indices(columns, rows)).items():
            file.hold([(offset - 16, count + 8192) for offset, count in ranges if count])

    def _indices(self, columns: range, rows: range) -> list[int]:
        return [row * self.columns + column for row in rows for column in columns]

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
            return self.read_mosaic([left], top, width, height).band()
        result = np.zeros((height, width, 4), np.uint8)
        columns, rows = self._span(left, top, width, height)
        indices = [index for index in self._indices(columns, rows) if not self._missing[index]]
        slots = self._take_slots(indices, [1] * len(indices), _fresh_buffer)
        for index, slot in zip(indices, slots, strict=True):
            row, column = divmod(index, self.columns)
            x = column * self.stored.tile_width - left
            y = row * self.stored.tile_height - top
            self._fill(index, slot)
            block, place = slot.tile
            inside_height, inside_width = self._inside(index)
            tile = block[place, :inside_height, :inside_width]
            pixels = tile[max(-y, 0) : height - y, max(-x, 0) : width - x]
            target = result[max(y, 0) :, max(x, 0) :]
            paste(pixels, target[: len(pixels), : pixels.shape[1]])
        return result

    def read_mosaic(self, lefts: Sequence[int], top: int, width: int, height: int) -> Mosaic:
        """Decode the tiles of whole rectangles at `lefts`, which ascend. It counts as a read of each."""
        tile_width = self.stored.tile_width
        columns, rows = self._span(lefts[0], top, lefts[-1] + width - lefts[0], height)
        offsets = [left - columns.start * tile_width for left in lefts]
        uses = [0] * len(columns)
        for offset in offsets:
            for column in range(offset // tile_width, (offset + width - 1) // tile_width + 1):
                uses[column] += 1
        indices = self._indices(columns, rows)
        allocate = reused_buffer if len(lefts) > 1 else _fresh_buffer
        slots = self._take_slots(indices, uses * len(rows), allocate)
        busy = []
        for index, slot in zip(indices, slots, strict=True):
            if slot.lock.locked():  # another thread is decoding it, so it is waited for last
                busy.append((index, slot))
            elif not slot.is_decoded:
                self._fill(index, slot)
        for index, slot in busy:
            self._fill(index, slot)
        tiles = [slot.tile for slot in slots]
        return Mosaic(tiles, len(columns), top - rows.start * self.stored.tile_height, offsets, height, width)

    def _span(self, left: int, top: int, width: int, height: int) -> tuple[range, range]:
        """Return the columns and the rows of the tiles that a rectangle touches."""
        stored = self.stored
        x0 = max(left, 0)
        y0 = max(top, 0)
        x1 = min(left + width, stored.width)
        y1 = min(top + height, stored.height)
        if x1 <= x0 or y1 <= y0:
            return range(0), range(0)
        return (
            range(x0 // stored.tile_width, (x1 - 1) // stored.tile_width + 1),
            range(y0 // stored.tile_height, (y1 - 1) // stored.tile_height + 1),
        )

    def _take_slots(
        self, indices: list[int], uses: list[int], allocate: Callable[[tuple[int, ...]], np.ndarray]
    ) -> list[_Slot]:
        """Return the tiles' slots. Those that are new share one block, so that they go to a device in one copy."""
        stored = self.stored
        slots = []
        with self._lock:
            cache = self._cache
            new_count = len(indices) - len(cache.keys() & indices)
            block = allocate((new_count, stored.tile_height, stored.tile_width, stored.channels))
            places = iter(range(new_count))
            is_sample = new_count < self._sample_room
            if is_sample:
                self._sample_room -= new_count
            for index, count in zip(indices, uses, strict=True):
                slot = cache.pop(index, None) or _Slot(Tile(block, next(places)))
                slots.append(slot)
                self._uses[index] -= count
                if self._uses[index] > 0 or is_sample:
                    cache[index] = slot
            while len(cache) > self._capacity:
                cache.popitem(last=False)
        return slots

    def _fill(self, index: int, slot: _Slot) -> None:
        with slot.lock:
            if not slot.is_decoded:
                block, place = slot.tile
                self._decode(index, block[place])
                slot.is_decoded = True

    def _decode(self, index: int, target: np.ndarray) -> None:
        stored = self.stored
        try:
            # An OSError fails the whole slide.
            data = [file.read(offset, count) for file, offset, count in stored.pieces(index)]
            pixels = stored.decode_into(data, index, target) if stored.decode_into else stored.decode(data, index)
            if pixels is target:
                return
            height, width = self._inside(index)
            pixels = pixels[:height, :width]
            if pixels.shape != (height, width, stored.channels):
                raise ValueError("it has the wrong size")
            target[:height, :width] = pixels
        except DECODING_ERRORS as error:
            kind = CorruptTile if str(error).startswith(CORRUPT_JPEG) else ItemError
            raise kind(f"Tile {index} is damaged: {brief(error)}.") from error

    def _inside(self, index: int) -> tuple[int, int]:
        """Return the height and width of the part of a tile that lies inside the level."""
        stored = self.stored
        row, column = divmod(index, self.columns)
        return (
            min(stored.tile_height, stored.height - row * stored.tile_height),
            min(stored.tile_width, stored.width - column * stored.tile_width),
        )


def _fresh_buffer(shape: tuple[int, ...]) -> np.ndarray:
    return np.empty(shape, np.uint8)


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
