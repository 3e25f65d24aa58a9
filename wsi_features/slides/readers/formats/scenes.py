"""The separate scans in one TIFF, as opposed to its pyramid's levels, its label and its overview."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import tifffile

from wsi_features.slides.readers.formats.stated_mpp import from_ome

NO_SCAN = re.compile(r"label|macro|overview|navigator|thumbnail|preview|mask|barcode", re.IGNORECASE)
_OVERVIEW_FACTOR = 8


@dataclass(frozen=True)
class Scene:
    series: Any
    levels: Sequence[Sequence[Any]]  # the pages of each
    pixels: ElementTree.Element | None  # OME's description

    @property
    def page(self) -> Any:
        return self.series.keyframe


def scenes_of(tiff: tifffile.TiffFile, *, largest_first: bool) -> list[Scene]:
    """List the scenes: the largest or else the file's first, and then the others in the file's order."""
    described = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels") if tiff.ome_metadata else []
    scenes = []
    for number, series in enumerate(tiff.series):
        pixels = described[number] if number < len(described) else None
        is_stack = tiff.is_ome or "Z" in series.axes or "T" in series.axes
        if len(series.pages) > 1 and series.keyframe.samplesperpixel >= 3 and not is_stack:  # pages of one size
            scenes += [Scene(series, [[page]], None) for page in series.pages]
        else:
            scenes.append(Scene(series, [level.pages for level in series.levels], pixels))
    main = max(scenes, key=lambda scene: scene.page.size) if largest_first else scenes[0]
    others = [scene for scene in scenes if scene is not main and _is_scan(scene, main)]
    return [main, *others]


def _is_scan(scene: Scene, main: Scene) -> bool:
    """Whether it is a scan of its own, and not a level, a label or an overview of the main one."""
    page = scene.page
    first = main.page
    if page.is_reduced or (page.dtype, page.samplesperpixel) != (first.dtype, first.samplesperpixel):
        return False
    if NO_SCAN.search(scene.series.name or "") and not NO_SCAN.search(main.series.name or ""):
        return False
    shrink = first.imagewidth / page.imagewidth
    same_shape = abs(first.imagelength / shrink - page.imagelength) <= 2 + 0.01 * page.imagelength
    mpp = from_ome(scene.pixels)
    main_mpp = from_ome(main.pixels)
    if mpp and main_mpp:
        coarser = mpp[0] / main_mpp[0]
        is_level = same_shape and shrink > 1.1 and abs(coarser / shrink - 1) < 0.05
        return coarser < _OVERVIEW_FACTOR and not is_level
    return page.is_tiled == first.is_tiled and not (same_shape and shrink > 1.4)
