"""A zero-shot map: each class is a text, embedded in the space that the encoder shares with its patches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from wsi_features.base.errors import RunError, missing_extra, parsing
from wsi_features.base.options.declaring import home_expanded
from wsi_features.base.options.extracting import Models
from wsi_features.encoders.catalogue.presets import preset_of
from wsi_features.encoders.text.files import NotATextModel
from wsi_features.encoders.text.models import text_tower
from wsi_features.encoders.vision.resolve import resolve
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.maps.layer import Layer
from wsi_features.store.files import read_json

_OPEN_CLIP = ("quiltnet_b32", "quiltnet_b16", "biomedclip")
_Embedded = tuple[torch.Tensor, float, float]  # the texts' vectors, and the model's own scale and bias of a logit


def from_text(features: FeatureSet, texts: Sequence[str], weights: str | None) -> Layer:
    if len(set(texts)) < 2 or not all(text.strip() for text in texts):
        raise RunError("A map chooses among classes, so it needs two texts or more.", "Give --text for each class.")
    if not features.is_ours:
        raise _refusal(features)
    origin = read_json(features.folder.origin_path) or {}
    encoder = origin.get("encoder", features.recipe.encoder)
    weights = weights or origin.get("weights")
    preset = preset_of(encoder)
    has_text_side = preset.name in ("plip", *_OPEN_CLIP) if preset else encoder.startswith("hf:")
    if not has_text_side or features.recipe.pooling not in ("projection", "model"):
        raise _refusal(features)
    (spec,) = resolve(Models((encoder,), (weights,) if weights else ()))
    if spec.identity["weights_sha256"] != features.recipe.model["weights_sha256"]:
        raise RunError(f"These are not the weights that made {features.label}.", "Give those with --weights.")
    with torch.inference_mode():
        if preset and preset.name in _OPEN_CLIP:
            vectors, scale, bias = _with_open_clip(preset.repo or "", weights, texts)
        else:
            hub_name = f"hf:{preset.repo}" if preset else encoder
            vectors, scale, bias = _with_transformers(hub_name, weights, texts, features)
    rows = scale * torch.nn.functional.normalize(vectors.float(), dim=1).numpy()
    biases = np.full((1, len(texts)), bias, np.float32)
    return Layer({"method": "text", "classes": list(texts)}, rows[None], biases)


def _with_transformers(hub_name: str, weights: str | None, texts: Sequence[str], features: FeatureSet) -> _Embedded:
    try:
        tower = text_tower(hub_name, home_expanded(weights) if weights else None)
    except NotATextModel:
        tower = None
    if tower is None:
        raise _refusal(features)
    for text in texts:
        if tower.preprocessing.exceeded(text):
            raise RunError(f"The text {text[:40]!r}... is too long for {features.label}.", "Shorten it.")
    module: Any = tower.build()
    tokens = np.stack([tower.preprocessing.prepare(text) for text in texts])
    vectors = module(torch.from_numpy(tokens))
    scale = float(module.model.logit_scale.exp())
    bias = float(getattr(module.model, "logit_bias", 0))
    return vectors, scale, bias


def _with_open_clip(repo: str, weights: str | None, texts: Sequence[str]) -> _Embedded:
    try:
        import open_clip
    except ImportError as error:
        raise missing_extra("openclip", f"The text side of {repo}") from error
    place = f"hf-hub:{repo}"
    if weights:
        path = home_expanded(weights)
        place = f"local-dir:{path if path.is_dir() else path.parent}"
    with parsing(RunError, f"Cannot load the text side of {repo}", "Give --weights a copy of its whole repository."):
        model = open_clip.create_model(place, require_pretrained=True).eval()
        tokenizer = open_clip.get_tokenizer(place)
        vectors = model.encode_text(tokenizer(list(texts)))
        return vectors, float(model.logit_scale.exp()), 0


def _refusal(features: FeatureSet) -> RunError:
    return RunError(
        f"The features of {features.label} share no space with text.",
        f"Extract with plip, {', '.join(_OPEN_CLIP)}, or a CLIP or SigLIP as hf:REPO, and with its own pooling.",
    )
