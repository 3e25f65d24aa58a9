"""The worst misses of a model, with their pictures."""

import shlex
from typing import Any

from wsi_features.evaluation.curves import misses
from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.scored import ModelResult
from wsi_features.pages.rendering import data_address, scale_for_page
from wsi_features.pages.results.heatmaps import explain
from wsi_features.training.models import model_called
from wsi_features.training.predictions import Arm
from wsi_features.training.study import Study


def misses_of(result: Evaluation, arm: ModelResult) -> list[dict[str, Any]]:
    """Describe the cases that were predicted worst. Those whose features this run has read get pictures."""
    study = result.study
    source = result.source(arm)
    described = []
    for miss in misses(result.scored, arm):
        slides = []
        if study and source and miss.name in study.cases.ids:
            slides = _pictures(study, source, study.cases.ids.index(miss.name))
        words = f"{miss.truth}, and the answer was {miss.answer}."
        described.append({"name": miss.name, "words": words, "slides": slides})
    return described


def _pictures(study: Study, arm: Arm, bag: int) -> list[dict[str, Any]]:
    if not arm.bags or not model_called(arm.model).uses_patches:
        return []
    found = filter(None, (explain(study, arm, bag, slide_id) for slide_id in study.cases.slides[bag]))
    view = [
        "wsi-features",
        "view",
        str(arm.bags.features.out.root.absolute()),
        f"--model={study.folder.root.absolute()}",
    ]
    return [
        {
            "id": slide.slide_id,
            "command": shlex.join([*view, f"--at={slide.slide_id}"]),
            "thumbnail": slide.thumbnail and data_address(slide.thumbnail),
            "maps": [{**scale_for_page(scale), "address": data_address(picture)} for scale, picture in slide.maps],
            "patches": [
                {
                    "command": shlex.join([*view, f"--at={slide.slide_id}@{x},{y}"]),
                    "caption": caption,
                    "address": data_address(picture),
                }
                for (x, y), caption, picture in slide.patches
            ],
        }
        for slide in found
    ]
