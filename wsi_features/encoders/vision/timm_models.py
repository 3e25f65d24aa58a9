"""Models that timm builds."""

import re
from importlib import import_module
from typing import Any

import timm
import torch
from timm.data import resolve_data_config
from timm.layers import SwiGLUPacked
from torch import Tensor, nn

from wsi_features.base.errors import RunError
from wsi_features.encoders.catalogue import weights
from wsi_features.encoders.catalogue.presets import Preset
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.encoders.vision.heads import HEADS, ConvolutionalStem
from wsi_features.encoders.vision.pooling import Backbone


def describe_name(name: str) -> Preset:
    """Describe `timm:NAME`, with the preprocessing that timm records for those weights."""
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
    """Describe a hub repository in timm's layout."""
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


class _Timm(Backbone):
    """A timm model as a backbone, with one of `HEADS` on its tokens if `head` names one."""

    def __init__(self, trunk: Any, head: str | None) -> None:
        super().__init__()
        self.trunk = trunk
        self.head = HEADS[head](trunk.num_features) if head else None
        has_class_token = getattr(trunk, "cls_token", None) is not None
        self.prefix = getattr(trunk, "num_prefix_tokens", 1 if has_class_token else 0)

    def forward(self, images: Tensor) -> Tensor:
        if self.head is None:
            return self.trunk(images)
        return self.head(self.tokens(images))

    def tokens(self, images: Tensor) -> Tensor:
        features = self.trunk.forward_features(images)
        if features.ndim == 3:
            return features
        if getattr(self.trunk, "output_fmt", "NCHW") == "NHWC":
            return features.flatten(1, 2)
        return features.flatten(2).transpose(1, 2)


def skeleton(preset: Preset) -> _Timm:
    """Return the architecture, without its weights."""
    arguments = preset.arguments | {"num_classes": 0}
    if arguments.pop("swiglu", False):
        arguments |= {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
    if arguments.pop("convolutional_stem", False):
        arguments["embed_layer"] = ConvolutionalStem
    trunk = timm.create_model(preset.architecture, pretrained=False, **arguments)
    for submodule in preset.remove:
        setattr(trunk, submodule, nn.Identity())
    return _Timm(trunk, preset.head)


def build(preset: Preset, state: dict[str, Tensor]) -> Backbone:
    """Build the architecture, and fill it from a checkpoint."""
    # Random values for a billion parameters take half a minute. A plain ViT has none that a checkpoint lacks.
    is_plain = preset.architecture.startswith("vit_") and "dinov3" not in preset.architecture
    if preset.parameters and is_plain:
        with torch.device("meta"):
            model = skeleton(preset)
    else:
        model = skeleton(preset)
    if preset.convert:
        state = _CONVERSIONS[preset.convert](state, model.trunk)
    classifiers = model.trunk.pretrained_cfg.get("classifier") or ()
    if isinstance(classifiers, str):
        classifiers = [classifiers]
    unused = [*preset.remove, *classifiers]
    if preset.head:
        weights.load_strictly(model, state, preset.name, [f"trunk.{name}" for name in unused])
    else:
        weights.load_strictly(model.trunk, state, preset.name, unused)
    return model


def _by_timm(state: dict[str, Tensor], trunk: Any) -> dict[str, Tensor]:
    """Let timm rename another project's keys. It also resamples the position table, as Meta's code does."""
    return import_module(type(trunk).__module__).checkpoint_filter_fn(state, trunk)


def _from_dinov2_training(state: dict[str, Tensor], trunk: Any) -> dict[str, Tensor]:
    # Its blocks are stored in chunks, in which each keeps its number.
    unchunked = {re.sub(r"^blocks\.\d+\.(?=\d)", "blocks.", key): value for key, value in state.items()}
    return _by_timm(unchunked, trunk)


def _from_open_clip(state: dict[str, Tensor], trunk: Any) -> dict[str, Tensor]:
    state = _by_timm(state, trunk)
    state.pop("head.bias", None)  # zeros that timm adds
    renamed = {}
    for key, value in state.items():
        new_key = "head.projection.weight" if key == "head.weight" else f"trunk.{key}"
        renamed[new_key] = value
    return renamed


def _from_keep(state: dict[str, Tensor], trunk: Any) -> dict[str, Tensor]:
    return {re.sub(r"(\.ls[12])\.weight$", r"\1.gamma", key): value for key, value in state.items()}


def _from_conch_v15(state: dict[str, Tensor], trunk: Any) -> dict[str, Tensor]:
    # The authors enlarge a 14 × 14 position table by 28.1 / 14, without antialiasing; timm's resampling differs.
    table = state.get("trunk.pos_embed")
    if table is None or table.shape[1] != 1 + 14 * 14:
        return state
    grid = table[:, 1:].float().unflatten(1, (14, 14)).permute(0, 3, 1, 2)
    grid = nn.functional.interpolate(grid, scale_factor=28.1 / 14, mode="bicubic")
    class_position = table[:, :1].float()
    patch_positions = grid.flatten(2).transpose(1, 2)
    return state | {"trunk.pos_embed": torch.cat([class_position, patch_positions], dim=1)}


_CONVERSIONS = {
    "timm": _by_timm,
    "dinov2_training": _from_dinov2_training,
    "open_clip": _from_open_clip,
    "keep": _from_keep,
    "conch_v15": _from_conch_v15,
}
