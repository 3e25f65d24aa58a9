"""One worker, from a job to its outcomes. Every way of running ends up here."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from wsi_features.base.cores import usable_cores
from wsi_features.base.errors import RunError
from wsi_features.encoders.backends.devices import device_name
from wsi_features.encoders.vision.resolve import own_grids
from wsi_features.engine.events import Emit, Event, History, Holding, Planned, Words, warner
from wsi_features.engine.loop import Loop, Processor, split_known
from wsi_features.engine.pool import Pool
from wsi_features.engine.units import Output
from wsi_features.extraction.job import Job
from wsi_features.extraction.slides.grid_choice import require_same_grid
from wsi_features.extraction.slides.grid_plan import GridPlan
from wsi_features.extraction.slides.several_grids import TilingOfGrids
from wsi_features.extraction.slides.tiling import TilingUnit
from wsi_features.jobs.aggregation import Aggregation
from wsi_features.jobs.embedding import Embedding
from wsi_features.jobs.stage import Stage, Work
from wsi_features.store.claims import Claims
from wsi_features.store.folder import OutputFolder
from wsi_features.store.gone import afresh
from wsi_features.store.presence import Presence, Stopped
from wsi_features.store.runs import record_run
from wsi_features.store.scratch import Scratch

_MAX_TILING_THREADS = 8  # each holds a slide's overview


class Worker:
    """A worker checks the job when it is made, and writes nothing then."""

    def __init__(self, job: Job, emit: Emit) -> None:
        self._out = OutputFolder(job.out)
        self._job = job
        self._runtime = job.runtime
        self._emit = emit
        self._stages: list[Stage] = []
        if job.vectors.methods and not job.only_tiles:
            self._stages.append(afresh(Aggregation, job, emit))
        if not job.only_vectors:
            first: Callable[[Job, Emit], Stage] = _Tiling if job.only_tiles else Embedding
            self._stages.insert(0, afresh(first, job, emit))

    def run(self, stop: threading.Event, history: History | None = None) -> None:
        presence = Presence(self._out, self._runtime.lease_seconds, warner(self._emit))
        with closing(presence), suppress(Stopped):
            ids = set(self._job.inputs.only) or None
            for stage in self._stages:
                with presence.settings_lock(stop) as in_use:
                    work = afresh(stage.record, in_use)
                if ids is not None:  # with --shard or --limit, the other slides are not this run's to fail
                    work = work._replace(units=[unit for unit in work.units if unit.id in ids])
                ids = {unit.id for unit in work.units}
                with closing(stage):
                    self._work(stage, work, stop, (history or History()).under(stage.prefix))
                if stop.is_set():
                    break
                with presence.settings_lock(stop):
                    afresh(stage.conclude)
        self._out.sweep()

    def _work(self, stage: Stage, work: Work, stop: threading.Event, history: History) -> None:
        (units, outputs, words), runtime = work, self._runtime

        def emit(event: Event) -> None:
            self._emit(replace(event, id=stage.prefix + event.id) if isinstance(event, Holding) else event)

        known, units = afresh(split_known, units, outputs)
        root = runtime.scratch or (Path(tempfile.gettempdir()) if any(unit.needs_copy for unit in units) else None)
        scratch = Scratch(root, int(runtime.scratch_gb * 1e9)) if root else None
        weights = {outcome.id: 0 for outcome in known} | {unit.id: unit.weight for unit in units}
        emit(Planned(weights, tuple(item.label for item in outputs), words, runtime.device != "cpu", known))
        loop: Loop[Any, Any] = Loop(Claims(self._out.claims, runtime.lease_seconds), scratch, emit, stop, history)
        loop.run(units, outputs, cache(lambda: afresh(self._begin, stage, work, stop)))

    def _begin(self, stage: Stage, work: Work, stop: threading.Event) -> Processor[Any, Any]:
        # Only a run that has something to do is recorded.
        for output in work.outputs if self._job.source is None else ():
            device, weights = stage.provenance(output)
            record_run(output.folder.root, self._out.work, self._job.command, device_name(device), weights)
        return stage.processor(stop)


class _Tiling(Stage):
    def __init__(self, job: Job, emit: Emit) -> None:
        self._redo, self._threads, self._emit = job.redo, job.runtime.threads, emit
        self._plan = GridPlan(job.slides, job.models.encoders, emit)
        if not self._plan.grids[0].selection.tiles:
            raise RunError("Every slide has its bag already, so there is nothing to tile.", "Leave out the bags.")
        for grid in self._plan.grids:
            grid.selection.choose_tiling(own_grids(grid.encoders))

    def record(self, in_use: bool) -> Work:
        grids = self._plan.grids
        for grid in grids:
            grid.selection.settle_tiling(in_use)
        self._plan.record()
        rules = {name: selection.record(selection.rules()) for name, selection, _ in grids}
        units = [
            TilingOfGrids({name: TilingUnit(entry, rules[name]) for name in rules})
            for entry in grids[0].selection.share
        ]
        outputs = [
            Output(selection.out.tiles, self._redo, name, partial(require_same_grid, selection.out, selection.tiling))
            for name, selection, _ in grids
        ]
        return Work(units, outputs, Words())

    def processor(self, stop: threading.Event) -> Processor[Any, Any]:
        return Pool(min(self._threads or usable_cores(), _MAX_TILING_THREADS), self._emit, stop)
