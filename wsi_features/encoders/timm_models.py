"""Models that timm builds."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from wsi_features.encoders import weights
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.encoders.presets import Preset
from wsi_features.errors import RunError

if TYPE_CHECKING:
    from torch import Tensor, nn


def describe_name(name: str) -> Preset:
    """`timm:NAME`, with the preprocessing that timm records for those weights."""
    import timm

    if not timm.is_model(name):
        raise RunError(f"timm has no model {name!r}.", "See timm.list_models(pretrained=True); for a repo use hf:REPO.")
    try:
        settings = timm.get_pretrained_cfg(name, allow_unregistered=False).to_dict()
    except RuntimeError as error:
        tags = ", ".join(timm.list_pretrained(name.split(".")[0] + ".*")) or "none"
        raise RunError(f"timm has no weights called {name!r}.", f"It has: {tags}.") from error
    return Preset(
        name=f"timm_{name}",
        loader="timm",
        repo=settings["hf_hub_id"] or f"timm/{name}",
        architecture=name,
        preprocessing=_preprocessing(settings),
        pooling="model",
    )


def describe_config(name: str, repo: str, config: dict[str, Any]) -> Preset:
    """A hub repository in timm's layout."""
    arguments = dict(config.get("model_args", {}))
    if "global_pool" in config:
        arguments.setdefault("global_pool", config["global_pool"])
    return Preset(
        name=name,
        loader="timm",
        repo=repo,
        architecture=config["architecture"],
        arguments=arguments,
        preprocessing=_preprocessing(config.get("pretrained_cfg", config)),
        pooling="model",
    )


def _preprocessing(settings: dict[str, Any]) -> Preprocessing:
    from timm.data import resolve_data_config

    data = resolve_data_config(pretrained_cfg=settings)
    channels, height, width = data["input_size"]
    if channels != 3 or height != width or data["crop_mode"] == "border":
        raise RunError("This model's input is not a square RGB crop.", "Describe it yourself with FILE.py:FUNCTION.")
    return Preprocessing(
        resize=int(height / data["crop_pct"]),
        keep_aspect=data["crop_mode"] != "squash",
        interpolation=data["interpolation"],
        crop=height,
        mean=data["mean"],
        std=data["std"],
    )


def build(preset: Preset, state: dict[str, Tensor]) -> nn.Module:
    import timm
    from torch import nn

    model = timm.create_model(preset.architecture, pretrained=False, **preset.arguments | {"num_classes": 0})
    for submodule in preset.remove:
        setattr(model, submodule, nn.Identity())
    heads = model.pretrained_cfg.get("classifier") or ()
    weights.load_strictly(model, state, preset.name, [*preset.remove, *([heads] if isinstance(heads, str) else heads)])
    return model
