"""Training on bags of real size: its time, its reading and its memory, and whether it finds a small focus."""

import os
import shutil
import subprocess
import sys

import h5py
import numpy as np
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.measure import print_table, spread
from benchmarks.real_cohorts import write_bags
from wsi_features import train

_BLUER = np.array([-60, -60, 60])
_SIDE = 64  # of a patch, in pixels
_COUNTING = (
    "import atexit, runpy; atexit.register(lambda: print(open('/proc/self/io').read().split()[1]));"
    "runpy.run_module('wsi_features', run_name='__main__')"
)


def _write_list(path, count):
    path.write_text("slide_id,case_id,label\n" + "".join(f"s{n},p{n},{n % 2}\n" for n in range(count)))
    return path


def _write_large_bags(folder, count=120):
    """Make correlated features, with a sign in a twentieth of the patches of every other slide."""
    random = np.random.default_rng(0)
    mixing = random.standard_normal((48, 1024), np.float32) / 7
    sign = random.standard_normal(1024, np.float32) * 0.25
    noise = random.standard_normal((20_000, 1024), np.float32) * 0.5
    for number in range(count):
        size = random.integers(3000, 9001)
        hidden = random.standard_normal((size, 48), np.float32) + 0.3 * random.standard_normal(48, np.float32)
        rows = hidden @ mixing + noise[random.integers(0, len(noise), size)]
        if number % 2:
            rows[random.choice(size, size // 20, replace=False)] += sign
        write_bags(folder, {f"s{number}": rows})


def large_bags(root, arguments):
    """The whole command on one thread, beside that of another checkout."""
    folder = root / "large-bags"
    if not folder.exists():
        _write_large_bags(folder)
    size = sum(path.stat().st_size for path in folder.glob("*.h5"))
    options = ["--csv", _write_list(root / "large-bags.csv", 120), "--label", "label"]
    runs = {checkout: [] for checkout in ([arguments.beside, ""] if arguments.beside else [""])}
    for _ in range(arguments.rounds):
        for checkout, measured in runs.items():
            measured.append(_train_on_one_thread(root, [folder, *options], checkout))
    rows = []
    for checkout, measured in runs.items():
        seconds, read, mebibytes = np.transpose(measured)
        rows.append([str(checkout or "this"), spread(seconds, 0), spread(read / size), spread(mebibytes, 0)])
    print_table("120 bags of 3,000 to 9,000 × 1,024", ["", "CPU s", "Readings, without maps", "Peak MiB"], rows)


def _train_on_one_thread(root, options, checkout):
    """Return the command's CPU seconds, the bytes that it read, and its peak memory in MiB."""
    shutil.rmtree(root / "run-model", ignore_errors=True)
    command = [sys.executable, "-c", _COUNTING, "train", *options, "--threads", "1", "--to", root / "run-model"]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with subprocess.Popen(command, cwd=root, env=environment, stdout=subprocess.PIPE, text=True) as process:
        read = int(process.stdout.read().split()[-1])
        usage = os.wait4(process.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, read, usage.ru_maxrss >> 10


def tissue_patches(tiles, count, random):
    """Cut patches at random from real tiles."""
    images = [np.asarray(Image.open(path).convert("RGB")) for path in sorted(tiles.glob("*/*/*"))]
    patches = []
    for number in random.integers(len(images), size=count):
        top, left = random.integers(np.array(images[number].shape[:2]) - _SIDE + 1)
        patches.append(images[number][top : top + _SIDE, left : left + _SIDE])
    return np.stack(patches)


def bluer(patches):
    return np.clip(patches + _BLUER, 0, 255).astype(np.uint8)


def pooled_pixels(patches):
    cells = patches.reshape(len(patches), 8, _SIDE // 8, 8, _SIDE // 8, 3)
    return cells.mean(axis=(2, 4), dtype=np.float32).reshape(len(patches), -1) / 255


def resnet_features(patches):
    import timm
    import torch

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    model.layer4 = torch.nn.Identity()  # as CLAM cuts its ResNet
    pixels = np.float32((patches / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"])
    with torch.inference_mode():
        return torch.cat([model(batch) for batch in torch.from_numpy(pixels).permute(0, 3, 1, 2).split(64)]).numpy()


def bags_with_foci(plain, focus, size, random, count=48):
    """Draw bags from the plain rows. In every other one, the first two rows are of the focus."""
    bags = [plain[random.integers(len(plain), size=size)] for _ in range(count)]
    for rows in bags[1::2]:
        rows[:2] = focus[random.integers(len(focus), size=2)]
    return bags


def _linear_on_extremes(bags, folds):
    labels = np.arange(len(bags)) % 2
    found = []
    for fold in np.unique(folds):
        fitted = np.flatnonzero(folds != fold)
        whitening = PCA(32, whiten=True, random_state=0).fit(np.concatenate([bags[bag][-1024:] for bag in fitted]))
        extremes = np.array([np.r_[rows.max(axis=0), rows.min(axis=0)] for rows in map(whitening.transform, bags)])
        model = make_pipeline(StandardScaler(), LogisticRegression()).fit(extremes[fitted], labels[fitted])
        found.append(roc_auc_score(labels[folds == fold], model.decision_function(extremes[folds == fold])))
    return np.mean(found)


def score_foci(root, bags, **options):
    """Return the default's AUROC, scikit-learn's on the same folds, and how often the top patch is of the focus."""
    for name in ("foci", "run-model"):
        shutil.rmtree(root / name, ignore_errors=True)
    folder = write_bags(root / "foci", {f"s{number}": rows for number, rows in enumerate(bags)})
    result = train(folder, "label", root / "run-model", csv=_write_list(root / "foci.csv", len(bags)), **options)
    order = result.predictions.case_id.tolist()
    folds = result.predictions.fold.to_numpy()[[order.index(f"p{number}") for number in range(len(bags))]]
    hits = []
    for number in range(1, len(bags), 2):
        with h5py.File(next(root.glob(f"run-model/attention/**/s{number}.h5"))) as h5:
            hits.append(h5["attention"][:].argmax() < 2)
    return result.metrics.value.iloc[0], _linear_on_extremes(bags, folds), np.mean(hits)


def foci(root, arguments):
    """Two bluer patches in half of 48 slides of real tissue."""
    if not arguments.tiles:
        print("The suite `foci` needs --tiles.", file=sys.stderr)
        return
    patches = tissue_patches(arguments.tiles, 20_000, np.random.default_rng(0))
    pixels = pooled_pixels(patches)
    rows = []
    for title, plain, focus, size in [
        ("2 in 1,024", pixels, pooled_pixels(bluer(patches[:500])), 1024),
        ("2 in 10,000", pixels, pooled_pixels(bluer(patches[:500])), 10_000),
        ("No focus", pixels, pixels, 1024),
        ("2 in 1,024, ResNet-18", resnet_features(patches[:4000]), resnet_features(bluer(patches[-200:])), 1024),
    ]:
        found = [
            score_foci(root, bags_with_foci(plain, focus, size, np.random.default_rng(seed)), seed=seed)
            for seed in range(arguments.rounds)
        ]
        rows.append([title, *(spread(values, 2) for values in np.transpose(found))])
    print_table("A small focus", ["", "AUROC", "scikit-learn on extremes", "Top patch in the focus"], rows)
