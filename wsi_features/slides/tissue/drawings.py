"""Shapes that someone drew on a slide, with their classes: GeoJSON as QuPath writes it, and ASAP's XML."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import shapely

from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.tissue.regions import polygons_of
from wsi_features.store.older_folders import are_unsealed_contours

SUFFIXES = (".geojson", ".json", ".xml")
UNCLASSIFIED = "Unclassified"
_QUPATH_KEYS = {"objectType", "object_type", "classification", "isLocked"}
_CAMELYON_GROUPS = {"_0": "Tumor", "_1": "Tumor", "_2": "Exclusion", "None": UNCLASSIFIED}
_NO_AREA = ("dot", "pointset", "measurement")

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Drawing:
    polygons: dict[str, list[Any]]  # by class; one that was drawn only as points or lines has none
    cut_out: str  # the class that is taken out of the others
    from_bounds: bool | None  # whether it counts from the corner of the scan, if its format says

    def placed(self, info: SlideInfo, warn: Warn) -> dict[str, Any]:
        """Each class as one shape, in level-0 pixels."""
        width, height, _ = info.levels[0]
        shapes = {name: shapely.union_all(parts) for name, parts in self.polygons.items() if parts}
        included = shapely.union_all([shape for name, shape in shapes.items() if name != self.cut_out])
        corner = np.zeros(2)
        if shapes and info.bounds and any(info.bounds[:2]):
            from_bounds = (
                _counts_from_bounds(included, info.bounds, warn) if self.from_bounds is None else self.from_bounds
            )
            corner += info.bounds[:2] if from_bounds else 0
        slide = shapely.box(0, 0, width, height)
        shapes = {
            name: shapely.transform(item, lambda points: points + corner) & slide for name, item in shapes.items()
        }
        if included.area and not any(shape.area for name, shape in shapes.items() if name != self.cut_out):
            raise ValueError(f"it lies outside the slide's {width} × {height} pixels")
        if (hole := shapes.get(self.cut_out)) is None:
            return shapes
        return {name: shape if shape is hole else shape - hole for name, shape in shapes.items()}


def read_drawing(path: Path) -> Drawing:
    return _read_asap(path) if path.suffix.lower() == ".xml" else _read_geojson(path)


def _read_geojson(path: Path) -> Drawing:
    content = json.loads(path.read_bytes())
    objects = list(_objects(content))
    polygons = defaultdict[str, list[Any]](list)
    for geometry, properties in objects:
        polygons[_class_of(properties)] += polygons_of(shapely.force_2d(shapely.geometry.shape(geometry)))
    is_qupaths = any(_QUPATH_KEYS & properties.keys() for _, properties in objects)
    return Drawing(polygons, "Ignore*", False if are_unsealed_contours(content) else is_qupaths or None)


def _objects(node: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each geometry, with its properties."""
    if isinstance(node, list) or node["type"] == "FeatureCollection":
        for child in node if isinstance(node, list) else node["features"]:
            yield from _objects(child)
    elif node["type"] != "Feature":
        yield node, {}
    elif node["geometry"]:
        yield node["geometry"], node.get("properties") or {}


def _class_of(properties: dict[str, Any]) -> str:
    properties = {key.lower(): value for key, value in properties.items()}
    if isinstance(kind := properties.get("classification"), dict):
        kind = next((value for key, value in sorted(kind.items()) if key.lower() in ("name", "names")), None)
    if isinstance(kind, list):  # a derived class, which QuPath shows as "Tumor: Positive"
        kind = ": ".join(kind)
    names = (kind, *map(properties.get, ("class", "label", "name")))
    return next((str(name).replace("\0", "").strip() for name in names if name not in (None, "")), UNCLASSIFIED)


def _read_asap(path: Path) -> Drawing:
    root = ElementTree.parse(path).getroot()
    if root.tag != "ASAP_Annotations":
        raise ValueError(f"it is not ASAP's XML, since it begins with <{root.tag}>")
    polygons = defaultdict[str, list[Any]](list)
    for item in root.iter("Annotation"):
        corners = sorted(item.iter("Coordinate"), key=lambda corner: int(corner.get("Order", 0)))
        # ASAP writes numbers in the language of the machine.
        points = [[float(corner.attrib[axis].replace(",", ".")) for axis in "XY"] for corner in corners]
        if len(points) > 2 and item.get("Type", "").lower() not in _NO_AREA:
            group = item.get("PartOfGroup", "").strip() or UNCLASSIFIED
            polygons[_CAMELYON_GROUPS.get(group, group)] += polygons_of(shapely.Polygon(points))
    return Drawing(polygons, "Exclusion", from_bounds=False)


def _counts_from_bounds(shape: Any, bounds: tuple[int, int, int, int], warn: Warn) -> bool:
    """Other tools count from the corner of the whole slide. The reading that puts more on the scan is taken."""
    x, y, width, height = bounds
    plain, moved = (shape.intersection(shapely.box(a, b, a + width, b + height)).area for a, b in ((x, y), (0, 0)))
    from_bounds = moved > 1.01 * plain
    warn(
        f"Its scan starts at ({x}, {y}), and nothing in its GeoJSON says that QuPath made it. The shapes are counted "
        f"from {'there' if from_bounds else '(0, 0)'}; check its overlay."
    )
    return bool(from_bounds)
