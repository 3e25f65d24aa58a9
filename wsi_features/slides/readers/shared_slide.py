"""One open slide for several grids, so that a tile which they all need is decoded once."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from wsi_features.base.mosaic import Mosaic
from wsi_features.base.pixels import Colour
from wsi_features.slides.readers.base import Slide


class SharedSlide(Slide):
    """A slide that gathers its users' expected reads, and passes them on together at `announce`.

    It is closed through `resources`, and not by its users.
    """

    def __init__(self, slide: Slide) -> None:
        self.info = slide.info
        self._slide = self.resources.enter_context(slide)
        self._expected: dict[int, list[np.ndarray]] = defaultdict(list)
        self._halves: dict[int, SharedSlide | None] = {}

    def read_block(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        return self._slide.read_block(level, left, top, width, height)

    def read_patch(self, level: int, x: int, y: int, size: int) -> np.ndarray:
        return self._slide.read_patch(level, x, y, size)

    def read_strip(
        self, level: int, xs: Sequence[int], y: int, size: int, background: Colour | None
    ) -> np.ndarray | Mosaic | None:
        return self._slide.read_strip(level, xs, y, size, background)

    def icc_profile(self) -> bytes | None:
        return self._slide.icc_profile()

    def profile_start(self) -> bytes | None:
        return self._slide.profile_start()

    def at_half_size(self, level: int) -> Slide | None:
        if level not in self._halves:
            half = self._slide.at_half_size(level)
            self._halves[level] = SharedSlide(half) if half else None
        return self._halves[level]

    def expect(self, level: int, corners: np.ndarray, sizes: np.ndarray) -> None:
        self._expected[level].append(np.hstack([corners, np.broadcast_to(sizes, corners.shape)]))

    def announce(self) -> None:
        while self._expected:
            level, parts = self._expected.popitem()
            corners, sizes = np.hsplit(np.concatenate(parts), 2)
            self._slide.expect(level, corners, sizes.astype(np.int64))
        for half in self._halves.values():
            if half:
                half.announce()

    def close(self) -> None:
        pass
