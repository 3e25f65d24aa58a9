"""Shapes that someone drew on a slide, with their classes: GeoJSON, and the XML of ASAP, ImageScope and HALO."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import shapely

from wsi_features.base import liveness
from wsi_features.base.errors import UnitError, Warn
from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.tissue.regions import joined, polygons_of, within
from wsi_features.slides.tissue.unread import unread_json, unread_xml
from wsi_features.store.migration import are_unsealed_contours

UNCLASSIFIED = "Unclassified"
_QUPATH_KEYS = {"objectType", "object_type", "classification", "isLocked"}
_CAMELYON_GROUPS = {"_0": "Tumor", "_1": "Tumor", "_2": "Exclusion", "None": UNCLASSIFIED}
_CAMELYON17_GROUPS = {"metastases", "normal"}
_DETECTIONS = ("detection", "cell", "tile", "pathdetectionobject", "pathcellobject", "pathtileobject")
_IMAGESCOPE_RECTANGLE = "1"
_IMAGESCOPE_ELLIPSE = "2"
_IMAGESCOPE_NO_AREA = ("3", "4", "5")  # arrow, ruler and point
_ASAP_NO_AREA = ("dot", "pointset", "measurement")
_HALO_NO_AREA = ("ruler", "pin")
_CORES = ("tmacore", "tma_core", "tmacoreobject")
_PARENTS = (*_CORES, "root", "pathrootobject")
_GEOMETRIES = ("point", "multipoint", "linestring", "multilinestring", "linearring", "polygon", "multipolygon")
_CLEARLY_LESS = 0.9


class Core(NamedTuple):
    """A core of a tissue microarray, or a named shape that may be one."""

    name: str
    polygons: list[Any]
    is_missing: bool = False


@dataclass(frozen=True)
class Drawing:
    """The shapes of one file, in the file's own coordinates."""

    polygons: dict[str, list[Any]]  # by class; one that was drawn only as points or lines has none
    cut_out: str | None  # the class that is taken out of the others
    from_bounds: bool | None  # whether it counts from the corner of the scan, if its format says
    warning: str | None = None
    cores: list[Core] = field(default_factory=list)  # those of a microarray, which are among the polygons too
    named: list[Core] = field(default_factory=list)  # the other shapes that have a name

    @property
    def numbered(self) -> list[Core]:
        """Return the shapes that may be cores drawn by hand, as their names have a number."""
        shapes = self.named or [Core(name, polygons) for name, polygons in self.polygons.items()]
        return [shape for shape in shapes if shape.polygons and any(char.isdecimal() for char in shape.name)]

    def without_cores(self, name: str | None = None) -> "Drawing":
        """Drop the classes that are only the names of cores. `name` shows whether numbered shapes are cores."""
        names = {core.name for core in self.cores or self.numbered}
        if not self.cores and name not in names:
            return self
        return replace(self, polygons={key: parts for key, parts in self.polygons.items() if key not in names})

    def counts_from_bounds(self, info: SlideInfo) -> bool:
        """Whether its coordinates count from the corner of the scanned part, and not of the whole slide."""
        if not self.polygons or not info.bounds or not any(info.bounds[:2]):
            return False
        if self.from_bounds is not None:
            return self.from_bounds
        included = []
        for name, parts in self.polygons.items():
            if name != self.cut_out:
                included += parts
        return _counts_from_bounds(joined(included), info.bounds)

    def placed(self, info: SlideInfo, warn: Warn) -> dict[str, Any]:
        """Return each class as one shape, in level-0 pixels."""
        width, height, _ = info.levels[0]
        if self.warning:
            warn(self.warning)
        shapes = {name: joined(parts) for name, parts in self.polygons.items() if parts}
        corner = np.array(info.bounds[:2] if info.bounds and self.counts_from_bounds(info) else (0, 0))
        for name, shape in shapes.items():
            moved = shapely.transform(shape, lambda points: points + corner)
            shapes[name] = within(moved, width, height)
        included = [shape for name, shape in shapes.items() if name != self.cut_out]
        if included and not any(shape.area for shape in included):
            raise ValueError(f"it lies outside the slide's {width} × {height} pixels")
        if self.cut_out is None or self.cut_out not in shapes:
            return shapes
        hole = shapes[self.cut_out]
        return {name: shape if shape is hole else shape - hole for name, shape in shapes.items()}


def read_drawing(path: Path) -> Drawing:
    """Read a file of shapes. Raises ValueError, with the reason, for a format that we do not read."""
    if path.suffix.lower() in (".geojson", ".json"):
        try:
            return _read_geojson(json.loads(path.read_bytes()))
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not valid JSON at line {error.lineno}, column {error.colno}") from error
    root = ElementTree.parse(path).getroot()
    if root.tag == "ASAP_Annotations":
        return _read_asap(root)
    has_layers = "MicronsPerPixel" in root.attrib or root.find("Annotation/Regions") is not None
    if root.tag != "Annotations" or (len(root) and not has_layers):
        raise unread_xml(root)
    if root.find(".//Region//V") is not None:
        return _read_halo(root)
    if root.find(".//Region//Vertex") is None and root.find(".//Region/Vertices/*") is not None:
        raise ValueError("its regions have neither ImageScope's <Vertex> nor HALO's <V>")
    return _read_imagescope(root)


def is_halo(path: Path) -> bool:
    """Tell HALO's XML under the extension of ImageScope's, without parsing it."""
    return path.suffix.lower() == ".xml" and b"<V " in path.read_bytes()


def _read_geojson(content: Any) -> Drawing:
    # QuPath's cells and tiles are no regions, unless the file holds nothing else.
    objects = list(_objects(content))
    regions = [(geometry, properties) for geometry, properties in objects if not _is_a(_DETECTIONS, properties)]
    geometries = defaultdict(list)
    cores = []
    named = []
    for geometry, properties in regions or objects:
        shape = shapely.geometry.shape(geometry)
        geometries[_class_of(properties)].append(shape)
        name = _class_of({"name": properties.get("name")})
        if _is_a(_CORES, properties) or "isMissing" in properties:
            is_missing = str(properties.get("isMissing")).lower() == "true"
            cores.append(Core(name, polygons_of(shapely.force_2d(shape)), is_missing))
        elif regions and name != UNCLASSIFIED:
            named.append(Core(name, polygons_of(shapely.force_2d(shape))))
        liveness.working.set()
    warning = None
    if objects and not regions:
        warning = "Its GeoJSON holds only cells or tiles, so they are taken as regions."
    return Drawing(
        polygons={name: polygons_of(shapely.force_2d(shapes)) for name, shapes in geometries.items()},
        cut_out="Ignore*",
        from_bounds=_stated_origin(content, [properties for _, properties in objects]),
        warning=warning,
        cores=cores,
        named=named,
    )


def _stated_origin(content: Any, properties: list[dict[str, Any]]) -> bool | None:
    """Say whether a GeoJSON counts from the corner of the scan, if anything in it tells."""
    for node in [content, *properties]:
        if isinstance(node, dict) and node.get("origin") in ("scan", "slide"):
            return bool(node["origin"] == "scan")
    if are_unsealed_contours(content):
        return False
    is_from_qupath = any(_QUPATH_KEYS & node.keys() for node in properties)
    return True if is_from_qupath else None


def _objects(node: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each geometry, with its properties."""
    if isinstance(node, list):
        for child in node:
            yield from _objects(child)
    elif _type_of(node) == "featurecollection" and isinstance(node.get("features"), list):
        yield from _objects(node["features"])
    elif _type_of(node) == "feature" and "geometry" in node:
        properties = {"id": node.get("id")} | (node.get("properties") or {})
        if node["geometry"]:
            yield _geometry(node["geometry"]), properties
        if _is_a(_PARENTS, properties):
            yield from _objects(properties.get("childObjects") or properties.get("children") or [])
    else:
        yield _geometry(node), {}


def _type_of(node: Any) -> str:
    return str(node.get("type")).lower() if isinstance(node, dict) else ""


def _geometry(node: Any) -> Any:
    if _type_of(node) == "geometrycollection" and isinstance(node.get("geometries"), list):
        return node | {"geometries": [_geometry(part) for part in node["geometries"]]}
    if _type_of(node) not in _GEOMETRIES or not isinstance(node.get("coordinates"), list):
        raise unread_json(node)
    return node


def _is_a(kinds: tuple[str, ...], properties: dict[str, Any]) -> bool:
    # Each version of QuPath says so under another key.
    return any(str(properties.get(key)).lower() in kinds for key in ("objectType", "object_type", "id"))


def _class_of(properties: dict[str, Any]) -> str:
    properties = {key.lower(): value for key, value in properties.items()}
    classification = properties.get("classification")
    if isinstance(classification, dict):
        values = [value for key, value in sorted(classification.items()) if key.lower() in ("name", "names")]
        classification = values[0] if values else None
    if isinstance(classification, list):  # a derived class, which QuPath shows as "Tumor: Positive"
        classification = ": ".join(classification)
    for name in (classification, properties.get("class"), properties.get("label"), properties.get("name")):
        if name not in (None, ""):
            return str(name).replace("\0", "").strip()
    return UNCLASSIFIED


def _read_asap(root: ElementTree.Element) -> Drawing:
    shapes = defaultdict(list)
    for annotation in root.iter("Annotation"):
        corners = sorted(annotation.iter("Coordinate"), key=lambda corner: int(corner.get("Order", 0)))
        points = _points(corners)
        if len(points) > 2 and annotation.get("Type", "").lower() not in _ASAP_NO_AREA:
            group = annotation.get("PartOfGroup", "").strip() or UNCLASSIFIED
            shapes[_CAMELYON_GROUPS.get(group, group)].append(shapely.Polygon(points))
    # Only in CAMELYON17 is `normal` a hole. Anywhere else it is a class like any other.
    cut_out = "normal" if shapes.keys() - {UNCLASSIFIED} == _CAMELYON17_GROUPS else "Exclusion"
    return Drawing({name: polygons_of(parts) for name, parts in shapes.items()}, cut_out, from_bounds=False)


def _read_imagescope(root: ElementTree.Element) -> Drawing:
    # A region that was drawn with the negative pen is cut out of the others of its layer.
    polygons = defaultdict[str, list[Any]](list)
    for layer in root.iter("Annotation"):
        shapes = defaultdict(list)
        holes = []
        for region in layer.iter("Region"):
            if region.get("NegativeROA") == "1":
                holes.append(_imagescope_shape(region))
            else:
                shapes[_imagescope_class(layer, region)].append(_imagescope_shape(region))
        for name, parts in shapes.items():
            remaining = joined(parts) - joined(holes) if holes else parts
            polygons[name] += polygons_of(remaining)
    return Drawing(polygons, cut_out=None, from_bounds=False)


def _imagescope_shape(region: ElementTree.Element) -> Any:
    points = _points(region.iter("Vertex"))
    kind = region.get("Type")
    if kind == _IMAGESCOPE_ELLIPSE and len(points) > 1:
        return _ellipse(points)
    if kind == _IMAGESCOPE_RECTANGLE and len(points) == 2:
        return shapely.box(*points[0], *points[1])
    if len(points) > 2 and kind not in _IMAGESCOPE_NO_AREA:
        return shapely.Polygon(points)
    return shapely.Polygon()


def _imagescope_class(layer: ElementTree.Element, region: ElementTree.Element) -> str:
    names = [layer.get("Name"), region.get("Text")]
    for attribute in region.iterfind("Attributes/Attribute"):
        names.append(attribute.get("Value"))
    for attribute in layer.iterfind("Attributes/Attribute"):
        names.append(attribute.get("Value") or attribute.get("Name"))
    for name in names:
        if name and name.strip() not in ("", "Description"):
            return name.strip()
    return f"Layer {layer.get('Id', 1)}"


def _read_halo(root: ElementTree.Element) -> Drawing:
    polygons = defaultdict[str, list[Any]](list)
    for number, layer in enumerate(root.iter("Annotation"), 1):
        shapes: list[Any] = []
        holes: list[Any] = []
        for region in layer.iter("Region"):
            shape = joined([_halo_shape(region)])
            if region.get("NegativeROA", "").lower() in ("1", "true"):
                holes.append(shape)
            else:
                shapes.append(shape)
        name = layer.get("Name", "").strip() or f"Layer {number}"
        tree = shapely.STRtree(holes)
        for shape in shapes:
            # A region inside a negative one is an island in that hole.
            cut = [hole for hole in tree.geometries[tree.query(shape)] if not hole.contains_properly(shape)]
            polygons[name] += polygons_of(shape - joined(cut))
    return Drawing(polygons, cut_out=None, from_bounds=_stated_origin(root.attrib, []))


def _halo_shape(region: ElementTree.Element) -> Any:
    points = _points(region.iter("V"))
    kind = region.get("Type", "Polygon").lower()
    if kind not in ("polygon", "rectangle", "ellipse", *_HALO_NO_AREA):
        raise ValueError(f"it is HALO's, but has a region of the type {region.get('Type')}, which we do not read")
    if kind == "ellipse" and len(points) > 1:
        return _ellipse(points)
    if kind == "rectangle" and len(points) == 2:
        return shapely.box(*points[0], *points[1])
    if len(points) > 2 and kind not in _HALO_NO_AREA:
        return shapely.Polygon(points)
    return shapely.Polygon()


def _ellipse(corners: list[list[float]]) -> Any:
    """Make the ellipse that fills the box with these corners."""
    low = np.min(corners, axis=0)
    size = np.ptp(corners, axis=0)
    return shapely.transform(shapely.Point(0.5, 0.5).buffer(0.5, quad_segs=32), lambda unit: low + unit * size)


def _points(corners: Iterable[ElementTree.Element]) -> list[list[float]]:
    # These programs write numbers in the language of the machine.
    return [[float(corner.attrib[axis].replace(",", ".")) for axis in "XY"] for corner in corners]


def _counts_from_bounds(shape: Any, bounds: tuple[int, int, int, int]) -> bool:
    """Decide where a drawing counts from, if only one of the two readings puts it on the scan."""
    x, y, width, height = bounds
    # How much of the drawing lies on the scan, by each reading.
    area_from_slide = shape.intersection(shapely.box(x, y, x + width, y + height)).area
    area_from_scan = shape.intersection(shapely.box(0, 0, width, height)).area
    smaller, larger = sorted([area_from_slide, area_from_scan])
    covers_all = smaller >= width * height
    if not larger or covers_all:
        return False
    if smaller > _CLEARLY_LESS * larger:
        raise UnitError(
            f"Its scan starts at ({x}, {y}), and its drawing does not say whether the shapes count from there, as in "
            "QuPath, or from the corner of the whole slide. They lie on the scan either way.",
            'Add "origin": "scan" or "origin": "slide" to the file\'s outermost object, or to a shape\'s properties. '
            'In XML, begin with <Annotations origin="scan"> or "slide".',
        )
    return bool(area_from_scan > area_from_slide)
