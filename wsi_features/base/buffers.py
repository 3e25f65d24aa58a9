"""Memory for decoded tiles and batches, which is used again once nothing refers to it.

Fresh memory costs a page fault for every 4 KiB, which can take half as long as decoding the pixels that fill it.
"""

import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable

import numpy as np

_MOST_IDLE_BYTES = 128 << 20  # of each size
_LARGEST_BYTES = 32 << 20

Allocate = Callable[[int], np.ndarray]


class BufferPool:
    """Hands out byte arrays, and takes each back when it and all its views are gone. It is thread-safe."""

    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate
        self._idle: dict[int, deque[np.ndarray]] = defaultdict(deque)

    def empty(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return an uninitialised uint8 array."""
        nbytes = math.prod(shape)
        if not 0 < nbytes <= _LARGEST_BYTES:
            return np.empty(shape, np.uint8)
        size = 1 << (nbytes - 1).bit_length()  # rounded up to a power of two
        try:
            block = self._idle[size].pop()
        except IndexError:
            block = self._allocate(size)
        # Through a memoryview, so that every view refers to `lent`. NumPy would otherwise point them at the block.
        lent = np.frombuffer(block.data, np.uint8, nbytes)
        finalizer = weakref.finalize(lent, self._take_back, block)
        finalizer.atexit = False
        return lent.reshape(shape)

    def _take_back(self, block: np.ndarray) -> None:
        # No lock, since the garbage collector may call this on a thread that holds it.
        idle = self._idle[block.nbytes]
        if len(idle) * block.nbytes < _MOST_IDLE_BYTES:
            idle.append(block)


_pool = BufferPool(lambda size: np.empty(size, np.uint8))


def reused_buffer(shape: tuple[int, ...]) -> np.ndarray:
    """Return an uninitialised uint8 array from the process's pool."""
    return _pool.empty(shape)


def allocate_with(allocate: Allocate) -> None:
    """Take new buffers from another kind of memory, such as that which a GPU can read by itself."""
    global _pool
    _pool = BufferPool(allocate)
