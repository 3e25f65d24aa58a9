"""One worker, from a job to its outcomes. Every way of running ends up here."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from wsi_features.encoders import weights
from wsi_features.encoders.devices import choose_devices, usable_cores
from wsi_features.encoders.encoder import Blueprint
from wsi_features.encoders.resolve import own_grids
from wsi_features.engine.events import Emit, History, Note, Planned, Words
from wsi_features.engine.items import Target
from wsi_features.engine.loop import Loop, Processor
from wsi_features.engine.pipeline import Pace, Pipeline
from wsi_features.engine.pool import Pool
from wsi_features.engine.units import Output, Unit
from wsi_features.errors import RunError
from wsi_features.job import Job
from wsi_features.launch.calibration import sample
from wsi_features.sources.slide_cohort import SlideCohort
from wsi_features.sources.slide_tiling import TilingUnit
from wsi_features.sources.source import open_source
from wsi_features.store.claims import Claims
from wsi_features.store.files import publish
from wsi_features.store.folder import OutputFolder
from wsi_features.store.presence import Presence, Stopped
from wsi_features.store.recipe import Recipe
from wsi_features.store.scratch import Scratch

if TYPE_CHECKING:
    from wsi_features.encoders.backend import Runner

_GPU_BATCH = 128
_GPU_WINDOW_BYTES = 768 << 20
_CPU_WINDOW_BYTES_PER_THREAD = 8 << 20
_MAX_TILING_THREADS = 8  # each holds a slide's overview


class Work(NamedTuple):
    units: Sequence[Unit[Any]]
    outputs: Sequence[Output]
    words: Words


class Worker:
    """Making one checks the job, and writes nothing."""

    def __init__(self, job: Job, emit: Emit) -> None:
        self._out = OutputFolder(job.out)
        self._runtime = job.runtime
        self._emit = emit
        self._stage = _Tiling(job, emit) if job.only_tiles else _Embedding(job, emit)

    def run(self, stop: threading.Event, history: History | None = None) -> None:
        out, runtime = self._out, self._runtime
        with closing(Presence(out, runtime.lease_seconds)) as presence, suppress(Stopped):
            with presence.turn(stop) as in_use:
                units, outputs, words = self._stage.record(in_use)
            scratch = Scratch(runtime.scratch, int(runtime.scratch_gb * 1e9)) if runtime.scratch else None
            self._emit(Planned({unit.id: unit.weight for unit in units}, tuple(item.name for item in outputs), words))
            loop: Loop[Any, Any] = Loop(Claims(out.claims, runtime.lease_seconds), scratch, self._emit, stop, history)
            loop.run(units, outputs, cache(lambda: self._stage.processor(stop)))
        out.sweep()


class _Tiling:
    def __init__(self, job: Job, emit: Emit) -> None:
        self._redo, self._threads, self._emit = job.redo, job.runtime.threads, emit
        self._cohort = SlideCohort(job, emit)
        if not self._cohort.tiles:
            raise RunError("Every slide has its bag already, so there is nothing to tile.", "Leave out the bags.")
        self._grids = own_grids(job.models.encoders)
        self._cohort.tiling(self._grids)

    def record(self, in_use: bool) -> Work:
        cohort = self._cohort
        rules = cohort.record(cohort.rules(cohort.tiling(self._grids, in_use)))
        return Work(
            [TilingUnit(entry, rules) for entry in cohort.share], [Output(cohort.out.tiles, self._redo)], Words()
        )

    def processor(self, stop: threading.Event) -> Processor[Any, Any]:
        return Pool(min(self._threads or usable_cores(), _MAX_TILING_THREADS), self._emit, stop)


class _Embedding:
    def __init__(self, job: Job, emit: Emit) -> None:
        self._job = job
        self._emit = emit
        self._threads = job.runtime.threads or usable_cores()
        self._source = open_source(job, emit)
        self._blueprints = {item.name: item for item in self._source.encoders}
        self._targets(in_use=False)

    def record(self, in_use: bool) -> Work:
        targets = self._targets(in_use)
        self._source.record(targets)
        targets = [self._calibrated(target, in_use) for target in targets]
        for target in targets:
            target.folder.record(target.recipe, self._blueprints[target.name].origin)
        return Work(self._source.units(), targets, self._source.words)

    def processor(self, stop: threading.Event) -> Processor[Any, Any]:
        return Pipeline(self._start, self._pace, self._emit, stop)

    def _targets(self, in_use: bool) -> list[Target]:
        return [self._target(blueprint, in_use) for blueprint in self._blueprints.values()]

    @cached_property
    def _devices(self) -> list[str]:
        runtime = self._job.runtime
        devices = choose_devices(runtime.device)
        if runtime.data_parallel and len(devices) < 2:
            self._emit(Note(f"--data-parallel has no effect on one device ({devices[0]}).", warning=True))
        return devices if runtime.data_parallel else devices[:1]

    @cached_property
    def _pace(self) -> Pace:
        runtime = self._job.runtime
        if self._devices != ["cpu"]:
            batch_size = runtime.batch_size or _GPU_BATCH * len(self._devices)
            return Pace(self._threads, batch_size, _GPU_WINDOW_BYTES, runtime.checkpoint_seconds)
        # A large batch does not speed a model up here, and delays the checkpoint.
        least, most = (min(runtime.batch_size or _GPU_BATCH, each * self._threads) for each in (4, 32))
        return Pace(
            self._threads, least, _CPU_WINDOW_BYTES_PER_THREAD * self._threads, runtime.checkpoint_seconds, most
        )

    def _target(self, blueprint: Blueprint[Any], in_use: bool) -> Target:
        folder = self._source.folder(blueprint.name)
        precision = self._job.models.precision
        if precision == "auto" and (stored := folder.stored_recipe()) and (in_use or folder.holds_work()):
            precision = stored.precision
        elif precision == "auto":
            precision = blueprint.gpu_precision if self._devices[0].startswith("cuda") else "fp32"
        recipe = Recipe(
            encoder=blueprint.name,
            model=blueprint.identity,
            preprocessing=blueprint.preprocessing.settings(),
            pooling=blueprint.pooling,
            precision=precision,
            stored_dtype=self._job.models.store_dtype,
            probe=blueprint.probe,
            **self._source.recipe(in_use),
        )
        if precision == "int8" and folder.quantised(recipe).exists():
            recipe = replace(recipe, int8_sha256=weights.sha256([folder.quantised(recipe)]))
        return Target(
            folder=folder,
            redo=self._job.redo,
            recipe=folder.reconcile(recipe, in_use),
            preprocessing=blueprint.preprocessing,
            usual_shape=blueprint.usual_shape,
        )

    def _calibrated(self, target: Target, in_use: bool) -> Target:
        if target.recipe.precision != "int8" or target.recipe.int8_sha256:
            return target
        from wsi_features.encoders.quantised import quantise

        self._require_cpu()
        self._emit(Note(f"{target.name}: calibrating int8 on a sample of the input"))
        blueprint = self._blueprints[target.name]
        model = quantise(blueprint, sample(self._source.units(), target.preprocessing), self._threads)
        publish(target.folder.quantised(target.recipe), model.write, target.folder.work, replace=False)
        return self._target(blueprint, in_use)

    def _require_cpu(self) -> None:
        if self._devices != ["cpu"]:
            raise RunError("--precision int8 runs on CPUs only.", "Add --device cpu, or on a GPU use fp16.")

    def _start(self, target: Target) -> Runner:
        from wsi_features.encoders.backend import Backend, Hardware, quantised_runner

        def say(text: str) -> None:
            self._emit(Note(text))

        if target.recipe.precision == "int8":
            self._require_cpu()
            return quantised_runner(target.folder.quantised(target.recipe), target.name, self._threads, say)
        runtime = self._job.runtime
        hardware = Hardware(
            self._devices, self._threads, self._pace.batch_size, runtime.backend == "auto", runtime.compile
        )
        if (blueprint := self._blueprints[target.name]).call:
            from wsi_features.encoders.dual import CallRunner

            return CallRunner(blueprint, self._devices[0], target.recipe.precision, self._threads)
        return Backend(blueprint, target.recipe.precision, hardware, say)
