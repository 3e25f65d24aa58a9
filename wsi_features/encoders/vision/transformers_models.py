"""Models that transformers builds."""

import math
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from wsi_features.base.errors import RunError, brief
from wsi_features.encoders.catalogue import weights
from wsi_features.encoders.catalogue.presets import Preset
from wsi_features.encoders.catalogue.transformers_loading import load_state, quietly
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.encoders.vision.pooling import Backbone

_OWN_CODE = "Load it yourself with --encoder FILE.py:FUNCTION."
_FILTERS = {2: "bilinear", 3: "bicubic"}  # Pillow's numbers
_UNUSED = ("classifier", "pooler", "decoder", "lm_head", "position_ids")  # heads, and a buffer that old releases saved


def describe_config(name: str, repo: str, config: dict[str, Any], processor_path: Path, code: Path | None) -> Preset:
    """Describe a repository in transformers' layout, with the preprocessing of its image processor."""
    if not code and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise RunError(f"transformers does not know the model type of {repo}.", f"Upgrade it. Or else: {_OWN_CODE}")
    with quietly():
        processor = transformers.AutoImageProcessor.from_pretrained(
            processor_path.parent, local_files_only=True, trust_remote_code=bool(code)
        )
    return Preset(
        name=name,
        loader="transformers",
        repo=repo,
        architecture=config["model_type"],
        arguments={key: value for key, value in config.items() if key != "model_type"},
        code=str(code) if code else None,
        preprocessing=_preprocessing(repo, processor.to_dict()),
        pooling="model",
    )


def _preprocessing(repo: str, settings: dict[str, Any]) -> Preprocessing:
    """Translate an image processor's settings, or refuse one that does more than we can repeat."""
    size = dict(settings.get("size") or {})
    side = size.get("shortest_edge") or size.get("height")
    crop = dict(settings["crop_size"]) if settings.get("do_center_crop") else {}
    rescale_factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    scale = rescale_factor * 255  # of its pixel values against ours, which run from 0 to 1
    if (
        not side
        or size.get("height") != size.get("width")
        or crop.get("height") != crop.get("width")
        or settings.get("resample") not in _FILTERS
        or any(settings.get(step) for step in ("do_flip_channel_order", "do_pad", "include_top", "rescale_offset"))
        or size.get("longest_edge")
    ):
        raise RunError(f"The image processor of {repo} does more than resize, crop and normalise.", _OWN_CODE)
    keep_aspect = bool(size.get("shortest_edge"))
    crop_side = crop.get("height")
    if settings.get("crop_pct") and keep_aspect:  # ConvNeXt's processor, which the ResNets use too
        if side < 384:
            crop_side = side
            side = int(side / settings["crop_pct"])
        else:
            crop_side = None
            keep_aspect = False
    if settings.get("do_normalize"):
        mean = settings["image_mean"]
        std = settings["image_std"]
    else:
        mean = [0] * 3
        std = [1] * 3
    return Preprocessing(
        resize=side if settings.get("do_resize", True) else crop_side,
        keep_aspect=keep_aspect,
        interpolation=_FILTERS[settings["resample"]],
        crop=crop_side,
        mean=tuple(round(value / scale, 9) for value in mean),
        std=tuple(round(value / scale, 9) for value in std),
    )


class _Transformers(Backbone):
    """A model from transformers as a backbone.

    Its own output is a dual encoder's projection, else the class token, else the model's pooled vector.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        config = model.config
        self.is_clip_tower = isinstance(model, transformers.CLIPVisionModelWithProjection)
        self.is_dual = hasattr(model, "get_image_features")
        names = [name.rpartition(".")[2] for name, _ in model.named_parameters()]
        self.prefix = None if self.is_dual else _count_prefix_tokens(config, names)
        pools_otherwise = self.is_dual or getattr(config, "use_mean_pooling", False)
        self.takes_class_token = "cls_token" in names and not pools_otherwise
        if self.takes_class_token and hasattr(model, "pooler"):
            model.pooler = None  # a dense layer that most checkpoints leave untrained

    def forward(self, images: Tensor) -> Tensor:
        if self.is_dual:
            return self.model.get_image_features(pixel_values=images).pooler_output
        output = self.model(pixel_values=images)
        if self.is_clip_tower:
            return output.image_embeds
        if self.takes_class_token:
            return output.last_hidden_state[:, 0]
        return output.pooler_output.flatten(1)

    def tokens(self, images: Tensor) -> Tensor:
        hidden = self.model(pixel_values=images).last_hidden_state
        if self.is_clip_tower:
            return self.model.vision_model.post_layernorm(hidden)
        return hidden if hidden.ndim == 3 else hidden.flatten(2).transpose(1, 2)


def _count_prefix_tokens(config: Any, parameter_names: list[str]) -> int:
    """Count the tokens that come before the patches."""
    count = getattr(config, "num_register_tokens", 0)
    if "cls_token" in parameter_names or "class_embedding" in parameter_names:
        count += 1
    if "distillation_token" in parameter_names:
        count += 1
    return count


def _class_and_config(preset: Preset) -> tuple[Any, Any]:
    if preset.code:
        config = transformers.AutoConfig.from_pretrained(preset.code, trust_remote_code=True)
        return get_class_from_dynamic_module(preset.arguments["auto_map"]["AutoModel"], preset.code), config
    config = transformers.AutoConfig.for_model(preset.architecture, **preset.arguments)
    if getattr(config, "mask_ratio", 0):  # a masked autoencoder would hide most of each patch, at random
        config.mask_ratio = 0.0
    if preset.pooling == "projection":
        return transformers.CLIPVisionModelWithProjection, config
    return transformers.MODEL_MAPPING[type(config)], config


def skeleton(preset: Preset) -> Backbone:
    """Return the architecture, without its weights."""
    model_class, config = _class_and_config(preset)
    return _Transformers(model_class(config))


def _from_repository_code(preset: Preset, state: dict[str, Tensor]) -> Backbone | None:
    """Build a repository's own class plainly. Return None if its keys need transformers to rename them.

    The loader of transformers 5 fails on classes that were written for version 4, or leaves their buffers unset.
    """
    try:
        with quietly():
            model_class, config = _class_and_config(preset)
            backbone = _Transformers(model_class(config))
    except (ImportError, AttributeError, TypeError) as error:
        written = preset.arguments.get("transformers_version", "an unknown version")
        raise RunError(
            f"The code of {preset.repo} fails under transformers {transformers.__version__}, with "
            f"{type(error).__name__}: {brief(error)}. It was saved with {written}.",
            f"Install any package that it lacks, or ask its authors for a newer version. Or else: {_OWN_CODE}",
        ) from error
    if not backbone.model.state_dict().keys() <= state.keys():
        return None
    weights.load_strictly(backbone.model, state, preset.name, _UNUSED)
    return backbone


def build(preset: Preset, state: dict[str, Tensor]) -> Backbone:
    """Build the architecture, and fill it from a checkpoint."""
    if preset.code:
        plainly_built = _from_repository_code(preset, state)
        if plainly_built is not None:
            return plainly_built
    with quietly():
        model_class, config = _class_and_config(preset)
        table = state.get("embeddings.position_embeddings")
        if preset.convert == "stored_grid" and table is not None:
            config.image_size = math.isqrt(table.shape[1] - 1) * config.patch_size
    model, report = load_state(model_class, config, state)
    backbone = _Transformers(model)
    unused = ("pooler.",) if backbone.takes_class_token else ()
    weights.require_fit(
        preset.name,
        missing=[key for key in report["missing_keys"] if not key.startswith(unused)],
        unexpected=[key for key in report["unexpected_keys"] if not any(part in key for part in _UNUSED)],
        misshapen=[key for key, *_ in report["mismatched_keys"]],
    )
    return backbone
