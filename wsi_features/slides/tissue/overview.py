"""A small picture of a whole slide, read block by block so that memory does not depend on the slide."""

import math
from dataclasses import dataclass, field
from itertools import product

import cv2
import numpy as np

from wsi_features.base import liveness
from wsi_features.base.errors import ItemError, UnitError
from wsi_features.base.pixels import WHITE, opaque
from wsi_features.slides.grid import NATIVE_TOLERANCE, best_level_for
from wsi_features.slides.limits import CONVERT, MAX_UNPYRAMIDED_PIXELS
from wsi_features.slides.readers.base import Slide

_MAX_PIXELS = 4_000_000
_BLOCK_SIDE = 1536
_SMALLEST_RETRY = 128
_MAX_FAILED_READS = 3000


@dataclass(frozen=True)
class Overview:
    pixels: np.ndarray  # RGB, white where there is nothing
    scanned: np.ndarray
    unreadable: np.ndarray
    scale: float  # level-0 pixels in one of these
    failed_blocks: list[tuple[int, ...]] = field(default_factory=list)  # as `read_block` takes them


def require_overview(slide: Slide) -> None:
    width, height, _ = slide.info.levels[-1]
    if width * height > MAX_UNPYRAMIDED_PIXELS:
        raise UnitError(
            f"Its coarsest level has {width:,} × {height:,} pixels; the limit is {MAX_UNPYRAMIDED_PIXELS:,}.", CONVERT
        )


def read_overview(slide: Slide, scale: float) -> Overview:
    """Read an overview at about that scale, or as much coarser as it takes to stay small."""
    require_overview(slide)
    levels = slide.info.levels
    least_scale = math.sqrt(levels[0].width * levels[0].height / _MAX_PIXELS)
    index = best_level_for(levels, max(scale, least_scale) * (1 + NATIVE_TOLERANCE))
    width, height, downsample = levels[index]
    factor = max(1, round(scale / downsample), math.ceil(least_scale / downsample))
    painter = _Painter(slide, math.ceil(width / factor), math.ceil(height / factor), downsample * factor)
    columns = painter.width if slide.info.striped else max(1, _BLOCK_SIDE // factor)
    rows = max(1, _BLOCK_SIDE**2 // (columns * factor**2))
    corners = [(x, y) for y, x in product(range(0, painter.height, rows), range(0, painter.width, columns))]
    slide.expect(index, np.array(corners) * factor, np.array([columns, rows]) * factor)
    for x, y in corners:
        painter.paint(index, x, y, min(columns, painter.width - x), min(rows, painter.height - y))
    return painter.overview


class _Painter:
    """Fills an overview from the slide, block by block."""

    def __init__(self, slide: Slide, width: int, height: int, scale: float) -> None:
        self.width = width
        self.height = height
        self.overview = Overview(
            pixels=np.full((height, width, 3), 255, np.uint8),
            scanned=np.zeros((height, width), bool),
            unreadable=np.zeros((height, width), bool),
            scale=scale,
        )
        self._slide = slide
        self._failures = 0

    def paint(self, index: int, x: int, y: int, width: int, height: int) -> None:
        """Paint one rectangle of the overview from the level `index`.

        Around a damaged tile, narrow down to it, and then try the finer levels.
        """
        liveness.working.set()
        level = self._slide.info.levels[index]
        factor = self.overview.scale / level.downsample
        left = min(round(x * factor), level.width - 1)
        top = min(round(y * factor), level.height - 1)
        size = (min(round(width * factor), level.width - left), min(round(height * factor), level.height - top))
        area = np.s_[y : y + height, x : x + width]
        try:
            block = self._slide.read_block(index, left, top, *size)
        except ItemError as error:
            self._failures += 1
            if self._failures > _MAX_FAILED_READS:
                raise UnitError(f"Much of the slide cannot be read. {error.cause}", "Copy the file again.") from error
            if max(size) <= _SMALLEST_RETRY or width == height == 1:
                self.overview.failed_blocks.append((index, left, top, *size))
                if index:
                    self.paint(index - 1, x, y, width, height)
                else:
                    self.overview.unreadable[area] = True
            elif width > height:
                self.paint(index, x, y, width // 2, height)
                self.paint(index, x + width // 2, y, width - width // 2, height)
            else:
                self.paint(index, x, y, width, height // 2)
                self.paint(index, x, y + height // 2, width, height - height // 2)
            return
        if block.shape[2] == 3:
            self.overview.scanned[area] = True
        elif block.any():
            self.overview.scanned[area] = _shrunk(block[..., 3], width, height) > 127
        else:
            return
        self.overview.pixels[area] = _shrunk(opaque(block, WHITE), width, height)


def _shrunk(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
