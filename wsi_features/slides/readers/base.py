"""What every slide reader offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeVar

import numpy as np

from wsi_features.base.errors import UnitError, missing_extra
from wsi_features.base.mosaic import Mosaic
from wsi_features.base.pixels import WHITE, Colour
from wsi_features.base.remote.address import Location
from wsi_features.slides.grid import Level

EXPORT = "Export it as a tiled RGB OME-TIFF, with the scanner's software or Bio-Formats."
T = TypeVar("T")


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
    scenes: int = 1  # separate scans in the file
    scene_corners: Sequence[tuple[int, int]] = ()  # where each lies, if this joins several; else it is one of them
    plane: str = ""  # which of several focal planes or time points this is, in words
    recoloured: bool = False  # its tiles hold other colours than a reader that follows the tags would take them for
    other_mpp: float | None = None  # a second statement in the file, which disagrees

    @property
    def device(self) -> str:
        return f"{self.vendor} {self.scanner}".strip()


class Slide(ABC):
    """An open slide, which many threads may read at once.

    Reads give uint8 RGB, or RGBA where some pixels may be unscanned or off the slide. Pixels that do not decode raise
    ItemError.
    """

    info: SlideInfo

    @abstractmethod
    def read_block(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        """Read a rectangle in the level's own pixels."""

    def read_patch(self, level: int, x: int, y: int, size: int) -> np.ndarray:
        """Read a square at a level-0 position."""
        downsample = self.info.levels[level].downsample
        return self.read_block(level, round(x / downsample), round(y / downsample), size, size)

    def read_strip(
        self, level: int, xs: Sequence[int], y: int, size: int, background: Colour | None
    ) -> np.ndarray | Mosaic | None:
        """Read patches that touch or overlap, from left to right, as opaque (size, N, size, 3), if that is quicker."""
        return None

    def at_half_size(self, level: int) -> "Slide | None":
        """Return that level alone, if its tiles can be decoded at half size. It is valid while this slide is open."""
        return None

    def expect(self, level: int, corners: np.ndarray, sizes: np.ndarray) -> None:  # noqa: B027
        """Take note that these rectangles, in the level's pixels, will each be read once.

        `sizes` broadcasts to `corners`.
        """

    def icc_profile(self) -> bytes | None:
        return None

    def profile_start(self) -> bytes | None:
        """Return at least the first bytes of the colour profile, without reading megabytes for it."""
        return self.icc_profile()

    @cached_property
    def resources(self) -> ExitStack:
        """The files and handles that `close` releases."""
        return ExitStack()

    def close(self) -> None:
        self.resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class RegionSlide(Slide):
    """A slide whose library reads any rectangle inside a level."""

    @abstractmethod
    def read_inside(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray: ...

    def read_block(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        right = min(left + width, self.info.levels[level].width)
        bottom = min(top + height, self.info.levels[level].height)
        x = max(left, 0)
        y = max(top, 0)
        if (right - x, bottom - y) == (width, height):
            return self.read_inside(level, left, top, width, height)
        block = np.zeros((height, width, 4), np.uint8)
        if right > x and bottom > y:
            pixels = self.read_inside(level, x, y, right - x, bottom - y)
            paste(pixels, block[y - top : bottom - top, x - left : right - left])
        return block


def paste(pixels: np.ndarray, target: np.ndarray) -> None:
    """Paste RGB or RGBA pixels into an RGBA target."""
    target[..., 3] = 255
    target[..., : pixels.shape[2]] = pixels


def chosen_plane(depth: int, times: int) -> tuple[int, str]:
    """Return the middle focal plane, which a scanner focuses on, at the first time; and that in words."""
    words = []
    if depth > 1:
        words.append(f"focal plane {depth // 2 + 1} of {depth}")
    if times > 1:
        words.append(f"time point 1 of {times}")
    return depth // 2, " and ".join(words)


def chosen_scene(scenes: Sequence[T], path: Location, number: int) -> T:
    if number > len(scenes):
        raise UnitError(f"{path.name} has {len(scenes)} scene(s), and no scene {number}.", "Correct its tiff_scene.")
    return scenes[number - 1]


class Unsupported(UnitError):
    """We cannot read this kind of file, though it may be perfectly healthy."""


def unsupported(path: Location, what: str, remedy: str = EXPORT) -> UnitError:
    return Unsupported(f"{path.name} is unsupported: {what}.", remedy)


def mistagged(path: Location) -> UnitError:
    return unsupported(path, "its tiles hold other colours than its tags say, and we cannot read its layout ourselves")


def needs_extra(path: Location, what: str, extra: str) -> UnitError:
    return unsupported(path, f"{what} needs the extra {extra!r}", missing_extra(extra, what).remedy)


class NotBrightfield(UnitError):
    pass


def not_brightfield(path: Location, what: str) -> UnitError:
    return NotBrightfield(
        f"{path.name} is not a brightfield RGB image: {what}.", "Leave it out of the list, or export it as RGB."
    )
