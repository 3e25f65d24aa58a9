"""The one loop over units: claim the largest that is free, have it worked on, and leave when all have ended."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, Protocol

from wsi_features.base.errors import UnitError, brief
from wsi_features.engine.events import Emit, History, Holding, Note, Outcome
from wsi_features.engine.notes import read_note
from wsi_features.engine.prefetch import Prefetcher
from wsi_features.engine.task import Task, UnitT
from wsi_features.engine.units import OutputT
from wsi_features.store.claims import Claims, is_claimed, long_wait
from wsi_features.store.files import refresh
from wsi_features.store.gone import TRIES, afresh, matching
from wsi_features.store.scratch import Scratch

_REVISIT_SECONDS = 0.5
Stamp = tuple[int, int] | None


class Processor(Protocol[UnitT, OutputT]):
    """A Processor does the work on claimed units."""

    def run(self, tasks: Iterable[Task[UnitT, OutputT]], on_end: Callable[[str], None]) -> None:
        """End each task, emit its outcomes, and then call `on_end` with the unit's id. Returns early on a stop."""

    def idle(self) -> AbstractContextManager[None]:
        """Mark a wait for other workers while tasks are drawn."""


@dataclass(frozen=True)
class _Pending(Generic[UnitT, OutputT]):
    unit: UnitT
    notes: dict[OutputT, Stamp]  # the outputs left to do, each with its note as it was at the start
    tries_left: int = TRIES

    def again(self, outputs: set[OutputT]) -> "_Pending[UnitT, OutputT]":
        notes = {output: stamp for output, stamp in self.notes.items() if output in outputs}
        return _Pending(self.unit, notes, self.tries_left - 1)


class Loop(Generic[UnitT, OutputT]):
    def __init__(
        self, claims: Claims, scratch: Scratch | None, emit: Emit, stop: threading.Event, history: History | None = None
    ) -> None:
        self._claims = claims
        self._scratch = scratch
        self._emit = emit
        self._stop = stop
        self._history = history or History()
        self._over = threading.Event()
        self._begun: list[tuple[_Pending[UnitT, OutputT], set[OutputT]]] = []  # each with its task's `to_redo`
        self._untidy: list[Task[UnitT, OutputT]] = []  # finished, by a worker whose claim has not lapsed yet

    def run(
        self, units: Sequence[UnitT], outputs: Sequence[OutputT], processor: Callable[[], Processor[UnitT, OutputT]]
    ) -> None:
        """Work through the units. The processor is asked for only if there is work."""
        try:
            pending = sorted(self._unfinished(units, outputs), key=lambda item: -item.unit.weight)
            # A suspect runs alone, so that another crash can only be its own.
            rounds = [[item] for item in pending if item.unit.id in self._history.suspects]
            rounds.append([item for item in pending if item.unit.id not in self._history.suspects])
            for items in rounds:
                self._run_to_end(items, processor)
            live = self._claims.live() if self._untidy else set()
            for task in self._untidy:
                if not is_claimed(task.unit.id, live):
                    task.tidy()
        finally:
            self._over.set()
            self._claims.close()
            if self._scratch:
                self._scratch.close()

    def _run_to_end(
        self, items: list[_Pending[UnitT, OutputT]], processor: Callable[[], Processor[UnitT, OutputT]]
    ) -> None:
        """Run the units, and then again those whose files another worker has removed from under them."""
        while items and not self._stop.is_set():
            self._begun = []
            self._run_round(items, processor())
            items = [item.again(to_redo) for item, to_redo in self._begun if to_redo]

    def _task(self, unit: UnitT, outputs: Sequence[OutputT], *, may_redo: bool) -> Task[UnitT, OutputT]:
        is_suspect = unit.id in self._history.suspects
        return Task(unit, outputs, self._history.lost_items.get(unit.id, {}) if is_suspect else None, may_redo=may_redo)

    def _unfinished(self, units: Sequence[UnitT], outputs: Sequence[OutputT]) -> Iterator[_Pending[UnitT, OutputT]]:
        for unit in units:
            if self._stop.is_set():
                return
            task = self._task(unit, outputs, may_redo=True)
            notes = {output: _stamp(output.folder.note(unit.id)) for output in outputs}
            self._emit(Holding(unit.id, True))
            with task.guard():
                if unit.id in self._history.given_up:
                    raise self._history.given_up[unit.id]
                task.look_for_results()
                if task.live:
                    unit.precheck()
            for output in list(task.outcomes):
                self._emit(task.record(output))
            if task.leftovers() and self._claims.take(unit.id):
                task.tidy()
                self._claims.release(unit.id)
            elif task.leftovers():
                self._untidy.append(task)
            self._emit(Holding(unit.id, False))
            left = {output: stamp for output, stamp in notes.items() if output not in task.outcomes}
            if left:
                yield _Pending(unit, left)

    def _run_round(self, items: list[_Pending[UnitT, OutputT]], processor: Processor[UnitT, OutputT]) -> None:
        tasks = self._claimed(items, processor)
        if self._scratch is None:
            processor.run(tasks, self._let_go)
            return
        copying = Prefetcher(self._copied(tasks, self._scratch), budget=1)
        try:
            processor.run(copying, self._let_go)
        finally:
            copying.cancel()

    def _claimed(
        self, items: list[_Pending[UnitT, OutputT]], processor: Processor[UnitT, OutputT]
    ) -> Iterator[Task[UnitT, OutputT]]:
        waiting_since = time.monotonic()
        while items:
            busy = []
            for item in items:
                if self._stop.is_set() or self._over.is_set():
                    return
                if not self._claims.take(item.unit.id):
                    busy.append(item)
                    continue
                self._emit(Holding(item.unit.id, True))
                if outputs := self._still_to_do(item):
                    task = self._task(item.unit, outputs, may_redo=item.tries_left > 1)
                    self._begun.append((item, task.to_redo))
                    yield task
                else:
                    self._let_go(item.unit.id)
            if len(busy) == len(items):
                self._say_why_waiting(busy[0].unit.id, waiting_since)
                with processor.idle():
                    time.sleep(_REVISIT_SECONDS)
            else:
                waiting_since = time.monotonic()
            items = busy

    def _say_why_waiting(self, unit_id: str, since: float) -> None:
        if self._claims.has_outlasted_lease(since):
            self._emit(Note(long_wait(unit_id, self._claims.holder(unit_id))))
        else:
            self._emit(Note("Waiting for what other workers hold; a dead worker's share is taken over."))

    def _still_to_do(self, item: _Pending[UnitT, OutputT]) -> list[OutputT]:
        # A failure that another worker has noted since we started stands for this run.
        outputs = []
        for output, stamp in item.notes.items():
            folder, path = output.folder, output.folder.note(item.unit.id)
            refresh(folder.root, path.parent, folder.work)
            if _stamp(path) != stamp and (note := read_note(folder, item.unit.id, by_model=False)):
                self._emit(replace(note, grid=output.grid))
            else:
                outputs.append(output)
        return outputs

    def _copied(self, tasks: Iterable[Task[UnitT, OutputT]], scratch: Scratch) -> Iterator[Task[UnitT, OutputT]]:
        for task in tasks:
            task.look_for_results(repair=True)
            if task.live:
                try:
                    task.unit.use_copy(lambda files: scratch.copy(task.unit.id, files))  # noqa: B023  called at once
                except UnitError:  # opening the unit reports it
                    pass
                except OSError as error:
                    self._emit(Note(f"Some files are read in place, not from scratch: {brief(error)}.", warning=True))
            yield task

    def _let_go(self, unit_id: str) -> None:
        self._claims.release(unit_id)
        if self._scratch:
            self._scratch.release(unit_id)
        self._emit(Holding(unit_id, False))


def split_known(units: Sequence[UnitT], outputs: Sequence[OutputT]) -> tuple[list[Outcome], list[UnitT]]:
    """Return the outcomes of the units that are known to be finished and tidy, and the other units."""
    untidy = {path.name for output in outputs for path in matching(output.folder.work, "*")}
    known, others = [], []
    for unit in units:
        outcomes = [] if unit.id in untidy else [unit.known(output) for output in outputs]
        if outcomes and all(outcomes):
            for outcome, output in zip(filter(None, outcomes), outputs, strict=True):
                known.append(replace(outcome, grid=output.grid) if output.grid else outcome)
        else:
            others.append(unit)
    return known, others


def _stamp(path: Path) -> Stamp:
    with suppress(OSError):
        status = afresh(path.stat)
        return status.st_ino, status.st_mtime_ns
    return None
