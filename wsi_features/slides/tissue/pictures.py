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
    values = np.atleast_3d(_tiff_values(path) if path.suffix.lower() in (".tif", ".tiff") else _picture_values(path))
    colours = values[..., : 3 if values.shape[2] > 2 else 1]
    return colours * (values[..., -1:] > 0) if values.shape[2] in (2, 4) else colours


def is_jpeg(path: Path) -> bool:
    return path.suffix.lower() in (".jpg", ".jpeg")


def extent_of(picture: np.ndarray, info: SlideInfo) -> Extent:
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
    return fitting[0] if len(fitting) == 1 else _one_of(fitting[0], fitting[1], columns, rows)


def _one_of(whole: Extent, scanned: Extent, columns: int, rows: int) -> Extent:
    """Choose between two extents of nearly one shape, if the picture's exact size tells."""
    if np.abs(np.subtract(whole, scanned)).max() <= whole[2] / columns:  # within one of its pixels
        return whole
    exact = [extent for extent in (whole, scanned) if _is_shrunk(extent, columns, rows, extent[2] / columns)]
    if len(exact) != 1:
        halvings = {extent: 2 ** round(math.log2(extent[2] / columns)) for extent in (whole, scanned)}
        exact = [extent for extent, factor in halvings.items() if _is_shrunk(extent, columns, rows, factor)]
    if len(exact) == 1:
        return exact[0]
    factor = 2 ** round(math.log2(whole[2] / columns))
    sizes = [f"{round(width / factor)} × {round(height / factor)}" for _, _, width, height in (whole, scanned)]
    raise UnitError(
        "Its picture of regions has the shape of the whole slide, and also of the scanned part.",
        f"Resize it to {sizes[0]} pixels if it shows the whole slide, or to {sizes[1]} if it shows the scanned part.",
    )


def _is_shrunk(extent: Extent, columns: int, rows: int, factor: float) -> bool:
    return abs(extent[2] / factor - columns) < 1 and abs(extent[3] / factor - rows) < 1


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
