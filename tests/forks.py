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

# The fork server passes over a name that it cannot import, so a module that has moved only makes the tests slower.
_PRELOADED = [
    "wsi_features.jobs.worker",
    "wsi_features.cli.runs",
    "wsi_features.encoders.dual",
    "wsi_features.encoders.text.models",
    "wsi_features.encoders.vision.timm_models",
    "wsi_features.encoders.vision.transformers_models",
    "wsi_features.cli.training",
    "wsi_features.pages.results.figures",
    "matplotlib.backends.backend_pdf",
    "sklearn.linear_model",
    "transformers.modeling_utils",
]
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(_PRELOADED)


class Command:
    """Like Popen, in a session of its own."""

    def __init__(self, arguments, environment, cwd=None, merge_output=False):
        self.stdout = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        self.stderr = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        errors = self.stdout if merge_output else self.stderr
        outputs = [self.stdout.name, errors.name]
        self._process = _CONTEXT.Process(target=_main, args=(arguments, environment, cwd, outputs))
        self._process.start()
        self.pid = self._process.pid
        self.kill = self._process.kill
        self.terminate = self._process.terminate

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
        is_running = self.returncode is None
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        if is_running:  # it may not lead a group yet
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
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
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    worker_process.start = _Worker.start
    sys.exit(main(arguments))


class _Worker:
    """A forked worker, with as much of Popen as the supervisor uses."""

    returncode = None

    def __init__(self, pid):
        self.pid = pid

    @classmethod
    def start(cls, job, history, cwd):
        from wsi_features.launch.worker_process import STOP_SIGNALS, serve

        ours, theirs = socket.socketpair()
        sys.stdout.flush()
        pid = os.fork()
        if pid == 0:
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
            _, status = os.waitpid(self.pid, 0)
            self.returncode = os.waitstatus_to_exitcode(status)

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
