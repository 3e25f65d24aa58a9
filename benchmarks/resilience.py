"""Many kills, and many slides."""

import multiprocessing
import random
import shutil
import sys
import threading
import time
from pathlib import Path

import h5py
import numpy as np
import timm
import torch
from safetensors.torch import save_file

from benchmarks.cohorts import TINY, make_cohort
from benchmarks.measure import interleave, measure, ours, print_table, spread
from tests.support import tissue, write_slide
from wsi_features.engine.events import Holding
from wsi_features.jobs.job import Job
from wsi_features.jobs.worker import Worker

TINY_ENCODER = f"{Path(__file__).with_name('free.py')}:tiny"
_WORKERS = 3


def _work(cohort, out, started):
    options = {"csv": cohort / "list.csv", "slides": cohort / "slides", "bags": cohort, "out": out, "threads": 1}
    job = Job.from_options(**options, encoders=[TINY_ENCODER], backend="eager", device="cpu", checkpoint_seconds=0.02)
    Worker(job, lambda event: started.set() if isinstance(event, Holding) else None).run(threading.Event())


def compare(out, reference, faults):
    """Add to `faults` whatever differs from the unbroken run, and return the number of rows compared."""
    rows = 0
    for path in reference.glob("tiny/h5_files/*.h5"):
        with h5py.File(path) as wanted, h5py.File(out / path.relative_to(reference)) as got:
            tensor = torch.load(out / "tiny" / "pt_files" / f"{path.stem}.pt").numpy()
            pairs = [(got[name][:], wanted[name][:]) for name in wanted] + [(tensor, wanted["features"][:])]
            if not all(np.array_equal(*pair) for pair in pairs):
                faults.append(f"{path.name} differs")
            rows += len(tensor)
    faults += [f"left over: {path}" for path in (out / ".work").rglob("*") if path.is_file()]
    faults += [f"noted as failed: {path.read_text()}" for path in out.glob("tiny/outcomes/*")]
    return rows


def kills(root, arguments):
    """Three workers share a folder; one at a time gets SIGKILL and is replaced, until the cohort is complete."""
    context = multiprocessing.get_context("forkserver")  # so that a replacement does not import torch anew
    context.set_forkserver_preload(
        [__name__, "wsi_features.encoders.backends.backend", "wsi_features.encoders.vision.custom"]
    )
    cohort = make_cohort(root, TINY, 24, 400)
    out = root / "killed"
    reference = root / "unbroken"
    shutil.rmtree(reference, ignore_errors=True)
    _work(cohort, reference, threading.Event())
    dice = random.Random(0)
    killed = 0
    cohorts = 0
    rows = 0
    faults = []

    def start():
        started = context.Event()
        process = context.Process(target=_work, args=(cohort, out, started))
        process.start()
        return process, started

    while killed < arguments.kills:
        shutil.rmtree(out, ignore_errors=True)
        workers = [start() for _ in range(_WORKERS)]
        while all(process.is_alive() for process, _ in workers):
            time.sleep(dice.uniform(0, 0.3))
            index = dice.randrange(_WORKERS)
            victim, has_started = workers[index]
            if has_started.wait(30) and victim.is_alive():
                victim.kill()
                victim.join()
                if victim.exitcode < 0:
                    killed += 1
                workers[index] = start()
        for process, _ in workers:
            process.join()
            if process.exitcode:
                faults.append(f"exit status {process.exitcode}")
        rows += compare(out, reference, faults)
        cohorts += 1
    header = ["Kills", "Cohorts finished", "Rows compared", "Wrong or lost rows, failures and files left over"]
    print_table("Kills", header, [[f"{killed:,}", cohorts, f"{rows:,}", len(faults)]])
    if faults:
        sys.exit("\n".join(faults))


def many(root, arguments):
    rows = []
    for slides in (arguments.slides // 10, arguments.slides):
        cohort = make_cohort(root, TINY, slides, 4)
        out = root / "many"
        shutil.rmtree(out, ignore_errors=True)
        command = ours(cohort, out, "--encoder", TINY_ENCODER, "--backend", "eager")
        check = [*command[:3], "check", "--csv", cohort / "list.csv"]
        for name, words in (("check, with tiling", check), ("extract", command), ("extract again", command)):
            result = measure(words)
            rows.append([f"{slides:,}", name, f"{result.seconds:.1f}", f"{result.megabytes:.0f}", result.files])
    print_table("Many tiny slides", ["Slides", "Command", "Seconds", "Peak MB", "Peak open files"], rows)


def finished(root, arguments):
    """Time `status` and a rerun on a finished cohort, beside a checkout of another version if one is given."""
    count = arguments.finished_slides
    weights = root / "resnet18.safetensors"
    folder = root / f"finished-{count}"
    extract = ["extract", "--csv", folder / "list.csv", "--out", folder / "out", "--patch-size=32", "--mpp=0.5"]
    extract += ["--encoder=resnet18", "--weights", weights]
    if not (folder / "list.csv").exists():
        _make_finished(folder, count, weights, extract)
    versions = {"this version": Path(__file__).parents[1]}
    if arguments.beside:
        versions["the other"] = arguments.beside
    commands = {
        (name, version): ["env", "-C", checkout, sys.executable, "-m", "wsi_features", *words]
        for name, words in {"status": ["status", folder / "out"], "extract again": extract}.items()
        for version, checkout in versions.items()
    }
    measure(commands["extract again", "this version"])  # makes the index
    results = interleave(commands, {}, arguments.rounds)
    rows = []
    for (name, version), runs in results.items():
        ratios = [run.seconds / base.seconds for run, base in zip(runs, results[name, "this version"], strict=True)]
        rows.append([name, version, spread(run.seconds for run in runs), spread(ratios)])
    print_table(f"{count:,} finished slides", ["Command", "Version", "Seconds", "Times as long"], rows)


def _make_finished(folder, count, weights, extract):
    """Run one slide, and copy it and its results under the other names."""
    folder.mkdir(parents=True)
    save_file(timm.create_model("resnet18", num_classes=0).state_dict(), weights)
    write_slide(folder / "s0.svs", tissue(128, 128))
    (folder / "list.csv").write_text("slide_id,case_id,label\ns0,p0,a\n")
    measure([sys.executable, "-m", "wsi_features", *extract])
    for path in list(folder.rglob("s0.*")):
        for number in range(1, count):
            shutil.copyfile(path, path.with_stem(f"s{number}"))
    (folder / "list.csv").write_text("slide_id,case_id,label\n" + "".join(f"s{n},p{n},a\n" for n in range(count)))
