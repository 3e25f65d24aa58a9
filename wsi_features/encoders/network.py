"""An encoder's module with its normalisation in front, so that patches stay 8-bit until they reach the device."""

import numpy as np
import torch
from torch import Tensor, nn

from wsi_features.encoders.agreement import relative_distances
from wsi_features.encoders.preprocessing import Preprocessing, Shape
from wsi_features.errors import RunError, brief

# How far from the probe's plain answer a faster route may be. They catch a wrong graph, not rounding.
TOLERANCES = {"fp32": 1e-3, "fp16": 5e-2, "bf16": 1e-1, "int8": 5e-2}


class Network(nn.Module):
    """Maps uint8 (N, H, W, 3) to float32 features."""

    mean: Tensor
    std: Tensor

    def __init__(self, module: nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.module = module
        self.register_buffer("mean", torch.tensor(preprocessing.mean).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor(preprocessing.std).view(1, 3, 1, 1))
        self.channels_last = False
        self.eval()

    def forward(self, patches: Tensor) -> Tensor:
        images = patches.permute(0, 3, 1, 2)
        if not self.channels_last:
            images = images.contiguous()
        features = self.module((images.float() / 255 - self.mean) / self.std)
        if not isinstance(features, Tensor):
            raise TypeError(f"it returned {type(features).__name__}, not a tensor")
        return features.float()


def probe_patches(shape: Shape) -> np.ndarray:
    """Two fixed pictures with the colours and grain of stained tissue. RandomState's stream never changes."""
    random = np.random.RandomState(0)
    height, width = shape
    cells = random.rand(2, height // 8 + 1, width // 8 + 1, 1).repeat(8, 1).repeat(8, 2)[:, :height, :width]
    pixels = np.array([240, 200, 220]) - cells * np.array([[130, 150, 80], [40, 90, 60]])[:, None, None]
    return (pixels + random.uniform(-12, 12, pixels.shape)).astype(np.uint8)


def answer_probe(network: Network, shape: Shape, name: str, tokens: bool = False) -> np.ndarray:
    """The plain fp32 answer on the CPU, which every faster route is held to."""
    patches = torch.from_numpy(probe_patches(shape))
    remedy = f"It must map a float batch (N, 3, {shape[0]}, {shape[1]}) to features (N, D)."
    try:
        with torch.no_grad():
            features = network(patches)
    except Exception as error:
        raise RunError(f"The encoder {name} fails on a test batch: {brief(error)}.", remedy) from error
    if features.ndim != 2 + tokens or len(features) != len(patches) or not features.numel():
        raise RunError(f"The encoder {name} returns the shape {tuple(features.shape)} for 2 patches.", remedy)
    return features.numpy()


def agrees(answer: np.ndarray, reference: np.ndarray, tolerance: float) -> bool:
    return answer.shape == reference.shape and bool(np.all(relative_distances(answer, reference) <= tolerance))
