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
from wsi_features.options import DEFAULT_ENCODER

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
    encoder: str | Sequence[str] = DEFAULT_ENCODER,
    weights: StrPath | Mapping[str, StrPath] | None = None,
    **options: Unpack[Options],
) -> list[Outcome]:
    """Do what `wsi-features extract` does, in this process, and return an outcome for each slide and encoder.

    A slide that fails is an outcome, not an exception. WsiFeaturesError means that the run as a whole cannot go on.
    """
    if unknown := options.keys() - Options.__optional_keys__:
        why = "; it runs one worker, in this process" if min(unknown) in _COMMAND_LINE_ONLY else ""
        raise TypeError(f"extract() got an unexpected keyword argument {min(unknown)!r}{why}")
    if isinstance(weights, Mapping):
        checkpoints = [f"{name}={os.fspath(path)}" for name, path in weights.items()]
    else:
        checkpoints = [] if weights is None else [os.fspath(weights)]
    encoders = [encoder] if isinstance(encoder, str) else list(encoder)
    job = Job.from_options(
        csv=csv, slides=slides, bags=bags, out=out, encoders=encoders, weights=checkpoints, **options
    )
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
