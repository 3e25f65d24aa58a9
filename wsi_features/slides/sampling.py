"""Which patches of a slide make up a sample of it.

The patches are lined up along a Hilbert curve, on which neighbours lie close together on the slide, and are picked
along it by the golden ratio. Every stretch of the curve, and so every piece of tissue, then gets its share, and the
gaps between the picks have no period that could fall in step with the grid.

Stored samples are filled by this rule, so it must never change. It uses only integers, to be the same on every machine.
"""

import zlib

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio


def sample_rows(coords: np.ndarray, count: int) -> np.ndarray:
    """Choose `count` rows of (N, 2) positions, or all if there are fewer, and return their numbers in ascending order.

    A larger sample holds every smaller one. The order of the rows matters only among those at the same position.
    """
    if count >= len(coords):
        return np.arange(len(coords))
    return np.sort(sampling_order(coords)[:count])


def sampling_order(coords: np.ndarray) -> np.ndarray:
    """Return the rows in the order in which they join a growing sample."""
    if not len(coords):
        return np.arange(0)
    distances = _hilbert_distances(np.asarray(coords).astype(np.int64))
    along_curve = np.argsort(distances, kind="stable")
    # Without a start of its own, every slide's sample would begin with the patch in its corner.
    start = np.uint64(zlib.crc32(distances[along_curve].astype("<i8").tobytes()) << 32)
    turns = np.arange(len(coords), dtype=np.uint64) * _GOLDEN + start  # it wraps around at 2**64
    return along_curve[np.argsort(turns)]


def _hilbert_distances(coords: np.ndarray) -> np.ndarray:
    """Say how far along the curve through their bounding square the positions lie."""
    x, y = (coords - coords.min(axis=0)).T
    distances = np.zeros(len(coords), np.int64)
    for bit in reversed(range(int(max(x.max(), y.max())).bit_length())):
        right = (x >> bit) & 1
        lower = (y >> bit) & 1
        distances = distances * 4 + ((3 * right) ^ lower)
        # The curve runs through each upper quarter mirrored in one of its diagonals.
        mirror = -(right & (1 - lower))
        turned_x = np.where(lower, x, y ^ mirror)
        y = np.where(lower, y, x ^ mirror)
        x = turned_x
    return distances
