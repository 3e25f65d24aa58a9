"""Telling tissue from glass, borders and ink in an overview, by colour and grain. Sizes are in µm."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from wsi_features.slides.tissue import first_rules, ink
from wsi_features.slides.tissue.morphology import closed, extremes, filled, grain_of, grown, kept_pieces, wide_parts
from wsi_features.slides.tissue.overview import Overview

WORKING_MPP = 8


class Edition(NamedTuple):
    """What one edition of the rules does. A folder is finished by the edition that it was begun with."""

    finds_strokes: bool  # pen by its shape, and glass of any tint; without it, both go by fixed colours
    finds_crimson: bool = False
    finds_edges: bool = False
    joins_cells: bool = False


_EDITIONS = {
    1: Edition(finds_strokes=False),
    2: Edition(finds_strokes=True),
    3: Edition(finds_strokes=True, finds_crimson=True, finds_edges=True, joins_cells=True),
}
RULES = max(_EDITIONS)  # a change that moves a patch needs a new edition

_SMALLEST_SLIDE = 1500  # on a smaller one, the sizes below shrink with it
_SMALLEST_FRAGMENT = 45
_LARGEST_FILLED_HOLE = 220  # fat cells and alveoli are part of the tissue
_BRIDGED_GAP = 40
_GRAIN_WINDOW = 24
_SHORTEST_EDGE = 2000
_EDGE_MARGIN = 1500
_EDGE_WINDOW = 200
_AROUND_A_CELL = 100
_FEWEST_CELLS = 200
_DIMMEST_GLASS = 120
_TAKEN_FOR_TISSUE = "was taken for tissue"
# Shares of the slide.
_NEARLY_ALL = 0.95
_SLIVER = 0.2


def find_tissue(overview: Overview, mpp: float, rules: int = RULES) -> np.ndarray:
    """Make a boolean mask of the tissue. `mpp` is the overview's own."""
    pixels = overview.pixels
    scanned = overview.scanned
    edition = _EDITIONS[rules]
    mpp = max(mpp, _SMALLEST_SLIDE / max(scanned.shape))

    def span(microns: float) -> int:
        return max(3, round(microns / mpp) | 1)

    grain = grain_of(pixels, span(_GRAIN_WINDOW))
    if edition.finds_strokes:
        glass = _glass(pixels, scanned, grain)
        balanced = _balanced(pixels, glass)
        grain = cv2.multiply(grain, 243 / glass.mean())  # as under the usual light
        excluded = ink.find_ink(balanced, grain, mpp, with_crimson=edition.finds_crimson)
    else:
        balanced = _balanced(pixels, first_rules.glass_colour(pixels, scanned & (grain < 6)))
        excluded = first_rules.find_ink(balanced, grain, span)
    if edition.finds_edges:
        excluded |= _edges(balanced, span) | _edges(balanced.swapaxes(0, 1), span).T
    excluded = grown(excluded, span(_GRAIN_WINDOW))
    darkest, brightest = extremes(balanced)
    stain = 255 - darkest
    chroma = brightest - darkest
    del balanced, darkest, brightest  # the steps below need room of their own
    coloured = (chroma >= 12) | ((chroma >= 7) & (grain >= 6))
    grainy = (stain >= 12) & (grain >= 8)
    tissue = (coloured | grainy) & scanned & ~excluded

    smallest_area = (_SMALLEST_FRAGMENT / mpp) ** 2
    if edition.joins_cells:
        cells = _around_cells(tissue, chroma, smallest_area, span(_AROUND_A_CELL))
        tissue = tissue | cells
        coloured = coloured | cells
    tissue = closed(tissue, span(_BRIDGED_GAP))
    tissue = filled(tissue, (_LARGEST_FILLED_HOLE / mpp) ** 2) & scanned & ~excluded
    # Dust, shadows and the coverslip's edge are grey throughout; even pale tissue has some colour.
    tissue = kept_pieces(tissue, lambda area, share: (area >= smallest_area) & (share >= 0.1), coloured)
    # What cannot be read may be tissue: its patches should be listed as lost, not silently missing.
    return tissue | overview.unreadable


def _edges(balanced: np.ndarray, span: Callable[[float], int]) -> np.ndarray:
    """Find the grey or brown bands that run along the top and the bottom, and do not change along their length."""
    edges = np.zeros(balanced.shape[:2], bool)
    margin = min(span(_EDGE_MARGIN), len(balanced) // 4 + 1)
    for rows in (slice(margin), slice(-margin, None)):
        strip = cv2.blur(np.ascontiguousarray(balanced[rows]), (3, 1))
        darkest, brightest = extremes(strip)
        change = cv2.morphologyEx(darkest, cv2.MORPH_GRADIENT, np.ones((1, span(_EDGE_WINDOW)), np.uint8))
        lacks_blue = strip[..., 2].astype(np.int16) <= strip[..., 1] + np.int16(2)
        is_dull = lacks_blue & (brightest - darkest < 50)
        bands = (is_dull & (darkest < 248) & (change < 16)).view(np.uint8) * 255
        is_long = cv2.blur(bands, (span(_SHORTEST_EDGE), 1), borderType=cv2.BORDER_CONSTANT) > 0.9 * 255
        along = cv2.dilate(is_long.view(np.uint8), np.ones((3, span(_SHORTEST_EDGE)), np.uint8)).view(bool)
        edges[rows] |= along & is_dull
    return edges


def _around_cells(tissue: np.ndarray, chroma: np.ndarray, largest_area: float, reach: int) -> np.ndarray:
    """Take in the surroundings of specks that hold much of the stain. They are cytology's cells, and not dust."""
    cells = kept_pieces(tissue, lambda area, share: (area < 2 * largest_area) & (share > 0), chroma >= 25)
    if cells.sum() > 0.3 * tissue.sum():
        count, _ = cv2.connectedComponents(cells.view(np.uint8))
        if count > _FEWEST_CELLS:
            return grown(cells, reach)
    return np.zeros_like(tissue)


def is_about_tissue(doubt: str) -> bool:
    """Whether a doubt came from `doubt_about`. A bag stores only its words."""
    return _TAKEN_FOR_TISSUE in doubt


def doubt_about(overview: Overview, tissue_share: float) -> str | None:
    """Return what is implausible about finding tissue on that share of the whole slide, in words."""
    if tissue_share > _NEARLY_ALL:
        return f"Nearly all of the slide {_TAKEN_FOR_TISSUE}. Look at its overlay; if that is glass, give it a mask."
    if tissue_share > _SLIVER:
        return None
    faint_share = _faint_share(overview)
    if faint_share > max(0.02, 4 * tissue_share):
        return (
            f"Only {tissue_share:.1%} of the slide {_TAKEN_FOR_TISSUE}, though {faint_share:.0%} is faintly tinted. "
            "Look at its overlay; if tissue is missed, give it a mask, or try a model with --tissue."
        )
    return None


def _faint_share(overview: Overview) -> float:
    """Measure the share of the slide that is tinted, but too faintly to be taken for tissue."""
    stride = max(overview.scanned.shape) // 1000 + 1
    pixels = np.ascontiguousarray(overview.pixels[::stride, ::stride])
    scanned = overview.scanned[::stride, ::stride]
    glass = _glass(pixels, scanned, grain_of(pixels, 3))
    darkest, brightest = extremes(cv2.blur(_balanced(pixels, glass), (5, 5)))
    is_faint = scanned & (darkest > 200) & (darkest <= 250) & (brightest - darkest >= 3)
    least_width = max(3, (max(is_faint.shape) // 100) | 1)
    return float(wide_parts(is_faint, least_width).mean())


def _balanced(pixels: np.ndarray, glass: np.ndarray) -> np.ndarray:
    """Balance the colours as if the glass were white. What is brighter than the glass is filler, not tissue."""
    return cv2.multiply(pixels, (*(255 / glass), 0))


def _glass(pixels: np.ndarray, scanned: np.ndarray, grain: np.ndarray) -> np.ndarray:
    """Return the brightest colour that covers a good part of the slide evenly, however tinted or dim it is."""
    darkest, brightest = extremes(pixels)
    even = pixels[scanned & (grain < 4) & (darkest < 253) & (brightest > _DIMMEST_GLASS)]
    if len(even) > 0.05 * scanned.sum():
        stride = len(even) // 50_000 + 1
        even = even[::stride].astype(np.int16)
        brightness = even.sum(axis=1)
        top = np.median(even[brightness >= np.percentile(brightness, 70)], axis=0)
        alike = even[np.abs(even - top).max(axis=1) <= 8]
        glass = np.median(alike, axis=0) if len(alike) else top
        red, green, blue = glass
        # Pale tissue can be even too, but it is pink or violet.
        is_stain = min(red, blue) - green > 0.04 * green or np.ptp(glass) > 0.3 * glass.max()
        is_border = np.ptp(glass) <= 12 and (scanned & (darkest > glass.max() + 25)).mean() > 0.2
        if len(alike) > 0.4 * len(even) and not is_stain and not is_border:
            return glass
    return first_rules.glass_colour(pixels, scanned & (grain < 6))
