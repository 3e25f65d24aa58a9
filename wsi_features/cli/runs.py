"""The commands that do work: extract, tile and demo."""

import argparse
import shlex
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

from wsi_features.cli.clam import with_clam_options
from wsi_features.cli.options import job_options
from wsi_features.cli.progress import Display
from wsi_features.cli.text import console, counted, duration, print_totals, print_troubles
from wsi_features.engine.events import Emit
from wsi_features.job import Job
from wsi_features.launch.local import Supervisor
from wsi_features.launch.worker_process import STOP_SIGNALS

_ADVICE = {
    "reading": "Give it more CPU cores (more --workers if they sit idle), or on network storage add --scratch DIR.",
    "model": "For more speed use more or faster GPUs, a lower --precision, or a smaller encoder.",
    "writing": "Put --out on faster storage, or raise --checkpoint-seconds.",
}


def extract(arguments: argparse.Namespace) -> int:
    return _extract(Job.from_options(**with_clam_options(arguments, job_options(arguments))), arguments.ray)


def tile(arguments: argparse.Namespace) -> int:
    from wsi_features.launch.tiling import tile_cohort

    job = Job.from_options(**job_options(arguments))
    where = f"Bags: {job.out / 'patches'}. Pictures to look through: {job.out / 'overlays'}."
    return _follow(lambda emit, stop: tile_cohort(job, emit, stop), where, "`wsi-features check --json`")


def demo(arguments: argparse.Namespace) -> int:
    from wsi_features.demo import make_cohort

    out = Path(arguments.out)
    console(errors=True).print(f"Drawing slides in {out / 'slides'}")
    slide_list = make_cohort(out / "slides")
    command = ["wsi-features", "extract", "--csv", str(slide_list), "--out", str(out), "--encoder", "resnet18"]
    command += ["--weights", arguments.weights] if arguments.weights else []
    console(errors=True).print(f"$ {shlex.join(command)}", style="bold")
    weights = [arguments.weights] if arguments.weights else None
    return _extract(Job.from_options(csv=slide_list, out=out, encoders=["resnet18"], weights=weights))


def _extract(job: Job, ray: str | None = None) -> int:
    def run(emit: Emit, stop: threading.Event) -> None:
        if ray:
            from wsi_features.launch.ray_cluster import run_on_ray

            run_on_ray(job, ray, emit, stop)
        else:
            Supervisor(job, emit, stop).run()

    more = f"`wsi-features status {shlex.quote(str(job.out))} --json`"
    return _follow(run, f"Output: {job.out}", more)


def _follow(run: Callable[[Emit, threading.Event], None], where: str, more: str) -> int:
    started, stop, received = time.monotonic(), threading.Event(), []

    def on_signal(number: int, _: object) -> None:
        received.append(number)
        stop.set()

    for number in STOP_SIGNALS:
        signal.signal(number, on_signal)
    with Display() as display:
        run(display, stop)
    tally, out = display.tally, console()
    outcomes = list(tally.outcomes.values())
    print_troubles(out, outcomes, more)
    out.print()
    print_totals(out, outcomes)
    rate = f" ({tally.rate:,.0f} patches/s while running)" if tally.rate else ""
    out.print(f"This run: {counted(tally.embedded, 'patch')} in {duration(time.monotonic() - started)}{rate}.")
    if tally.embedded and (total := sum(max(seconds, 0) for seconds in tally.spent.values())):
        stage, seconds = tally.spent.most_common(1)[0]
        out.print(f"Bottleneck: {stage} ({seconds / total:.0%} of the waiting). {_ADVICE[stage]}")
    out.print(where)
    if received:
        out.print(f"Stopped by {signal.Signals(received[0]).name}. Run the same command to go on.", style="yellow")
        return 128 + received[0]
    return int(any(outcome.state == "failed" for outcome in outcomes))
