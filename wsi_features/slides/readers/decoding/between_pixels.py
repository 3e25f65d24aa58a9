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
_ACROSS_COLUMNS, _ACROSS_ROWS, _AT_CORNERS = ((1, 3), (0, 2)), ((2, 3), (0, 1)), ((3,), (2,), (1,), (0,))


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
    return all(
        min(start.fraction, 1 - start.fraction) < 1 / 128
        and min(size, side - start.pixel % side, (start.pixel + size) % side) <= 2
        for start, side in ((left, painting.tile_width), (top, painting.tile_height))
    )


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
    right, down = np.array([left.fraction for left in lefts], np.float32), np.float32(top.fraction)
    weights = np.stack([(1 - right) * (1 - down), right * (1 - down), (1 - right) * down, right * down])
    offsets = starts - starts[0]
    strip = reused_buffer((size, len(lefts), size, 3))
    _inside_tiles(band, offsets, weights, strip)

    every = np.arange(size)
    rows = np.flatnonzero((top.pixel + every + 1) % painting.tile_height == 0)
    patches, columns = np.nonzero((starts[:, None] + every + 1) % painting.tile_width == 0)
    x, alphas = offsets[patches] + columns, np.full((3, len(lefts)), 255, np.uint8)
    if len(patches):
        near, far = band.take(x, axis=1), band.take(x + 1, axis=1)
        taps = near[:-1], far[:-1], near[1:], far[1:]
        strip[:, patches, columns], alphas[0, patches] = _painted(taps, weights[:, patches], _ACROSS_COLUMNS)
    if len(rows):
        places = offsets[:, None] + np.arange(size + 1)
        upper, lower = band[rows].take(places, axis=1), band[rows + 1].take(places, axis=1)
        sides = [
            tap.reshape(len(rows), len(lefts), -1) for row in (upper, lower) for tap in (row[:, :, :-1], row[:, :, 1:])
        ]
        values, alphas[1] = _painted(sides, weights, _ACROSS_ROWS)
        strip[rows] = values.reshape(len(rows), *strip.shape[1:])
    if len(rows) and len(patches):
        corners = near[rows], far[rows], near[rows + 1], far[rows + 1]
        strip[rows[:, None], patches, columns], alphas[2, patches] = _painted(corners, weights[:, patches], _AT_CORNERS)
    if not painting.has_alpha and not top.fraction and (last := (top.pixel + size) % painting.tile_height):
        for index in set(range(len(lefts))) - set(patches.tolist()):
            strip[-last:, index] = _in_whole_numbers(
                band[-last - 1 : -1, offsets[index] :], lefts[index].fraction, size
            )
    seams = []
    for index in np.flatnonzero(alphas.min(axis=0) < 255).tolist():
        own = columns[patches == index]
        areas = (every, own), (rows, every), (rows, own)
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
    pixels, whole, real = (np.ctypeslib.ndpointer(kind, flags="C") for kind in (np.uint8, np.int64, np.float32))
    kernel = ctypes.CDLL(spec.origin).inside_tiles
    kernel.argtypes = pixels, ctypes.c_int64, whole, real, ctypes.c_int64, ctypes.c_int64, pixels
    kernel.restype = None
    return kernel


def _inside_tiles(band: np.ndarray, offsets: np.ndarray, weights: np.ndarray, strip: np.ndarray) -> None:
    """Fill the strip as if it had no seams."""
    size, by_patch = len(strip), np.ascontiguousarray(256 * weights.T)
    if kernel := compiled_kernel():
        assert band.shape == (size + 1, offsets.max() + size + 1, 3) and offsets.min() == 0  # it checks no bounds
        kernel(band, band.strides[0], offsets, by_patch, len(offsets), size, strip)
        return
    pitch = 3 * (size + 1)
    count = size * pitch
    samples, total, term = (np.zeros(length, np.float32) for length in (count + pitch + 3, count, count))
    block, kept = samples[:-3].reshape(size + 1, size + 1, 3), total.reshape(size, size + 1, 3)[:, :size]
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
    samples, weight = rows[:, : size + 1].astype(np.uint16), int(right * 128)
    return (samples[:, :-1] * (128 - weight) + samples[:, 1:] * weight) >> 7


def _painted(
    taps: Sequence[np.ndarray], weights: np.ndarray, tiles: Sequence[Sequence[int]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the colours and alpha of pixels whose taps lie in several tiles.

    Taps are (..., N, values); weights (4, N).
    """
    colours, alpha = np.zeros(1, np.uint8), np.zeros(weights.shape[1], np.uint8)
    for own in tiles:
        coverage = weights[own[0]] + weights[own[1]] if len(own) > 1 else weights[own[0]]
        share = np.minimum(1, (1 - alpha * _UNIT) / np.maximum(coverage, np.float32(1e-30)))
        first, *others = (taps[tap] * _UNIT * weights[tap, :, None] for tap in own)
        colours = _as_bytes(sum(others, first) * share[:, None] + colours * _UNIT)
        alpha = _as_bytes(coverage * share + alpha * _UNIT)
    return colours, alpha


def _as_bytes(values: np.ndarray) -> np.ndarray:
    return np.minimum(values * 256, 255).astype(np.uint8)


def _with_alpha(colours: np.ndarray, alpha: int) -> np.ndarray:
    pixels = np.full((*colours.shape[:2], 4), alpha, np.uint8)
    pixels[..., :3] = colours.astype(np.int32) * 255 // alpha  # as openslide-python divides them
    return pixels
