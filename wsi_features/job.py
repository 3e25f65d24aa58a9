"""What a user asks for, as plain checked data. Light to import: the command line reads its defaults here."""

from __future__ import annotations

import numbers
import os
import re
import secrets
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from wsi_features.errors import RunError

DEFAULT_ENCODER = "resnet50_trunc"
MAX_PATCH_SIZE = 8192
CHOICES = {
    "precision": ("auto", "fp32", "bf16", "fp16", "int8"),
    "pooling": ("cls", "mean", "cls+mean", "tokens"),
    "store_dtype": ("float32", "float16"),
    "transparent": ("background", "black"),
    "backend": ("auto", "eager"),
    "padding": ("masked", "attended"),
}
_RANGES = {
    "limit": (0, 10**9),
    "shard_id": (0, 10**9),
    "max_length": (2, 32_768),
    "mpp": (0.05, 100),
    "mag": (0.1, 200),
    "patch_size": (8, MAX_PATCH_SIZE),
    "overlap": (0, MAX_PATCH_SIZE),
    "min_tissue": (0, 1),
    "max_bad_patches": (0, 1),
    "checkpoint_seconds": (0, 86_400),
    "batch_size": (1, 65_536),
    "threads": (1, 1024),
    "workers": (1, 10_000),
    "scratch_gb": (0, 10**6),
    "lease_seconds": (1, 86_400),
    "hang_seconds": (1, 86_400),
}
_WHOLE = ("limit", "shard_id", "max_length", "patch_size", "overlap", "batch_size", "threads", "workers")
Side = Literal["queries", "documents"]
_PATHS = ("csv", "slides", "bags", "out", "scratch", "manifest", "root", "src", "dest", "jsonl")


def flag(option: str) -> str:
    return "--encoder" if option == "encoders" else "--" + option.replace("_", "-")


def home_expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111  which leaves an unknown ~user alone


@dataclass(frozen=True)
class Inputs:
    """Which slides, and where their files are."""

    csv: Path | None = None
    slides: Path | None = None
    bags: Path | None = None
    id_column: str | None = None
    limit: int | None = None
    shard: tuple[int, int] | None = None

    @property
    def origin(self) -> Path:
        """What names the slides."""
        return self.csv or self.slides or self.bags or Path()


@dataclass(frozen=True)
class Patches:
    """Where patches are cut and how they are coloured. None means: what the folder or the encoder says."""

    mpp: float | None = None
    patch_size: int | None = None
    overlap: int | None = None
    min_tissue: float | None = None
    transparent: str = "background"
    icc: bool = False
    fast_pixels: bool = False


@dataclass(frozen=True)
class Models:
    encoders: tuple[str, ...] = (DEFAULT_ENCODER,)
    weights: tuple[str, ...] = ()
    precision: str = "auto"
    pooling: str | None = None
    store_dtype: str = "float32"
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Runtime:
    """All that changes only speed."""

    device: str = "auto"
    backend: str = "auto"
    batch_size: int | None = None
    threads: int | None = None
    data_parallel: bool = False
    compile: bool = False
    checkpoint_seconds: float = 30
    workers: int | None = None
    scratch: Path | None = None
    scratch_gb: float = 50
    lease_seconds: float = 90  # longer than NFS caches a file's attributes (60 s)
    hang_seconds: float = 300


@dataclass(frozen=True)
class ClamStyle:
    """What a CLAM command line changes, beyond our own options. It also puts the files directly under `out`."""

    slide_ext: str = ".svs"
    resize: int | None = 224
    interpolation: str = "bilinear"
    downsample: int = 1


@dataclass(frozen=True)
class Images:
    manifest: Path | None = None
    root: Path | None = None


@dataclass(frozen=True)
class Shards:
    src: Path
    dest: Path
    shard_id: int | None = None
    key: str | None = None
    image_key: str | None = None


@dataclass(frozen=True)
class Prompts:
    jsonl: Path
    pooled_encoder: str | None = None
    max_length: int | None = None
    padding: str | None = None


@dataclass(frozen=True)
class RetrievalSide:
    """For mining: the queries or the documents of a dataset, as `listing` has them."""

    side: Side
    listing: Path


SOURCES = {"images": Images, "shards": Shards, "prompts": Prompts}


@dataclass(frozen=True)
class Job:
    inputs: Inputs = field(default_factory=Inputs)
    patches: Patches = field(default_factory=Patches)
    models: Models = field(default_factory=Models)
    runtime: Runtime = field(default_factory=Runtime)
    out: Path = Path("features")
    redo: str | None = None  # with --overwrite, a mark on the files of this run: its workers redo all others
    redo_changed: bool = False
    only_tiles: bool = False
    max_bad_patches: float = 0.05
    clam: ClamStyle | None = None
    source: Images | Shards | Prompts | RetrievalSide | None = None  # None: slides

    @property
    def overwrite(self) -> bool:
        return self.redo is not None

    @classmethod
    def from_options(cls, command: str = "extract", /, **options: Any) -> Job:
        """Check flat options and sort them into their groups. An option that is None takes its default."""
        given = {name: _checked(name, value) for name, value in options.items() if value is not None}
        if "mag" in given:
            if "mpp" in given:
                raise RunError("--mag and --mpp say the same.", "Give only one of them.")
            given["mpp"] = _checked("mpp", 10 / given.pop("mag"))
        if given.pop("overwrite", False):
            given.setdefault("redo", secrets.token_hex(8))

        def take(group: Any) -> Any:
            return group(**{item.name: given.pop(item.name) for item in fields(group) if item.name in given})

        groups = [take(group) for group in (Inputs, Patches, Models, Runtime)]
        if command in SOURCES:
            given["source"] = source = take(SOURCES[command])
            if isinstance(source, Shards):  # hidden, since loaders take every file of the folder for data
                given["out"] = source.dest / ".wsi-features"
        job = cls(*groups, **given)
        if job.runtime.compile and job.runtime.data_parallel:
            raise RunError(
                "--compile and --data-parallel do not combine.", "Drop --data-parallel: a worker per GPU is faster."
            )
        return job


def _checked(name: str, value: Any) -> Any:
    if name in CHOICES and value not in CHOICES[name]:
        raise RunError(f"{flag(name)} cannot be {value!r}.", f"Choose from {', '.join(CHOICES[name])}.")
    if name in _RANGES:
        if not isinstance(value, numbers.Real) or (name in _WHOLE and value % 1):
            raise RunError(f"{flag(name)} cannot be {value!r}.", f"Give a {'whole ' * (name in _WHOLE)}number.")
        number: Any = value
        value = int(number) if name in _WHOLE or isinstance(number, numbers.Integral) else float(number)
        low, high = _RANGES[name]
        if not low <= value <= high:
            raise RunError(f"{flag(name)} {value} is out of range.", f"Give a value from {low:,} to {high:,}.")
    if name == "shard":
        match = re.fullmatch(r"(\d+)/([1-9]\d*)", str(value))
        if not match or int(match[1]) > int(match[2]):
            raise RunError(f"--shard cannot be {value!r}.", "Write I/N, with I from 0 to N-1, or from 1 to N.")
        return int(match[1]) % int(match[2]), int(match[2])
    if name in _PATHS:
        return home_expanded(value)
    return tuple(value) if isinstance(value, list) else value
