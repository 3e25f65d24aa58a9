"""Colour scales that are the same for all slides, so that a quiet slide looks quiet."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from wsi_features.features.pictures.drawing import HEAT, heat_colours

_AGAINST_AND_FOR = [(33, 102, 172), (146, 197, 222), (247, 247, 247), (244, 165, 130), (178, 24, 43)]
_DIVERGING = np.column_stack(
    [np.interp(np.arange(256), np.linspace(0, 255, 5), channel) for channel in np.transpose(_AGAINST_AND_FOR)]
).astype(np.uint8)


class ColourScale(NamedTuple):
    title: str
    limits: tuple[float, float]
    ticks: tuple[str, str, str]  # at its start, its middle and its end
    ramp: np.ndarray = HEAT

    def colours(self, values: np.ndarray) -> np.ndarray:
        return heat_colours(values, self.limits, self.ramp)


ATTENTION = ColourScale("Attention: where the model looked", (-1, 5), ("half an even share", "4 times", "32 times"))


def doublings(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Express a slide's attention for ATTENTION, as doublings of an even share."""
    attention = arrays["attention"]
    relative = arrays["relative"] if "relative" in arrays else attention * np.isfinite(attention).sum()
    return np.log2(np.maximum(relative, 1e-9))


def evidence(words: str, *, is_class: bool) -> ColourScale:
    """Make the scale of the evidence for a class, in natural logarithms of odds, or for a higher number."""
    if is_class:
        return ColourScale(f"Evidence for {words}", (-5, 5), ("against", "neither", "for"), _DIVERGING)
    return ColourScale(f"Evidence for {words}", (-2.5, 2.5), ("lower", "as usual", "higher"), _DIVERGING)
