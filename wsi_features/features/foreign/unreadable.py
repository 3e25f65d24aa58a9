"""Saying what a folder holds, when that is no features that we can read."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from wsi_features.base.errors import RunError, UnitError
from wsi_features.features.foreign.finding import walk

AS_ARRAYS = "Save each slide's features as one array of the shape (patches, values), in SLIDE.npy, .h5 or .pt."
_KINDS = {
    ".csv": "CSV",
    ".csv.gz": "CSV",
    ".tsv": "TSV",
    ".parquet": "Parquet",
    ".zarr": "Zarr",
    ".pkl": "pickle",
    ".pickle": "pickle",
    ".tfrecords": "TFRecord",
    ".safetensors": "safetensors",
    ".h5ad": "AnnData",
    ".mat": "MATLAB",
}
_PATCH_NAME = re.compile(r"\d+|.*(tile|patch)[_-]?\d+|(.*\D)?\d+[_,-] ?(y[_-]?)?\d+\)?", re.I)


def no_features(root: Path, errors: Sequence[UnitError]) -> RunError:
    """Explain an empty search. `errors` are those of the files that were tried."""
    if errors:
        return RunError(f"{root} holds no features that we can read. {errors[0].cause}", errors[0].remedy)
    kinds: dict[Path, str] = {}
    for folder, names in walk(root):
        for path in [folder, *(folder / name for name in names)]:
            for ending, kind in _KINDS.items():
                if path.name.lower().endswith(ending):
                    kinds[path] = kind
    usual = "Give the folder that was extract's --out, or another tool's folder of .h5, .pt or .npy files."
    if not kinds:
        return RunError(f"{root} holds no features.", usual)
    kind, count = Counter(kinds.values()).most_common(1)[0]
    example = next(path for path in kinds if kinds[path] == kind).relative_to(root)
    return RunError(
        f"{root} holds no features that we can read, but {count:,} {kind} file(s), such as {example}.",
        f"{usual} If those are features: {AS_ARRAYS}",
    )


def are_patch_names(names: Iterable[str]) -> bool:
    """Whether files are numbered, or named after places, as patches are."""
    return all(_PATCH_NAME.fullmatch(name) for name in names)
