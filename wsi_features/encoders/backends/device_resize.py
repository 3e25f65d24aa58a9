"""Resizing and cropping 8-bit patches on a device, to exactly the pixels that the CPU gives."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from wsi_features.base.pixels import Picture, Shape
from wsi_features.encoders.preprocessing import Preprocessing

_LARGEST_WEIGHT = 2**15 - 1  # PyTorch's 8-bit resize holds its weights in 16 bits
_MOST_BITS = 22

Resize = Callable[[Tensor], Tensor]  # from one batch of (N, H, W, 3) bytes to another


class DeviceResize:
    """A resize on the device, for patches of any size.

    Each size is compared with the CPU's pixels first. One that differs is resized on the CPU.
    """

    def __init__(self, steps: Preprocessing, device: torch.device, warn: Callable[[str], None]) -> None:
        self._steps = steps
        self._device = device
        self._warn = warn
        self._by_shape: dict[Shape, Resize] = {}

    def __call__(self, patches: Tensor) -> Tensor:
        shape = patches.shape[1], patches.shape[2]
        if shape not in self._by_shape:
            self._by_shape[shape] = self._checked(shape)
        return self._by_shape[shape](patches)

    def _checked(self, shape: Shape) -> Resize:
        resize = exact_resize(self._steps, shape, self._device)
        noise = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (2, *shape, 3), np.uint8))
        noise[1] = torch.where(noise[1] > 127, 255, 0)  # sharp edges make a bicubic filter overshoot
        noise = noise.to(self._device)
        if torch.equal(resize(noise), self._on_cpu(noise)):
            return resize
        self._warn(f"{self._device} does not resize to the CPU's pixels, so the CPU resizes, which is slower.")
        return self._on_cpu

    def _on_cpu(self, patches: Tensor) -> Tensor:
        prepared = [self._steps.prepare(Picture(pixels, pixels.shape[:2])) for pixels in patches.cpu().numpy()]
        return torch.from_numpy(np.stack(prepared)).to(self._device)


def exact_resize(steps: Preprocessing, shape: Shape, device: torch.device) -> Resize:
    """Repeat PyTorch's integer arithmetic: the width first and then the height, with rounding after each."""
    height, width = shape
    new_height, new_width = steps.resized_shape(shape)
    rows = _Filter(height, new_height, steps.kept(new_height), steps.interpolation, device)
    columns = _Filter(width, new_width, steps.kept(new_width), steps.interpolation, device)

    def resize(patches: Tensor) -> Tensor:
        return rows.apply(columns.apply(patches, axis=2), axis=1)

    return resize


class _Filter:
    """The resize of one axis. Each new pixel is a weighted sum of a few neighbouring old ones, its taps."""

    def __init__(self, before: int, after: int, kept: slice, interpolation: str, device: torch.device) -> None:
        self._kept = kept
        self._resizes = before != after
        identity = torch.eye(before, dtype=torch.float64)[None, None]
        weights = torch.nn.functional.interpolate(identity, (after, before), mode=interpolation, antialias=True)[0, 0]
        self._bits = max(bits for bits in range(_MOST_BITS + 1) if weights.max() * 2**bits < _LARGEST_WEIGHT + 0.5)
        fixed_point = (weights * 2**self._bits + 0.5 * weights.sign()).to(torch.int32)[kept]
        tap_count = int(fixed_point.count_nonzero(dim=1).max())
        taps = fixed_point.abs().topk(tap_count, dim=1).indices
        self._taps = taps.T.contiguous().to(device)
        self._weights = fixed_point.gather(1, taps).T.contiguous().to(device)

    def apply(self, patches: Tensor, axis: int) -> Tensor:
        if not self._resizes:
            return patches[:, self._kept] if axis == 1 else patches[:, :, self._kept]
        along_axis = (-1, 1, 1) if axis == 1 else (-1, 1)
        total = patches.new_full((), 1 << (self._bits - 1), dtype=torch.int32)  # so that the shift rounds
        for taps, weights in zip(self._taps, self._weights, strict=True):
            total = torch.addcmul(total, patches.index_select(axis, taps), weights.view(along_axis))
        return total.bitwise_right_shift_(self._bits).clamp_(0, 255).to(torch.uint8)
