"""How sharp each part of a slide is: how much of its contrast lies in the finest detail.

It is the root of the Laplacian's energy over the gradient's, so a pale stain scores like a strong one. Noise scores 1,
and a flat picture 0. Glass has no contrast to judge by, and counts for little.
"""

import cv2
import numpy as np

from wsi_features.slides.readers.base import Slide
from wsi_features.slides.tissue.blocks import SIDE, Blocks
from wsi_features.slides.tissue.regions import Region, shares_of

FINEST_MPP = 2  # nuclei still show, at a sixteenth of the pixels of a 20x patch
_CELL = 8
# Energies of the gradient, in grey levels squared.
_NOISE = 4
_CONTRAST = 60
_RATIO_OF_NOISE = 5


class Sharpness:
    """A slide's sharpness, measured once within its tissue, and then looked up for any grid."""

    def __init__(self, slide: Slide, downsample: float, within: Region, threads: int) -> None:
        self._layers = Blocks(slide, downsample).rasters(
            _measure_each, if_damaged=(0, 0, 255), cell=_CELL, within=within, threads=threads
        )

    def of(self, coords: np.ndarray, side: int) -> np.ndarray:
        """Return each patch's sharpness, or NaN where it could not be judged."""
        weighted, weight, unreadable = (shares_of(layer, coords, side) for layer in self._layers)
        return np.where(unreadable > 0.5, np.nan, weighted / np.maximum(weight, 0.01)).astype(np.float32)


def _measure_each(squares: list[np.ndarray]) -> list[np.ndarray]:
    return [_measure(square) for square in squares]


def _measure(pixels: np.ndarray) -> np.ndarray:
    """Return three layers for the cells of a square: the weighted score, its weight, and 0 for being readable."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    step = np.array([[0, -1, 1]], np.float32)
    fine = _energy(cv2.Laplacian(grey, cv2.CV_32F))
    across = _energy(cv2.filter2D(grey, cv2.CV_32F, step))
    down = _energy(cv2.filter2D(grey, cv2.CV_32F, step.T))
    gradient = across + down
    score = np.sqrt(fine / (gradient + _NOISE) / _RATIO_OF_NOISE).clip(0, 1)
    weight = gradient / (gradient + _CONTRAST)
    return np.dstack([score * weight * 255, weight * 255, np.zeros_like(weight)]).round().astype(np.uint8)


def _energy(layer: np.ndarray) -> np.ndarray:
    """Return the mean square in each cell."""
    cells = SIDE // _CELL
    return cv2.resize(cv2.multiply(layer, layer), (cells, cells), interpolation=cv2.INTER_AREA)
