"""Folders of small pre-cut tiles: extract beside a tuned DataLoader loop, each timed as a whole command."""

import io
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.io import ImageReadMode, decode_image, read_file
from torchvision.transforms.v2.functional import resize

from benchmarks import random_models
from benchmarks.measure import interleave, print_table, spread
from wsi_features.base.cores import usable_cores
from wsi_features.encoders.preprocessing import IMAGENET_MEAN, IMAGENET_STD, probe_patches

_IN_A_BAG = 1000
_KINDS = {"png": 96, "jpeg": 224}  # and the tiles' side, as in PatchCamelyon and in Kather's sets
_MODEL = "tiny_convnet"


def tiles(folder, arguments):
    rows = []
    for kind in arguments.kinds or _KINDS:
        root = _make_tiles(folder / f"tiles_{kind}_{arguments.tile_files}", kind, arguments.tile_files)
        outs = {"extract --tiles": folder / "tiles_ours", "Tuned DataLoader": folder / "tiles_loader"}
        ours, theirs = outs.values()
        options = ["--tiles", root, "--out", ours, "--encoder", f"{random_models.__file__}:{_MODEL}"]
        commands = {
            "extract --tiles": [sys.executable, "-m", "wsi_features", "extract", *options],
            "Tuned DataLoader": [sys.executable, "-m", "benchmarks.tiles", root, theirs],
        }
        for name, results in interleave(commands, outs, arguments.rounds).items():
            rates = (arguments.tile_files / result.seconds for result in results)
            rows.append([f"{kind}, {_KINDS[kind]} px", name, spread(rates, 0)])
    print_table(f"{arguments.tile_files:,} pre-cut tiles", ["Tiles", "Tool", "Tiles/s"], rows)


def _make_tiles(root, kind, count):
    if (root / "made").exists():
        return root
    side = _KINDS[kind]
    picture = Image.fromarray(probe_patches((side + 64, side))[0])
    contents = []
    for top in range(64):
        content = io.BytesIO()
        picture.crop((0, top, side, top + side)).save(content, kind)
        contents.append(content.getvalue())
    for number in range(count):
        bag, place = divmod(number, _IN_A_BAG)
        path = root / f"slide{bag}" / f"{place % 40 * side}_{place // 40 * side}.{kind}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents[(bag + place) % len(contents)])
    (root / "made").touch()
    return root


class _Files(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return resize(decode_image(read_file(self.paths[index]), ImageReadMode.RGB), [224, 224])


def _tuned_loop(root, out):
    """One loader for all bags, with a process for each core, that decodes and resizes as bytes."""
    bags = {folder.name: sorted(map(str, folder.iterdir())) for folder in sorted(root.glob("*/"))}
    files = _Files([path for paths in bags.values() for path in paths])
    loader = torch.utils.data.DataLoader(files, 32, num_workers=usable_cores(), multiprocessing_context="fork")
    batches = iter(loader)
    torch.set_num_threads(1)  # the readers keep the cores busy
    model = getattr(random_models, _MODEL)()
    mean = 255 * torch.tensor(IMAGENET_MEAN).view(3, 1, 1)
    std = 255 * torch.tensor(IMAGENET_STD).view(3, 1, 1)
    with torch.inference_mode():
        features = np.concatenate([model(images.float().sub_(mean).div_(std)) for images in batches])
    out.mkdir(parents=True)
    ends = np.cumsum([len(paths) for paths in bags.values()])
    for name, rows in zip(bags, np.split(features, ends[:-1]), strict=True):
        np.save(out / name, rows)


if __name__ == "__main__":
    _tuned_loop(*map(Path, sys.argv[1:]))
