"""Rectangles out of a TIFF's stored tiles or strips, decoding each of them once."""

from __future__ import annotations

import os
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import simplejpeg
from tifffile import COMPRESSION, PHOTOMETRIC

from wsi_features.errors import ItemError, UnitError, brief
from wsi_features.slides.limits import CONVERT, MAX_PIXELS_AT_ONCE

CORRUPT_JPEG = ("Corrupt JPEG", "Premature end")  # how libjpeg's reports of certain damage begin
_CACHE_BYTES = 256 << 20
_RAW_STRIP_ROWS = 32
_ADOBE_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"  # its last byte, 0 or 1, says RGB or YCbCr


class CorruptTile(ItemError):
    """The data is certainly damaged, and not merely unusual."""


@dataclass(frozen=True)
class _Plane:
    """The stored pieces of one or more channels."""

    offsets: Sequence[int]
    counts: Sequence[int]
    decode: Callable[[bytes, int], np.ndarray]


@dataclass
class _Slot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    pixels: np.ndarray | None = None


class TiledLevel:
    """`pages` holds one page of RGB or RGBA, or one page for each colour."""

    def __init__(self, pages: Sequence[Any]) -> None:
        page = pages[0].keyframe
        self._file = page.parent.filehandle
        self._width, self._height = page.imagewidth, page.imagelength
        self._tile_width = page.tilewidth or self._width
        self._tile_height = page.tilelength or (_RAW_STRIP_ROWS if _is_raw_block(page) else page.rowsperstrip)
        if self._tile_width * self._tile_height > MAX_PIXELS_AT_ONCE:
            raise UnitError(
                f"It is stored in pieces of {self._tile_width:,} × {self._tile_height:,} pixels; "
                f"the limit is {MAX_PIXELS_AT_ONCE:,} pixels.",
                CONVERT,
            )
        self._columns, self._rows = -(-self._width // self._tile_width), -(-self._height // self._tile_height)
        self._planes = [plane for page in pages for plane in _planes(page, self._columns * self._rows)]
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
                if count > self._file.size:
                    raise ValueError("it claims to be larger than the file")
                data = os.pread(self._file.fileno(), count, plane.offsets[index])  # an OSError fails the whole slide
                if len(data) != count:
                    raise ValueError("the file is cut short")
                pixels = plane.decode(data, index)
                if pixels.shape[0] < height or pixels.shape[1] < width:
                    raise ValueError("it has the wrong size")
            except (ValueError, RuntimeError, IndexError) as error:
                kind = CorruptTile if str(error).startswith(CORRUPT_JPEG) else ItemError
                raise kind(f"Tile {index} is damaged: {brief(error)}.") from error
            channels.append(pixels[:height, :width])
        return channels[0] if len(channels) == 1 else np.concatenate(channels, axis=2)


def _is_raw_block(page: Any) -> bool:
    return bool(not page.is_tiled and page.is_final)


def _planes(frame: Any, tiles: int) -> list[_Plane]:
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
    if page.compression == COMPRESSION.JPEG:
        decode = _jpeg_decoder(frame.jpegtables, samples, page.photometric == PHOTOMETRIC.YCBCR)
    else:
        decode_segment = page.decode

        def decode(data: bytes, index: int) -> np.ndarray:
            return decode_segment(data, index)[0][0]

    spans = [slice(plane * tiles, (plane + 1) * tiles) for plane in range(separate)]
    return [_Plane(frame.dataoffsets[span], frame.databytecounts[span], decode) for span in spans]


def _jpeg_decoder(tables: bytes | None, samples: int, is_ycbcr: bool) -> Callable[[bytes, int], np.ndarray]:
    """simplejpeg, because imagecodecs and Pillow fill the rest of a damaged tile with grey and say nothing."""
    head = b"\xff\xd8" + _ADOBE_MARKER + bytes([is_ycbcr]) + _without_headers(tables or b"")[:-2]
    colours = "GRAY" if samples == 1 else "RGB"
    return lambda data, _: decode_jpeg(head + _without_headers(data), colours)


def decode_jpeg(stream: bytes, colours: str = "RGB") -> np.ndarray:
    try:
        return simplejpeg.decode_jpeg(stream, colours, strict=True)
    except ValueError as error:
        if not re.search(r": \d extraneous bytes", str(error)):  # a few are an encoder's padding
            raise
        return simplejpeg.decode_jpeg(stream, colours, strict=False)


def _without_headers(stream: bytes) -> bytes:
    """Drop the start marker and application segments: in a TIFF, the tags say what the colours are."""
    position = 2
    while b"\xff\xe0" <= stream[position : position + 2] <= b"\xff\xef":
        position += 2 + int.from_bytes(stream[position + 2 : position + 4])
    return stream[position:]
