"""How much of a slide each class of a map covers, and where."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import cv2
import numpy as np
import shapely

from wsi_features.base.errors import UnitError
from wsi_features.extraction.precut_tiles import given_bag
from wsi_features.features.maps.patch_map import Scores
from wsi_features.features.slide import CohortSlide, rows_at
from wsi_features.slides.sampling import sample_rows
from wsi_features.slides.tissue.regions import joined

_CELLS = 8  # along a patch's side, where patches do not lie on a coarser lattice


class Areas(NamedTuple):
    """Each array is by class. `mm2` is None where the slide's scale is unknown."""

    patches: np.ndarray
    tissue: np.ndarray  # without glass, and with an overlap shared out; of one slide, in patches
    mm2: np.ndarray | None
    is_estimated: bool = False  # from a sample, of which alone `patches` counts

    @property
    def shares(self) -> np.ndarray:
        return self.tissue / (self.tissue.sum() or 1)

    def in_words(self) -> list[str]:
        """Round each class's area and share for reading."""
        shares = [f"{share:.1%}" for share in self.shares]
        if self.is_estimated:
            shares = [f"{share} (estimated from a sample)" for share in shares]
        if self.mm2 is None:
            return shares
        return [f"{rounded_mm2(mm2)} mm², {share}" for mm2, share in zip(self.mm2, shares, strict=True)]


def rounded_mm2(mm2: float) -> str:
    return f"{mm2:,.0f}" if mm2 >= 100 else f"{mm2:.3g}"


def summed(slides: Sequence[Areas], classes: int) -> Areas:
    """Add up several slides. If any lacks a scale there are no mm², and each patch counts alike."""
    patches = sum((slide.patches for slide in slides), np.zeros(classes, int))
    known = [slide.mm2 for slide in slides if slide.mm2 is not None]
    is_estimated = any(slide.is_estimated for slide in slides)
    if len(known) < len(slides):
        return Areas(patches, sum((slide.tissue for slide in slides), np.zeros(classes)), None, is_estimated)
    mm2 = sum(known, np.zeros(classes))
    return Areas(patches, mm2, mm2, is_estimated)


def areas_of(slide: CohortSlide, scores: Scores) -> Areas:
    is_estimated = "sample" in slide.attributes
    weights = exclusive_shares(slide.placed.coords, slide.placed.side) if slide.placed else np.ones(len(scores.labels))
    measures = slide.checked_measures()
    if measures:
        weights = weights * measures.tissue_share
    if is_estimated:
        weights = _for_whole_bag(slide, weights)
    count = len(scores.classes)
    mpp = slide.attributes.get("level0_mpp")
    tissue = np.bincount(scores.labels, weights, count)
    mm2 = tissue * (slide.attributes["patch_size_level0"] * mpp / 1000) ** 2 if mpp else None
    return Areas(np.bincount(scores.labels, minlength=count), tissue, mm2, is_estimated)


def _for_whole_bag(slide: CohortSlide, weights: np.ndarray) -> np.ndarray:
    """Weigh a sample's patches so that together they have the tissue of the whole bag.

    Only the bag shows how its patches overlap. Where it is not at hand, each stands for an equal number of them.
    """
    sample = slide.attributes["sample"]
    coords = _bag_coords(slide)
    if coords is None or slide.placed is None:
        return weights * slide.attributes["bag_patches"] / sample
    tissue = exclusive_shares(coords, slide.placed.side)
    if slide.measures and slide.bag and slide.bag.measures:
        tissue = tissue * slide.bag.measures.tissue_share
    scale = tissue.sum() / (tissue[sample_rows(coords, sample)].sum() or 1)
    return tissue[rows_at(coords, slide.placed.coords)] * scale


def _bag_coords(slide: CohortSlide) -> np.ndarray | None:
    """Read where all the slide's patches lie, if the bag that the sample was drawn from is at hand."""
    digest = slide.file.bag_digest if slide.file else None
    if slide.entry.bag:
        with suppress(UnitError, OSError):
            bag = given_bag(slide.entry)
            return bag.coords if bag.digest == digest else None
    if slide.bag and slide.bag.made_with.get("digest") == digest:
        return slide.bag.coords
    return None


def exclusive_shares(coords: np.ndarray, side: int) -> np.ndarray:
    """Find the share of its area that each patch counts for, when an overlap is split among the patches in it."""
    offsets = coords - coords.min(axis=0)
    cell = max(np.gcd.reduce(np.append(offsets, side)), side / _CELLS)
    left, top = np.floor(offsets / cell + 0.5).astype(int).T
    span = round(side / cell)
    right = left + span
    bottom = top + span
    if span == 1:  # patches lie side by side, or else on top of each other
        cells = top * right.max() + left
        return 1 / np.bincount(cells)[cells]
    steps = np.zeros((bottom.max() + 1, right.max() + 1), np.int32)
    for rows, columns, sign in ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)):
        np.add.at(steps, (rows, columns), sign)
    layers = steps.cumsum(0, np.int32).cumsum(1, np.int32)
    sums = cv2.integral(1 / np.maximum(layers, 1, dtype=np.float32), sdepth=cv2.CV_64F)
    return (sums[bottom, right] - sums[bottom, left] - sums[top, right] + sums[top, left]) / span**2


def outlines(corners: np.ndarray, side: int, labels: np.ndarray, classes: list[str]) -> Iterator[tuple[str, Any]]:
    """Yield each class with the shape of its patches. Where patches of two classes overlap, the first class has it."""
    taken = shapely.MultiPolygon()
    for number, name in enumerate(classes):
        near = corners[labels == number]
        far = near + side
        shape = joined(shapely.box(*near.T, *far.T)).simplify(0) - taken
        if shape.area:
            taken |= shape
            yield name, shape
