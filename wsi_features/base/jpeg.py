"""Decoding JPEG so that damage is noticed."""

import math
import re
import struct
from collections.abc import Iterator

import numpy as np
import simplejpeg

FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA, 0xCB)
# How libjpeg's reports of certain damage begin, and ours.
CORRUPT_JPEG = ("Corrupt JPEG", "Premature end", "It claims")


def decode_jpeg(
    stream: bytes,
    colours: str = "RGB",
    most_pixels: int | None = None,
    shrink: int = 1,
    target: np.ndarray | None = None,
) -> np.ndarray:
    """Decode at 1, 1/2, 1/4 or 1/8 of the size. If the result has the shape of `target`, it is that very array."""
    # simplejpeg, because imagecodecs and Pillow fill the rest of a damaged picture with grey and say nothing.
    least_height = 0
    least_width = 0
    if most_pixels or shrink > 1 or target is not None:
        height, width = struct.unpack_from(">HH", stream, frame_position(stream) + 1)
        shape = (math.ceil(height / shrink), math.ceil(width / shrink))
        channels = 1 if colours == "GRAY" else 3
        if target is not None and target.shape != (*shape, channels):
            target = None
        if most_pixels:
            require_size((width, height), most_pixels)
        if shrink > 1:
            least_height, least_width = shape
    options = {"min_height": least_height, "min_width": least_width, "buffer": target}
    try:
        pixels = simplejpeg.decode_jpeg(stream, colours, strict=True, **options)
    except ValueError as error:
        if not re.search(r": \d extraneous bytes", str(error)):  # a few are an encoder's padding
            raise
        pixels = simplejpeg.decode_jpeg(stream, colours, strict=False, **options)
    if target is None:
        return pixels
    return target if pixels.shape == target.shape else pixels.copy()


def frame_position(stream: bytes) -> int:
    """Return where the frame's header begins: a byte of precision, then the height and the width."""
    position = 2
    last = len(stream) - 8
    while position < last and stream[position] == 0xFF:
        marker = stream[position + 1]
        if marker in FRAME_MARKERS:
            return position + 4
        if marker == 0xFF:  # a byte of padding
            position += 1
        else:
            length = 256 * stream[position + 2] + stream[position + 3]
            position += 2 + length
    raise ValueError("it has no JPEG frame")


def segments(stream: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each marker of a JPEG's header, with its content."""
    position = 2
    while stream[position : position + 1] == b"\xff":
        if stream[position + 1 : position + 2] in (b"", b"\xda"):  # the stream ends, or the pixels begin
            return
        end = position + 2 + int.from_bytes(stream[position + 2 : position + 4])
        yield stream[position + 1], stream[position + 4 : end]
        position = end


def require_size(size: tuple[int, ...], most_pixels: int) -> None:
    """Refuse a picture whose header claims far more pixels than expected, before any memory is taken for it."""
    width, height = size
    if width * height > 4 * most_pixels + 4096:  # some writers pad
        raise ValueError(f"It claims {width:,} × {height:,} pixels, far more than a tile has")
