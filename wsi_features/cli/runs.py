"""The commands that run a job: extract, tile, aggregate, and those for the other inputs. `run` is in `studies`."""

import argparse
import shlex
import signal
import threading
import time
from collections.abc import Callable

from wsi_features.api.tally import Tally
from wsi_features.cli.clam import with_clam_options
from wsi_features.cli.options import given_options
from wsi_features.cli.progress import Display
from wsi_features.cli.summary import print_summary
from wsi_features.cli.text import console
from wsi_features.encoders.model_cache import kept_models
from wsi_features.engine.events import Emit
from wsi_features.jobs.job import Job
from wsi_features.launch.local import Supervisor
from wsi_features.launch.worker_process import STOP_SIGNALS


def extract(arguments: argparse.Namespace) -> int:
    options = with_clam_options(arguments, given_options(arguments))
    job = Job.from_options(**options, command=arguments.command_line)
    status, _ = run_job(job, arguments.ray, f"Output: {job.out}")
    return status


def other_input(arguments: argparse.Namespace) -> int:
    job = Job.from_options(arguments.command, **given_options(arguments))
    status, _ = run_job(job, arguments.ray, f"Output: {getattr(arguments, 'dest', job.out)}")
    return status


def tile(arguments: argparse.Namespace) -> int:
    job = Job.from_options(**given_options(arguments), only_tiles=True, command=arguments.command_line)
    root = job.out / "*mpp" if job.patches.grid else job.out
    where = f"Bags: {root / 'patches'}. Pictures to look through: {root / 'overlays'}."
    status, _ = _follow(lambda emit, stop: Supervisor(job, emit, stop).run(), where, _status_command(job))
    return status


def aggregate(arguments: argparse.Namespace) -> int:
    job = Job.from_options("aggregate", **given_options(arguments), out=arguments.out, command=arguments.command_line)
    status, _ = run_job(job, arguments.ray, f"Output: the folder vectors of each encoder in {job.out}")
    return status


class Stopped(Exception):
    """A signal has stopped a job that is only one part of a command."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


def run_part(job: Job) -> bool:
    """Run a job that is one part of a command, and say whether some slide failed. Raises Stopped."""
    status, _ = run_job(job, None, None)
    if status > 1:
        raise Stopped(status)
    return status == 1


def run_job(job: Job, ray: str | None, where: str | None) -> tuple[int, Tally]:
    """Run a job with its progress and summary, and return the exit status and what happened.

    `where` is printed last, to say where the output is.
    """

    def run(emit: Emit, stop: threading.Event) -> None:
        if ray:
            from wsi_features.launch.ray_cluster import run_on_ray

            run_on_ray(job, ray, emit, stop)
        elif kept_models() is not None:  # they are in this process
            from wsi_features.jobs.worker import Worker

            Worker(job, emit).run(stop)
        else:
            Supervisor(job, emit, stop).run()

    more = "" if job.source or job.only_vectors else _status_command(job)
    return _follow(run, where, more)


def _status_command(job: Job) -> str:
    return f"`wsi-features status {shlex.quote(str(job.out))} --json`"


def _follow(run: Callable[[Emit, threading.Event], None], where: str | None, more: str) -> tuple[int, Tally]:
    """Show a run, and let a signal stop it cleanly. `more` is the command that lists what the summary cuts short."""
    started = time.monotonic()
    stop = threading.Event()
    received: list[int] = []

    def on_signal(number: int, _: object) -> None:
        received.append(number)
        stop.set()

    handlers = {number: signal.signal(number, on_signal) for number in STOP_SIGNALS}
    try:
        with Display() as display:
            run(display, stop)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    tally = display.tally
    out = console()
    for step in display.earlier:
        print_summary(out, step, step.ended - started, more)
        started = step.ended
    print_summary(out, tally, time.monotonic() - started, more)
    if where:
        out.print(where)
    if received:
        out.print(f"Stopped by {signal.Signals(received[0]).name}. Run the same command to go on.", style="yellow")
        return 128 + received[0], tally
    return int(any(step.has_failures for step in (*display.earlier, tally))), tally
