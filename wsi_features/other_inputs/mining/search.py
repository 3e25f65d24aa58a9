"""Exact top-k search by inner product, in blocks. Of equal scores, the lower index comes first."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wsi_features.base.errors import RunError
from wsi_features.encoders.backends.devices import using_device
from wsi_features.engine.events import Emit, Step
from wsi_features.other_inputs.mining.matrices import Matrix

_QUERY_BYTES = 256 << 20  # the queries, and their best documents, that are held through one pass over the documents
_SCORES = {"cpu": (1024, 2048), "gpu": (4096, 16_384)}  # queries by documents, at a time
_BUNDLE = 32
_LOW = 2**32 - 1  # a key has a score in its high 32 bits, and in its low ones this minus the document's index
_NOTHING = torch.iinfo(torch.int64).min


def nearest(queries: Matrix, documents: Matrix, k: int, device: str, emit: Emit) -> Iterator[np.ndarray]:
    """Yield, for each query in turn, the indices of its k best documents, best first."""
    if queries.width != documents.width:
        raise RunError(
            f"The queries have {queries.width} dimensions, and the documents {documents.width}.",
            "Embed both with the same model.",
        )
    k = min(k, documents.count)
    height, width = _SCORES["cpu" if device == "cpu" else "gpu"]
    held = max(1, _QUERY_BYTES // (4 * queries.width + 16 * k))
    for first in range(0, queries.count, held):
        with using_device(device):
            chunk = queries.rows(first, first + held).to(device)
            batches = [_TopK(rows, k) for rows in chunk.split(height)]
            for start in range(0, documents.count, width):
                block = documents.rows(start, start + width).to(device)
                for batch in batches:
                    batch.offer(block, start)
                pairs = first * documents.count + len(chunk) * (start + len(block))
                emit(Step("Mining", pairs, queries.count * documents.count))
        for batch in batches:
            with using_device(device):
                indices = batch.indices()
            yield from indices


class _TopK:
    """Some queries' best documents so far. Sorting costs more than multiplying, so few scores ever get to it."""

    def __init__(self, queries: Tensor, k: int) -> None:
        self._queries = queries
        self._k = k
        self._keys = torch.full((len(queries), k), _NOTHING, device=queries.device)
        self._cutoffs = torch.full((len(queries), 1), -torch.inf, device=queries.device)  # to beat, for a place
        self._waiting: list[tuple[Tensor, Tensor]] = []  # rows and keys that have beaten the cutoff
        self._waiting_count = 0

    def offer(self, documents: Tensor, start: int) -> None:
        """Score a block of documents, whose first has the index `start`."""
        scores = _products(self._queries, documents)
        # A bundle is every n-th column, so that its maximum is taken along whole rows of memory.
        bundles = scores.view(len(scores), 1 if len(documents) % _BUNDLE else _BUNDLE, -1)
        maxima = bundles.amax(1)
        if not maxima.sum(dtype=torch.float64).isfinite():
            raise RunError("The inner products overflow float32.", "Scale the vectors down.")
        if start == 0 and len(documents) >= self._k:
            self._cutoffs = scores.topk(self._k).values[:, -1:].nextafter(self._cutoffs)
        rows, columns = (maxima > self._cutoffs).nonzero(as_tuple=True)
        members = bundles[rows, :, columns]
        hits, places = (members > self._cutoffs[rows]).nonzero(as_tuple=True)
        indices = start + places * bundles.shape[2] + columns[hits]
        ranks = _ordered(members[hits, places] + 0.0)  # the sum turns -0 into 0
        keys = (ranks.long() << 32) | (_LOW - indices)
        self._waiting.append((rows[hits], keys))
        self._waiting_count += len(hits)
        if 2 * self._waiting_count >= self._keys.numel():
            self._admit()

    def indices(self) -> np.ndarray:
        if self._waiting:
            self._admit()
        return (_LOW - (self._keys & _LOW)).cpu().numpy()

    def _admit(self) -> None:
        """Merge the waiting keys into each query's best k, and raise the cutoffs."""
        rows = torch.cat([waiting_rows for waiting_rows, _ in self._waiting])
        keys = torch.cat([waiting_keys for _, waiting_keys in self._waiting])
        self._waiting = []
        self._waiting_count = 0
        rows, order = rows.sort()
        places = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
        most_waiting = int(places.max()) + 1 if len(rows) else 0
        table = functional.pad(self._keys, (0, most_waiting))
        table[:, self._k :] = _NOTHING
        table[rows, self._k + places] = keys[order]
        self._keys = table.topk(self._k).values
        last = self._keys[:, -1:]
        last_scores = _ordered((last >> 32).int()).view(torch.float32)
        self._cutoffs = torch.where(last == _NOTHING, -torch.inf, last_scores)


def _ordered(values: Tensor) -> Tensor:
    """Return the bits of floats as integers that sort alike, and back.

    With the index below them, one key settles ties.
    """
    bits = values.view(torch.int32)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _products(queries: Tensor, documents: Tensor) -> Tensor:
    if queries.device.type != "cpu" or len(queries) == 1:
        return queries @ documents.T
    # As a convolution, which goes to oneDNN: on AMD's processors, MKL's matrix product runs at half the speed.
    images = queries.view(1, len(queries), 1, -1).permute(0, 3, 1, 2)
    return functional.conv2d(images, documents[:, :, None, None]).permute(0, 2, 3, 1).reshape(len(queries), -1)
