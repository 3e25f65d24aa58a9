"""What follows extraction, on made-up features."""

import shutil
import sys

import numpy as np
import torch
from safetensors.torch import save_file

from benchmarks.measure import interleave, measure, print_table, spread
from tests.support import forge_features

_READ = "import glob, h5py, sys\nfor path in glob.glob(sys.argv[1] + '/*/h5_files/*'): h5py.File(path)['features'][:]"


def features(root, encoder, slides, patches, width):
    out = root / f"features-{encoder}-{slides}x{patches}"
    if not (out / "lists").exists():
        values = np.resize(
            np.random.default_rng(0).standard_normal((5003, width), np.float32), (patches + slides, width)
        )
        bags = {f"s{number:05}": values[number : number + patches] for number in range(slides)}
        forge_features(out, encoder, bags, {"label": ["ab"[number % 2] for number in range(slides)]})
    return out


def command(*arguments):
    return [sys.executable, "-m", "wsi_features", *arguments]


def vectors(root, arguments):
    """Rates are per added slide, so that start-up cancels out. The files are in the page cache."""
    folders = {count: features(root, "uni_v2", count, 12_000, 1536) for count in (1, 61)}
    commands = {("read", count): [sys.executable, "-c", _READ, out] for count, out in folders.items()}
    commands |= {("mean", count): command("aggregate", out, "--with=mean") for count, out in folders.items()}
    results = interleave(
        commands, {("mean", n): out / "uni_v2/vectors" for n, out in folders.items()}, arguments.rounds
    )
    seconds = {name: np.array([run.seconds for run in runs]) for name, runs in results.items()}
    read, mean = (60 * 12_000 * 1536 * 4e-9 / (seconds[name, 61] - seconds[name, 1]) for name in ("read", "mean"))
    row = [spread(read), spread(mean), spread(100 * mean / read, 0)]
    print_table("The mean of 60 bags of 12,000 × 1,536, in GB/s", ["Reading with h5py", "aggregate", "%"], [row])

    huge, rows = features(root, "uni_v2", 1, 200_000, 1536), []
    layers = {"patch_embed.0": (512, 1536), "global_attn.attention_c": (1, 384)}
    layers |= {f"global_attn.attention_{name}.0": (384, 512) for name in "ab"}
    state = {f"{name}.weight": 0.02 * torch.randn(shape) for name, shape in layers.items()}
    save_file(state | {f"{name}.bias": torch.zeros(shape[0]) for name, shape in layers.items()}, root / "feather")
    for method in (["mean"], ["feather", "--weights", root / "feather"]):
        shutil.rmtree(huge / "uni_v2/vectors", ignore_errors=True)
        result = measure(command("aggregate", huge, "--with", *method))
        rows.append([method[0], f"{result.seconds:.1f}", f"{result.megabytes:.0f}"])
    print_table("A bag of 200,000 × 1,536", ["", "Seconds", "Peak MB"], rows)
