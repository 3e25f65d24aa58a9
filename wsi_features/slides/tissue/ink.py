"""Pen marks and black borders in an overview whose glass is white. Sizes are in µm.

Ink and stains both absorb light, so their optical densities add up. A pen's stroke is a long ridge of density over
whatever lies beneath it, in a colour that H&E does not give. Special stains do give such colours, but they keep the
tissue's grain, and do not form strokes.
"""

import math
from functools import reduce

import cv2
import numpy as np

from wsi_features.slides.tissue.morphology import grown, kept_pieces, wide_parts

_THINNEST_STROKE = 100
_WIDEST_STROKE = 2400
_LONG_STROKE = 2500
_SMOOTHING = 25
_FRINGE = 100
_MAX_PIXELS = 1_500_000  # the search keeps many layers of floats
_DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)


def find_ink(balanced: np.ndarray, grain: np.ndarray, mpp: float, *, with_crimson: bool) -> np.ndarray:
    """Make a boolean mask of the ink. `mpp` is the overview's own."""
    # Strokes are wide, so a coarser picture shows them as well, and sooner.
    least_shrink = math.ceil(math.sqrt(grain.size / _MAX_PIXELS))
    shrink = max(round(_SMOOTHING / mpp), least_shrink)
    height, width = balanced.shape[:2]
    small_size = (max(1, width // shrink), max(1, height // shrink))
    colours = cv2.resize(balanced, small_size, interpolation=cv2.INTER_AREA)
    evenness = cv2.resize(cv2.compare(grain, 12, cv2.CMP_LT), small_size, interpolation=cv2.INTER_AREA)
    ink = _InkSearch(cv2.medianBlur(colours, 3), evenness > 127, mpp * shrink).ink(with_crimson)
    return cv2.resize(ink.view(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST).view(bool)


class _InkSearch:
    """The search for each colour of pen. A pen's method returns its strokes, and all that has its colour faintly."""

    def __init__(self, colours: np.ndarray, even: np.ndarray, mpp: float) -> None:
        self._even = even
        self._mpp = mpp
        self._density = [cv2.LUT(channel, _DENSITY) for channel in cv2.split(colours)]
        self._least = reduce(np.minimum, self._density)
        self._most = reduce(np.maximum, self._density)
        red, green, blue = self._density
        self._is_brown = (blue > green) & (blue - red > 0.15 * blue)  # DAB and melanin
        self._added = self._added_density(colours)
        self._strongest = reduce(np.maximum, self._added)

    def _added_density(self, colours: np.ndarray) -> list[np.ndarray]:
        """Return, for each channel, what a stroke adds to the usual density around it."""
        height, width = self._even.shape
        coarse = cv2.resize(colours, (math.ceil(width / 8), math.ceil(height / 8)), interpolation=cv2.INTER_AREA)
        window = min(self._span(1.5 * _WIDEST_STROKE / 8), 255)
        around = cv2.LUT(cv2.medianBlur(coarse, window), _DENSITY)
        stroke = self._span(_THINNEST_STROKE)
        return [
            np.maximum(cv2.blur(density, (stroke, stroke)) - cv2.resize(usual, (width, height)), 0)
            for density, usual in zip(self._density, cv2.split(around), strict=True)
        ]

    def ink(self, with_crimson: bool) -> np.ndarray:
        """Return each pen's stroke, with the fainter sides that it has from lying out of focus."""
        ink = np.zeros_like(self._even)
        pens = [self._black(), self._cool(), self._warm(), self._violet()]
        if with_crimson:
            pens.append(self._crimson())
        for stroke, faint in pens:
            if stroke.any():
                fringe = faint & grown(stroke, 2 * self._span(_FRINGE) + 1)
                ink |= stroke | fringe
        return ink

    def _black(self) -> tuple[np.ndarray, np.ndarray]:
        # It dims all three channels alike, where even the densest nuclei let blue through.
        least = self._least
        most = self._most
        added = reduce(np.minimum, self._added)
        neutral = (least > 0.64 * most) & ~self._is_brown
        very_dense = (least > 1.5) & ~self._is_brown
        black = self._wide((neutral & (least > 0.75)) | very_dense)
        pure_grey = self._wide((least > 0.7) & (least > 0.85 * most))
        opaque = self._wide(least > 2.6) | self._mostly_even(pure_grey, 0.5)
        pale = self._wide(neutral & (added > 0.35))
        strokes = self._strokes(black, 0, 0) | self._strokes(pale, _LONG_STROKE, 5)
        faint = (added > 0.2) & (least > 0.5 * most)
        return opaque | strokes | self._mostly_even(black, 0.3), faint

    def _cool(self) -> tuple[np.ndarray, np.ndarray]:
        # H&E absorbs green most of all. Blue and green pens absorb red more.
        red, green, _ = self._density
        added_red, added_green, _ = self._added
        hued = (red > 1.05 * green) & (self._least < 0.85 * self._most)
        over_tissue = (added_red > 0.4) & (added_red > 1.15 * added_green)
        cool = self._wide((hued & (red > 0.35)) | over_tissue)
        stained = (self._most > 0.12) & ~grown(cool, self._span(4 * _FRINGE))
        # Trichrome, silver and other special stains tint much of the section, and not only some strokes of it.
        stained_area = stained.sum()
        cool_area = cool.sum()
        is_tinted = (stained & hued).sum() > 0.15 * stained_area and 0.15 * stained_area > 0.015 * cool_area
        if is_tinted or cool_area > 10 * stained_area:
            return self._mostly_even(cool, 0.5), hued & self._even
        dots = self._strokes(kept_pieces(cool, lambda _, share: share >= 0.3, red > 1.1), 0, 0)
        marks = dots | self._strokes(cool, 0, 2.5) | self._mostly_even(cool, 0.8)
        faint_over_tissue = (added_red > 0.2) & (added_red > added_green)
        return marks, (hued & (red > 0.1)) | faint_over_tissue

    def _warm(self) -> tuple[np.ndarray, np.ndarray]:
        # Red and orange pens let red through, and take nearly as much blue as green. Blood takes more red.
        added_red, added_green, added_blue = self._added
        hued = (added_red < 0.25 * self._strongest) & (added_blue > 0.62 * added_green)
        warm = self._wide(hued & (self._strongest > 0.5))
        red, _, blue = self._density
        pure = self._wide((self._most > 0.6) & (red < 0.15 * self._most) & (blue > 0.7 * self._most))
        marks = self._strokes(warm, _LONG_STROKE, 5) | self._mostly_even(pure, 0.6)
        return marks, hued & (self._strongest > 0.2)

    def _crimson(self) -> tuple[np.ndarray, np.ndarray]:
        """Follow a real red pen from where its stroke is purer than blood to where tissue dulls it."""
        red, green, blue = self._density
        purer_than_blood = (green > 0.5) & (red < 0.18 * green) & (blue > 0.6 * green)
        pure = self._strokes(self._wide(purer_than_blood), _LONG_STROKE, 5)
        hued = (red < 0.36 * green) & (blue > 0.57 * green)
        faint = hued & (green > 0.2)
        if not pure.any():
            return pure, faint
        dulled = self._strokes(self._wide(hued & (green > 0.55)), 0, 0)
        return pure | kept_pieces(dulled, lambda _, share: share > 0, pure), faint

    def _violet(self) -> tuple[np.ndarray, np.ndarray]:
        # It lets far more blue through than haematoxylin does.
        red, green, blue = self._added
        hued = (blue < 0.33 * green) & (red > 0.3 * green)
        strokes = self._strokes(self._wide(hued & (green > 0.9)), _LONG_STROKE, 5)
        return strokes, hued & (green > 0.3)

    def _span(self, microns: float) -> int:
        """Convert a size to an odd number of pixels, as OpenCV's filters need."""
        return max(3, round(microns / self._mpp) | 1)

    def _wide(self, mask: np.ndarray) -> np.ndarray:
        return wide_parts(mask, self._span(_THINNEST_STROKE)) if mask.any() else mask

    def _mostly_even(self, mask: np.ndarray, share: float) -> np.ndarray:
        return kept_pieces(mask, lambda _, marked: marked >= share, self._even)

    def _strokes(self, mask: np.ndarray, shortest: float, slenderness: float) -> np.ndarray:
        """Return the pieces that are no wider than a pen draws, and at least that long, also in their own widths."""
        if not mask.any():
            return mask
        count, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
        depth = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 3)
        area = np.maximum(statistics[:, cv2.CC_STAT_AREA], 1)
        # Across a band, the mean distance to its edge is a quarter of its width.
        width = np.maximum(4 * np.bincount(labels[mask], depth[mask], count) / area - 2, 1)
        is_long = area / width >= np.maximum(shortest / self._mpp, slenderness * width)
        is_narrow = width * self._mpp <= _WIDEST_STROKE
        return mask & (is_long & is_narrow)[labels]
