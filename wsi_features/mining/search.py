"""Exact top-k search by inner product, in blocks. Of equal scores, the lower index comes first."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from wsi_features.errors import RunError
from wsi_features.mining.matrices import Matrix

_QUERY_BYTES = 256 << 20  # the queries, and their best documents, that are held through one pass over the documents
_DOCUMENT_BYTES = 32 << 20
_SCORES = {"cpu": (512, 8192), "gpu": (4096, 65_536)}  # queries by documents, at a time
_BUNDLE = 32
_LOW = 2**32 - 1
_NOTHING = torch.iinfo(torch.int64).min


def nearest(
    queries: Matrix, documents: Matrix, k: int, device: str, advance: Callable[[int, int], None]
) -> Iterator[np.ndarray]:
    """For each query in turn, the indices of its best documents, best first."""
    if queries.width != documents.width:
        raise RunError(
            f"The queries have {queries.width} dimensions, and the documents {documents.width}.",
            "Embed both with the same model.",
        )
    k = min(k, documents.count)
    height, most = _SCORES["cpu" if device == "cpu" else "gpu"]
    width = max(_BUNDLE, min(most, _DOCUMENT_BYTES // (4 * documents.width)) // _BUNDLE * _BUNDLE)
    held = max(1, _QUERY_BYTES // (4 * queries.width + 8 * k))
    scores = torch.empty(height * width, device=device)
    for first in range(0, queries.count, held):
        chunk = queries.rows(first, first + held).to(device)
        best = torch.full((len(chunk), k), _NOTHING, device=device)
        for start in range(0, documents.count, width):
            block = documents.rows(start, start + width).to(device)
            for some, their_best in zip(chunk.split(height), best.split(height), strict=True):
                product = scores[: len(some) * len(block)].view(len(some), len(block))
                _merge(their_best, torch.mm(some, block.T, out=product), start)
            advance(first * documents.count + len(chunk) * (start + len(block)), queries.count * documents.count)
        yield from (_LOW - (best & _LOW)).cpu().numpy()


def _merge(best: Tensor, scores: Tensor, start: int) -> None:
    """Selecting costs more than multiplying, so it looks only at bundles whose maximum could enter a query's best."""
    columns = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
    maxima = scores
    if scores.shape[1] % _BUNDLE == 0:
        # A bundle is every n-th column, so that its maximum is taken across whole rows of memory.
        bundles = scores.view(len(scores), _BUNDLE, -1)
        maxima = bundles.amax(1)
        wanted = int((_keys(maxima, _LOW) > best[:, -1:]).sum(1).max())
        chosen = maxima.topk(wanted, sorted=False).indices
        columns = (chosen[:, None, :] + columns[0, :: bundles.shape[2], None]).flatten(1)
        scores = scores.gather(1, columns)
    if not maxima.isfinite().all():
        raise RunError("The inner products overflow float32.", "Scale the vectors down.")
    best[:] = torch.cat([best, _keys(scores, columns + start)], 1).topk(best.shape[1]).values


def _keys(scores: Tensor, indices: Tensor | int) -> Tensor:
    """One integer that sorts as the score does, and then as the index does not."""
    bits = (scores + 0.0).view(torch.int32)  # the sum turns -0 into 0
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).long() << 32) | (_LOW - indices)
