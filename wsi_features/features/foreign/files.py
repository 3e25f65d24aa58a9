"""What one of another tool's files holds, and what it says about its patches."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from wsi_features.base.errors import UnitError, if_readable, parsing
from wsi_features.features.feature_file import NO_PLACE, FeatureFile
from wsi_features.features.foreign.arrays import RowView, features_key, open_arrays, stated_attributes
from wsi_features.features.foreign.positions import (
    TILE_COLUMNS,
    Placing,
    Positions,
    positions_beside,
    positions_in,
    spacing_of,
    stamp_unit,
    starts_with_tiles,
)
from wsi_features.features.foreign.records import read_records
from wsi_features.features.foreign.unreadable import AS_ARRAYS
from wsi_features.features.samples import SAMPLE_ATTRIBUTES

LEAVE_OUT = "Make it again, or leave it out of a list given with --csv."
_ATTRIBUTES = (
    *("extractor", "encoder", "unit", "tile_size", "tile_size_um", "tile_size_px"),  # STAMP's, and TRIDENT's encoder
    *("patch_size", "patch_size_level0", "level0_magnification", "target_magnification", "overlap"),
    *("level0_width", "level0_height", "downsample", "mpp", "level0_mpp", "native_mpp"),
    "patch_size_to_resize_to_for_desired_mpp",
    *SAMPLE_ATTRIBUTES,  # of our own files, when they are copied or exported
)
_STAMP_PIXELS = 224  # of a patch, where its file does not say


class NoFeatures(UnitError):
    """The file is whole, but holds something else, such as only coordinates."""


class Description(NamedTuple):
    """A file at a glance, as plain values that an index can keep."""

    key: str
    shape: list[int]  # as stored, without leading axes of 1
    dtype: str
    offset: int | None
    coords_count: int | None
    spacing: float | None  # the usual step between neighbouring coordinates
    stated: dict[str, Any]  # by its attributes, its record and its layout, under the keys that `placing` reads
    record: dict[str, Any]  # what the JSON files beside it say

    @property
    def extractor(self) -> str | None:
        name = self.stated.get("extractor", self.stated.get("encoder"))
        return None if name is None else str(name)

    @property
    def tool(self) -> str:
        """Return whose names of encoders it uses."""
        if "extractor" in self.stated:
            return "stamp"
        return "other" if "encoder" in self.record else "trident"


def describe(path: Path, bag: Path | None, records: Sequence[Path]) -> Description:
    """Describe another tool's file.

    `bag` is a file beside it that may have the coordinates. Raises UnitError if it holds no features.
    """
    record = read_records(records)
    with parsing(UnitError, f"{path} is damaged", LEAVE_OUT), open_arrays(path) as arrays:
        key = features_key(arrays)
        if key is None:
            raise NoFeatures(
                f"{path} holds no features that we can find, but {', '.join(arrays) or 'nothing'}.", LEAVE_OUT
            )
        array = arrays[key]
        shape = _shape_of(array, path)
        dtype = array.dtype
        is_plain = isinstance(array, h5py.Dataset) and dtype.kind != "V" and dtype.isnative
        offset = array.id.get_offset() if is_plain else None
        positions = positions_in(arrays)
        stated = record | stated_attributes(arrays, _ATTRIBUTES)
        if positions is None and starts_with_tiles(array):
            positions = Positions(np.array(array[:, 1:TILE_COLUMNS]))
            shape[1] -= TILE_COLUMNS
            stated |= {"counts": "tiles", "side": 1, "has_tile_columns": True}
        spacing = spacing_of(positions.coords) if positions else None
        stated |= _unit_of(arrays, key, stated, spacing)
    if bag and positions is None:
        with parsing(UnitError, f"{bag} is damaged", LEAVE_OUT), open_arrays(bag) as arrays:
            positions = positions_beside(bag)
            stated = stated_attributes(arrays, _ATTRIBUTES) | stated | _unit_beside(bag, positions, record)
            spacing = spacing_of(positions.coords) if positions else None
    elif bag and positions and "patch_size" not in stated:  # CLAM says how large the patches are only in their bag
        with if_readable(), open_arrays(bag) as arrays:
            in_bag = positions_in(arrays)
            if in_bag and np.array_equal(in_bag.coords, positions.coords):
                stated = stated_attributes(arrays, _ATTRIBUTES) | stated
    if positions and positions.side:
        stated = {"side": positions.side} | stated
    if len(shape) == 1:  # TRIDENT keeps a slide's one vector beside the coordinates of all its patches
        shape = [1, shape[0]] if shape[0] else [0, 0]
        positions = None
        spacing = None
    return Description(
        key=key,
        shape=shape,
        dtype=dtype.name if dtype.kind != "V" else "float32",
        offset=offset,
        coords_count=None if positions is None else len(positions.coords),
        spacing=spacing,
        stated=stated,
        record=record,
    )


def _shape_of(array: Any, path: Path) -> list[int]:
    shape = list(array.shape)
    while len(shape) > 2 and shape[0] == 1:
        del shape[0]
    if len(shape) > 2 and array.shape[0] != 1 and sum(length != 1 for length in shape[1:]) == 1:
        shape = [shape[0], max(shape[1:])]  # as a network's pooling leaves it
    if len(shape) > 2:
        raise UnitError(
            f"The features in {path} have {array.ndim} axes, of the shape {tuple(array.shape)}.",
            f"Average or choose along the axes of tokens, regions or augmentations. {AS_ARRAYS}",
        )
    if not shape or not (array.dtype.kind in "fiu" or array.dtype == "V2"):
        raise UnitError(f"The features in {path} are {array.dtype} of the shape {tuple(array.shape)}.", AS_ARRAYS)
    return shape


def _unit_of(arrays: Mapping[str, Any], key: str, stated: Mapping[str, Any], spacing: float | None) -> dict[str, Any]:
    """Say what a file's own coordinates count, unless that is level-0 pixels."""
    microns = stated.get("tile_size_um")
    if not microns and stated.get("unit") == "um":
        microns = stated.get("tile_size")
    if microns:
        size = stated.get("tile_size_px", _STAMP_PIXELS)
        return {"counts": "scaled", "side": microns, "tile_um": microns, "tile_px": size}
    may_be_from_stamp = key == "feats" and isinstance(arrays[key], h5py.Dataset) and "coords_level" not in stated
    return stamp_unit(arrays, stated, spacing) if may_be_from_stamp else {}


def _unit_beside(bag: Path, positions: Positions | None, record: Mapping[str, Any]) -> dict[str, Any]:
    """Say what the coordinates in a companion file count, unless that is corners at level 0.

    Slideflow's index has centres. TIAToolbox's boxes count pixels at a resolution that it does not record.
    """
    if bag.stem.endswith(".index"):
        return {"counts": "centres"}
    is_scaled = bag.stem.endswith(".position") and positions and positions.side and "coords_level" not in record
    return {"counts": "scaled"} if is_scaled else {}


@dataclass(frozen=True, kw_only=True, eq=False)
class ForeignFile(FeatureFile):
    """Another tool's file. It has no checksum, so its values are checked for being finite."""

    key: str
    is_transposed: bool
    bag: Path | None
    placing: Placing
    has_tile_columns: bool

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        positions = self._positions() if self.has_coords else None
        placed = np.full((self.count, 2), NO_PLACE)
        if positions:
            placed = np.round(positions.coords * np.float64(self.placing.scale)) - self.placing.shift
        if len(placed) != self.count or not np.isfinite(placed).all():
            raise UnitError(f"The coordinates of {self.path} have changed, or are not numbers.", LEAVE_OUT)
        return placed.astype(np.int64), np.empty((0, 2), np.int64)

    def _positions(self) -> Positions | None:
        with parsing(UnitError, f"{self.path} is damaged", LEAVE_OUT), open_arrays(self.path) as arrays:
            if self.has_tile_columns:
                return Positions(np.array(arrays[self.key][:, 1:TILE_COLUMNS]))
            positions = positions_in(arrays)
        with parsing(UnitError, f"{self.bag} is damaged", LEAVE_OUT):
            return positions_beside(self.bag) if self.bag and not positions else positions

    @contextmanager
    def _array(self) -> Iterator[RowView]:
        with parsing(UnitError, f"{self.path} is damaged", LEAVE_OUT), open_arrays(self.path) as arrays:
            self._require_same(self.path.stat())
            array = arrays[self.key]
            yield RowView(array[:, TILE_COLUMNS:] if self.has_tile_columns else array, self.is_transposed)

    def _checked(self, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        for block in blocks:
            if not np.isfinite(block).all():
                raise UnitError(f"{self.path} holds NaN or infinite values.", LEAVE_OUT)
            yield block
