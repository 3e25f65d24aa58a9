"""The main job, for Python programs."""

import logging
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, TypedDict, Unpack

import pandas as pd

from wsi_features.engine.events import Advanced, Event, Note, Outcome, Planned
from wsi_features.errors import RunError, printable
from wsi_features.job import Job
from wsi_features.launch.worker import Worker
from wsi_features.options import home_expanded, listed
from wsi_features.quiet_progress import QuietProgress
from wsi_features.remote.address import Address
from wsi_features.slides.lists.entries import is_one_slide
from wsi_features.store.identity import digest

StrPath = str | os.PathLike[str]
_log = logging.getLogger("wsi_features")
_LONGEST_COMMAND = 4000
_COMMAND_LINE_ONLY = ("workers", "ray", "hang_seconds")


class Options(TypedDict, total=False):
    """The command line's options of the same names."""

    id_column: str
    limit: int
    shard: str
    anonymous: bool
    overwrite: bool
    redo_changed: bool
    mpp: float
    mag: float
    patch_size: int
    overlap: int
    grid: str | Sequence[str]
    min_tissue: float
    min_sharpness: float
    tissue: StrPath
    artefacts: StrPath
    annotations: StrPath
    inside: str | Sequence[str]
    outside: str | Sequence[str]
    stain: Literal["macenko", "reinhard"]
    no_pt: bool
    slide_encoder: str
    max_patches: int
    transparent: Literal["background", "black"]
    icc: bool
    fast_pixels: bool
    half_size: bool
    max_bad_patches: float
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16", "int8"]
    pooling: Literal["cls", "mean", "cls+mean", "tokens"]
    store_dtype: Literal["float32", "float16"]
    trust_remote_code: bool
    device: str
    backend: Literal["auto", "eager"]
    batch_size: int
    threads: int
    data_parallel: bool
    compile: bool
    checkpoint_seconds: float
    scratch: StrPath
    scratch_gb: float
    lease_seconds: float


def extract(
    csv: StrPath | Iterable[StrPath] | pd.DataFrame | None = None,
    *,
    slides: StrPath | Iterable[StrPath] | None = None,
    bags: StrPath | None = None,
    out: StrPath = "features",
    encoder: str | Sequence[str] | None = None,
    weights: StrPath | Mapping[str, StrPath] | None = None,
    **options: Unpack[Options],
) -> list[Outcome]:
    """Do what `wsi-features extract` does, in this process, and return an outcome for each slide and encoder.

    The first argument is a list's file, a pandas table with its columns, several slides, one slide, or a folder.
    A slide that fails is an outcome, not an exception. WsiFeaturesError means that the run as a whole cannot go on.
    """
    if unknown := options.keys() - Options.__optional_keys__:
        why = "; it runs one worker, in this process" if min(unknown) in _COMMAND_LINE_ONLY else ""
        raise TypeError(f"extract() got an unexpected keyword argument {min(unknown)!r}{why}")
    named = {"encoders": encoder and listed(encoder), "weights": _checkpoints(weights)}
    with TemporaryDirectory(prefix="wsi-features-") as folder:
        inputs = _inputs(csv, slides, Path(folder))
        return _run("extract", **inputs, bags=bags, out=out, **named, **options)


def _inputs(first: object, slides: object, temporary: Path) -> dict[str, object]:
    if first is None and not isinstance(slides, str | os.PathLike):
        first, slides = slides, None
    if isinstance(first, pd.DataFrame):
        text = first.to_csv(index=any(first.index.names) and not set(first.index.names) & set(first.columns))
        (path := temporary / "table.csv").write_text(text, "utf-8")
        return {"csv": path, "table_name": Path(digest(text)), "slides": slides}
    if isinstance(first, str | os.PathLike):
        place = Address.parse(os.fspath(first)) or home_expanded(first)
        if not is_one_slide(place):
            return (
                {"slides": first}
                if isinstance(place, Path) and place.is_dir() and not slides
                else {"csv": first, "slides": slides}
            )
        first = [first]
    if isinstance(first, Iterable):
        if not (files := [os.fspath(item) for item in first]):
            raise RunError("No slides were named.", "The list of paths is empty.")
        return {"files": files, "slides": slides}
    return {"csv": first, "slides": slides}


def aggregate(
    out: StrPath,
    method: str | Sequence[str] = "mean",
    *,
    by: str | None = None,
    encoder: str | None = None,
    weights: StrPath | Mapping[str, StrPath] | None = None,
    csv: StrPath | None = None,
    id_column: str | None = None,
    max_patches: int | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    device: str = "auto",
) -> list[Outcome]:
    """Do what `wsi-features aggregate` does, in this process. `load_vectors` reads the result."""
    chosen = {"methods": listed(method), "by": by, "of_encoder": encoder, "csv": csv, "id_column": id_column}
    model = {"weights": _checkpoints(weights), "max_patches": max_patches, "trust_remote_code": trust_remote_code}
    return _run("aggregate", out=out, overwrite=overwrite, device=device, **chosen, **model)


def _checkpoints(weights: StrPath | Mapping[str, StrPath] | None) -> list[str]:
    if isinstance(weights, Mapping):
        return [f"{name}={os.fspath(path)}" for name, path in weights.items()]
    return [] if weights is None else [os.fspath(weights)]


def _run(function: str, /, **options: object) -> list[Outcome]:
    given = ", ".join(f"{name}={value!r}" for name, value in options.items() if value)
    job = Job.from_options(function, **options, command=f"wsi_features.{function}({given[:_LONGEST_COMMAND]})")
    outcomes, said, progress = Outcomes(), set[Note](), QuietProgress()

    def collect(event: Event) -> None:
        if isinstance(event, Planned):
            progress.task(", ".join(event.encoders), len(event.weights) * len(event.encoders))
        elif isinstance(event, Advanced):
            progress.remark(f"{event.id}: {event.position:,} of {event.count:,} patches")
        elif isinstance(event, Outcome):
            outcomes.append(event)
            progress.advance()
            if event.state == "failed":
                _log.warning("%s", printable(f"{event.id} failed: {event.reason} {event.remedy}"))
        elif isinstance(event, Note) and event not in said:
            said.add(event)
            _log.log(logging.WARNING if event.warning else logging.INFO, "%s", printable(str(event)))

    with progress:
        Worker(job, collect).run(threading.Event())
    outcomes.sort(key=lambda outcome: (outcome.id, outcome.label))
    return outcomes


class Outcomes(list[Outcome]):
    """A list that prints as a table."""

    def __repr__(self) -> str:
        return self._table.to_string(index=False, max_rows=40)

    def _repr_html_(self) -> str:
        return self._table.to_html(index=False, max_rows=40)

    @property
    def _table(self) -> pd.DataFrame:
        rows = [
            {name: printable(value) if isinstance(value, str) else value for name, value in vars(item).items()}
            for item in self
        ]
        return pd.DataFrame(rows).loc[:, lambda table: table.astype(bool).any()]
