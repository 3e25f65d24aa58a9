"""One worker, from a job to its outcomes. Every way of running ends up here."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from wsi_features.encoders.backends.devices import device_name
from wsi_features.engine.events import Emit, Event, History, Holding, Planned, warner
from wsi_features.engine.loop import Loop, Processor, split_known
from wsi_features.engine.units import Unit
from wsi_features.jobs.aggregation import Aggregation
from wsi_features.jobs.embedding import Embedding
from wsi_features.jobs.job import Job
from wsi_features.jobs.stage import Stage, Work
from wsi_features.jobs.tiling import TilingStage
from wsi_features.store.claims import Claims
from wsi_features.store.folder import OutputFolder
from wsi_features.store.gone import retry_if_stale
from wsi_features.store.presence import Presence, StoppedWaiting
from wsi_features.store.runs import record_run
from wsi_features.store.scratch import Scratch


class Worker:
    """Runs a job's stages in order. It checks the job when it is made, and writes nothing then."""

    def __init__(self, job: Job, emit: Emit) -> None:
        self._out = OutputFolder(job.out)
        self._job = job
        self._runtime = job.runtime
        self._emit = emit
        self._stages: list[Stage] = []
        if job.vectors.methods and not job.only_tiles:
            self._stages.append(retry_if_stale(Aggregation, job, emit))
        if not job.only_vectors:
            first: Callable[[Job, Emit], Stage] = TilingStage if job.only_tiles else Embedding
            self._stages.insert(0, retry_if_stale(first, job, emit))

    def run(self, stop: threading.Event, history: History | None = None) -> None:
        presence = Presence(self._out, self._runtime.lease_seconds, warner(self._emit))
        with closing(presence), suppress(StoppedWaiting):
            ids = set(self._job.inputs.only) or None
            for stage in self._stages:
                with presence.settings_lock(stop) as in_use:
                    work = retry_if_stale(stage.record, in_use)
                if ids is not None:  # with --shard or --limit, the other slides are not this run's to fail
                    work = work._replace(units=[unit for unit in work.units if unit.id in ids])
                ids = {unit.id for unit in work.units}
                with closing(stage):
                    self._work(stage, work, stop, (history or History()).under(stage.prefix))
                if stop.is_set():
                    break
                with presence.settings_lock(stop):
                    retry_if_stale(stage.conclude)
        self._out.sweep()

    def _work(self, stage: Stage, work: Work, stop: threading.Event, history: History) -> None:
        runtime = self._runtime
        outputs = work.outputs

        def emit(event: Event) -> None:
            if isinstance(event, Holding):
                event = replace(event, id=stage.prefix + event.id)
            self._emit(event)

        known, units = retry_if_stale(split_known, work.units, outputs)
        scratch = self._scratch(units)
        weights = {outcome.id: 0 for outcome in known} | {unit.id: unit.weight for unit in units}
        labels = tuple(output.label for output in outputs)
        emit(Planned(weights, labels, work.words, runtime.device != "cpu", known))
        loop: Loop[Any, Any] = Loop(Claims(self._out.claims, runtime.lease_seconds), scratch, emit, stop, history)
        loop.run(units, outputs, cache(lambda: retry_if_stale(self._begin, stage, work, stop)))

    def _scratch(self, units: Sequence[Unit[Any]]) -> Scratch | None:
        """Return the place for copies of slides, if the user gave one or some slide cannot be read without."""
        root = self._runtime.scratch
        if not root and any(unit.needs_copy for unit in units):
            root = Path(tempfile.gettempdir())
        return Scratch(root, int(self._runtime.scratch_gb * 1e9)) if root else None

    def _begin(self, stage: Stage, work: Work, stop: threading.Event) -> Processor[Any, Any]:
        # Only a run that has something to do is recorded.
        if self._job.source is None:
            for output in work.outputs:
                device, weights = stage.provenance(output)
                record_run(output.folder.root, self._out.work, self._job.command, device_name(device), weights)
        return stage.processor(stop)
