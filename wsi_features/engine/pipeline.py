"""Reading, computing and saving, each on its own threads, so that they overlap within and across units."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from wsi_features.encoders.preprocessing import Feed
from wsi_features.engine.events import Advanced, Emit, Loading, Spent
from wsi_features.engine.stream import Ahead
from wsi_features.engine.task import Task
from wsi_features.engine.units import Target
from wsi_features.errors import ItemError

if TYPE_CHECKING:
    from wsi_features.encoders.backend import Runner

_ITEMS_PER_LOAD = 16
_QUICK_SECONDS = 0.1
_UNITS_AHEAD = 2
_BATCHES_AHEAD = 2
_POLL_SECONDS = 0.2
_PARTING_SECONDS = 2

Loaded = dict[int, dict[Feed, np.ndarray]]  # by position, without the unreadable ones


@dataclass(frozen=True)
class Pace:
    """Batches start at `batch_size`, and grow towards `largest_batch` while they pass very quickly."""

    threads: int
    batch_size: int
    window_bytes: int
    checkpoint_seconds: float
    largest_batch: int = 0


@dataclass(frozen=True)
class _Reading:
    task: Task
    span: list[int]
    loads: list[Future[Loaded]]
    nbytes: int


@dataclass(frozen=True)
class _Computing:
    task: Task
    span: list[int]
    readable: int
    features: dict[Target, tuple[np.ndarray, Callable[[], np.ndarray]]]  # the positions, and the wait for their rows


class Pipeline:
    """A task travels behind its own batches, and so marks their end."""

    def __init__(self, start: Callable[[Target], Runner], pace: Pace, emit: Emit, stop: threading.Event) -> None:
        self._start = start
        self._runners: dict[Target, Runner] = {}
        self._pace = pace
        self._emit = emit
        self._stop = stop
        self._spent = {"reading": 0.0, "model": 0.0, "collecting": 0.0, "writing": 0.0, "idle": 0.0}
        self._reported = Spent()
        self._batch_size = pace.batch_size
        self._recent = _QUICK_SECONDS  # seconds for an item, smoothed

    def idle(self) -> AbstractContextManager[None]:
        """For a wait, while tasks are drawn, that is not reading's fault."""
        return self._timing("idle")

    def run(self, tasks: Iterable[Task], on_end: Callable[[str], None]) -> None:
        window = self._pace.window_bytes
        pool = ThreadPoolExecutor(self._pace.threads, "reader")
        reading = Ahead(
            self._read(tasks, pool),
            window,
            lambda item: item.nbytes if isinstance(item, _Reading) else window // _UNITS_AHEAD + 1,
        )
        computing = Ahead(self._compute(reading), _BATCHES_AHEAD)
        try:
            self._save(computing.poll(_POLL_SECONDS), on_end)
        finally:
            reading.cancel()
            computing.cancel()
            pool.shutdown(wait=False, cancel_futures=True)
            reading.join(_PARTING_SECONDS)
            computing.join(_PARTING_SECONDS)

    def _read(self, tasks: Iterable[Task], pool: ThreadPoolExecutor) -> Iterator[_Reading | Task]:
        for task in tasks:
            rest = task.open()
            while len(rest) and (live := task.live):
                span = rest[: self._batch_size].tolist()
                rest = rest[len(span) :]
                for target in live:
                    if target not in self._runners:  # a model is loaded only once there is an item for it
                        self._emit(Loading(True))
                        with self.idle():
                            self._runners[target] = self._start(target)
                        self._emit(Loading(False))
                kinds = {target.preprocessing for target in live}
                size = min(_ITEMS_PER_LOAD, math.ceil(len(span) / self._pace.threads))
                loads = [pool.submit(_load, task, positions, kinds) for positions in _split(span, size)]
                item_bytes = sum(3 * math.prod(kind.prepared_shape(task.items.shape)) for kind in kinds)
                yield _Reading(task, span, loads, len(span) * item_bytes)
            yield task

    def _compute(self, batches: Iterable[_Reading | Task]) -> Iterator[_Computing | Task]:
        stream = iter(batches)
        while True:
            with self._timing("reading"):
                batch = next(stream, None)
            if batch is None:
                return
            if isinstance(batch, Task):
                yield batch
                continue
            task, features = batch.task, {}
            with self._timing("reading"):
                loaded = {position: item for load in batch.loads for position, item in load.result().items()}
            for target in task.live:
                with task.guard(target), self._timing("model"):
                    positions = [position for position in loaded if position in task.sinks[target].needed]
                    inputs = [loaded[position][target.preprocessing] for position in positions]
                    collect = self._runners[target].submit(inputs) if inputs else _no_rows
                    features[target] = np.array(positions, np.int64), collect
            yield _Computing(task, batch.span, len(loaded), features)

    def _save(self, batches: Iterable[_Computing | Task | None], on_end: Callable[[str], None]) -> None:
        current: Task | None = None
        sealed_at = arrived_at = time.monotonic()
        try:
            for batch in batches:
                if isinstance(batch, Task):
                    current = None
                    self._finish(batch)
                    on_end(batch.unit.id)
                    sealed_at = arrived_at = time.monotonic()
                elif batch:
                    current = batch.task
                    self._append(batch)
                    now = time.monotonic()
                    # Seal if the next batch, taking as long as this one, would come too late.
                    if (now - sealed_at) + (now - arrived_at) >= self._pace.checkpoint_seconds:
                        with self._timing("writing"):
                            current.seal()
                        sealed_at = now
                    self._adapt(len(batch.span), now - arrived_at)
                    arrived_at = now
                if self._stop.is_set():
                    return
        finally:
            if current:
                current.seal()

    def _adapt(self, count: int, seconds: float) -> None:
        """With a light model, handing small batches from thread to thread costs as much as the work."""
        self._recent = 0.8 * self._recent + 0.2 * seconds / count
        fitting = int(min(_QUICK_SECONDS, self._pace.checkpoint_seconds / 4) / max(self._recent, 1e-9))
        least = self._pace.batch_size
        self._batch_size = max(least, min(fitting, self._pace.largest_batch) // least * least)

    def _append(self, batch: _Computing) -> None:
        task, stop = batch.task, batch.span[-1] + 1
        for target, (positions, collect) in batch.features.items():
            if target in task.live:
                with task.guard(target):
                    with self._timing("collecting"):
                        features = collect()
                    with self._timing("writing"):
                        task.append(target, stop, positions, features)
        if task.live:
            self._emit(Advanced(task.unit.id, stop, task.items.count, batch.readable))

    def _finish(self, task: Task) -> None:
        with self._timing("writing"):
            outcomes = task.finish()
        if task.sinks:
            spent, before = self._spent, self._reported
            now = Spent(spent["reading"] - spent["idle"], spent["model"] + spent["collecting"], spent["writing"])
            self._emit(Spent(now.reading - before.reading, now.model - before.model, now.writing - before.writing))
            self._reported = now
        for outcome in outcomes:
            self._emit(outcome)

    @contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        """Each stage is timed on one thread only."""
        began = time.monotonic()
        yield
        self._spent[stage] += time.monotonic() - began


def _load(task: Task, positions: list[int], kinds: set[Feed]) -> Loaded:
    loaded: Loaded = {}
    with task.guard():
        for position in positions if task.live else ():
            with suppress(ItemError):  # the sink reports it
                item = task.items.load(position)
                loaded[position] = {kind: kind.prepare(item) for kind in kinds}
    return loaded


def _split(span: list[int], size: int) -> Iterator[list[int]]:
    return (span[start : start + size] for start in range(0, len(span), size))


def _no_rows() -> np.ndarray:
    return np.empty(0)
