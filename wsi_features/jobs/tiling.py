"""The stage that only gets each slide its bag, for the command `tile`."""

import threading
from functools import partial
from typing import Any

from wsi_features.base.cores import usable_cores
from wsi_features.base.errors import RunError
from wsi_features.encoders.vision.resolve import own_grids
from wsi_features.engine.events import Emit, Words
from wsi_features.engine.loop import Processor
from wsi_features.engine.pool import Pool
from wsi_features.engine.units import Output
from wsi_features.extraction.grid_choice import require_same_grid
from wsi_features.extraction.grid_plan import GridPlan
from wsi_features.extraction.several_grids import TilingOfGrids
from wsi_features.extraction.slide_bag import SlideBag
from wsi_features.jobs.job import Job
from wsi_features.jobs.stage import Stage, Work

_MAX_THREADS = 8  # each holds a slide's overview


class TilingStage(Stage):
    def __init__(self, job: Job, emit: Emit) -> None:
        self._redo = job.redo
        self._threads = job.runtime.threads
        self._emit = emit
        self._plan = GridPlan(job.slides, job.models.encoders, emit)
        for selection in self._plan.selections.values():
            if not selection.needs_tiling:
                raise RunError("Every slide has its bag already, so there is nothing to tile.", "Leave out the bags.")
            selection.choose_tiling(own_grids(selection.encoders))

    def record(self, in_use: bool) -> Work:
        self._plan.settle_tilings(in_use)
        self._plan.record()
        rules = {}
        outputs = []
        for grid, selection in self._plan.selections.items():
            rules[grid] = selection.record(selection.rules())
            confirm = partial(require_same_grid, selection.out, selection.tiling)
            outputs.append(Output(selection.out.tiles, self._redo, grid, confirm))
        entries = next(iter(self._plan.selections.values())).share  # every grid has the same slides
        units = [TilingOfGrids({grid: SlideBag(entry, rules[grid]) for grid in rules}) for entry in entries]
        return Work(units, outputs, Words())

    def processor(self, stop: threading.Event) -> Processor[Any, Any]:
        return Pool(min(self._threads or usable_cores(), _MAX_THREADS), self._emit, stop)
