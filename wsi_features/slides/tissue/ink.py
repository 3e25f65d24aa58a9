"""Pen marks and black borders in an overview whose glass is white. Sizes are in µm.

Ink and stains both absorb light, so their optical densities add up. A pen's stroke is a long ridge of density over
whatever lies beneath it, in a colour that H&E does not give. Special stains do give such colours, but they keep the
tissue's grain, and do not form strokes.
"""

import math
from functools import reduce

import cv2
import numpy as np

from wsi_features.slides.tissue.shapes import grown, kept_pieces, wide_parts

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
    shrink, size = max(round(_SMOOTHING / mpp), math.ceil(math.sqrt(grain.size / _MAX_PIXELS))), balanced.shape[1::-1]
    small = tuple(max(1, side // shrink) for side in size)
    layers = balanced, cv2.compare(grain, 12, cv2.CMP_LT)
    colours, evenness = (cv2.resize(layer, small, interpolation=cv2.INTER_AREA) for layer in layers)
    found = _Search(cv2.medianBlur(colours, 3), evenness > 127, mpp * shrink).ink(with_crimson)
    return cv2.resize(found.view(np.uint8), size, interpolation=cv2.INTER_NEAREST).view(bool)


class _Search:
    def __init__(self, colours: np.ndarray, even: np.ndarray, mpp: float) -> None:
        self._even, self._mpp = even, mpp
        self._density = red, green, blue = [cv2.LUT(channel, _DENSITY) for channel in cv2.split(colours)]
        self._least, self._most = reduce(np.minimum, self._density), reduce(np.maximum, self._density)
        self._is_brown = (blue > green) & (blue - red > 0.15 * blue)  # DAB and melanin
        # What a stroke adds to the usual colour around it.
        coarse = cv2.resize(colours, tuple(-(-side // 8) for side in even.shape[::-1]), interpolation=cv2.INTER_AREA)
        around = cv2.LUT(cv2.medianBlur(coarse, min(self._span(1.5 * _WIDEST_STROKE / 8), 255)), _DENSITY)
        self._added = [
            np.maximum(cv2.blur(own, (self._span(_THINNEST_STROKE),) * 2) - cv2.resize(usual, even.shape[::-1]), 0)
            for own, usual in zip(self._density, cv2.split(around), strict=True)
        ]
        self._strongest = reduce(np.maximum, self._added)

    def ink(self, with_crimson: bool) -> np.ndarray:
        """Return each pen's stroke, with the fainter sides that it has from lying out of focus."""
        found = np.zeros_like(self._even)
        pens = [self._black(), self._cool(), self._warm(), self._violet()]
        if with_crimson:
            pens.append(self._crimson())
        for stroke, faint in pens:
            if stroke.any():
                found |= stroke | faint & grown(stroke, 2 * self._span(_FRINGE) + 1)
        return found

    def _black(self) -> tuple[np.ndarray, np.ndarray]:
        # It dims all three channels alike, where even the densest nuclei let blue through.
        least, most, added = self._least, self._most, reduce(np.minimum, self._added)
        neutral = (least > 0.64 * most) & ~self._is_brown
        black = self._wide(neutral & (least > 0.75) | (least > 1.5) & ~self._is_brown)
        opaque = self._wide(least > 2.6) | self._mostly_even(self._wide((least > 0.7) & (least > 0.85 * most)), 0.5)
        strokes = self._strokes(black, 0, 0) | self._strokes(self._wide(neutral & (added > 0.35)), _LONG_STROKE, 5)
        return opaque | strokes | self._mostly_even(black, 0.3), (added > 0.2) & (least > 0.5 * most)

    def _cool(self) -> tuple[np.ndarray, np.ndarray]:
        # H&E absorbs green most of all. Blue and green pens absorb red more.
        (red, green, _), (added_red, added_green, _) = self._density, self._added
        hued = (red > 1.05 * green) & (self._least < 0.85 * self._most)
        cool = self._wide(hued & (red > 0.35) | (added_red > 0.4) & (added_red > 1.15 * added_green))
        stained = (self._most > 0.12) & ~grown(cool, self._span(4 * _FRINGE))
        # Trichrome, silver and other special stains tint much of the section, and not only some strokes of it.
        if (stained & hued).sum() > 0.15 * stained.sum() > 0.015 * cool.sum() or cool.sum() > 10 * stained.sum():
            return self._mostly_even(cool, 0.5), hued & self._even
        dots = self._strokes(kept_pieces(cool, lambda _, share: share >= 0.3, red > 1.1), 0, 0)
        marks = dots | self._strokes(cool, 0, 2.5) | self._mostly_even(cool, 0.8)
        return marks, hued & (red > 0.1) | (added_red > 0.2) & (added_red > added_green)

    def _warm(self) -> tuple[np.ndarray, np.ndarray]:
        # Red and orange pens let red through, and take nearly as much blue as green. Blood takes more red.
        (red, green, blue), strongest = self._added, self._strongest
        hued = (red < 0.25 * strongest) & (blue > 0.62 * green)
        warm = self._wide(hued & (strongest > 0.5))
        pure = self._wide(
            (self._most > 0.6) & (self._density[0] < 0.15 * self._most) & (self._density[2] > 0.7 * self._most)
        )
        return self._strokes(warm, _LONG_STROKE, 5) | self._mostly_even(pure, 0.6), hued & (strongest > 0.2)

    def _crimson(self) -> tuple[np.ndarray, np.ndarray]:
        """Follow a real red pen from where its stroke is purer than blood to where tissue dulls it."""
        red, green, blue = self._density
        pure = self._strokes(self._wide((green > 0.5) & (red < 0.18 * green) & (blue > 0.6 * green)), _LONG_STROKE, 5)
        hued = (red < 0.36 * green) & (blue > 0.57 * green)
        dulled = self._strokes(self._wide(hued & (green > 0.55)), 0, 0) if pure.any() else pure
        return pure | kept_pieces(dulled, lambda _, share: share > 0, pure), hued & (green > 0.2)

    def _violet(self) -> tuple[np.ndarray, np.ndarray]:
        # It lets far more blue through than haematoxylin does.
        red, green, blue = self._added
        hued = (blue < 0.33 * green) & (red > 0.3 * green)
        return self._strokes(self._wide(hued & (green > 0.9)), _LONG_STROKE, 5), hued & (green > 0.3)

    def _span(self, microns: float) -> int:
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
        return mask & (is_long & (width * self._mpp <= _WIDEST_STROKE))[labels]
