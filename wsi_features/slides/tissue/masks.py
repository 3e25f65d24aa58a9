"""The user's own masks, which replace the tissue search: drawn shapes, or a picture of the slide."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from wsi_features.base.errors import UnitError, Warn, parsing
from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.readers.storage.names import DRAWING_SUFFIXES
from wsi_features.slides.tissue.drawings import UNCLASSIFIED, read_drawing
from wsi_features.slides.tissue.pictures import extent_of, is_jpeg, laid_on, read_picture
from wsi_features.slides.tissue.regions import PolygonRegion, Region, joined
from wsi_features.slides.tissue.unread import require_readable_suffix

_MASK_KINDS = "Give GeoJSON as QuPath exports it, or an image of the whole slide that is 0 outside the tissue."
_MOST_LABELS = 16  # more values than these are soft edges


def read_mask(path: Path, info: SlideInfo, warn: Warn = lambda _: None) -> Region:
    with parsing(UnitError, f"Cannot read the mask {path}", _MASK_KINDS):
        if path.suffix.lower() in DRAWING_SUFFIXES:
            return _drawn_mask(path, info, warn)
        return _painted_mask(path, info, warn)


def _drawn_mask(path: Path, info: SlideInfo, warn: Warn) -> Region:
    drawing = read_drawing(path)
    shapes = {name: shape for name, shape in drawing.placed(info, warn).items() if name != drawing.cut_out}
    if drawing.polygons and not shapes:
        raise ValueError("it holds no polygon to tile")
    if len(drawing.cores) > 1:
        warn(
            f"Its mask holds the {len(drawing.cores):,} cores of a microarray, and all are tiled as one slide, with "
            "their glass. To part them, give each a row, with its name in a core column."
        )
    else:
        _warn_of_classes([name for name in shapes if name not in ("Tissue", UNCLASSIFIED)], len(shapes), warn)
    return PolygonRegion(joined(list(shapes.values())))


def _painted_mask(path: Path, info: SlideInfo, warn: Warn) -> Region:
    require_readable_suffix(path)
    values = read_picture(path).max(axis=2)
    extent = extent_of(values, info)
    stride = max(values.shape) // 2000 + 1
    labels = np.setdiff1d(values[::stride, ::stride], [0])
    if len(labels) <= _MOST_LABELS and not is_jpeg(path):
        _warn_of_classes([str(label) for label in labels], len(labels), warn)
    threshold = 127 if is_jpeg(path) else 0  # JPEG rings around every edge
    return laid_on(values > threshold, extent)


def _warn_of_classes(named: Collection[str], class_count: int, warn: Warn) -> None:
    if named and class_count > 1:
        warn(
            f"Its mask has several classes ({', '.join(sorted(named))}), and all of them are tiled, with their glass. "
            "To choose among them, give the file as annotations, with --inside or --outside."
        )
