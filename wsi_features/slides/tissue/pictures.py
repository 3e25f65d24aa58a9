"""Pictures of a whole slide that say what lies where: masks and label images."""

import math
import warnings
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import Image

from wsi_features.base.errors import UnitError
from wsi_features.base.pixels import MAX_PIXELS_AT_ONCE
from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.tissue.regions import RasterRegion

_MASK_PIXELS = 8_000_000

Extent = tuple[int, int, int, int]  # x, y, width and height at level 0


def read_picture(path: Path) -> np.ndarray:
    """Read a picture as (H, W, 1) or (H, W, 3), with 0 where it is transparent."""
    is_tiff = path.suffix.lower() in (".tif", ".tiff")
    values = np.atleast_3d(_tiff_values(path) if is_tiff else _picture_values(path))
    channels = values.shape[2]
    colours = values[..., :3] if channels > 2 else values[..., :1]
    if channels in (2, 4):
        alpha = values[..., -1:]
        return colours * (alpha > 0)
    return colours


def is_jpeg(path: Path) -> bool:
    return path.suffix.lower() in (".jpg", ".jpeg")


def extent_of(picture: np.ndarray, info: SlideInfo) -> Extent:
    """Return the whole slide, or its scanned part, by the picture's shape."""
    rows, columns = picture.shape[:2]
    width, height, _ = info.levels[0]
    extents = [(0, 0, width, height)]
    if info.bounds:
        extents.append(info.bounds)
    fitting = [extent for extent in extents if _has_shape(extent, columns, rows)]
    if not fitting:
        raise ValueError(f"it is {columns} × {rows} pixels, which is not the shape of the {width} × {height} slide")
    if len(fitting) == 1:
        return fitting[0]
    return _one_of(fitting[0], fitting[1], columns, rows)


def _has_shape(extent: Extent, columns: int, rows: int) -> bool:
    _, _, width, height = extent
    tolerance = 0.02 * rows + 1 + height / width
    return abs(columns * height / width - rows) <= tolerance


def _one_of(whole: Extent, scanned: Extent, columns: int, rows: int) -> Extent:
    """Choose between two extents of nearly one shape, if the picture's exact size tells."""
    if np.abs(np.subtract(whole, scanned)).max() <= whole[2] / columns:  # within one of its pixels
        return whole
    exact = [extent for extent in (whole, scanned) if _is_shrunk(extent, columns, rows, extent[2] / columns)]
    if len(exact) != 1:
        exact = [
            extent
            for extent in (whole, scanned)
            if _is_shrunk(extent, columns, rows, _nearest_power_of_two(extent[2] / columns))
        ]
    if len(exact) == 1:
        return exact[0]
    factor = _nearest_power_of_two(whole[2] / columns)
    sizes = [f"{round(width / factor)} × {round(height / factor)}" for _, _, width, height in (whole, scanned)]
    raise UnitError(
        "Its picture of regions has the shape of the whole slide, and also of the scanned part.",
        f"Resize it to {sizes[0]} pixels if it shows the whole slide, or to {sizes[1]} if it shows the scanned part.",
    )


def _nearest_power_of_two(factor: float) -> float:
    return 2.0 ** round(math.log2(factor))


def _is_shrunk(extent: Extent, columns: int, rows: int, factor: float) -> bool:
    _, _, width, height = extent
    return abs(width / factor - columns) < 1 and abs(height / factor - rows) < 1


def laid_on(inside: np.ndarray, extent: Extent) -> RasterRegion:
    """Stretch a boolean picture over that extent of the slide."""
    rows, columns = inside.shape
    x, y, width, height = extent
    shares = inside.astype(np.uint8) * 255
    shrink = (shares.size / _MASK_PIXELS) ** 0.5
    if shrink > 1:
        shares = cv2.resize(shares, (round(columns / shrink), round(rows / shrink)), interpolation=cv2.INTER_AREA)
    return RasterRegion(shares, (width / shares.shape[1], height / shares.shape[0]), (x, y))


def _tiff_values(path: Path) -> np.ndarray:
    with tifffile.TiffFile(path) as tiff:
        levels = tiff.series[0].levels
        small_enough = [level for level in levels if level.size <= 4 * _MASK_PIXELS]
        level = small_enough[0] if small_enough else levels[-1]
        page = level.keyframe
        _require_small(max(level.size // 4, page.imagewidth * page.imagelength * len(level.pages)))
        _require_small(page.tilewidth * page.tilelength)
        values = level.asarray()
        has_channels_first = values.ndim == 3 and level.axes.endswith("YX")
        return np.moveaxis(values, 0, -1) if has_channels_first else values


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
