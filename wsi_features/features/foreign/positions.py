"""What another tool's coordinates count, and how they become the corners of patches at level 0."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wsi_features.features.foreign.arrays import coords_key, open_arrays

TILE_COLUMNS = 3  # Owkin puts a tile's level, column and row before its features
_USUAL_PIXELS = 224  # of a patch, where nothing says
_STAMP_MICRONS = 256.0
_SIDE_TOLERANCE = 0.1
_SAMPLED_ROWS = 64


class Positions(NamedTuple):
    """Coordinates as (N, 2), in the file's own unit, and the patches' side in that unit if they are boxes."""

    coords: np.ndarray
    side: float | None = None


class Placing(NamedTuple):
    """A corner at level 0 is a coordinate times `scale`, less `shift`."""

    attributes: dict[str, Any]  # under the names that our `coords` give them
    scale: float = 1
    shift: int = 0


def positions_in(arrays: Mapping[str, Any]) -> Positions | None:
    """Read the coordinates. Return None if there are none, or if we do not know what their columns mean."""
    key = coords_key(arrays)
    if key is None:
        has_axes = all(axis in arrays and arrays[axis].ndim == 1 for axis in "xy")
        return Positions(np.column_stack([arrays["x"][...], arrays["y"][...]])) if has_axes else None
    coords = np.asarray(arrays[key][...])
    if coords.ndim == 3 and len(coords) == 1:
        coords = coords[0]
    if not coords.size:
        return Positions(coords.reshape(0, 2))
    if coords.ndim != 2:
        raise ValueError(f"its {key} have the shape {coords.shape}, not (N, 2)")
    if coords.shape[1] == 2:
        return Positions(coords)
    if coords.shape[1] == 4:
        for sides in (coords[:, 2:] - coords[:, :2], coords[:, 2:]):  # two corners, or a corner and a size
            if sides[0, 0] > 0 and (sides == sides[0, 0]).all():
                return Positions(coords[:, :2], float(sides[0, 0]))
    return Positions(coords.T) if len(coords) == 2 else None


def positions_beside(path: Path) -> Positions | None:
    """Read a file that accompanies features. If it has only one array, that needs no name."""
    with open_arrays(path) as arrays:
        is_bare = len(arrays) == 1 and path.suffix not in (".h5", ".hdf5", ".csv")
        return positions_in({"coords": next(iter(arrays.values()))} if is_bare else arrays)


def starts_with_tiles(array: Any) -> bool:
    """Whether rows of fractions begin with one level, and a whole column and row."""
    if not isinstance(array, np.ndarray) or array.ndim != 2 or array.shape[1] <= TILE_COLUMNS or not len(array):
        return False
    tiles, features = np.hsplit(np.asarray(array[:_SAMPLED_ROWS]), [TILE_COLUMNS])
    is_whole = (tiles == tiles.round()).all() and (tiles >= 0).all() and (features != features.round()).any()
    is_distinct = len(np.unique(tiles, axis=0)) == len(tiles)  # unlike features that are always zero
    return bool(is_whole and is_distinct and tiles.any() and (tiles[:, 0] == tiles[0, 0]).all())


def spacing_of(coords: np.ndarray) -> float | None:
    """Find the commonest step between neighbours. CLAM starts a new lattice for each piece of tissue."""
    steps = []
    for along, across in (coords.T, coords.T[::-1]):
        order = np.lexsort((along, across))
        steps.append(np.diff(along[order])[np.diff(across[order]) == 0])
    values, counts = np.unique(np.concatenate(steps), return_counts=True)
    is_step = values > 0
    if not is_step.any():
        return None
    return float(values[is_step][counts[is_step].argmax()])


def stamp_unit(arrays: Mapping[str, Any], stated: Mapping[str, Any], spacing: float | None) -> dict[str, Any]:
    """Say what the coordinates of an HDF5 file with `feats` count, under the keys that `placing` reads.

    STAMP 1 tiled a picture of the slide in which 224 pixels are 256 µm. STAMP takes any step of 224 for that, but a
    script that steps 224 pixels at level 0 gives the same, so we want one of its marks as well.
    """
    if stated.keys() & {"patch_size", "patch_size_level0"}:
        return {}
    has_its_step = round(stated.get("tile_size") or spacing or 0) == _USUAL_PIXELS
    has_its_marks = "augmented" in arrays or stated.keys() & {"extractor", "tile_size"}
    if str(stated.get("extractor")).startswith("STAMP-extract") or (has_its_step and has_its_marks):
        side = stated.get("tile_px", _USUAL_PIXELS)
        return {"counts": "scaled", "side": side, "tile_um": stated.get("tile_um", _STAMP_MICRONS)}
    return {"counts": "scaled", "side": _USUAL_PIXELS} if has_its_step else {}


def placing(stated: Mapping[str, Any], spacing: float | None, level0_mpp: float | None) -> Placing:
    """Work out how a file's coordinates become level-0 corners. `level0_mpp` is the slide's, where that is known.

    `stated["counts"]` is "scaled" or "tiles" for another unit than level-0 pixels, and then `stated["side"]` is a
    patch's side in that unit. It is "centres" for the patches' centres at level 0.
    """
    extent = {name: stated[name] for name in ("level0_width", "level0_height") if name in stated}
    if stated.get("counts") in ("scaled", "tiles"):
        placed = _from_other_unit(stated, level0_mpp)
    else:
        attributes = _at_level0(stated, spacing, level0_mpp)
        shift = attributes["patch_size_level0"] // 2 if stated.get("counts") == "centres" else 0
        placed = Placing(attributes, shift=shift)
    return placed._replace(attributes=extent | placed.attributes)


def _microns(stated: Mapping[str, Any], size: float | None) -> float | None:
    """Return the side in µm of a patch of `size` pixels, if the files tell it."""
    if stated.get("tile_um"):
        return stated["tile_um"]
    if size and stated.get("tile_mpp"):
        return stated["tile_mpp"] * size
    return None


def _from_other_unit(stated: Mapping[str, Any], level0_mpp: float | None) -> Placing:
    """Place coordinates that are not level-0 pixels. Without both scales, the patches' pixels stand in for those."""
    default_size = _USUAL_PIXELS if stated["counts"] == "tiles" else stated["side"]
    size = int(stated.get("tile_px") or default_size)
    attributes: dict[str, Any] = {"patch_size": size, "patch_size_level0": size}
    side: float = size
    microns = _microns(stated, size)
    if microns:
        scale = level0_mpp or microns / size
        side = microns / scale
        attributes |= {"patch_size_level0": round(side), "mpp": microns / size, "level0_mpp": scale}
    if not (microns and level0_mpp):
        attributes["level0_is_assumed"] = True
    return Placing(attributes, side / stated["side"])


def _at_level0(stated: Mapping[str, Any], spacing: float | None, level0_mpp: float | None) -> dict[str, Any]:
    side = stated.get("patch_size_level0") or stated.get("side")
    if side is None and "patch_size" in stated:
        side = stated["patch_size"] * np.mean(stated.get("downsample", 1))
    microns = _microns(stated, stated.get("tile_px"))
    if side is None and microns and level0_mpp:
        side = microns / level0_mpp
        if spacing and abs(spacing / side - 1) < _SIDE_TOLERANCE:  # the tool rounded, or took the nearest level
            side = spacing
    slide_mpp = level0_mpp if side else None  # the patches' spacing does not tell their side, if they overlap
    side = round(side or spacing or 1)
    read_size = stated.get("patch_size", stated.get("tile_px", side))
    size = int(stated.get("patch_size_to_resize_to_for_desired_mpp", read_size))
    attributes: dict[str, Any] = {"patch_size": size, "patch_size_level0": side}
    magnification = stated.get("level0_magnification")
    nominal_mpp = 10 / magnification if magnification else None
    mpp = stated.get("level0_mpp") or stated.get("native_mpp") or nominal_mpp or slide_mpp
    if microns:
        attributes |= {"level0_mpp": mpp or microns / side, "mpp": microns / size}
    elif mpp:
        attributes |= {"level0_mpp": mpp, "mpp": mpp * side / size}
    return attributes
