"""One of the scanned regions that OpenSlide lays on one canvas, as in a Leica SCN or a Ventana BIF."""

from dataclasses import replace

import numpy as np

from wsi_features.base.remote.address import Location
from wsi_features.slides.grid import Level
from wsi_features.slides.readers.base import RegionSlide, Slide, unsupported

Box = tuple[int, int, int, int]  # x, y, width and height, at level 0


class CanvasRegion(RegionSlide):
    def __init__(self, path: Location, canvas: Slide, box: Box, boxes: list[Box]) -> None:
        self._canvas = self.resources.enter_context(canvas)
        overlapping = [other for other in boxes if _overlap(box, other)]
        if len(overlapping) > 1:  # it overlaps itself
            self.close()
            raise unsupported(
                path, "its scenes overlap, so tiff_scene cannot part them", "Give each row a mask instead."
            )
        self._x, self._y, width, height = box
        scales = [level.downsample for level in canvas.info.levels]
        levels = [Level(max(int(width / scale), 1), max(int(height / scale), 1), scale) for scale in scales]
        self.info = replace(canvas.info, levels=levels, bounds=None, scenes=len(boxes))

    def read_inside(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        scale = self.info.levels[level].downsample
        left += round(self._x / scale)
        top += round(self._y / scale)
        return self._canvas.read_block(level, left, top, width, height)

    def icc_profile(self) -> bytes | None:
        return self._canvas.icc_profile()


def _overlap(one: Box, other: Box) -> bool:
    x, y, width, height = one
    other_x, other_y, other_width, other_height = other
    return x < other_x + other_width and other_x < x + width and y < other_y + other_height and other_y < y + height
