"""This machine's workers: one for each GPU, watched, and replaced when they die."""

import signal
import subprocess
import threading
import time
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path

from wsi_features.cores import usable_cores
from wsi_features.encoders.backends.devices import choose_devices
from wsi_features.engine.events import Advanced, Attempting, Emit, Holding, Loading, Note, warner
from wsi_features.errors import WorkerError, WsiFeaturesError
from wsi_features.job import Job
from wsi_features.launch import worker_process
from wsi_features.launch.crashes import CrashLog
from wsi_features.launch.worker_process import Complete, Pulse
from wsi_features.options.extracting import Runtime

_TICK_SECONDS = 0.2
_PARTING_SECONDS = 8
_LOADING_SECONDS = 1800


def divide(runtime: Runtime, devices: list[str], cores: int) -> list[Runtime]:
    """Return each worker's share of the machine."""
    if runtime.data_parallel:
        devices = [",".join(devices)]
    count = runtime.workers or len(devices)
    threads = runtime.threads or max(1, cores // count)
    return [
        replace(runtime, device=devices[index % len(devices)], threads=threads, scratch_gb=runtime.scratch_gb / count)
        for index in range(count)
    ]


@dataclass(eq=False)
class _Child:
    job: Job
    process: subprocess.Popen[bytes]
    connection: Connection
    held: set[str] = field(default_factory=set)
    loading: bool = False
    silent_seconds: float = 0
    hung: bool = False
    complete: bool = False
    attempt: Attempting | None = None
    broken: WorkerError | None = None


class Supervisor:
    def __init__(self, job: Job, emit: Emit, stop: threading.Event, cwd: Path | None = None) -> None:
        self._job = job
        self._emit = emit
        self._stop = stop
        self._cwd = cwd
        self._crashes = CrashLog()
        self._children: list[_Child] = []
        self._complete = False

    def run(self) -> None:
        job = self._job
        try:
            devices = choose_devices(job.runtime.device, warner(self._emit)) if job.has_model else ["cpu"]
            for runtime in divide(job.runtime, devices, usable_cores()):
                self._start(replace(job, runtime=runtime))
            while self._children and not self._stop.is_set():
                for child in sorted(self._listen(), key=lambda child: child.broken is not None):
                    self._bury(child)
                self._end_hung()
        finally:
            self._dismiss()

    def _start(self, job: Job) -> None:
        self._children.append(_Child(job, *worker_process.start(job, self._crashes.history, self._cwd)))

    def _listen(self, raising: bool = True) -> list[_Child]:
        """Pass on what the workers say for a moment, and return those that have ended."""
        began, ended = time.monotonic(), []
        ready = wait([child.connection for child in self._children], _TICK_SECONDS)
        # Capped, so that time for which we were suspended together does not count as silence.
        waited = min(time.monotonic() - began, 2 * _TICK_SECONDS)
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
                self._hear(child, message)
            elif raising:
                raise message
        return ended

    def _hear(self, child: _Child, message: object) -> None:
        if not isinstance(message, Note):  # it may be waiting for others, while its own reader hangs
            child.silent_seconds = 0
        match message:
            case Holding(id=unit_id, held=held):
                (child.held.add if held else child.held.discard)(unit_id)
            case Attempting():
                child.attempt = message
            case Loading(busy=busy):
                child.loading = busy
            case Complete():
                child.complete = self._complete = True
            case Pulse():
                pass
            case _:
                if isinstance(message, Advanced) and message.embedded:
                    self._crashes.progress()
                self._emit(message)  # type: ignore[arg-type]

    def _end_hung(self) -> None:
        for child in self._children:
            if child.held and child.silent_seconds > self._patience(child):
                child.hung = True
                child.process.kill()

    def _patience(self, child: _Child) -> float:
        return max(self._job.runtime.hang_seconds, _LOADING_SECONDS if child.loading else 0)

    def _bury(self, child: _Child) -> None:
        if child.complete or self._complete or self._stop.wait(_TICK_SECONDS):  # a signal to all of us is on its way
            return
        if child.broken:
            if not self._children:
                raise child.broken
            text = f"The worker on {child.job.runtime.device} has stopped, and the others go on. {child.broken.cause}"
            self._emit(Note(text, warning=True))
            return
        hang = f"hung for {self._patience(child):g} s"
        fault = hang if child.hung else self._crashes.fault_of(child.process.returncode)
        held = () if child.loading else child.held
        self._crashes.death(fault, held, child.attempt)
        where = f" with {', '.join(sorted(held))} open" if held else ""
        self._emit(Note(f"A worker {fault or 'was killed'}{where}; starting another.", warning=True))
        self._start(child.job)

    def _dismiss(self) -> None:
        for child in self._children:
            child.process.send_signal(signal.SIGTERM)
        deadline = time.monotonic() + _PARTING_SECONDS
        try:
            while self._children and time.monotonic() < deadline:
                self._listen(raising=False)
        finally:
            for child in self._children:
                child.process.kill()
                child.process.wait()
                child.connection.close()
