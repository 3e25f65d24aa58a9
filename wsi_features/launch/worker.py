"""One worker, from a job to its outcomes. Every way of running ends up here."""

from __future__ import annotations

import tempfile
import threading
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any

from wsi_features.cores import usable_cores
from wsi_features.encoders.vision.resolve import own_grids
from wsi_features.engine.events import Emit, History, Planned, Words
from wsi_features.engine.loop import Loop, Processor
from wsi_features.engine.pool import Pool
from wsi_features.engine.units import Output
from wsi_features.errors import RunError
from wsi_features.job import Job
from wsi_features.launch.embedding import Embedding, Work
from wsi_features.sources.slides.selection import SlideSelection
from wsi_features.sources.slides.tiling import TilingUnit
from wsi_features.store.claims import Claims
from wsi_features.store.folder import OutputFolder
from wsi_features.store.presence import Presence, Stopped
from wsi_features.store.scratch import Scratch

_MAX_TILING_THREADS = 8  # each holds a slide's overview


class Worker:
    """Making one checks the job, and writes nothing."""

    def __init__(self, job: Job, emit: Emit) -> None:
        self._out = OutputFolder(job.out)
        self._runtime = job.runtime
        self._emit = emit
        self._stage = _Tiling(job, emit) if job.only_tiles else Embedding(job, emit)

    def run(self, stop: threading.Event, history: History | None = None) -> None:
        out, runtime = self._out, self._runtime
        with closing(Presence(out, runtime.lease_seconds)) as presence, suppress(Stopped):
            with presence.turn(stop) as in_use:
                units, outputs, words = self._stage.record(in_use)
            root = runtime.scratch or (Path(tempfile.gettempdir()) if any(unit.needs_copy for unit in units) else None)
            scratch = Scratch(root, int(runtime.scratch_gb * 1e9)) if root else None
            weights = {unit.id: unit.weight for unit in units}
            self._emit(Planned(weights, tuple(item.name for item in outputs), words, runtime.device != "cpu"))
            loop: Loop[Any, Any] = Loop(Claims(out.claims, runtime.lease_seconds), scratch, self._emit, stop, history)
            loop.run(units, outputs, cache(lambda: self._stage.processor(stop)))
        out.sweep()


class _Tiling:
    def __init__(self, job: Job, emit: Emit) -> None:
        self._redo, self._threads, self._emit = job.redo, job.runtime.threads, emit
        self._selection = SlideSelection(job.slides, emit)
        if not self._selection.tiles:
            raise RunError("Every slide has its bag already, so there is nothing to tile.", "Leave out the bags.")
        self._grids = own_grids(job.models.encoders)
        self._selection.tiling(self._grids)

    def record(self, in_use: bool) -> Work:
        selection = self._selection
        rules = selection.record(selection.rules(selection.tiling(self._grids, in_use)))
        return Work(
            [TilingUnit(entry, rules) for entry in selection.share], [Output(selection.out.tiles, self._redo)], Words()
        )

    def processor(self, stop: threading.Event) -> Processor[Any, Any]:
        return Pool(min(self._threads or usable_cores(), _MAX_TILING_THREADS), self._emit, stop)
