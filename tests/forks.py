"""Commands as real processes, with real workers, but forked from one that has imported PyTorch already.

That saves two to eight seconds each. A test of how a process starts passes `fresh=True` to `run` instead.
"""

import gc
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import Connection

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *(f"wsi_features.{name}" for name in ("launch.worker", "cli.runs", "encoders.dual", "encoders.text.models")),
        *(f"wsi_features.encoders.vision.{name}_models" for name in ("timm", "transformers")),
        *(f"wsi_features.{name}" for name in ("cli.training", "pages.results.figures")),
        *("matplotlib.backends.backend_pdf", "sklearn.linear_model", "transformers.modeling_utils"),
    ]
)


class Command:
    """Like Popen, in a session of its own."""

    def __init__(self, arguments, environment, cwd=None, merge_output=False):
        self.stdout, self.stderr = (tempfile.NamedTemporaryFile("w+") for _ in range(2))  # noqa: SIM115
        outputs = [self.stdout.name, (self.stdout if merge_output else self.stderr).name]
        self._process = _CONTEXT.Process(target=_main, args=(arguments, environment, cwd, outputs))
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("wsi-features", timeout)
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        return self.stdout.read(), self.stderr.read()

    def close(self):
        for kill in (os.killpg, os.kill) if self.returncode is None else (os.killpg,):
            with suppress(ProcessLookupError):
                kill(self.pid, signal.SIGKILL)
        self.wait()
        self.stdout.close()
        self.stderr.close()


def _main(arguments, environment, cwd, outputs):
    from wsi_features.cli.main import main
    from wsi_features.launch import worker_process

    gc.freeze()
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd or ".")
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    worker_process.start = _Worker.start
    sys.exit(main(arguments))


class _Worker:
    returncode = None

    def __init__(self, pid):
        self.pid = pid

    @classmethod
    def start(cls, job, history, cwd):
        from wsi_features.launch.worker_process import STOP_SIGNALS, serve

        ours, theirs = socket.socketpair()
        sys.stdout.flush()
        if not (pid := os.fork()):
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            ours.close()
            serve(theirs.detach())
        theirs.close()
        connection = Connection(ours.detach())
        connection.send((job, history, False))
        return cls(pid), connection

    def wait(self):
        if self.returncode is None:
            self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
