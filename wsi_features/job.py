"""What a user asks for, as plain checked data. Light to import: the command line reads its defaults here."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from wsi_features.errors import RunError

DEFAULT_ENCODER = "resnet50_trunc"
MAX_PATCH_SIZE = 8192
CHOICES = {
    "precision": ("auto", "fp32", "bf16", "fp16", "int8"),
    "transparent": ("background", "black"),
    "backend": ("auto", "eager"),
}
_RANGES = {
    "limit": (0, 10**9),
    "mpp": (0.05, 100),
    "patch_size": (8, MAX_PATCH_SIZE),
    "overlap": (0, MAX_PATCH_SIZE),
    "min_tissue": (0, 1),
    "max_bad_patches": (0, 1),
    "checkpoint_seconds": (0, 86_400),
    "batch_size": (1, 65_536),
    "threads": (1, 1024),
}
_PATHS = ("csv", "slides", "bags", "out")


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


@dataclass(frozen=True)
class Inputs:
    """Which slides, and where their files are."""

    csv: Path | None = None
    slides: Path | None = None
    bags: Path | None = None
    id_column: str | None = None
    limit: int | None = None


@dataclass(frozen=True)
class Patches:
    """Where patches are cut and how they are coloured. None means: what the folder or the encoder says."""

    mpp: float | None = None
    patch_size: int | None = None
    overlap: int | None = None
    min_tissue: float | None = None
    transparent: str = "background"
    icc: bool = False


@dataclass(frozen=True)
class Models:
    encoders: tuple[str, ...] = (DEFAULT_ENCODER,)
    weights: tuple[str, ...] = ()
    precision: str = "auto"


@dataclass(frozen=True)
class Runtime:
    """All that changes only speed."""

    device: str = "auto"
    backend: str = "auto"
    batch_size: int | None = None
    threads: int | None = None
    data_parallel: bool = False
    checkpoint_seconds: float = 30


@dataclass(frozen=True)
class ClamStyle:
    """What a CLAM command line changes, beyond our own options. It also puts the files directly under `out`."""

    slide_ext: str = ".svs"
    resize: int | None = 224
    interpolation: str = "bilinear"
    downsample: int = 1


@dataclass(frozen=True)
class Job:
    inputs: Inputs = field(default_factory=Inputs)
    patches: Patches = field(default_factory=Patches)
    models: Models = field(default_factory=Models)
    runtime: Runtime = field(default_factory=Runtime)
    out: Path = Path("features")
    overwrite: bool = False
    max_bad_patches: float = 0.05
    clam: ClamStyle | None = None

    @classmethod
    def from_options(cls, **options: Any) -> Job:
        """Check flat options and sort them into their groups. An option that is None takes its default."""
        given = {name: _checked(name, value) for name, value in options.items() if value is not None}

        def take(group: Any) -> Any:
            return group(**{item.name: given.pop(item.name) for item in fields(group) if item.name in given})

        groups = [take(group) for group in (Inputs, Patches, Models, Runtime)]
        return cls(*groups, **given)


def _checked(name: str, value: Any) -> Any:
    if name in CHOICES and value not in CHOICES[name]:
        raise RunError(f"{flag(name)} cannot be {value!r}.", f"Choose from {', '.join(CHOICES[name])}.")
    if name in _RANGES:
        low, high = _RANGES[name]
        if not low <= value <= high:
            raise RunError(f"{flag(name)} {value} is out of range.", f"Give a value from {low:,} to {high:,}.")
    if name in _PATHS:
        return Path(value).expanduser()
    return tuple(value) if isinstance(value, list) else value
