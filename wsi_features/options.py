"""The options, in groups, so that each part of the package is handed only its own. Light to import."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from wsi_features.remote.address import Location

DEFAULT_ENCODER = "resnet50_trunc"
DEFAULT_OUT = Path("features")
DEFAULT_MAX_BAD_PATCHES = 0.05
SHARD_RECORDS = ".wsi-features"  # hidden, since loaders take every file of the folder for data
MAX_PATCH_SIZE = 8192
EXPORT_FORMATS = ("clam", "trident", "stamp", "parquet", "anndata", "qupath", "patches")
SEGMENTERS = {"tissue": ("hest", "grandqc"), "artefacts": ("grandqc",)}
CHOICES = {
    "precision": ("auto", "fp32", "tf32", "bf16", "fp16", "int8"),
    "pooling": ("cls", "mean", "cls+mean", "tokens"),
    "store_dtype": ("float32", "float16"),
    "transparent": ("background", "black"),
    "stain": ("macenko", "reinhard"),
    "backend": ("auto", "eager"),
    "padding": ("masked", "attended"),
}
Side = Literal["queries", "documents"]


def flag(option: str) -> str:
    return "--encoder" if option == "encoders" else "--" + option.replace("_", "-")


def listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def home_expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111  which leaves an unknown ~user alone


@dataclass(frozen=True)
class Inputs:
    """Which slides, and where their files are."""

    csv: Path | None = None
    slides: Location | None = None
    bags: Path | None = None
    id_column: str | None = None
    limit: int | None = None
    shard: tuple[int, int] | None = None
    anonymous: bool = False
    annotations: Path | None = None
    files: tuple[str, ...] = ()  # slides that were named one by one, in place of a list
    table_name: Path | None = None  # if `csv` is a temporary copy of a table: what it counts as, beside its slides

    @property
    def origin(self) -> Location:
        """What names the slides."""
        named = Path(hashlib.sha256(json.dumps(self.files).encode()).hexdigest()) if self.files else None
        return self.table_name or self.csv or named or self.slides or self.bags or Path()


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
    half_size: bool = False
    grid: tuple[str, ...] = ()  # each is own, or SIZE@MPP
    stain: str | None = None
    tissue: str | None = None
    artefacts: str | None = None
    inside: tuple[str, ...] | None = None
    outside: tuple[str, ...] | None = None
    min_sharpness: float | None = None
    segmenter_weights: tuple[str, ...] = ()  # those of --weights that are for --tissue or --artefacts

    @property
    def uses_segmenter(self) -> bool:
        return self.tissue not in (None, "rules") or self.artefacts not in (None, "none")


@dataclass(frozen=True)
class Models:
    encoders: tuple[str, ...] = (DEFAULT_ENCODER,)
    weights: tuple[str, ...] = ()
    precision: str = "auto"
    pooling: str | None = None
    store_dtype: str = "float32"
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Vectors:
    """What `aggregate` makes, or `extract` after the features."""

    methods: tuple[str, ...] = ()
    by: str | None = None
    of_encoder: str | None = None
    method_weights: tuple[str, ...] = ()
    max_patches: int | None = None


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
class Slides:
    """All that a job says about its slides."""

    out: Path
    inputs: Inputs
    patches: Patches
    clam: ClamStyle | None
    overwrite: bool
    redo_changed: bool
    max_bad_patches: float
    runtime: Runtime
    no_pt: bool = False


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
