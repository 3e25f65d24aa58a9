"""JPEG 2000 tiles: at half size, and with Aperio's YCbCr converted as OpenSlide converts it.

imagecodecs has an option for neither, so we say what we want in the stream's own headers.
"""

import math
import struct
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import cv2
import imagecodecs
import numpy as np

from wsi_features.base.jpeg import require_size

_START = b"\xff\x4f\xff\x51"
# The second bytes of the markers.
_SIZE = 0x51
_CODING = 0x52
_QUANTISATION = 0x5C
_COMMENT = 0x64
_TILE_PART = 0x90
_BYTES_PER_BAND = (1, 0, 2)  # by the style of quantisation
_PALETTE_BITS = 26


class StreamHeader(NamedTuple):
    width: int
    height: int
    is_subsampled: bool


def header_of(data: bytes) -> StreamHeader:
    start = data.index(_START) + 8
    right, bottom, left, top = struct.unpack_from(">IIII", data, start)
    return StreamHeader(right - left, bottom - top, data[start + 38 : start + 40] != b"\1\1")


def is_converted_by_decoder(data: bytes) -> bool:
    """Whether the stream's own colour transform is on, so that it decodes to RGB whatever a tag says."""
    position = data.index(_START) + 2
    while data[position + 1] != _CODING:
        position += 2 + int.from_bytes(data[position + 2 : position + 4])
    return bool(data[position + 8])


def decode(data: bytes, most_pixels: int) -> np.ndarray:
    require_size(header_of(data)[:2], most_pixels)
    return np.atleast_3d(imagecodecs.jpeg2k_decode(data))


def decode_as_openslide(data: bytes, most_pixels: int) -> np.ndarray:
    """Decode Aperio's 33003 as OpenSlide does.

    imagecodecs would truncate, which is a level off in nearly half of the values.
    """
    width, height, is_subsampled = header_of(data)
    require_size((width, height), most_pixels)
    if not is_subsampled:
        luma, blue, red = cv2.split(imagecodecs.jpeg2k_decode(data))
        return _converted(luma, cv2.merge([red, blue]), 1)
    wide = imagecodecs.jpeg2k_decode(_with_palette(data[data.index(_START) :], width, height))
    if wide.dtype != "<u4":
        raise ValueError("it has other channels than the file says")
    if width % 2:
        wide = np.pad(wide, ((0, 0), (0, 1), (0, 0)))
    pairs = wide.view(np.uint8).reshape(height, -1, 24)
    luma, chroma = np.empty((2, *pairs.shape[:2], 2), np.uint8)
    cv2.mixChannels([pairs], [luma, chroma], [1, 0, 13, 1, 2, 2, 10, 3])
    return _converted(luma.reshape(height, -1), chroma, 2)[:, :width]


def halving(decode_stream: Callable[[bytes, int], np.ndarray]) -> Callable[[bytes, int], np.ndarray]:
    """Make a decoder that gives half the size: by decoding less of the stream if it can, and else by shrinking."""

    def decode_half(data: bytes, index: int) -> np.ndarray:
        try:
            smaller = _halved(data)
        except ValueError:
            return cv2.resize(decode_stream(data, index), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        return decode_stream(smaller, index)

    return decode_half


def _halved(data: bytes) -> bytes:
    """Return the stream as if it had one resolution fewer. The finest one's packets come last, and go unread."""
    position = data.index(_START) + 2
    segments = {}
    while data[position + 1] != _TILE_PART:
        marker = data[position + 1]
        end = position + 2 + int.from_bytes(data[position + 2 : position + 4])
        segments[marker] = bytearray(data[position + 4 : end])
        position = end
    segments.pop(_COMMENT, None)
    if segments.keys() != {_SIZE, _CODING, _QUANTISATION} or data[position + 12 : position + 14] != b"\xff\x93":
        raise ValueError("it has headers that we cannot halve")
    size = segments[_SIZE]
    coding = segments[_CODING]
    steps = segments[_QUANTISATION]
    extents = struct.unpack_from(">8I", size, 2)
    has_precincts = coding[0] & 1
    order = coding[1]
    layers = int.from_bytes(coding[2:4])
    levels = coding[5]
    has_offsets = any(extents[2:4] + extents[6:])
    is_one_tile = not has_offsets and extents[4] >= extents[0] and extents[5] >= extents[1]
    is_by_resolution = order in (1, 2) or (order == 0 and layers == 1)
    if not (is_one_tile and levels and is_by_resolution):
        raise ValueError("its finest resolution does not come last")
    struct.pack_into(">8I", size, 2, *(-(-extent // 2) for extent in extents))
    coding[5] -= 1
    if has_precincts:
        del coding[-1]
    del steps[len(steps) - 3 * _BYTES_PER_BAND[steps[0] & 31] :]
    head = b"".join(struct.pack(">BBH", 0xFF, key, len(value) + 2) + value for key, value in segments.items())
    return _START[:2] + head + data[position:]


def _converted(luma: np.ndarray, chroma: np.ndarray, sharing: int) -> np.ndarray:
    """Convert YCbCr to RGB. `chroma` holds Cr and Cb, each pair of which serves `sharing` pixels of a row."""
    keys = chroma.view("<u2").astype(np.intp)
    pixels = cv2.cvtColor(luma, cv2.COLOR_GRAY2RGBA)
    for table, shift in zip(_colour_shifts(sharing), (cv2.add, cv2.subtract), strict=True):
        shift(pixels, table.take(keys, mode="wrap").view(np.uint8).reshape(pixels.shape), pixels)
    return cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)


@cache
def _colour_shifts(sharing: int) -> list[np.ndarray]:
    """Tabulate by 256 Cb + Cr what is added to Y and what is taken from it, as the bytes of that many RGBA pixels."""

    def rounded(values: np.ndarray) -> np.ndarray:
        return np.trunc(values + np.copysign(0.5, values)).astype(np.int64)

    blue, red = np.mgrid[-128:128, -128:128].reshape(2, -1)
    green = (rounded(65536 * (0.5 - 0.34414 * blue)) + rounded(-65536 * 0.71414 * red)) >> 16
    shifts = np.stack([rounded(1.402 * red), green, rounded(1.772 * blue), 0 * green] * sharing, axis=1)
    return [np.maximum(side, 0).astype(np.uint8).view(f"u{4 * sharing}").ravel() for side in (shifts, -shifts)]


def _with_palette(stream: bytes, width: int, height: int) -> bytes:
    return _palette_boxes(width, height) + _box(b"jp2c", stream)


@cache
def _palette_boxes(width: int, height: int) -> bytes:
    """Make a JP2 head whose palette spreads the channels so far that the decoder's conversion to RGB loses nothing.

    Red and blue then hold Y in their second byte, and Cr and Cb in their third.
    """
    middle = 1 << (_PALETTE_BITS - 1)
    palette = b""
    for value in range(256):
        luma = 256 * value + 128
        blue = middle + math.ceil(65536 * value / 1.772)
        red = middle + math.ceil(65536 * value / 1.402)
        palette += struct.pack(">3I", luma, blue, red)
    head = (
        _box(b"ihdr", struct.pack(">IIHBBBB", height, width, 3, 7, 7, 0, 0))
        + _box(b"colr", struct.pack(">BBBI", 1, 0, 0, 18))  # sYCC
        + _box(b"pclr", struct.pack(">HB3B", 256, 3, *[_PALETTE_BITS - 1] * 3) + palette)
        + _box(b"cmap", b"".join(struct.pack(">HBB", channel, 1, channel) for channel in range(3)))
    )
    return _box(b"jP  ", b"\r\n\x87\n") + _box(b"ftyp", b"jp2 \0\0\0\0jp2 ") + _box(b"jp2h", head)


def _box(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I", len(content) + 8) + kind + content
