"""Patch bags in every tool's dialect, and how each becomes a PatchGrid."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from wsi_features.base.errors import UnitError, parsing
from wsi_features.slides.bags.measures import write_measures
from wsi_features.slides.grid import Level, PatchGrid, PatchMeasures, best_level_for
from wsi_features.slides.limits import MAX_PATCHES, MAX_READ_SIZE
from wsi_features.store.hdf5 import attributes_of, open_h5

_REMAKE = "Make the bag again, or leave out --bags to have the slide tiled."
_OTHER_SLIDE = "The bag was made from another slide, or by a reader that sees other levels. " + _REMAKE
_SAMPLED_IMAGES = 16
_ATTRIBUTES = (
    "patch_size",
    "patch_level",
    "downsample",
    "level_dim",
    "custom_downsample",
    "target_patch_size",
    "level0_magnification",
    "target_magnification",
    "level0_width",
    "level0_height",
    "patch_size_to_resize_to_for_desired_mpp",
    "wsi_features",
    "wsi_features_edition",
    "scene_corners",
    "doubt",
    "why_empty",
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Bag:
    """The contents of a bag's file, before they are checked against the slide."""

    dialect: str
    coords: np.ndarray
    size: int
    level: int = 0
    read_size: int = 0  # TRIDENT stores `footprint` instead, and chooses the level when it reads
    footprint: int = 0
    resample: str | None = None
    downsample: float | None = None  # these three describe the slide, and tell a bag from another slide's
    level_size: tuple[int, int] | None = None
    slide_size: tuple[int, int] | None = None
    pixels: str | None = None  # a digest of the stored images, if it has them
    has_coords: bool = True
    tile_names: Sequence[str] = ()  # these three are of a folder of pre-cut tiles
    tile_shape: tuple[int, int] = (0, 0)
    positions: str = ""
    # Only our own bags have the rest.
    made_with: dict[str, Any] | None = None  # the slide and the settings
    edition: int = 1  # of the rules by which it was made
    joins_scenes: bool = False
    doubt: str = ""  # what is implausible about the tissue
    why_empty: str = ""  # blank if the slide simply has no tissue

    def scene(self, listed: int | None) -> int | None:
        """Choose the scene to open. Scene 0 is what other tools and early releases saw of a file."""
        if listed:
            return listed
        return None if self.joins_scenes else 0

    @cached_property
    def digest(self) -> str:
        geometry = [self.size, self.level, self.read_size, self.footprint, self.resample, self.pixels]
        return hashlib.sha256(json.dumps(geometry).encode() + self.coords.astype("<i8").tobytes()).hexdigest()[:32]

    def grid(self, levels: Sequence[Level]) -> PatchGrid:
        if self.slide_size and self.slide_size != levels[0][:2]:
            raise _misfit(self.slide_size, 0, levels)
        if self.dialect == "trident":
            level, read_size = _as_trident_reads(levels, self.footprint, self.size)
            footprint = self.footprint
        else:
            level = self._find_level(levels)
            read_size = self.read_size
            footprint = round(read_size * levels[level].downsample)
        _require_size(read_size)
        outside = ((self.coords >= levels[0][:2]) | (self.coords <= -footprint)).any(axis=1)
        states_slide_size = self.slide_size or self.level_size
        if outside.any() and (outside.all() or not states_slide_size):
            raise UnitError(f"{outside.sum():,} patches of the bag lie wholly outside the slide.", _OTHER_SLIDE)
        return PatchGrid(self.coords, level, read_size, self.size, footprint, self.resample)

    def _find_level(self, levels: Sequence[Level]) -> int:
        """Choose the bag's own level if that fits, though readers number the levels of some formats differently."""
        candidates = [self.level]
        if self.downsample:
            candidates += range(len(levels))
        for index in candidates:
            if index < len(levels):
                level = levels[index]
                same_scale = math.isclose(self.downsample or level.downsample, level.downsample, rel_tol=0.01)
                if same_scale and self.level_size in (None, level[:2]):
                    return index
        if self.level_size and self.level < len(levels) and self.level_size != levels[self.level][:2]:
            raise _misfit(self.level_size, self.level, levels)
        scale = f" (downsample {self.downsample:g})" if self.downsample else ""
        downsamples = ", ".join(f"{level.downsample:.4g}" for level in levels)
        cause = f"The bag wants level {self.level}{scale}; the slide's downsamples are {downsamples}."
        raise UnitError(cause, _OTHER_SLIDE)


def _misfit(size: tuple[int, int], index: int, levels: Sequence[Level]) -> UnitError:
    return UnitError(
        f"The bag's level_dim is {size[0]} × {size[1]}, "
        f"but level {index} of the slide is {levels[index].width} × {levels[index].height}.",
        _OTHER_SLIDE,
    )


def _as_trident_reads(levels: Sequence[Level], footprint: int, size: int) -> tuple[int, int]:
    # TRIDENT's own rule, with its truncated downsample: the aim is its features, not better ones.
    wanted = footprint / size
    close = [index for index, level in enumerate(levels) if abs(level.downsample - wanted) <= 0.1]
    index = close[0] if close else best_level_for(levels, wanted)
    downsample = levels[index].downsample
    # Except where truncating 3.9995 to 3 would read a third more than the footprint that the bag records.
    whole = int(downsample) if downsample - int(downsample) < 0.05 * downsample else downsample
    return index, round(footprint / whole)


def bag_files(path: Path) -> list[Path]:
    # hs2p keeps a bag in two files.
    stem = path.name.removesuffix(".meta.json").removesuffix(".npz")
    if stem == path.name:
        return [path]
    return [path.with_name(f"{stem}.meta.json"), path.with_name(f"{stem}.npz")]


def read_bag(path: Path) -> Bag:
    with parsing(UnitError, f"{path} is damaged, or is not a patch bag", _REMAKE):
        files = bag_files(path)
        if len(files) == 2:
            bag = _read_hs2p(*files)
        else:
            with open_h5(path) as file:
                _refuse_features(path, file)
                bag = _read_stored_pixels(file) if "imgs" in file else _read_coordinates(file)
    _require_size(bag.size)
    if bag.level < 0:
        raise UnitError(f"The bag's patch_level is {bag.level}.", _REMAKE)
    return bag


def _refuse_features(path: Path, file: h5py.File) -> None:
    # TRIDENT's and Mussel's say where their patches lie, and so serve as bags too.
    stated = set(file.attrs)
    if "coords" in file:
        stated.update(file["coords"].attrs)
    has_features = {"features", "feats"} & set(file)
    states_grid = "patch_size" in stated and {"patch_level", "target_magnification"} & stated
    if has_features and not states_grid:
        raise UnitError(
            f"{path} is a file of features, which is unsupported as a bag: it does not say how its patches were cut.",
            "Give --bags the folder of the bags, usually called patches, or leave it out to have the slides tiled.",
        )


def _read_coordinates(file: h5py.File) -> Bag:
    coords = _coordinates(file["coords"])
    attributes = attributes_of(file, _ATTRIBUTES) | attributes_of(file["coords"], _ATTRIBUTES)
    if "patch_size" not in attributes:
        raise ValueError("its coords have no patch_size attribute")
    size = int(attributes["patch_size"])
    if "level0_magnification" in attributes and "target_magnification" in attributes:
        scale = float(attributes["level0_magnification"]) / float(attributes["target_magnification"])
        slide_size = [attributes[name] for name in ("level0_width", "level0_height") if name in attributes]
        return Bag(
            dialect="trident",
            coords=coords,
            size=size,
            footprint=round(size * scale),
            resample="bicubic",
            slide_size=_pair(slide_size or None),
        )
    if "patch_level" not in attributes:
        raise ValueError("its coords have no patch_level attribute")
    dialect = "clam"
    read_size = size
    resample = None
    if "patch_size_to_resize_to_for_desired_mpp" in attributes:
        dialect = "mussel"
        size = int(attributes["patch_size_to_resize_to_for_desired_mpp"])
    elif "wsi_features" in attributes:
        dialect = "wsi_features"
        size = int(attributes["target_patch_size"])
    elif "target_patch_size" in attributes:  # patch_size has custom_downsample in it already
        target_size = int(attributes["target_patch_size"])
        if target_size > 0:
            size = target_size
        resample = "bicubic"
    elif "custom_downsample" in attributes:
        read_size = size * int(attributes["custom_downsample"])
        resample = "bicubic"
    return Bag(
        dialect=dialect,
        coords=coords,
        size=size,
        level=int(attributes["patch_level"]),
        read_size=read_size,
        resample=resample,
        downsample=float(np.mean(attributes["downsample"])) if "downsample" in attributes else None,
        level_size=_pair(attributes.get("level_dim")),
        made_with=dict(json.loads(attributes["wsi_features"])) if "wsi_features" in attributes else None,
        edition=int(attributes.get("wsi_features_edition", 1)),
        joins_scenes="scene_corners" in attributes,
        doubt=str(attributes.get("doubt", "")),
        why_empty=str(attributes.get("why_empty", "")),
    )


def _read_stored_pixels(file: h5py.File) -> Bag:
    images = file["imgs"]
    if images.ndim != 4 or images.shape[3] != 3 or images.dtype != np.uint8:
        raise ValueError(f"its imgs are {images.dtype} {images.shape}, not uint8 (N, H, W, 3)")
    _require_count(len(images))
    _require_size(max(images.shape[1:3]))
    # CLAM divided the level-0 coordinates by the truncated downsample, and by custom_downsample.
    downsample = np.broadcast_to(images.attrs.get("downsample", 1.0), 2)
    custom = 1
    if "level_dim" in images.attrs and "downsampled_level_dim" in images.attrs:
        custom = round(images.attrs["level_dim"][0] / images.attrs["downsampled_level_dim"][0])
    if "coords" in file:
        coords = _coordinates(file["coords"]) * downsample.astype(np.int64) * custom
    else:
        coords = np.full((len(images), 2), -1, np.int64)
    if len(coords) != len(images):
        raise ValueError(f"it has {len(images)} imgs and {len(coords)} coords")
    pixels = hashlib.sha256(str(images.shape).encode())
    for index in range(0, len(images), len(images) // _SAMPLED_IMAGES + 1):
        try:
            pixels.update(images[index].tobytes())
        except OSError:  # a damaged image costs only itself
            pixels.update(b"unreadable")
    return Bag(
        dialect="clam_imgs",
        coords=coords,
        size=images.shape[2],
        footprint=round(images.shape[2] * downsample.mean() * custom),
        pixels=pixels.hexdigest(),
        has_coords="coords" in file,
    )


def _read_hs2p(meta_path: Path, arrays_path: Path) -> Bag:
    meta = json.loads(meta_path.read_bytes())
    tiling = meta["tiling"]
    slide = meta["slide"]
    coords = np.empty((0, 2), np.int64)
    _require_count(tiling["n_tiles"])
    if tiling["n_tiles"]:
        with np.load(arrays_path) as arrays:
            for entry in arrays.zip.infolist():
                _require_count(entry.file_size // 8)
            coords = _coordinates(np.stack([arrays["x"], arrays["y"]], axis=1))
    if len(coords) != tiling["n_tiles"]:
        raise ValueError(f"it lists {tiling['n_tiles']} tiles and its .npz has {len(coords)}")
    return Bag(
        dialect="hs2p",
        coords=coords,
        size=int(tiling["requested_tile_size_px"]),
        level=int(tiling["read_level"]),
        read_size=int(tiling["read_tile_size_px"]),
        resample="area",
        downsample=float(np.mean(slide["level_downsamples"][tiling["read_level"]])),
        slide_size=_pair(slide["dimensions"]),
    )


def _coordinates(dataset: Any) -> np.ndarray:
    if not dataset.size:
        return np.empty((0, 2), np.int64)
    if dataset.ndim != 2 or dataset.shape[1] != 2:
        raise ValueError(f"its coords have the shape {dataset.shape}, not (N, 2)")
    _require_count(len(dataset))
    values = dataset[:]
    if not (np.all(np.abs(values) < 2**40) and np.all(values == np.round(values))):
        raise ValueError("its coords are not whole pixels")
    return values.astype(np.int64)


def _pair(values: Any) -> tuple[int, int] | None:
    return None if values is None else (int(values[0]), int(values[1]))


def _require_count(count: int) -> None:
    if count > MAX_PATCHES:
        raise UnitError(f"The bag has {count:,} patches; the limit is {MAX_PATCHES:,}.", "Use larger patches.")


def _require_size(size: int) -> None:
    if not 0 < size <= MAX_READ_SIZE:
        raise UnitError(
            f"A patch is {size:,} pixels wide; the limit is 1 to {MAX_READ_SIZE:,}.", "Use smaller patches."
        )


def write_bag(
    file: BinaryIO, grid: PatchGrid, levels: Sequence[Level], measures: PatchMeasures, extra: Mapping[str, Any]
) -> None:
    """Write a bag in CLAM's dialect, where patch_size counts the pixels that are read."""
    level = levels[grid.level]
    with h5py.File(file, "w") as bag:
        write_measures(bag, measures)
        bag["coords"] = grid.coords
        bag["coords"].attrs.update(
            patch_size=grid.read_size,
            patch_level=grid.level,
            downsample=(levels[0].width / level.width, levels[0].height / level.height),
            level_dim=level[:2],
            downsampled_level_dim=level[:2],
            target_patch_size=grid.size,
            patch_size_level0=grid.footprint,
            **extra,
        )
