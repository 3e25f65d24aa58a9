"""Why a slide lacks a layer. What cannot be read now must not be taken for what does not exist."""

import os
from pathlib import Path

from wsi_features.base.errors import if_readable
from wsi_features.pages.viewer.layers import SlideLayers
from wsi_features.store.hdf5 import open_h5
from wsi_features.vectors.attention import attention_files, predicted_twins

_REDONE = "The slide was redone after the model saw it."


def why_absent(layers: SlideLayers) -> dict[str, str]:
    """Say why each layer may be absent. A key is the start of a layer's title, and the longest that fits counts."""
    slide = layers.slide
    reasons = {"Annotations": "This slide has no annotations."}
    if slide.entry.annotations:
        reasons["Annotations"] = "This slide has annotations, but they cannot be placed while it cannot be read."
    if slide.file is None:
        return reasons | {"": "It is drawn from features, and none are at hand for this slide."}
    reasons[""] = "Nothing to draw it from can be read for this slide."
    for name in layers.models:
        reason = _why_no_values(layers, name)
        reasons |= {f"Attention of {name}": reason, f"Evidence of {name}": reason}
    return reasons


def is_outdated(layers: SlideLayers, name: str) -> bool:
    """Whether a model's answer was made from features that the slide no longer has."""
    slide = layers.slide
    folder = layers.models[name]
    if slide.file is None or slide.placed is None:
        return False
    if any(title == name or title.startswith(f"{name} (") for title in layers.attention):
        return False
    if predicted_twins(folder, slide.id, slide.file):
        return False
    paths = attention_files(folder, slide.patch_set, slide.id).values()
    return any(_opens(path) for path in paths)


def unreadable_models(layers: SlideLayers) -> list[str]:
    return [name for name, folder in layers.models.items() if not os.access(folder / "predictions.csv", os.R_OK)]


def _why_no_values(layers: SlideLayers, name: str) -> str:
    if name in unreadable_models(layers):
        return "That model's predictions cannot be read now."
    if is_outdated(layers, name):
        return _REDONE
    if any(prediction.folder == name for prediction in layers.predictions):
        return "That model has answered for this slide, but no values of these patches can be read in its folder."
    return "That model has no answer for this slide."


def _opens(path: Path) -> bool:
    with if_readable(), open_h5(path):
        return True
    return False
