"""A network as one static graph of torch.compile, for one size of batch."""

import logging
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Literal

import torch
from torch import Tensor

from wsi_features.base import liveness
from wsi_features.encoders.backends.network import Network

_PULSE_SECONDS = 0.25
_LONGEST_COMPILE_SECONDS = 1800  # after that, the compiler counts as hung
_COMPILER_LOGS = ("torch._dynamo", "torch._inductor", "torch._functorch", "torch.fx", "torch.utils.cpp_extension")


class CompiledNetwork:
    """A network that is compiled by its first call. Smaller batches are padded, so that no later call compiles.

    With CUDA graphs, the next call of any CompiledNetwork on this thread overwrites the features that were returned.
    """

    def __init__(self, network: Network, batch_shape: tuple[int, ...], cuda_graphs: bool) -> None:
        self.fewest_items = 1  # a smaller batch is quicker uncompiled than padded
        self._network = network
        self._batch_size = batch_shape[0]
        self._item_shape = batch_shape[1:]
        self._stance: Literal["default", "eager_on_recompile"] = "default"
        mode = "reduce-overhead" if cuda_graphs else "default"
        self._function = torch.compile(_new_forward(), dynamic=False, mode=mode)

    def takes(self, batch: Tensor) -> bool:
        return batch.shape[1:] == self._item_shape and self.fewest_items <= len(batch) <= self._batch_size

    def __call__(self, batch: Tensor) -> Tensor:
        # Copies of a real item are valid input for any model, which zeros may not be.
        padding = batch[-1:].expand(self._batch_size - len(batch), *self._item_shape)
        padded = torch.cat([batch, padding]).contiguous()
        torch.compiler.cudagraph_mark_step_begin()
        with torch.compiler.set_stance(self._stance):
            return self._function(self._network, padded)[: len(batch)]

    def stop_compiling(self) -> None:
        """From now on, a path through the model that the test inputs did not take runs uncompiled."""
        self._stance = "eager_on_recompile"


def _new_forward() -> Callable[[Network, Tensor], Tensor]:
    # PyTorch keeps at most eight graphs for a code object, so networks must not share one.
    def forward(network: Network, batch: Tensor) -> Tensor:
        return network(batch)

    return FunctionType(forward.__code__.replace(), forward.__globals__)


@contextmanager
def compiler_at_work() -> Iterator[None]:
    """Hide the compiler's advice to programmers, and tell the supervisor that this long silence is no hang."""
    finished = threading.Event()
    deadline = time.monotonic() + _LONGEST_COMPILE_SECONDS

    def pulse() -> None:
        while not finished.wait(_PULSE_SECONDS) and time.monotonic() < deadline:
            liveness.working.set()

    with ExitStack() as restore, warnings.catch_warnings(action="ignore"):
        restore.callback(finished.set)
        threading.Thread(target=pulse, daemon=True).start()
        import torch._dynamo  # noqa: F401  importing it sets the levels of its logs

        for name in _COMPILER_LOGS:
            log = logging.getLogger(name)
            restore.callback(log.setLevel, log.level)
            log.setLevel(logging.CRITICAL)
        yield
