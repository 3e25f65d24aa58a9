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
from wsi_features.store.gone import TRIES, matching, retry_if_stale
from wsi_features.store.scratch import Scratch

_REVISIT_SECONDS = 0.5
_NoteVersion = tuple[int, int] | None  # the file's inode and modification time, or None if there is no note


class Processor(Protocol[UnitT, OutputT]):
    """What does the work on the units that the loop has claimed."""

    def run(self, tasks: Iterable[Task[UnitT, OutputT]], on_end: Callable[[str], None]) -> None:
        """End each task, emit its outcomes, and then call `on_end` with the unit's id. Returns early on a stop."""

    def idle(self) -> AbstractContextManager[None]:
        """Mark a wait for other workers while tasks are drawn."""


@dataclass(frozen=True)
class _Pending(Generic[UnitT, OutputT]):
    """A unit with work left to do."""

    unit: UnitT
    notes: dict[OutputT, _NoteVersion]  # the outputs left to do, each with its note as it was at the start
    tries_left: int = TRIES

    def retry(self, outputs: set[OutputT]) -> "_Pending[UnitT, OutputT]":
        notes = {output: version for output, version in self.notes.items() if output in outputs}
        return _Pending(self.unit, notes, self.tries_left - 1)


class Loop(Generic[UnitT, OutputT]):
    """One worker's pass through a run's units, which it shares with other workers by claiming them."""

    def __init__(
        self, claims: Claims, scratch: Scratch | None, emit: Emit, stop: threading.Event, history: History | None = None
    ) -> None:
        self._claims = claims
        self._scratch = scratch
        self._emit = emit
        self._stop = stop
        self._history = history or History()
        self._ended = threading.Event()
        self._begun: list[tuple[_Pending[UnitT, OutputT], set[OutputT]]] = []  # each with its task's `to_redo`
        self._untidy: list[Task[UnitT, OutputT]] = []  # finished, by a worker whose claim has not lapsed yet

    def run(
        self, units: Sequence[UnitT], outputs: Sequence[OutputT], processor: Callable[[], Processor[UnitT, OutputT]]
    ) -> None:
        """Work through the units. The processor is asked for only if there is work."""
        try:
            queue = sorted(self._unfinished(units, outputs), key=lambda pending: -pending.unit.weight)
            suspects = [pending for pending in queue if pending.unit.id in self._history.suspects]
            others = [pending for pending in queue if pending.unit.id not in self._history.suspects]
            for suspect in suspects:  # each runs alone, so that another crash can only be its own
                self._run_to_end([suspect], processor)
            self._run_to_end(others, processor)
            self._tidy_unclaimed()
        finally:
            self._ended.set()
            self._claims.close()
            if self._scratch:
                self._scratch.close()

    def _tidy_unclaimed(self) -> None:
        """Remove the leftovers of finished units whose claims have lapsed during the run."""
        if not self._untidy:
            return
        live_claims = self._claims.live()
        for task in self._untidy:
            if not is_claimed(task.unit.id, live_claims):
                task.tidy()

    def _run_to_end(
        self, queue: list[_Pending[UnitT, OutputT]], processor: Callable[[], Processor[UnitT, OutputT]]
    ) -> None:
        """Run the units, and then again those whose files another worker has removed from under them."""
        while queue and not self._stop.is_set():
            self._begun = []
            self._run_round(queue, processor())
            queue = [pending.retry(to_redo) for pending, to_redo in self._begun if to_redo]

    def _task(self, unit: UnitT, outputs: Sequence[OutputT], *, may_redo: bool) -> Task[UnitT, OutputT]:
        lost_items = None
        if unit.id in self._history.suspects:
            lost_items = self._history.lost_items.get(unit.id, {})
        return Task(unit, outputs, lost_items, may_redo=may_redo)

    def _unfinished(self, units: Sequence[UnitT], outputs: Sequence[OutputT]) -> Iterator[_Pending[UnitT, OutputT]]:
        """Yield the units that have work left, and report the outcomes that are clear without any."""
        for unit in units:
            if self._stop.is_set():
                return
            task = self._task(unit, outputs, may_redo=True)
            notes = {output: _note_version(output.folder.note(unit.id)) for output in outputs}
            self._emit(Holding(unit.id, True))
            self._report_early_outcomes(task)
            self._tidy_or_defer(task)
            self._emit(Holding(unit.id, False))
            remaining = {output: version for output, version in notes.items() if output not in task.outcomes}
            if remaining:
                yield _Pending(unit, remaining)

    def _report_early_outcomes(self, task: Task[UnitT, OutputT]) -> None:
        with task.guard():
            if task.unit.id in self._history.given_up:
                raise self._history.given_up[task.unit.id]
            task.look_for_results()
            if task.live:
                task.unit.precheck()
        for output in list(task.outcomes):
            self._emit(task.record(output))

    def _tidy_or_defer(self, task: Task[UnitT, OutputT]) -> None:
        if task.leftovers() and self._claims.take(task.unit.id):
            task.tidy()
            self._claims.release(task.unit.id)
        elif task.leftovers():
            self._untidy.append(task)

    def _run_round(self, queue: list[_Pending[UnitT, OutputT]], processor: Processor[UnitT, OutputT]) -> None:
        tasks = self._claimed(queue, processor)
        if self._scratch is None:
            processor.run(tasks, self._let_go)
            return
        copying = Prefetcher(self._copied(tasks, self._scratch), budget=1)
        try:
            processor.run(copying, self._let_go)
        finally:
            copying.cancel()

    def _claimed(
        self, queue: list[_Pending[UnitT, OutputT]], processor: Processor[UnitT, OutputT]
    ) -> Iterator[Task[UnitT, OutputT]]:
        """Claim each unit and yield its task. Come back to those that other workers hold, until none is left."""
        waiting_since = time.monotonic()
        while queue:
            busy = []
            for pending in queue:
                if self._stop.is_set() or self._ended.is_set():
                    return
                if not self._claims.take(pending.unit.id):
                    busy.append(pending)
                    continue
                self._emit(Holding(pending.unit.id, True))
                outputs = self._still_to_do(pending)
                if outputs:
                    task = self._task(pending.unit, outputs, may_redo=pending.tries_left > 1)
                    self._begun.append((pending, task.to_redo))
                    yield task
                else:
                    self._let_go(pending.unit.id)
            if len(busy) == len(queue):
                self._say_why_waiting(busy[0].unit.id, waiting_since)
                with processor.idle():
                    time.sleep(_REVISIT_SECONDS)
            else:
                waiting_since = time.monotonic()
            queue = busy

    def _say_why_waiting(self, unit_id: str, since: float) -> None:
        if self._claims.has_outlasted_lease(since):
            self._emit(Note(long_wait(unit_id, self._claims.holder(unit_id))))
        else:
            self._emit(Note("Waiting for what other workers hold; a dead worker's share is taken over."))

    def _still_to_do(self, pending: _Pending[UnitT, OutputT]) -> list[OutputT]:
        """Return the outputs to work on. A failure that another worker has noted since we started is not retried."""
        outputs = []
        for output, version in pending.notes.items():
            folder = output.folder
            path = folder.note(pending.unit.id)
            refresh(folder.root, path.parent, folder.work)
            new_note = None
            if _note_version(path) != version:
                new_note = read_note(folder, pending.unit.id, by_model=False)
            if new_note:
                self._emit(replace(new_note, grid=output.grid))
            else:
                outputs.append(output)
        return outputs

    def _copied(self, tasks: Iterable[Task[UnitT, OutputT]], scratch: Scratch) -> Iterator[Task[UnitT, OutputT]]:
        """Yield each task once its unit's files have been copied to scratch."""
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
    untidy: set[str] = set()
    for output in outputs:
        untidy.update(path.name for path in matching(output.folder.work, "*"))
    known = []
    others = []
    for unit in units:
        if unit.id in untidy:
            others.append(unit)
            continue
        outcomes = [unit.known(output) for output in outputs]
        if not outcomes or not all(outcomes):
            others.append(unit)
            continue
        for outcome, output in zip(outcomes, outputs, strict=True):
            assert outcome is not None
            known.append(replace(outcome, grid=output.grid) if output.grid else outcome)
    return known, others


def _note_version(path: Path) -> _NoteVersion:
    with suppress(OSError):
        status = retry_if_stale(path.stat)
        return status.st_ino, status.st_mtime_ns
    return None
