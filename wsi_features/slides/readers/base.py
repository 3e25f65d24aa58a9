"""What every slide reader offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from wsi_features.errors import UnitError
from wsi_features.pixels import WHITE, Colour
from wsi_features.slides.grid import Level


@dataclass(frozen=True)
class SlideInfo:
    levels: Sequence[Level]
    vendor: str
    scanner: str = ""
    mpp: tuple[float, float] | None = None  # x and y, as the file states them
    mpp_source: str = ""
    background: Colour = WHITE
    striped: bool = False  # stored in rows of the whole width
    bounds: tuple[int, int, int, int] | None = None  # x, y, width and height of what QuPath shows, if not the whole
    scenes: int = 1  # separate scans in the file, of which this is one
    recoloured: bool = False  # its tiles hold other colours than a reader that follows the tags would take them for
    other_mpp: float | None = None  # a second statement in the file, which disagrees

    @property
    def device(self) -> str:
        return f"{self.vendor} {self.scanner}".strip()


class Slide(ABC):
    """Reads are thread-safe. They give uint8 RGB, or RGBA where some pixels may be unscanned or off the slide.

    Pixels that do not decode raise ItemError.
    """

    info: SlideInfo

    @abstractmethod
    def read_block(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        """A rectangle in the level's own pixels."""

    def read_patch(self, level: int, x: int, y: int, size: int) -> np.ndarray:
        """A square at a level-0 position."""
        downsample = self.info.levels[level].downsample
        return self.read_block(level, round(x / downsample), round(y / downsample), size, size)

    def read_strip(
        self, level: int, xs: Sequence[int], y: int, size: int, background: Colour | None
    ) -> np.ndarray | None:
        """Patches that touch or overlap, from left to right, as opaque (size, N, size, 3), if that is quicker."""
        return None

    def at_half_size(self, level: int) -> "Slide | None":
        """That level alone, if its tiles can be decoded at half size. It is valid while this slide is open."""
        return None

    def expect(self, level: int, corners: np.ndarray, width: int, height: int) -> None:  # noqa: B027
        """A hint: rectangles with these corners, in the level's pixels, will each be read once."""

    @abstractmethod
    def icc_profile(self) -> bytes | None: ...

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class NotBrightfield(UnitError):
    pass


def not_brightfield(path: Path, what: str) -> UnitError:
    return NotBrightfield(
        f"{path.name} is not a brightfield RGB image: {what}.", "Leave it out of the list, or export it as 8-bit RGB."
    )
