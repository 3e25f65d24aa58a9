"""An encoder's module with its normalisation in front, so that patches stay 8-bit until they reach the device."""

from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor, nn

from wsi_features.base.errors import RunError, brief, translating
from wsi_features.encoders.backends.agreement import relative_distances
from wsi_features.encoders.preprocessing import Preprocessing, Preprocessor

# How far from the probe's plain answer a faster route may be. They catch a wrong graph, not rounding.
TOLERANCES = {"fp32": 1e-3, "tf32": 5e-2, "fp16": 5e-2, "bf16": 1e-1, "int8": 5e-2}


class Network(nn.Module):
    """A module that maps a batch of prepared items, for pictures uint8 (N, H, W, 3), to float32 features."""

    mean: Tensor
    std: Tensor

    def __init__(self, module: nn.Module, preprocessor: Preprocessor) -> None:
        super().__init__()
        self.module = module
        self.takes_pictures = isinstance(preprocessor, Preprocessing)
        if isinstance(preprocessor, Preprocessing):
            self.register_buffer("mean", torch.tensor(preprocessor.mean))
            self.register_buffer("std", torch.tensor(preprocessor.std))
        self.channels_last = False
        self.eval()

    def lay_out(self, *, channels_last: bool) -> None:
        self.to(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
        self.channels_last = channels_last

    def forward(self, batch: Tensor) -> Tensor:
        if self.takes_pictures:
            batch = self._normalised(batch)
        features = self.module(batch)
        if not isinstance(features, Tensor):
            raise TypeError(f"it returned {type(features).__name__}, not a tensor")
        return features.float()

    def _normalised(self, patches: Tensor) -> Tensor:
        # By whole lines of pixels, as they lie in memory. OpenVINO then vectorises it, and turns no axes.
        count, height, width, channels = patches.shape
        lines = patches.reshape(count, height, width * channels).float()
        lines = (lines / 255 - self.mean.repeat(width)) / self.std.repeat(width)
        images = lines.view(patches.shape).permute(0, 3, 1, 2)
        return images if self.channels_last else images.contiguous()


def testing(what: str, remedy: str) -> AbstractContextManager[None]:
    """Explain whatever a model raises on its first batch."""
    return translating(lambda error: RunError(f"{what} fails on a test batch: {brief(error)}.", remedy))


def answer_probe(network: Network, probe: np.ndarray, name: str, tokens: bool = False) -> np.ndarray:
    """Return the plain fp32 answer on the CPU, which every faster route is held to."""
    remedy = "Use a T5, CLIP or BERT-like model, with its own tokenizer."
    if network.takes_pictures:
        remedy = f"It must map a float batch (N, 3, {probe.shape[1]}, {probe.shape[2]}) to features (N, D)."
    with testing(f"The encoder {name}", remedy), torch.no_grad():
        features = network(torch.from_numpy(probe))
    expected_axes = 3 if tokens else 2
    if features.ndim != expected_axes or len(features) != len(probe) or not features.numel():
        raise RunError(f"The encoder {name} returns the shape {tuple(features.shape)} for 2 patches.", remedy)
    return features.numpy()


def agrees(answer: np.ndarray, reference: np.ndarray, tolerance: float) -> bool:
    """Whether every row is within that relative distance of the reference."""
    return answer.shape == reference.shape and bool(np.all(relative_distances(answer, reference) <= tolerance))
