"""From a slide to its grid of patches."""

from dataclasses import dataclass

import cv2
import numpy as np

from wsi_features import liveness
from wsi_features.errors import UnitError
from wsi_features.slides.grid import PatchGrid, Scale, choose_scale, lattice
from wsi_features.slides.limits import MAX_PATCHES, MAX_READ_SIZE
from wsi_features.slides.readers.base import Slide, SlideInfo
from wsi_features.slides.tissue.colours import fluorescence_error, is_dark_field
from wsi_features.slides.tissue.overview import Overview, read_overview
from wsi_features.slides.tissue.regions import RasterRegion, Region
from wsi_features.slides.tissue.rules import WORKING_MPP, find_tissue

_MAX_ENLARGEMENT = 4.2
_LEAST_OVERVIEW_SIDE = 1000  # so that a small slide's overlay is worth looking at
_LEAST_WORKING_SIDE = 400


@dataclass(frozen=True)
class Tiling:
    mpp: float = 0.5
    patch_size: int = 256
    overlap: int = 0
    min_tissue: float = 0.1


@dataclass(frozen=True)
class Tiled:
    grid: PatchGrid
    region: Region
    overview: Overview


def plan_scale(info: SlideInfo, slide_mpp: float, tiling: Tiling) -> tuple[Scale, int]:
    """How patches are read from this slide, and the step between them at level 0."""
    if slide_mpp > _MAX_ENLARGEMENT * tiling.mpp:
        raise UnitError(
            f"At {slide_mpp:.4g} µm/px the slide is too coarse for patches at {tiling.mpp:g}.",
            "If that value is wrong, give the right one in an mpp column; otherwise raise --mpp.",
        )
    scale = choose_scale(info.levels, tiling.mpp / slide_mpp, tiling.patch_size)
    if scale.read_size > MAX_READ_SIZE:
        raise UnitError(
            f"A patch would be read from {scale.read_size:,} pixels a side; the limit is {MAX_READ_SIZE:,}.",
            "Lower --mpp or --patch-size, or give the slide a pyramid.",
        )
    step = max(1, round(scale.footprint * (1 - tiling.overlap / tiling.patch_size)))
    if (places := info.levels[0].width * info.levels[0].height // step**2) > 10 * MAX_PATCHES:
        raise _too_many(places)
    return scale, step


def tile(slide: Slide, slide_mpp: float, tiling: Tiling, mask: Region | None = None) -> Tiled:
    scale, step = plan_scale(slide.info, slide_mpp, tiling)
    width, height, _ = slide.info.levels[0]
    overview = read_overview(slide, min(WORKING_MPP / slide_mpp, max(width, height) / _LEAST_OVERVIEW_SIDE))
    region = mask or _tissue_region(overview, slide_mpp)
    xs, ys = (lattice(length, scale.footprint, step) for length in (width, height))
    coords = _covered(region, xs, ys, scale.footprint, tiling.min_tissue)
    if not len(coords) and not mask and tiling.min_tissue <= Tiling.min_tissue:
        coords = _covered(region, xs, ys, scale.footprint, 0)  # a biopsy much smaller than one patch
    return Tiled(PatchGrid(coords, scale.level, scale.read_size, tiling.patch_size, scale.footprint), region, overview)


def _covered(region: Region, xs: np.ndarray, ys: np.ndarray, footprint: int, least: float) -> np.ndarray:
    rows, count = [], 0
    for y in ys.tolist():
        liveness.working.set()
        kept = xs[region.coverage(xs, y, footprint) >= max(least - 1e-9, 1e-9)]
        rows.append(np.column_stack([kept, np.full_like(kept, y)]))
        if (count := count + len(kept)) > MAX_PATCHES:
            raise _too_many(count)
    return np.concatenate(rows)


def require_brightfield(overview: Overview) -> None:
    if is_dark_field(overview.pixels[overview.scanned][::3]):
        raise fluorescence_error()


def _tissue_region(overview: Overview, slide_mpp: float) -> Region:
    require_brightfield(overview)
    height, width = overview.scanned.shape
    shrink = min(WORKING_MPP / (overview.scale * slide_mpp), max(width, height) / _LEAST_WORKING_SIDE)
    scale = (overview.scale, overview.scale)
    if shrink > 1.25:
        size = (max(1, round(width / shrink)), max(1, round(height / shrink)))
        pixels, scanned, unreadable = (
            cv2.resize(layer, size, interpolation=cv2.INTER_AREA)
            for layer in (overview.pixels, overview.scanned.view(np.uint8), overview.unreadable.view(np.uint8))
        )
        scale = (overview.scale * width / size[0], overview.scale * height / size[1])
        overview = Overview(pixels, scanned > 0, unreadable > 0, overview.scale * shrink)
    return RasterRegion(find_tissue(overview, overview.scale * slide_mpp).view(np.uint8) * 255, scale)


def _too_many(count: int) -> UnitError:
    return UnitError(
        f"The grid would have {count:,} patches or more; the limit is {MAX_PATCHES:,} for a slide.",
        "Raise --patch-size or --mpp, or lower --overlap.",
    )
