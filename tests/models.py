"""Tiny encoders for the tests, named on the command line as FILE.py:FUNCTION."""

import contextlib
import os
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from wsi_features import DualEncoder, Encoder, Preprocessing


def is_probe(images):
    """Whether a batch is the one of two pictures with which the product tries a model out."""
    return len(images) == 2


class Means(nn.Module):
    """The mean colour of each quarter of the patch. TEST_ROW_SECONDS slows it, and TEST_ROW_LOG counts its rows."""

    def forward(self, images):
        time.sleep(float(os.environ.get("TEST_ROW_SECONDS", 0)) * len(images))
        log = os.environ.get("TEST_ROW_LOG")
        if log and not is_probe(images):
            with Path(log).open("a") as file:
                file.write("x" * len(images))
        return nn.functional.adaptive_avg_pool2d(images, 2).flatten(1)


class Pixels(nn.Module):
    def forward(self, images):
        return (images * 255).round().permute(0, 2, 3, 1).flatten(1)


class NanForDark(Means):
    def forward(self, images):
        is_dark = images.mean((1, 2, 3)) < -1.9
        return super().forward(images) * torch.where(is_dark, torch.nan, 1)[:, None]


def means():
    return Means()


def small():
    return Encoder(module=Means(), preprocessing=Preprocessing(resize=32, interpolation="bicubic"))


def pixels():
    """Its features are the patch itself."""
    return Encoder(module=Pixels(), preprocessing=Preprocessing(resize=None, mean=(0, 0, 0), std=(1, 1, 1)))


def resized_pixels():
    return Encoder(module=Pixels(), preprocessing=Preprocessing(resize=32, mean=(0, 0, 0), std=(1, 1, 1)))


def nan_for_dark():
    return NanForDark()


def convolution():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def with_faulty_reader():
    """Makes the real reader crash or hang, in the worker's process, on slides that are named so."""
    import ctypes

    from wsi_features.slides.readers.formats.openslide_slide import OpenSlideSlide

    read_strip = OpenSlideSlide.read_strip

    def faulty(slide, *arguments):
        if slide._path.stem == "crash":
            ctypes.string_at(0)
        if slide._path.stem == "hang":
            ctypes.PyDLL(None).sleep(1000)  # holding the GIL
        return read_strip(slide, *arguments)

    OpenSlideSlide.read_strip = faulty
    return Means()


class Huge(Means):
    def forward(self, images):
        return super().forward(images) + 1e5


class Quarters(nn.Module):
    def forward(self, images):
        return nn.functional.adaptive_avg_pool2d(images, 2).flatten(2).transpose(1, 2)


def huge():
    return Huge()


def quarters():
    return Encoder(module=Quarters(), prefix_tokens=0)


def colours():
    """A retriever that compares an image's mean colour with a query such as `255 0 0`, and is as slow as Means."""

    def embed_images(images):
        time.sleep(float(os.environ.get("TEST_ROW_SECONDS", 0)) * len(images))
        return torch.tensor(np.array([np.mean(image, (0, 1)) for image in images]))

    def colour_of(text):
        return [float(word) if word.isdigit() else 1 for word in text.split()[:3]]

    def embed_texts(texts):
        return torch.tensor([colour_of(text) for text in texts])

    return DualEncoder(module=nn.Identity(), embed_images=embed_images, embed_texts=embed_texts)


def lopsided():
    """One huge channel leaves eight bits no room for the others."""
    model = nn.Sequential(*convolution(), nn.Linear(8, 4))
    model[0].bias.data[0] = 1000
    model[-1].weight.data[:, 0] = 0
    return model


def unresized():
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return Encoder(module=module, preprocessing=Preprocessing(resize=None, mean=(0, 0, 0), std=(1, 1, 1)))


def wide():
    return Encoder(module=Means(), mpp=1.0, patch_size=512)


class Touchy(Means):
    """It crashes on a red picture, and raises on a green one."""

    def forward(self, images):
        red, green, _ = images.mean((2, 3)).T
        if (red - green > 4).any():
            os.abort()
        if (green - red > 4).any():
            raise ValueError("too green")
        return super().forward(images)


def touchy():
    return Touchy()


class Sick(Means):
    """In the first process to get to its second real batch, it breaks for good, in the way that TEST_FAULT names."""

    is_sick = False
    batches = 0

    def forward(self, images):
        if not is_probe(images):
            self.batches += 1
        if self.batches == 2 and "TEST_FAULT" in os.environ:
            with contextlib.suppress(FileExistsError):
                Path(os.environ["TEST_FAULT_MARK"]).touch(exist_ok=False)
                self.is_sick = True
        if self.is_sick and os.environ["TEST_FAULT"] != "nan":
            raise RuntimeError(os.environ["TEST_FAULT"])
        return super().forward(images) * (torch.nan if self.is_sick else 1)


def sick():
    return Sick()


def coarse():
    return Encoder(module=Means(), preprocessing=Preprocessing(resize=32), mpp=2, patch_size=128)
