"""Naming the files of shapes that we cannot read, so that a refusal says what the file is."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

_BY_SUFFIX = {
    ".ndpa": "the annotations of Hamamatsu's NDP.view",
    ".qpdata": "QuPath's own data file",
    ".roi": "a region from ImageJ",
    ".svg": "a vector drawing",
    ".shp": "a shapefile",
    ".wkt": "shapes as WKT text",
    ".gz": "packed",
    ".zip": "packed",
}
_BY_ROOT = {
    "session": "Sedeen",
    "annotations/ndpviewstate": "NDP.view",
    "annotations/image": "CVAT",
    "annotation/object": "Pascal VOC",
    "OME": "OME",
    "ImageData": "Leica's laser microdissection",
}
_BY_KEYS = {
    "COCO": {"images", "annotations"},
    "LabelMe": {"shapes", "shape_type"},
    "the VGG Image Annotator (VIA)": {"regions", "shape_attributes"},
    "Cytomine": {"location", "term"},
    "the Digital Slide Archive (HistomicsUI)": {"elements"},
    "Label Studio": {"result", "from_name"},
    "HoVer-Net": {"nuc", "contour"},
}
_DEEPEST = 6
_SHOWN_KEYS = 6


def require_readable_suffix(path: Path) -> None:
    kind = _BY_SUFFIX.get(path.suffix.lower())
    if kind:
        raise ValueError(f"we have no reader for {path.suffix} ({kind})")


def unread_xml(root: ElementTree.Element) -> ValueError:
    """Describe an XML file that is in none of our formats, by its first tags."""
    tags = [element.tag.rpartition("}")[2] for element in (root, *root)]  # without their namespaces
    root_tag, *child_tags = tags
    places = [root_tag] + [f"{root_tag}/{tag}" for tag in child_tags]
    for place in places:
        if place in _BY_ROOT:
            return ValueError(f"it is the XML of {_BY_ROOT[place]}, which we do not read")
    start = "".join(f"<{tag}>" for tag in tags[:2])
    return ValueError(f"it is not the XML of ASAP, ImageScope or HALO, since it begins with {start}")


def unread_json(node: Any) -> ValueError:
    """Describe a part of a JSON file that stands where a GeoJSON object should."""
    keys = set(_keys(node, _DEEPEST))
    for tool, typical_keys in _BY_KEYS.items():
        if typical_keys <= keys:
            return ValueError(f"it is not GeoJSON, but looks like the JSON of {tool}, which we do not read")
    return ValueError(
        f"it is JSON but not GeoJSON, since it has {_described(node)} in place of a feature or a geometry"
    )


def _described(node: Any) -> str:
    if not isinstance(node, dict):
        return f"the bare value {str(node)[:40]!r}"
    if not node:
        return "an empty object"
    shown_keys = ", ".join(list(node)[:_SHOWN_KEYS])[:200]
    text = f"an object with the keys {shown_keys}"
    if "type" in node:
        text += f", of the type {str(node['type'])[:40]!r},"
    return text


def _keys(node: Any, depth: int) -> Iterator[str]:
    if isinstance(node, dict):
        yield from node
        node = list(node.values())
    if isinstance(node, list) and depth:
        for child in node[:20]:
            yield from _keys(child, depth - 1)
