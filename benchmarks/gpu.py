"""The CUDA path on this machine's cards, offline and without OpenVINO. With no card, a stand-in takes its place."""

import re
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from benchmarks import random_models
from benchmarks.cohorts import JPEG_20X, make_cohort, texture
from benchmarks.measure import last_line, on_stand_in, ours, print_table
from wsi_features import load_features
from wsi_features.cores import usable_cores
from wsi_features.encoders.backends.agreement import relative_distances
from wsi_features.encoders.backends.backend import Backend, Hardware
from wsi_features.encoders.encoder import EncoderSpec
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.errors import RunError

CARDS = torch.cuda.device_count() if torch.cuda.is_available() else 0
_ROOT = Path(__file__).parents[1]
# Patches for a card, and the patches/s and values of the stand-in.
_MODELS = {"resnet50": (40_000, 6000, 1024), "vit_l": (20_000, 1400, 1024), "vit_h": (10_000, 530, 1280)}
_LOADER_SECONDS = 10


def gpu(root, arguments):
    print(
        f"{CARDS} × {torch.cuda.get_device_name()}" if CARDS else "No GPU, so a stand-in", f"; {usable_cores()} cores"
    )
    _parity()
    _speed(root)
    _kill(root)


def _parity():
    """Without a card, PyTorch's device cpu:0 takes a GPU's route through the proof and the choice of layout."""
    patches = list(texture(896).reshape(4, 224, 4, 224, 3)[:2].swapaxes(1, 2).reshape(-1, 224, 224, 3))
    first = ["cuda:0" if CARDS else "cpu:0"]
    cases = [(first, name) for name in (("fp32", "tf32", "fp16", "bf16") if CARDS else ("fp32", "bf16"))]
    cases += [([f"cuda:{index}" for index in range(CARDS)], "fp16")] * (CARDS > 1)
    rows = []
    for name in _MODELS if CARDS else ["resnet50"]:
        module = getattr(random_models, name)()
        spec = EncoderSpec(name=name, preprocessing=Preprocessing(), pooling="model", identity={}, build=module.cpu)

        def embed(devices, precision, spec=spec):
            hardware = Hardware(devices, usable_cores(), len(patches), openvino=False)
            return Backend(spec, precision, hardware, lambda _: None).submit(patches)()

        reference = embed(["cpu"], "fp32")
        for devices, precision in cases:
            try:
                result = f"{relative_distances(embed(devices, precision), reference).max():.4%}"
            except RunError as error:
                result = f"refused: {error.cause}"
            rows.append([name, ", ".join(devices), precision, result])
    print_table("Parity", ["", "Devices", "Precision", "Worst row's distance from the CPU's fp32"], rows)
    if CARDS < 2:
        print("\nDataParallel was not run: it needs two cards.")


def _extraction(name, cohort, out, *options):
    shutil.rmtree(out, ignore_errors=True)
    encoder = f"{random_models.__file__}:{name}" if CARDS else f"{_ROOT / 'benchmarks' / 'free.py'}:free"
    command = ours(
        cohort, out, "--encoder", encoder, "--backend=eager", "--device=cuda:0", "--precision=fp16", *options
    )
    return list(map(str, command if CARDS else on_stand_in(command, 1 / _MODELS[name][1], _MODELS[name][2])))


@contextmanager
def _utilisation():
    """Yields a list that afterwards holds nvidia-smi's samples, five a second."""
    samples = []
    if not CARDS:
        yield samples
        return
    card = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    query = [
        "nvidia-smi",
        f"--id={card}",
        "--query-gpu=utilization.gpu",
        "--format=csv,noheader,nounits",
        "-lms",
        "200",
    ]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield samples
        finally:
            process.terminate()
            samples += map(int, filter(str.isdigit, process.stdout.read().split()))


def _busy(samples, rate, name):
    """On a card, the mean from the first sample with work to the last, less the first fifth, which is loading."""
    if not CARDS:
        return f"{100 * rate / _MODELS[name][1]:.0f}"
    working = np.trim_zeros(samples)
    return f"{statistics.mean(working[len(working) // 5 :]):.0f}" if working else "unknown"


def _speed(root):
    rows = []
    for name, (patches, stand_in_rate, _) in _MODELS.items():
        cohort = make_cohort(root, JPEG_20X, 1, patches if CARDS else 6000)
        with _utilisation() as own_samples:
            result = subprocess.run(_extraction(name, cohort, root / "run"), capture_output=True, text=True, cwd=_ROOT)
        if not (match := re.search(r"\(([\d,]+) patches/s while running", result.stdout)):
            sys.exit(result.stdout + result.stderr)
        with _utilisation() as samples:
            model = name if CARDS else 1 / stand_in_rate
            loader = last_line([sys.executable, "-m", "benchmarks.tuned_loader", model, cohort, _LOADER_SECONDS])
        own, theirs = int(match[1].replace(",", "")), loader["patches"] / loader["seconds"]
        figures = f"{theirs:,.0f}", _busy(samples, theirs, name), f"{own:,}", _busy(own_samples, own, name)
        rows.append([name if CARDS else f"a stand-in at {stand_in_rate:,}/s", *figures, f"{own / theirs:.1f}"])
    print_table("Patches/s in fp16", ["", "DataLoader", "Busy, %", "wsi-features", "Busy, %", "Ratio"], rows)


def _kill(root):
    cohort = make_cohort(root, JPEG_20X, 1, 10_000 if CARDS else 6000)
    whole, broken = (
        _extraction("resnet50", cohort, root / out, "--checkpoint-seconds=0.3") for out in ("run", "killed")
    )
    subprocess.run(whole, capture_output=True, check=True, cwd=_ROOT)
    with subprocess.Popen(broken, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=_ROOT) as process:
        while process.poll() is None and not any((root / "killed").glob(".work/**/*.part")):
            time.sleep(0.02)
        process.kill()
    parts = len(list((root / "killed").glob(".work/**/*.part")))
    subprocess.run(broken, capture_output=True, check=True, cwd=_ROOT)
    resumed, unbroken = (load_features(root / out, "s0").features for out in ("killed", "run"))
    row = [parts, f"{len(resumed):,}", f"{relative_distances(resumed, unbroken).max():.4%}"]
    print_table("kill -9, and the same command again", ["Parts saved", "Rows", "Distance from an unbroken run"], [row])
