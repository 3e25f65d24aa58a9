"""Running a network with PyTorch, on any device."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from wsi_features import liveness
from wsi_features.encoders.backends.arithmetic import autocast, float32_arithmetic
from wsi_features.encoders.backends.device_resize import Resize
from wsi_features.encoders.backends.devices import using_device
from wsi_features.encoders.backends.network import Network, agrees
from wsi_features.errors import WorkerError
from wsi_features.pixels import stack

_log = logging.getLogger(__name__)
_CPU_BATCH = 4  # larger ones outgrow the caches, and spend their time on page faults
_FIRST_TIMED_BATCH = 32
_WORTHWHILE_GAIN = 1.03
_REGROW_SECONDS = 60


class _Autocast(nn.Module):
    """An Autocast enters both modes inside `forward`, because DataParallel's threads inherit neither properly."""

    def __init__(self, network: Network, precision: str) -> None:
        super().__init__()
        self.network = network
        self.precision = precision

    def forward(self, patches: Tensor) -> Tensor:
        with torch.inference_mode(), autocast(patches.device, self.precision):
            return self.network(patches)


class PyTorchRunner:
    """This runner uses PyTorch itself. With several devices, the network is wrapped in DataParallel."""

    def __init__(
        self, network: Network, devices: Sequence[str], precision: str, batch_size: int, warn: Callable[[str], None]
    ) -> None:
        self._device = torch.device(devices[0])
        self._warn = warn
        self.batch_size = min(batch_size, _CPU_BATCH) if self._device.type == "cpu" else batch_size
        self.resize: Resize | None = None  # set if patches come at the size at which they were read
        self._step = self.batch_size  # smaller while memory is short
        self._regrow_at = math.inf
        self._regrow_seconds = _REGROW_SECONDS
        self._inner = _Autocast(network, precision)
        self._module: nn.Module = self._inner
        with using_device(devices[0]):
            self._copy_stream = torch.cuda.Stream() if self._device.type == "cuda" else None
            self._module.to(self._device)
        if len(devices) > 1:
            self._module = nn.DataParallel(self._module, [torch.device(name) for name in devices])

    def answer(self, patches: np.ndarray, precision: str) -> np.ndarray:
        """Embed test inputs at any precision."""
        usual, self._inner.precision = self._inner.precision, precision
        try:
            return self.submit(list(patches))()
        finally:
            self._inner.precision = usual

    def choose_layout(self, probe: np.ndarray) -> None:
        """Time both layouts, since channels-last is usually faster on tensor cores and slower without them."""
        rates = {}
        for channels_last in (False, True):
            self._inner.network.lay_out(channels_last=channels_last)
            rates[channels_last] = self._rate(probe, min(self._step, 4 * _FIRST_TIMED_BATCH))
        self._inner.network.lay_out(channels_last=rates[True] > rates[False])

    def choose_batch_size(self, probe: np.ndarray) -> None:
        """Double the batch for as long as that pays, up to the size that was given."""
        largest = self.batch_size
        best = min(_FIRST_TIMED_BATCH, largest)
        best_rate = self._rate(probe, best)
        while 2 * best <= largest:
            rate = self._rate(probe, 2 * best)
            if rate < _WORTHWHILE_GAIN * best_rate:
                break
            best, best_rate = 2 * best, rate
        self.batch_size = self._step = best

    def _rate(self, probe: np.ndarray, count: int) -> float:
        """Measure the patches a second in batches of `count`, which is 0 if they do not fit into memory."""
        with using_device(str(self._device)):
            batch = torch.from_numpy(probe[np.arange(count) % len(probe)]).to(self._device)
            seconds = []
            try:
                for _ in range(3):  # the first call chooses kernels
                    began = time.perf_counter()
                    with torch.no_grad():
                        self._run(batch, count).cpu()
                    seconds.append(time.perf_counter() - began)
            except torch.OutOfMemoryError:
                return 0
        return count / min(seconds[1:])

    def compile(self, probe: np.ndarray, reference: np.ndarray, tolerance: float) -> None:
        """Compile now, for any batch size. If that fails, or changes the values, stay as before and raise."""
        plain = self._module
        self._module = cast(nn.Module, torch.compile(plain))
        try:
            for count in (self._step, 3, 1):  # a second size makes the graph dynamic, and 1 is a case of its own
                rows = np.arange(count) % len(probe)
                if not agrees(self.submit(list(probe[rows]))(), reference[rows], tolerance):
                    raise ValueError("it changed the values")
        except BaseException:
            self._module = plain
            raise

    def submit(self, patches: Sequence[np.ndarray]) -> Callable[[], np.ndarray]:
        if self._copy_stream is None:
            return self._forward(torch.from_numpy(np.stack(patches))).cpu().numpy
        with using_device(str(self._device)):
            # Torch's allocator reuses pinned blocks, each only once its copy is over.
            dtype = torch.uint8 if patches[0].dtype == np.uint8 else torch.int64
            pinned = torch.empty((len(patches), *patches[0].shape), dtype=dtype, pin_memory=True)
            stack(patches, pinned.numpy())
            features = self._forward(pinned).to("cpu", non_blocking=True)
            copied = torch.cuda.Event(blocking=True)  # or the thread that waits for it would spin on a core
            copied.record()

        def collect() -> np.ndarray:
            with using_device(str(self._device)):
                copied.synchronize()
            return features.numpy()

        return collect

    def _forward(self, batch: Tensor) -> Tensor:
        if time.monotonic() > self._regrow_at:  # another program may have freed its memory
            self._step, self._regrow_at = self.batch_size, math.inf
        while True:
            try:
                with torch.no_grad():
                    return torch.cat([self._step_on(piece) for piece in batch.split(self._step)])
            except torch.OutOfMemoryError as error:
                if min(self._step, len(batch)) == 1:
                    raise WorkerError(
                        f"{self._device} has too little free memory for this model, even for one patch.",
                        "Free it, or choose another --device.",
                    ) from error
            self._shrink(min(self._step, len(batch)) // 2)  # outside the handler, whose traceback holds the tensors

    def _shrink(self, step: int) -> None:
        self._step = step
        if self._regrow_at == math.inf:
            self._regrow_at = time.monotonic() + self._regrow_seconds
            self._regrow_seconds *= 2
        self._warn(
            f"{self._device} ran out of memory, so batches of {step} take the place of {self.batch_size} for a while. "
            "If the GPU is not shared, lower --batch-size."
        )
        torch.cuda.empty_cache()

    def _step_on(self, piece: Tensor) -> Tensor:
        liveness.working.set()  # on a CPU, a batch of T5-XXL takes longer than a hang
        uploaded = self._upload(piece)
        return self._run(self.resize(uploaded) if self.resize else uploaded, self._step)

    def _run(self, batch: Tensor, batch_size: int) -> Tensor:
        # cuDNN times its kernels anew for each shape, so that is done only for full batches.
        with float32_arithmetic(self._inner.precision, time_kernels=len(batch) == batch_size):
            return self._module(batch)

    def _upload(self, piece: Tensor) -> Tensor:
        if self._copy_stream is None:
            return piece.to(self._device)
        with torch.cuda.stream(self._copy_stream):
            uploaded = piece.to(self._device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._copy_stream)
        uploaded.record_stream(torch.cuda.current_stream())
        return uploaded
