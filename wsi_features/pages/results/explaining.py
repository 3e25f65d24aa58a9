"""What a model made of one slide: maps of its attention and evidence, with the best patches marked on them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from wsi_features.base.errors import WsiFeaturesError
from wsi_features.features.pictures import drawing, scales
from wsi_features.features.slide import CohortSlide
from wsi_features.training.models import linear
from wsi_features.training.models.calibration import as_evidence
from wsi_features.training.predictions import ModelPredictions
from wsi_features.training.study import Study
from wsi_features.vectors.attention import Attention, read_attention

MAP_SIDE = 640
PATCH_SIDE = 208
TOP_PATCHES = 6
_OPACITY = 0.7
_SMALLEST_MARK = 10
_NUMBER_SIDE = 24


class RankedLayer(NamedTuple):
    """A value for each patch, to draw over the slide. Those with the highest `ranking` are marked, and cut out."""

    scale: scales.ColourScale
    values: np.ndarray
    title: str = ""  # of those patches
    ranking: np.ndarray | None = None
    caption: str = ""  # a format for a patch's value in the ranking


class Patch(NamedTuple):
    corner: tuple[int, int]
    caption: str
    picture: Image.Image


class Panel(NamedTuple):
    layer: RankedLayer
    picture: Image.Image
    patches: list[Patch]  # none if the slide cannot be read


@dataclass
class Explanation:
    slide_id: str
    thumbnail: Image.Image | None = None
    panels: list[Panel] = field(default_factory=list)


def patch_values(study: Study, model: ModelPredictions, case: int, slide_id: str) -> Attention:
    """Find the model's attention and evidence. One that adds covariates has those of its model of the image."""
    assert model.bags
    if model.record["settings"].get("vectors"):  # it has none, and the encoder's are another model's
        return {}
    image_name, _, _ = model.model.partition("+")
    if study.folds and image_name == linear.Linear.name:
        return _linear_evidence(study, model, case, slide_id)
    label = model.bags.features.label
    path = study.folder.attention(label, slide_id, image_name)
    if not path.exists():
        path = study.folder.attention(label, slide_id)
    return read_attention(path, study.folder.root, slide_id, model.bags.files[slide_id]) or {}


def _linear_evidence(study: Study, model: ModelPredictions, case: int, slide_id: str) -> Attention:
    """Apply to each patch the folds that answered for the patient. A training stores no evidence of a linear model."""
    assert model.bags
    folds = range(model.record["fold_count"]) if study.is_fixed_split else [int(study.fold_numbers[0, case])]
    states = []
    for fold in folds:
        path = study.folder.fold(model.encoder, model.model, fold)
        state = study.folder.finished_fold(path, model.record["stamp"])
        if not state:
            return {}
        states.append(state)
    blocks = []
    for rows in model.bags.files[slide_id].blocks():
        by_fold = [as_evidence(linear.apply_to(state, rows), state, study.target) for state in states]
        blocks.append(np.mean(by_fold, axis=0))
    return {"evidence": np.concatenate(blocks)}


def attention_layer(arrays: Attention) -> RankedLayer:
    title = "The patches with the most attention"
    return RankedLayer(
        scales.ATTENTION, scales.doublings(arrays), title, arrays["attention"], "{:.1%} of the attention"
    )


def evidence_layer(study: Study, arrays: Attention, column: int) -> RankedLayer:
    """Rank the patches by their evidence for a class, or for a higher number.

    Of two classes the map is always that of the positive one, so that a colour means the same on every slide.
    """
    target = study.target
    evidence = arrays["evidence"]
    drawn = target.positive if target.is_binary else column
    if target.classes:
        scale = scales.evidence(target.classes[drawn], is_class=True)
    else:
        scale = scales.evidence(f"a higher {amount_of(study)}", is_class=False)
    return RankedLayer(scale, evidence[:, drawn], "", evidence[:, column], "evidence {:+.1f}")


def amount_of(study: Study) -> str:
    """Name what a model without classes predicts."""
    return "risk" if study.target.task == "survival" else study.question.name


def explain(model: ModelPredictions, slide_id: str, layers: Sequence[RankedLayer]) -> Explanation | None:
    """Draw a slide's maps, and cut out their best patches. Return None if neither can be had."""
    assert model.bags
    slide = CohortSlide(model.bags.features, slide_id, model.bags.files[slide_id])
    if slide.placed is None and not slide.entry.tiles:
        return None
    best_by_layer = [_best_rows(layer) for layer in layers]
    shown_rows = sorted({row for rows in best_by_layer for row in rows})
    thumbnail, pictures = _read_pictures(slide, shown_rows)
    explanation = Explanation(slide_id, thumbnail)
    for layer, rows in zip(layers, best_by_layer, strict=True):
        picture = _draw_map(slide, thumbnail, layer, rows)
        patches = []
        for number, row in enumerate(rows, 1):
            if row in pictures and layer.ranking is not None:
                x, y = slide.places[0][row].tolist()
                caption = layer.caption.format(layer.ranking[row])
                patches.append(Patch((x, y), f"{number}: {caption}", pictures[row]))
        explanation.panels.append(Panel(layer, picture, patches))
    return explanation


def _read_pictures(slide: CohortSlide, rows: list[int]) -> tuple[Image.Image | None, dict[int, Image.Image]]:
    """Read the slide's thumbnail and the patches in those rows, as far as the slide can be read."""
    thumbnail = None
    pictures = {}
    with suppress(OSError, WsiFeaturesError):
        if slide.entry.tiles:
            pictures = {row: slide.tile(row).resize((PATCH_SIDE, PATCH_SIDE)) for row in rows}
        elif slide.placed:
            with slide.open() as opened:
                slide.fit_to(opened)
                thumbnail = drawing.thumbnail_of(opened, MAP_SIDE)
                for row in rows:
                    corner = slide.placed.coords[row]
                    pictures[row] = drawing.patch_picture(opened, corner, slide.placed.side, PATCH_SIDE)
    return thumbnail, pictures


def _draw_map(slide: CohortSlide, thumbnail: Image.Image | None, layer: RankedLayer, marked: list[int]) -> Image.Image:
    if not slide.placed:
        notice = Image.new("RGB", (MAP_SIDE, 2 * _NUMBER_SIDE), "white")
        drawing.write(notice, (0, _NUMBER_SIDE // 2), "There is no map: the tiles' names give no positions.")
        return notice
    colours = layer.scale.colours(layer.values)
    picture = drawing.painted(thumbnail, slide.placed, colours, _OPACITY, MAP_SIDE)
    _mark(picture, slide.placed, marked)
    return picture


def _best_rows(layer: RankedLayer) -> list[int]:
    if layer.ranking is None:
        return []
    return np.argsort(-layer.ranking, kind="stable")[:TOP_PATCHES].tolist()


def _mark(picture: Image.Image, placed: drawing.Placed, rows: list[int]) -> None:
    """Frame and number those patches. The best is drawn last, so that none hides it."""
    pen = ImageDraw.Draw(picture)
    zoom = picture.width / placed.extent[0]
    half = max(placed.side * zoom, _SMALLEST_MARK) / 2
    for number, row in reversed(list(enumerate(rows, 1))):
        x, y = ((placed.coords[row] + placed.side / 2) * zoom).tolist()
        frame = (x - half, y - half, x + half, y + half)
        pen.rectangle(frame, outline="white", width=4)
        pen.rectangle(frame, outline="black", width=2)
        shift = _NUMBER_SIDE if half < _NUMBER_SIDE else 0  # a number would cover a small patch
        left = round(np.clip(x - half - shift, 0, max(picture.width - _NUMBER_SIDE, 0)))
        top = round(np.clip(y - half - shift, 0, max(picture.height - _NUMBER_SIDE, 0)))
        pen.rectangle((left, top, left + _NUMBER_SIDE, top + _NUMBER_SIDE), "white", "black")
        drawing.write(picture, (left + _NUMBER_SIDE // 2, top + _NUMBER_SIDE // 2), str(number), 20, "mm")
