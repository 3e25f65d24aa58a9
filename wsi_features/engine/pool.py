"""Working on several units side by side, for those that are done in one step."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

from wsi_features.engine.events import Advanced, Emit, Outcome
from wsi_features.engine.task import Task
from wsi_features.engine.units import Output, Unit

_POLL_SECONDS = 0.1


class OneStepUnit(Unit[Output]):
    @abstractmethod
    def make(self, output: Output) -> Outcome:
        """Make the result, or raise Empty or UnitError."""


class Pool:
    """The processor for one-step units, which makes them on several threads.

    A stop does not wait for the units in hand: their results are whole or absent.
    """

    def __init__(self, threads: int, emit: Emit, stop: threading.Event) -> None:
        self._threads = threads
        self._emit = emit
        self._stop = stop

    def idle(self) -> AbstractContextManager[None]:
        return nullcontext()

    def run(self, tasks: Iterable[Task[OneStepUnit, Output]], on_end: Callable[[str], None]) -> None:
        stream = iter(tasks)
        stream_lock = threading.Lock()
        errors: list[BaseException] = []

        def work() -> None:
            try:
                while not errors and not self._stop.is_set():
                    with stream_lock:
                        task = next(stream, None)
                    if task is None:
                        return
                    self._work_on(task)
                    on_end(task.unit.id)
            except BaseException as error:  # noqa: BLE001  raised again on the caller's thread
                errors.append(error)

        threads = [threading.Thread(target=work, daemon=True) for _ in range(self._threads)]
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive() and not errors and not self._stop.is_set():
                thread.join(_POLL_SECONDS)
        if errors:
            raise errors[0]

    def _work_on(self, task: Task[OneStepUnit, Output]) -> None:
        task.look_for_results(repair=True)
        for output in task.live:
            with task.guard(output):
                task.start(output)
                outcome = task.unit.make(output)
                task.outcomes[output] = outcome
                self._emit(Advanced(outcome.id, outcome.patches, outcome.patches, outcome.patches))
        for outcome in task.end():
            self._emit(outcome)
