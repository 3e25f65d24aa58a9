"""The outline of what was tiled, as QuPath imports it, and telling whether someone has edited it since."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from wsi_features.slides.readers.base import SlideInfo
from wsi_features.store.identity import digest

_PROPERTIES = {"objectType": "annotation", "classification": {"name": "Tissue"}, "isLocked": False}
_SEAL = "wsi_features"


def contours_text(polygons: list[Any], info: SlideInfo) -> str:
    """Write the contours as GeoJSON, counted from the corner of the slide's bounds as QuPath counts."""
    corner = np.array(info.bounds[:2] if info.bounds else (0, 0))
    features = []
    for polygon in polygons:
        moved = shapely.transform(polygon, lambda points: points - corner)
        features.append({"type": "Feature", "geometry": moved.__geo_interface__, "properties": _PROPERTIES})
    return json.dumps({"type": "FeatureCollection", "features": features, _SEAL: digest(features)})


def read_contours(path: Path) -> Any:
    """Parse the file, or return an empty dict if it is not JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(path.read_bytes())
    return {}


def is_sealed(content: Any) -> bool:
    """Whether the contours still match the digest that we wrote with them, and so have not been edited."""
    return isinstance(content, dict) and _SEAL in content and content[_SEAL] == digest(content.get("features"))
