"""Hamamatsu's NDPI, where a level is one JPEG. Each stretch between restart markers decodes by itself."""

import struct
from typing import Any

import numpy as np

from wsi_features.base.jpeg import decode_jpeg, frame_position
from wsi_features.slides.readers.decoding.tiles import Decode, Piece, StoredTiles
from wsi_features.slides.readers.storage.slide_file import SlideFile

_STACK_ROWS = 64  # a stretch is only 8 rows high, so several are decoded in one call
_RESTARTS = [bytes([0xFF, 0xD0 + number]) for number in range(8)]
_END = b"\xff\xd9"
_MARKERS = {*_RESTARTS, _END}


def ndpi_tiles(file: SlideFile, page: Any, shrink: int = 1) -> StoredTiles:
    """Describe a level's tiles. OpenSlide adds levels between the stored ones by having libjpeg `shrink` them."""
    header = page.jpegheader
    offsets = page.dataoffsets
    counts = page.databytecounts
    frame = frame_position(header)
    # Chroma that is subsampled vertically would be blended across the joins.
    has_every_chroma_row = header[frame + 7] & 15 == 1
    stack = max(1, _STACK_ROWS // page.tilelength) if has_every_chroma_row else 1
    columns = -(-page.imagewidth // page.tilewidth)
    sizes = np.add.reduceat(np.reshape(counts, (-1, columns)), np.arange(0, len(counts) // columns, stack))

    def pieces(index: int) -> list[Piece]:
        row, column = divmod(index, columns)
        stretches = range(row * stack * columns + column, min((row + 1) * stack * columns, len(counts)), columns)
        return [(file, offsets[number], counts[number]) for number in stretches]

    def joined(data: list[bytes]) -> bytes:
        new_size = struct.pack(">HH", len(data) * page.tilelength, page.tilewidth)
        parts = [header[: frame + 1], new_size, header[frame + 5 :]]
        for number, stretch in enumerate(data):
            if stretch[-2:] not in _MARKERS:
                raise ValueError("a restart marker is not where the file says")
            is_last = number == len(data) - 1
            parts.append(stretch[:-2])
            parts.append(_END if is_last else _RESTARTS[number % 8])
        return b"".join(parts)

    def decoder(factor: int) -> Decode:
        return lambda data, _: decode_jpeg(joined(data), shrink=factor)

    return StoredTiles(
        page.imagewidth // shrink,
        page.imagelength // shrink,
        page.tilewidth // shrink,
        page.tilelength * stack // shrink,
        channels=3,
        sizes=sizes.ravel(),
        pieces=pieces,
        decode=decoder(shrink),
        decode_half=decoder(2 * shrink) if shrink < 8 else None,
        decode_into=lambda data, _, target: decode_jpeg(joined(data), shrink=shrink, target=target),
    )
