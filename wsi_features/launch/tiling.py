"""Only the bags: `wsi-features tile`."""

import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

from wsi_features.encoders.devices import usable_cores
from wsi_features.engine.events import Advanced, Emit, Outcome, Planned
from wsi_features.engine.task import outcome_of
from wsi_features.errors import RunError
from wsi_features.job import Job
from wsi_features.sources.slide_source import SlideSource
from wsi_features.sources.slides import NO_TISSUE, SlideUnit

_NAME = "tiling"
_MAX_THREADS = 8  # each holds a slide's overview


def tile_cohort(job: Job, emit: Emit, stop: threading.Event) -> None:
    source = SlideSource(job, emit)
    if not source.tiles:
        raise RunError("Every slide has its bag already, so there is nothing to tile.", "Leave out the bags.")
    source.record()
    units = source.units()
    emit(Planned({unit.id: unit.weight for unit in units}, (_NAME,)))
    pool = ThreadPoolExecutor(job.runtime.threads or min(usable_cores(), _MAX_THREADS))
    try:
        for finished in as_completed([pool.submit(_tile, unit) for unit in units]):
            outcome = finished.result()
            emit(Advanced(outcome.id, outcome.patches, outcome.patches, outcome.patches))
            emit(outcome)
            if stop.is_set():
                return
    finally:
        pool.shutdown(cancel_futures=True)


def _tile(unit: SlideUnit) -> Outcome:
    try:
        count = len(unit.bag().coords)
    except RunError:
        raise
    except Exception as error:  # noqa: BLE001  one slide never stops the rest
        return outcome_of(error, unit.id, _NAME)
    return Outcome(unit.id, _NAME, "done", count) if count else Outcome(unit.id, _NAME, "empty", reason=NO_TISSUE)
