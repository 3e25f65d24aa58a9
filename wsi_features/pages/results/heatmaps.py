"""A picture for each predicted slide: where the model looked, what spoke for its answer, and the top patches."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from wsi_features.cohort.attention import read_attention
from wsi_features.cohort.pictures import drawing, scales
from wsi_features.cohort.slide import CohortSlide
from wsi_features.cores import usable_cores
from wsi_features.engine.events import Emit, stepping
from wsi_features.errors import WsiFeaturesError
from wsi_features.pages.results.answers import FOR_RESEARCH, UNLIKE, answer_in_words, evidence_column
from wsi_features.store.files import publish
from wsi_features.training.models import model_called
from wsi_features.training.predictions import Arm, Predictions
from wsi_features.training.study import Study

_SIDE, _PATCH_SIDE, _TOP_PATCHES = 640, 208, 6
_GAP, _LINE, _BAR = 12, 26, 12
_MOST_THREADS = 4


@dataclass
class Explanation:
    """What a model made of one slide."""

    slide_id: str
    thumbnail: Image.Image | None = None
    maps: list[tuple[scales.Scale, Image.Image]] = field(default_factory=list)
    patches: list[tuple[tuple[int, int], str, Image.Image]] = field(default_factory=list)  # with a corner and a caption


def explained_arms(predictions: Predictions) -> list[Arm]:
    """Choose for each encoder the model whose patches' values are stored: attention if there is one, else linear."""
    arms = [arm for arm in predictions.arms if arm.bags and "+" not in arm.model]
    by_encoder = {arm.encoder: arm for arm in sorted(arms, key=lambda arm: model_called(arm.model).uses_patches)}
    return list(by_encoder.values())


def explain(study: Study, arm: Arm, bag: int, slide_id: str) -> Explanation | None:
    """Draw a slide's maps, and cut out its top patches. Return None if nothing says where its patches lie."""
    assert arm.bags
    features, file = arm.bags.features, arm.bags.files[slide_id]
    slide, result = CohortSlide(features, slide_id, file), Explanation(slide_id)
    if slide.placed is None:
        return None
    arrays = read_attention(study.folder.attention(features.label, slide_id), study.folder.root, slide_id, file) or {}
    layers, ranking, captions = [], np.empty(0), list[str]()
    if "evidence" in arrays:
        column, words = evidence_column(study, arm, bag)
        ranking = arrays["evidence"][:, column]
        layers.append((scales.evidence(words, is_class=bool(study.target.classes)), ranking))
        captions = [f"evidence {value:+.1f}" for value in ranking]
    if "attention" in arrays:
        ranking = arrays["attention"]
        layers.insert(0, (scales.ATTENTION, scales.doublings(arrays)))
        captions = [f"{value:.1%} of the attention" for value in ranking]
    with suppress(OSError, WsiFeaturesError), slide.open() as opened:
        slide.fit_to(opened)
        result.thumbnail = drawing.thumbnail_of(opened, _SIDE)
        for row in np.argsort(-ranking, kind="stable")[:_TOP_PATCHES].tolist():
            x, y = slide.placed.coords[row].tolist()
            picture = drawing.patch_picture(opened, (x, y), slide.placed.side, _PATCH_SIDE)
            result.patches.append(((x, y), captions[row], picture))
    for scale, values in layers:
        result.maps.append((scale, drawing.painted(result.thumbnail, slide.placed, scale.colours(values), 0.7, _SIDE)))
    return result


def write_heatmaps(predictions: Predictions, emit: Emit) -> dict[str, Path]:
    """Write `heatmaps/<id>.png` for the first encoder, and `heatmaps/<encoder>/<id>.png` for each other."""
    written: dict[str, Path] = {}
    study = predictions.study
    slides = [(bag, slide_id) for bag, own in enumerate(study.cases.slides) for slide_id in own]
    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
        for number, arm in enumerate(explained_arms(predictions)):
            folder = study.folder.heatmaps / (arm.encoder if number else "")
            paths = pool.map(partial(_write, study, arm, folder), *zip(*slides, strict=True))
            drawn = {path.stem: path for path in stepping(emit, "Drawing heatmaps", paths, len(slides)) if path}
            written = written or drawn
    return written


def _write(study: Study, arm: Arm, folder: Path, bag: int, slide_id: str) -> Path | None:
    if not (found := explain(study, arm, bag, slide_id)):
        return None
    whose = "" if study.cases.slides[bag] == [slide_id] else f", for all slides of {study.cases.ids[bag]}"
    lines = [slide_id, f"{study.question.name}{whose}: {answer_in_words(study, arm, bag)}"]
    if arm.is_unlike(bag):
        lines.append(UNLIKE)
    sheet = _sheet(found, lines, f"{arm.name}. {FOR_RESEARCH}")
    publish(path := folder / f"{slide_id}.png", lambda file: sheet.save(file, "PNG", compress_level=1))
    return path


def _sheet(found: Explanation, lines: list[str], footer: str) -> Image.Image:
    panels: list[tuple[scales.Scale | None, Image.Image]] = list(found.maps)
    if len(panels) < 2 and found.thumbnail:
        panels.insert(0, (None, found.thumbnail))
    tallest = max((picture.height for _, picture in panels), default=0)
    width = _TOP_PATCHES * (_PATCH_SIDE + _GAP) + _GAP
    height = (len(lines) + 4) * _LINE + tallest + (_PATCH_SIDE + _LINE) * bool(found.patches) + 2 * _GAP
    sheet, top = Image.new("RGB", (width, height), "white"), _GAP
    for line in lines:
        drawing.write(sheet, (_GAP, top), line, 18)
        top += _LINE
    for number, (scale, picture) in enumerate(panels):
        left = _GAP + number * (width // 2)
        sheet.paste(picture, (left, top + _LINE))
        if scale:
            drawing.write(sheet, (left, top + 4), scale.title)
            _draw_bar(sheet, scale, left, top + _LINE + tallest + 4)
    top += 3 * _LINE + tallest
    for number, (_, caption, picture) in enumerate(found.patches):
        sheet.paste(picture, (left := _GAP + number * (_PATCH_SIDE + _GAP), top))
        drawing.write(sheet, (left, top + _PATCH_SIDE + 2), caption, 14)
    drawing.write(sheet, (_GAP, height - _LINE), footer, 13)
    return sheet


def _draw_bar(sheet: Image.Image, scale: scales.Scale, left: int, top: int) -> None:
    sheet.paste(Image.fromarray(scale.ramp[None]).resize((_SIDE, _BAR)), (left, top))
    for share, anchor, text in zip((0, 0.5, 1), ("la", "ma", "ra"), scale.ticks, strict=True):
        drawing.write(sheet, (left + round(share * _SIDE), top + _BAR + 2), text, 13, anchor)
