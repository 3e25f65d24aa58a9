"""Where DICOM files keep the frames of a level."""

import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from wsi_features.slides.readers.decoding import jpeg_2000
from wsi_features.slides.readers.decoding.tile_codecs import (
    DecodePiece,
    JpegDecoder,
    could_be_ycbcr,
    from_ycbcr,
    jpeg_says_ycbcr,
    sampled_tiles,
)
from wsi_features.slides.readers.decoding.tiles import DECODING_ERRORS, Decode, DecodeInto, Piece, StoredTiles
from wsi_features.slides.readers.storage import dicom
from wsi_features.slides.readers.storage.slide_file import SlideFile

_RAW = "1.2.840.10008.1.2.1"
_JPEG = "1.2.840.10008.1.2.4.50"
_JPEG_2000 = ("1.2.840.10008.1.2.4.90", "1.2.840.10008.1.2.4.91")
_PER_FRAME_GROUPS = 0x52009230
_ITEM = b"\xfe\xff\x00\xe0"
# pydicom takes a minute over the groups of 100,000 frames, so the few elements that we need are sought as bytes.
_POSITION = re.compile(rb"\x48\0\x1e\x02SL\x04\0(.{4})\x48\0\x1f\x02SL\x04\0(.{4})", re.DOTALL)
_LONG_TABLE = re.compile(rb"\xe0\x7f\x01\0OV\0\0(.{4})", re.DOTALL)
_PIXEL_DATA = re.compile(rb"\xe0\x7f\x10\0O[BW]\0\0.{4}", re.DOTALL)
_FIRST_LOOK_BYTES = 1 << 16
_STREAM_HEADER_BYTES = 1 << 13


@dataclass(frozen=True)
class Instance:
    """One file of a DICOM series."""

    file: SlideFile
    header: Any  # as far as the groups of the frames
    header_end: int  # an offset in the file

    @classmethod
    def of(cls, file: SlideFile) -> "Instance":
        stream = file.stream()
        header = dicom.read_until(stream, _PER_FRAME_GROUPS)
        return cls(file, header, stream.tell())

    @cached_property
    def before_pixels(self) -> tuple[bytes, int]:
        """Return what lies between the header and the pixels, and where those start."""
        rest = b""
        while True:
            pixel_data = _PIXEL_DATA.search(rest)
            if pixel_data:
                return rest[: pixel_data.start()], self.header_end + pixel_data.end()
            unread = self.file.size - self.header_end - len(rest)
            if not unread:
                raise ValueError("it has no pixels")
            count = min(max(len(rest), _FIRST_LOOK_BYTES), unread)
            rest += self.file.read(self.header_end + len(rest), count)

    @cached_property
    def may_hold_ycbcr(self) -> bool | None:
        """Whether its first frame may decode to YCbCr, or None if that frame leaves no doubt of the tag."""
        syntax = self.header.file_meta.TransferSyntaxUID
        is_tagged_ycbcr = self.header.PhotometricInterpretation != "RGB"
        if syntax not in (_JPEG, *_JPEG_2000):
            return None
        start = _past_item(self.file, self.before_pixels[1]) + 8
        stream = self.file.read(start, min(_STREAM_HEADER_BYTES, self.file.size - start))
        if syntax == _JPEG:
            stated = jpeg_says_ycbcr(stream)
            return None if stated == is_tagged_ycbcr else stated
        if jpeg_2000.header_of(stream).is_subsampled:  # our decoder converts it, and OpenSlide's may not
            return False
        if is_tagged_ycbcr and not jpeg_2000.is_converted_by_decoder(stream):
            return True
        return None

    @property
    def level_size(self) -> tuple[int, int] | None:
        """Return the size of its level, or None for a label or an overview."""
        if "VOLUME" not in self.header.get("ImageType", ()):
            return None
        return self.header.TotalPixelMatrixColumns, self.header.TotalPixelMatrixRows


def dicom_tiles(instances: Sequence[Instance]) -> StoredTiles:
    """Describe one level's tiles, from one file or from the parts of a concatenation. Raises ValueError if unusual."""
    instances = sorted(instances, key=lambda instance: instance.header.get("ConcatenationFrameOffsetNumber", 0))
    header = instances[0].header
    if len(instances) > 1 and not all(instance.header.get("ConcatenationUID") for instance in instances):
        raise ValueError("several files hold the level")
    width = header.TotalPixelMatrixColumns
    height = header.TotalPixelMatrixRows
    table = _tile_table(instances, columns=-(-width // header.Columns), rows=-(-height // header.Rows))

    def pieces(index: int) -> list[Piece]:
        number, offset, count = table[index].tolist()
        return [(instances[number].file, offset, count)]

    def stored_tiles(is_ycbcr: bool) -> StoredTiles:
        decoders = _decoders(header, is_ycbcr)
        return StoredTiles(width, height, header.Columns, header.Rows, 3, table[:, 2], pieces, *decoders)

    may_hold_ycbcr = instances[0].may_hold_ycbcr
    if may_hold_ycbcr is None:
        return stored_tiles(header.file_meta.TransferSyntaxUID == _JPEG and header.PhotometricInterpretation != "RGB")
    return stored_tiles(may_hold_ycbcr and could_be_ycbcr(_samples(stored_tiles(is_ycbcr=False))))


def _tile_table(instances: Sequence[Instance], columns: int, rows: int) -> np.ndarray:
    """Make a row for each tile, with the number of its instance, its offset and its length in bytes."""
    header = instances[0].header
    frame_tables = []
    positions = []
    for number, instance in enumerate(instances):
        bounds, stated_positions = _frames(instance)
        numbers = np.full(len(bounds) - 1, number)
        frame_tables.append(np.stack([numbers, bounds[:-1], np.diff(bounds)], axis=1))
        positions.append(stated_positions)
    frames = np.concatenate(frame_tables)
    if header.get("DimensionOrganizationType") == "TILED_FULL":
        return frames[: columns * rows]  # further focal planes follow the first
    places, offsets = np.divmod(np.concatenate(positions) - 1, (header.Columns, header.Rows))
    indices = np.asarray(np.ravel_multi_index(places.T[::-1], (rows, columns)))
    if offsets.any() or not len(np.unique(indices)) == len(indices) == len(frames):
        raise ValueError("its frames do not form one plane of tiles")
    table = np.zeros((columns * rows, 3), np.int64)
    table[indices] = frames
    return table


def _samples(tiles: StoredTiles) -> Iterator[np.ndarray]:
    for index in sampled_tiles(tiles.sizes):
        row, column = divmod(index, -(-tiles.width // tiles.tile_width))
        with suppress(*DECODING_ERRORS):  # a damaged frame is reported when it is read
            tile = tiles.decode([file.read(offset, count) for file, offset, count in tiles.pieces(index)], index)
            yield tile[: tiles.height - row * tiles.tile_height, : tiles.width - column * tiles.tile_width]


def _frames(instance: Instance) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets between which the frames lie, and the positions that they state."""
    file = instance.file
    header = instance.header
    count = int(header.NumberOfFrames)
    rest, start = instance.before_pixels
    packed = b"".join(x + y for x, y in _POSITION.findall(rest))
    positions = np.frombuffer(packed, "<i4").reshape(-1, 2)
    if not 0 < count <= file.size:
        raise ValueError("it has no frames")
    if header.file_meta.TransferSyntaxUID == _RAW:
        return start + np.arange(count + 1) * header.Columns * header.Rows * 3, positions
    first = _past_item(file, start)
    long_table = _LONG_TABLE.search(rest)
    if long_table:
        offsets = np.frombuffer(rest, "<u8", int.from_bytes(long_table[1], "little") // 8, long_table.end())
    else:
        offsets = np.frombuffer(file.read(start + 8, first - start - 8), "<u4")
    bounds = (first + offsets.astype(np.int64)).tolist() or [first]
    known = len(bounds)
    while file.read(bounds[-1], 4) == _ITEM:
        bounds.append(_past_item(file, bounds[-1]))
    if known == count:  # the last frame may have several fragments
        del bounds[count:-1]
    if len(bounds) != count + 1 or (np.diff(bounds) <= 0).any():
        raise ValueError("its frames cannot be told apart")
    return np.array(bounds), positions


def _past_item(file: SlideFile, offset: int) -> int:
    return offset + 8 + int.from_bytes(file.read(offset + 4, 4), "little")


def _decoders(header: Any, is_ycbcr: bool) -> tuple[Decode, Decode | None, DecodeInto | None]:
    """Return the `decode`, `decode_half` and `decode_into` of StoredTiles."""
    syntax = header.file_meta.TransferSyntaxUID
    pixels = header.Columns * header.Rows
    if (header.SamplesPerPixel, header.BitsAllocated) != (3, 8):
        raise ValueError("it is not 8-bit colour")
    if syntax == _RAW:

        def decode_raw(data: list[bytes], _: int) -> np.ndarray:
            return np.frombuffer(data[0], np.uint8).reshape(header.Rows, header.Columns, 3)

        return decode_raw, None, None
    if syntax == _JPEG:
        whole = JpegDecoder(None, is_ycbcr, pixels)
        half = JpegDecoder(None, is_ycbcr, pixels, shrink=2)
        return (
            _of_fragments(whole),
            _of_fragments(half),
            lambda data, index, target: whole(_joined(data), index, target),
        )
    if syntax not in _JPEG_2000:
        raise ValueError("we have no decoder for it")

    def decode(data: bytes, _: int) -> np.ndarray:
        if jpeg_2000.header_of(data).is_subsampled:  # as Aperio writes it
            tile = jpeg_2000.decode_as_openslide(data, pixels)
        else:
            tile = jpeg_2000.decode(data, pixels)
        return from_ycbcr(tile) if is_ycbcr else tile

    return _of_fragments(decode), _of_fragments(jpeg_2000.halving(decode)), None


def _of_fragments(decode: DecodePiece) -> Decode:
    return lambda data, index: decode(_joined(data), index)


def _joined(data: list[bytes]) -> bytes:
    """Join the fragments of a frame."""
    (items,) = data
    position = 0
    fragments = []
    while position < len(items):
        tag, length = struct.unpack_from("<4sI", items, position)
        if tag != _ITEM:
            raise ValueError("a frame is not where the file says")
        position += 8 + length
        fragments.append(items[position - length : position])
    return b"".join(fragments)
