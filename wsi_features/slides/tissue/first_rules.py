"""The glass and the ink by the first rules, which finish the folders that began under them. Never change them."""

from collections.abc import Callable

import cv2
import numpy as np

from wsi_features.slides.tissue.morphology import extremes, grown, kept_pieces, wide_parts

_THINNEST_STROKE = 70


def find_ink(balanced: np.ndarray, grain: np.ndarray, span: Callable[[float], int]) -> np.ndarray:
    darkest, brightest = extremes(balanced)
    dark_grey = (brightest < 110) & (brightest - darkest < 18)
    black = dark_grey | (brightest < 35)
    coloured = _coloured_ink(balanced, grain, 255 - darkest, span(_THINNEST_STROKE))
    return wide_parts(black, span(_THINNEST_STROKE / 2)) | coloured


def glass_colour(pixels: np.ndarray, smooth: np.ndarray) -> np.ndarray:
    """Return the usual colour of what is smooth, bright and nearly grey.

    Pure white is more often a scanner's filler.
    """
    darkest, brightest = extremes(pixels)
    bright = smooth & (darkest > 150)
    chroma = brightest - darkest
    for candidates, least_share in (
        (bright & (chroma <= 12) & (darkest < 253), 0.02),
        (bright & (darkest >= 253), 0.02),
        (bright & (chroma <= 30), 0.1),
        (bright & (chroma <= 12), 0),
    ):
        if candidates.mean() > least_share:
            stride = candidates.sum() // 50_000 + 1
            return np.median(pixels[candidates][::stride], axis=0)
    return np.full(3, 243.0)


def _coloured_ink(balanced: np.ndarray, grain: np.ndarray, stain: np.ndarray, stroke: int) -> np.ndarray:
    hue, saturation, value = cv2.split(cv2.cvtColor(balanced, cv2.COLOR_RGB2HSV))  # hue in units of 2°
    green = (hue >= 40) & (hue < 98)
    blue = (hue >= 98) & (hue <= 126)
    red = (hue <= 8) | (hue >= 174)
    smooth = grain < 20
    # Haematoxylin is blue too, but nearer to violet, and it dims the blue channel about half as much as the red.
    clear_blue = blue & (hue <= 110) & (saturation > 40) & (255 - value < stain // 3)
    slate = blue & (hue <= 120) & (value < 120)  # green or blue ink over tissue
    strokes = wide_parts((green & (saturation > 45)) | clear_blue | slate, stroke)
    # Dense nuclei and blood can be this vivid, but they have grain.
    vivid_blue = blue & (saturation > 130)
    vivid_red = red & (saturation > 170) & (value > 140)
    strokes |= kept_pieces(wide_parts(vivid_blue, stroke), lambda _, share: share >= 0.2, smooth | (saturation > 175))
    strokes |= kept_pieces(wide_parts(vivid_red, stroke), lambda _, share: share >= 0.5, smooth)
    # Trichrome and silver stains make a whole section green or blue.
    if strokes.sum() > 0.5 * (stain >= 40).sum():
        strokes = kept_pieces(strokes, lambda _, share: share >= 0.5, grain < 12)
    ink_coloured = green | blue | (red & (saturation > 120))
    fringe = ink_coloured & grown(strokes, 2 * stroke + 1)
    return strokes | fringe
