"""What one of another tool's files holds, and what it says about its patches."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from wsi_features.cohort.feature_file import NO_PLACE, FeatureFile
from wsi_features.cohort.foreign.arrays import Rows, features_key, open_arrays, read_coords, stated
from wsi_features.errors import UnitError, parsing

LEAVE_OUT = "Make it again, or leave it out of a list given with --csv."
_ATTRIBUTES = (
    *("extractor", "encoder", "unit", "tile_size", "tile_size_um", "tile_size_px"),  # STAMP's, and TRIDENT's encoder
    *("patch_size", "patch_size_level0", "level0_magnification", "target_magnification", "overlap"),
    *("level0_width", "level0_height", "downsample", "mpp", "level0_mpp", "native_mpp"),
    "patch_size_to_resize_to_for_desired_mpp",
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
    stated: dict[str, Any]

    @property
    def extractor(self) -> str | None:
        name = self.stated.get("extractor", self.stated.get("encoder"))
        return None if name is None else str(name)

    @property
    def tile_microns(self) -> float | None:
        """Return a patch's side, if the coordinates are in µm, as STAMP's are."""
        return self.stated.get("tile_size_um") or (
            self.stated.get("tile_size") if self.stated.get("unit") == "um" else None
        )


def describe(path: Path, bag: Path | None) -> Description:
    """Describe another tool's file.

    `bag` is a file beside it that may have the coordinates. Raises UnitError if it holds no features.
    """
    with parsing(UnitError, f"{path} is damaged", LEAVE_OUT), open_arrays(path) as arrays:
        if (key := features_key(arrays)) is None:
            raise NoFeatures(
                f"{path} holds no features that we can find, but {', '.join(arrays) or 'nothing'}.", LEAVE_OUT
            )
        array = arrays[key]
        shape, dtype = list(array.shape), array.dtype
        while len(shape) > 2 and shape[0] == 1:
            del shape[0]
        if len(shape) not in (1, 2) or not (dtype.kind in "fiu" or dtype == "V2"):
            raise ValueError(f"its features are {dtype} of the shape {array.shape}, not numbers of the shape (N, D)")
        is_plain = isinstance(array, h5py.Dataset) and dtype.kind != "V" and dtype.isnative
        offset = array.id.get_offset() if is_plain else None
        coords, attributes = read_coords(arrays), stated(arrays, _ATTRIBUTES)
    if bag and coords is None:
        with parsing(UnitError, f"{bag} is damaged", LEAVE_OUT), open_arrays(bag) as arrays:
            coords, attributes = read_coords(arrays), stated(arrays, _ATTRIBUTES) | attributes
    elif bag and "patch_size" not in attributes:  # CLAM says how large the patches are only in their bag
        with suppress(Exception), open_arrays(bag) as arrays:
            if np.array_equal(read_coords(arrays), coords):  # type: ignore[arg-type]
                attributes = stated(arrays, _ATTRIBUTES) | attributes
    if len(shape) == 1:  # TRIDENT keeps a slide's one vector beside the coordinates of all its patches
        shape, coords = [1, shape[0]] if shape[0] else [0, 0], None
    return Description(
        key=key,
        shape=shape,
        dtype=dtype.name if dtype.kind != "V" else "float32",
        offset=offset,
        coords_count=None if coords is None else len(coords),
        spacing=None if coords is None else _spacing(coords),
        stated=attributes,
    )


def _spacing(coords: np.ndarray) -> float | None:
    """Find the commonest step between neighbours. CLAM starts a new lattice for each piece of tissue."""
    steps = []
    for along, across in (coords.T, coords.T[::-1]):
        order = np.lexsort((along, across))
        steps.append(np.diff(along[order])[np.diff(across[order]) == 0])
    values, counts = np.unique(np.concatenate(steps), return_counts=True)
    return float(values[values > 0][counts[values > 0].argmax()]) if (values > 0).any() else None


def patch_attributes(found: Description, level0_mpp: float | None) -> dict[str, Any]:
    """Translate what a file states. `level0_mpp` is the slide's own, where the slide is at hand."""
    said = found.stated
    attributes: dict[str, Any] = {name: said[name] for name in ("level0_width", "level0_height") if name in said}
    if microns := found.tile_microns:
        size = int(said.get("tile_size_px", _STAMP_PIXELS))
        scale = level0_mpp or microns / size
        attributes |= {"patch_size": size, "patch_size_level0": round(microns / scale), "mpp": microns / size}
        return attributes | {"level0_mpp": scale} | ({} if level0_mpp else {"level0_is_assumed": True})
    side = said.get("patch_size_level0")
    if side is None and "patch_size" in said:
        side = said["patch_size"] * np.mean(said.get("downsample", 1))
    slide_mpp = level0_mpp if side else None  # the patches' spacing does not tell their side, if they overlap
    side = round(side or found.spacing or 1)
    size = int(said.get("patch_size_to_resize_to_for_desired_mpp", said.get("patch_size", side)))
    attributes |= {"patch_size": size, "patch_size_level0": side}
    magnification = said.get("level0_magnification")
    if mpp := said.get("level0_mpp") or said.get("native_mpp") or (magnification and 10 / magnification) or slide_mpp:
        attributes |= {"level0_mpp": mpp, "mpp": mpp * side / size}
    return attributes


@dataclass(frozen=True, kw_only=True, eq=False)
class ForeignFile(FeatureFile):
    """Another tool's file. It has no checksum, so its values are checked for being finite."""

    key: str
    is_transposed: bool
    bag: Path | None
    coords_scale: float  # level-0 pixels for each unit of its coordinates

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        coords = None
        for path in filter(None, [self.path, self.bag] if self.has_coords else []):
            if coords is None:
                with parsing(UnitError, f"{path} is damaged", LEAVE_OUT), open_arrays(path) as arrays:
                    coords = read_coords(arrays)
        placed = (
            np.full((self.count, 2), NO_PLACE) if coords is None else np.round(coords * np.float64(self.coords_scale))
        )
        if len(placed) != self.count or not np.isfinite(placed).all():
            raise UnitError(f"The coordinates of {self.path} have changed, or are not numbers.", LEAVE_OUT)
        return placed.astype(np.int64), np.empty((0, 2), np.int64)

    @contextmanager
    def _array(self) -> Iterator[Rows]:
        with parsing(UnitError, f"{self.path} is damaged", LEAVE_OUT), open_arrays(self.path) as arrays:
            self._require_same(self.path.stat())
            yield Rows(arrays[self.key], self.is_transposed)

    def _checked(self, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        for block in blocks:
            if not np.isfinite(block).all():
                raise UnitError(f"{self.path} holds NaN or infinite values.", LEAVE_OUT)
            yield block
