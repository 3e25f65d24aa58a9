"""Telling which bags and features of older releases can be kept.

This is the part of the migration that needs a bag or opens a slide, which `store/migration.py` cannot.
"""

from pathlib import Path
from typing import Any

from wsi_features.base.errors import UnitError
from wsi_features.slides.bags.dialects import Bag
from wsi_features.slides.lists.entry import Entry
from wsi_features.slides.readers import open_slide
from wsi_features.slides.readers.storage.names import DRAWING_SUFFIXES
from wsi_features.slides.tissue.tiling import Tiling
from wsi_features.store import migration
from wsi_features.store.feature_files import Header

# Edition 1 of our bags took QuPath's coordinates for level 0's, and some tiles' colours from their tags. Edition 2 did
# that for DICOM, and misread holes, cells and overlapping parts in drawings. Up to edition 3, in these formats, scenes
# ran together, 12 bits were dark, or a preview was read.
_MISREAD_SUFFIXES = (".czi", ".mrxs", ".scn", ".bif")


def contours_are_unedited(content: Any, contours_path: Path, bag: Bag | None, bag_path: Path) -> bool:
    """Whether contours without a valid seal are the first release's, and are still as it wrote them."""
    if not migration.are_unsealed_contours(content):
        return False
    if bag is None:
        return True
    if bag.edition > 1:
        return False
    # That release wrote the contours before the bag, so only later ones need the slow comparison.
    if contours_path.stat().st_mtime <= bag_path.stat().st_mtime:
        return True
    footprint = round(bag.read_size * (bag.downsample or 1))
    return migration.contours_fit_patches(content, bag.coords, footprint)


def has_misread_format(entry: Entry) -> bool:
    """Whether the slide is in one of the formats that were misread before edition 4."""
    return _suffix(entry) in _MISREAD_SUFFIXES


def bag_may_be_misplaced(bag: Bag, entry: Entry, mask: Path | None, tiling: Tiling) -> bool:
    """Whether a bag of an edition before 4 was made from a slide or a drawing that may have been misread."""
    if has_misread_format(entry) and _slide_was_misread(bag, entry):
        return True
    if bag.edition == 3:
        return False
    if not mask and (tiling.tissue or tiling.artefacts):
        return False  # it could not be made again without the model
    if any(path and path.suffix.lower() in DRAWING_SUFFIXES for path in (mask, entry.annotations)):
        return True
    with open_slide(entry.required_slide(), scene=0) as slide:
        return slide.info.recoloured or bool(mask and slide.info.bounds)


def features_were_misread(header: Header, bag: Bag, entry: Entry) -> bool:
    """Whether the features of a slide in a misread format show another picture than its file gives today."""
    suffix = _suffix(entry)
    has_corrected_colours = "colours" in header.source
    # A dark CZI may get the same patches again, so a new bag does not clear its features.
    if bag.edition >= 4 and (suffix != ".czi" or has_corrected_colours):
        return False
    try:
        with open_slide(entry.required_slide(), scene=bag.scene(entry.scene)) as slide:
            info = slide.info
    except UnitError:
        if suffix == ".mrxs":  # only its preview could be read then
            raise
        return False
    size = (header.attributes["level0_width"], header.attributes["level0_height"])
    return size != info.levels[0][:2] or (info.recoloured and not has_corrected_colours)


def _slide_was_misread(bag: Bag, entry: Entry) -> bool:
    assert entry.slide is not None
    with open_slide(entry.slide, scene=bag.scene(entry.scene)) as slide:
        sizes = [level[:2] for level in slide.info.levels]
        return slide.info.recoloured or bag.level_size not in sizes


def _suffix(entry: Entry) -> str:
    return entry.slide.suffix.lower() if entry.slide else ""
