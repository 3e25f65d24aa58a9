"""From the names that users type to blueprints."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from wsi_features.encoders import hub, timm_models, weights
from wsi_features.encoders.encoder import Blueprint
from wsi_features.encoders.presets import Preset, presets
from wsi_features.errors import RunError, WsiFeaturesError, brief
from wsi_features.job import Models
from wsi_features.store.files import digest, read_json
from wsi_features.store.folder import RESERVED_NAMES

if TYPE_CHECKING:
    from torch import nn


def resolve(models: Models) -> list[Blueprint]:
    specs = list(dict.fromkeys(models.encoders))
    for spec in specs:  # a typing error in the last should not wait for the download of the first
        preset_of(spec)
    checkpoints = _checkpoints(specs, models.weights)
    blueprints = [_blueprint(spec, checkpoints.get(spec)) for spec in specs]
    blueprints = [replace(item, name=re.sub(r"[^\w.+-]+", "_", item.name).strip(".")) for item in blueprints]
    for name, uses in Counter(item.name for item in blueprints).items():
        if uses > 1 or not name or name in RESERVED_NAMES:
            raise RunError(f"The folder name {name!r} is taken.", "Give each encoder function a name of its own.")
    return blueprints


def preset_of(spec: str) -> Preset | None:
    """The preset of that name, or None for the other kinds of encoder."""
    if spec.startswith(("timm:", "hf:")) or ".py:" in spec:
        return None
    if spec not in presets():
        close = difflib.get_close_matches(spec, presets(), n=1)
        raise RunError(
            f"There is no encoder {spec!r}.",
            (f"Did you mean {close[0]}? " if close else "")
            + f"Choose from {', '.join(presets())}, timm:NAME, hf:REPO or FILE.py:FUNCTION.",
        )
    return presets()[spec]


def _checkpoints(specs: list[str], given: tuple[str, ...]) -> dict[str, Path]:
    by_name = {name: spec for spec in specs for name in (spec.rpartition(":")[2], spec)}
    result = {}
    for text in given:
        name, separator, path = text.partition("=")
        if separator and name in by_name:
            spec = by_name[name]
        elif separator and not Path(text).exists():
            raise RunError(f"--weights names {name!r}, which is not being run.", f"Use one of: {', '.join(specs)}.")
        elif len(specs) > 1:
            raise RunError("With several encoders, --weights must say whose they are.", "Write --weights NAME=PATH.")
        else:
            spec, path = specs[0], text
        if spec in result:
            raise RunError(f"--weights is given twice for {spec}.", "Give it once.")
        result[spec] = Path(path).expanduser()
    return result


def _blueprint(spec: str, checkpoint: Path | None) -> Blueprint:
    if preset := preset_of(spec):
        return _from_preset(preset, checkpoint)
    kind, _, name = spec.partition(":")
    if kind == "timm":
        return _from_preset(timm_models.describe_name(name), checkpoint)
    if kind == "hf":
        return _from_repository(name, checkpoint)
    from wsi_features.encoders import custom

    file, _, function = spec.rpartition(":")
    return custom.describe(Path(file).expanduser(), function, checkpoint)


def _from_repository(repo: str, checkpoint: Path | None) -> Blueprint:
    folder = checkpoint if checkpoint is None or checkpoint.is_dir() else checkpoint.parent
    if (local := Path(repo).expanduser()).is_dir():
        repo, checkpoint, folder = local.resolve().name, checkpoint or local, local

    def settings_file(name: str) -> Path:
        if folder and (folder / name).is_file():
            return folder / name
        if folder is local:
            raise RunError(f"{local} has no {name}.", "Copy the model's whole repository there.")
        return hub.fetch(repo, [name])

    config = read_json(settings_file("config.json")) or {}
    if "architecture" in config:
        preset = timm_models.describe_config(f"hf_{repo}", repo, config)
    else:
        from wsi_features.encoders import transformers_models

        processor = settings_file("preprocessor_config.json")
        preset = transformers_models.describe_config(f"hf_{repo}", repo, config, processor)
    blueprint = _from_preset(preset, checkpoint)
    return replace(blueprint, identity=blueprint.identity | {"config": digest(config)})


def _from_preset(preset: Preset, checkpoint: Path | None) -> Blueprint:
    files = weights.locate(preset.repo, checkpoint)

    @cache
    def build() -> nn.Module:
        loader = import_module(f"{__package__}.{preset.loader}_models")
        try:
            return loader.build(preset, weights.read(files)).eval()
        except WsiFeaturesError:
            raise
        except Exception as error:
            raise RunError(
                f"{preset.loader} cannot build {preset.name}: {brief(error)}.",
                f"Upgrade {preset.loader}, or load the model yourself with --encoder FILE.py:FUNCTION.",
            ) from error

    return Blueprint(
        name=preset.name,
        preprocessing=preset.preprocessing,
        pooling=preset.pooling,
        identity={"weights_sha256": weights.sha256(files)},
        build=build,
        gpu_precision=preset.gpu_precision,
        mpp=preset.mpp,
        patch_size=preset.patch_size,
    )
