"""Single patients on the results page: the answer for each, and pictures of the worst misses."""

from contextlib import suppress
from typing import Any

import numpy as np

from wsi_features.cohort.attention import read_attention
from wsi_features.cohort.pictures import drawing
from wsi_features.cohort.slide import CohortSlide
from wsi_features.errors import WsiFeaturesError
from wsi_features.learning.evaluation import Arm, Study
from wsi_features.learning.models import model_called
from wsi_features.pages.rendering import data_address

_MISSES, _TOP_PATCHES = 6, 6
_SIDE, _PATCH_SIDE = 720, 224


def answer_in_words(study: Study, arm: Arm, bag: int) -> str:
    target, values = study.target, arm.predictions[0, bag]
    if target.task == "regression":
        return f"{values[0]:.4g}"
    if target.task == "survival":
        return f"{'high' if arm.is_high_risk[0, bag] else 'low'} risk ({values[0]:+.2f})"
    call = target.calls(values[None], arm.thresholds[0, bag])[0]
    if target.is_binary:
        chance = f"the probability of {target.classes[target.positive]} is {values[target.positive]:.3g}"
        return f"{target.classes[call]} ({chance}, and the threshold {arm.thresholds[0, bag]:.2f})"
    return f"{target.classes[call]} (probability {values[call]:.2f})"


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
            "slides": list(filter(None, (_pictures(study, arm, name) for name in study.cases.slides[bags[place]]))),
        }
        for place in np.argsort(-errors, kind="stable")[:_MISSES].tolist()
        if errors[place] > 0
    ]


def _pictures(study: Study, arm: Arm, slide_id: str) -> dict[str, Any] | None:
    """Draw a slide's attention, and cut out the patches that got the most."""
    if not arm.bags or not model_called(arm.model).uses_patches:
        return None
    features, file = arm.bags.features, arm.bags.files[slide_id]
    arrays = read_attention(study.folder.attention(features.label, slide_id), study.folder.root, slide_id, file)
    slide = CohortSlide(features, slide_id, file)
    if arrays is None or slide.placed is None:
        return None
    attention, background, patches = arrays["attention"], None, []
    with suppress(OSError, WsiFeaturesError), slide.open() as opened:
        slide.fit_to(opened)
        background = drawing.thumbnail_of(opened, _SIDE)
        for row in np.argsort(-attention)[:_TOP_PATCHES].tolist():
            picture = drawing.patch_picture(opened, slide.placed.coords[row], slide.placed.side, _PATCH_SIDE)
            patches.append({"address": data_address(picture), "share": float(attention[row])})
    heat = drawing.painted(background, slide.placed, drawing.heat_colours(arrays["scores"]), 0.55, _SIDE)
    return {"id": slide_id, "share": float(attention.sum()), "heat": data_address(heat), "patches": patches}
