"""The pixels of a grid's patches, from a slide or from a bag that stores them."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

import cv2
import numpy as np
from PIL import Image, ImageCms

from wsi_features.base.errors import ItemError, UnitError, brief
from wsi_features.base.pixels import Picture, Shape, opaque, resample
from wsi_features.slides.grid import PatchGrid, reading_order
from wsi_features.slides.readers.base import Slide
from wsi_features.store.hdf5 import open_h5

STRIP_PIXELS = 1 << 21  # each strip holds the GIL for a while, whatever its size


class PatchSource(Protocol):
    order: np.ndarray  # the bag's rows, in the order that is quickest to read
    shape: Shape
    read_shape: Shape  # of the pixels that `read` gives, which may still need resampling to `shape`

    def expect(self, rows: np.ndarray) -> None: ...
    def read(self, row: int) -> Picture: ...
    def strips(self, rows: np.ndarray) -> Iterator[tuple[slice, Picture]]: ...
    def close(self) -> None: ...


class SlidePatches:
    """The patches of a grid, read from an open slide. Closing this closes the slide."""

    def __init__(self, slide: Slide, grid: PatchGrid, transparent: str, icc: bool) -> None:
        self._slide = slide
        self._readings = [_Reading(slide, grid)]
        self._grid = grid
        self._background = slide.info.background if transparent == "background" else None
        self.to_srgb = _srgb_transform(slide) if icc else None
        self.order = reading_order(grid.coords)
        self.shape = (grid.size, grid.size)
        self.read_shape = self.shape if grid.resample else (grid.read_size, grid.read_size)

    @property
    def half_side(self) -> int:
        return -(-self._grid.read_size // 2)

    def decode_at_half_size(self, *, alone: bool) -> None:
        """Decode at half size where the codec can. Unless `alone`, each patch is decoded at both sizes."""
        half_slide = self._slide.at_half_size(self._grid.level)
        if not half_slide:
            return
        half = _Reading(half_slide, replace(self._grid, level=0, read_size=self.half_side))
        self._readings = [half] if alone else [self._readings[0], half]

    def expect(self, rows: np.ndarray) -> None:
        for slide, grid in self._readings:
            corners = grid.coords[rows] / slide.info.levels[grid.level].downsample
            slide.expect(grid.level, corners, np.array(grid.read_size))

    def read(self, row: int) -> Picture:
        pixels, *half = (self._read(slide, grid, row) for slide, grid in self._readings)
        return Picture(pixels, self.shape, *half)

    def strips(self, rows: np.ndarray) -> Iterator[tuple[slice, Picture]]:
        """Yield the runs of adjacent patches that are quicker to read together.

        A run with a damaged tile is skipped.
        """
        if self.to_srgb or self._grid.resample == "area" or len(self._readings) > 1:
            return
        slide, grid = self._readings[0]
        xs, ys = grid.coords[rows].T.tolist()
        longest = max(2, STRIP_PIXELS // grid.read_size**2)
        for run in _runs(xs, ys, grid.footprint + 1, longest):
            strip = None
            with suppress(ItemError):
                strip = slide.read_strip(grid.level, xs[run], ys[run.start], grid.read_size, self._background)
            if strip is None:
                continue
            if grid.resample:
                strip = resample(strip, self.shape, grid.resample)
            yield run, Picture(strip, self.shape)

    def close(self) -> None:
        self._slide.close()

    def _read(self, slide: Slide, grid: PatchGrid, row: int) -> np.ndarray:
        x, y = grid.coords[row].tolist()
        pixels = slide.read_patch(grid.level, x, y, grid.read_size)
        if self.to_srgb:
            pixels = _converted(pixels, self.to_srgb)
        pixels = opaque(pixels, self._background)
        if grid.resample == "area":
            return cv2.resize(pixels, self.shape, interpolation=cv2.INTER_AREA)
        return resample(pixels, self.shape, grid.resample) if grid.resample else pixels


class _Reading(NamedTuple):
    """The slide and its grid, at full size or at half size."""

    slide: Slide
    grid: PatchGrid


def _runs(xs: list[int], ys: list[int], reach: int, longest: int) -> Iterator[slice]:
    """Return stretches of two or more patches in one row, each within `reach` of the one before."""
    start = 0
    for end in range(1, len(xs) + 1):
        is_adjacent = end < len(xs) and ys[end] == ys[start] and 0 <= xs[end] - xs[end - 1] <= reach
        if is_adjacent and end - start != longest:
            continue
        if end - start > 1:
            yield slice(start, end)
        start = end


class StoredPatches:
    """The patches of a bag that stores their pixels, as early versions of CLAM wrote it."""

    def __init__(self, path: Path) -> None:
        self._open_file = ExitStack()
        self._images = self._open_file.enter_context(open_h5(path))["imgs"]
        self.order = np.arange(len(self._images))
        self.shape: Shape = self._images.shape[1:3]
        self.read_shape = self.shape

    def expect(self, rows: np.ndarray) -> None:
        pass

    def read(self, row: int) -> Picture:
        try:
            return Picture(self._images[row], self.shape)
        except OSError as error:
            if error.errno:
                raise
            raise ItemError(f"Image {row} of the bag is damaged: {brief(error)}.") from error

    def strips(self, rows: np.ndarray) -> Iterator[tuple[slice, Picture]]:
        return iter(())

    def close(self) -> None:
        self._open_file.close()


def _srgb_transform(slide: Slide) -> ImageCms.ImageCmsTransform | None:
    try:
        stored = slide.icc_profile()
        if not stored:
            return None
        profile = ImageCms.ImageCmsProfile(io.BytesIO(stored))
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(profile))
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), "RGB", "RGB", intent)
    except (OSError, ImageCms.PyCMSError) as error:
        raise UnitError(f"The slide's ICC profile is unusable: {brief(error)}.", "Run it without --icc.") from error


def _converted(pixels: np.ndarray, transform: ImageCms.ImageCmsTransform) -> np.ndarray:
    colours = np.asarray(transform.apply(Image.fromarray(pixels[..., :3])))
    if pixels.shape[2] == 3:
        return colours
    alpha = pixels[..., 3:]
    return np.concatenate([colours * (alpha > 0), alpha], axis=2)
