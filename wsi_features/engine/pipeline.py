"""Reading, computing and saving, each on its own threads, so that they overlap within and across units."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from wsi_features.encoders.preprocessing import Preprocessing, prepare, prepared_shape
from wsi_features.engine.events import Advanced, Emit
from wsi_features.engine.stream import Ahead
from wsi_features.engine.task import Task
from wsi_features.engine.units import Target
from wsi_features.errors import ItemError

if TYPE_CHECKING:
    from wsi_features.encoders.backend import Runner

_ITEMS_PER_LOAD = 8
_UNITS_AHEAD = 2
_BATCHES_AHEAD = 2
_POLL_SECONDS = 0.2
_PARTING_SECONDS = 2

Loaded = dict[int, dict[Preprocessing, np.ndarray]]  # by position, without the unreadable ones


@dataclass(frozen=True)
class Pace:
    threads: int
    batch_size: int
    window_bytes: int
    checkpoint_seconds: float


@dataclass(frozen=True)
class _Reading:
    task: Task
    span: range
    loads: list[Future[Loaded]]
    nbytes: int


@dataclass(frozen=True)
class _Computing:
    task: Task
    span: range
    positions: np.ndarray
    features: dict[Target, Callable[[], np.ndarray]]


class Pipeline:
    """A task travels behind its own batches, and so marks their end."""

    def __init__(self, start: Callable[[Target], Runner], pace: Pace, emit: Emit, stop: threading.Event) -> None:
        self._start = start
        self._runners: dict[Target, Runner] = {}
        self._pace = pace
        self._emit = emit
        self._stop = stop

    def run(self, tasks: Iterable[Task]) -> None:
        window = self._pace.window_bytes
        pool = ThreadPoolExecutor(self._pace.threads, "reader")
        reading = Ahead(
            self._read(tasks, pool),
            window,
            lambda item: item.nbytes if isinstance(item, _Reading) else window // _UNITS_AHEAD + 1,
        )
        computing = Ahead(self._compute(reading), _BATCHES_AHEAD)
        try:
            self._save(computing.poll(_POLL_SECONDS))
        finally:
            reading.cancel()
            computing.cancel()
            pool.shutdown(wait=False, cancel_futures=True)
            reading.join(_PARTING_SECONDS)
            computing.join(_PARTING_SECONDS)

    def _read(self, tasks: Iterable[Task], pool: ThreadPoolExecutor) -> Iterator[_Reading | Task]:
        for task in tasks:
            for span in _split(task.open(), self._pace.batch_size):
                if not (live := task.live):
                    break
                # A model is loaded only once there is a patch for it.
                self._runners |= {target: self._start(target) for target in live if target not in self._runners}
                kinds = {target.preprocessing for target in live}
                size = min(_ITEMS_PER_LOAD, math.ceil(len(span) / self._pace.threads))
                loads = [pool.submit(_load, task, positions, kinds) for positions in _split(span, size)]
                item_bytes = sum(3 * math.prod(prepared_shape(kind, task.items.shape)) for kind in kinds)
                yield _Reading(task, span, loads, len(span) * item_bytes)
            yield task

    def _compute(self, batches: Iterable[_Reading | Task]) -> Iterator[_Computing | Task]:
        for batch in batches:
            if isinstance(batch, Task):
                yield batch
                continue
            task, features = batch.task, {}
            loaded = {position: item for load in batch.loads for position, item in load.result().items()}
            for target in task.live:
                if batch.span.stop > task.parts[target].covered:
                    with task.guard(target):
                        patches = [item[target.preprocessing] for item in loaded.values()]
                        features[target] = self._runners[target].submit(patches) if patches else _no_rows
            yield _Computing(task, batch.span, np.fromiter(loaded, np.int64), features)

    def _save(self, batches: Iterable[_Computing | Task | None]) -> None:
        current: Task | None = None
        sealed_at = arrived_at = time.monotonic()
        try:
            for batch in batches:
                if isinstance(batch, Task):
                    current = None
                    for outcome in batch.finish():
                        self._emit(outcome)
                    sealed_at = arrived_at = time.monotonic()
                elif batch:
                    current = batch.task
                    self._append(batch)
                    now = time.monotonic()
                    # Seal if the next batch, taking as long as this one, would come too late.
                    if (now - sealed_at) + (now - arrived_at) >= self._pace.checkpoint_seconds:
                        current.seal()
                        sealed_at = now
                    arrived_at = now
                if self._stop.is_set():
                    return
        finally:
            if current:
                current.seal()

    def _append(self, batch: _Computing) -> None:
        task = batch.task
        for target, collect in batch.features.items():
            if target in task.live:
                with task.guard(target):
                    task.append(target, batch.span.stop, batch.positions, collect())
        if task.live:
            self._emit(Advanced(task.unit.id, batch.span.stop, task.items.count, len(batch.positions)))


def _load(task: Task, positions: range, kinds: set[Preprocessing]) -> Loaded:
    loaded: Loaded = {}
    with task.guard():
        for position in positions if task.live else ():
            try:
                picture = task.items.load(position)
            except ItemError as error:
                task.first_loss = task.first_loss or error.cause
            else:
                loaded[position] = {kind: prepare(kind, picture) for kind in kinds}
    return loaded


def _split(span: range, size: int) -> Iterator[range]:
    return (span[start : start + size] for start in range(0, len(span), size))


def _no_rows() -> np.ndarray:
    return np.empty(0)
