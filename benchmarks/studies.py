"""What follows extraction, on made-up features."""

import shutil
import sys
import time
from timeit import timeit

import h5py
import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from benchmarks.measure import interleave, measure, print_table, spread
from tests.support import forge_features, peak_megabytes
from wsi_features import train
from wsi_features.encoders.slide.methods import methods
from wsi_features.encoders.slide.networks.gigapath import GigaPath
from wsi_features.encoders.slide.networks.prism import Prism
from wsi_features.encoders.slide.networks.titan import Titan

_READ = "import glob, h5py, sys\nfor path in glob.glob(sys.argv[1] + '/*/h5_files/*'): h5py.File(path)['features'][:]"


def features(root, encoder, slides, patches, width, slide=None):
    out = root / f"features-{encoder}-{slides}x{patches}"
    if not (out / "lists").exists():
        values = np.resize(
            np.random.default_rng(0).standard_normal((5003, width), np.float32), (patches + slides, width)
        )
        bags = {f"s{number:05}": values[number : number + patches] for number in range(slides)}
        forge_features(out, encoder, bags, {"label": ["ab"[number % 2] for number in range(slides)]}, slide=slide)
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

    huge = features(root, "uni_v2", 1, 200_000, 1536)
    rows = []
    layers = {"patch_embed.0": (512, 1536), "global_attn.attention_c": (1, 384)}
    layers |= {f"global_attn.attention_{name}.0": (384, 512) for name in "ab"}
    state = {f"{name}.weight": 0.02 * torch.randn(shape) for name, shape in layers.items()}
    save_file(state | {f"{name}.bias": torch.zeros(shape[0]) for name, shape in layers.items()}, root / "feather")
    for method in (["mean"], ["feather", "--weights", root / "feather"]):
        shutil.rmtree(huge / "uni_v2/vectors", ignore_errors=True)
        result = measure(command("aggregate", huge, "--with", *method))
        rows.append([method[0], f"{result.seconds:.1f}", f"{result.megabytes:.0f}"])
    print_table("A bag of 200,000 × 1,536", ["", "Seconds", "Peak MB"], rows)


def _clam_style_epoch(paths):
    """CLAM-SB's network without its instance loss, on one whole bag at a time."""
    embed = nn.Linear(1024, 512)
    gate = nn.Linear(512, 512)
    score = nn.Linear(256, 1)
    head = nn.Linear(512, 2)
    optimiser = torch.optim.Adam(nn.ModuleList([embed, gate, score, head]).parameters(), 1e-4)
    for number, path in enumerate(paths):
        with h5py.File(path) as h5:
            hidden = nn.functional.dropout(embed(torch.from_numpy(h5["features"][:])).relu(), 0.25)
        first, second = gate(hidden).chunk(2, dim=1)
        logits = head(score(first.tanh() * second.sigmoid()).softmax(0).T @ hidden)
        optimiser.zero_grad()
        nn.functional.cross_entropy(logits, torch.tensor([number % 2])).backward()
        optimiser.step()


def training(root, arguments):
    """A whole run of five folds, against 20 epochs of each fold in the CLAM-style loop, of which one is timed."""
    random = np.random.default_rng(0)
    out = root / "features-weak-signal"
    if not (out / "lists").exists():
        bags = {f"s{number:05}": random.standard_normal((5000, 1024), np.float32) for number in range(50)}
        for number, bag in enumerate(bags.values()):
            bag += 0.3 * random.standard_normal(1024, np.float32)
            bag[:500, :64] += 0.7 * (number % 2)
        forge_features(out, "uni_v1", bags, {"label": "ab" * 25})
    paths = sorted(out.glob("*/h5_files/*"))[:40]
    rows = []
    _clam_style_epoch(paths)  # so that it pays for no import, and finds the files in the page cache
    for _ in range(arguments.rounds):
        theirs = 5 * 20 * timeit(lambda: _clam_style_epoch(paths), number=1)
        shutil.rmtree(root / "run-model", ignore_errors=True)  # or its folds would be reused
        ours = timeit(lambda: train(out, "label", root / "run-model", patient_column="slide_id"), number=1)
        rows.append([theirs, ours, theirs / ours])
    header = ["CLAM-style loop, s", "train, s", "Times as fast"]
    print_table("Five folds of 50 bags of 5,000 × 1,024", header, [list(map(spread, zip(*rows, strict=True)))])


def slide_encoders(root, arguments):
    """The three large networks on one bag, with random weights. Each runs as a command of its own."""
    rows = []
    for name, network in {"titan": Titan, "prism": Prism, "gigapath": GigaPath}.items():
        out = root / "run-vectors"
        shutil.rmtree(out, ignore_errors=True)
        bag = np.random.default_rng(0).standard_normal((20_000, network.width), np.float32)
        forge_features(out, methods()[name][0].needs.encoders[0], {"a": bag})
        state = {network.prefix + key: torch.randn_like(values) / 30 for key, values in network().state_dict().items()}
        weights = out / "weights.pth"
        torch.save(state, weights)
        began = time.perf_counter()
        code, said, megabytes = peak_megabytes("aggregate", out, "--with", name, "--weights", weights, timeout=3000)
        assert code == 0, said
        rows.append([name, f"{time.perf_counter() - began:.0f}", f"{megabytes:,}"])
    print_table("20,000 patches", ["", "Seconds", "Peak MB"], rows)
