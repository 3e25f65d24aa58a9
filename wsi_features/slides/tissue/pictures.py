"""Pictures of a whole slide that say what lies where: masks and label images."""

import warnings
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import Image

from wsi_features.pixels import MAX_PIXELS_AT_ONCE
from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.tissue.regions import RasterRegion

_MASK_PIXELS = 8_000_000

Extent = tuple[int, int, int, int]  # x, y, width and height at level 0


def read_picture(path: Path) -> np.ndarray:
    """Read a picture as (H, W, 1) or (H, W, 3), with 0 where it is transparent."""
    values = np.atleast_3d(_tiff_values(path) if path.suffix.lower() in (".tif", ".tiff") else _picture_values(path))
    colours = values[..., : 3 if values.shape[2] > 2 else 1]
    return colours * (values[..., -1:] > 0) if values.shape[2] in (2, 4) else colours


def is_jpeg(path: Path) -> bool:
    return path.suffix.lower() in (".jpg", ".jpeg")


def extent_of(picture: np.ndarray, info: SlideInfo, warn: Callable[[str], None]) -> Extent:
    """Return the whole slide, or its scanned part, by the picture's shape."""
    rows, columns = picture.shape[:2]
    whole = (0, 0, *info.levels[0][:2])
    fitting = [
        (x, y, width, height)
        for x, y, width, height in filter(None, (whole, info.bounds))
        if abs(columns * height / width - rows) <= 0.02 * rows + 1 + height / width
    ]
    if not fitting:
        raise ValueError(
            f"it is {columns} × {rows} pixels, which is not the shape of the {whole[2]} × {whole[3]} slide"
        )
    if len(fitting) > 1:
        warn("Its mask has the shape of the whole slide, and of the scanned part. It is laid on the whole slide.")
    return fitting[0]


def laid_on(inside: np.ndarray, extent: Extent) -> RasterRegion:
    (rows, columns), (x, y, width, height) = inside.shape, extent
    shares = inside.astype(np.uint8) * 255
    if (shrink := (shares.size / _MASK_PIXELS) ** 0.5) > 1:
        shares = cv2.resize(shares, (round(columns / shrink), round(rows / shrink)), interpolation=cv2.INTER_AREA)
    return RasterRegion(shares, (width / shares.shape[1], height / shares.shape[0]), (x, y))


def _tiff_values(path: Path) -> np.ndarray:
    with tifffile.TiffFile(path) as tiff:
        levels = tiff.series[0].levels
        level = next((level for level in levels if level.size <= 4 * _MASK_PIXELS), levels[-1])
        page = level.keyframe
        _require_small(max(level.size // 4, page.imagewidth * page.imagelength * len(level.pages)))
        _require_small(page.tilewidth * page.tilelength)
        values = level.asarray()
        return np.moveaxis(values, 0, -1) if values.ndim == 3 and level.axes.endswith("YX") else values


def _picture_values(path: Path) -> np.ndarray:
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path) as image,
        ):
            _require_small(image.width * image.height)
            return np.asarray(image)
    except Image.DecompressionBombError:
        _require_small(MAX_PIXELS_AT_ONCE + 1)
        raise


def _require_small(pixels: int) -> None:
    if pixels > MAX_PIXELS_AT_ONCE:
        raise ValueError(f"it has more than {MAX_PIXELS_AT_ONCE:,} pixels; a smaller copy does as well")
