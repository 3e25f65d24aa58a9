"""Models that transformers builds."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn

from wsi_features.encoders import weights
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.encoders.presets import Preset
from wsi_features.errors import RunError

_OWN_CODE = "Load it yourself with --encoder FILE.py:FUNCTION."
_FILTERS = {2: "bilinear", 3: "bicubic"}  # Pillow's numbers
_HEADS = ("classifier", "pooler", "decoder", "lm_head")


def describe_config(name: str, repo: str, config: dict[str, Any], processor_path: Path) -> Preset:
    """A hub repository in transformers' layout, with the preprocessing of its image processor."""
    if "auto_map" in config or config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise RunError(f"{repo} needs code that is not part of transformers.", _OWN_CODE)
    with _quietly():
        processor = transformers.AutoImageProcessor.from_pretrained(processor_path.parent, local_files_only=True)
    return Preset(
        name=name,
        loader="transformers",
        repo=repo,
        architecture=config["model_type"],
        arguments={key: value for key, value in config.items() if key != "model_type"},
        preprocessing=_preprocessing(repo, processor.to_dict()),
        pooling="model",
    )


def _preprocessing(repo: str, settings: dict[str, Any]) -> Preprocessing:
    size = dict(settings.get("size") or {})
    side = size.get("shortest_edge") or size.get("height")
    crop = dict(settings["crop_size"]) if settings.get("do_center_crop") else {}
    scale = (settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1) * 255
    if (
        not side
        or size.get("height") != size.get("width")
        or crop.get("height") != crop.get("width")
        or settings.get("resample") not in _FILTERS
        or any(settings.get(step) for step in ("do_flip_channel_order", "do_pad", "include_top", "rescale_offset"))
        or size.get("longest_edge")
    ):
        raise RunError(f"The image processor of {repo} does more than resize, crop and normalise.", _OWN_CODE)
    keep_aspect, crop_side = bool(size.get("shortest_edge")), crop.get("height")
    if settings.get("crop_pct") and keep_aspect:  # ConvNeXt's processor, which the ResNets use too
        side, crop_side, keep_aspect = (
            (int(side / settings["crop_pct"]), side, True) if side < 384 else (side, None, False)
        )
    mean, std = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else ([0] * 3, [1] * 3)
    return Preprocessing(
        resize=side if settings.get("do_resize", True) else crop_side,
        keep_aspect=keep_aspect,
        interpolation=_FILTERS[settings["resample"]],
        crop=crop_side,
        mean=tuple(round(value / scale, 9) for value in mean),
        std=tuple(round(value / scale, 9) for value in std),
    )


class _Pooled(nn.Module):
    """One vector per image: a dual encoder's projection, else the class token, else the model's own pooling."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        has_class_token = any(name.endswith("cls_token") for name, _ in model.named_parameters())
        self.takes_class_token = has_class_token and not getattr(model.config, "use_mean_pooling", False)

    def forward(self, images: Tensor) -> Tensor:
        if project := getattr(self.model, "get_image_features", None):
            return project(pixel_values=images).pooler_output
        output = self.model(pixel_values=images)
        return output.last_hidden_state[:, 0] if self.takes_class_token else output.pooler_output.flatten(1)


def build(preset: Preset, state: dict[str, Tensor]) -> nn.Module:
    config = transformers.AutoConfig.for_model(preset.architecture, **preset.arguments)
    if getattr(config, "mask_ratio", 0):  # a masked autoencoder would hide most of each patch, at random
        config.mask_ratio = 0.0
    with _quietly():
        model, report = transformers.MODEL_MAPPING[type(config)].from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype="float32",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    pooled = _Pooled(model)
    unused = ("pooler.",) if pooled.takes_class_token else ()
    weights.require_fit(
        preset.name,
        missing=[key for key in report["missing_keys"] if not key.startswith(unused)],
        unexpected=[key for key in report["unexpected_keys"] if not any(head in key for head in _HEADS)],
        misshapen=[key for key, *_ in report["mismatched_keys"]],
    )
    return pooled


@contextmanager
def _quietly() -> Iterator[None]:
    """We report a misfit ourselves, and draw our own progress."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
