"""Whole runs with real models, against the other tools."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download

from benchmarks.cohorts import JPEG_20X, make_cohort
from benchmarks.contender import load_model
from benchmarks.measure import interleave, measure, ours, print_table, spread
from wsi_features.base.cores import usable_cores
from wsi_features.encoders.backends import openvino_runner

CONTENDER = Path(__file__).with_name("contender.py")
PEERS = {"lazyslide": "lazyslide==0.13.0", "slide2vec": "slide2vec==7.1.4"}


def encoder_options(model):
    if model == "dinov2":
        return ["--encoder", "dinov2_small"]
    return ["--encoder", "resnet50_trunc", "--weights", hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")]


def peer_python(root, name):
    """Its own environment, which borrows what it can from ours, so that all run the same PyTorch."""
    folder = root / "peers" / name
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        (next(folder.glob("lib/*/site-packages")) / "shared.pth").write_text(str(Path(torch.__file__).parents[1]))
        subprocess.run([folder / "bin/pip", "install", "--quiet", PEERS[name]], check=True)
        (folder / "installed").touch()
    return folder / "bin/python"


def best_batch(name):
    """The batch size at which eager PyTorch runs the model fastest on this CPU."""
    model, _ = load_model(name)
    seconds = {size: [] for size in (1, 2, 4, 8, 16, 32)}
    with torch.inference_mode():
        for size in [*seconds] * 3:
            began = time.perf_counter()
            for images in torch.randn(32, 3, 224, 224).split(size):
                model(images)
            seconds[size].append(time.perf_counter() - began)
    return min(seconds, key=lambda size: min(seconds[size]))


def _precision_options(on_gpu):
    if on_gpu:
        return [["fp32"], ["fp16"], ["fp16", "--compile"]]
    return [[name] for name in ("fp32", "bf16", "int8") if openvino_runner.supports(name)]


def compare(root, arguments, model):
    cohort = make_cohort(root, JPEG_20X, 1, arguments.patches)
    options = encoder_options(model)
    on_gpu = torch.cuda.is_available()
    workers = 8 if on_gpu else usable_cores()
    batch = arguments.batch
    if not batch:
        batch = 128 if on_gpu else best_batch(model)
    commands = {}
    outs = {}

    def out(name):
        return outs.setdefault(name, root / "runs" / f"{model}-{len(outs)}")

    others = [(tool, batch) for tool in ("plain", *arguments.peers)]
    if model == "resnet50":
        others.insert(0, ("plain", 256))
    for tool, size in others:
        name = f"{tool}, batch {size}"
        python = peer_python(root, tool) if tool in PEERS else sys.executable
        commands[name] = [python, CONTENDER, tool, model, cohort, out(name), size, workers]
    for variant in _precision_options(on_gpu):
        if variant[0] not in arguments.without:
            name = f"wsi-features, {' '.join(variant)}"
            commands[name] = ours(cohort, out(name), *options, "--precision", *variant)
    emptied = dict(outs)
    first_run = commands.get("wsi-features, int8")  # which spends most of its time on calibration
    if first_run:
        name = "wsi-features, int8, once calibrated"
        commands[name] = [*first_run, "--overwrite"]
        outs[name] = outs["wsi-features, int8"]
    measure(ours(make_cohort(root, JPEG_20X, 1, 4), out("warm"), *options, "--overwrite"))  # converts the model, once
    os.environ["HF_HUB_OFFLINE"] = "1"  # nobody is timed asking the hub for news
    results = interleave(commands, emptied, arguments.rounds)
    del os.environ["HF_HUB_OFFLINE"]

    def features(name):
        return torch.load(outs[name] / "s0.pt" if "batch" in name else next(outs[name].glob("*/pt_files/s0.pt")))

    first = next(iter(commands))
    rows = []
    best = [
        min(results[name][turn].seconds for name in commands if "batch" in name) for turn in range(arguments.rounds)
    ]
    for name, runs in results.items():
        error = ((features(name) - features(first)).norm(dim=1) / features(first).norm(dim=1)).max()
        rows.append(
            [
                name,
                spread(arguments.patches / run.seconds for run in runs),
                spread((base.seconds / run.seconds for base, run in zip(results[first], runs, strict=True)), 2),
                spread((base / run.seconds for base, run in zip(best, runs, strict=True)), 2),
                f"{max(run.megabytes for run in runs):,.0f}",
                f"{error:.2%}",
            ]
        )
    header = ["", "Patches/s", "Times the first", "Times the best other", "Peak MB", "Worst row's error"]
    print_table(f"{model}, {arguments.patches:,} patches", header, rows)


def resnet50(root, arguments):
    compare(root, arguments, "resnet50")


def dinov2(root, arguments):
    compare(root, arguments, "dinov2")
