"""The main job, for Python programs."""

import logging
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict, Unpack

from wsi_features.engine.events import Event, Note, Outcome
from wsi_features.errors import printable
from wsi_features.job import Job
from wsi_features.launch.worker import Worker

StrPath = str | os.PathLike[str]
_log = logging.getLogger("wsi_features")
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
    csv: StrPath | None = None,
    *,
    slides: StrPath | None = None,
    bags: StrPath | None = None,
    out: StrPath = "features",
    encoder: str | Sequence[str] | None = None,
    weights: StrPath | Mapping[str, StrPath] | None = None,
    **options: Unpack[Options],
) -> list[Outcome]:
    """Do what `wsi-features extract` does, in this process, and return an outcome for each slide and encoder.

    A slide that fails is an outcome, not an exception. WsiFeaturesError means that the run as a whole cannot go on.
    """
    if unknown := options.keys() - Options.__optional_keys__:
        why = "; it runs one worker, in this process" if min(unknown) in _COMMAND_LINE_ONLY else ""
        raise TypeError(f"extract() got an unexpected keyword argument {min(unknown)!r}{why}")
    named = {"encoders": encoder and _listed(encoder), "weights": _checkpoints(weights)}
    return _run(Job.from_options(csv=csv, slides=slides, bags=bags, out=out, **named, **options))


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
    return _run(
        Job.from_options(
            "aggregate",
            out=out,
            methods=_listed(method),
            by=by,
            of_encoder=encoder,
            weights=_checkpoints(weights),
            csv=csv,
            id_column=id_column,
            max_patches=max_patches,
            trust_remote_code=trust_remote_code,
            overwrite=overwrite,
            device=device,
        )
    )


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _checkpoints(weights: StrPath | Mapping[str, StrPath] | None) -> list[str]:
    if isinstance(weights, Mapping):
        return [f"{name}={os.fspath(path)}" for name, path in weights.items()]
    return [] if weights is None else [os.fspath(weights)]


def _run(job: Job) -> list[Outcome]:
    outcomes: list[Outcome] = []
    said: set[Note] = set()

    def collect(event: Event) -> None:
        if isinstance(event, Outcome):
            outcomes.append(event)
            if event.state == "failed":
                _log.warning("%s", printable(f"{event.id} failed: {event.reason} {event.remedy}"))
        elif isinstance(event, Note) and event not in said:
            said.add(event)
            _log.log(logging.WARNING if event.warning else logging.INFO, "%s", printable(str(event)))

    Worker(job, collect).run(threading.Event())
    return sorted(outcomes, key=lambda outcome: (outcome.id, outcome.label))
