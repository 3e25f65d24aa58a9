"""A DataLoader loop as a careful user tunes it: pinned bytes, normalising on the device, fp16 and channels-last.

    python -m benchmarks.tuned_loader MODEL COHORT SECONDS

MODEL is one of random_models.py, or a stand-in's seconds for a patch. The last line is JSON, as in stand_in.py.
"""

import json
import sys
import time
from pathlib import Path

import h5py
import torch
from torchvision import transforms

from benchmarks import random_models
from benchmarks.contender import MEAN, STD, Patches
from wsi_features.cores import usable_cores

_BATCH = 128


def on_gpu(name):
    torch.backends.cudnn.benchmark = True
    model = getattr(random_models, name)().to("cuda", memory_format=torch.channels_last)
    mean, std = (255 * torch.tensor(values, device="cuda").view(3, 1, 1) for values in (MEAN, STD))

    def embed(images):
        images = (images.to("cuda", non_blocking=True, memory_format=torch.channels_last) - mean) / std
        with torch.inference_mode(), torch.autocast("cuda", torch.float16):
            return model(images).float().cpu()

    return embed


def main(name, cohort, seconds):
    has_gpu = hasattr(random_models, name)
    embed = on_gpu(name) if has_gpu else lambda images: time.sleep(float(name) * len(images))
    with h5py.File(Path(cohort, "patches", "s0.h5")) as bag:
        coords, size = bag["coords"][:], int(bag["coords"].attrs["patch_size"])
    steps = transforms.Compose([transforms.Resize(224), transforms.PILToTensor()])
    patches = Patches(Path(cohort, "slides", "s0.svs"), coords, 0, size, steps)
    loader = torch.utils.data.DataLoader(patches, _BATCH, num_workers=usable_cores(), pin_memory=has_gpu)
    ends = []
    for images in loader:
        embed(images)
        ends.append(time.perf_counter())
        if len(ends) > 4 * usable_cores() and ends[-1] - ends[0] > float(seconds):
            break
    steady = ends[min(2 * usable_cores(), len(ends) // 2) :]  # the first batches were all read at once
    print(json.dumps({"patches": _BATCH * (len(steady) - 1), "seconds": steady[-1] - steady[0]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
