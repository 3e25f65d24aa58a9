"""The user's own masks: GeoJSON, or a picture of the slide."""

import json
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import shapely
import tifffile
from PIL import Image

from wsi_features.errors import UnitError, parsing
from wsi_features.pixels import MAX_PIXELS_AT_ONCE
from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.tissue.contours import is_early
from wsi_features.slides.tissue.regions import PolygonRegion, RasterRegion, Region, polygons_of

_MASK_PIXELS = 8_000_000
_MASK_KINDS = "Give GeoJSON as QuPath exports it, or an image of the whole slide that is 0 outside the tissue."
_QUPATH_KEYS = {"objectType", "object_type", "classification", "isLocked"}

Warn = Callable[[str], None]


def read_mask(path: Path, info: SlideInfo, warn: Warn = lambda _: None) -> Region:
    with parsing(UnitError, f"Cannot read the mask {path}", _MASK_KINDS):
        if path.suffix.lower() in (".geojson", ".json"):
            return _read_polygons(path, info, warn)
        return _read_raster(path, info, warn)


def _read_polygons(path: Path, info: SlideInfo, warn: Warn) -> Region:
    width, height, _ = info.levels[0]
    content = json.loads(path.read_bytes())
    annotations = list(_annotations(content))
    included: list[Any] = []
    ignored: list[Any] = []
    for geometry, properties in annotations:
        kind = properties.get("classification")
        is_ignored = isinstance(kind, dict) and kind.get("name") == "Ignore*"
        (ignored if is_ignored else included).extend(polygons_of(shapely.geometry.shape(geometry)))
    if annotations and not included:
        raise ValueError("it holds no polygon to tile")
    shape, cut_out = shapely.union_all(included), shapely.union_all(ignored)
    if included and info.bounds and any(info.bounds[:2]) and not is_early(content):
        is_qupaths = any(_QUPATH_KEYS & properties.keys() for _, properties in annotations)
        if is_qupaths or _counts_from_bounds(shape, info.bounds, warn):
            corner = np.array(info.bounds[:2])
            shape, cut_out = (shapely.transform(item, lambda points: points + corner) for item in (shape, cut_out))
    shape = shape.intersection(shapely.box(0, 0, width, height))
    if included and not shape.area:
        raise ValueError(f"it lies outside the slide's {width} × {height} pixels")
    return PolygonRegion(shape.difference(cut_out) if ignored else shape)


def _counts_from_bounds(shape: Any, bounds: tuple[int, int, int, int], warn: Warn) -> bool:
    """Other tools count from the corner of the whole slide. The reading that puts more on the scan is taken."""
    x, y, width, height = bounds
    plain, moved = (shape.intersection(shapely.box(a, b, a + width, b + height)).area for a, b in ((x, y), (0, 0)))
    from_bounds = moved > 1.01 * plain
    warn(
        f"Its scan starts at ({x}, {y}), and nothing in its mask says that QuPath made it. The mask is counted from "
        f"{'there' if from_bounds else '(0, 0)'}; check its overlay."
    )
    return bool(from_bounds)


def _annotations(node: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each geometry, with its properties."""
    if isinstance(node, list) or node["type"] == "FeatureCollection":
        for child in node if isinstance(node, list) else node["features"]:
            yield from _annotations(child)
    elif node["type"] != "Feature":
        yield node, {}
    elif node["geometry"]:
        yield node["geometry"], node.get("properties") or {}


def _read_raster(path: Path, info: SlideInfo, warn: Warn) -> Region:
    values = _tiff_values(path) if path.suffix.lower() in (".tif", ".tiff") else _picture_values(path)
    if values.ndim == 3:
        alpha = values[..., -1] > 0 if values.shape[2] in (2, 4) else True
        values = values[..., : 3 if values.shape[2] > 2 else 1].max(axis=2) * alpha
    rows, columns = values.shape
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
    x, y, width, height = fitting[0]
    inside = values > (127 if path.suffix.lower() in (".jpg", ".jpeg") else 0)  # JPEG rings around every edge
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
