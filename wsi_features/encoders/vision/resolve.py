"""From the names that users type to encoder specs."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wsi_features.base.errors import RunError, parsing
from wsi_features.base.options.declaring import home_expanded
from wsi_features.base.options.extracting import Models
from wsi_features.encoders.catalogue import hub, weights
from wsi_features.encoders.catalogue.names import checkpoints_of, folder_name, is_user_code
from wsi_features.encoders.catalogue.presets import Preset, preset_of, recommended_grids
from wsi_features.encoders.catalogue.user_function import UserFunction
from wsi_features.encoders.encoder import Encoder, EncoderSpec
from wsi_features.encoders.model_cache import kept, kept_models
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.store.files import read_json
from wsi_features.store.folder import RESERVED_NAMES
from wsi_features.store.identity import digest, fingerprint

if TYPE_CHECKING:
    from torch import nn


def resolve(models: Models) -> list[EncoderSpec[Preprocessing]]:
    """Describe each encoder that was asked for, fetching and identifying its weights."""
    names = list(dict.fromkeys(models.encoders))
    for typed in names:  # checked first, so that a mistake in the last need not wait for the first's download
        preset = preset_of(typed)
        if preset and models.pooling not in (None, *preset.poolings):
            raise RunError(f"{preset.name} has no pooling {models.pooling}.", f"It has {', '.join(preset.poolings)}.")
    checkpoints = checkpoints_of(names, models.weights)
    specs = []
    for typed in names:
        describe = partial(_describe, typed, checkpoints.get(typed), models)
        spec = kept(kept_models(), (typed, models), describe)
        specs.append(replace(spec, name=folder_name(spec.name)))
    for name, uses in Counter(spec.name for spec in specs).items():
        if uses > 1 or not name or name in RESERVED_NAMES:
            raise RunError(f"The folder name {name!r} is taken.", "Give each encoder function a name of its own.")
    return specs


def own_grids(names: tuple[str, ...]) -> dict[str, tuple[float | None, int | None]]:
    """Return each encoder's mpp and patch size, without fetching weights.

    A user's own function has to be called for it.
    """
    grids = recommended_grids(names)
    for typed in names:
        if not is_user_code(typed):
            continue
        function = UserFunction.parse(typed)
        encoder = function.call()
        if isinstance(encoder, Encoder):
            grids[function.name] = (encoder.mpp, encoder.patch_size)
        else:
            grids[function.name] = (None, None)
    return grids


def _describe(typed: str, checkpoint: Path | None, models: Models) -> EncoderSpec[Preprocessing]:
    """Describe one encoder: a preset, timm:NAME, hf:REPO or FILE.py:FUNCTION."""
    kind, _, name = typed.partition(":")
    identity: dict[str, Any] = {}
    preset = preset_of(typed)
    if preset:
        if checkpoint is None and preset.variable and os.environ.get(preset.variable):
            checkpoint = Path(os.environ[preset.variable]).expanduser()
        if preset.convert == "open_clip":
            settings = read_json(_settings_file(preset.repo or "", checkpoint, "open_clip_config.json"))
            identity["activation"] = "quick_gelu" if settings["model_cfg"].get("quick_gelu") else "gelu"
            preset = replace(preset, arguments=preset.arguments | {"act_layer": identity["activation"]})
    elif kind == "timm":
        preset = _loader("timm").describe_name(name)
    elif kind == "hf":
        folder = home_expanded(name)
        if folder.is_dir():
            name = str(folder.resolve())
            typed = f"hf:{name}"
            checkpoint = checkpoint or folder
        preset, identity = _describe_repository(name, checkpoint, models.trust_remote_code)
    else:
        return _describe_user_code(typed, checkpoint, models.pooling)
    assert preset is not None
    spec = _from_preset(preset, checkpoint, models.pooling or preset.pooling, identity)
    return _with_origin(spec, typed, checkpoint)


def _describe_user_code(typed: str, checkpoint: Path | None, pooling: str | None) -> EncoderSpec[Preprocessing]:
    from wsi_features.encoders.vision import custom

    function = UserFunction.parse(typed)
    spec = custom.describe(function, checkpoint, pooling)
    return _with_origin(spec, f"{function.file.absolute()}:{function.name}", checkpoint)


def _with_origin(spec: EncoderSpec[Preprocessing], encoder: str, checkpoint: Path | None) -> EncoderSpec[Preprocessing]:
    weights_path = str(checkpoint.absolute()) if checkpoint else None
    return replace(spec, origin={"encoder": encoder, "weights": weights_path})


def _loader(name: str) -> Any:
    """Return our module for timm or transformers. It is imported only now, since each takes seconds."""
    return import_module(f"{__package__}.{name}_models")


def _settings_file(repo: str, checkpoint: Path | None, name: str) -> Path:
    """Find a settings file in the local repository, beside the checkpoint, or on the hub."""
    local = Path(repo) if Path(repo).is_absolute() else None
    beside = checkpoint.parent if checkpoint and checkpoint.is_file() else checkpoint
    for folder in (local, beside):
        if folder and (folder / name).is_file():
            return folder / name
    if local:
        raise RunError(f"{local} has no {name}.", "Copy the model's whole repository there.")
    return hub.fetch(repo, [name])


def _describe_repository(repo: str, checkpoint: Path | None, trusted: bool) -> tuple[Preset, dict[str, Any]]:
    """Describe a repository in timm's or transformers' layout, and return it with the digests of its settings."""
    name = f"hf_{Path(repo).name}" if Path(repo).is_absolute() else f"hf_{repo}"
    config_path = _settings_file(repo, checkpoint, "config.json")
    config = read_json(config_path) or {}
    identity = {"config": digest(config)}
    if "architecture" in config:
        return _loader("timm").describe_config(name, repo, config), identity
    code = None
    model_class = config.get("auto_map", {}).get("AutoModel")  # as MODULE.CLASS
    if model_class:
        if not trusted:
            raise RunError(f"{repo} comes with its own Python code.", "Read it, and add --trust-remote-code to run it.")
        code = config_path.parent
        module_name = model_class.partition(".")[0]
        if not (code / f"{module_name}.py").exists():
            code = hub.fetch_code(repo)
        identity["code"] = digest(sorted(fingerprint(path) for path in code.glob("*.py")))
    if "vocab_size" in config and not any("vision" in key or "image" in key for key in config):
        raise RunError(f"{repo} is a text model.", "Give an image encoder, or use it with `prompts` or `fetch --text`.")
    processor = _settings_file(repo, checkpoint, "preprocessor_config.json")
    return _loader("transformers").describe_config(name, repo, config, processor, code), identity


def _from_preset(
    preset: Preset, checkpoint: Path | None, pooling: str, identity: dict[str, Any]
) -> EncoderSpec[Preprocessing]:
    """Find and identify a preset's weights. Its model is built only when it is first needed."""
    if checkpoint:
        files = weights.local_files(checkpoint, preset.files)
    elif preset.repo:
        files = weights.hub_files(preset.repo, preset.files, preset.repo_type)
    else:
        raise RunError(f"{preset.name} is not on the hub. {preset.note}", "Give the file with --weights PATH.")
    sha256 = weights.sha256(files)
    for other, known in preset.not_sha256.items():
        if sha256 == known:
            raise RunError(f"{files[0]} holds the weights of {other}, not of {preset.name}.", f"Use --encoder {other}.")

    @cache
    def build() -> nn.Module:
        from wsi_features.encoders.vision.pooling import pooled

        remedy = f"Check that these are its weights, and that {preset.loader} is up to date."
        with parsing(RunError, f"{preset.loader} cannot build {preset.name} from {files[0]}", remedy):
            backbone = weights.load(files, partial(_loader(preset.loader).build, preset), preset.take)
        return pooled(backbone, pooling, preset.name).eval()

    return EncoderSpec(
        name=preset.name,
        preprocessing=replace(preset.preprocessing, crop_rounds_down=preset.loader == "transformers"),
        pooling=pooling,
        identity=identity | {"weights_sha256": sha256},
        build=build,
        published=hub.origin_of(files[0]),
        gpu_precision=preset.gpu_precision,
        mpp=preset.mpp,
        patch_size=preset.patch_size,
        trained_microns=[mpp * (preset.patch_size or 0) for mpp in preset.trained_mpp],
    )
