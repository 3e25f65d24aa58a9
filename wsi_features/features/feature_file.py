"""The one reader of a slide's rows, whoever wrote them."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

import imagecodecs
import numpy as np

from wsi_features.base import liveness
from wsi_features.base.errors import UnitError, parsing
from wsi_features.store.feature_files import REPAIR, Header, coords_checksum
from wsi_features.store.hdf5 import open_h5

_BLOCK_BYTES = 1 << 20  # small enough to stay in the processor's cache from reading to use
NO_PLACE = -1  # the coordinates of a row whose place is unknown


def modified(status: os.stat_result) -> tuple[int, int]:
    """Return a file's size and time, which a backup or a new owner leaves as they are."""
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, kw_only=True, eq=False)
class FeatureFile(ABC):
    """A slide's stored rows. It keeps no file open, and raises UnitError if the file is damaged or has changed."""

    path: Path
    modified: tuple[int, int]
    count: int
    row_shape: tuple[int, ...]
    dtype: str
    offset: int | None  # of the rows, if they lie in one piece
    attributes: dict[str, Any]  # what is known of the patches, under the names that our `coords` give it
    identity: list[Any]  # changes whenever the rows do
    has_coords: bool = True
    slide_digest: str | None = None
    bag_digest: str | None = None
    remedy: str = REPAIR

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)

    @property
    def field_of_view(self) -> float | None:
        """Return a patch's side in µm, if that is known."""
        mpp = self.attributes.get("mpp")
        return mpp * self.attributes["patch_size"] if mpp else None

    @property
    def sample(self) -> int | None:
        """Return how many of the slide's patches were to be embedded, if not all of them."""
        return self.attributes.get("sample")

    @property
    def sampled_from(self) -> int | None:
        """Return how many patches the slide has, if this is a sample of them."""
        return self.attributes.get("bag_patches")

    @property
    def is_at_level0(self) -> bool:
        """Whether its coordinates count the slide's pixels, and not merely those of its own patches."""
        return not self.attributes.get("level0_is_assumed") and self.attributes.get("positions") != "grid"

    def require_level0(self) -> None:
        """Raise UnitError if its coordinates cannot be laid on the slide, as some tools' cannot without a scale."""
        if self.is_at_level0:
            return
        if self.attributes.get("positions") == "grid":
            raise UnitError(
                "Its tiles' names count columns and rows, which do not say where on the slide they lie.",
                "Name the tiles by their level-0 pixels, as in a_x512_y768.png, or use another format.",
            )
        if self.field_of_view:
            raise UnitError(
                "Its coordinates are in µm, and the slide's scale is unknown.",
                "Give --slides, or a list with an mpp column.",
            )
        raise UnitError(
            "Its files do not say at which resolution its coordinates count.",
            'Put the patches\' µm per pixel in a metadata.json beside the features, as {"tile_mpp": 0.5}, and give '
            '--slides. If they count level-0 pixels, write {"coords_level": 0}.',
        )

    @property
    def source(self) -> "FeatureFile":
        """Return the file with all of the slide's rows, where this has only those that --inside or --outside chose."""
        return self

    @property
    def rows_of_source(self) -> np.ndarray | None:
        """Return the numbers of its rows in `source`, or None if it has them all."""
        return None

    @abstractmethod
    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """Read the level-0 x and y of each row's patch, and those of the patches that were lost."""

    def coords(self) -> np.ndarray:
        return self.places()[0]

    def blocks(self, block_bytes: int = _BLOCK_BYTES) -> Iterator[np.ndarray]:
        """Yield the checked rows as float32. A block is valid only until the next is drawn."""
        return (block.astype(np.float32, copy=False) for block in self._checked(self._blocks(block_bytes)))

    def whole(self) -> np.ndarray:
        """Read all the checked rows, in the type in which they are stored."""
        rows = np.empty((self.count, *self.row_shape), self.dtype)
        start = 0
        for block in self._checked(self._blocks(_BLOCK_BYTES)):
            rows[start : start + len(block)] = block
            start += len(block)
        return rows

    def check(self) -> None:
        """Read every row, and raise UnitError if any is damaged."""
        for _ in self._checked(self._blocks(_BLOCK_BYTES)):
            pass

    def mapped(self, start: int, stop: int) -> np.ndarray:
        """Return those rows unchecked, as a memory map if they lie in one piece."""
        if self.offset is None:
            with self._array() as array:
                return np.asarray(array[start:stop], self.dtype)
        offset = self.offset + start * self.width * np.dtype(self.dtype).itemsize
        with self._opened() as file:
            return np.memmap(file, self.dtype, "c", offset, (stop - start, *self.row_shape))

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Read some rows unchecked, as float32. `rows` must ascend."""
        if self.offset is not None:
            return np.asarray(self.mapped(0, self.count)[rows], np.float32)
        with self._array() as array:
            return np.asarray(array[:] if len(rows) == self.count else array[rows], np.float32)

    @abstractmethod
    def _array(self) -> AbstractContextManager[Any]:
        """Open the rows as something that can be indexed like an array."""

    @abstractmethod
    def _checked(self, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]: ...

    def _blocks(self, block_bytes: int) -> Iterator[np.ndarray]:
        size = max(1, block_bytes // (self.width * np.dtype(self.dtype).itemsize))
        if self.offset is None:
            with self._array() as array:
                for start in range(0, self.count, size):
                    liveness.working.set()
                    yield np.asarray(array[start : start + size], self.dtype)
            return
        # Past HDF5, which lets only one thread in at a time.
        buffer = np.empty((min(size, self.count), *self.row_shape), self.dtype)
        with self._opened() as file:
            file.seek(self.offset)
            for start in range(0, self.count, size):
                yield self._filled(buffer[: self.count - start], file)

    def _filled(self, block: np.ndarray, file: Any) -> np.ndarray:
        if block.size and file.readinto(block.data) != block.nbytes:
            raise UnitError(f"{self.path} is not laid out as it was written.", self.remedy)
        liveness.working.set()
        return block

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        with parsing(UnitError, f"Cannot read {self.path}", self.remedy), self.path.open("rb") as file:
            self._require_same(os.fstat(file.fileno()))
            yield file

    def _require_same(self, status: os.stat_result) -> None:
        if modified(status) != self.modified:
            raise UnitError(f"{self.path} has changed since it was first looked at.", "Start again.")


@dataclass(frozen=True, kw_only=True, eq=False)
class NativeFile(FeatureFile):
    """One of our `.h5` files, which has checksums."""

    header: Header

    @classmethod
    def of(cls, path: Path, status: os.stat_result, header: Header) -> "NativeFile":
        assert header.recipe
        bag = header.source["bag"]
        slide = header.source.get("slide")
        return cls(
            path=path,
            modified=modified(status),
            count=header.patches,
            row_shape=tuple(header.row_shape),
            dtype=header.recipe.stored_dtype,
            offset=header.offsets[0],
            attributes=header.attributes,
            identity=[header.crc32, header.patches, header.lost, bag, slide],  # stored stamps rest on this order
            has_coords=header.attributes.get("positions") != "unknown",
            slide_digest=slide,
            bag_digest=bag,
            header=header,
        )

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        coords = np.empty((self.count, 2), "<i8")
        lost = np.empty((self.header.lost, 2), "<i8")
        _, coords_offset, lost_offset = self.header.offsets
        if coords_offset is None or (len(lost) and lost_offset is None):  # repacked by another program
            with self._h5() as h5:
                coords = h5["coords"][:]
                lost = h5["failed_coords"][:]
        else:
            with self._opened() as file:
                for block, offset in ((coords, coords_offset), (lost, lost_offset or 0)):
                    file.seek(offset)
                    self._filled(block, file)
        if self.header.coords_crc32 not in (None, coords_checksum(coords, lost)):
            raise UnitError(f"{self.path} is damaged: its coordinates do not match their checksum.", REPAIR)
        return coords, lost

    @contextmanager
    def _h5(self) -> Iterator[Any]:
        with parsing(UnitError, f"{self.path} is damaged", REPAIR), open_h5(self.path) as h5:
            self._require_same(self.path.stat())
            yield h5

    @contextmanager
    def _array(self) -> Iterator[Any]:
        with self._h5() as h5:
            yield h5["features"]

    def _checked(self, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        checksum = 0
        for block in blocks:
            checksum = imagecodecs.deflate_crc32(cast(bytes, block.data.cast("B")), checksum)  # quicker than zlib
            yield block
        if checksum != self.header.crc32:
            raise UnitError(f"{self.path} is damaged: its values do not match their checksum.", REPAIR)
