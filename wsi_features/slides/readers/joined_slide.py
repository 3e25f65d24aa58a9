"""The scenes of one file as one slide. The first keeps its coordinates, and the others lie below it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import cv2
import numpy as np

from wsi_features.base.mosaic import Mosaic
from wsi_features.base.pixels import Colour
from wsi_features.slides.grid import Level, finest_enough
from wsi_features.slides.readers.base import Slide, paste

_PITCH = 4096  # scenes start at multiples of it, and that far apart, so that no usual patch lies on two
_SAME_SCALE = 0.02


def has_scale_of(scene: Slide, first: Slide) -> bool:
    own, wanted = scene.info.mpp, first.info.mpp
    return math.isclose(own[0], wanted[0], rel_tol=_SAME_SCALE) if own and wanted else own == wanted


class JoinedSlide(Slide):
    def __init__(self, scenes: Sequence[Slide]) -> None:
        self._scenes, first = scenes, scenes[0].info
        widths, heights = zip(*(scene.info.levels[0][:2] for scene in scenes), strict=True)
        self._tops = list(accumulate(((math.ceil(height / _PITCH) + 1) * _PITCH for height in heights[:-1]), initial=0))
        # A patch belongs to the scene that is nearest to its middle.
        self._borders = np.array(self._tops[1:]) - _PITCH / 2
        width, height = max(widths), self._tops[-1] + heights[-1]
        self.info = replace(
            first,
            levels=[Level(math.ceil(width / scale), math.ceil(height / scale), scale) for _, _, scale in first.levels],
            scene_corners=[(0, top) for top in self._tops],
            bounds=(0, 0, widths[0], heights[0]),
        )

    def read_patch(self, level: int, x: int, y: int, size: int) -> np.ndarray:
        number = int(np.searchsorted(self._borders, y + size * self.info.levels[level].downsample / 2))
        if (own := self._same_level(number, level)) is None:
            return super().read_patch(level, x, y, size)
        return self._scenes[number].read_patch(own, x, y - self._tops[number], size)

    def read_strip(
        self, level: int, xs: Sequence[int], y: int, size: int, background: Colour | None
    ) -> np.ndarray | Mosaic | None:
        number = int(np.searchsorted(self._borders, y + size * self.info.levels[level].downsample / 2))
        own = self._same_level(number, level)
        return (
            None if own is None else self._scenes[number].read_strip(own, xs, y - self._tops[number], size, background)
        )

    def read_block(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        block, scale = np.zeros((height, width, 4), np.uint8), self.info.levels[level].downsample
        for number, scene in enumerate(self._scenes):
            start = round(self._tops[number] / scale)
            first, stop = max(top, start), min(top + height, start + math.ceil(scene.info.levels[0].height / scale))
            if first < stop:
                same = self._same_level(number, level)
                own = finest_enough(scene.info.levels, scale) if same is None else same
                zoom = scale / scene.info.levels[own].downsample if same is None else 1
                pixels = scene.read_block(own, *(round(zoom * n) for n in (left, first - start, width, stop - first)))
                pixels = cv2.resize(pixels, (width, stop - first), interpolation=cv2.INTER_AREA)
                paste(pixels, block[first - top : stop - top])
        return block

    def expect(self, level: int, corners: np.ndarray, sizes: np.ndarray) -> None:
        scale, sizes = self.info.levels[level].downsample, np.broadcast_to(sizes, corners.shape)
        owners = np.searchsorted(self._borders, (corners[:, 1] + sizes[:, 1] / 2) * scale)
        for number, scene in enumerate(self._scenes):
            if (own := self._same_level(number, level)) is not None:
                places = (corners[owners == number] * scale - (0, self._tops[number])) / scene.info.levels[
                    own
                ].downsample
                scene.expect(own, places, sizes[owners == number])

    def icc_profile(self) -> bytes | None:
        return self._scenes[0].icc_profile()

    def profile_start(self) -> bytes | None:
        return self._scenes[0].profile_start()

    def _same_level(self, number: int, level: int) -> int | None:
        scale, levels = self.info.levels[level].downsample, self._scenes[number].info.levels
        alike = (index for index, own in enumerate(levels) if math.isclose(own.downsample, scale, rel_tol=_SAME_SCALE))
        return next(alike, None) if number else level
