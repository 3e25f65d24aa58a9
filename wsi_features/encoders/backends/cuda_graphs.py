"""Replaying a network's kernels with one call, so that a GPU does not wait for Python's lock between them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_GRAPHS = 12
_SMALLEST_BATCH = 16

Forward = Callable[[Tensor, bool], Tensor]  # takes a batch, and whether cuDNN should time its kernels


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: Tensor
    features: Tensor


class CudaGraphs:
    """A CudaGraphs records a graph for each shape of batch. Short batches are padded, so that few shapes occur."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._stream = torch.cuda.Stream()
        self.clear()

    def clear(self) -> None:
        """Free the graphs. This is needed after any change to the network."""
        self._graphs: dict[tuple[int, ...], _Graph] = {}
        self._memory = torch.cuda.graph_pool_handle()

    def run(self, batch: Tensor, batch_size: int) -> Tensor:
        while batch_size // 2 >= max(len(batch), _SMALLEST_BATCH):
            batch_size //= 2
        shape = (batch_size, *batch.shape[1:])
        if shape not in self._graphs:
            if len(self._graphs) == _MOST_GRAPHS:
                return self._forward(batch, False)
            self._graphs[shape] = self._record(batch.new_zeros(shape))
        recorded = self._graphs[shape]
        recorded.batch[: len(batch)] = batch
        recorded.graph.replay()
        return recorded.features[: len(batch)].clone()  # the graphs share their memory

    def _record(self, batch: Tensor) -> _Graph:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._forward(batch, True)  # kernels cannot be timed while they are recorded
            # A tissue model may use the GPU meanwhile, from another thread.
            with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
                features = self._forward(batch, True)
        return _Graph(graph, batch, features)
