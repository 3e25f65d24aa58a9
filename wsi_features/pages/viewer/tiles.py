"""A slide as the square tiles of a pyramid in which each step halves the size."""

import threading
import weakref
from itertools import product

import cv2
import numpy as np
import simplejpeg

from wsi_features.base.errors import ItemError
from wsi_features.base.pixels import WHITE, opaque
from wsi_features.slides.grid import best_level_for
from wsi_features.slides.readers.base import Slide

TILE = 512
_LARGEST_READ = 4.2 * TILE
_KEPT_TILES = 32
_UNREADABLE = (255, 205, 205)
_SMALLEST_BLANK = 32


class Pyramid:
    """Makes the tiles of an open slide, and closes the slide once no request uses it."""

    def __init__(self, slide: Slide) -> None:
        self.slide = slide
        self._composed: dict[tuple[int, int, int], np.ndarray] = {}
        self._composing = threading.RLock()
        weakref.finalize(self, slide.close)

    def jpeg(self, shrink: int, column: int, row: int) -> bytes | None:
        """Return a tile as JPEG, or None if it lies off the slide."""
        pixels = self._pixels(shrink, column, row)
        if pixels is None:
            return None
        return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), 85, colorsubsampling="420")

    def _pixels(self, shrink: int, column: int, row: int) -> np.ndarray | None:
        levels = self.slide.info.levels
        corner = np.array([column, row]) * TILE * shrink
        extent = np.minimum(TILE * shrink, levels[0][:2] - corner)
        if column < 0 or row < 0 or extent.min() <= 0:
            return None
        size = (-(-extent // shrink)).tolist()
        index = best_level_for(levels, shrink * 1.02)
        level = levels[index]
        place = np.round(corner / level.downsample).astype(int)
        inside = np.minimum(np.round(extent / level.downsample), level[:2] - place)
        read_size = np.maximum(inside, 1).astype(int)
        try:
            if read_size.max() > _LARGEST_READ:
                return self._from_finer(shrink, column, row, size)
            block = self.slide.read_block(index, *place.tolist(), *read_size.tolist())
            return _resized(opaque(block, WHITE), size)
        except ItemError:
            if shrink > 1:  # a finer level may be whole there, and in any case less is lost
                return self._from_finer(shrink, column, row, size)
            return self._around_damage(*corner.tolist(), *size)

    def _around_damage(self, left: int, top: int, width: int, height: int) -> np.ndarray:
        """Read a rectangle of level 0 in ever smaller halves, so that only the damaged part is blank."""
        try:
            return opaque(self.slide.read_block(0, left, top, width, height), WHITE)
        except ItemError:
            if max(width, height) <= _SMALLEST_BLANK:
                return np.full((height, width, 3), _UNREADABLE, np.uint8)
        if width > height:
            halves = (left, width // 2), (left + width // 2, width - width // 2)
            return np.hstack([self._around_damage(start, top, length, height) for start, length in halves])
        halves = (top, height // 2), (top + height // 2, height - height // 2)
        return np.vstack([self._around_damage(left, start, width, length) for start, length in halves])

    def _from_finer(self, shrink: int, column: int, row: int, size: list[int]) -> np.ndarray:
        """Compose a tile from finer ones, where the slide lacks a level near this scale.

        It is slow, so it is kept, but memory stays bounded.
        """
        key = (shrink, column, row)
        with self._composing:
            if key in self._composed:
                return self._composed[key]
            whole = np.full((2 * TILE, 2 * TILE, 3), 255, np.uint8)
            for y, x in product((0, 1), repeat=2):
                part = self._pixels(shrink // 2, 2 * column + x, 2 * row + y)
                if part is not None:
                    quarter = whole[y * TILE :, x * TILE :]
                    quarter[: len(part), : part.shape[1]] = part
            self._composed[key] = _resized(whole[: 2 * size[1], : 2 * size[0]], size)
            if len(self._composed) > _KEPT_TILES:
                finest = min(other for other in self._composed if other != key)  # the cheapest to make again
                del self._composed[finest]
            return self._composed[key]


def _resized(pixels: np.ndarray, size: list[int]) -> np.ndarray:
    height, width = pixels.shape[:2]
    if [width, height] == size:
        return pixels
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
