"""One lasting thread for each device, which does all the work on it.

cuDNN remembers the kernels that it has timed, and PyTorch its CUDA graphs, only for the thread that made them. Encoders
on one device share its thread, and so also share the memory of their graphs.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class _CallingThread(Executor):
    """An executor that runs each job at once, on the thread that submits it."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(function(*arguments, **keywords))
        return future


class _LastingThread(Executor):
    """An executor with one thread. Unlike a ThreadPoolExecutor's, it does not hold up a program that is stopping."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, partial(function, *arguments, **keywords)))
        return future

    def _serve(self) -> None:
        while True:
            _run_job(*self._jobs.get())  # no variable here may keep a finished job's model alive


def _run_job(future: Future[T], job: Callable[[], T]) -> None:
    try:
        future.set_result(job())
    except BaseException as error:  # noqa: BLE001  raised again on the thread that waits
        future.set_exception(error)


def thread_of(device: str) -> Executor:
    """Return what runs a device's work. The plain CPU has no state to keep, so there it is the calling thread."""
    if device == "cpu":
        return _CallingThread()
    return _lasting_thread(device, os.getpid())


@cache
def _lasting_thread(device: str, process: int) -> Executor:
    # The process is part of the key because a forked child inherits this cache, but no threads.
    return _LastingThread(f"{device} of {process}")
