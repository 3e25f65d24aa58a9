"""A sheet of each class's typical patches, by which a person can check a map or name its clusters."""

from contextlib import suppress

import numpy as np
from PIL import Image

from wsi_features.base.errors import WsiFeaturesError
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.features.maps.patch_map import PatchMap
from wsi_features.features.pictures import drawing
from wsi_features.features.slide import CohortSlide

_SLIDES, _ROWS_OF_A_SLIDE = 24, 256
_SHOWN, _SIDE, _GAP, _TITLE = 8, 160, 4, 28


def typical_patches(features: FeatureSet, patch_map: PatchMap) -> Image.Image | None:
    """Show the patches nearest to each class's mean, from as many slides as can be. Return None without any slide."""
    ids = features.slide_ids[:: len(features.slide_ids) // _SLIDES + 1]
    slides = [slide for name in ids if (slide := CohortSlide(features, name)).entry.tiles or _is_on_slide(slide)]
    samples = {slide: _spread(slide.file.count) for slide in slides if slide.file}
    if not samples:
        return None
    values = np.concatenate([slide.file.take(rows) for slide, rows in samples.items() if slide.file])
    patches = [(slide, row) for slide, rows in samples.items() for row in rows.tolist()]
    labels = np.array(patch_map.about["classes"])[patch_map.logits(values).argmax(axis=1)]
    sheet = Image.new("RGB", (_SHOWN * (_SIDE + _GAP), len(patch_map.classes) * (_SIDE + _TITLE)), "white")
    places: dict[CohortSlide, list[tuple[int, tuple[int, int]]]] = {}
    for number, name in enumerate(patch_map.classes):
        top, own = number * (_SIDE + _TITLE), np.flatnonzero(labels == name)
        drawing.write(sheet, (_GAP, top + _GAP), name)
        distances = np.square(values[own] - values[own].sum(axis=0) / max(len(own), 1)).sum(axis=1)
        for column, (slide, row) in enumerate(_from_each_slide([patches[index] for index in own[distances.argsort()]])):
            places.setdefault(slide, []).append((row, (column * (_SIDE + _GAP), top + _TITLE)))
    for slide, wanted in places.items():
        if slide.entry.tiles:
            with suppress(OSError, WsiFeaturesError):
                for row, corner in wanted:
                    sheet.paste(slide.tile(row).resize((_SIDE, _SIDE)), corner)
            continue
        with suppress(OSError, WsiFeaturesError), slide.open() as opened:
            for row, corner in wanted:
                side = slide.attributes["patch_size_level0"]
                sheet.paste(drawing.patch_picture(opened, slide.places[0][row], side, _SIDE), corner)
    return sheet


def _is_on_slide(slide: CohortSlide) -> bool:
    return bool(slide.entry.slide and slide.placed)


def _spread(count: int) -> np.ndarray:
    return np.arange(0, count, count // _ROWS_OF_A_SLIDE + 1)


def _from_each_slide(ranked: list[tuple[CohortSlide, int]]) -> list[tuple[CohortSlide, int]]:
    """Take each slide's best patch before any slide's second."""
    seen, turns = dict[CohortSlide, int](), []
    for slide, _ in ranked:
        seen[slide] = seen.get(slide, 0) + 1
        turns.append(seen[slide])
    return [ranked[index] for index in np.argsort(turns, kind="stable")[:_SHOWN]]
