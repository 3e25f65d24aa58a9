"""Regions with classes, which choose among the tissue and label its patches."""

import unicodedata
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely

from wsi_features.base.errors import UnitError, parsing
from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.tissue.drawings import SUFFIXES, Warn, read_drawing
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
    classes: list[str]
    union: Callable[[list[str]], Region]  # of some of its own classes
    without_area: Collection[str] = ()  # the classes that were drawn only as lines or points

    def region(self, names: Iterable[str]) -> Region:
        wanted = set(map(class_key, names))
        return self.union([name for name in self.classes if class_key(name) in wanted])


NO_ANNOTATIONS = Annotations([], lambda _: PolygonRegion(shapely.Polygon()))


def class_key(name: str) -> str:
    """Make a class's key, in which letter case, spacing and the way an accent is stored do not count."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def read_annotations(path: Path, info: SlideInfo, warn: Warn, core: str | None = None) -> Annotations:
    with _reading(path):
        if path.suffix.lower() in SUFFIXES:
            drawing = read_drawing(path)
            if core or len(drawing.cores) > MAX_CLASSES:
                drawing = replace(drawing, from_bounds=drawing.counts_from_bounds(info)).without_cores(core)
            if not core and len(drawing.cores) > 1:
                warn(f"{path.name} holds {len(drawing.cores):,} cores, and the row names none in a core column.")
            shapes = drawing.placed(info, warn)
            if not shapes and not core:
                warn(f"Its annotations, {path.name}, hold no area.")
            keys = set(map(class_key, shapes))
            return Annotations(
                _each_once(shapes),
                lambda names: PolygonRegion(joined(_of_classes(shapes, names))),
                [name for name in drawing.polygons if class_key(name) not in keys],
            )
        labels, values = _read_labels(path)
        extent = extent_of(labels, info)
        return Annotations(
            list(values), lambda names: laid_on(np.isin(labels, [values[name] for name in names]), extent)
        )


def classes_in(path: Path) -> list[str]:
    with _reading(path):
        if path.suffix.lower() in SUFFIXES:
            return [name for name, polygons in read_drawing(path).polygons.items() if polygons]
        return list(_read_labels(path)[1])


def _reading(path: Path) -> AbstractContextManager[None]:
    return parsing(UnitError, f"Cannot read the annotations {path}", _KINDS)


def _of_classes(shapes: dict[str, object], names: list[str]) -> list[object]:
    return [shape for name, shape in shapes.items() if class_key(name) in map(class_key, names)]


def _each_once(names: Collection[str]) -> list[str]:
    _require_few(len(names))
    return sorted({class_key(name): name for name in sorted(names, reverse=True)}.values())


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
    if (picture == picture[..., :1]).all():
        labels, style = picture[..., 0].astype(np.result_type(picture, np.uint8)), "{:.10g}"
    else:
        red, green, blue = np.moveaxis(picture.astype(np.uint32), 2, 0)
        labels, style = red << 16 | green << 8 | blue, "#{:06x}"
    values = np.unique(labels[labels != 0]).tolist()
    _require_few(len(values))
    return labels, {style.format(value): value for value in values}


def _require_few(count: int) -> None:
    if count > MAX_CLASSES:
        raise ValueError(f"it has {count:,} classes, and the limit is {MAX_CLASSES}")
