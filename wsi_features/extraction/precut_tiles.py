"""A folder of pre-cut tiles as a bag that holds its own pixels."""

import os
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import mode

import cv2
import imagecodecs
import numpy as np

from wsi_features.base import liveness
from wsi_features.base.errors import ItemError, UnitError
from wsi_features.base.jpeg import decode_jpeg
from wsi_features.base.pixels import Picture, Shape, resample
from wsi_features.extraction.pictures import decode_picture
from wsi_features.slides.bags.dialects import Bag, read_bag
from wsi_features.slides.bags.patches import STRIP_PIXELS
from wsi_features.slides.limits import MAX_READ_SIZE
from wsi_features.slides.lists.entry import Entry
from wsi_features.slides.readers.storage.tile_folders import TileFolder
from wsi_features.slides.readers.storage.tile_names import positions_of
from wsi_features.store.identity import InputWatch, digest

_SAMPLED = 9  # tiles, whose commonest shape is the bag's
_LARGEST_FILE = 1 << 28
_CHECKED_TOGETHER = 2048
_CHECKING_THREADS = 8  # for storage that answers slowly
_TOLERANCE = 1.15  # between a tile's shape and the bag's
_LARGEST_IN_STRIPS = 128  # pixels a side; joining larger tiles costs more than it saves
_PLAIN_PNG = b"\x08\x02"  # eight bits of RGB


def given_bag(entry: Entry) -> Bag:
    """Read the bag that an entry comes with, which is a file or a folder of tiles."""
    assert entry.bag
    return _bag_of_tiles(entry.tiles) if entry.tiles else read_bag(entry.bag)


def _bag_of_tiles(folder: TileFolder) -> Bag:
    if not folder.path.is_dir():
        raise UnitError(f"Its folder of tiles, {folder.path}, does not exist.", "Check its id, and --tiles.")
    names = folder.names()
    _require_one_file_each(names)
    shape = _usual_shape(folder.path, names) if names else (1, 1)
    positions = positions_of(names, shape[1])
    return Bag(
        dialect="tiles",
        coords=positions.coords,
        size=min(shape),
        footprint=round(positions.side * min(shape) / shape[1]),
        pixels=tiles_digest(folder.path, names),
        has_coords=positions.kind != "unknown",
        tile_names=names,
        tile_shape=shape,
        positions=positions.kind,
    )


def _require_one_file_each(names: Sequence[str]) -> None:
    """Of two files that differ only in their format, one is the other's mask or copy, and we cannot tell which."""
    by_stem: dict[str, str] = {}
    for name in names:
        first = by_stem.setdefault(name.rpartition(".")[0], name)
        if first != name:
            ending = first.rpartition(".")[2]
            raise UnitError(
                f"It has two files for one tile, {first} and {name}. One may be a mask or a copy.",
                rf"Choose a format, as with --tile-pattern '([^/]+)/[^/]+\.{ending}$', or move the others away.",
            )


def tiles_digest(folder: Path, names: Sequence[str]) -> str:
    """Digest the tiles' names and contents, which a move or a copy leaves as they are."""

    def checksums(start: int) -> list[int]:
        return [_checksum(f"{folder}/{name}") for name in names[start : start + _CHECKED_TOGETHER]]

    starts = range(0, len(names), _CHECKED_TOGETHER)
    with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
        return digest([names, list(pool.map(checksums, starts))])


def _checksum(path: str) -> int:
    liveness.working.set()
    try:
        return zlib.crc32(_content(path))
    except ItemError:  # it costs only itself
        return -1


def _spread_out(names: Sequence[str]) -> Iterator[str]:
    """Yield a few evenly spread names, and then the others likewise, in case too few can be read."""
    stride = len(names) // _SAMPLED + 1
    for start in range(stride):
        yield from names[start::stride]


def _usual_shape(folder: Path, names: Sequence[str]) -> Shape:
    shapes = []
    reason = ""
    for name in _spread_out(names):
        try:
            shapes.append(read_tile(folder, name).shape[:2])
        except ItemError as error:
            reason = reason or f"{name}: {error.cause}"
        if len(shapes) == _SAMPLED:
            break
    if not shapes:
        raise UnitError(f"None of its tiles can be read. {reason}", "Copy the folder again.")
    height, width = mode(sorted(shapes, reverse=True))
    if max(height, width) > MAX_READ_SIZE:
        raise UnitError(f"At {width:,} × {height:,} pixels, its pictures are no tiles.", "Give them with --slides.")
    return height, width


def read_tile(folder: Path, name: str) -> np.ndarray:
    """Read a tile as 8-bit RGB. The two usual kinds of file are decoded directly, which gives the same values."""
    data = _content(f"{folder}/{name}")
    with suppress(ValueError, imagecodecs.PngError):  # the general decoder says what is wrong
        if data.startswith(b"\xff\xd8\xff\xe0") and b"Exif\0\0" not in data:
            return decode_jpeg(data, most_pixels=MAX_READ_SIZE**2)
        if data.startswith(b"\x89PNG") and data[24:26] == _PLAIN_PNG and _is_plain_png(data):
            return imagecodecs.png_decode(data)
    return np.asarray(decode_picture(data).pixels)


def _is_plain_png(data: bytes) -> bool:
    """Whether it is small, and its pixels follow its header with no chunk between that could alter them."""
    width = int.from_bytes(data[16:20])
    height = int.from_bytes(data[20:24])
    second_chunk = data[37:41]
    return max(width, height) <= MAX_READ_SIZE and second_chunk == b"IDAT"


def _content(path: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, PermissionError) as error:
        raise ItemError(f"It cannot be opened: {error.strerror}.") from error
    try:
        size = os.lseek(descriptor, 0, os.SEEK_END)
        if size > _LARGEST_FILE:
            raise ItemError("It is too large for a tile.")
        return os.pread(descriptor, size, 0)
    finally:
        os.close(descriptor)


class TilePatches:
    """The central squares of a bag's tiles. With `has_scale`, a tile of another size is left out, and not resized."""

    def __init__(self, folder: Path, bag: Bag, has_scale: bool) -> None:
        self._folder = folder
        self._bag = bag
        self._has_scale = has_scale
        self.order = np.arange(len(bag.tile_names))
        self.shape: Shape = (bag.size, bag.size)
        self.read_shape = self.shape

    def expect(self, rows: np.ndarray) -> None:
        pass

    def read(self, row: int) -> Picture:
        pixels = read_tile(self._folder, self._bag.tile_names[row])
        if pixels.shape[:2] != self._bag.tile_shape:
            pixels = self._resized(pixels)
        height, width = self._bag.tile_shape
        side = self._bag.size
        top = (height - side) // 2
        left = (width - side) // 2
        return Picture(pixels[top : top + side, left : left + side], self.shape)

    def strips(self, rows: np.ndarray) -> Iterator[tuple[slice, Picture]]:
        """Yield runs of small tiles side by side, which are quicker to resize. A run with a bad tile is skipped."""
        side = self._bag.size
        if side > _LARGEST_IN_STRIPS:
            return
        longest = STRIP_PIXELS // side**2
        for start in range(0, len(rows), longest):
            run = slice(start, start + longest)
            try:
                tiles = [self.read(row).pixels for row in rows[run].tolist()]
            except ItemError:
                continue
            yield run, Picture(cv2.hconcat(tiles).reshape(side, len(tiles), side, 3), self.shape)

    def close(self) -> None:
        pass

    def _resized(self, pixels: np.ndarray) -> np.ndarray:
        height, width = self._bag.tile_shape
        ratios = [pixels.shape[0] / height, pixels.shape[1] / width]
        if self._has_scale:
            ratios.append(1)
        if max(ratios) > _TOLERANCE * min(ratios):
            raise ItemError(
                f"It has {pixels.shape[1]} × {pixels.shape[0]} pixels, where the bag's tiles have {width} × {height}."
            )
        return resample(pixels, (height, width), "bicubic")


class TileWatch(InputWatch):
    """Notices that a tile is added, removed or written to while the bag is being read."""

    def __init__(self, folder: TileFolder) -> None:
        self._folder = folder
        self.seen = folder.seen() or ""

    def require_unchanged(self) -> None:
        if self._folder.seen() not in (None, self.seen):
            cause = f"The tiles in {self._folder.path} changed while they were being read."
            raise UnitError(cause, "Run again once they are complete.")
