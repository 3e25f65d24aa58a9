"""The part of a slide to tile, as a raster or as polygons."""

from typing import Any, Protocol

import cv2
import numpy as np
import shapely


class Region(Protocol):
    def coverage(self, xs: np.ndarray, y: int, side: int) -> np.ndarray:
        """For each square of a row, the share of it that lies in the region."""

    def polygons(self) -> list[Any]:
        """Shapely polygons, in level-0 pixels."""


class RasterRegion:
    def __init__(self, shares: np.ndarray, scale: tuple[float, float], origin: tuple[int, int] = (0, 0)) -> None:
        """`shares` is uint8, with 255 for a pixel wholly inside; `scale` is its size at level 0, in x and y."""
        self._origin = origin
        self._shares = shares
        self._scale = scale

    def coverage(self, xs: np.ndarray, y: int, side: int) -> np.ndarray:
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
        return polygons_of(self._shape)


def polygons_of(shape: Any) -> list[Any]:
    parts = shapely.get_parts(shapely.get_parts(shapely.make_valid(shape)))
    return [part for part in parts if part.geom_type == "Polygon" and part.area]
