"""Running a user's own function, which takes lists of whole pictures or texts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from wsi_features.base.errors import WorkerError
from wsi_features.encoders.backends.arithmetic import autocast, float32_arithmetic
from wsi_features.encoders.backends.devices import using_device
from wsi_features.encoders.backends.proof import prove
from wsi_features.encoders.encoder import EncoderSpec

_CPU_BATCH = 8


class FunctionRunner:
    """The runner for an encoder with its own `call`. On a GPU it must first give the CPU's answer, if there is one."""

    def __init__(self, spec: EncoderSpec[Any], device: str, precision: str, threads: int) -> None:
        assert spec.call
        torch.set_num_threads(threads)
        self._call = spec.call
        self._device = torch.device("cpu")  # until the reference is computed
        self._precision = precision
        self._step = _CPU_BATCH if device == "cpu" else None
        module = spec.build()
        probe = list(spec.preprocessing.probe(spec.usual_shape))
        # A model that its author loads straight onto a GPU may have no way to run on the CPU.
        can_compare = device != "cpu" and all(weight.is_cpu for weight in module.parameters())
        reference = self._features(probe, "fp32") if can_compare else None
        self._device = torch.device(device)
        with using_device(device):
            module.to(device)
        if reference is not None:
            prove(partial(self._features, probe), reference, precision, spec.name, device)

    def submit(self, patches: Sequence[np.ndarray]) -> Callable[[], np.ndarray]:
        features = self._features(patches, self._precision)
        return lambda: features

    def _features(self, patches: Sequence[np.ndarray], precision: str) -> np.ndarray:
        step = self._step or len(patches)
        try:
            with torch.inference_mode(), autocast(self._device, precision), float32_arithmetic(precision):
                pieces = [self._call(patches[start : start + step]) for start in range(0, len(patches), step)]
        except torch.OutOfMemoryError as error:
            raise WorkerError(f"{self._device} ran out of memory.", "Lower --batch-size.") from error
        return torch.cat(pieces).float().cpu().numpy()
