"""Where a TIFF keeps the tiles or strips of a level."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from wsi_features.slides.readers import profiles
from wsi_features.slides.readers.decoding.tile_codecs import DecodePiece, JpegDecoder, half_decoder, tile_decoder
from wsi_features.slides.readers.decoding.tiles import Decode, Piece, StoredTiles, require_side, require_tile
from wsi_features.slides.readers.storage.slide_file import Range, SlideFile

_RAW_STRIP_ROWS = 32


class _Plane(NamedTuple):
    """The stored pieces of one or more channels."""

    offsets: Sequence[int]
    counts: Sequence[int]
    decode: DecodePiece


def tiff_tiles(file: SlideFile, frames: Sequence[Any], is_ycbcr: bool) -> StoredTiles:
    """Describe a TIFF level's tiles. `frames` holds one page of RGB or RGBA, or one page for each colour."""
    page = frames[0].keyframe
    require_within_limits(page)
    planes: list[_Plane] = []
    for frame in frames:
        planes += _planes(frame, is_ycbcr)
    table_lengths = {len(plane.offsets) for plane in planes} | {len(plane.counts) for plane in planes}
    if len(table_lengths) > 1:
        raise ValueError("its table of tiles does not match its size")

    offsets, counts, decode = planes[0]
    half = half_decoder(frames[0], is_ycbcr)
    tiles = StoredTiles(
        page.imagewidth,
        page.imagelength,
        *_piece_size(page),
        channels=len(frames) * page.samplesperpixel,
        sizes=np.array(counts),
        pieces=lambda index: [(file, offsets[index], counts[index])],
        decode=of_one_piece(decode),
        decode_half=of_one_piece(half) if half else None,
    )
    if len(planes) == 1 and isinstance(decode, JpegDecoder):
        return replace(tiles, decode_into=lambda data, index, target: decode(data[0], index, target))
    if len(planes) == 1:
        return tiles

    def decode_planes(data: list[bytes], index: int) -> np.ndarray:
        return np.concatenate([plane.decode(piece, index) for plane, piece in zip(planes, data, strict=True)], axis=2)

    def pieces(index: int) -> list[Piece]:
        return [(file, plane.offsets[index], plane.counts[index]) for plane in planes]

    return replace(tiles, pieces=pieces, decode=decode_planes, decode_half=None)


def of_one_piece(decode: DecodePiece) -> Decode:
    return lambda data, index: decode(data[0], index)


def tag_ranges(page: Any, *, with_profile: bool = False) -> list[Range]:
    """Return where its tags' values lie. A colour profile can take megabytes, and is seldom wanted."""
    return [(tag.valueoffset, tag.valuebytecount) for tag in page.tags if with_profile or tag.code != profiles.TIFF_TAG]


def require_within_limits(page: Any) -> None:
    require_side(page.imagewidth, page.imagelength)
    require_tile(*_piece_size(page))


def _piece_size(page: Any) -> tuple[int, int]:
    rows = _RAW_STRIP_ROWS if _is_raw_block(page) else page.rowsperstrip
    return page.tilewidth or page.imagewidth, page.tilelength or rows


def _is_raw_block(page: Any) -> bool:
    return bool(not page.is_tiled and page.is_final)


def _planes(frame: Any, is_ycbcr: bool) -> list[_Plane]:
    page = frame.keyframe
    separate, _, height, width, samples = page.shaped
    if _is_raw_block(page):  # often one strip of gigabytes, which we can cut as we like
        dtype = page.dtype.newbyteorder(page.parent.byteorder)
        starts = np.arange(0, height, _RAW_STRIP_ROWS) * width * samples * dtype.itemsize
        plane_bytes = height * width * samples * dtype.itemsize
        return [
            _Plane(
                (frame.dataoffsets[0] + plane * plane_bytes + starts).tolist(),
                np.diff(starts, append=plane_bytes).tolist(),
                lambda data, _: np.frombuffer(data, dtype).reshape(-1, width, samples),
            )
            for plane in range(separate)
        ]
    decode = tile_decoder(frame, is_ycbcr)
    per_plane = -(-len(frame.dataoffsets) // separate)
    spans = [slice(plane * per_plane, (plane + 1) * per_plane) for plane in range(separate)]
    return [_Plane(frame.dataoffsets[span], frame.databytecounts[span], decode) for span in spans]
