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

_GAP = 12  # pixels, as are the next two
_LINE = 26
_BAR = 12
_LINE_LETTERS = 125
_TITLE_LETTERS = 72
_MOST_THREADS = 4
_FITTED = "The model was fitted to this patient, so this answer is no test of it."


def heatmap_path(root: Path, encoder: str, model: str, slide_id: str, is_answer: bool) -> Path:
    """Give a heatmap's path: in `heatmaps` for the answer, and in a folder below it for any other model."""
    folder = ModelFolder(root).heatmaps
    if not is_answer:
        folder = folder / encoder / model
    return folder / f"{slide_id}.png"


def _explain(study: Study, model: ModelPredictions, case: int, slide_id: str) -> Explanation | None:
    """Draw the maps, with the patches that have the most attention or, for a model without any, the most evidence."""
    arrays = explaining.patch_values(study, model, case, slide_id)
    layers = []
    if "attention" in arrays:
        layers.append(explaining.attention_layer(arrays))
    if "evidence" in arrays:
        layer = explaining.evidence_layer(study, arrays, evidence_column(study, model, case))
        if "attention" in arrays:
            layer = layer._replace(ranking=None)
        layers.append(layer)
    return explaining.explain(model, slide_id, layers)


def write_heatmaps(predictions: Predictions, emit: Emit) -> dict[str, Path]:
    """Draw each slide for each model of the image, and return the heatmaps of the answers."""
    study = predictions.study
    jobs = []
    for case, slide_ids in enumerate(study.cases.slides):
        answering = [model for model in predictions.models if np.isfinite(model.predictions[0, case]).all()]
        for model in answering:
            is_answer = model is answering[0]
            has_maps = model.bags or (is_answer and model.members)
            if not has_maps:
                continue
            for slide_id in slide_ids:
                path = heatmap_path(study.folder.root, model.encoder, model.model, slide_id, is_answer)
                jobs.append((model, case, slide_id, path))
    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
        paths = pool.map(lambda job: _write(study, *job), jobs)
        drawn = [path for path in stepping(emit, "Drawing heatmaps", paths, len(jobs)) if path]
    return {path.stem: path for path in drawn if path.parent == study.folder.heatmaps}


def caption_of(study: Study, model: ModelPredictions, case: int, slide_id: str) -> list[str]:
    whose = "" if study.cases.slides[case] == [slide_id] else f", for all slides of {study.cases.ids[case]}"
    what = "" if study.question.name.lower() == "label" else f" {study.question.name}"
    lines = [slide_id, f"Predicted{what}{whose}: {answer_in_words(study, model, case)}"]
    if model.is_unlike(case):
        lines.append(UNLIKE)
    if model.fitted is not None and model.fitted[case]:
        lines.append(_FITTED)
    used, whole = model.patches(case)
    if used < whole:
        lines.append("The maps show only that sample. Tissue without a colour was not looked at.")
    if model.members:
        lines.append(
            f"The answer is the mean of several models. The maps are those of {model.members[0].encoder} alone."
        )
    if "+" in model.model:
        lines.append("The maps show only what the image adds to the answer.")
    return lines


def _write(study: Study, model: ModelPredictions, case: int, slide_id: str, path: Path) -> Path | None:
    drawn_model = model.members[0] if model.members else model
    explanation = _explain(study, drawn_model, case, slide_id)
    if not explanation:
        return None
    lines = []
    for text in caption_of(study, model, case, slide_id):
        lines += textwrap.wrap(text, _LINE_LETTERS)
    sheet = _sheet(explanation, lines, f"{model.name}. {FOR_RESEARCH}")
    publish(path, lambda file: sheet.save(file, "PNG", compress_level=1))
    return path


def _sheet(explanation: Explanation, lines: list[str], footer: str) -> Image.Image:
    """Lay out, from the top: the lines, the maps side by side, the top patches, and the footer."""
    panels: list[tuple[scales.ColourScale | None, Image.Image]] = [
        (panel.layer.scale, panel.picture) for panel in explanation.panels
    ]
    patches = [patch for panel in explanation.panels for patch in panel.patches]
    if len(panels) < 2 and explanation.thumbnail:
        panels.insert(0, (None, explanation.thumbnail))
    tallest = max((picture.height for _, picture in panels), default=0)
    width = TOP_PATCHES * (PATCH_SIDE + _GAP) + _GAP
    height = (len(lines) + 4) * _LINE + tallest + 2 * _GAP
    if patches:
        height += PATCH_SIDE + _LINE
    sheet = Image.new("RGB", (width, height), "white")
    top = _GAP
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
    for number, patch in enumerate(patches):
        left = _GAP + number * (PATCH_SIDE + _GAP)
        sheet.paste(patch.picture, (left, top))
        drawing.write(sheet, (left, top + PATCH_SIDE + 2), patch.caption, 14)
    drawing.write(sheet, (_GAP, height - _LINE), footer, 13)
    return sheet


def _draw_bar(sheet: Image.Image, scale: scales.ColourScale, left: int, top: int) -> None:
    sheet.paste(Image.fromarray(scale.ramp[None]).resize((MAP_SIDE, _BAR)), (left, top))
    for share, anchor, text in zip((0, 0.5, 1), ("la", "ma", "ra"), scale.ticks, strict=True):
        drawing.write(sheet, (left + round(share * MAP_SIDE), top + _BAR + 2), text, 13, anchor)
