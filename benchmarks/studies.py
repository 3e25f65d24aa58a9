"""What follows extraction, on made-up features."""

import shutil
import sys
from timeit import timeit
from unittest import mock

import h5py
import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from benchmarks.measure import interleave, measure, print_table, spread
from tests.support import forge_features
from wsi_features import train
from wsi_features.cohort.reader import Cohort
from wsi_features.learning import attention
from wsi_features.learning.bags import PatientBags
from wsi_features.learning.targets import Target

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


def as_folder(source, folder):
    """A classic MIL set, as CLAM would store it."""
    folder.mkdir(parents=True, exist_ok=True)
    with np.load(source) as arrays:
        rows, bags, labels = arrays["features"], arrays["bag"], arrays["label"]
    for number, bag in enumerate(np.unique(bags)):
        with h5py.File(folder / f"b{number}.h5", "w") as h5:
            h5["features"] = rows[bags == bag]
    lines = "".join(f"b{number},b{number},{label}\n" for number, label in enumerate(labels))
    (folder / "list.csv").write_text("slide_id,case_id,label\n" + lines)
    return folder


def accuracy(root, arguments):
    if not arguments.mil:
        print("The suite `accuracy` needs --mil.", file=sys.stderr)
        return
    rows = []
    for name, published in {"musk1": 0.9, "musk2": 0.863, "elephant": 0.857}.items():
        folder = as_folder(arguments.mil / f"{name}.npz", root / name)
        options = {"csv": folder / "list.csv", "model": ["attention", "linear"], "overwrite": True}
        results = [train(folder, "label", root / "run-mil", **options, seed=seed) for seed in range(arguments.rounds)]
        found = np.array([result.metrics.query("metric == 'accuracy'").value for result in results])
        rows.append([name, f"{published:.3f}", *(spread(values, 3) for values in found.T)])
    print_table("Accuracy with the defaults, over seeds", ["", "Published", "attention", "linear"], rows)


def _clam_style_epoch(paths):
    """CLAM-SB's network without its instance loss, on one whole bag at a time."""
    embed, gate, score, head = nn.Linear(1024, 512), nn.Linear(512, 512), nn.Linear(256, 1), nn.Linear(512, 2)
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
    out = features(root, "uni_v1", 200, 5000, 1024)
    found = Cohort(out).feature_set()
    bags, everyone = (
        PatientBags(found, found.files(), [[name] for name in found.slide_ids], lambda _: None),
        np.arange(200),
    )
    target = Target("classification", everyone % 2, ["a", "b"])

    def epoch(sampled):
        with mock.patch.object(attention, "SAMPLED_PATCHES", sampled):
            attention.fit(bags, everyone, target, bags.scaling(everyone), 1, 0, "cpu", lambda: None)

    ways = {
        "CLAM-style loop": lambda: _clam_style_epoch(sorted(out.glob("*/h5_files/*"))),
        "train": lambda: epoch(attention.SAMPLED_PATCHES),
        "train, if it took whole bags": lambda: epoch(5000),
    }
    seconds = np.array([[timeit(way, number=1) for way in ways.values()] for _ in range(arguments.rounds)]).T
    rows = [[name, spread(own), spread(seconds[0] / own)] for name, own in zip(ways, seconds, strict=True)]
    print_table("An epoch on 200 bags of 5,000 × 1,024", ["", "Seconds", "Times as fast"], rows)
