"""A worker in a process of its own, so that a crash in a C library costs one slide and not the run."""

import ctypes
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from wsi_features.base import liveness
from wsi_features.base.errors import as_reportable
from wsi_features.engine.events import History
from wsi_features.jobs.job import Job

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1
_BOOT = (
    "import json, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); sys.path[:] = json.loads(sys.argv[2]);"
    f"from {__name__} import serve; serve(int(sys.argv[1]))"
)


@dataclass(frozen=True)
class Pulse:
    """The worker is busy with something that has no event of its own."""


@dataclass(frozen=True)
class Complete:
    """The worker has seen every unit end."""


def start(job: Job, history: History, cwd: Path | None) -> tuple[subprocess.Popen[bytes], Connection]:
    """Start a worker on the job, and return its process and the connection on which it reports."""
    # Not multiprocessing, which would run the user's main script again, and leave a helper process.
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", "-c", _BOOT, str(theirs.fileno()), json.dumps(sys.path)]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], cwd=cwd)
    connection = Connection(ours.detach())
    debug = logging.getLogger("wsi_features").isEnabledFor(logging.DEBUG)
    connection.send((job, history, debug))
    return process, connection


def serve(descriptor: int) -> NoReturn:
    """Be the worker: take a job from the supervisor's socket, run it, and send back its events."""
    if sys.platform == "linux":  # even a worker that hangs must die with its supervisor
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    sending = threading.Lock()
    stop = threading.Event()

    def send(message: object) -> None:
        with sending:
            try:
                connection.send(message)
            except OSError:
                os._exit(1)

    def report_life() -> None:
        while not connection.poll(0.5):  # readable only once the supervisor is gone
            if liveness.working.is_set():
                liveness.working.clear()
                send(Pulse())
        os._exit(1)

    try:
        job, history, debug = connection.recv()
    except (EOFError, OSError):
        os._exit(1)
    threading.Thread(target=report_life, daemon=True).start()
    if debug:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("wsi_features").setLevel(logging.DEBUG)
    try:
        from wsi_features.jobs.worker import Worker

        worker = Worker(job, send)
        for number in STOP_SIGNALS:  # until now there was nothing to save
            signal.signal(number, lambda *_: stop.set())
        worker.run(stop, history)
        if not stop.is_set():
            send(Complete())
    except Exception as error:  # noqa: BLE001  the supervisor reports it
        if debug:
            traceback.print_exc()
        send(as_reportable(error))
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(0)  # without waiting for a reader thread that hangs
