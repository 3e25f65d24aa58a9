"""A picture for each predicted slide: where the model looked, what spoke for its answer, and the top patches."""

import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from wsi_features.base.cores import usable_cores
from wsi_features.engine.events import Emit, stepping
from wsi_features.features.pictures import drawing, scales
from wsi_features.pages.results import explaining
from wsi_features.pages.results.answers import FOR_RESEARCH, UNLIKE, answer_in_words, evidence_column
from wsi_features.pages.results.explaining import MAP_SIDE, PATCH_SIDE, TOP_PATCHES, Explanation
from wsi_features.store.files import publish
from wsi_features.training.model_folder import ModelFolder
from wsi_features.training.predictions import ModelPredictions, Predictions
from wsi_features.training.study import Study

_GAP, _LINE, _BAR = 12, 26, 12
_LINE_LETTERS = 125
_TITLE_LETTERS = 72
_MOST_THREADS = 4
_FITTED = "The model was fitted to this patient, so this answer is no test of it."


def heatmap_path(root: Path, encoder: str, model: str, slide_id: str, is_answer: bool) -> Path:
    """The heatmap of the answer lies in `heatmaps`, and those of the other models in folders below it."""
    folder = ModelFolder(root).heatmaps
    return (folder if is_answer else folder / encoder / model) / f"{slide_id}.png"


def _explain(study: Study, model: ModelPredictions, bag: int, slide_id: str) -> Explanation | None:
    """The top patches are those with the most attention or, for a model without any, the most evidence."""
    arrays = explaining.patch_values(study, model, bag, slide_id)
    layers = [explaining.attention_layer(arrays)] if "attention" in arrays else []
    if "evidence" in arrays:
        layer = explaining.evidence_layer(study, arrays, evidence_column(study, model, bag))
        layers.append(layer._replace(ranking=None) if layers else layer)
    return explaining.explain(model, slide_id, layers)


def write_heatmaps(predictions: Predictions, emit: Emit) -> dict[str, Path]:
    """Draw each slide for each model of the image, and return the heatmaps of the answers."""
    study = predictions.study
    drawings = []
    for bag, slide_ids in enumerate(study.cases.slides):
        answering = [model for model in predictions.models if np.isfinite(model.predictions[0, bag]).all()]
        for model in (model for model in answering if model.bags or (model is answering[0] and model.members)):
            for slide_id in slide_ids:
                path = heatmap_path(study.folder.root, model.encoder, model.model, slide_id, model is answering[0])
                drawings.append((model, bag, slide_id, path))
    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
        paths = pool.map(lambda drawing: _write(study, *drawing), drawings)
        drawn = [path for path in stepping(emit, "Drawing heatmaps", paths, len(drawings)) if path]
    return {path.stem: path for path in drawn if path.parent == study.folder.heatmaps}


def caption_of(study: Study, model: ModelPredictions, bag: int, slide_id: str) -> list[str]:
    whose = "" if study.cases.slides[bag] == [slide_id] else f", for all slides of {study.cases.ids[bag]}"
    what = "" if study.question.name.lower() == "label" else f" {study.question.name}"
    lines = [slide_id, f"Predicted{what}{whose}: {answer_in_words(study, model, bag)}"]
    if model.is_unlike(bag):
        lines.append(UNLIKE)
    if model.fitted is not None and model.fitted[bag]:
        lines.append(_FITTED)
    used, whole = model.patches(bag)
    if used < whole:
        lines.append("The maps show only that sample. Tissue without a colour was not looked at.")
    if model.members:
        lines.append(
            f"The answer is the mean of several models. The maps are those of {model.members[0].encoder} alone."
        )
    if "+" in model.model:
        lines.append("The maps show only what the image adds to the answer.")
    return lines


def _write(study: Study, model: ModelPredictions, bag: int, slide_id: str, path: Path) -> Path | None:
    drawn = model.members[0] if model.members else model
    if not (found := _explain(study, drawn, bag, slide_id)):
        return None
    lines = [line for text in caption_of(study, model, bag, slide_id) for line in textwrap.wrap(text, _LINE_LETTERS)]
    sheet = _sheet(found, lines, f"{model.name}. {FOR_RESEARCH}")
    publish(path, lambda file: sheet.save(file, "PNG", compress_level=1))
    return path


def _sheet(found: Explanation, lines: list[str], footer: str) -> Image.Image:
    panels: list[tuple[scales.ColourScale | None, Image.Image]] = [
        (item.layer.scale, item.picture) for item in found.panels
    ]
    patches = [patch for panel in found.panels for patch in panel.patches]
    if len(panels) < 2 and found.thumbnail:
        panels.insert(0, (None, found.thumbnail))
    tallest = max((picture.height for _, picture in panels), default=0)
    width = TOP_PATCHES * (PATCH_SIDE + _GAP) + _GAP
    height = (len(lines) + 4) * _LINE + tallest + (PATCH_SIDE + _LINE) * bool(patches) + 2 * _GAP
    sheet, top = Image.new("RGB", (width, height), "white"), _GAP
    for line in lines:
        drawing.write(sheet, (_GAP, top), line, 18)
        top += _LINE
    for number, (scale, picture) in enumerate(panels):
        left = _GAP + number * (width // 2)
        sheet.paste(picture, (left, top + _LINE))
        if scale:
            drawing.write(sheet, (left, top + 4), textwrap.shorten(scale.title, _TITLE_LETTERS))
            _draw_bar(sheet, scale, left, top + _LINE + tallest + 4)
    top += 3 * _LINE + tallest
    for number, (_, caption, picture) in enumerate(patches):
        sheet.paste(picture, (left := _GAP + number * (PATCH_SIDE + _GAP), top))
        drawing.write(sheet, (left, top + PATCH_SIDE + 2), caption, 14)
    drawing.write(sheet, (_GAP, height - _LINE), footer, 13)
    return sheet


def _draw_bar(sheet: Image.Image, scale: scales.ColourScale, left: int, top: int) -> None:
    sheet.paste(Image.fromarray(scale.ramp[None]).resize((MAP_SIDE, _BAR)), (left, top))
    for share, anchor, text in zip((0, 0.5, 1), ("la", "ma", "ra"), scale.ticks, strict=True):
        drawing.write(sheet, (left + round(share * MAP_SIDE), top + _BAR + 2), text, 13, anchor)
