"""The worst misses of a model, with their pictures."""

import shlex
from typing import Any

import numpy as np

from wsi_features.cohort.pictures import drawing
from wsi_features.pages.rendering import data_address, scale_for_page
from wsi_features.pages.results.answers import answer_in_words
from wsi_features.pages.results.heatmaps import explain
from wsi_features.training.models import model_called
from wsi_features.training.predictions import Arm
from wsi_features.training.study import Study

_MISSES = 6


def misses_of(study: Study, arm: Arm) -> list[dict[str, Any]]:
    """Describe the bags that were predicted worst. A class that was called rightly is no miss."""
    target, bags = study.target.of(study.is_scored), study.labelled[study.is_scored]
    predictions = arm.predictions[0, bags]
    if target.classes:
        is_wrong = arm.calls(target)[0, bags] != target.values
        errors = (1 - predictions[np.arange(len(bags)), target.values]) * is_wrong
        truths = [f"It is {target.classes[value]}" for value in target.values]
    elif target.task == "regression":
        errors = abs(predictions[:, 0] - target.values)
        truths = [f"It is {value:.4g}" for value in target.values]
    else:  # a censored time shows only that a high risk was wrong
        early, risky = drawing.ranks(-target.values), drawing.ranks(predictions[:, 0])
        errors = np.where(target.events, abs(risky - early), risky - early)
        fates = np.where(target.events, "The event came", "It was still without the event")
        truths = [f"{fate} at {time:.4g}" for fate, time in zip(fates, target.values, strict=True)]
    return [
        {
            "name": study.cases.ids[bags[place]],
            "words": f"{truths[place]}, and the answer was {answer_in_words(study, arm, bags[place])}.",
            "slides": _pictures(study, arm, bags[place]),
        }
        for place in np.argsort(-errors, kind="stable")[:_MISSES].tolist()
        if errors[place] > 0
    ]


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
