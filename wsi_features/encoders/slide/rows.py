"""What a method is given, what it answers, and the two methods that need no model."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np


class PatchRows(Protocol):
    """One encoder's features of a slide, or of a patient's slides laid side by side."""

    @property
    def coords(self) -> np.ndarray: ...

    @property
    def side(self) -> int:
        """Return a patch's side, in the unit of `coords`."""

    def blocks(self) -> Iterator[np.ndarray]:
        """Return the rows in order, as float32. A block is valid only until the next is drawn."""


class Summary(NamedTuple):
    vector: np.ndarray
    attention: np.ndarray | None = None  # for each patch
    scores: np.ndarray | None = None  # (N, heads), before the softmax


Summarise = Callable[[Sequence[PatchRows]], Summary]  # from the rows of each encoder that the method needs


def mean(inputs: Sequence[PatchRows]) -> Summary:
    total = sum(block.sum(axis=0).astype(np.float64) for block in inputs[0].blocks())
    return Summary(np.divide(total, len(inputs[0].coords)))


def maximum(inputs: Sequence[PatchRows]) -> Summary:
    largest = np.array(-np.inf, np.float32)
    for block in inputs[0].blocks():
        largest = np.maximum(largest, block.max(axis=0))
    return Summary(largest)


def chosen_blocks(blocks: Iterator[np.ndarray], is_chosen: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the chosen rows of each block that has any. `is_chosen` is a mask over all the rows."""
    start = 0
    for block in blocks:
        chosen = block[is_chosen[start : start + len(block)]]
        start += len(block)
        if len(chosen):
            yield chosen


def whole(rows: PatchRows) -> np.ndarray:
    """Read all the blocks into one array."""
    result = np.empty(0)
    start = 0
    for block in rows.blocks():
        if start == 0:  # the first block shows the width
            result = np.empty((len(rows.coords), block.shape[1]), np.float32)
        result[start : start + len(block)] = block
        start += len(block)
    return result
