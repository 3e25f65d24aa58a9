"""A sheet of each class's typical patches, by which a person can check a map or name its clusters."""

from collections import Counter
from contextlib import suppress

import numpy as np
from PIL import Image

from wsi_features.base.errors import WsiFeaturesError
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.features.maps.patch_map import PatchMap
from wsi_features.features.pictures import drawing
from wsi_features.features.slide import CohortSlide

_SLIDES = 24
_ROWS_OF_A_SLIDE = 256
_SHOWN = 8
_SIDE = 160  # pixels, as are the next two
_GAP = 4
_TITLE = 28


def typical_patches(features: FeatureSet, patch_map: PatchMap) -> Image.Image | None:
    """Show the patches nearest to each class's mean, from as many slides as can be. Return None without any slide."""
    patches, values = _sampled_patches(features)
    if values is None:
        return None
    labels = np.array(patch_map.about["classes"])[patch_map.logits(values).argmax(axis=1)]
    sheet = Image.new("RGB", (_SHOWN * (_SIDE + _GAP), len(patch_map.classes) * (_SIDE + _TITLE)), "white")
    corners: dict[CohortSlide, dict[int, tuple[int, int]]] = {}  # on the sheet, by slide and row
    for number, name in enumerate(patch_map.classes):
        top = number * (_SIDE + _TITLE)
        drawing.write(sheet, (_GAP, top + _GAP), name)
        members = np.flatnonzero(labels == name)
        mean = values[members].sum(axis=0) / max(len(members), 1)
        distances = np.square(values[members] - mean).sum(axis=1)
        ranked = [patches[index] for index in members[distances.argsort()]]
        for column, (slide, row) in enumerate(_from_each_slide(ranked)):
            corners.setdefault(slide, {})[row] = (column * (_SIDE + _GAP), top + _TITLE)
    for slide, by_row in corners.items():
        with suppress(OSError, WsiFeaturesError):
            _paste_patches(sheet, slide, by_row)
    return sheet


def _sampled_patches(features: FeatureSet) -> tuple[list[tuple[CohortSlide, int]], np.ndarray | None]:
    """Take evenly spaced patches of evenly spaced slides. Return each one's slide and row, and their features."""
    patches = []
    blocks = []
    slide_step = len(features.slide_ids) // _SLIDES + 1
    for slide_id in features.slide_ids[::slide_step]:
        slide = CohortSlide(features, slide_id)
        has_pixels = slide.entry.tiles or (slide.entry.slide and slide.placed)
        if not has_pixels or not slide.file:
            continue
        row_step = slide.file.count // _ROWS_OF_A_SLIDE + 1
        rows = np.arange(0, slide.file.count, row_step)
        patches += [(slide, row) for row in rows.tolist()]
        blocks.append(slide.file.take(rows))
    if not blocks:
        return [], None
    return patches, np.concatenate(blocks)


def _paste_patches(sheet: Image.Image, slide: CohortSlide, corners: dict[int, tuple[int, int]]) -> None:
    if slide.entry.tiles:
        for row, corner in corners.items():
            sheet.paste(slide.tile(row).resize((_SIDE, _SIDE)), corner)
        return
    with slide.open() as opened:
        side = slide.attributes["patch_size_level0"]
        for row, corner in corners.items():
            sheet.paste(drawing.patch_picture(opened, slide.places[0][row], side, _SIDE), corner)


def _from_each_slide(ranked: list[tuple[CohortSlide, int]]) -> list[tuple[CohortSlide, int]]:
    """Take each slide's best patch before any slide's second."""
    seen: Counter[CohortSlide] = Counter()
    ranks_in_slide = []
    for slide, _ in ranked:
        seen[slide] += 1
        ranks_in_slide.append(seen[slide])
    return [ranked[index] for index in np.argsort(ranks_in_slide, kind="stable")[:_SHOWN]]
