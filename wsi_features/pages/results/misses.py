"""The worst misses of a model, with their pictures."""

import shlex
from collections.abc import Sequence
from statistics import mode
from typing import Any

from wsi_features.evaluation.curves import Miss, misses
from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.scored import ModelResult
from wsi_features.features.feature_file import NO_PLACE
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.pages.rendering import data_address, scale_for_page
from wsi_features.pages.results import explaining
from wsi_features.pages.results.explaining import Panel, RankedLayer
from wsi_features.pages.results.paths import way_to_features
from wsi_features.training.predictions import ModelPredictions
from wsi_features.training.study import Study
from wsi_features.vectors.attention import Attention

_NOWHERE = (NO_PLACE, NO_PLACE)


def misses_of(result: Evaluation, model: ModelResult) -> list[dict[str, Any]]:
    """Describe the cases that were predicted worst. Those whose features this run has read get pictures."""
    return [
        {
            "name": miss.name,
            "words": f"{miss.truth}, and the answer was {miss.answer}.",
            "slides": _pictures(result, model, miss),
        }
        for miss in misses(result.scored, model)
    ]


def image_model(result: Evaluation, model: ModelResult) -> ModelPredictions | None:
    """Find the model whose maps explain this one: itself, or the one that it adds covariates to."""
    image_name, _, _ = model.model.partition("+")
    sources = result.predictions.models if result.predictions else []
    for source in sources:
        if source.encoder == model.encoder and source.model == image_name:
            return source
    return result.source(model)


def viewer_arguments(
    study: Study, features: FeatureSet, slide_id: str, corner: Sequence[int] = _NOWHERE
) -> dict[str, Any]:
    """Give what the page needs for the command that opens the viewer at a slide, or at one of its patches."""
    return {
        "id": slide_id,
        "features": way_to_features(study.folder.root, features.out.root, is_grid=bool(features.grid)),
        "at": _at(slide_id, corner),
    }


def _at(slide_id: str, corner: Sequence[int]) -> str:
    """Write the viewer's option that opens it at a patch, or at the slide if the patch has no position."""
    x, y = corner
    place = slide_id if (x, y) == _NOWHERE else f"{slide_id}@{x},{y}"
    return shlex.quote(f"--at={place}")


def _pictures(result: Evaluation, model: ModelResult, miss: Miss) -> list[dict[str, Any]]:
    study = result.study
    source = image_model(result, model)
    if not (study and source and source.bags and miss.name in study.cases.ids):
        return []
    case = study.cases.ids.index(miss.name)
    features = source.bags.features
    slides = []
    for slide_id in study.cases.slides[case]:
        arrays = explaining.patch_values(study, source, case, slide_id)
        layers = []
        if "evidence" in arrays:
            layers += _evidence_layers(study, arrays, _roles(result, model, miss))
        if "attention" in arrays:
            layers.append(explaining.attention_layer(arrays))
        explanation = explaining.explain(source, slide_id, layers)
        if not explanation:
            continue
        slide = viewer_arguments(study, features, slide_id)
        slide["thumbnail"] = data_address(explanation.thumbnail) if explanation.thumbnail else None
        slide["panels"] = [_for_page(panel, slide_id) for panel in explanation.panels]
        slides.append(slide)
    return slides


def _roles(result: Evaluation, model: ModelResult, miss: Miss) -> dict[str, str]:
    """Name the true class, and the one that was most often called instead."""
    target = result.target
    if not target.classes:
        return {}
    truth = target.values[miss.case]
    called = mode(call for call in model.calls[:, miss.case].tolist() if call != truth)
    return {target.classes[truth]: "the true class", target.classes[called]: "the wrong answer"}


def _evidence_layers(study: Study, arrays: Attention, roles: dict[str, str]) -> list[RankedLayer]:
    classes = study.target.classes
    if not classes:
        layer = explaining.evidence_layer(study, arrays, 0)
        amount = explaining.amount_of(study)
        return [
            layer._replace(title=f"The best patches for a higher {amount}"),
            layer._replace(title=f"The best patches for a lower {amount}", ranking=-layer.values),
        ]
    layers = []
    for name, role in roles.items():
        if name in classes:  # a new cohort may have a class that the model has not learned
            layer = explaining.evidence_layer(study, arrays, classes.index(name))
            layers.append(layer._replace(title=f"The best patches for {name}, {role}"))
    return layers


def _for_page(panel: Panel, slide_id: str) -> dict[str, Any]:
    patches = [
        {
            "at": _at(slide_id, corner),
            "caption": caption,
            "address": data_address(picture),
        }
        for corner, caption, picture in panel.patches
    ]
    return {
        "title": panel.layer.title,
        "map": scale_for_page(panel.layer.scale) | {"address": data_address(panel.picture)},
        "patches": patches,
    }
