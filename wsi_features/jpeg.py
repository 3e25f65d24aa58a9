"""Decoding JPEG so that damage is noticed."""

import re
import struct
from collections.abc import Iterator

import numpy as np
import simplejpeg

FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA, 0xCB)
# How libjpeg's reports of certain damage begin, and ours.
CORRUPT_JPEG = ("Corrupt JPEG", "Premature end", "It claims")


def decode_jpeg(stream: bytes, colours: str = "RGB", most_pixels: int | None = None) -> np.ndarray:
    """simplejpeg, because imagecodecs and Pillow fill the rest of a damaged picture with grey and say nothing."""
    if most_pixels:
        frame = next((content for marker, content in segments(stream) if marker in FRAME_MARKERS), bytes(5))
        require_size(struct.unpack_from(">HH", frame, 1)[::-1], most_pixels)
    try:
        return simplejpeg.decode_jpeg(stream, colours, strict=True)
    except ValueError as error:
        if not re.search(r": \d extraneous bytes", str(error)):  # a few are an encoder's padding
            raise
        return simplejpeg.decode_jpeg(stream, colours, strict=False)


def segments(stream: bytes) -> Iterator[tuple[int, bytes]]:
    """Each marker of a JPEG's header, with its content."""
    position = 2
    while stream[position : position + 1] == b"\xff" and stream[position + 1 : position + 2] not in (b"", b"\xda"):
        end = position + 2 + int.from_bytes(stream[position + 2 : position + 4])
        yield stream[position + 1], stream[position + 4 : end]
        position = end


def require_size(size: tuple[int, ...], most_pixels: int) -> None:
    width, height = size
    if width * height > 4 * most_pixels + 4096:  # some writers pad
        raise ValueError(f"It claims {width:,} × {height:,} pixels, far more than a tile has")
