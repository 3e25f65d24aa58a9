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

from wsi_features.encoders.preprocessing import Preprocessor
from wsi_features.engine.batches.items import EncoderOutput, UnitOfItems
from wsi_features.engine.batches.open_unit import OpenUnit
from wsi_features.engine.batches.watched_model import Answer, WatchedModel
from wsi_features.engine.events import Advanced, Attempting, Emit, Loading, Spent
from wsi_features.engine.prefetch import Prefetcher
from wsi_features.engine.task import Task, outcome_of
from wsi_features.errors import ItemError, RunError

if TYPE_CHECKING:
    from wsi_features.encoders.backends.backend import Runner

_ITEMS_PER_LOAD = 16
_QUICK_SECONDS = 0.1
_UNITS_AHEAD = 2
_BATCHES_AHEAD = 2
_POLL_SECONDS = 0.2
_PARTING_SECONDS = 2

Loaded = dict[
    int, dict[Preprocessor, np.ndarray] | str
]  # by position: the item for each preprocessing, or why it is lost


@dataclass(frozen=True)
class BatchSettings:
    """Batches start at `batch_size`, and grow towards `largest_batch` while they pass very quickly."""

    threads: int
    batch_size: int
    window_bytes: int
    checkpoint_seconds: float
    largest_batch: int = 0


@dataclass(frozen=True)
class _Reading:
    unit: OpenUnit
    span: list[int]
    loads: list[Future[Loaded]]
    nbytes: int


@dataclass(frozen=True)
class _Computing:
    unit: OpenUnit
    span: list[int]
    losses: dict[int, str]
    answers: dict[EncoderOutput, tuple[list[int], Callable[[], Answer]]]  # the positions, and the wait for their rows


class Pipeline:
    """A unit travels behind its own batches, and so marks their end."""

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
        self._recent = _QUICK_SECONDS  # seconds for an item, smoothed

    def idle(self) -> AbstractContextManager[None]:
        """For a wait, while tasks are drawn, that is not reading's fault."""
        return self._timing("idle")

    def run(self, tasks: Iterable[Task[UnitOfItems, EncoderOutput]], on_end: Callable[[str], None]) -> None:
        window = self._batching.window_bytes
        pool = ThreadPoolExecutor(self._batching.threads, "reader")
        reading = Prefetcher(
            self._read(tasks, pool),
            window,
            lambda item: item.nbytes if isinstance(item, _Reading) else window // _UNITS_AHEAD + 1,
        )
        computing = Prefetcher(self._compute(reading), _BATCHES_AHEAD)
        try:
            self._save(computing.poll(_POLL_SECONDS), on_end)
        finally:
            reading.cancel()
            computing.cancel()
            pool.shutdown(wait=False, cancel_futures=True)
            reading.join(_PARTING_SECONDS)
            computing.join(_PARTING_SECONDS)

    def _read(
        self, tasks: Iterable[Task[UnitOfItems, EncoderOutput]], pool: ThreadPoolExecutor
    ) -> Iterator[_Reading | OpenUnit]:
        for task in tasks:
            unit = OpenUnit(task)
            rest = unit.needed
            if task.lost_items is not None and len(rest) and unit.items.unrelated:
                self._run_one_by_one(unit, pool)
            else:
                while len(rest) and task.live:
                    span = rest[: self._batch_size].tolist()
                    rest = rest[len(span) :]
                    self._load_models(task.live)
                    yield self._start_reading(unit, span, pool)
            if not self._stop.is_set():
                yield unit

    def _run_one_by_one(self, unit: OpenUnit, pool: ThreadPoolExecutor) -> None:
        """A worker has died on this unit. With nothing overlapping, the next death shows which item is the cause."""
        self._load_models(unit.task.live)
        for position in unit.needed.tolist():
            if self._stop.is_set():
                return
            self._emit(Attempting(unit.task.unit.id, position))
            self._append(self._start_computing(self._start_reading(unit, [position], pool)))
            self._emit(Attempting(unit.task.unit.id, None))

    def _load_models(self, outputs: list[EncoderOutput]) -> None:
        """A model is loaded only once there is an item for it."""
        for output in outputs:
            if output not in self._models:
                self._emit(Loading(True))
                with self.idle():
                    self._models[output] = WatchedModel(self._start(output), output)
                self._emit(Loading(False))

    def _start_reading(self, unit: OpenUnit, span: list[int], pool: ThreadPoolExecutor) -> _Reading:
        kinds = {output.preprocessing for output in unit.task.live}
        size = min(_ITEMS_PER_LOAD, math.ceil(len(span) / self._batching.threads))
        loads = [pool.submit(_load, unit, positions, kinds) for positions in _split(span, size)]
        item_bytes = sum(3 * math.prod(kind.prepared_shape(unit.items.shape)) for kind in kinds)
        return _Reading(unit, span, loads, len(span) * item_bytes)

    def _compute(self, batches: Iterable[_Reading | OpenUnit]) -> Iterator[_Computing | OpenUnit]:
        stream = iter(batches)
        while True:
            with self._timing("reading"):
                batch = next(stream, None)
            if batch is None:
                return
            yield batch if isinstance(batch, OpenUnit) else self._start_computing(batch)

    def _start_computing(self, batch: _Reading) -> _Computing:
        unit, answers = batch.unit, {}
        with self._timing("reading"):
            loaded = {position: item for load in batch.loads for position, item in load.result().items()}
        prepared = {position: item for position, item in loaded.items() if not isinstance(item, str)}
        for output in unit.task.live:
            with unit.task.guard(output), self._timing("model"):
                positions = [position for position in prepared if position in unit.sinks[output].needed]
                inputs = [prepared[position][output.preprocessing] for position in positions]
                answers[output] = positions, self._models[output].submit(inputs) if inputs else _no_answer
        losses = {position: item for position, item in loaded.items() if isinstance(item, str)}
        return _Computing(unit, batch.span, losses, answers)

    def _save(self, batches: Iterable[_Computing | OpenUnit | None], on_end: Callable[[str], None]) -> None:
        current: OpenUnit | None = None
        sealed_at = arrived_at = time.monotonic()
        try:
            for batch in batches:
                if isinstance(batch, OpenUnit):
                    current = None
                    self._finish(batch)
                    on_end(batch.task.unit.id)
                    sealed_at = arrived_at = time.monotonic()
                elif batch:
                    current = batch.unit
                    self._append(batch)
                    now = time.monotonic()
                    # Seal if the next batch, taking as long as this one, would come too late.
                    if (now - sealed_at) + (now - arrived_at) >= self._batching.checkpoint_seconds:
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
        fitting = int(min(_QUICK_SECONDS, self._batching.checkpoint_seconds / 4) / max(self._recent, 1e-9))
        least = self._batching.batch_size
        self._batch_size = max(least, min(fitting, self._batching.largest_batch) // least * least)

    def _append(self, batch: _Computing) -> None:
        unit, task, stop = batch.unit, batch.unit.task, batch.span[-1] + 1
        for output, (positions, collect) in batch.answers.items():
            if output in task.live:
                with task.guard(output):
                    with self._timing("collecting"):
                        answer = collect()
                    with self._timing("writing"):
                        unit.append(output, stop, positions, answer, batch.losses)
        if task.live:
            self._emit(Advanced(task.unit.id, stop, unit.items.count, len(batch.span) - len(batch.losses)))

    def _finish(self, unit: OpenUnit) -> None:
        with self._timing("writing"):
            outcomes = unit.finish()
        if unit.sinks:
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


def _load(unit: OpenUnit, positions: list[int], kinds: set[Preprocessor]) -> Loaded:
    loaded: Loaded = {}
    with unit.task.guard():
        for position in positions if unit.task.live else ():
            loaded[position] = (unit.task.lost_items or {}).get(position) or _load_one(unit, position, kinds)
    return loaded


def _load_one(unit: OpenUnit, position: int, kinds: set[Preprocessor]) -> dict[Preprocessor, np.ndarray] | str:
    try:
        item = unit.items.load(position)
        return {kind: kind.prepare(item) for kind in kinds}
    except ItemError as error:
        return error.cause
    except Exception as error:
        if isinstance(error, RunError) or not unit.items.unrelated:
            raise
        return outcome_of(error, "", "").reason


def _split(span: list[int], size: int) -> Iterator[list[int]]:
    return (span[start : start + size] for start in range(0, len(span), size))


def _no_answer() -> Answer:
    return Answer(np.empty(0), {})
