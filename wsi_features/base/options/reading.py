"""The options of the commands that read features."""

from dataclasses import MISSING, dataclass
from functools import partial
from pathlib import Path

from wsi_features.base.memory_table import MemoryTable
from wsi_features.base.options.declaring import option, table_source
from wsi_features.base.options.extracting import Listing, location
from wsi_features.base.remote.address import Location


@dataclass(frozen=True)
class Reading(Listing):
    """What every reader of a cohort takes."""

    csv: Path | MemoryTable | None = option(
        None,
        "a list that chooses the slides; its columns replace the folder's",
        "FILE",
        parse=partial(table_source, option_flag="--csv"),
    )
    clinical: Path | MemoryTable | None = option(
        None,
        "a table with a row for each patient, joined by patient or TCGA barcode",
        "FILE",
        parse=partial(table_source, option_flag="--clinical"),
    )
    patient_column: str | None = option(None, "the column of patients; slide_id makes each slide a patient", "COLUMN")
    patient_pattern: str | None = option(None, "the part of a slide's id that names its patient", "REGEX")
    where: tuple[str, ...] = option(
        (), "only the slides for which it holds, such as 'age>40', stain=HE or centre=C,D", "CONDITION"
    )
    slides: Location | None = option(None, "where the slides lie, if they have moved", "DIR", parse=location)
    inside: tuple[str, ...] = option((), "only the patches in this drawn class, or in MAP:CLASS", "CLASS")
    outside: tuple[str, ...] = option((), "leave out the patches in this drawn class, or in MAP:CLASS", "CLASS")


@dataclass(frozen=True)
class Showing:
    """What goes into a page or an export."""

    encoder: str | None = option(None, "which of the folder's encoders", "NAME")
    model: tuple[Path, ...] = option((), "a folder of train or predict, for its attention", "DIR")
    column: tuple[str, ...] = option((), "also put in this column, though it could identify someone", "COLUMN")


@dataclass(frozen=True)
class Serving:
    """How the viewer is served."""

    port: int = option(0, "on this machine's loopback; 0 takes a free one", "N", limits=(0, 65_535))
    at: str | None = option(None, "the slide to open, and perhaps a patch of it", "SLIDE[@X,Y]")
    no_browser: bool = option(False, "only print the address")


@dataclass(frozen=True)
class Verifying:
    """What `verify` checks besides the files themselves."""

    recompute: int = option(0, "embed N patches of each slide again", "N")
    against: Path | None = option(None, "compare with features from CLAM or TRIDENT", "DIR")
    weights: str | None = option(None, "where the checkpoint is now, if it has moved", "PATH")
    trust_remote_code: bool = option(False, "as for extract")


@dataclass(frozen=True)
class Exporting:
    """What `export` writes, and where."""

    format: str = option(
        MISSING,
        "whose layout to write",
        choices=("clam", "trident", "stamp", "parquet", "anndata", "qupath", "patches"),
    )
    to: Path = option(MISSING, "a new folder", "DIR")
    shards: bool = option(False, "for patches: a WebDataset shard for each slide")
    image_format: str = option("png", "for patches", choices=("png", "jpg"))
    pool: tuple[str, ...] = option((), "export slides although they differ in their `sample`", "sample")
