"""A DataLoader loop as a careful user tunes it: pinned bytes, normalising on the device, fp16 and channels-last."""

import time
from itertools import islice

import h5py
import numpy as np
import torch
from torchvision import transforms

from benchmarks import random_models
from benchmarks.contender import MEAN, STD, Patches
from wsi_features.base.cores import usable_cores

_LAPS = 1000  # over the slide, so that the time runs out before the patches do


def time_tuned_loader(model_name, cohort, device, batch_size, seconds):
    """Run on the cohort's first slide. Return the patches of the timed span, and its ends by `time.monotonic`."""
    torch.backends.cudnn.benchmark = True
    device = torch.device(device)
    # Its processes are forked before the model starts any threads.
    batches = iter(_loader(cohort, batch_size, pins=device.type == "cuda"))
    model = getattr(random_models, model_name)().to(device, memory_format=torch.channels_last)
    mean = 255 * torch.tensor(MEAN, device=device).view(3, 1, 1)
    std = 255 * torch.tensor(STD, device=device).view(3, 1, 1)

    def embed(images):
        images = images.to(device, non_blocking=True, memory_format=torch.channels_last)
        with torch.inference_mode(), torch.autocast(device.type, torch.float16):
            return model((images - mean) / std).float().cpu()

    # Each process has read two batches ahead while cuDNN chose its kernels, and they must not count.
    for images in islice(batches, 3 * usable_cores()):
        embed(images)
    start = time.monotonic()
    patches = 0
    for number, images in enumerate(batches, 1):
        patches += len(embed(images))
        # The processes finish their batches together, so only whole rounds are timed.
        if number % usable_cores() == 0 and time.monotonic() - start > seconds:
            break
    return patches, start, time.monotonic()


def _loader(cohort, batch_size, pins):
    with h5py.File(cohort / "patches" / "s0.h5") as bag:
        coords = np.tile(bag["coords"][:], (_LAPS, 1))
        size = int(bag["coords"].attrs["patch_size"])
    steps = transforms.Compose([transforms.Resize(224), transforms.PILToTensor()])
    patches = Patches(cohort / "slides" / "s0.svs", coords, 0, size, steps)
    return torch.utils.data.DataLoader(
        patches, batch_size, num_workers=usable_cores(), pin_memory=pins, multiprocessing_context="fork"
    )
