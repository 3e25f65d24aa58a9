"""Patches that start between two pixels of a level, with the very values that OpenSlide gives them.

OpenSlide has cairo paint each tile by itself, bottom row first and from right to left, adding to what is there until
it is opaque. That is bilinear interpolation in float32, rounded down to bytes after every tile. So the order of the
operations here matters, and none may be fused.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import cv2
import numpy as np

from wsi_features.base.buffers import reused_buffer

_UNIT = np.float32(1 / 255)
_STEPS = 1 << 16
# The taps are top left, top right, bottom left and bottom right. These are the taps of each tile, in painting order.
_ACROSS_COLUMNS = ((1, 3), (0, 2))
_ACROSS_ROWS = ((2, 3), (0, 1))
_AT_CORNERS = ((3,), (2,), (1,), (0,))


class Start(NamedTuple):
    """Where a patch starts along one axis."""

    pixel: int
    fraction: float

    @classmethod
    def at(cls, position: float) -> "Start":
        pixel, steps = divmod(round(position * _STEPS), _STEPS)
        return cls(pixel, steps / _STEPS)


def is_nearly_whole(position: float) -> bool:
    """Say whether a position is nearly whole; if both of a patch's are, cairo copies the pixels."""
    return round(position * 256) % 256 == 0


class Painting(NamedTuple):
    """The tiles as OpenSlide paints them. Those of NDPI have no alpha channel."""

    tile_width: int
    tile_height: int
    has_alpha: bool = True


def has_lone_pixel(left: Start, top: Start, size: int, painting: Painting) -> bool:
    """Whether a tile may paint a lone pixel from nearly its own place, which cairo takes for a plain colour."""
    return _is_lone(left, size, painting.tile_width) and _is_lone(top, size, painting.tile_height)


def _is_lone(start: Start, size: int, tile_side: int) -> bool:
    is_near_a_pixel = min(start.fraction, 1 - start.fraction) < 1 / 128
    return is_near_a_pixel and min(size, tile_side - start.pixel % tile_side, (start.pixel + size) % tile_side) <= 2


class Seam(NamedTuple):
    """A seam between tiles that has not ended up opaque."""

    where: tuple[Any, int, Any]  # its rows, its patch and its columns in a strip
    pixels: np.ndarray  # (N, M, 4), as openslide-python gives them


def interpolate(
    band: np.ndarray, lefts: Sequence[Start], top: Start, size: int, painting: Painting
) -> tuple[np.ndarray, list[Seam]]:
    """Return the patches side by side, as (size, N, size, 3), and the seams to lay over them, in that order.

    The band starts at the first patch's pixel, and is a pixel larger than the patches.
    """
    starts = np.array([left.pixel for left in lefts])
    right = np.array([left.fraction for left in lefts], np.float32)
    down = np.float32(top.fraction)
    weights = np.stack([(1 - right) * (1 - down), right * (1 - down), (1 - right) * down, right * down])
    offsets = starts - starts[0]
    strip = reused_buffer((size, len(lefts), size, 3))
    _inside_tiles(band, offsets, weights, strip)

    # The last row and the last column of a tile take some of their taps from the next tile, so they are redone.
    every = np.arange(size)
    rows = np.flatnonzero((top.pixel + every + 1) % painting.tile_height == 0)
    patches, columns = np.nonzero((starts[:, None] + every + 1) % painting.tile_width == 0)
    x = offsets[patches] + columns
    alphas = np.full((3, len(lefts)), 255, np.uint8)  # of each patch's columns, rows and corners
    if len(patches):
        near = band.take(x, axis=1)
        far = band.take(x + 1, axis=1)
        taps = near[:-1], far[:-1], near[1:], far[1:]
        strip[:, patches, columns], alphas[0, patches] = _painted(taps, weights[:, patches], _ACROSS_COLUMNS)
    if len(rows):
        places = offsets[:, None] + np.arange(size + 1)
        upper = band[rows].take(places, axis=1)
        lower = band[rows + 1].take(places, axis=1)
        taps = upper[:, :, :-1], upper[:, :, 1:], lower[:, :, :-1], lower[:, :, 1:]
        flat_taps = [tap.reshape(len(rows), len(lefts), -1) for tap in taps]
        values, alphas[1] = _painted(flat_taps, weights, _ACROSS_ROWS)
        strip[rows] = values.reshape(len(rows), *strip.shape[1:])
    if len(rows) and len(patches):
        corners = near[rows], far[rows], near[rows + 1], far[rows + 1]
        strip[rows[:, None], patches, columns], alphas[2, patches] = _painted(corners, weights[:, patches], _AT_CORNERS)
    last_rows = (top.pixel + size) % painting.tile_height
    if not painting.has_alpha and not top.fraction and last_rows:
        for index in set(range(len(lefts))) - set(patches.tolist()):
            source = band[-last_rows - 1 : -1, offsets[index] :]
            strip[-last_rows:, index] = _in_whole_numbers(source, lefts[index].fraction, size)
    seams = []
    for index in np.flatnonzero(alphas.min(axis=0) < 255).tolist():
        seam_columns = columns[patches == index]
        areas = [(every, seam_columns), (rows, every), (rows, seam_columns)]
        for (ys, xs), alpha in zip(areas, alphas[:, index].tolist(), strict=True):
            if len(ys) and len(xs):
                where = ys[:, None], index, xs
                seams.append(Seam(where, _with_alpha(strip[where], alpha)))
    return strip, seams


def interpolate_roughly(block: np.ndarray, right: float, down: float) -> np.ndarray:
    """Interpolate for --fast-pixels: in one pass, and blind to the seams."""
    weights = np.outer([1 - down, down], [1 - right, right]).astype(np.float32) * 256 / 255
    return cv2.filter2D(block, -1, weights, anchor=(0, 0), delta=-0.4999)[:-1, :-1]


@cache
def compiled_kernel() -> Any:
    """Load the loop of _interpolation.c, or return None if the install had no compiler."""
    spec = find_spec(f"{__package__}._interpolation")
    if spec is None:
        return None
    pixels = np.ctypeslib.ndpointer(np.uint8, flags="C")
    offsets = np.ctypeslib.ndpointer(np.int64, flags="C")
    weights = np.ctypeslib.ndpointer(np.float32, flags="C")
    kernel = ctypes.CDLL(spec.origin).inside_tiles
    kernel.argtypes = pixels, ctypes.c_int64, offsets, weights, ctypes.c_int64, ctypes.c_int64, pixels
    kernel.restype = None
    return kernel


def _inside_tiles(band: np.ndarray, offsets: np.ndarray, weights: np.ndarray, strip: np.ndarray) -> None:
    """Fill the strip as if it had no seams."""
    size = len(strip)
    by_patch = np.ascontiguousarray(256 * weights.T)
    kernel = compiled_kernel()
    if kernel:
        # The kernel checks no bounds.
        assert band.shape == (size + 1, offsets.max() + size + 1, 3)
        assert offsets.min() == 0
        kernel(band, band.strides[0], offsets, by_patch, len(offsets), size, strip)
        return
    pitch = 3 * (size + 1)
    count = size * pitch
    samples = np.zeros(count + pitch + 3, np.float32)
    total = np.zeros(count, np.float32)
    term = np.zeros(count, np.float32)
    block = samples[:-3].reshape(size + 1, size + 1, 3)
    kept = total.reshape(size, size + 1, 3)[:, :size]
    taps = [samples[start : start + count] for start in (0, 3, pitch, pitch + 3)]
    for index, (offset, scaled) in enumerate(zip(offsets, by_patch, strict=True)):
        np.multiply(band[:, offset : offset + size + 1], _UNIT, out=block)
        np.multiply(taps[0], scaled[0], out=total)
        for tap, weight in zip(taps[1:], scaled[1:], strict=True):
            total += np.multiply(tap, weight, out=term)
        cv2.min(total, 255, total)
        strip[:, index] = kept


def _in_whole_numbers(rows: np.ndarray, right: float, size: int) -> np.ndarray:
    """Follow cairo's shortcut, with weights of 7 bits, for an opaque tile that holds every tap of what it paints."""
    samples = rows[:, : size + 1].astype(np.uint16)
    weight = int(right * 128)
    return (samples[:, :-1] * (128 - weight) + samples[:, 1:] * weight) >> 7


def _painted(
    taps: Sequence[np.ndarray], weights: np.ndarray, tiles: Sequence[Sequence[int]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the colours and alpha of pixels whose taps lie in several tiles.

    Taps are (..., N, values); weights (4, N).
    """
    colours = np.zeros(1, np.uint8)
    alpha = np.zeros(weights.shape[1], np.uint8)
    for tile_taps in tiles:
        coverage = weights[tile_taps[0]]
        if len(tile_taps) > 1:
            coverage = coverage + weights[tile_taps[1]]
        share = np.minimum(1, (1 - alpha * _UNIT) / np.maximum(coverage, np.float32(1e-30)))
        first, *others = (taps[tap] * _UNIT * weights[tap, :, None] for tap in tile_taps)
        colours = _as_bytes(sum(others, first) * share[:, None] + colours * _UNIT)
        alpha = _as_bytes(coverage * share + alpha * _UNIT)
    return colours, alpha


def _as_bytes(values: np.ndarray) -> np.ndarray:
    return np.minimum(values * 256, 255).astype(np.uint8)


def _with_alpha(colours: np.ndarray, alpha: int) -> np.ndarray:
    pixels = np.full((*colours.shape[:2], 4), alpha, np.uint8)
    pixels[..., :3] = colours.astype(np.int32) * 255 // alpha  # as openslide-python divides them
    return pixels
