"""Running a user's own function, which takes lists of whole pictures or texts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from wsi_features.encoders.backends.pytorch_runner import autocast, without_tf32
from wsi_features.encoders.encoder import EncoderSpec
from wsi_features.errors import WorkerError

_CPU_BATCH = 8


class FunctionRunner:
    def __init__(self, spec: EncoderSpec[Any], device: str, precision: str, threads: int) -> None:
        assert spec.call
        torch.set_num_threads(threads)
        self._call, self._device, self._precision = spec.call, torch.device(device), precision
        self._step = _CPU_BATCH if device == "cpu" else None
        spec.build().to(device)

    def submit(self, patches: Sequence[np.ndarray]) -> Callable[[], np.ndarray]:
        step = self._step or len(patches)
        try:
            with torch.inference_mode(), autocast(self._device, self._precision), without_tf32():
                pieces = [self._call(patches[start : start + step]) for start in range(0, len(patches), step)]
        except torch.OutOfMemoryError as error:
            raise WorkerError(f"{self._device} ran out of memory.", "Lower --batch-size.") from error
        return torch.cat(pieces).float().cpu().numpy
