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
from wsi_features.tools.check.preflight import COORDS_BYTES, Finding, Preflight

_TIMED_SLIDES = 6
_READING_SECONDS = 2
_MODEL_SECONDS = 3
_PATCHES_AT_A_TIME = 16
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


@dataclass(frozen=True)
class _Timing:
    """How long one slide took to open and to read."""

    count: int  # of its patches
    opening_seconds: float
    seconds_each: float
    sample: dict[EncoderOutput, np.ndarray]  # one of its patches, prepared for each encoder


def forecast(job: Job, preflight: Preflight, emit: Emit) -> Forecast:
    """Time a few slides in a temporary folder, leaving the output folder alone."""

    def pass_on(event: Event) -> None:
        if isinstance(event, Note) and not event.about and event.text not in preflight.warnings:
            emit(event)

    devices = choose_devices(job.runtime.device, lambda _: None)
    runtime = replace(job.runtime, data_parallel=False)
    with TemporaryDirectory(prefix="wsi-features-") as folder:
        geometry = {name: getattr(preflight.tiling, name) for name in GEOMETRY} if preflight.tiling else {}
        grid = replace(job.patches, grid=(), **geometry)
        trial = replace(job, out=Path(folder), patches=grid, runtime=runtime, models=_as_recorded(job))
        stage = Embedding(trial, pass_on)
        units, outputs, _ = stage.record(in_use=False)
        wanted = _varied([finding for finding in preflight.slides if finding.ok and finding.patches])
        timings = []
        for unit in units:
            timing = _time_reading(unit, outputs) if unit.id in wanted else None
            if timing:
                timings.append(timing)
        if not timings:
            raise RunError("No slide has patches that could be timed.", "Run check without --measure to see why.")
        models = [_time_model(stage, output, [timing.sample[output] for timing in timings]) for output in outputs]
    return _extrapolate(job, preflight, devices, timings, models)


def _extrapolate(
    job: Job, preflight: Preflight, devices: list[str], timings: list[_Timing], models: list[tuple[float, int]]
) -> Forecast:
    """Scale the timings up to the cohort. `models` has each encoder's seconds and stored bytes for a patch."""
    patches = preflight.patches
    slides = sum(finding.ok for finding in preflight.slides)
    opening = float(np.mean([timing.opening_seconds for timing in timings]))  # seconds for a slide
    counts = [timing.count for timing in timings]
    reading = float(np.average([timing.seconds_each for timing in timings], weights=counts))  # seconds for a patch
    model = sum(seconds for seconds, _ in models)  # seconds for a patch, in all the encoders
    cores = job.runtime.threads or usable_cores()
    core_seconds = patches * reading + slides * opening
    copies = 1 if job.no_pt else 2  # the .h5, and the .pt
    on_gpu = devices != ["cpu"]
    if on_gpu:
        if job.runtime.threads:
            cores *= len(devices)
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
        disk_bytes=patches * sum(copies * row_bytes + COORDS_BYTES for _, row_bytes in models),
        cores_per_gpu=math.ceil(_SPARE * core_seconds / (patches * model)) + 1 if on_gpu else None,
    )


def _as_recorded(job: Job) -> Models:
    """Give the job the precision that `auto` would take from the output folder."""
    recipes = [folder.stored_recipe() for folder in OutputFolder(job.out).encoders()]
    recorded = {recipe.precision for recipe in recipes if recipe}
    if job.models.precision == "auto" and len(recorded) == 1:
        return replace(job.models, precision=recorded.pop())
    return job.models


def _varied(findings: list[Finding]) -> set[str]:
    """Choose a few slides, with each kind in proportion to its number."""
    if not findings:
        return set()
    ranked = sorted(findings, key=lambda finding: (finding.scanner or "", finding.mpp or 0, finding.patches))
    return {ranked[int((number + 0.5) * len(ranked) / _TIMED_SLIDES)].slide_id for number in range(_TIMED_SLIDES)}


def _time_reading(unit: Any, outputs: Sequence[EncoderOutput]) -> _Timing | None:
    import torch  # noqa: F401  or the first resize would be timed with its import

    began = time.perf_counter()
    kinds = {output.preprocessing for output in outputs}
    with suppress(UnitError, Empty, OSError), closing(unit.open()) as items:  # check has reported them
        start = items.count // 2 if items.count > 4000 else 0  # the first rows are short, and share few tiles
        items.start_at(start)
        opened = time.perf_counter()
        position = start
        sample = None
        while position < items.count and time.perf_counter() - opened < _READING_SECONDS:
            positions = list(range(position, min(position + _PATCHES_AT_A_TIME, items.count)))
            loaded = load_items(items, positions, kinds, {})
            readable = [patch for patch in loaded.values() if not isinstance(patch, str)]
            if readable:
                sample = readable[0]
            position += len(positions)
        if sample:
            each = (time.perf_counter() - opened) / (position - start)
            by_output = {output: sample[output.preprocessing] for output in outputs}
            return _Timing(items.count, opened - began, each, by_output)
    return None


def _time_model(stage: Embedding, output: EncoderOutput, samples: list[np.ndarray]) -> tuple[float, int]:
    """Return the seconds and the stored bytes for a patch. One batch is always queued behind another, as in a run."""
    runner = stage.start(output)
    batch = list(islice(cycle(samples), stage.batching.batch_size))
    row = runner.submit(batch)()[0].astype(output.recipe.stored_dtype)
    began = time.perf_counter()
    batches = 1
    waiting = runner.submit(batch)
    while time.perf_counter() - began < _MODEL_SECONDS:
        following = runner.submit(batch)
        waiting()
        waiting = following
        batches += 1
    waiting()
    return (time.perf_counter() - began) / (batches * len(batch)), row.nbytes
