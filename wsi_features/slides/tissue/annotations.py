"""Regions with classes, which choose among the tissue and label its patches."""

import unicodedata
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely

from wsi_features.base.errors import UnitError, Warn, parsing
from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.readers.storage.names import DRAWING_SUFFIXES
from wsi_features.slides.tissue.drawings import read_drawing
from wsi_features.slides.tissue.pictures import extent_of, is_jpeg, laid_on, read_picture
from wsi_features.slides.tissue.regions import PolygonRegion, Region, joined
from wsi_features.slides.tissue.unread import require_readable_suffix

MAX_CLASSES = 256
_PICTURE_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".gif")
_KINDS = (
    "Give GeoJSON as QuPath exports it, the XML of ASAP, ImageScope or HALO, or a PNG or TIFF of the whole slide "
    "with a value for each class."
)


@dataclass(frozen=True)
class Annotations:
    """The classes that are drawn on one slide, and where each lies."""

    classes: list[str]
    union: Callable[[list[str]], Region]  # makes one region of some of `classes`
    without_area: Collection[str] = ()  # the classes that were drawn only as lines or points

    def region(self, names: Iterable[str]) -> Region:
        """Return the union of the named classes. A name that the slide lacks adds nothing."""
        wanted = {class_key(name) for name in names}
        return self.union([name for name in self.classes if class_key(name) in wanted])


NO_ANNOTATIONS = Annotations([], lambda _: PolygonRegion(shapely.Polygon()))


def class_key(name: str) -> str:
    """Make a class's key, in which letter case, spacing and the way an accent is stored do not count."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def read_annotations(path: Path, info: SlideInfo, warn: Warn, core: str | None = None) -> Annotations:
    """Read drawn shapes or a label image. `core` names the row's core, if the slide is a microarray."""
    with _reading(path):
        if path.suffix.lower() in DRAWING_SUFFIXES:
            return _from_drawing(path, info, warn, core)
        return _from_label_image(path, info)


def _from_drawing(path: Path, info: SlideInfo, warn: Warn, core: str | None) -> Annotations:
    drawing = read_drawing(path)
    if core or len(drawing.cores) > MAX_CLASSES:
        drawing = replace(drawing, from_bounds=drawing.counts_from_bounds(info)).without_cores(core)
    if not core and len(drawing.cores) > 1:
        warn(f"{path.name} holds {len(drawing.cores):,} cores, and the row names none in a core column.")
    shapes = drawing.placed(info, warn)
    if not shapes and not core:
        warn(f"Its annotations, {path.name}, hold no area.")

    def union(names: list[str]) -> Region:
        wanted = {class_key(name) for name in names}
        return PolygonRegion(joined([shape for name, shape in shapes.items() if class_key(name) in wanted]))

    with_area = {class_key(name) for name in shapes}
    without_area = [name for name in drawing.polygons if class_key(name) not in with_area]
    return Annotations(_distinct_classes(shapes), union, without_area)


def _from_label_image(path: Path, info: SlideInfo) -> Annotations:
    labels, values = _read_labels(path)
    extent = extent_of(labels, info)

    def union(names: list[str]) -> Region:
        return laid_on(np.isin(labels, [values[name] for name in names]), extent)

    return Annotations(list(values), union)


def classes_in(path: Path) -> list[str]:
    with _reading(path):
        if path.suffix.lower() in DRAWING_SUFFIXES:
            return [name for name, polygons in read_drawing(path).polygons.items() if polygons]
        _, values = _read_labels(path)
        return list(values)


def _reading(path: Path) -> AbstractContextManager[None]:
    return parsing(UnitError, f"Cannot read the annotations {path}", _KINDS)


def _distinct_classes(names: Collection[str]) -> list[str]:
    """Sort the names, and keep only the first spelling of each class."""
    _require_few(len(names))
    spellings: dict[str, str] = {}
    for name in sorted(names):
        spellings.setdefault(class_key(name), name)
    return list(spellings.values())


def _read_labels(path: Path) -> tuple[np.ndarray, dict[str, int]]:
    """Return the picture as one number a pixel, and each class's number.

    A class is called after its value or colour.
    """
    require_readable_suffix(path)
    if is_jpeg(path):
        raise ValueError("JPEG changes the values along every edge")
    if path.suffix.lower() not in _PICTURE_SUFFIXES:
        raise ValueError(f"we have no reader for {path.suffix or 'files without an extension'}")
    picture = read_picture(path)
    is_grey = (picture == picture[..., :1]).all()
    if is_grey:
        labels = picture[..., 0].astype(np.result_type(picture, np.uint8))
        style = "{:.10g}"
    else:
        red, green, blue = np.moveaxis(picture.astype(np.uint32), 2, 0)
        labels = red << 16 | green << 8 | blue
        style = "#{:06x}"
    values = np.unique(labels[labels != 0]).tolist()
    _require_few(len(values))
    return labels, {style.format(value): value for value in values}


def _require_few(count: int) -> None:
    if count > MAX_CLASSES:
        raise ValueError(f"it has {count:,} classes, and the limit is {MAX_CLASSES}")
