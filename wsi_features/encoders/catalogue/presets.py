"""Named encoders, from presets.toml and from other packages' entry points."""

import logging
import tomllib
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import entry_points
from importlib.resources import files
from typing import Any

from wsi_features.base.errors import RunError, brief
from wsi_features.base.spelling import likely_meant
from wsi_features.encoders.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing

_log = logging.getLogger("wsi_features")
_STATISTICS = {
    "imagenet": (IMAGENET_MEAN, IMAGENET_STD),
    "clip": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    "half": ((0.5,) * 3, (0.5,) * 3),
    "hoptimus": ((0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)),
    "hibou": ((0.7068, 0.5755, 0.7220), (0.1950, 0.2316, 0.1816)),
    "lunit": ((0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)),
    "raddino": ((0.5307,) * 3, (0.2583,) * 3),
}


@dataclass(frozen=True, kw_only=True)
class Preset:
    """A published encoder: where its weights are, how it is built, and how it is meant to be used."""

    name: str
    about: str = ""
    aliases: list[str] = field(default_factory=list)
    licence: str = ""
    gated: bool = False

    repo: str | None = None  # None: not on the hub
    repo_type: str = "model"
    files: list[str] = field(default_factory=list)  # the checkpoint's possible names, if not the usual ones
    variable: str | None = None  # an environment variable that may hold the checkpoint's path
    not_sha256: dict[str, str] = field(default_factory=dict)  # other presets' checkpoints that would load just as well

    loader: str  # timm or transformers
    architecture: str  # timm's name, or transformers' model type
    arguments: dict[str, Any] = field(default_factory=dict)
    remove: list[str] = field(default_factory=list)  # submodules cut out, whose weights a checkpoint may still hold
    take: dict[str, str] = field(default_factory=dict)  # the only prefixes of the checkpoint to use, and ours for them
    convert: str | None = None  # a further step from the checkpoint's layout to ours
    head: str | None = None  # one of heads.py
    code: str | None = None  # the folder of a repository's own, trusted code

    preprocessing: Preprocessing
    pooling: str  # "model" leaves it to the architecture
    dimensions: int = 0
    parameters: int = 0
    gpu_precision: str = "tf32"
    mpp: float | None = None
    patch_size: int | None = None
    trained_mpp: list[float] = field(default_factory=list)  # the range for patches of that size; empty: not on slides
    real_weights_tested: bool = False
    note: str = ""

    @property
    def poolings(self) -> list[str]:
        """Return the poolings that it offers, with its own first."""
        poolings = [self.pooling]
        has_class_token = self.pooling != "mean"
        if has_class_token:
            poolings += ["cls", "cls+mean"]
        poolings += ["mean", "tokens"]
        return list(dict.fromkeys(poolings))


@cache
def presets() -> dict[str, Preset]:
    """Return all presets by name: ours, and then those of other packages."""
    tables = tomllib.loads(files(__package__).joinpath("presets.toml").read_text(encoding="utf-8"))
    by_name = {name: _preset(name, table) for name, table in tables.items()}
    taken: set[str] = set()
    for preset in by_name.values():
        taken |= _keys_of(preset)
    for plugin in entry_points(group="wsi_features.presets"):
        try:
            preset = _preset(plugin.name, plugin.load())
            keys = _keys_of(preset)
            if taken & keys:
                raise ValueError("its name is taken")
        except Exception as error:  # noqa: BLE001  another package's fault must not stop the other encoders
            _log.warning("The preset %s (%s) is left out: %s.", plugin.name, plugin.value, brief(error))
            continue
        by_name[preset.name] = preset
        taken |= keys
    return by_name


def _preset(name: str, table: dict[str, Any]) -> Preset:
    fields: dict[str, Any] = table | {"preprocessing": _preprocessing(**table.get("preprocessing", {}))}
    return Preset(name=name, **fields)


def preset_of(spec: str) -> Preset | None:
    """Return the preset, under the name that was asked for, or None for the other kinds of encoder."""
    if spec.startswith(("timm:", "hf:")) or ".py:" in spec:
        return None
    by_key = {}
    for preset in presets().values():
        for name in (preset.name, *preset.aliases):
            by_key[_key(name)] = (name, preset)
    if _key(spec) not in by_key:
        raise _unknown_encoder(spec, {key: name for key, (name, _) in by_key.items()})
    name, preset = by_key[_key(spec)]
    return replace(preset, name=name)


def _unknown_encoder(spec: str, name_by_key: dict[str, str]) -> RunError:
    meant = likely_meant(_key(spec), name_by_key)
    hint = f"Did you mean {name_by_key[meant]}? " if meant else ""
    if "," in spec:
        hint = "Repeat --encoder for each. "
    elif spec.endswith(".py"):
        hint = f"Add the function, as in {spec}:my_model. "
    elif "/" in spec:
        hint += f"For a repository or a folder, write hf:{spec}. "
    return RunError(
        f"There is no encoder {spec!r}.",
        f"{hint}See `wsi-features encoders`, or give timm:NAME, hf:REPO or FILE.py:FUNCTION.",
    )


def canonical_name(spec: str) -> str:
    """Return a preset's own name, for any of its aliases. Any other text stays as it is."""
    for name, preset in presets().items():
        if _key(spec) in _keys_of(preset):
            return name
    return spec


def recommended_grids(specs: tuple[str, ...]) -> dict[str, tuple[float | None, int | None]]:
    """Return the mpp and patch size of each spec that names a preset, without fetching or building anything."""
    grids = {}
    for spec in specs:
        preset = preset_of(spec)
        if preset:
            grids[spec] = (preset.mpp, preset.patch_size)
    return grids


def statistics_name(preprocessing: Preprocessing) -> str:
    """Name the mean and std that a preprocessing normalises with."""
    for name, statistics in _STATISTICS.items():
        if statistics == (preprocessing.mean, preprocessing.std):
            return name
    return "its own"


def _key(name: str) -> str:
    """Return the form in which names are compared."""
    return name.lower().replace("-", "_")


def _keys_of(preset: Preset) -> set[str]:
    return {_key(name) for name in (preset.name, *preset.aliases)}


def _preprocessing(resize: int = 224, statistics: str = "imagenet", **steps: Any) -> Preprocessing:
    mean, std = _STATISTICS[statistics]
    return Preprocessing(resize=resize or None, mean=steps.pop("mean", mean), std=steps.pop("std", std), **steps)
