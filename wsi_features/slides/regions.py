"""The part of a slide to tile, as a raster or as polygons, and the user's own masks."""

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np
import shapely
import tifffile
from PIL import Image

from wsi_features.errors import UnitError, brief
from wsi_features.slides.limits import MAX_PIXELS_AT_ONCE

_MASK_PIXELS = 8_000_000
_MASK_KINDS = "Give QuPath GeoJSON in level-0 pixels, or an image of the whole slide that is 0 outside the tissue."


class Region(Protocol):
    def coverage(self, xs: np.ndarray, y: int, side: int) -> np.ndarray:
        """For each square of a row, the share of it that lies in the region."""

    def polygons(self) -> list[Any]:
        """Shapely polygons, in level-0 pixels."""


class RasterRegion:
    def __init__(self, shares: np.ndarray, scale: tuple[float, float]) -> None:
        """`shares` is uint8, with 255 for a pixel wholly inside; `scale` is its size at level 0, in x and y."""
        self._shares = shares
        self._scale = scale

    def coverage(self, xs: np.ndarray, y: int, side: int) -> np.ndarray:
        height, width = self._shares.shape
        top, bottom = np.clip(np.array([y, y + side]) / self._scale[1], 0, height)
        rows = np.arange(int(top), min(int(bottom) + 1, height))
        weights = np.minimum(rows + 1, bottom) - np.maximum(rows, top)
        running = np.concatenate([[0], np.cumsum(np.einsum("r,rc->c", weights, self._shares[rows]))])
        edges = np.arange(width + 1) * self._scale[0]
        area = np.interp(xs + side, edges, running) - np.interp(xs, edges, running)
        return area / 255 * self._scale[0] * self._scale[1] / side**2

    def polygons(self) -> list[Any]:
        contours, hierarchy = cv2.findContours(
            (self._shares > 127).view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE
        )
        rings = {
            index: (contour[:, 0] + 0.5) * self._scale for index, contour in enumerate(contours) if len(contour) > 2
        }
        holes: dict[int, list[np.ndarray]] = {index: [] for index in rings if hierarchy[0, index, 3] < 0}
        for index in rings.keys() - holes.keys():
            holes[hierarchy[0, index, 3]].append(rings[index])
        shapes = (shapely.Polygon(rings[index], inner).simplify(self._scale[0] / 2) for index, inner in holes.items())
        return [polygon for shape in shapes for polygon in _polygons_of(shape)]


class PolygonRegion:
    def __init__(self, shape: Any) -> None:
        self._shape = shape

    def coverage(self, xs: np.ndarray, y: int, side: int) -> np.ndarray:
        strip = self._shape.intersection(shapely.box(xs[0], y, xs[-1] + side, y + side))
        shapely.prepare(strip)
        squares = shapely.box(xs, y, xs + side, y + side)
        shares = shapely.covers(strip, squares).astype(float)
        cut = shapely.intersects(strip, squares) & (shares == 0)
        shares[cut] = shapely.area(shapely.intersection(strip, squares[cut])) / side**2
        return shares

    def polygons(self) -> list[Any]:
        return _polygons_of(self._shape)


def to_geojson(polygons: list[Any]) -> dict[str, Any]:
    """As QuPath imports it."""
    properties = {"objectType": "annotation", "classification": {"name": "Tissue"}}
    features = [
        {"type": "Feature", "geometry": polygon.__geo_interface__, "properties": properties} for polygon in polygons
    ]
    return {"type": "FeatureCollection", "features": features}


def read_mask(path: Path, width: int, height: int) -> Region:
    try:
        if path.suffix.lower() in (".geojson", ".json"):
            return _read_polygons(path, width, height)
        return _read_raster(path, width, height)
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RuntimeError,
        shapely.errors.ShapelyError,
    ) as error:
        raise UnitError(f"Cannot read the mask {path}: {brief(error)}.", _MASK_KINDS) from error


def _polygons_of(shape: Any) -> list[Any]:
    parts = shapely.get_parts(shapely.get_parts(shapely.make_valid(shape)))
    return [part for part in parts if part.geom_type == "Polygon" and part.area]


def _read_polygons(path: Path, width: int, height: int) -> Region:
    included: list[Any] = []
    ignored: list[Any] = []
    annotations = list(_annotations(json.loads(path.read_bytes())))
    for geometry, name in annotations:
        (ignored if name == "Ignore*" else included).extend(_polygons_of(shapely.geometry.shape(geometry)))
    if annotations and not included:
        raise ValueError("it holds no polygon to tile")
    shape = shapely.union_all(included).intersection(shapely.box(0, 0, width, height))
    if included and not shape.area:
        raise ValueError(f"it lies outside the slide's {width} × {height} pixels")
    return PolygonRegion(shape.difference(shapely.union_all(ignored)) if ignored else shape)


def _annotations(node: Any) -> Iterator[tuple[Any, str]]:
    """Each geometry, with its QuPath class."""
    if isinstance(node, list) or node["type"] == "FeatureCollection":
        for child in node if isinstance(node, list) else node["features"]:
            yield from _annotations(child)
    elif node["type"] != "Feature":
        yield node, ""
    elif node["geometry"]:
        kind = (node.get("properties") or {}).get("classification")
        yield node["geometry"], kind.get("name", "") if isinstance(kind, dict) else ""


def _read_raster(path: Path, width: int, height: int) -> Region:
    values = _tiff_values(path) if path.suffix.lower() in (".tif", ".tiff") else _picture_values(path)
    if values.ndim == 3:
        alpha = values[..., -1] > 0 if values.shape[2] in (2, 4) else True
        values = values[..., : 3 if values.shape[2] > 2 else 1].max(axis=2) * alpha
    rows, columns = values.shape
    if abs(columns * height / width - rows) > 0.02 * rows + 1 + height / width:
        raise ValueError(f"it is {columns} × {rows} pixels, which is not the shape of the {width} × {height} slide")
    inside = values > (127 if path.suffix.lower() in (".jpg", ".jpeg") else 0)  # JPEG rings around every edge
    shares = inside.astype(np.uint8) * 255
    if (shrink := (shares.size / _MASK_PIXELS) ** 0.5) > 1:
        shares = cv2.resize(shares, (round(columns / shrink), round(rows / shrink)), interpolation=cv2.INTER_AREA)
    return RasterRegion(shares, (width / shares.shape[1], height / shares.shape[0]))


def _tiff_values(path: Path) -> np.ndarray:
    with tifffile.TiffFile(path) as tiff:
        levels = tiff.series[0].levels
        level = next((level for level in levels if level.size <= 4 * _MASK_PIXELS), levels[-1])
        _require_small(level.keyframe.imagewidth * level.keyframe.imagelength * len(level.pages))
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
