"""Reading, computing and saving, each on its own threads, so that they overlap within and across units."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from wsi_features.base.pixels import Shape
from wsi_features.encoders.preprocessing import Preprocessor
from wsi_features.engine.batches.items import EncoderOutput, UnitOfItems
from wsi_features.engine.batches.loading import Loaded, load_items
from wsi_features.engine.batches.open_unit import OpenUnit
from wsi_features.engine.batches.watched_model import BatchRows, WatchedModel
from wsi_features.engine.events import Advanced, Attempting, Emit, Loading, Spent
from wsi_features.engine.prefetch import Prefetcher
from wsi_features.engine.task import Task

if TYPE_CHECKING:
    from wsi_features.encoders.backends.backend import Runner

_ITEMS_PER_LOAD = 32
_QUICK_SECONDS = 0.1  # batches that pass in less time than this may grow
_UNITS_OPEN = 4
_LARGEST_WINDOW_BYTES = 768 << 20
_UNSAVED_BYTES = 256 << 20
_BATCHES_AHEAD = 2
_POLL_SECONDS = 0.2
_SHUTDOWN_SECONDS = 2


@dataclass(frozen=True)
class BatchSettings:
    """How large the batches are, how far reading runs ahead, and how often rows are saved.

    Batches start at `batch_size`, and grow towards `largest_batch` while they pass very quickly.

    Reading runs ahead by `window_bytes`, or by as much more as lasts the model while the next unit is opened.
    """

    threads: int
    batch_size: int
    window_bytes: int
    checkpoint_seconds: float
    largest_batch: int = 0


@dataclass(frozen=True)
class _Reading:
    """A batch that the reading threads are loading. `span` has its positions in the unit."""

    unit: OpenUnit
    span: list[int]
    loads: list[Future[Loaded]]
    nbytes: int


@dataclass(frozen=True)
class _Computing:
    """A batch that the models are working on. `answers` has each one's positions, and the wait for their rows."""

    unit: OpenUnit
    span: list[int]
    losses: dict[int, str]
    answers: dict[EncoderOutput, tuple[list[int], Callable[[], BatchRows]]]


@dataclass(frozen=True)
class _Computed:
    """A batch whose rows are ready to be saved."""

    unit: OpenUnit
    span: list[int]
    losses: dict[int, str]
    answers: dict[EncoderOutput, tuple[list[int], BatchRows]]
    began: float  # when the batch before it ended
    seconds: float


class Pipeline:
    """The processor that embeds units in four stages: read, compute, collect and save.

    Each stage hands batches to the next. A unit travels behind its own batches, and so marks their end.
    """

    def __init__(
        self, start: Callable[[EncoderOutput], Runner], batching: BatchSettings, emit: Emit, stop: threading.Event
    ) -> None:
        self._start = start
        self._models: dict[EncoderOutput, WatchedModel] = {}
        self._batching = batching
        self._emit = emit
        self._stop = stop
        self._spent = {"reading": 0.0, "model": 0.0, "collecting": 0.0, "writing": 0.0, "idle": 0.0}
        self._reported = Spent()
        self._batch_size = batching.batch_size
        self._seconds_per_item = _QUICK_SECONDS  # a moving average
        self._opening_seconds = 0.0  # about the longest that a unit has lately taken to open

    def idle(self) -> AbstractContextManager[None]:
        """Time a wait for tasks that is not reading's fault."""
        return self._timing("idle")

    def run(self, tasks: Iterable[Task[UnitOfItems, EncoderOutput]], on_end: Callable[[str], None]) -> None:
        free_slots = threading.Semaphore(_UNITS_OPEN - 1)
        ended = threading.Event()

        def paced() -> Iterator[Task[UnitOfItems, EncoderOutput]]:
            # Without a limit, a worker would claim more and more small units, which take up none of its window.
            for task in tasks:
                yield task
                free_slots.acquire()
                if ended.is_set():
                    return

        def end(unit_id: str) -> None:
            on_end(unit_id)
            free_slots.release()

        pool = ThreadPoolExecutor(self._batching.threads, "reader")
        reading = Prefetcher(self._read(paced(), pool), 1, self._share_of_window)
        computing = Prefetcher(self._compute(reading), _BATCHES_AHEAD)
        # Rows queue up here while a unit is published, so that the device need not wait for the disk.
        collecting = Prefetcher(self._collect(computing.poll(_POLL_SECONDS)), 1, self._share_of_unsaved)
        stages = reading, computing, collecting
        try:
            self._save(collecting.poll(_POLL_SECONDS), end)
        finally:
            for stage in stages:
                stage.cancel()
            ended.set()
            free_slots.release()
            pool.shutdown(wait=False, cancel_futures=True)
            deadline = time.monotonic() + _SHUTDOWN_SECONDS
            for stage in stages:
                stage.join(max(0, deadline - time.monotonic()))

    def _share_of_window(self, batch: _Reading | OpenUnit) -> float:
        """Return the share that a batch takes of what may be read ahead."""
        if isinstance(batch, OpenUnit):
            return 0
        items_while_opening = 2 * self._opening_seconds / self._seconds_per_item
        bytes_while_opening = items_while_opening * batch.nbytes / len(batch.span)
        window = max(self._batching.window_bytes, 3 * batch.nbytes, min(bytes_while_opening, _LARGEST_WINDOW_BYTES))
        return batch.nbytes / window

    def _share_of_unsaved(self, batch: _Computed | OpenUnit) -> float:
        """Return the share that a batch takes of what may wait to be saved."""
        if isinstance(batch, OpenUnit):
            return 0
        nbytes = sum(answer.rows.nbytes for _, answer in batch.answers.values())
        # Bounded in time too, since a kill loses these rows.
        most_seconds = max(self._batching.checkpoint_seconds / 2, 1e-9)
        share_of_time = min(1, batch.seconds / most_seconds)
        return max(nbytes / _UNSAVED_BYTES, share_of_time)

    def _read(
        self, tasks: Iterable[Task[UnitOfItems, EncoderOutput]], pool: ThreadPoolExecutor
    ) -> Iterator[_Reading | OpenUnit]:
        for task in tasks:
            began = time.monotonic()
            unit = OpenUnit(task)
            self._opening_seconds = max(0.9 * self._opening_seconds, time.monotonic() - began)
            remaining = unit.needed
            is_suspect = task.lost_items is not None
            if is_suspect and len(remaining) and unit.items.unrelated:
                self._run_one_by_one(unit, pool)
            else:
                while len(remaining) and task.live:
                    span = remaining[: self._batch_size].tolist()
                    remaining = remaining[len(span) :]
                    self._load_models(task.live)
                    yield self._start_reading(unit, span, pool)
            if not self._stop.is_set():
                yield unit

    def _run_one_by_one(self, unit: OpenUnit, pool: ThreadPoolExecutor) -> None:
        # A worker has died on this unit. With nothing overlapping, the next death shows which item is the cause.
        self._load_models(unit.task.live)
        for position in unit.needed.tolist():
            if self._stop.is_set():
                return
            self._emit(Attempting(unit.task.unit.id, position))
            reading = self._start_reading(unit, [position], pool)
            computing = self._start_computing(reading)
            self._append(self._wait_for_rows(computing, began=0))
            self._emit(Attempting(unit.task.unit.id, None))

    def _load_models(self, outputs: list[EncoderOutput]) -> None:
        # A model is loaded only once there is an item for it.
        for output in outputs:
            if output not in self._models:
                self._emit(Loading(True))
                with self.idle():
                    self._models[output] = WatchedModel(self._start(output), output)
                self._emit(Loading(False))

    def _start_reading(self, unit: OpenUnit, span: list[int], pool: ThreadPoolExecutor) -> _Reading:
        groups = unit.by_preprocessing(span)
        items_per_load = min(_ITEMS_PER_LOAD, math.ceil(len(span) / self._batching.threads))
        loads = []
        for preprocessors, positions in groups.items():
            for start in range(0, len(positions), items_per_load):
                loads.append(pool.submit(_load, unit, positions[start : start + items_per_load], preprocessors))
        return _Reading(unit, span, loads, _prepared_bytes(groups, unit.items.read_shape))

    def _compute(self, batches: Iterable[_Reading | OpenUnit]) -> Iterator[_Computing | OpenUnit]:
        stream = iter(batches)
        while True:
            with self._timing("reading"):
                batch = next(stream, None)
            if batch is None:
                return
            yield batch if isinstance(batch, OpenUnit) else self._start_computing(batch)

    def _start_computing(self, batch: _Reading) -> _Computing:
        unit = batch.unit
        loaded: Loaded = {}
        with self._timing("reading"):
            for load in batch.loads:
                loaded.update(load.result())
        prepared = {position: item for position, item in loaded.items() if not isinstance(item, str)}
        answers = {}
        for output in unit.task.live:
            with unit.task.guard(output), self._timing("model"):
                positions = [position for position in prepared if position in unit.sinks[output].needed]
                inputs = [prepared[position][output.preprocessing] for position in positions]
                collect = self._models[output].submit(inputs) if inputs else _no_answer
                answers[output] = (positions, collect)
        losses = {position: item for position, item in loaded.items() if isinstance(item, str)}
        return _Computing(unit, batch.span, losses, answers)

    def _collect(self, batches: Iterable[_Computing | OpenUnit | None]) -> Iterator[_Computed | OpenUnit]:
        began = time.monotonic()
        for batch in batches:
            if isinstance(batch, OpenUnit):
                yield batch
            elif batch:
                computed = self._wait_for_rows(batch, began)
                self._adapt_batch_size(len(batch.span), computed.seconds)
                yield computed
            if batch:
                began = time.monotonic()
            if self._stop.is_set():
                return

    def _wait_for_rows(self, batch: _Computing, began: float) -> _Computed:
        task = batch.unit.task
        answers = {}
        for output, (positions, collect) in batch.answers.items():
            if output in task.live:
                with task.guard(output), self._timing("collecting"):
                    answers[output] = positions, collect()
        return _Computed(batch.unit, batch.span, batch.losses, answers, began, time.monotonic() - began)

    def _save(self, batches: Iterable[_Computed | OpenUnit | None], on_end: Callable[[str], None]) -> None:
        """Save the rows as they come. After a stop, it still saves the rows that are waiting."""
        current: OpenUnit | None = None
        unsealed_since = math.inf
        try:
            for batch in batches:
                if isinstance(batch, OpenUnit):
                    current = None
                    unsealed_since = math.inf
                    if self._stop.is_set():
                        batch.seal()
                    else:
                        self._finish(batch)
                        on_end(batch.task.unit.id)
                elif batch:
                    current = batch.unit
                    unsealed_since = min(unsealed_since, batch.began)
                    self._append(batch)
                    # Seal if the next batch, taking as long as this one, would come too late.
                    if time.monotonic() - unsealed_since + batch.seconds >= self._batching.checkpoint_seconds:
                        with self._timing("writing"):
                            current.seal()
                        unsealed_since = math.inf
                elif self._stop.is_set():
                    return
        finally:
            if current:
                current.seal()

    def _adapt_batch_size(self, count: int, seconds: float) -> None:
        # With a light model, handing small batches from thread to thread costs as much as the work.
        self._seconds_per_item = 0.8 * self._seconds_per_item + 0.2 * seconds / count
        target_seconds = min(_QUICK_SECONDS, self._batching.checkpoint_seconds / 4)
        fitting = int(target_seconds / max(self._seconds_per_item, 1e-9))
        least = self._batching.batch_size
        multiple = min(fitting, self._batching.largest_batch) // least
        self._batch_size = max(least, multiple * least)

    def _append(self, batch: _Computed) -> None:
        unit = batch.unit
        task = unit.task
        stop = batch.span[-1] + 1
        for output, (positions, answer) in batch.answers.items():
            if output in task.live:
                with task.guard(output), self._timing("writing"):
                    unit.append(output, stop, positions, answer, batch.losses)
        if task.live:
            self._emit(Advanced(task.unit.id, stop, unit.items.count, len(batch.span) - len(batch.losses)))

    def _finish(self, unit: OpenUnit) -> None:
        with self._timing("writing"):
            outcomes = unit.finish()
        if unit.sinks:
            self._report_time_spent()
        for outcome in outcomes:
            self._emit(outcome)

    def _report_time_spent(self) -> None:
        now = Spent(
            reading=self._spent["reading"] - self._spent["idle"],
            model=self._spent["model"] + self._spent["collecting"],
            writing=self._spent["writing"],
        )
        before = self._reported
        self._emit(Spent(now.reading - before.reading, now.model - before.model, now.writing - before.writing))
        self._reported = now

    @contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        # Each stage is timed on one thread only.
        began = time.monotonic()
        yield
        self._spent[stage] += time.monotonic() - began


def _load(unit: OpenUnit, positions: list[int], preprocessors: frozenset[Preprocessor]) -> Loaded:
    with unit.task.guard():
        if unit.task.live:
            return load_items(unit.items, positions, preprocessors, unit.task.lost_items or {})
    return {}


def _prepared_bytes(groups: dict[frozenset[Preprocessor], list[int]], read_shape: Shape) -> int:
    """Estimate the memory that a batch takes once it is prepared, at three bytes a pixel."""
    pixels = 0
    for preprocessors, positions in groups.items():
        for preprocessor in preprocessors:
            pixels += len(positions) * math.prod(preprocessor.prepared_shape(read_shape))
    return 3 * pixels


def _no_answer() -> BatchRows:
    return BatchRows(np.empty(0), {})
