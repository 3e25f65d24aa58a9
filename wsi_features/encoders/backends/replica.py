"""A network on one device, and the work that this device's thread does with it."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from wsi_features.encoders.backends.arithmetic import autocast
from wsi_features.encoders.backends.compiling import CompiledNetwork
from wsi_features.encoders.backends.device_resize import Resize
from wsi_features.encoders.backends.device_thread import thread_of
from wsi_features.encoders.backends.devices import using_device
from wsi_features.encoders.backends.network import Network
from wsi_features.encoders.backends.upload import Upload

T = TypeVar("T")
Collect = Callable[[], np.ndarray]  # waits for features

_TIMED_CALLS = 2


class Replica:
    """One device's copy of a network.

    The caller holds `float32_arithmetic` until the futures are done, since its switches count for all threads.
    """

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.resize: Resize | None = None  # set if patches come at the size at which they were read
        self.compiled: CompiledNetwork | None = None
        self._name = device
        self._thread = thread_of(device)
        self._network: Network
        self._upload: Upload

    def load(self, network: Network) -> None:
        """Move the network to the device, in place of any other."""
        self._thread.submit(self._load, network, torch.get_num_threads()).result()

    def start(self, items: Sequence[Any], precision: str, *, resizes: bool, uses_compiled: bool) -> Future[Collect]:
        """Queue a batch on the device. With `uses_compiled`, the compiled network runs it if it can."""

        def work() -> Collect:
            batch = self._upload(items)
            if resizes and self.resize:
                batch = self.resize(batch)
            return self._download(self._forward(batch, precision, uses_compiled))

        return self._thread.submit(self._guarded, work)

    def time(self, items: Sequence[Any], precision: str) -> Future[float]:
        """Measure the seconds that the network takes for a batch that is already on the device."""

        def work() -> float:
            batch = self._upload(items)
            seconds = []
            for _ in range(1 + _TIMED_CALLS):  # the first call chooses kernels
                began = time.perf_counter()
                self._download(self._forward(batch, precision, uses_compiled=True))()
                seconds.append(time.perf_counter() - began)
            return min(seconds[1:])

        return self._thread.submit(self._guarded, work)

    def _load(self, network: Network, threads: int) -> None:
        torch.set_num_threads(threads)  # a thread that has computed before keeps its old number
        with using_device(self._name):
            self._upload = Upload(self.device)
            self._network = network.to(self.device)
        self.compiled = None

    def _guarded(self, work: Callable[[], T]) -> T:
        """Run `work`. A fault of the device stops the worker, except for lack of memory, which the caller handles."""
        with using_device(self._name):
            try:
                return work()
            except torch.OutOfMemoryError:
                pass
        raise torch.OutOfMemoryError(f"{self._name} is out of memory")  # the first one's traceback held the tensors

    def _forward(self, batch: Tensor, precision: str, uses_compiled: bool) -> Tensor:
        with torch.inference_mode(), autocast(self.device, precision):
            if uses_compiled and self.compiled and self.compiled.takes(batch):
                return self.compiled(batch)
            return self._network(batch)

    def _download(self, features: Tensor) -> Collect:
        """Start to copy the features off the device, and return the function that waits for them.

        The stream copies them before a CUDA graph's next replay overwrites them.
        """
        if self.device.type != "cuda":
            on_cpu = features.to("cpu", copy=True)
            return lambda: on_cpu.numpy()
        on_host = features.to("cpu", non_blocking=True)
        copied = torch.cuda.Event(blocking=True)  # or the thread that waits for it would spin on a core
        copied.record()

        def collect() -> np.ndarray:
            with using_device(self._name):
                copied.synchronize()
            return on_host.numpy()

        return collect
