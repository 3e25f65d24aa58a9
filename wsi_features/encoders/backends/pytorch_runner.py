"""Running a network with PyTorch, on any device."""

import threading
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from wsi_features import liveness
from wsi_features.encoders.backends.network import Network, agrees
from wsi_features.errors import WorkerError, brief
from wsi_features.pixels import stack

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_CPU_BATCH = 4  # larger ones outgrow the caches, and spend their time on page faults
_arithmetic_lock = threading.RLock()  # PyTorch has one setting for all threads


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    return torch.autocast(device.type, _HALF_TYPES[precision]) if precision in _HALF_TYPES else nullcontext()


class _Autocast(nn.Module):
    """Enters both modes inside `forward`, because DataParallel's threads inherit neither properly."""

    def __init__(self, network: Network, precision: str) -> None:
        super().__init__()
        self.network = network
        self.precision = precision

    def forward(self, patches: Tensor) -> Tensor:
        with torch.inference_mode(), autocast(patches.device, self.precision):
            return self.network(patches)


class PyTorchRunner:
    """With several devices, the network is wrapped in DataParallel."""

    def __init__(self, network: Network, devices: Sequence[str], precision: str, batch_size: int) -> None:
        self._device = torch.device(devices[0])
        self._step = min(batch_size, _CPU_BATCH) if self._device.type == "cpu" else batch_size
        self._copy_stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._inner = _Autocast(network, precision)
        self._module: nn.Module = self._inner
        try:
            self._module.to(self._device)
        except torch.OutOfMemoryError as error:
            raise self._no_memory() from error
        if len(devices) > 1:
            self._module = nn.DataParallel(self._module, [torch.device(name) for name in devices])

    def answer(self, patches: np.ndarray, precision: str) -> np.ndarray:
        """For a trial, at any precision."""
        usual, self._inner.precision = self._inner.precision, precision
        try:
            return self.submit(list(patches))()
        finally:
            self._inner.precision = usual

    def choose_layout(self, probe: np.ndarray) -> None:
        """Channels-last is usually faster on tensor cores, and slower without them, so we time both."""
        batch, seconds = list(probe[np.arange(self._step) % len(probe)]), {}
        for channels_last in (False, True):
            self._inner.network.lay_out(channels_last=channels_last)
            self.submit(batch)()  # the first call chooses kernels
            seconds[channels_last] = min(timeit.repeat(lambda: self.submit(batch)(), number=1, repeat=2))
        self._inner.network.lay_out(channels_last=seconds[True] < seconds[False])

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
            with float32_arithmetic(self._inner.precision):
                return self._forward(torch.from_numpy(np.stack(patches))).cpu().numpy
        with self._on_gpu(), float32_arithmetic(self._inner.precision):
            # Torch's allocator reuses pinned blocks, each only once its copy is over.
            dtype = torch.uint8 if patches[0].dtype == np.uint8 else torch.int64
            pinned = torch.empty((len(patches), *patches[0].shape), dtype=dtype, pin_memory=True)
            stack(patches, pinned.numpy())
            features = self._forward(pinned).to("cpu", non_blocking=True)
            copied = torch.cuda.Event()
            copied.record()

        def collect() -> np.ndarray:
            with self._on_gpu():
                copied.synchronize()
            return features.numpy()

        return collect

    @contextmanager
    def _on_gpu(self) -> Iterator[None]:
        """After a CUDA error every later call fails too, so it is not a slide's fault."""
        try:
            with torch.cuda.device(self._device):
                yield
        except torch.AcceleratorError as error:
            raise WorkerError(
                f"{self._device} failed: {brief(error)}.", "Run again, on another GPU if it recurs."
            ) from error

    def _forward(self, batch: Tensor) -> Tensor:
        while True:
            try:
                with torch.no_grad():
                    return torch.cat([self._step_on(piece) for piece in batch.split(self._step)])
            except torch.OutOfMemoryError as error:
                if min(self._step, len(batch)) == 1:
                    raise self._no_memory() from error
                self._step = min(self._step, len(batch)) // 2
            torch.cuda.empty_cache()  # outside the handler, whose traceback holds the tensors

    def _step_on(self, piece: Tensor) -> Tensor:
        liveness.working.set()  # on a CPU, a batch of T5-XXL takes longer than a hang
        return self._module(self._upload(piece))

    def _upload(self, piece: Tensor) -> Tensor:
        if self._copy_stream is None:
            return piece.to(self._device)
        with torch.cuda.stream(self._copy_stream):
            uploaded = piece.to(self._device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._copy_stream)
        uploaded.record_stream(torch.cuda.current_stream())
        return uploaded

    def _no_memory(self) -> WorkerError:
        return WorkerError(
            f"{self._device} has too little free memory for this model, even for one patch.",
            "Free it, or choose another --device.",
        )


@contextmanager
def float32_arithmetic(precision: str) -> Iterator[None]:
    """By default cuDNN rounds fp32 convolutions to 10 bits (TF32), and the calling program may have asked for more."""
    backends: Any = torch.backends
    on_gpu = "tf32" if precision == "tf32" else "ieee"
    wanted = [(item, on_gpu) for item in (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)]
    wanted += [(item, "ieee") for item in (backends.mkldnn.conv, backends.mkldnn.matmul)]
    with _arithmetic_lock, ExitStack() as restore:
        for item, setting in wanted:
            if item.fp32_precision.replace("none", "ieee") != setting:
                restore.callback(setattr, item, "fp32_precision", item.fp32_precision)
                item.fp32_precision = setting
        yield
