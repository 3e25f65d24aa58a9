"""Decoding one stored tile to RGB, whatever the file's tags say of its colours."""

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC

from wsi_features.base.jpeg import FRAME_MARKERS, decode_jpeg, require_size, segments
from wsi_features.slides.readers.decoding import jpeg_2000

DecodePiece = Callable[[bytes, int], np.ndarray]  # from a tile's bytes and its index

_JPEG_2000 = (33003, 33004, 33005, 34712)
_OFTEN_MISTAGGED = (33003, 33004)  # libvips writes YCbCr under an RGB tag, and Bio-Formats true RGB
_LOSSLESS = (COMPRESSION.LZW, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.ZSTD, COMPRESSION.PACKBITS, COMPRESSION.DEFLATE)
_ADOBE_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"  # its last byte, 0 or 1, says RGB or YCbCr
_FROM_YCBCR = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)
_HEADER_BYTES = 1 << 16
_SAMPLED_TILES = 8


def tile_decoder(frame: Any, is_ycbcr: bool) -> DecodePiece:
    """Make a level's decoder. `is_ycbcr` says that the stored channels need converting."""
    page = frame.keyframe
    limit = (page.tilelength or page.rowsperstrip) * (page.tilewidth or page.imagewidth)
    if page.compression == COMPRESSION.JPEG:
        return JpegDecoder(frame.jpegtables, is_ycbcr, limit, "GRAY" if page.shaped[-1] == 1 else "RGB")
    decode_segment = page.decode

    def decode(data: bytes, index: int) -> np.ndarray:
        if page.compression == COMPRESSION.PNG:
            require_size(struct.unpack_from(">II", data, 16), limit)
        is_jpeg_2000 = page.compression in _JPEG_2000  # tifffile refuses it if it is tagged as YCbCr
        pixels = jpeg_2000.decode(data, limit) if is_jpeg_2000 else decode_segment(data, index)[0][0]
        if pixels.dtype.itemsize != page.dtype.itemsize or pixels.shape[2] != page.shaped[-1]:
            raise ValueError("it has other channels than the file says")
        return from_ycbcr(pixels) if is_ycbcr else pixels

    return decode


def half_decoder(frame: Any, is_ycbcr: bool) -> DecodePiece | None:
    page = frame.keyframe
    if page.compression == COMPRESSION.JPEG and page.is_tiled and page.shaped[-1] == 3:
        return JpegDecoder(frame.jpegtables, is_ycbcr, page.tilelength * page.tilewidth, shrink=2)
    return jpeg_2000.halving(tile_decoder(frame, is_ycbcr)) if page.compression in _JPEG_2000 else None


class JpegDecoder:
    """Decodes JPEG tiles that may share their tables, in the colours that we have settled on."""

    def __init__(
        self, tables: bytes | None, is_ycbcr: bool, most_pixels: int, colours: str = "RGB", shrink: int = 1
    ) -> None:
        self._head = b"\xff\xd8" + _ADOBE_MARKER + bytes([is_ycbcr]) + _without_headers(tables or b"")[:-2]
        self._most_pixels = most_pixels
        self._colours = colours
        self._shrink = shrink

    def __call__(self, data: bytes, index: int, target: np.ndarray | None = None) -> np.ndarray:
        stream = self._head + _without_headers(data)
        return decode_jpeg(stream, self._colours, self._most_pixels, self._shrink, target)


def tag_says_ycbcr(page: Any) -> bool:
    return bool(page.photometric == PHOTOMETRIC.YCBCR)


def holds_ycbcr(frame: Any) -> bool:
    """Whether the decoded channels are still YCbCr. A stream's own word counts for more than the tag."""
    page = frame.keyframe
    tagged = tag_says_ycbcr(page)
    if page.shaped[-1] != 3 or page.dtype != np.uint8 or not any(frame.databytecounts):
        return tagged and page.compression == COMPRESSION.JPEG
    fullest = int(np.argmax(frame.databytecounts))
    if page.compression == COMPRESSION.JPEG:
        tables = frame.jpegtables or b"\xff\xd8.."
        stated = jpeg_says_ycbcr(tables[:-2] + _stored(frame, fullest, _HEADER_BYTES)[2:])
        if stated is None or stated == tagged:
            return tagged
        return stated and could_be_ycbcr(_samples(frame))  # some writers put a JFIF marker on anything
    if page.compression in _JPEG_2000:
        if not tagged and page.compression not in _OFTEN_MISTAGGED:
            return False
        with suppress(ValueError, struct.error):
            if jpeg_2000.header_of(_stored(frame, fullest, _HEADER_BYTES)).is_subsampled:  # the decoder converts it
                return False
        return could_be_ycbcr(_samples(frame))
    return tagged and page.compression in _LOSSLESS


def could_be_ycbcr(samples: Iterable[np.ndarray]) -> bool:
    """Judge unconverted tiles. Glass and pale tissue in RGB, taken for YCbCr, give impossible colours."""
    for tile in samples:
        rgb = _as_rgb(tile[::4, ::4])
        is_impossible = ((rgb < -25) | (rgb > 280)).any(axis=-1)
        if not is_impossible.mean() <= 0.02:  # an empty tile gives NaN
            return False
    return True


def sampled_tiles(sizes: Any) -> list[int]:
    """Choose the fullest tile, and a few from all over the level."""
    stored = np.flatnonzero(sizes)
    spread = stored[np.linspace(0, len(stored) - 1, _SAMPLED_TILES).astype(int)].tolist()
    return list(dict.fromkeys([int(np.argmax(sizes)), *spread]))


def from_ycbcr(pixels: np.ndarray) -> np.ndarray:
    return np.clip(_as_rgb(pixels) + 0.5, 0, 255).astype(np.uint8)


def _samples(frame: Any) -> Iterator[np.ndarray]:
    page = frame.keyframe
    decode = tile_decoder(frame, is_ycbcr=False)
    width = page.tilewidth or page.imagewidth
    height = page.tilelength or page.rowsperstrip
    for index in sampled_tiles(frame.databytecounts):
        row, column = divmod(index, -(-page.imagewidth // width))
        with suppress(ValueError, RuntimeError, IndexError, struct.error):  # a damaged tile is reported when it is read
            tile = decode(_stored(frame, index), index)
            inside = tile[: page.imagelength - row * height, : page.imagewidth - column * width]
            if inside.size:
                yield inside


def _as_rgb(ycbcr: np.ndarray) -> np.ndarray:
    return (ycbcr - np.array([0, 128, 128], np.float32)) @ _FROM_YCBCR


def _stored(frame: Any, index: int, most: int | None = None) -> bytes:
    file = frame.parent.filehandle
    file.seek(frame.dataoffsets[index])
    return file.read(min(frame.databytecounts[index], most or file.size))


def jpeg_says_ycbcr(stream: bytes) -> bool | None:
    """Say whether a JPEG's own markers declare YCbCr, or return None if they do not tell."""
    is_ycbcr = None
    for marker, content in segments(stream):
        if marker == 0xEE and content.startswith(b"Adobe"):
            return content[11:12] != b"\0"
        if marker == 0xE0 and content.startswith(b"JFIF"):
            is_ycbcr = True
        elif marker in FRAME_MARKERS:
            if content[6::3] == b"RGB":
                return False
            if len(set(content[7::3])) > 1:  # only chroma is subsampled
                is_ycbcr = True
    return is_ycbcr


def _without_headers(stream: bytes) -> bytes:
    """Drop the start marker and the application segments, since we have settled what the colours are."""
    position = 2
    while b"\xff\xe0" <= stream[position : position + 2] <= b"\xff\xef":
        position += 2 + int.from_bytes(stream[position + 2 : position + 4])
    return stream[position:]
