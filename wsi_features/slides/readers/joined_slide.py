"""The scenes of one file as one slide. The first keeps its coordinates, and the others lie below it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from wsi_features.base.mosaic import Mosaic
from wsi_features.base.pixels import Colour
from wsi_features.slides.grid import Level, best_level_for
from wsi_features.slides.readers.base import Slide, paste

_PITCH = 4096  # scenes start at multiples of it, and that far apart, so that no usual patch lies on two
_SAME_SCALE = 0.02


def has_scale_of(scene: Slide, first: Slide) -> bool:
    mpp = scene.info.mpp
    first_mpp = first.info.mpp
    if mpp and first_mpp:
        return math.isclose(mpp[0], first_mpp[0], rel_tol=_SAME_SCALE)
    return mpp == first_mpp


class JoinedSlide(Slide):
    def __init__(self, scenes: Sequence[Slide]) -> None:
        self._scenes = scenes
        first = scenes[0].info
        widths = [scene.info.levels[0].width for scene in scenes]
        heights = [scene.info.levels[0].height for scene in scenes]
        self._tops = [0]
        for height in heights[:-1]:
            self._tops.append(self._tops[-1] + (math.ceil(height / _PITCH) + 1) * _PITCH)
        # A patch belongs to the scene that is nearest to its middle.
        self._borders = np.array(self._tops[1:]) - _PITCH / 2
        width = max(widths)
        height = self._tops[-1] + heights[-1]
        self.info = replace(
            first,
            levels=[Level(math.ceil(width / scale), math.ceil(height / scale), scale) for _, _, scale in first.levels],
            scene_corners=[(0, top) for top in self._tops],
            bounds=(0, 0, widths[0], heights[0]),
        )

    def read_patch(self, level: int, x: int, y: int, size: int) -> np.ndarray:
        number = self._scene_at(level, y, size)
        scene_level = self._same_level(number, level)
        if scene_level is None:
            return super().read_patch(level, x, y, size)
        return self._scenes[number].read_patch(scene_level, x, y - self._tops[number], size)

    def read_strip(
        self, level: int, xs: Sequence[int], y: int, size: int, background: Colour | None
    ) -> np.ndarray | Mosaic | None:
        number = self._scene_at(level, y, size)
        scene_level = self._same_level(number, level)
        if scene_level is None:
            return None
        return self._scenes[number].read_strip(scene_level, xs, y - self._tops[number], size, background)

    def read_block(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        block = np.zeros((height, width, 4), np.uint8)
        scale = self.info.levels[level].downsample
        for number, scene in enumerate(self._scenes):
            scene_top = round(self._tops[number] / scale)
            start = max(top, scene_top)
            stop = min(top + height, scene_top + math.ceil(scene.info.levels[0].height / scale))
            if start >= stop:
                continue
            scene_level = self._same_level(number, level)
            zoom = 1.0
            if scene_level is None:
                scene_level = best_level_for(scene.info.levels, scale)
                zoom = scale / scene.info.levels[scene_level].downsample
            area = [round(zoom * length) for length in (left, start - scene_top, width, stop - start)]
            pixels = scene.read_block(scene_level, *area)
            pixels = cv2.resize(pixels, (width, stop - start), interpolation=cv2.INTER_AREA)
            paste(pixels, block[start - top : stop - top])
        return block

    def expect(self, level: int, corners: np.ndarray, sizes: np.ndarray) -> None:
        scale = self.info.levels[level].downsample
        sizes = np.broadcast_to(sizes, corners.shape)
        scene_numbers = np.searchsorted(self._borders, (corners[:, 1] + sizes[:, 1] / 2) * scale)
        for number, scene in enumerate(self._scenes):
            scene_level = self._same_level(number, level)
            if scene_level is None:
                continue
            in_scene = scene_numbers == number
            level0_corners = corners[in_scene] * scale - (0, self._tops[number])
            scene.expect(scene_level, level0_corners / scene.info.levels[scene_level].downsample, sizes[in_scene])

    def icc_profile(self) -> bytes | None:
        return self._scenes[0].icc_profile()

    def profile_start(self) -> bytes | None:
        return self._scenes[0].profile_start()

    def _scene_at(self, level: int, y: int, size: int) -> int:
        middle = y + size * self.info.levels[level].downsample / 2
        return int(np.searchsorted(self._borders, middle))

    def _same_level(self, number: int, level: int) -> int | None:
        """Return the level of that scene which has the scale of the joined slide's `level`, if it has one."""
        if number == 0:
            return level
        scale = self.info.levels[level].downsample
        for index, candidate in enumerate(self._scenes[number].info.levels):
            if math.isclose(candidate.downsample, scale, rel_tol=_SAME_SCALE):
                return index
        return None
