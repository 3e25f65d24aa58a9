"""The part of a slide to tile, as a raster or as polygons."""

from typing import Any, Protocol

import cv2
import numpy as np
import shapely

from wsi_features.base import liveness

_CELLS = 8


class Region(Protocol):
    def coverage(self, xs: np.ndarray, y: float, side: float) -> np.ndarray:
        """Return for each square of a row, the share of it that lies in the region."""

    def polygons(self) -> list[Any]:
        """Return Shapely polygons, in level-0 pixels."""


class RasterRegion:
    def __init__(self, shares: np.ndarray, scale: tuple[float, float], origin: tuple[int, int] = (0, 0)) -> None:
        """Make a region of a raster.

        `shares` is uint8, with 255 for a pixel wholly inside; `scale` is its size at level 0, in x and y.
        """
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
        xs, y = xs - self._origin[0], y - self._origin[1]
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
            index: (contour[:, 0] + 0.5) * self._scale + self._origin
            for index, contour in enumerate(contours)
            if len(contour) > 2
        }
        holes: dict[int, list[np.ndarray]] = {index: [] for index in rings if hierarchy[0, index, 3] < 0}
        for index in rings.keys() - holes.keys():
            holes[hierarchy[0, index, 3]].append(rings[index])
        shapes = (shapely.Polygon(rings[index], inner).simplify(self._scale[0] / 2) for index, inner in holes.items())
        return [polygon for shape in shapes for polygon in polygons_of(shape)]


class PolygonRegion:
    """This region is made of polygons.

    `shape` is valid, so its parts do not overlap. Each row of squares meets only the parts that it touches.
    """

    def __init__(self, shape: Any) -> None:
        self._parts = shapely.STRtree(polygons_of(shape))

    def coverage(self, xs: np.ndarray, y: float, side: float) -> np.ndarray:
        row = shapely.box(xs.min(), y, xs.max() + side, y + side)
        parts = _clipped(self._parts.geometries[self._parts.query(row)], row)
        shapely.prepare(parts)
        squares = shapely.box(xs, y, xs + side, y + side)
        of_parts, of_squares = shapely.STRtree(squares).query(parts, "intersects")
        shares = np.ones(len(of_parts))
        is_cut = ~shapely.covers(parts[of_parts], squares[of_squares])
        shares[is_cut] = shapely.area(_clipped(parts[of_parts[is_cut]], squares[of_squares[is_cut]])) / side**2
        return np.bincount(of_squares, shares, len(xs)).astype(float)

    def polygons(self) -> list[Any]:
        return list(self._parts.geometries)


class Overlap:
    """The part of one region that lies inside another, or outside it."""

    def __init__(self, region: Region, other: Region, *, inside: bool) -> None:
        self._region, self._other, self._inside = region, other, inside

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
        region, other = (joined(item.polygons()) for item in (self._region, self._other))
        return polygons_of(region.intersection(other) if self._inside else region.difference(other))

    def _shares(self, xs: np.ndarray, y: float, side: float) -> tuple[np.ndarray, np.ndarray]:
        other = self._other.coverage(xs, y, side)
        return self._region.coverage(xs, y, side), other if self._inside else 1 - other


def shares_of(region: Region, coords: np.ndarray, side: float) -> np.ndarray:
    """Return the share of each square that lies in the region. The squares come row by row."""
    rows = np.split(coords, np.flatnonzero(np.diff(coords[:, 1])) + 1) if len(coords) else []
    shares = [np.empty(0)]
    for row in rows:
        liveness.working.set()
        shares.append(region.coverage(row[:, 0], row[0, 1], side))
    return np.clip(np.concatenate(shares), 0, 1).astype(np.float32)


def _clipped(polygons: np.ndarray, boxes: Any) -> np.ndarray:
    """Cut each polygon to its box. That is slow, so those that lie inside it are passed by."""
    own, limits = shapely.bounds(polygons), np.broadcast_to(shapely.bounds(boxes), (len(polygons), 4))
    is_cut = (own[:, :2] < limits[:, :2]).any(axis=1) | (own[:, 2:] > limits[:, 2:]).any(axis=1)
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
    return shapely.MultiPolygon() if not len(parts) else shapely.multipolygons([*parts[is_alone], *merged])


def within(shape: Any, width: int, height: int) -> Any:
    """Cut a valid shape to the slide."""
    parts = polygons_of(_clipped(np.array(polygons_of(shape), object), shapely.box(0, 0, width, height)))
    return shapely.multipolygons(parts) if parts else shapely.MultiPolygon()


def polygons_of(shapes: Any) -> list[Any]:
    """List the valid polygons of one or more shapes. Each part is mended alone, so overlaps do not cancel."""
    parts = shapely.get_parts(shapely.get_parts(np.array(shapes, object)))
    is_invalid = ~shapely.is_valid(parts)
    parts[is_invalid] = shapely.make_valid(parts[is_invalid])
    parts = shapely.get_parts(shapely.get_parts(parts))
    return list(parts[(shapely.get_type_id(parts) == shapely.GeometryType.POLYGON) & (shapely.area(parts) > 0)])
