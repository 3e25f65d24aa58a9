"""Measures of an overview's pixels, and operations on boolean masks."""

from collections.abc import Callable

import cv2
import numpy as np


def extremes(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's darkest channel, and its brightest."""
    red, green, blue = cv2.split(pixels)
    darkest = np.minimum(np.minimum(red, green), blue)
    brightest = np.maximum(np.maximum(red, green), blue)
    return darkest, brightest


def grain_of(pixels: np.ndarray, window: int) -> np.ndarray:
    """Return the range of brightness around each pixel."""
    return cv2.morphologyEx(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.MORPH_GRADIENT, disk(window))


def disk(diameter: int) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))


def grown(mask: np.ndarray, diameter: int) -> np.ndarray:
    return cv2.dilate(mask.view(np.uint8), disk(diameter)).view(bool)


def closed(mask: np.ndarray, diameter: int) -> np.ndarray:
    return _eroded(grown(mask, diameter), diameter)


def _eroded(mask: np.ndarray, diameter: int) -> np.ndarray:
    return ~grown(~mask, diameter)


def wide_parts(mask: np.ndarray, width: int) -> np.ndarray:
    """Return the parts of the mask that are at least that wide, overlooking specks."""
    return grown(_eroded(closed(mask, 3), width), width)


def filled(mask: np.ndarray, largest_area: float) -> np.ndarray:
    """Fill the holes that are no larger than that many pixels."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats((~mask).view(np.uint8), connectivity=4)
    small = statistics[:, cv2.CC_STAT_AREA] <= largest_area
    small[np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])] = False  # open to the outside
    return mask | small[labels]


def kept_pieces(
    mask: np.ndarray, rule: Callable[[np.ndarray, np.ndarray], np.ndarray], marked: np.ndarray
) -> np.ndarray:
    """Return the connected pieces that pass the rule, given each one's area and the share of it that is marked."""
    if not mask.any():
        return mask
    count, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    area = statistics[:, cv2.CC_STAT_AREA]
    share = np.bincount(labels[marked & mask], minlength=count) / np.maximum(area, 1)
    return mask & rule(area, share)[labels]
