"""A slide's finished `.h5` and `.pt`: writing them, and telling whether they are whole."""

import json
import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, cast

import h5py
import numpy as np

from wsi_features.base import liveness
from wsi_features.base.errors import UnitError, brief, if_readable
from wsi_features.store.gone import retry_if_stale
from wsi_features.store.hdf5 import attributes_of, open_h5
from wsi_features.store.identity import digest
from wsi_features.store.parts import Rows
from wsi_features.store.recipe import Recipe

REPAIR = "Run verify, and then extract again."
_BLOCK_BYTES = 16 << 20
_ATTRIBUTES = {
    "patch_size": int,
    "patch_size_level0": int,
    "level0_width": int,
    "level0_height": int,
    "mpp": float,
    "level0_mpp": float,
    "icc_applied": bool,
    "scanner": str,
    "colour_profile": str,
    "positions": str,  # of pre-cut tiles: pixels, grid or unknown
    "doubts": str,  # one to a line
    "sample": int,  # only of a sample: its patches, with the lost ones
    "bag_patches": int,  # and those of the whole bag
}
# Earlier releases digest only the attributes that they know, so any that a whole bag gains must stay out of it.
_NOT_DIGESTED = ("colour_profile", "doubts")


@dataclass(frozen=True)
class Header:
    """What a whole `.h5` says about itself. The recipe is None in another tool's file."""

    recipe: Recipe | None
    source: dict[str, str] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)  # those of `coords`
    patches: int = 0
    lost: int = 0
    nbytes: int = 0
    crc32: int | None = None
    coords_crc32: int | None = None  # early files have none
    slide_seen: str | None = None  # see InputWatch.seen
    row_shape: Sequence[int] = ()
    offsets: Sequence[int | None] = ()  # of features, coords and failed_coords in the file, if each lies in one piece

    @property
    def doubts(self) -> tuple[str, ...]:
        return tuple(self.attributes.get("doubts", "").splitlines())

    @property
    def sample(self) -> int | None:
        return self.attributes.get("sample")


@dataclass(frozen=True)
class Placement:
    """Where the rows go: the input position and coordinates of each row of the file, and those left out."""

    positions: np.ndarray
    coords: np.ndarray
    failed_coords: np.ndarray
    attributes: Mapping[str, Any]
    tiles: np.ndarray | None = None  # the file names of pre-cut tiles
    failed_tiles: np.ndarray | None = None
    bag_rows: np.ndarray | None = None  # of a sample, the number of each row in the bag


def write_h5(
    file: BinaryIO, rows: Rows, placement: Placement, recipe: Recipe, source: Mapping[str, str], slide_seen: str
) -> None:
    """Write a slide's feature file, with the checks by which `read_header` knows that it is whole."""
    with h5py.File(file, "w") as h5:
        stored = recipe.as_stored(placement.attributes.get("sample"))
        h5.attrs.update(format_version=stored["format_version"], recipe=json.dumps(stored), source=json.dumps(source))
        _write_placement(h5, placement)
        features = _write_features(h5, rows, placement.positions)
        h5.attrs["checks"] = json.dumps(
            {
                "header": _header_digest(source, _typed(placement.attributes), features),
                "coords": coords_checksum(placement.coords, placement.failed_coords),
                "slide_seen": slide_seen,
            }
        )


def _write_placement(h5: Any, placement: Placement) -> None:
    h5["coords"] = placement.coords.astype(np.int64)
    h5["coords"].attrs.update(placement.attributes)
    h5["failed_coords"] = placement.failed_coords.astype(np.int64)
    if placement.bag_rows is not None:
        h5["bag_rows"] = placement.bag_rows.astype(np.int64)
    for title, names in (("tiles", placement.tiles), ("failed_tiles", placement.failed_tiles)):
        if names is not None:  # of one length, so that they stay out of HDF5's heap
            h5[title] = np.array([os.fsencode(name) for name in names], "S")


def _write_features(h5: Any, rows: Rows, positions: np.ndarray) -> Any:
    """Copy the rows in blocks, so that a bag larger than memory works, and return their dataset."""
    row_bytes = math.prod(rows.row_shape) * rows.dtype.itemsize
    block_rows = max(1, _BLOCK_BYTES // row_bytes)
    features = h5.create_dataset("features", (len(positions), *rows.row_shape), rows.dtype)
    checksum = 0
    for start in range(0, len(positions), block_rows):
        values = rows.take(positions[start : start + block_rows])
        features[start : start + block_rows] = values
        checksum = zlib.crc32(values.data, checksum)
        liveness.working.set()
    features.attrs["crc32"] = checksum
    return features


def tile_names(path: Path) -> list[str]:
    """Read the file name of each row's pre-cut tile."""
    with open_h5(path) as h5:
        return [os.fsdecode(name) for name in h5["tiles"][:].tolist()]


def read_header(path: Path) -> Header | None:
    """Read a feature file's header, or return None if the file is absent or damaged.

    HDF5 notices a truncated file on opening it.
    """
    try:
        return retry_if_stale(_read_header, path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Exception as error:  # a damaged file makes h5py raise errors of every type
        if not isinstance(error, OSError) or error.errno is None:
            return None
        # A file that the system will not hand over may be perfectly good, so it must not be replaced.
        raise UnitError(f"Cannot read {path}: {brief(error)}.", "Check its permissions and the storage.") from error


def _read_header(path: Path) -> Header | None:
    with open_h5(path) as h5:
        return _header(h5, path)


def _header(h5: Any, path: Path) -> Header | None:
    texts = attributes_of(h5, ("recipe", "source", "checks"))
    if "recipe" not in texts and "failed_coords" not in h5:
        return Header(None)
    features = h5["features"]
    coords = h5["coords"]
    failed = h5["failed_coords"]
    parsed = {name: json.loads(text) for name, text in texts.items()}
    recipe = Recipe.from_json(parsed["recipe"], path)
    source = dict(parsed["source"])
    checks = parsed.get("checks", {})
    attributes = _typed(attributes_of(coords, _ATTRIBUTES))
    is_whole = (
        coords.shape == (len(features), 2)
        and failed.shape[1:] == (2,)
        and features.dtype == recipe.stored_dtype
        and coords.dtype == np.int64
        and failed.dtype == np.int64
        and {"bag", "bag_origin"} <= source.keys()
        and {"patch_size", "patch_size_level0"} <= attributes.keys()
        and (not checks or checks["header"] == _header_digest(source, attributes, features))
    )
    if not is_whole:
        return None
    return Header(
        recipe,
        source,
        attributes,
        patches=len(features),
        lost=len(failed),
        nbytes=features.nbytes,
        crc32=int(attributes_of(features, ["crc32"])["crc32"]),
        coords_crc32=checks.get("coords"),
        slide_seen=checks.get("slide_seen"),
        row_shape=list(features.shape[1:]),
        offsets=[dataset.id.get_offset() for dataset in (features, coords, failed)],
    )


def _typed(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: kind(attributes[name]) for name, kind in _ATTRIBUTES.items() if name in attributes}


def _header_digest(source: Mapping[str, str], attributes: Mapping[str, Any], features: Any) -> str:
    digested = {name: value for name, value in attributes.items() if name not in _NOT_DIGESTED}
    return digest([source, digested, features.shape])


def coords_checksum(coords: np.ndarray, failed_coords: np.ndarray) -> int:
    return zlib.crc32(np.concatenate([coords, failed_coords]).astype("<i8").tobytes())


def blocks(features: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Yield a dataset in pieces that fit in memory, each with its first row's number."""
    size = max(1, _BLOCK_BYTES * len(features) // max(1, features.nbytes))
    return ((start, features[start : start + size]) for start in range(0, len(features), size))


class _BlockWriter:
    """A file that splits a large write into blocks, and gives a sign of life after each.

    torch writes a tensor in one call, which for a huge bag would look like a hang.
    """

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
        torch.save(torch.from_numpy(mapped), cast(BinaryIO, _BlockWriter(file)))
    except RuntimeError as error:
        # After a failed write torch fails again on closing, which hides the cause (a full disk, say).
        raise error.__context__ or error from None


def pt_matches(path: Path, header: Header) -> bool:
    """Whether the `.pt` is whole and was made from this `.h5`, judged by its zip directory alone."""
    tensor = _tensor_entry(path)
    return tensor is not None and (tensor.file_size, tensor.CRC) == (header.nbytes, header.crc32)


def is_another_tools_pt(path: Path) -> bool:
    """Say whether another tool wrote this `.pt`.

    torch names the folder inside a `.pt` after the file, unless it is given an open one, as we give it.
    """
    tensor = _tensor_entry(path)
    return tensor is not None and not tensor.filename.startswith("archive/")


def _tensor_entry(path: Path) -> zipfile.ZipInfo | None:
    with if_readable(), retry_if_stale(zipfile.ZipFile, path) as archive:
        for entry in archive.infolist():
            if entry.filename.endswith("/data/0"):
                return entry
    return None


def map_pt(path: Path) -> Any:
    """Return the tensor, memory-mapped. torch maps only a file whose name is valid UTF-8."""
    import torch

    is_utf8 = str(path).encode(errors="replace").decode() == str(path)
    if is_utf8:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    with path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)
