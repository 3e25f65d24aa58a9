"""From a slide's tissue to its grid of patches."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from wsi_features.base import liveness
from wsi_features.base.errors import UnitError
from wsi_features.slides.grid import LevelChoice, PatchGrid, PatchMeasures, choose_scale, lattice
from wsi_features.slides.limits import MAX_PATCHES, MAX_READ_SIZE
from wsi_features.slides.readers.base import Slide, SlideInfo
from wsi_features.slides.tissue.annotations import NO_ANNOTATIONS, Annotations, class_key
from wsi_features.slides.tissue.regions import Overlap, Region, shares_of
from wsi_features.slides.tissue.rules import RULES
from wsi_features.slides.tissue.search import FoundTissue
from wsi_features.slides.tissue.sharpness import FINEST_MPP, Sharpness

_MAX_ENLARGEMENT = 4.2


@dataclass(frozen=True)
class Tiling:
    """All the settings that decide where a folder's patches lie."""

    mpp: float = 0.5
    patch_size: int = 256
    overlap: int = 0
    min_tissue: float = 0.1
    rules: int = RULES
    tissue: str | None = None  # a model's name and digest, in place of the rules
    artefacts: str | None = None
    inside: tuple[str, ...] | None = None
    outside: tuple[str, ...] | None = None
    min_sharpness: float | None = None
    nest: tuple[int, float] | None = None  # the patch size and mpp of the grid that this one lines up with

    def settings(self) -> dict[str, Any]:
        """Return the settings as they are stored.

        Those that version 1 lacks are left out while they have its values.
        """
        settings: dict[str, Any] = {}
        for name, value in asdict(self).items():
            if value is None or (name == "rules" and value == 1):
                continue
            settings[name] = list(value) if isinstance(value, tuple) else value
        return settings

    @classmethod
    def from_settings(cls, stored: Mapping[str, Any]) -> "Tiling":
        values: dict[str, Any] = {"rules": 1}
        for name, value in stored.items():
            values[name] = tuple(value) if isinstance(value, list) else value
        return cls(**values)

    @property
    def nesting(self) -> float | None:
        """Count the patches of the grid `nest` along one of these, if either is a whole multiple of the other."""
        if not self.nest:
            return None
        ratio = self.patch_size * self.mpp / math.prod(self.nest)
        larger = max(ratio, 1 / ratio)
        return ratio if math.isclose(larger, round(larger)) else None


@dataclass(frozen=True)
class Tiled:
    """A slide's grid, with the tissue that it was laid on and the measures of its patches."""

    grid: PatchGrid
    tissue: FoundTissue
    chosen: Region  # the part of the tissue that the annotations allow
    measures: PatchMeasures
    why_empty: str = ""


def plan_scale(info: SlideInfo, slide_mpp: float, tiling: Tiling) -> tuple[LevelChoice, int]:
    """Return how patches are read from this slide, and the step between them at level 0."""
    if slide_mpp > _MAX_ENLARGEMENT * tiling.mpp:
        raise UnitError(
            f"At {slide_mpp:.4g} µm/px the slide is too coarse for patches at {tiling.mpp:g}.",
            "If that value is wrong, give the right one in an mpp column; otherwise raise --mpp.",
        )
    scale = choose_scale(info.levels, tiling.mpp / slide_mpp, tiling.patch_size)
    ratio = tiling.nesting
    if tiling.nest and ratio:
        # Left to itself, each grid would round in its own way, and they would drift apart across the slide.
        nest_size, nest_mpp = tiling.nest
        nest_scale = choose_scale(info.levels, nest_mpp / slide_mpp, nest_size)
        footprint = round(ratio * nest_scale.footprint)
        read_size = max(1, round(footprint / info.levels[scale.level].downsample))
        scale = LevelChoice(scale.level, read_size, footprint)
    if scale.read_size > MAX_READ_SIZE:
        raise UnitError(
            f"A patch would be read from {scale.read_size:,} pixels a side; the limit is {MAX_READ_SIZE:,}.",
            "Lower --mpp or --patch-size, or give the slide a pyramid.",
        )
    step = max(1, round(scale.footprint * (1 - tiling.overlap / tiling.patch_size)))
    places = info.levels[0].width * info.levels[0].height // step**2
    if places > 10 * MAX_PATCHES:
        raise _too_many(places)
    return scale, step


def grid_of(slide: Slide, slide_mpp: float, tiling: Tiling, tissue: FoundTissue, drawn: Annotations) -> PatchGrid:
    """Return the grid that `tile` gives. Measuring the patches is most of its work, and is done only if it decides."""
    if tiling.min_sharpness:
        return tile(slide, slide_mpp, tiling, tissue, drawn).grid
    grid, _ = _on_tissue(slide.info, slide_mpp, tiling, tissue, drawn)
    return grid


def _on_tissue(
    info: SlideInfo, slide_mpp: float, tiling: Tiling, tissue: FoundTissue, drawn: Annotations
) -> tuple[PatchGrid, Region]:
    """Lay patches, sharp or not, on the part of the tissue that the annotations allow. Return that part too."""
    scale, step = plan_scale(info, slide_mpp, tiling)
    side = scale.footprint
    chosen = tissue.region
    if tiling.inside:
        chosen = Overlap(chosen, drawn.region(tiling.inside), inside=True)
    if tiling.outside:
        lines = [name for name in drawn.without_area if class_key(name) in tiling.outside]
        if lines:
            raise UnitError(
                f"Its {lines[0]} is drawn only as lines or points, so --outside would leave nothing out.",
                "Draw it as a closed shape, or delete it.",
            )
        chosen = Overlap(chosen, drawn.region(tiling.outside), inside=False)
    xs = lattice(info.levels[0].width, side, step)
    ys = lattice(info.levels[0].height, side, step)
    coords = _covered(chosen, xs, ys, side, tiling.min_tissue)
    user_narrowed_it = tissue.is_mask or tiling.min_tissue > Tiling.min_tissue or tiling.outside
    if not len(coords) and not user_narrowed_it:
        coords = _covered(chosen, xs, ys, side, 0)  # a biopsy much smaller than one patch
    return PatchGrid(coords, scale.level, scale.read_size, tiling.patch_size, side), chosen


def tile(
    slide: Slide,
    slide_mpp: float,
    tiling: Tiling,
    tissue: FoundTissue,
    drawn: Annotations = NO_ANNOTATIONS,
    threads: int = 1,
) -> Tiled:
    """Lay the grid on the tissue, measure each patch, and drop those that are too blurred."""
    grid, chosen = _on_tissue(slide.info, slide_mpp, tiling, tissue, drawn)
    coords = grid.coords
    side = grid.footprint
    sharpness = np.empty(0, np.float32)
    if len(coords):
        downsample = max(1, max(FINEST_MPP, tiling.mpp) / slide_mpp)
        if downsample not in tissue.sharpness:
            tissue.sharpness[downsample] = Sharpness(slide, downsample, tissue.region, threads)
        sharpness = tissue.sharpness[downsample].of(coords, side)
    is_blurred = sharpness < (tiling.min_sharpness or 0)
    coords = coords[~is_blurred]
    sharpness = sharpness[~is_blurred]
    class_shares = {name: shares_of(drawn.region([name]), coords, side) for name in drawn.classes}
    measures = PatchMeasures(shares_of(tissue.region, coords, side), sharpness, class_shares)
    grid = replace(grid, coords=coords)
    why_empty = ""
    if not len(coords):
        why_empty = tissue.why_empty or _why_empty(tiling, drawn, len(is_blurred))
    return Tiled(grid, tissue, chosen, measures, why_empty)


def _why_empty(tiling: Tiling, drawn: Annotations, blurred: int) -> str:
    if blurred:
        return f"All of its {blurred:,} patches are less sharp than --min-sharpness {tiling.min_sharpness:g}."
    if tiling.inside and not drawn.classes:
        return "It has no annotations, so nothing lies --inside."
    if tiling.inside or tiling.outside:
        classes = ", ".join(drawn.classes) or "none"
        return f"--inside or --outside leaves none of its tissue. Its classes are: {classes}."
    return ""


def _covered(region: Region, xs: np.ndarray, ys: np.ndarray, footprint: int, least: float) -> np.ndarray:
    """Return the corners of the squares that the region covers to at least the share `least`."""
    rows = []
    count = 0
    for y in ys.tolist():
        liveness.working.set()
        kept = xs[region.coverage(xs, y, footprint) >= max(least - 1e-9, 1e-9)]
        rows.append(np.column_stack([kept, np.full_like(kept, y)]))
        count += len(kept)
        if count > MAX_PATCHES:
            raise _too_many(count)
    return np.concatenate(rows)


def _too_many(count: int) -> UnitError:
    return UnitError(
        f"The grid would have {count:,} patches or more; the limit is {MAX_PATCHES:,} for a slide.",
        "Raise --patch-size or --mpp, or lower --overlap.",
    )
