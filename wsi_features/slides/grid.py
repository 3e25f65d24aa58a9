"""Patch geometry, with no I/O. All coordinates are (x, y) of a patch's top-left corner, in level-0 pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

NATIVE_TOLERANCE = 0.05


class Level(NamedTuple):
    width: int
    height: int
    downsample: float


@dataclass(frozen=True, eq=False)
class PatchGrid:
    """Read `read_size` pixels at `level`; they stand for `size` pixels, and cover `footprint` at level 0.

    `resample` names the filter with which another tool brings its patches to `size` before the encoder resizes them
    again. Without it, the pixels go to the encoder's size in one step.
    """

    coords: np.ndarray
    level: int
    read_size: int
    size: int
    footprint: int
    resample: str | None = None

    def microns(self, levels: Sequence[Level], slide_mpp: float) -> float:
        """Return a patch's side, without the rounding of `footprint`."""
        return slide_mpp * levels[self.level].downsample * self.read_size


class PatchMeasures(NamedTuple):
    """A value from 0 to 1 for each patch."""

    tissue_share: np.ndarray
    sharpness: np.ndarray
    class_shares: dict[str, np.ndarray]

    def of_rows(self, rows: np.ndarray) -> "PatchMeasures":
        by_class = {name: shares[rows] for name, shares in self.class_shares.items()}
        return PatchMeasures(self.tissue_share[rows], self.sharpness[rows], by_class)


class LevelChoice(NamedTuple):
    level: int
    read_size: int
    footprint: int


def choose_scale(levels: Sequence[Level], downsample: float, size: int) -> LevelChoice:
    """Choose how to read `size` pixels at that downsample: from a level within 5% of it, or else the next finer."""
    offsets = [abs(level.downsample / downsample - 1) for level in levels]
    if min(offsets) <= NATIVE_TOLERANCE:
        index = offsets.index(min(offsets))
        read_size = size
    else:
        index = best_level_for(levels, downsample)
        read_size = max(1, round(size * downsample / levels[index].downsample))
    return LevelChoice(index, read_size, round(read_size * levels[index].downsample))


def best_level_for(levels: Sequence[Level], downsample: float) -> int:
    """Return the coarsest level that is at least as fine as asked, or level 0."""
    return max((index for index, level in enumerate(levels) if level.downsample <= downsample), default=0)


def lattice(length: int, footprint: int, step: int) -> np.ndarray:
    """Lay out starts from 0, as few as cover the length. The last patch may overhang."""
    return np.arange(0, max(length - footprint, 0) + step, step, dtype=np.int64)


def reading_order(coords: np.ndarray) -> np.ndarray:
    """Order the patches row by row, as files store their tiles.

    Only one row of decoded tiles then waits for a second use.
    """
    return np.lexsort((coords[:, 0], coords[:, 1]))
