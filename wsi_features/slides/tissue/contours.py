"""The outline of what was tiled, as QuPath imports it, and telling whether someone has edited it since."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.tissue.regions import polygons_of
from wsi_features.store.identity import digest

# What our first release wrote, at level 0's own coordinates and without a seal. QuPath adds an id and a colour.
_EARLY_PROPERTIES = {"objectType": "annotation", "classification": {"name": "Tissue"}}
_PROPERTIES = _EARLY_PROPERTIES | {"isLocked": False}
_SEAL = "wsi_features"


def contours_text(polygons: list[Any], info: SlideInfo) -> str:
    """Counted from the corner of the slide's bounds, as QuPath counts."""
    corner = np.array(info.bounds[:2] if info.bounds else (0, 0))
    moved = (shapely.transform(polygon, lambda points: points - corner) for polygon in polygons)
    features = [{"type": "Feature", "geometry": item.__geo_interface__, "properties": _PROPERTIES} for item in moved]
    return json.dumps({"type": "FeatureCollection", "features": features, _SEAL: digest(features)})


def is_early(content: Any) -> bool:
    return (
        isinstance(content, dict)
        and content.keys() == {"type", "features"}
        and isinstance(content["features"], list)
        and all(
            isinstance(item, dict) and "id" not in item and item.get("properties") == _EARLY_PROPERTIES
            for item in content["features"]
        )
    )


def read_contours(path: Path) -> Any:
    """The parsed file; an empty dict if it is not JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(path.read_bytes())
    return {}


def is_sealed(content: Any) -> bool:
    return isinstance(content, dict) and _SEAL in content and content[_SEAL] == digest(content.get("features"))


def outlines_patches(content: Any, coords: np.ndarray, footprint: int) -> bool:
    """Of early contours, which have no seal: whether they touch every patch, and hold no whole patch besides."""
    try:
        parts = [part for item in content["features"] for part in polygons_of(shapely.geometry.shape(item["geometry"]))]
    except Exception:  # noqa: BLE001  we did not write that
        return False
    if not parts:
        return len(coords) <= 4  # specks have no outline
    shape = shapely.union_all(parts)
    shapely.prepare(shape)
    # The outline runs through the centres of the overview's pixels, of which a slide has at least 400 across.
    slack = max(footprint / 4, np.max(shape.bounds) / 200)
    if not shapely.intersects(shape, shapely.box(*(coords - slack).T, *(coords + footprint + slack).T)).all():
        return False
    step = int(np.gcd.reduce(coords, axis=None)) or footprint
    left, top, right, bottom = (int(value) // step * step for value in shape.bounds)
    xs, ys = (axis.ravel() for axis in np.meshgrid(np.arange(left, right + 1, step), np.arange(top, bottom + 1, step)))
    others = ~np.isin(xs << 32 | ys, coords[:, 0] << 32 | coords[:, 1])
    xs, ys = xs[others], ys[others]
    inside = shapely.contains_xy(shape, xs + footprint / 2, ys + footprint / 2)
    xs, ys = xs[inside], ys[inside]
    return not shapely.covers(shape, shapely.box(xs, ys, xs + footprint, ys + footprint)).any()
