"""Running a network with PyTorch, on any device."""

import copy
import gc
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import numpy as np
import torch

from wsi_features.base import liveness
from wsi_features.base.errors import RunError, WorkerError, brief, translating
from wsi_features.encoders.backends.arithmetic import float32_arithmetic
from wsi_features.encoders.backends.network import Network
from wsi_features.encoders.backends.replica import Collect, Replica

T = TypeVar("T")

_CPU_BATCH = 4  # larger ones outgrow the caches, and spend their time on page faults
_REGROW_SECONDS = 60


class PyTorchRunner:
    """PyTorch's own runner. With several devices, each has a replica and takes a share of every batch."""

    def __init__(
        self, network: Network, devices: Sequence[str], precision: str, batch_size: int, warn: Callable[[str], None]
    ) -> None:
        self.precision = precision
        self.replicas = [Replica(device) for device in devices]
        self._where = ", ".join(devices)
        self._warn = warn
        self._regrow_at = math.inf
        self._regrow_seconds = _REGROW_SECONDS
        if self.replicas[0].device.type == "cpu":
            batch_size = min(batch_size, _CPU_BATCH * len(devices))
        self.set_batch_size(batch_size)
        self.load(network)

    @property
    def is_short_of_memory(self) -> bool:
        return self._step < self.batch_size

    def set_batch_size(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self._step = batch_size  # smaller while memory is short

    def load(self, network: Network) -> None:
        """Run this network from now on. A later change to it reaches the other devices only if it is loaded again."""
        first, *others = self.replicas
        for replica in others:
            replica.load(_copy_of(network))
        first.load(network)
        self.network = network

    def drop_compiled(self) -> None:
        """Go on uncompiled, and free the memory that the CUDA graphs hold."""
        for replica in self.replicas:
            replica.compiled = None
        gc.collect()
        torch.cuda.empty_cache()

    def submit(self, patches: Sequence[Any]) -> Collect:
        return self._submit(patches, self.precision, resizes=True)

    def answer(self, patches: np.ndarray, precision: str) -> np.ndarray:
        """Embed test inputs, which need no resizing, at any precision."""
        collect = self._submit(list(patches), precision, resizes=False)
        return collect()

    def rate(self, probe: np.ndarray, count: int) -> float:
        """Measure the items a second in batches of `count`, which is 0 if they do not fit into memory."""
        liveness.working.set()
        items = [probe[index % len(probe)] for index in range(count)]
        try:
            with float32_arithmetic(self.precision, time_kernels=True):
                seconds = _results([replica.time(share, self.precision) for replica, share in self._shares(items)])
        except torch.OutOfMemoryError:
            return 0
        return count / max(seconds)

    def _submit(self, items: Sequence[Any], precision: str, resizes: bool) -> Collect:
        if time.monotonic() > self._regrow_at:  # another program may have freed its memory
            self._step = self.batch_size
            self._regrow_at = math.inf
        started: list[Collect] = []
        while len(items):
            piece = items[: self._step]
            try:
                started += self._start(piece, precision, resizes)
            except torch.OutOfMemoryError:
                self._make_room(len(piece))
            else:
                items = items[len(piece) :]
        if len(started) == 1:
            return started[0]
        return lambda: np.concatenate([collect() for collect in started])

    def _start(self, piece: Sequence[Any], precision: str, resizes: bool) -> list[Collect]:
        liveness.working.set()  # on a CPU, a batch of T5-XXL takes longer than a hang
        uses_compiled = precision == self.precision
        # cuDNN times its kernels anew for each shape, so that is done only for full batches.
        with float32_arithmetic(precision, time_kernels=len(piece) == self._step):
            futures = [
                replica.start(share, precision, resizes=resizes, uses_compiled=uses_compiled)
                for replica, share in self._shares(piece)
            ]
            return _results(futures)

    def _shares(self, items: Sequence[Any]) -> list[tuple[Replica, Sequence[Any]]]:
        """Deal the items out to the replicas. With few items, the last replicas get none."""
        size = math.ceil(len(items) / len(self.replicas))
        shares = [items[start : start + size] for start in range(0, len(items), size)]
        return list(zip(self.replicas, shares, strict=False))

    def _make_room(self, count: int) -> None:
        """Free memory, after a batch of `count` did not fit."""
        if any(replica.compiled for replica in self.replicas):
            self.drop_compiled()
            self._warn(f"{self._where} ran out of memory, so the model goes on uncompiled.")
        elif count > 1:
            self._shrink(count // 2)
        else:
            raise WorkerError(
                f"{self._where} has too little free memory for this model, even for one patch.",
                "Free it, or choose another --device.",
            )

    def _shrink(self, step: int) -> None:
        self._step = step
        if self._regrow_at == math.inf:
            self._regrow_at = time.monotonic() + self._regrow_seconds
            self._regrow_seconds *= 2
        self._warn(
            f"{self._where} ran out of memory, so batches of {step} take the place of {self.batch_size} for a while. "
            "If the GPU is not shared, lower --batch-size."
        )
        torch.cuda.empty_cache()


def _results(futures: Sequence[Future[T]]) -> list[T]:
    wait(futures)  # even if one fails, the others must end before the arithmetic's switches are put back
    return [future.result() for future in futures]


def _copy_of(network: Network) -> Network:
    """Copy a network for another device. The weights share their memory until they are moved there."""
    weights = {id(weight): torch.nn.Parameter(weight.data, requires_grad=False) for weight in network.parameters()}
    remedy = "Drop --data-parallel: a worker per GPU is faster."
    with translating(lambda error: RunError(f"The model cannot be copied to each GPU: {brief(error)}.", remedy)):
        return copy.deepcopy(network, weights)
