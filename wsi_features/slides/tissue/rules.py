"""Telling tissue from glass, borders and ink in an overview, by colour and grain. Sizes are in µm."""

from collections.abc import Callable

import cv2
import numpy as np

from wsi_features.slides.tissue.overview import Overview

WORKING_MPP = 8

_SMALLEST_SLIDE = 1500  # on a smaller one, the sizes below shrink with it
_SMALLEST_FRAGMENT = 45
_LARGEST_FILLED_HOLE = 220  # fat cells and alveoli are part of the tissue
_BRIDGED_GAP = 40
_THINNEST_STROKE = 70
_GRAIN_WINDOW = 24


def find_tissue(overview: Overview, mpp: float) -> np.ndarray:
    """A boolean mask. `mpp` is the overview's own."""
    pixels, scanned = overview.pixels, overview.scanned
    mpp = max(mpp, _SMALLEST_SLIDE / max(scanned.shape))

    def span(microns: float) -> int:
        return max(3, round(microns / mpp) | 1)

    grain = _grain(pixels, span(_GRAIN_WINDOW))
    glass = _glass_colour(pixels, scanned & (grain < 6))
    # As if the glass were white. What is brighter than the glass is filler, not tissue.
    balanced = cv2.multiply(pixels, (*(255 / glass), 0))
    darkest, brightest = _extremes(balanced)
    stain, chroma = 255 - darkest, brightest - darkest

    black = (brightest < 110) & (chroma < 18) | (brightest < 35)
    excluded = _strokes(black, span(_THINNEST_STROKE / 2)) | _ink(balanced, grain, stain, span(_THINNEST_STROKE))
    excluded = _grown(excluded, span(_GRAIN_WINDOW))
    coloured = (chroma >= 12) | (chroma >= 7) & (grain >= 6)
    grainy = (stain >= 12) & (grain >= 8)
    found = (coloured | grainy) & scanned & ~excluded

    found = _closed(found, span(_BRIDGED_GAP))
    found = _filled(found, (_LARGEST_FILLED_HOLE / mpp) ** 2) & scanned & ~excluded
    # Dust, shadows and the coverslip's edge are grey throughout; even pale tissue has some colour.
    found = _keep(found, lambda area, share: (area >= (_SMALLEST_FRAGMENT / mpp) ** 2) & (share >= 0.1), coloured)
    # What cannot be read may be tissue: its patches should be listed as lost, not silently missing.
    return found | overview.unreadable


def _extremes(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    red, green, blue = cv2.split(pixels)
    return np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)


def _grain(pixels: np.ndarray, window: int) -> np.ndarray:
    """The range of brightness around each pixel."""
    return cv2.morphologyEx(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.MORPH_GRADIENT, _disk(window))


def _glass_colour(pixels: np.ndarray, smooth: np.ndarray) -> np.ndarray:
    """The usual colour of what is smooth, bright and nearly grey. Pure white is more often a scanner's filler."""
    darkest, brightest = _extremes(pixels)
    bright, chroma = smooth & (darkest > 150), brightest - darkest
    for candidates, least_share in (
        (bright & (chroma <= 12) & (darkest < 253), 0.02),
        (bright & (darkest >= 253), 0.02),
        (bright & (chroma <= 30), 0.1),
        (bright & (chroma <= 12), 0),
    ):
        if candidates.mean() > least_share:
            return np.median(pixels[candidates][:: candidates.sum() // 50_000 + 1], axis=0)
    return np.full(3, 243.0)


def _ink(balanced: np.ndarray, grain: np.ndarray, stain: np.ndarray, stroke: int) -> np.ndarray:
    hue, saturation, value = cv2.split(cv2.cvtColor(balanced, cv2.COLOR_RGB2HSV))  # hue in units of 2°
    green = (hue >= 40) & (hue < 98)
    blue = (hue >= 98) & (hue <= 126)
    red = (hue <= 8) | (hue >= 174)
    smooth = grain < 20
    # Haematoxylin is blue too, but nearer to violet, and it dims the blue channel about half as much as the red.
    clear_blue = blue & (hue <= 110) & (saturation > 40) & (255 - value < stain // 3)
    slate = blue & (hue <= 120) & (value < 120)  # green or blue ink over tissue
    strokes = _strokes(green & (saturation > 45) | clear_blue | slate, stroke)
    # Dense nuclei and blood can be this vivid, but they have grain.
    vivid_blue, vivid_red = blue & (saturation > 130), red & (saturation > 170) & (value > 140)
    strokes |= _keep(_strokes(vivid_blue, stroke), lambda _, share: share >= 0.2, smooth | (saturation > 175))
    strokes |= _keep(_strokes(vivid_red, stroke), lambda _, share: share >= 0.5, smooth)
    # Trichrome and silver stains make a whole section green or blue.
    if strokes.sum() > 0.5 * (stain >= 40).sum():
        strokes = _keep(strokes, lambda _, share: share >= 0.5, grain < 12)
    fringe = (green | blue | red & (saturation > 120)) & _grown(strokes, 2 * stroke + 1)
    return strokes | fringe


def _disk(diameter: int) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))


def _grown(mask: np.ndarray, diameter: int) -> np.ndarray:
    return cv2.dilate(mask.view(np.uint8), _disk(diameter)).view(bool)


def _closed(mask: np.ndarray, diameter: int) -> np.ndarray:
    return ~_grown(~_grown(mask, diameter), diameter)


def _strokes(mask: np.ndarray, width: int) -> np.ndarray:
    """The parts of the mask that are at least that wide, overlooking specks."""
    return _grown(~_grown(~_closed(mask, 3), width), width)


def _filled(mask: np.ndarray, largest_area: float) -> np.ndarray:
    _, labels, statistics, _ = cv2.connectedComponentsWithStats((~mask).view(np.uint8), connectivity=4)
    small = statistics[:, cv2.CC_STAT_AREA] <= largest_area
    small[np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])] = False  # open to the outside
    return mask | small[labels]


def _keep(mask: np.ndarray, rule: Callable[[np.ndarray, np.ndarray], np.ndarray], marked: np.ndarray) -> np.ndarray:
    """The connected pieces that pass the rule, given each one's area and the share of it that is marked."""
    if not mask.any():
        return mask
    count, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    area = statistics[:, cv2.CC_STAT_AREA]
    share = np.bincount(labels[marked & mask], minlength=count) / np.maximum(area, 1)
    return mask & rule(area, share)[labels]
