"""Running the parts so that none can spoil another: their work is done in child processes, under a time limit."""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import contextmanager, suppress
from typing import NamedTuple

# The children are forked from a process that has imported PyTorch, but has never started CUDA.
_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = [
    "benchmarks.gpu",
    "wsi_features.jobs.worker",
    "wsi_features.encoders.vision.custom",
    "wsi_features.pages.results.figures",
    "sklearn.linear_model",
]
_PARTING_SECONDS = 2


class PartFailed(Exception):
    """A part has found a fault, or could not finish."""


class Part(NamedTuple):
    run: Callable  # takes the setup and a `Processes`, and prints its results
    seconds: float


def preload_imports():
    """Spare each child process its imports. Call it before the first is started."""
    _CONTEXT.set_forkserver_preload(_PRELOADED)


def run_parts(parts, setup, total_seconds):
    """Run them in turn, and return the names of those that failed or found no time left."""
    end = time.monotonic() + total_seconds
    failed = []
    for name, part in parts.items():
        print(f"\n### {name}\n", flush=True)
        began = time.monotonic()
        try:
            if began >= end:
                raise PartFailed("No time was left for it.")
            part.run(setup, Processes(min(part.seconds, end - began)))
        except Exception as error:  # noqa: BLE001  whatever it is, the other parts must run
            report(f"FAILED: {error if isinstance(error, PartFailed) else traceback.format_exc()}")
            failed.append(name)
        print(f"\n{name} took {time.monotonic() - began:.0f} s.", flush=True)
    return failed


def report(result):
    print(f"- {result}", flush=True)


class Processes:
    """The child processes of one part, which share its time limit."""

    def __init__(self, seconds):
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds

    def call(self, function, *arguments, **options):
        """Return what the function returns in a child process."""
        with self.running(function, *arguments, **options) as (process, answers):
            while not answers.poll(0.1) and process.is_alive():
                self.require_time()
            try:
                if not answers.poll():  # it has died, and its own children keep the pipe open
                    raise EOFError
                answer = answers.recv()
            except EOFError:
                process.join(_PARTING_SECONDS)
                raise PartFailed(f"Its process ended with the status {process.exitcode}.") from None
            process.join(_PARTING_SECONDS)
        if isinstance(answer, PartFailed):
            raise answer
        return answer

    @contextmanager
    def running(self, function, *arguments, **options):
        """Yield a child process and the pipe for its answer. Then kill it, with all that it has started."""
        answers, sender = _CONTEXT.Pipe(duplex=False)
        process = _CONTEXT.Process(target=_serve, args=(sender, function, arguments, options))
        with sender:
            process.start()
        try:
            yield process, answers
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()  # it may not have its own group yet
            process.join(_PARTING_SECONDS)
            answers.close()

    def require_time(self):
        if time.monotonic() > self._deadline:
            raise PartFailed(f"It was stopped after its {self._seconds:.0f} s.")


def _serve(sender, function, arguments, options):
    os.setsid()
    try:
        answer = function(*arguments, **options)
    except PartFailed as error:
        answer = error
    except Exception:  # noqa: BLE001  the parent reports it
        answer = PartFailed(traceback.format_exc())
    sys.stdout.flush()
    sender.send(answer)
