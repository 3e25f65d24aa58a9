"""The cores of a tissue microarray: telling them by name, and the tissue within one."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from wsi_features.base.errors import UnitError, Warn, parsing
from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.tissue.drawings import read_drawing
from wsi_features.slides.tissue.regions import Overlap, PolygonRegion, joined
from wsi_features.slides.tissue.search import FoundTissue

_MENTIONS_CORES = re.compile(rb"isMissing|tmaCore|tma_core|TMACore")


def cores_called(text: str, names: Collection[str]) -> list[str]:
    """Find the cores that a text names, or else ends in. `A-1`, `a1` and `A01` are one name."""
    words = _words(text)
    words_of = {name: _words(name) for name in names}
    at_end = [name for name, ending in words_of.items() if ending and words[-len(ending) :] == ending]
    if not at_end:
        return []
    exact = [name for name in at_end if words_of[name] == words]
    if exact:
        return exact
    earlier = [_words(part) for part in re.split(r"[,;/+&]| and ", text)[:-1]]  # a text may list several
    return [name for name in names if name in at_end or words_of[name] in earlier]


def count_cores(path: Path) -> int:
    """Count the cores in an export from QuPath. Other files are not parsed, and tiling names an unreadable one."""
    with suppress(UnitError), parsing(UnitError, "", ""):
        if path.suffix.lower() in (".geojson", ".json") and _MENTIONS_CORES.search(path.read_bytes()):
            return len(read_drawing(path).cores)
    return 0


def within_core(tissue: FoundTissue, path: Path, name: str, info: SlideInfo, warn: Warn) -> FoundTissue:
    """Keep the part of a slide's tissue that lies in one core."""
    with parsing(UnitError, f"Cannot read the core {name} from {path}", "Correct it, and run extract with the list."):
        drawing = read_drawing(path)
        cores = [core for core in drawing.cores or drawing.numbered if core.name == name]
        if not cores:
            raise ValueError("it has no such core")
        if any(core.is_missing for core in cores):
            why_empty = f"Its core, {name}, is marked as missing in {path.name}."
            return replace(tissue, region=PolygonRegion(joined([])), why_empty=why_empty)
        # All of the shapes together tell where the file counts from.
        drawing = replace(drawing, from_bounds=drawing.counts_from_bounds(info))
        polygons = {name: [polygon for core in cores for polygon in core.polygons]}
        if drawing.cut_out in drawing.polygons:
            polygons[drawing.cut_out] = drawing.polygons[drawing.cut_out]
        outline = replace(drawing, polygons=polygons).placed(info, warn).get(name, joined([]))
    return replace(tissue, region=Overlap(tissue.region, PolygonRegion(outline), inside=True), sharpness={})


def _words(text: str) -> list[str]:
    return [word.lstrip("0") for word in re.findall(r"\d+|[^\W\d_]+", text.casefold())]
