"""A slide's finished `.h5` and `.pt`: writing them, and telling whether they are whole."""

import json
import math
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

import h5py
import numpy as np

from wsi_features import liveness
from wsi_features.errors import UnitError, brief
from wsi_features.store.parts import Rows
from wsi_features.store.recipe import FORMAT_VERSION, Recipe

_BLOCK_BYTES = 16 << 20


@dataclass(frozen=True)
class Header:
    """What a whole `.h5` says about itself. The recipe is None in another tool's file."""

    recipe: Recipe | None
    source: dict[str, str]
    patches: int
    lost: int
    nbytes: int
    crc32: int | None


@dataclass(frozen=True)
class Placement:
    """Where the rows go: the input position and coordinates of each row of the file, and those left out."""

    positions: np.ndarray
    coords: np.ndarray
    failed_coords: np.ndarray
    attributes: Mapping[str, Any]


def write_h5(file: BinaryIO, rows: Rows, placement: Placement, recipe: Recipe, source: Mapping[str, str]) -> None:
    count = len(placement.positions)
    block = max(1, _BLOCK_BYTES // (math.prod(rows.row_shape) * rows.dtype.itemsize))
    with h5py.File(file, "w") as h5:
        h5.attrs["format_version"] = FORMAT_VERSION
        h5.attrs["recipe"] = json.dumps(recipe.to_json())
        h5.attrs["source"] = json.dumps(source)
        h5["coords"] = placement.coords.astype(np.int64)
        h5["coords"].attrs.update(placement.attributes)
        h5["failed_coords"] = placement.failed_coords.astype(np.int64)
        features = h5.create_dataset("features", (count, *rows.row_shape), rows.dtype)
        checksum = 0
        for start in range(0, count, block):
            values = rows.take(placement.positions[start : start + block])
            features[start : start + block] = values
            checksum = zlib.crc32(values.data, checksum)
            liveness.working.set()
        features.attrs["crc32"] = checksum


def read_header(path: Path) -> Header | None:
    """None if the file is absent or damaged. HDF5 notices a truncated file on opening it."""
    try:
        with h5py.File(path, "r", locking=False) as h5:
            features = h5["features"]
            if "recipe" not in h5.attrs:
                return Header(None, {}, len(features), 0, features.nbytes, None)
            if len(h5["coords"]) != len(features):
                return None
            return Header(
                Recipe.from_json(json.loads(h5.attrs["recipe"]), path),
                json.loads(h5.attrs["source"]),
                len(features),
                len(h5["failed_coords"]),
                features.nbytes,
                int(features.attrs["crc32"]),
            )
    except (FileNotFoundError, KeyError, ValueError, RuntimeError):
        return None
    except OSError as error:
        if error.errno is None:
            return None
        # A file that the system will not hand over may be perfectly good, so it must not be replaced.
        raise UnitError(f"Cannot read {path}: {brief(error)}.", "Check its permissions and the storage.") from error


class _InBlocks:
    """torch writes a tensor in one call, which for a huge bag would look like a hang."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.flush = file.flush

    def write(self, data: memoryview) -> int:
        for start in range(0, len(data), _BLOCK_BYTES):
            self._file.write(data[start : start + _BLOCK_BYTES])
            liveness.working.set()
        return len(data)


def write_pt(file: BinaryIO, h5_path: Path) -> None:
    """Copy the features through a memory map, so that a bag larger than memory works."""
    import torch

    with h5_path.open("rb") as source, h5py.File(source, "r") as h5:
        features = h5["features"]
        mapped = np.memmap(source, features.dtype, "c", features.id.get_offset(), features.shape)
    try:
        torch.save(torch.from_numpy(mapped), cast(BinaryIO, _InBlocks(file)))
    except RuntimeError as error:
        # After a failed write torch fails again on closing, which hides the cause (a full disk, say).
        raise error.__context__ or error from None


def pt_matches(path: Path, header: Header) -> bool:
    """Whether the `.pt` is whole and was made from this `.h5`, judged by its zip directory alone."""
    try:
        with zipfile.ZipFile(path) as archive:
            return any(
                entry.filename.endswith("/data/0") and (entry.file_size, entry.CRC) == (header.nbytes, header.crc32)
                for entry in archive.infolist()
            )
    except (OSError, zipfile.BadZipFile):
        return False
