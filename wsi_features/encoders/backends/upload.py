"""Bringing a batch of prepared items to the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from wsi_features.pixels import stack


class Upload:
    """Stack items on a device. A GPU copies on a stream of its own, while it still works on the batch before."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, items: Sequence[np.ndarray]) -> Tensor:
        if self._copy_stream is None:
            return torch.from_numpy(np.stack(items)).to(self._device)
        dtype = torch.uint8 if items[0].dtype == np.uint8 else torch.int64
        pinned = torch.empty((len(items), *items[0].shape), dtype=dtype, pin_memory=True)
        stack(items, pinned.numpy())
        with torch.cuda.stream(self._copy_stream):
            uploaded = pinned.to(self._device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._copy_stream)
        uploaded.record_stream(torch.cuda.current_stream())
        return uploaded
