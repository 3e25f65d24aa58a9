"""Patches that still lie in their decoded tiles, so that a device can cut them out and no core copies a pixel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from wsi_features.base.buffers import reused_buffer


class Tile(NamedTuple):
    """A decoded tile is `block[place]`. A block holds tiles of one shape, as (count, height, width, channels)."""

    block: np.ndarray
    place: int


@dataclass(eq=False)
class Mosaic:
    """Rectangles of one size that lie side by side on some rows of tiles. `top` and `lefts` count from the first tile.

    As an array, it is their strip: (height, N, width, channels).
    """

    tiles: Sequence[Tile]  # row by row
    columns: int
    top: int
    lefts: Sequence[int]  # ascending
    height: int
    width: int

    @cached_property
    def tile_shape(self) -> tuple[int, ...]:
        return self.tiles[0].block.shape[1:]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.height, len(self.lefts), self.width, self.tile_shape[2]

    @property
    def surplus(self) -> float:
        """How many times as many pixels the tiles have as the rectangles."""
        tile_height, tile_width, _ = self.tile_shape
        return len(self.tiles) * tile_height * tile_width / (len(self.lefts) * self.height * self.width)

    def __len__(self) -> int:
        return self.height

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._strip, dtype, copy=copy)

    def band(self) -> np.ndarray:
        """Copy out the one rectangle that spans all the patches."""
        import cv2

        tile_height, tile_width, channels = self.tile_shape
        left = self.lefts[0]
        right = self.lefts[-1] + self.width
        shape = (self.height, right - left, channels)
        band = reused_buffer(shape) if len(self.lefts) > 1 else np.empty(shape, np.uint8)
        for row, start in enumerate(range(0, len(self.tiles), self.columns)):
            y = row * tile_height - self.top
            rows = slice(max(-y, 0), self.height - y)
            parts = [block[place, rows] for block, place in self.tiles[start : start + self.columns]]
            parts[-1] = parts[-1][:, : right - (self.columns - 1) * tile_width]
            parts[0] = parts[0][:, left:]
            # One call for a row of tiles, where NumPy would hand the GIL over for each.
            cv2.hconcat(parts, band[max(y, 0) : y + tile_height])
        return band

    @cached_property
    def _strip(self) -> np.ndarray:
        band = self.band()
        offsets = [left - self.lefts[0] for left in self.lefts]
        if offsets == list(range(0, len(offsets) * self.width, self.width)):  # they abut, and so need no second copy
            return band.reshape(self.shape)
        patches = [band[:, offset : offset + self.width] for offset in offsets]
        return np.stack(patches, axis=1, out=reused_buffer(self.shape))


class Cutout:
    """One patch of a mosaic. As an array, it is (height, width, channels)."""

    __slots__ = ("mosaic", "number", "shape")

    def __init__(self, mosaic: Mosaic, number: int, shape: tuple[int, ...]) -> None:
        self.mosaic = mosaic
        self.number = number
        self.shape = shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(np.asarray(self.mosaic)[:, self.number], dtype, copy=copy)


def patches_of(strip: np.ndarray | Mosaic) -> Sequence[Any]:
    """Return a strip's patches, as views or as cutouts."""
    if isinstance(strip, Mosaic):
        height, count, width, channels = strip.shape
        return [Cutout(strip, number, (height, width, channels)) for number in range(count)]
    return list(strip.swapaxes(0, 1))


class CuttingPlan(NamedTuple):
    """All that a device needs to cut out a batch of patches.

    The `blocks` are joined along their first axis. `tiles` says where each mosaic's tiles then are, one mosaic after
    another. `patches` has a row for each patch: where its mosaic starts in `tiles`, that mosaic's columns, and the
    patch's top and left.
    """

    blocks: list[np.ndarray]
    tiles: np.ndarray
    patches: np.ndarray


def plan_cutting(cutouts: Sequence[Cutout]) -> CuttingPlan:
    """Plan for cutouts whose tiles have one shape. No pixel is copied, and a tile that they share is sent once."""
    tiles: list[Tile] = []
    starts: dict[Mosaic, int] = {}
    patches: list[int] = []
    for cutout in cutouts:
        mosaic = cutout.mosaic
        if mosaic not in starts:
            starts[mosaic] = len(tiles)
            tiles += mosaic.tiles
        patches += (starts[mosaic], mosaic.columns, mosaic.top, mosaic.lefts[cutout.number])

    blocks, positions = _pack(tiles)
    return CuttingPlan(blocks, np.array(positions, np.int32), np.array(patches, np.int32).reshape(-1, 4))


def _pack(tiles: list[Tile]) -> tuple[list[np.ndarray], list[int]]:
    """Trim each block to the span that is used, and say where each tile lies once the spans are joined."""
    used: dict[int, tuple[np.ndarray, list[int]]] = {}  # by the block's identity
    for block, place in tiles:
        _, places = used.setdefault(id(block), (block, []))
        places.append(place)
    spans = []
    shifts = {}
    tiles_so_far = 0
    for key, (block, places) in used.items():
        first = min(places)
        span = block[first : max(places) + 1]
        spans.append(span)
        shifts[key] = tiles_so_far - first
        tiles_so_far += len(span)
    return spans, [shifts[id(block)] + place for block, place in tiles]
