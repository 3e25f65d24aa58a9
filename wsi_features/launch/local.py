"""This machine's workers: one or more for each GPU, watched, and replaced when they die."""

import signal
import subprocess
import threading
import time
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path

from wsi_features.base.cores import usable_cores
from wsi_features.base.errors import WorkerError, WsiFeaturesError
from wsi_features.base.options.extracting import Runtime
from wsi_features.encoders.backends.devices import choose_devices
from wsi_features.engine.events import Advanced, Attempting, Emit, Holding, Loading, Note, Outcome, Planned, warner
from wsi_features.jobs.job import Job
from wsi_features.launch import worker_process
from wsi_features.launch.crashes import HUNG, OUT_OF_MEMORY, CrashLog
from wsi_features.launch.shares import plan_workers
from wsi_features.launch.worker_process import Complete, Pulse

_TICK_SECONDS = 0.2
_GRACE_SECONDS = 8  # for a worker to save its rows and stop, before it is killed
_LOADING_SECONDS = 1800


@dataclass(eq=False)
class _Child:
    """A worker's process, and what its messages have told of it."""

    job: Job
    process: subprocess.Popen[bytes]
    connection: Connection
    is_extra: bool  # it shares a GPU, and the run can do without it
    held: set[str] = field(default_factory=set)
    loading: bool = False
    has_embedded: bool = False
    silent_seconds: float = 0
    hung: bool = False
    is_dismissed: bool = False
    complete: bool = False
    attempt: Attempting | None = None
    broken: WorkerError | None = None


class Supervisor:
    """Runs a job's workers on `cores` cores, which by default are all that this process may use."""

    def __init__(
        self, job: Job, emit: Emit, stop: threading.Event, cwd: Path | None = None, cores: int | None = None
    ) -> None:
        self._job = job
        self._emit = emit
        self._stop = stop
        self._cwd = cwd
        self._crashes = CrashLog()
        self._children: list[_Child] = []
        self._complete = False
        self._cores = cores or usable_cores()
        self._reserve: list[Runtime] = []  # the extra workers that have not been started
        self._unfinished: set[str] | None = None

    @property
    def worker_count(self) -> int:
        return len(self._children)

    @property
    def is_warming_up(self) -> bool:
        """Whether some worker has yet to embed its first batch."""
        return not all(child.has_embedded for child in self._children)

    def run(self) -> None:
        job = self._job
        try:
            devices = choose_devices(job.runtime.device, warner(self._emit)) if job.has_model else ["cpu"]
            shares = plan_workers(job, devices, self._cores)
            self._reserve = shares.extra
            for runtime in shares.first:
                self._start(replace(job, runtime=runtime))
            while self._is_waiting() and not self._stop.is_set():
                ended = self._listen()
                for child in sorted(ended, key=lambda child: child.broken is not None):
                    self._handle_exit(child)
                self._end_hung()
        finally:
            self._dismiss()

    def _is_waiting(self) -> bool:
        # A run that is complete does not wait for an extra worker that is still loading its models.
        return any(not (self._complete and child.is_extra) for child in self._children)

    def _start(self, job: Job, *, is_extra: bool = False) -> None:
        process, connection = worker_process.start(job, self._crashes.history, self._cwd)
        self._children.append(_Child(job, process, connection, is_extra))

    def _start_extra_workers(self, device: str) -> None:
        """Start them once the card's first worker has the memory that it needs, and only for slides that are free."""
        free = set(self._unfinished or ())
        for child in self._children:
            free -= child.held
        starting = sum(not child.has_embedded for child in self._children)
        waiting = [runtime for runtime in self._reserve if runtime.device == device]
        for runtime in waiting[: max(0, len(free) - starting)]:
            self._reserve.remove(runtime)
            self._emit(Note(f"{device} gets another worker, so that more cores can read for it."))
            self._start(replace(self._job, runtime=runtime), is_extra=True)

    def _listen(self, raising: bool = True) -> list[_Child]:
        """Pass on what the workers say for a moment, and return those that have ended."""
        began = time.monotonic()
        ready = wait([child.connection for child in self._children], _TICK_SECONDS)
        # Capped, so that time for which we were suspended together does not count as silence.
        waited = min(time.monotonic() - began, 2 * _TICK_SECONDS)
        ended = []
        for child in list(self._children):
            child.silent_seconds += waited
            if child.connection not in ready:
                continue
            try:
                message = child.connection.recv()
            except (EOFError, OSError):
                child.process.wait()
                child.connection.close()
                self._children.remove(child)
                ended.append(child)
                continue
            if isinstance(message, WorkerError):
                child.broken = message
            elif not isinstance(message, WsiFeaturesError):
                self._handle_message(child, message)
            elif raising:
                raise message
        return ended

    def _handle_message(self, child: _Child, message: object) -> None:
        if not isinstance(message, Note):  # it may be waiting for others, while its own reader hangs
            child.silent_seconds = 0
        match message:
            case Holding(id=unit_id, held=held):
                if held:
                    child.held.add(unit_id)
                else:
                    child.held.discard(unit_id)
            case Attempting():
                child.attempt = message
            case Loading(busy=busy):
                child.loading = busy
            case Complete():
                child.complete = True
                self._complete = True
            case Pulse():
                pass
            case _:
                self._note_progress(child, message)
                self._emit(message)  # type: ignore[arg-type]

    def _note_progress(self, child: _Child, message: object) -> None:
        if isinstance(message, Planned) and self._unfinished is None:
            self._unfinished = message.weights.keys() - {outcome.id for outcome in message.known}
        elif isinstance(message, Outcome) and self._unfinished:
            self._unfinished.discard(message.id)
        elif isinstance(message, Advanced) and message.embedded:
            self._crashes.progress()
            is_first_batch = not child.has_embedded
            child.has_embedded = True
            if is_first_batch and not child.is_extra:
                self._start_extra_workers(child.job.runtime.device)

    def _end_hung(self) -> None:
        for child in self._children:
            if child.held and child.silent_seconds > self._patience(child):
                child.hung = True
                child.process.kill()

    def _patience(self, child: _Child) -> float:
        """Return the seconds of silence after which the worker counts as hung."""
        seconds = self._job.runtime.hang_seconds
        return max(seconds, _LOADING_SECONDS) if child.loading else seconds

    def _handle_exit(self, child: _Child) -> None:
        if child.complete or self._complete or self._stop.wait(_TICK_SECONDS):  # a signal to all of us is on its way
            return
        if child.is_dismissed and self._children:
            return
        if child.broken:
            if not self._children:
                raise child.broken
            who = "An extra worker" if child.is_extra else "The worker"
            text = f"{who} on {child.job.runtime.device} has stopped, and the others go on. {child.broken.cause}"
            self._emit(Note(text, warning=True))
            return
        self._replace_dead(child)

    def _replace_dead(self, child: _Child) -> None:
        """Record why a worker died, and start another unless the run is better off without it."""
        fault: str | None
        if child.hung:
            fault = f"{HUNG} {self._patience(child):g} s"
        else:
            fault = self._crashes.fault_of(child.process.returncode)
        held = () if child.loading else child.held
        if fault == OUT_OF_MEMORY:
            self._stop_extra_workers()
        if child.is_extra and self._children and (fault == OUT_OF_MEMORY or not held):
            self._emit(Note(f"An extra worker {fault or 'has stopped'}, and the others go on.", warning=True))
            return
        self._crashes.death(fault, held, child.attempt)
        where = f" with {', '.join(sorted(held))} open" if held else ""
        self._emit(Note(f"A worker {fault or 'was killed'}{where}; starting another.", warning=True))
        self._start(child.job, is_extra=child.is_extra and bool(self._children))

    def _stop_extra_workers(self) -> None:
        """Leave the machine's memory to the workers that the run needs."""
        self._reserve.clear()
        for child in self._children:
            if child.is_extra:
                child.is_dismissed = True
                child.process.send_signal(signal.SIGTERM)

    def _dismiss(self) -> None:
        """Ask all workers to save their rows and stop, and kill those that take too long."""
        self._reserve.clear()
        for child in self._children:
            child.process.send_signal(signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        try:
            while self._children and time.monotonic() < deadline:
                self._listen(raising=False)
        finally:
            for child in self._children:
                child.process.kill()
                child.process.wait()
                child.connection.close()
