"""A slide all of whose levels we decode ourselves."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wsi_features.base.mosaic import Mosaic
from wsi_features.base.pixels import Colour
from wsi_features.slides.grid import Level
from wsi_features.slides.readers.base import Slide, SlideInfo
from wsi_features.slides.readers.decoding.tiles import TiledLevel


class TiledSlide(Slide):
    """A slide made of tiled levels. `original` is another reader of the same file, which knows its colour profile."""

    def __init__(self, levels: Sequence[TiledLevel], info: SlideInfo, original: Slide | None = None) -> None:
        self._levels = levels
        self._original = original
        self.info = info

    def icc_profile(self) -> bytes | None:
        return self._original.icc_profile() if self._original else None

    def profile_start(self) -> bytes | None:
        return self._original.profile_start() if self._original else None

    def read_block(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        return self._levels[level].read(left, top, width, height)

    def read_strip(
        self, level: int, xs: Sequence[int], y: int, size: int, background: Colour | None
    ) -> np.ndarray | Mosaic | None:
        downsample = self.info.levels[level].downsample
        lefts = [round(x / downsample) for x in xs]
        return whole_strip(self._levels[level], lefts, round(y / downsample), size)

    def expect(self, level: int, corners: np.ndarray, sizes: np.ndarray) -> None:
        self._levels[level].expect(np.round(corners).astype(np.int64), sizes)

    def at_half_size(self, level: int) -> "TiledSlide | None":
        return halved(self._levels[level], self.info, level)


def whole_strip(tiles: TiledLevel, lefts: Sequence[int], top: int, size: int) -> Mosaic | None:
    """Read a row of patches, or return None unless all of it is scanned RGB."""
    if tiles.stored.channels != 3 or not tiles.is_whole(lefts[0], top, lefts[-1] - lefts[0] + size, size):
        return None
    return tiles.read_mosaic(lefts, top, size, size)


def halved(tiles: TiledLevel, info: SlideInfo, level: int) -> TiledSlide | None:
    stored = tiles.stored.halved()
    if not stored:
        return None
    only_level = Level(stored.width, stored.height, 2 * info.levels[level].downsample)
    return TiledSlide([TiledLevel(stored)], replace(info, levels=[only_level]))


def levels_of(sizes: Sequence[tuple[int, int]]) -> list[Level]:
    """Make the levels, with their downsamples as OpenSlide reckons them."""
    return [Level(width, height, (sizes[0][0] / width + sizes[0][1] / height) / 2) for width, height in sizes]
