"""A slide as the square tiles of a pyramid in which each step halves the size."""

import threading
import weakref
from itertools import product

import cv2
import numpy as np
import simplejpeg

from wsi_features.base.errors import ItemError
from wsi_features.base.pixels import WHITE, opaque
from wsi_features.slides.grid import finest_enough
from wsi_features.slides.readers.base import Slide

TILE = 512
_LARGEST_READ = 4.2 * TILE
_KEPT_TILES = 32
_UNREADABLE = (255, 205, 205)
_SMALLEST_BLANK = 32


class Pyramid:
    """A pyramid takes over the slide, which is closed once no request uses it."""

    def __init__(self, slide: Slide) -> None:
        self.slide = slide
        self._composed: dict[tuple[int, int, int], np.ndarray] = {}
        self._composing = threading.RLock()
        weakref.finalize(self, slide.close)

    def jpeg(self, shrink: int, column: int, row: int) -> bytes | None:
        """Return a tile as JPEG, or None if it lies off the slide."""
        pixels = self._pixels(shrink, column, row)
        return (
            None if pixels is None else simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), 85, colorsubsampling="420")
        )

    def _pixels(self, shrink: int, column: int, row: int) -> np.ndarray | None:
        levels, corner = self.slide.info.levels, np.array([column, row]) * TILE * shrink
        extent = np.minimum(TILE * shrink, levels[0][:2] - corner)
        if min(*extent, column + 1, row + 1) <= 0:
            return None
        size, index = (-(-extent // shrink)).tolist(), finest_enough(levels, shrink * 1.02)
        place = np.round(corner / levels[index].downsample).astype(int)
        read = np.maximum(np.minimum(np.round(extent / levels[index].downsample), levels[index][:2] - place), 1).astype(
            int
        )
        try:
            if read.max() > _LARGEST_READ:
                return self._from_finer(shrink, column, row, size)
            return _resized(opaque(self.slide.read_block(index, *place.tolist(), *read.tolist()), WHITE), size)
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
        with self._composing:
            if (key := (shrink, column, row)) not in self._composed:
                whole = np.full((2 * TILE, 2 * TILE, 3), 255, np.uint8)
                for y, x in product((0, 1), repeat=2):
                    if (part := self._pixels(shrink // 2, 2 * column + x, 2 * row + y)) is not None:
                        whole[y * TILE :, x * TILE :][: len(part), : part.shape[1]] = part
                self._composed[key] = _resized(whole[: 2 * size[1], : 2 * size[0]], size)
                if len(self._composed) > _KEPT_TILES:
                    del self._composed[
                        min(item for item in self._composed if item != key)
                    ]  # the finest is the cheapest
            return self._composed[key]


def _resized(pixels: np.ndarray, size: list[int]) -> np.ndarray:
    return pixels if list(pixels.shape[1::-1]) == size else cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
