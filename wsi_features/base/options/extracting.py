"""The options of extract, tile and aggregate, and of the commands for other inputs than slides."""

import hashlib
import json
import re
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Literal

from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import home_expanded, option, options_of
from wsi_features.base.remote.address import Address, Location

DEFAULT_ENCODER = "resnet50_trunc"
SHARD_RECORDS = ".wsi-features"  # hidden, since loaders take every file of the folder for data
MAX_PATCH_SIZE = 8192
POOLINGS = ("cls", "mean", "cls+mean", "tokens")
SEGMENTERS = {"tissue": ("hest", "grandqc"), "artefacts": ("grandqc",)}
Side = Literal["queries", "documents"]
_SEVERAL_GRIDS = "for several grids, write --grid 256@0.5 --grid 256@2"
_DAY = 86_400


def location(value: object) -> Location:
    """Read an option's value as an address, or else as a local path."""
    return Address.parse(str(value)) or home_expanded(str(value))


def _shard(value: object) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/([1-9]\d*)", str(value))
    if not match or int(match[1]) > int(match[2]):
        raise RunError(f"--shard cannot be {value!r}.", "Write I/N, with I from 0 to N-1, or from 1 to N.")
    number = int(match[1])
    count = int(match[2])
    return number % count, count  # N/N is 0/N, so that a user may count from 0 or from 1


def _grid(text: object) -> str:
    """Check a grid such as 256@0.5 or 256px@20x, and write it as SIZE@MPP."""
    plain = str(text).lower().replace(" ", "")
    if plain == "own":
        return plain
    match = re.fullmatch(r"(\d+)(?:px)?@(\d*[.,]?\d+)(mpp|x)?", plain)
    scale = float(match[2].replace(",", ".")) if match else 0
    if not match or not scale:
        raise RunError(f"--grid cannot be {text!r}.", "Write SIZE@MPP, as in 256@0.5, or own for each encoder's own.")
    declared = options_of(Patches)
    is_magnification = match[3] == "x"
    mpp = declared["mpp"].checked(10 / scale if is_magnification else scale)
    size = declared["patch_size"].checked(int(match[1]))
    return f"{size}@{mpp:g}"


def _sample(value: object) -> int | str:
    text = str(value).strip().lower()
    if text == "all":
        return text
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text):
        raise RunError(f"--sample cannot be {value!r}.", "Give a number of patches for each slide, as in 500, or all.")
    return int(text)


@dataclass(frozen=True)
class Listing:
    """What a slide list needs, whether its slides are to be embedded or their features read."""

    id_column: str | None = option(None, "the list's column of ids, if that has an unusual title", "NAME")
    anonymous: bool = option(False, "read a public bucket without credentials")


@dataclass(frozen=True)
class Inputs(Listing):
    """Which slides, and where their files are."""

    csv: Path | None = option(None, "the slide list, CSV or .xlsx (default: every slide under --slides)", "FILE")
    slides: Location | None = option(
        None, "a folder or an address to search for slides (default: the list's folder)", "DIR", parse=location
    )
    bags: Path | None = option(
        None, "existing bags, in DIR or DIR/patches (default: find the tissue and tile it)", "DIR"
    )
    tiles: Path | None = option(None, "in place of slides: each folder of pre-cut tiles under DIR is a bag", "DIR")
    tile_pattern: str | None = option(
        None, "with --tiles: the part of a tile's name that is its bag's id, as in '^(.+?)_'", "REGEX"
    )
    annotations: Path | None = option(None, "drawn regions, as DIR/<id>.geojson or DIR/<id>.xml", "DIR")
    limit: int | None = option(None, "take only the first N", "N")
    shard: tuple[int, int] | None = option(None, "take only the I-th of N fixed parts of the list", "I/N", parse=_shard)
    files: tuple[str, ...] = ()  # slides that were named one by one, in place of a list
    only: tuple[str, ...] = ()  # if any, the ids to work on, which may also be slides that the folder knows
    scales: tuple[tuple[str, float], ...] = ()  # the mpp of slides that state none, by id
    table_name: Path | None = None  # if `csv` is a temporary copy of a table: what it counts as, beside its slides

    @property
    def origin(self) -> Location:
        """Return the list or folder that names the slides. Slides named one by one are known by a digest."""
        table = self.table_name or self.csv
        if table:
            return table
        if self.files:
            return Path(hashlib.sha256(json.dumps(self.files).encode()).hexdigest())
        return self.slides or self.bags or self.tiles or Path()


@dataclass(frozen=True)
class Writing:
    """Where the results go, and which are made again."""

    out: Path = option(Path("features"), "the output folder", "DIR")
    overwrite: bool = option(False, "redo what is finished")
    # With --overwrite, a mark on the files of this run: its workers redo all others.
    redo: str | None = option(None, "")
    redo_changed: bool = option(False, "redo only what is finished and whose inputs have changed since")
    no_pt: bool = option(False, "write only the .h5 files, which halves the disk space")
    max_bad_patches: float = option(
        0.05, "the share of unreadable patches above which a slide fails", "F", limits=(0, 1)
    )


@dataclass(frozen=True)
class Shorthands:
    """Options that stand for others."""

    mag: float | None = option(
        None, "--mpp as a magnification: 20 is 0.5 µm per pixel", "X", limits=(0.1, 200), twice=_SEVERAL_GRIDS
    )
    slide_encoder: str | None = option(None, "make the features that this method needs, and then its vectors", "NAME")


@dataclass(frozen=True)
class Tissue:
    """Which parts of a slide are tiled. None means: as the folder has it."""

    tissue: str | None = option(None, "rules, hest, grandqc, FILE.onnx or FILE.py:FUNCTION (default: rules)", "MODEL")
    artefacts: str | None = option(None, "grandqc takes out folds, pen, bubbles and blur (default: none)", "MODEL")
    min_tissue: float | None = option(
        None, "the share of a patch that must be tissue (default: 0.1)", "F", limits=(0, 1)
    )
    min_sharpness: float | None = option(
        None, "drop blurred patches; from 0 to 1, try 0.5 (default: 0)", "F", limits=(0, 1)
    )
    inside: tuple[str, ...] | None = option(None, "tile only the tissue in this drawn class", "CLASS")
    outside: tuple[str, ...] | None = option(None, "leave out the tissue in this drawn class", "CLASS")
    rules: int | None = None  # the edition of the tissue rules, where a trained model decides it
    nest: tuple[int, float] | None = None  # likewise, the grid that this one lines up with
    segmenter_weights: tuple[str, ...] = ()  # those of --weights that are for --tissue or --artefacts

    @property
    def uses_segmenter(self) -> bool:
        return self.tissue not in (None, "rules") or self.artefacts not in (None, "none")


@dataclass(frozen=True)
class Patches(Tissue):
    """Where patches are cut and how they are coloured. None means: as the folder or the encoder has it."""

    mpp: float | None = option(
        None, "µm per pixel to tile at (default: the encoder's own)", "X", limits=(0.05, 100), twice=_SEVERAL_GRIDS
    )
    patch_size: int | None = option(
        None,
        "in pixels at that scale (default: the encoder's own)",
        "N",
        limits=(8, MAX_PATCH_SIZE),
        twice=_SEVERAL_GRIDS,
    )
    grid: tuple[str, ...] = option(
        (), "tile into a folder such as OUT/256px_0.5mpp; `own` is each encoder's own", "SIZE@MPP", parse=_grid
    )
    overlap: int | None = option(
        None, "pixels that neighbouring patches share (default: 0)", "N", limits=(0, MAX_PATCH_SIZE)
    )
    sample: str | int | None = option(
        None,
        "embed only N patches of each slide; a larger N, or all, adds the rest (default: as the folder has it, or all)",
        "N",
        parse=_sample,
    )
    transparent: str = option(
        "background", "what unscanned pixels become; CLAM and TRIDENT use black", choices=("background", "black")
    )
    stain: str | None = option(
        None, "normalise each slide's stain; pathology encoders seldom need it", choices=("macenko", "reinhard")
    )
    icc: bool = option(False, "convert to sRGB by the slide's colour profile")
    fast_pixels: bool = option(
        False, "read fractional levels and YCbCr JPEG 2000 faster, within 3 grey levels of OpenSlide"
    )
    half_size: bool = option(
        False, "decode tiles at half size where the patches are shrunk that much anyway; it changes the features"
    )


@dataclass(frozen=True)
class Models:
    """Which encoders are run, and how their values are computed and stored."""

    encoders: tuple[str, ...] = option(
        (DEFAULT_ENCODER,), "a preset, timm:NAME, hf:REPO or FILE.py:FUNCTION", "NAME", flags=("--encoder",)
    )
    weights: tuple[str, ...] = option((), "a local checkpoint in place of the model hub's", "[NAME=]PATH")
    precision: str = option(
        "auto",
        "auto is what the folder records; else fp32 on a CPU, and the preset's on a GPU",
        choices=("auto", "fp32", "tf32", "bf16", "fp16", "int8"),
    )
    store_dtype: str = option("float32", "float16 halves the files", choices=("float32", "float16"))
    pooling: str | None = option(None, "tokens stores the whole grid (default: as the authors pool)", choices=POOLINGS)
    trust_remote_code: bool = option(False, "run the Python code of a model's repository")


@dataclass(frozen=True)
class Vectors:
    """What `aggregate` makes, or `extract` after the features."""

    methods: tuple[str, ...] = option(
        (), "mean, max, a slide encoder that `encoders` lists, or FILE.py:FUNCTION", "METHOD", flags=("--with",)
    )
    by: str | None = option(
        None, "a vector for each value of this column, such as case_id (default: each slide)", "COLUMN"
    )
    pool: tuple[str, ...] = option(
        (), "join slides although they differ in this column (with --by), or in their `sample`", "COLUMN"
    )
    of_encoder: str | None = option(
        None, "whose features (default: all that suit the method)", "NAME", flags=("--encoder",)
    )
    max_patches: int | None = option(
        None, "give the slide encoder a fixed sample of each larger bag", "N", limits=(1, 10**9)
    )
    method_weights: tuple[str, ...] = ()


@dataclass(frozen=True)
class Machine:
    """What a command computes on."""

    device: str = option("auto", "auto, cpu, cuda, cuda:0,1 or mps", "D")
    threads: int | None = option(
        None, "for each worker (default: its share of the allotted cores)", "N", limits=(1, 1024)
    )


@dataclass(frozen=True)
class Sharing:
    """How workers share a run."""

    workers: int | None = option(
        None,
        "worker processes (default: one on a CPU; for each GPU, what its cores and memory call for)",
        "N",
        limits=(1, 10_000),
    )
    # NFS caches a file's attributes for 60 s.
    lease_seconds: float = option(90, "how long a silent worker keeps its claim", "S", limits=(1, _DAY))
    hang_seconds: float = option(300, "how long without progress counts as a hang", "S", limits=(1, _DAY))


@dataclass(frozen=True)
class Runtime(Sharing, Machine):
    """All that changes only speed."""

    backend: str = option(
        "auto", "auto compiles for a CPU with OpenVINO; eager is plain PyTorch", choices=("auto", "eager")
    )
    batch_size: int | None = option(
        None,
        "items in a step (default on a GPU: the fastest)",
        "N",
        flags=("--batch-size", "--batch_size"),
        limits=(1, 65_536),
    )
    compile: bool | None = option(
        None, "use torch.compile at once where PyTorch runs the model (default on a GPU: once the work repays it)"
    )
    no_compile: bool = option(False, "never use torch.compile")
    data_parallel: bool = option(False, "spread each batch over the GPUs, in one worker")
    checkpoint_seconds: float = option(30, "the most work that a kill can lose", "S", limits=(0, _DAY))
    scratch: Path | None = option(None, "copy the next inputs to this local folder while the current one runs", "DIR")
    scratch_gb: float = option(50, "the cap on those copies", "N", limits=(0, 10**6))

    def __post_init__(self) -> None:
        if self.compile and self.no_compile:
            raise RunError("--compile and --no-compile contradict each other.", "Give only one of them.")

    @property
    def torch_compile(self) -> bool | None:
        """Whether to use torch.compile, or None if that depends on the work."""
        if self.compile is None and (self.no_compile or self.backend == "eager"):
            return False
        return self.compile


@dataclass(frozen=True)
class ClamStyle:
    """What a CLAM command line changes, beyond our own options. It also puts the files directly under `out`."""

    slide_ext: str = ".svs"
    resize: int | None = 224
    interpolation: str = "bilinear"
    downsample: int = 1


@dataclass(frozen=True, kw_only=True)
class Slides(Writing):
    """All that a job says about its slides."""

    inputs: Inputs
    patches: Patches
    clam: ClamStyle | None
    runtime: Runtime


@dataclass(frozen=True)
class Images:
    """Which loose images `images` embeds."""

    manifest: Path | None = option(
        None, "JSON, JSON Lines or CSV, with image_path or image_paths (default: all)", "FILE"
    )
    root: Path | None = option(None, "where the paths start from (default: the manifest's folder)", "DIR")


@dataclass(frozen=True)
class Shards:
    """Which WebDataset shards are copied with their embeddings, and where to."""

    src: Path = option(MISSING, "the folder of the shards, or one shard", "DIR")
    dest: Path = option(MISSING, "the folder for the copies", "DIR")
    shard_id: int | None = option(None, "only the shard whose name ends in this number", "N")
    key: str | None = option(None, "call the new member <key>.NAME.npy (default: the encoder's name)", "NAME")
    image_key: str | None = option(None, "the ending of the member to embed, if samples have several images", "EXT")


@dataclass(frozen=True)
class Prompts:
    """Which texts `prompts` embeds, and how they are tokenised."""

    jsonl: Path = option(MISSING, "records with prompt, or PLACEHOLDER_prompts and subjects", "FILE")
    pooled_encoder: str | None = option(None, "another model for the pooled vector", "NAME")
    max_length: int | None = option(
        None, "tokens in the sequence (default: 512, or the model's limit)", "N", limits=(2, 32_768)
    )
    padding: str | None = option(
        None, "what the model sees (default: masked; for FLUX, attended)", choices=("masked", "attended")
    )


@dataclass(frozen=True)
class Mining:
    """The queries and documents among which hard negatives are mined."""

    queries: Path | None = option(None, "a .npy, .pt or .h5 matrix, or the output of images or prompts", "PATH")
    documents: Path | None = option(None, "the same, for the documents", "PATH")
    positives: Path | None = option(None, "each query's document index: .npy, .pt, JSON, or one on each line", "FILE")
    dataset: Path | None = option(
        None, "to embed instead: JSON Lines, Parquet or save_to_disk, with query, image and image_filename", "PATH"
    )
    split: str | None = option(None, "of the dataset (default: train)", "NAME")
    top_k: int = option(100, "documents to find for each query", "K", limits=(1, 10**9))


@dataclass(frozen=True)
class RetrievalSide:
    """For mining: the queries or the documents of a dataset, as `listing` has them."""

    side: Side
    listing: Path
