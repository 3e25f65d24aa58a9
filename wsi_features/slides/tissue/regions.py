"""The part of a slide to tile, as a raster or as polygons."""

from typing import Any, Protocol

import cv2
import numpy as np
import shapely

from wsi_features.base import liveness

_CELLS = 8


class Region(Protocol):
    def coverage(self, xs: np.ndarray, y: float, side: float) -> np.ndarray:
        """Return the share of each square of a row that lies in the region."""

    def polygons(self) -> list[Any]:
        """Return Shapely polygons, in level-0 pixels."""


class RasterRegion:
    """A region that is given as a picture.

    `shares` is uint8, with 255 for a pixel wholly inside; `scale` is a pixel's size at level 0, in x and y.
    """

    def __init__(self, shares: np.ndarray, scale: tuple[float, float], origin: tuple[int, int] = (0, 0)) -> None:
        self._origin = origin
        self._shares = shares
        self._scale = scale

    def without(self, other: "RasterRegion") -> "RasterRegion":
        # Both start at the slide's corner.
        x, y = np.divide(self._scale, other._scale)
        onto_other = np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        taken = cv2.warpAffine(
            other._shares, onto_other, self._shares.shape[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE
        )
        return RasterRegion(np.minimum(self._shares, 255 - taken), self._scale)

    def coverage(self, xs: np.ndarray, y: float, side: float) -> np.ndarray:
        height, width = self._shares.shape
        xs = xs - self._origin[0]
        y = y - self._origin[1]
        top, bottom = np.clip(np.array([y, y + side]) / self._scale[1], 0, height)
        rows = np.arange(int(top), min(int(bottom) + 1, height))
        weights = np.minimum(rows + 1, bottom) - np.maximum(rows, top)
        column_sums = np.einsum("r,rc->c", weights, self._shares[rows])
        running = np.concatenate([[0], np.cumsum(column_sums)])
        edges = np.arange(width + 1) * self._scale[0]
        area = np.interp(xs + side, edges, running) - np.interp(xs, edges, running)
        return area / 255 * self._scale[0] * self._scale[1] / side**2

    def polygons(self) -> list[Any]:
        contours, hierarchy = cv2.findContours(
            (self._shares > 127).view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE
        )
        rings = {
            index: (contour[:, 0] + 0.5) * self._scale + self._origin
            for index, contour in enumerate(contours)
            if len(contour) > 2
        }
        if not rings:
            return []
        parents = hierarchy[0, :, 3]  # negative for an outer ring
        holes: dict[int, list[np.ndarray]] = {index: [] for index in rings if parents[index] < 0}
        for index in rings.keys() - holes.keys():
            holes[parents[index]].append(rings[index])
        polygons = []
        for index, inner in holes.items():
            shape = shapely.Polygon(rings[index], inner).simplify(self._scale[0] / 2)
            polygons += polygons_of(shape)
        return polygons


class PolygonRegion:
    """A region that is given as polygons.

    `shape` is valid, so its parts do not overlap. Each row of squares meets only the parts that it touches.
    """

    def __init__(self, shape: Any) -> None:
        self._parts = shapely.STRtree(polygons_of(shape))

    def coverage(self, xs: np.ndarray, y: float, side: float) -> np.ndarray:
        row = shapely.box(xs.min(), y, xs.max() + side, y + side)
        parts = _clipped(self._parts.geometries[self._parts.query(row)], row)
        shapely.prepare(parts)
        squares = shapely.box(xs, y, xs + side, y + side)
        part_index, square_index = shapely.STRtree(squares).query(parts, "intersects")
        shares = np.ones(len(part_index))
        is_cut = ~shapely.covers(parts[part_index], squares[square_index])
        pieces = _clipped(parts[part_index[is_cut]], squares[square_index[is_cut]])
        shares[is_cut] = shapely.area(pieces) / side**2
        return np.bincount(square_index, shares, len(xs)).astype(float)

    def polygons(self) -> list[Any]:
        return list(self._parts.geometries)


class Overlap:
    """The part of one region that lies inside another, or outside it."""

    def __init__(self, region: Region, other: Region, *, inside: bool) -> None:
        self._region = region
        self._other = other
        self._inside = inside

    def coverage(self, xs: np.ndarray, y: float, side: float) -> np.ndarray:
        first, second = self._shares(xs, y, side)
        shares = first * second
        # Where both have an edge in a square, its shares do not say how they overlap, but those of its cells do.
        unclear = (np.minimum(first, second) > 1e-6) & (np.maximum(first, second) < 1 - 1e-6)
        if unclear.any():
            offsets = np.arange(_CELLS) * side / _CELLS
            lefts = (xs[unclear, None] + offsets).ravel()
            cells = [np.multiply(*self._shares(lefts, y + offset, side / _CELLS)) for offset in offsets]
            shares[unclear] = np.reshape(cells, (_CELLS, -1, _CELLS)).mean(axis=(0, 2))
        return shares

    def polygons(self) -> list[Any]:
        region = joined(self._region.polygons())
        other = joined(self._other.polygons())
        return polygons_of(region.intersection(other) if self._inside else region.difference(other))

    def _shares(self, xs: np.ndarray, y: float, side: float) -> tuple[np.ndarray, np.ndarray]:
        other = self._other.coverage(xs, y, side)
        allowed = other if self._inside else 1 - other
        return self._region.coverage(xs, y, side), allowed


def shares_of(region: Region, coords: np.ndarray, side: float) -> np.ndarray:
    """Return the share of each square that lies in the region. The squares come row by row."""
    if not len(coords):
        return np.empty(0, np.float32)
    row_starts = np.flatnonzero(np.diff(coords[:, 1])) + 1
    shares = []
    for row in np.split(coords, row_starts):
        liveness.working.set()
        shares.append(region.coverage(row[:, 0], row[0, 1], side))
    return np.clip(np.concatenate(shares), 0, 1).astype(np.float32)


def _clipped(polygons: np.ndarray, boxes: Any) -> np.ndarray:
    """Cut each polygon to its box. That is slow, so those that lie inside it are passed by."""
    bounds = shapely.bounds(polygons)
    limits = np.broadcast_to(shapely.bounds(boxes), (len(polygons), 4))
    is_cut = (bounds[:, :2] < limits[:, :2]).any(axis=1) | (bounds[:, 2:] > limits[:, 2:]).any(axis=1)
    clipped = polygons.copy()
    clipped[is_cut] = shapely.intersection(polygons[is_cut], np.broadcast_to(boxes, len(polygons))[is_cut])
    return clipped


def joined(shapes: Any) -> Any:
    """Make the union of some valid shapes. Most of a slide's cells touch no other, and need no work."""
    liveness.working.set()
    parts = np.array(polygons_of(shapes), object)
    first, second = shapely.STRtree(parts).query(parts, "intersects")
    is_alone = np.bincount(first[first != second], minlength=len(parts)) == 0
    merged = polygons_of(shapely.disjoint_subset_union_all(parts[~is_alone]))
    if not len(parts):
        return shapely.MultiPolygon()
    return shapely.multipolygons([*parts[is_alone], *merged])


def within(shape: Any, width: int, height: int) -> Any:
    """Cut a valid shape to the slide."""
    uncut = np.array(polygons_of(shape), object)
    parts = polygons_of(_clipped(uncut, shapely.box(0, 0, width, height)))
    return shapely.multipolygons(parts) if parts else shapely.MultiPolygon()


def polygons_of(shapes: Any) -> list[Any]:
    """List the valid polygons of one or more shapes. Each part is repaired alone, so overlaps do not cancel."""
    parts = shapely.get_parts(shapely.get_parts(np.array(shapes, object)))
    is_invalid = ~shapely.is_valid(parts)
    parts[is_invalid] = shapely.make_valid(parts[is_invalid])
    parts = shapely.get_parts(shapely.get_parts(parts))
    is_polygon = shapely.get_type_id(parts) == shapely.GeometryType.POLYGON
    return list(parts[is_polygon & (shapely.area(parts) > 0)])
