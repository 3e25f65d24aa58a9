"""The worker loop: claim the largest unit that is free, run it, and leave only when every unit has ended."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from wsi_features.engine.events import Emit, History, Holding, Note, Outcome
from wsi_features.engine.pipeline import Pipeline
from wsi_features.engine.stream import Ahead
from wsi_features.engine.task import Task
from wsi_features.engine.units import Target, Unit
from wsi_features.errors import brief
from wsi_features.store.claims import Claims
from wsi_features.store.files import read_json
from wsi_features.store.scratch import Scratch

_REVISIT_SECONDS = 0.5
Stamp = tuple[int, int] | None


@dataclass(frozen=True)
class _Pending:
    unit: Unit
    notes: dict[Target, Stamp]  # the targets left to do, each with its note as it was at the start


class Loop:
    def __init__(self, claims: Claims, scratch: Scratch | None, emit: Emit, stop: threading.Event) -> None:
        self._claims = claims
        self._scratch = scratch
        self._emit = emit
        self._stop = stop
        self._over = threading.Event()

    def run(
        self, units: Sequence[Unit], targets: Sequence[Target], pipeline: Callable[[], Pipeline], history: History
    ) -> None:
        try:
            pending = sorted(self._unfinished(units, targets, history), key=lambda item: -item.unit.weight)
            # A suspect runs alone, so that another crash can only be its own.
            rounds = [[item] for item in pending if item.unit.id in history.suspects]
            rounds.append([item for item in pending if item.unit.id not in history.suspects])
            for items in rounds:
                if items and not self._stop.is_set():
                    self._run_round(items, pipeline())
        finally:
            self._over.set()
            self._claims.close()
            if self._scratch:
                self._scratch.close()

    def _unfinished(self, units: Sequence[Unit], targets: Sequence[Target], history: History) -> Iterator[_Pending]:
        for unit in units:
            if self._stop.is_set():
                return
            task = Task(unit, targets)
            notes = {target: _stamp(target.folder.note(unit.id)) for target in targets}
            self._emit(Holding(unit.id, True))
            with task.guard():
                if unit.id in history.given_up:
                    raise history.given_up[unit.id]
                task.look_for_results()
                if task.live:
                    unit.vet()
            for target in task.outcomes:
                self._emit(task.record(target))
            self._emit(Holding(unit.id, False))
            if task.live:
                yield _Pending(unit, {target: notes[target] for target in task.live})

    def _run_round(self, items: list[_Pending], pipeline: Pipeline) -> None:
        tasks = self._claimed(items, pipeline)
        if self._scratch is None:
            pipeline.run(tasks, self._let_go)
            return
        copying = Ahead(self._copied(tasks, self._scratch), budget=1)
        try:
            pipeline.run(copying, self._let_go)
        finally:
            copying.cancel()

    def _claimed(self, items: list[_Pending], pipeline: Pipeline) -> Iterator[Task]:
        while items:
            busy = []
            for item in items:
                if self._stop.is_set() or self._over.is_set():
                    return
                if not self._claims.take(item.unit.id):
                    busy.append(item)
                    continue
                self._emit(Holding(item.unit.id, True))
                if targets := self._still_to_do(item):
                    yield Task(item.unit, targets)
                else:
                    self._let_go(item.unit.id)
            if len(busy) == len(items):
                self._emit(Note("Waiting for what other workers hold; a dead worker's share is taken over."))
                with pipeline.idle():
                    time.sleep(_REVISIT_SECONDS)
            items = busy

    def _still_to_do(self, item: _Pending) -> list[Target]:
        """A failure that another worker has noted since we started stands for this run."""
        targets = []
        for target, stamp in item.notes.items():
            path = target.folder.note(item.unit.id)
            if _stamp(path) != stamp and (note := read_json(path)):
                self._emit(Outcome(**note))
            else:
                targets.append(target)
        return targets

    def _copied(self, tasks: Iterable[Task], scratch: Scratch) -> Iterator[Task]:
        for task in tasks:
            task.look_for_results()
            if task.live:
                try:
                    task.unit.use_copy(lambda files: scratch.copy(task.unit.id, files))  # noqa: B023  called at once
                except OSError as error:
                    self._emit(Note(f"Some files are read in place, not from scratch: {brief(error)}.", warning=True))
            yield task

    def _let_go(self, unit_id: str) -> None:
        self._claims.release(unit_id)
        if self._scratch:
            self._scratch.release(unit_id)
        self._emit(Holding(unit_id, False))


def _stamp(path: Path) -> Stamp:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns
    return None
