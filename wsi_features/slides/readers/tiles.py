"""Rectangles out of a TIFF's stored tiles or strips, decoding each of them once."""

from __future__ import annotations

import os
import struct
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wsi_features.errors import ItemError, UnitError, brief
from wsi_features.jpeg import CORRUPT_JPEG
from wsi_features.pixels import MAX_PIXELS_AT_ONCE
from wsi_features.slides.limits import CONVERT, MAX_SLIDE_SIDE
from wsi_features.slides.readers.tile_codecs import Decode, tile_decoder

_CACHE_BYTES = 256 << 20
_RAW_STRIP_ROWS = 32


class CorruptTile(ItemError):
    """The data is certainly damaged, and not merely unusual."""


@dataclass(frozen=True)
class _Plane:
    """The stored pieces of one or more channels."""

    offsets: Sequence[int]
    counts: Sequence[int]
    decode: Decode


@dataclass
class _Slot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    pixels: np.ndarray | None = None


class TiledLevel:
    """`pages` holds one page of RGB or RGBA, or one page for each colour."""

    def __init__(self, pages: Sequence[Any], is_ycbcr: bool) -> None:
        page = pages[0].keyframe
        require_within_limits(page)
        self._file = page.parent.filehandle
        self._width, self._height = page.imagewidth, page.imagelength
        self._tile_width, self._tile_height = _piece_size(page)
        self._columns, self._rows = -(-self._width // self._tile_width), -(-self._height // self._tile_height)
        self._planes = [plane for page in pages for plane in _planes(page, self._columns * self._rows, is_ycbcr)]
        self._channels = len(pages) * page.samplesperpixel
        self._capacity = max(2, _CACHE_BYTES // (self._tile_width * self._tile_height * self._channels))
        self._uses = np.zeros(self._columns * self._rows, np.int32)
        self._cache: OrderedDict[int, _Slot] = OrderedDict()
        self._lock = threading.Lock()

    def expect(self, corners: np.ndarray, sizes: np.ndarray) -> None:
        """Count the coming reads of each tile, so that it is kept exactly until its last."""
        extent, tile = (self._width, self._height), (self._tile_width, self._tile_height)
        begin, end = np.clip(corners, 0, extent), np.clip(corners + sizes, 0, extent)
        inside = (end > begin).all(axis=1)
        first, beyond = begin[inside] // tile, (end[inside] - 1) // tile + 1
        steps = np.zeros((self._rows + 1, self._columns + 1), np.int32)
        for rows, columns, sign in ((first, first, 1), (first, beyond, -1), (beyond, first, -1), (beyond, beyond, 1)):
            np.add.at(steps, (rows[:, 1], columns[:, 0]), sign)
        with self._lock:
            self._uses = steps.cumsum(0).cumsum(1)[:-1, :-1].ravel()
            self._cache.clear()

    def read(self, left: int, top: int, width: int, height: int) -> np.ndarray:
        x0, y0 = max(left, 0), max(top, 0)
        x1, y1 = min(left + width, self._width), min(top + height, self._height)
        tiles = [
            (row * self._columns + column, column * self._tile_width, row * self._tile_height)
            for row in (range(y0 // self._tile_height, (y1 - 1) // self._tile_height + 1) if y1 > y0 else ())
            for column in (range(x0 // self._tile_width, (x1 - 1) // self._tile_width + 1) if x1 > x0 else ())
        ]
        stored = [tile for tile in tiles if self._planes[0].counts[tile[0]]]
        whole = len(stored) == len(tiles) and (x1 - x0, y1 - y0) == (width, height)
        result = (
            np.empty((height, width, self._channels), np.uint8) if whole else np.zeros((height, width, 4), np.uint8)
        )
        for (index, x, y), slot in zip(stored, self._take_slots([index for index, _, _ in stored]), strict=True):
            with slot.lock:
                if slot.pixels is None:
                    slot.pixels = self._decode(index, min(self._tile_width, self._width - x), self._height - y)
            a, b = max(x0, x), min(x1, x + self._tile_width)
            c, d = max(y0, y), min(y1, y + self._tile_height)
            region = result[c - top : d - top, a - left : b - left]
            if not whole:
                region[..., 3] = 255
            region[..., : self._channels] = slot.pixels[c - y : d - y, a - x : b - x]
        return result

    def _take_slots(self, indices: list[int]) -> list[_Slot]:
        slots = []
        with self._lock:
            for index in indices:
                slots.append(self._cache.pop(index) if index in self._cache else _Slot())
                self._uses[index] -= 1
                if self._uses[index] > 0:
                    self._cache[index] = slots[-1]
            while len(self._cache) > self._capacity:
                self._cache.popitem(last=False)
        return slots

    def _decode(self, index: int, width: int, rows_left: int) -> np.ndarray:
        height, channels = min(self._tile_height, rows_left), []
        for plane in self._planes:
            count = plane.counts[index]
            try:
                if not 0 <= plane.offsets[index] <= plane.offsets[index] + count <= self._file.size:
                    raise ValueError("the file is cut short")
                data = os.pread(self._file.fileno(), count, plane.offsets[index])  # an OSError fails the whole slide
                if len(data) != count:
                    raise ValueError("the file is cut short")
                pixels = plane.decode(data, index)
                if pixels.shape[0] < height or pixels.shape[1] < width:
                    raise ValueError("it has the wrong size")
            except (ValueError, RuntimeError, LookupError, TypeError, ArithmeticError, struct.error) as error:
                kind = CorruptTile if str(error).startswith(CORRUPT_JPEG) else ItemError
                raise kind(f"Tile {index} is damaged: {brief(error)}.") from error
            channels.append(pixels[:height, :width])
        return channels[0] if len(channels) == 1 else np.concatenate(channels, axis=2)


def require_side(width: int, height: int) -> None:
    if not 0 < min(width, height) <= max(width, height) <= MAX_SLIDE_SIDE:
        raise UnitError(
            f"It claims {width:,} × {height:,} pixels; the limit is 1 to {MAX_SLIDE_SIDE:,} a side.",
            "The file is probably damaged; copy it again.",
        )


def require_within_limits(page: Any) -> None:
    require_side(page.imagewidth, page.imagelength)
    width, height = _piece_size(page)
    if width * height > MAX_PIXELS_AT_ONCE:
        raise UnitError(
            f"It is stored in pieces of {width:,} × {height:,} pixels; the limit is {MAX_PIXELS_AT_ONCE:,} pixels.",
            CONVERT,
        )


def _piece_size(page: Any) -> tuple[int, int]:
    rows = _RAW_STRIP_ROWS if _is_raw_block(page) else page.rowsperstrip
    return page.tilewidth or page.imagewidth, page.tilelength or rows


def _is_raw_block(page: Any) -> bool:
    return bool(not page.is_tiled and page.is_final)


def _planes(frame: Any, tiles: int, is_ycbcr: bool) -> list[_Plane]:
    page = frame.keyframe
    separate, _, height, width, samples = page.shaped
    if _is_raw_block(page):  # often one strip of gigabytes, which we can cut as we like
        starts = np.arange(0, height, _RAW_STRIP_ROWS) * width * samples
        plane_bytes = height * width * samples
        return [
            _Plane(
                (frame.dataoffsets[0] + plane * plane_bytes + starts).tolist(),
                np.diff(starts, append=plane_bytes).tolist(),
                lambda data, _: np.frombuffer(data, np.uint8).reshape(-1, width, samples),
            )
            for plane in range(separate)
        ]
    if len(frame.dataoffsets) != tiles * separate or len(frame.databytecounts) != tiles * separate:
        raise ValueError("its table of tiles does not match its size")
    decode = tile_decoder(frame, is_ycbcr)
    spans = [slice(plane * tiles, (plane + 1) * tiles) for plane in range(separate)]
    return [_Plane(frame.dataoffsets[span], frame.databytecounts[span], decode) for span in spans]
