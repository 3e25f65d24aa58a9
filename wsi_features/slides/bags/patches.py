"""The pixels of a grid's patches, from a slide or from a bag that stores them."""

import io
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np
from PIL import Image, ImageCms

from wsi_features.errors import ItemError, UnitError, brief
from wsi_features.pixels import Picture, Shape, opaque, resample
from wsi_features.slides.grid import PatchGrid, reading_order
from wsi_features.slides.readers.base import Slide
from wsi_features.store.hdf5 import open_h5


class PatchSource(Protocol):
    order: np.ndarray  # the bag's rows, in the order that is quickest to read
    shape: Shape

    def expect(self, rows: np.ndarray) -> None: ...
    def read(self, row: int) -> Picture: ...
    def close(self) -> None: ...


class SlidePatches:
    """Takes over the open slide."""

    def __init__(self, slide: Slide, grid: PatchGrid, transparent: str, icc: bool) -> None:
        self._slide = slide
        self._grid = grid
        self._background = slide.info.background if transparent == "background" else None
        self.to_srgb = _srgb_transform(slide) if icc else None
        self.order = reading_order(grid.coords)
        self.shape = (grid.size, grid.size)

    def expect(self, rows: np.ndarray) -> None:
        grid = self._grid
        corners = grid.coords[rows] / self._slide.info.levels[grid.level].downsample
        self._slide.expect(grid.level, corners, grid.read_size, grid.read_size)

    def read(self, row: int) -> Picture:
        grid = self._grid
        x, y = grid.coords[row].tolist()
        pixels = self._slide.read_patch(grid.level, x, y, grid.read_size)
        if self.to_srgb:
            pixels = _converted(pixels, self.to_srgb)
        pixels = opaque(pixels, self._background)
        if grid.resample == "area":
            pixels = cv2.resize(pixels, self.shape, interpolation=cv2.INTER_AREA)
        elif grid.resample:
            pixels = resample(pixels, self.shape, grid.resample)
        return Picture(pixels, self.shape)

    def close(self) -> None:
        self._slide.close()


class StoredPatches:
    def __init__(self, path: Path) -> None:
        self._open_file = ExitStack()
        self._images = self._open_file.enter_context(open_h5(path))["imgs"]
        self.order = np.arange(len(self._images))
        self.shape: Shape = self._images.shape[1:3]

    def expect(self, rows: np.ndarray) -> None:
        pass

    def read(self, row: int) -> Picture:
        try:
            return Picture(self._images[row], self.shape)
        except OSError as error:
            if error.errno:
                raise
            raise ItemError(f"Image {row} of the bag is damaged: {brief(error)}.") from error

    def close(self) -> None:
        self._open_file.close()


def _srgb_transform(slide: Slide) -> ImageCms.ImageCmsTransform | None:
    try:
        if not (stored := slide.icc_profile()):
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
