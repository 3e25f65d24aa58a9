"""Named encoders, read from presets.toml."""

import tomllib
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

from wsi_features.encoders.preprocessing import Preprocessing


@dataclass(frozen=True, kw_only=True)
class Preset:
    name: str
    loader: str  # timm or transformers
    repo: str
    architecture: str  # timm's name, or transformers' model type
    preprocessing: Preprocessing
    pooling: str  # "model" leaves it to the architecture
    about: str = ""
    dimensions: int = 0
    arguments: dict[str, Any] = field(default_factory=dict)
    remove: list[str] = field(default_factory=list)  # submodules cut out, whose weights a checkpoint may still hold
    gpu_precision: str = "fp32"
    mpp: float | None = None
    patch_size: int | None = None


@cache
def presets() -> dict[str, Preset]:
    tables = tomllib.loads(files(__package__).joinpath("presets.toml").read_text(encoding="utf-8"))
    return {
        name: Preset(name=name, **table | {"preprocessing": Preprocessing(**table.get("preprocessing", {}))})
        for name, table in tables.items()
    }
