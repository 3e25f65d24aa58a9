"""Timing the reading and the models on a few of the user's own slides, to forecast the whole cohort."""

import math
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from wsi_features.base.cores import usable_cores
from wsi_features.base.errors import RunError, UnitError
from wsi_features.base.options.extracting import Models
from wsi_features.encoders.backends.devices import choose_devices
from wsi_features.engine.batches.items import EncoderOutput
from wsi_features.engine.batches.loading import load_items
from wsi_features.engine.events import Emit, Event, Note
from wsi_features.engine.units import Empty
from wsi_features.extraction.grid_choice import GEOMETRY
from wsi_features.jobs.embedding import Embedding
from wsi_features.jobs.job import Job
from wsi_features.store.folder import OutputFolder
from wsi_features.tools.check.preflight import Finding, Preflight

_SLIDES = 6
_READING_SECONDS = 2
_MODEL_SECONDS = 3
_STEP = 16
_SPARE = 1.25  # cores beyond those for reading: to launch the GPU's work, and to write


@dataclass(frozen=True)
class Forecast:
    slides_timed: int
    devices: list[str]
    cores: int
    opening_seconds: float  # for a slide, with its tiling
    reading_rate: float  # patches a second on one core
    model_rate: float  # patches a second on one GPU, or on all the cores
    hours: float
    disk_bytes: int
    cores_per_gpu: int | None


def forecast(job: Job, preflight: Preflight, emit: Emit) -> Forecast:
    """Time a few slides in a temporary folder, leaving the output folder alone."""

    def pass_on(event: Event) -> None:
        if isinstance(event, Note) and not event.about and event.text not in preflight.warnings:
            emit(event)

    devices = choose_devices(job.runtime.device, lambda _: None)
    runtime = replace(job.runtime, data_parallel=False)
    with TemporaryDirectory(prefix="wsi-features-") as folder:
        grid = replace(
            job.patches, grid=(), **{name: getattr(preflight.tiling, name) for name in GEOMETRY if preflight.tiling}
        )
        trial = replace(job, out=Path(folder), patches=grid, runtime=runtime, models=_as_recorded(job))
        stage = Embedding(trial, pass_on)
        units, outputs, _ = stage.record(in_use=False)
        wanted = _varied([item for item in preflight.slides if item.ok and item.patches])
        timings = [item for unit in units if unit.id in wanted and (item := _time_reading(unit, outputs))]
        if not timings:
            raise RunError("No slide has patches that could be timed.", "Run check without --measure to see why.")
        models = [_time_model(stage, output, [item.sample[output] for item in timings]) for output in outputs]
    patches, slides = preflight.patches, sum(item.ok for item in preflight.slides)
    opening = float(np.mean([item.opening_seconds for item in timings]))
    reading = float(np.average([item.seconds_each for item in timings], weights=[item.count for item in timings]))
    model, cores = sum(seconds for seconds, _ in models), job.runtime.threads or usable_cores()
    core_seconds, on_gpu = patches * reading + slides * opening, devices != ["cpu"]
    if on_gpu:
        cores = cores * len(devices) if job.runtime.threads else cores
        seconds = max(patches * model / len(devices), core_seconds / cores, slides * opening / len(devices))
    else:
        seconds = patches * model + core_seconds / cores
    return Forecast(
        slides_timed=len(timings),
        devices=devices,
        cores=cores,
        opening_seconds=opening,
        reading_rate=1 / reading,
        model_rate=1 / model,
        hours=seconds / 3600,
        disk_bytes=patches * sum((2 - job.no_pt) * row_bytes + 16 for _, row_bytes in models),
        cores_per_gpu=math.ceil(_SPARE * core_seconds / (patches * model)) + 1 if on_gpu else None,
    )


@dataclass(frozen=True)
class _Timing:
    count: int
    opening_seconds: float
    seconds_each: float
    sample: dict[EncoderOutput, np.ndarray]


def _as_recorded(job: Job) -> Models:
    """Give the job the precision that `auto` would take from the output folder."""
    recorded = {recipe.precision for folder in OutputFolder(job.out).encoders() if (recipe := folder.stored_recipe())}
    return (
        replace(job.models, precision=min(recorded))
        if job.models.precision == "auto" and len(recorded) == 1
        else job.models
    )


def _varied(findings: list[Finding]) -> set[str]:
    """Return each kind of slide in proportion to its number."""
    ranked = sorted(findings, key=lambda item: (item.scanner or "", item.mpp or 0, item.patches))
    return {ranked[int((number + 0.5) * len(ranked) / _SLIDES)].slide_id for number in range(_SLIDES) if ranked}


def _time_reading(unit: Any, outputs: Sequence[EncoderOutput]) -> _Timing | None:
    import torch  # noqa: F401  or the first resize would be timed with its import

    began, kinds = time.perf_counter(), {output.preprocessing for output in outputs}
    with suppress(UnitError, Empty, OSError), closing(unit.open()) as items:  # check has reported them
        start = items.count // 2 if items.count > 4000 else 0  # the first rows are short, and share few tiles
        items.start_at(start)
        opened, position, sample = time.perf_counter(), start, None
        while position < items.count and time.perf_counter() - opened < _READING_SECONDS:
            positions = list(range(position, min(position + _STEP, items.count)))
            loaded = load_items(items, positions, kinds, {})
            sample = next((item for item in loaded.values() if not isinstance(item, str)), sample)
            position += len(positions)
        if sample:
            each = (time.perf_counter() - opened) / (position - start)
            return _Timing(items.count, opened - began, each, {item: sample[item.preprocessing] for item in outputs})
    return None


def _time_model(stage: Embedding, output: EncoderOutput, samples: list[np.ndarray]) -> tuple[float, int]:
    """Return the seconds and the stored bytes for a patch. One batch is always queued behind another, as in a run."""
    runner, batch = stage.start(output), list(islice(cycle(samples), stage.batching.batch_size))
    row = runner.submit(batch)()[0].astype(output.recipe.stored_dtype)
    began, batches, waiting = time.perf_counter(), 1, runner.submit(batch)
    while time.perf_counter() - began < _MODEL_SECONDS:
        following = runner.submit(batch)
        waiting()
        waiting, batches = following, batches + 1
    waiting()
    return (time.perf_counter() - began) / (batches * len(batch)), row.nbytes
