"""One worker, from a job to its outcomes. Every way of running ends up here."""

from __future__ import annotations

import threading
from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from wsi_features.encoders import weights
from wsi_features.encoders.devices import choose_devices, usable_cores
from wsi_features.encoders.encoder import Blueprint
from wsi_features.engine.events import Emit, History, Note, Planned
from wsi_features.engine.loop import Loop
from wsi_features.engine.pipeline import Pace, Pipeline
from wsi_features.engine.units import Target
from wsi_features.errors import RunError
from wsi_features.job import Job
from wsi_features.launch.calibration import sample
from wsi_features.sources.source import open_source
from wsi_features.store.claims import Claims
from wsi_features.store.files import publish
from wsi_features.store.folder import OutputFolder
from wsi_features.store.recipe import Recipe
from wsi_features.store.scratch import Scratch

if TYPE_CHECKING:
    from wsi_features.encoders.backend import Runner

_GPU_BATCH = 128
_GPU_WINDOW_BYTES = 768 << 20
_CPU_WINDOW_BYTES_PER_THREAD = 8 << 20


class Worker:
    """Making one checks the job, and writes nothing."""

    def __init__(self, job: Job, emit: Emit) -> None:
        self._job = job
        self._emit = emit
        self._threads = job.runtime.threads or usable_cores()
        self._source = open_source(job, emit)
        self._blueprints = {self._target(item): item for item in self._source.blueprints()}

    def run(self, stop: threading.Event, history: History | None = None) -> None:
        job, runtime = self._job, self._job.runtime
        self._source.record(list(self._blueprints))
        self._blueprints = {self._calibrated(target): blueprint for target, blueprint in self._blueprints.items()}
        targets = list(self._blueprints)
        for target in targets:
            target.folder.record(target.recipe, self._blueprints[target].origin)
        claims = Claims(OutputFolder(job.out).claims, runtime.lease_seconds)
        scratch = Scratch(runtime.scratch, int(runtime.scratch_gb * 1e9)) if runtime.scratch else None
        pipeline = cache(lambda: Pipeline(self._start, self._pace, self._emit, stop))
        units, names = self._source.units(), tuple(target.name for target in targets)
        self._emit(Planned({unit.id: unit.weight for unit in units}, names, self._source.words))
        Loop(claims, scratch, self._emit, stop).run(units, targets, pipeline, history or History())
        OutputFolder(job.out).sweep()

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

    def _target(self, blueprint: Blueprint[Any]) -> Target:
        folder = self._source.folder(blueprint.name)
        precision = self._job.models.precision
        if precision == "auto" and (stored := folder.stored_recipe()) and folder.holds_work():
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
            **self._source.recipe(),
        )
        if precision == "int8" and folder.quantised(recipe).exists():
            recipe = replace(recipe, int8_sha256=weights.sha256([folder.quantised(recipe)]))
        return Target(folder, folder.reconcile(recipe), blueprint.preprocessing)

    def _calibrated(self, target: Target) -> Target:
        if target.recipe.precision != "int8" or target.recipe.int8_sha256:
            return target
        from wsi_features.encoders.quantised import quantise

        self._require_cpu()
        self._emit(Note(f"{target.name}: calibrating int8 on a sample of the input"))
        blueprint = self._blueprints[target]
        model = quantise(blueprint, sample(self._source.units(), target.preprocessing), self._threads)
        publish(target.folder.quantised(target.recipe), model.write, target.folder.work, replace=False)
        return self._target(blueprint)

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
        if (blueprint := self._blueprints[target]).call:
            from wsi_features.encoders.dual import CallRunner

            return CallRunner(blueprint, self._devices[0], target.recipe.precision, self._threads)
        return Backend(blueprint, target.recipe.precision, hardware, say)
