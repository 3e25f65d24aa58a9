"""Whole runs on made-up slides: a race against the tuned DataLoader loop, and a kill."""

import shutil
import threading
import time
from typing import NamedTuple

from benchmarks import random_models
from benchmarks.cohorts import JPEG_20X, make_cohort
from benchmarks.gpu.busy_share import BusyShare
from benchmarks.gpu.parts import PartFailed, report
from benchmarks.tuned_loader import time_tuned_loader
from wsi_features import load_features
from wsi_features.encoders.backends.agreement import relative_distances
from wsi_features.encoders.backends.network import TOLERANCES
from wsi_features.engine.events import Advanced, Note, Outcome
from wsi_features.jobs.job import Job
from wsi_features.launch import worker_process
from wsi_features.launch.local import Supervisor

_BUSY_TARGET = 95
_RESNET_TARGET = 2


class Span(NamedTuple):
    """The patches that were embedded between two readings of `time.monotonic`."""

    patches: int
    start: float
    end: float

    @property
    def rate(self):
        return self.patches / (self.end - self.start)


class Run:
    """An extraction with its real workers. With `seconds`, it is stopped once all have worked for that long."""

    def __init__(self, job, seconds=None):
        self._seconds = seconds
        self._stop = threading.Event()
        self._notes = set()
        self.supervisor = Supervisor(job, self._hear, self._stop)
        self.patches = 0
        self.workers = 0
        self.span = None

    def _hear(self, event):
        if isinstance(event, Note) and event.text not in self._notes and not event.about:
            self._notes.add(event.text)
            print(f"  ({event.text})", flush=True)
        elif isinstance(event, Outcome) and event.state == "failed":
            raise PartFailed(f"The slide {event.id} failed. {event.reason}")
        elif isinstance(event, Advanced) and event.embedded and not self._stop.is_set():
            self.patches += event.embedded
            self._extend_span(event.embedded)

    def _extend_span(self, patches):
        now = time.monotonic()
        if self.span is None or self.supervisor.is_warming_up:
            self.span = Span(0, now, now)
            return
        self.span = Span(self.span.patches + patches, self.span.start, now)
        self.workers = self.supervisor.worker_count
        if self._seconds and now - self.span.start >= self._seconds:
            self._stop.set()


def race(setup, processes, model, kind, **options):
    function = setup.models[model]
    cohort = processes.call(_linked_cohort, setup, kind)
    out = _emptied(setup.root / "gpu-run")
    print(f"{function} in fp16; {kind}\n", flush=True)
    with BusyShare(setup.card_id) as card:
        span, _, workers = processes.call(_extract, setup, function, cohort, out, setup.timed_seconds, **options)
        _emptied(out)
        if not span.patches:
            raise PartFailed("The slides were done before all the workers had started.")
        busy = card.between(span.start, span.end)
        report(f"wsi-features: {span.rate:,.0f} patches/s with {workers} worker(s), {_describe(busy)}")
        report(f"target of {_BUSY_TARGET}% busy: {'not measured' if busy is None else _verdict(busy, _BUSY_TARGET)}")
        loop = Span(
            *processes.call(time_tuned_loader, function, cohort, setup.device, setup.batch_size, setup.timed_seconds)
        )
        report(f"tuned loop: {loop.rate:,.0f} patches/s, {_describe(card.between(loop.start, loop.end))}")
    ratio = span.rate / loop.rate
    report(f"wsi-features runs at {ratio:.2f} times the tuned loop's rate")
    if model == "resnet50":
        report(f"target of twice the tuned loop: {_verdict(ratio, _RESNET_TARGET)}")


def kill(setup, processes):
    cohort = processes.call(make_cohort, setup.root, JPEG_20X, 1, setup.kill_patches)
    unbroken = _emptied(setup.root / "gpu-run")
    killed = _emptied(setup.root / "gpu-killed")
    arguments = (_extract, setup, setup.models["resnet50"], cohort)
    options = {"checkpoint_seconds": setup.timed_seconds / 20, "compile": False}
    with processes.running(*arguments, killed, **options) as (process, _):
        while not any(killed.glob(".work/**/*.part")):
            if not process.is_alive():
                raise PartFailed("The run ended before it could be killed.")
            processes.require_time()
            time.sleep(0.01)
    report(f"kill -9 left {len(list(killed.glob('.work/**/*.part')))} saved part(s)")
    _, embedded, _ = processes.call(*arguments, killed, **options)
    report(f"the same command then embedded {embedded:,} of {setup.kill_patches:,} patches")
    processes.call(*arguments, unbroken, **options)
    rows = load_features(killed, "s0").features
    distance = relative_distances(rows, load_features(unbroken, "s0").features).max()
    report(f"its {len(rows):,} rows are at most {distance:.4%} from those of an unbroken run")
    if embedded == setup.kill_patches or not distance <= TOLERANCES["fp16"]:
        raise PartFailed("The run did not resume correctly.")


def _extract(setup, function, cohort, out, seconds=None, **options):
    """Return the span in which all workers were at work, the patches embedded in all, and the number of workers."""
    if setup.command_device == "cpu":
        from tests import forks

        # That spares each worker its imports. A process that has started CUDA cannot be forked.
        worker_process.start = forks._Worker.start
    job = Job.from_options(
        csv=cohort / "list.csv",
        slides=cohort / "slides",
        bags=cohort,
        out=out,
        encoders=(f"{random_models.__file__}:{function}",),
        backend="eager",
        device=setup.command_device,
        precision="fp16",
        **options,
    )
    run = Run(job, seconds)
    run.supervisor.run()
    return run.span, run.patches, run.workers


def _linked_cohort(setup, kind):
    """Make a cohort that outlasts the timing and takes little disk, from many links to one slide."""
    source = make_cohort(setup.root, kind, 1, setup.slide_patches * JPEG_20X.patch**2 // kind.patch**2)
    cohort = _emptied(setup.root / "gpu-cohort")
    slide_ids = [f"s{number}" for number in range(setup.slide_copies)]
    for folder, suffix in (("slides", ".svs"), ("patches", ".h5")):
        (cohort / folder).mkdir(parents=True)
        for slide_id in slide_ids:
            (cohort / folder / f"{slide_id}{suffix}").hardlink_to(source / folder / f"s0{suffix}")
    (cohort / "list.csv").write_text("\n".join(["slide_id", *slide_ids, ""]))
    return cohort


def _emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def _describe(busy):
    return "busy share unknown" if busy is None else f"{busy:.1f}% busy"


def _verdict(value, target):
    return "met" if value >= target else "missed"
