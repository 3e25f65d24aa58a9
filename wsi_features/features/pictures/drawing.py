"""Pictures of a slide and of its patches, and values drawn over them."""

import math
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFont

from wsi_features.base.errors import printable
from wsi_features.base.pixels import WHITE, opaque
from wsi_features.slides.grid import best_level_for
from wsi_features.slides.readers.base import Slide
from wsi_features.slides.tissue.overview import read_overview

_LARGEST_LEVEL = 400_000_000  # a thumbnail is not worth reading more pixels than this
_MOST_CELLS = 2048
HEAT = cv2.applyColorMap(np.arange(256, dtype=np.uint8), cv2.COLORMAP_VIRIDIS).reshape(256, 3)[:, ::-1]


class Placed(NamedTuple):
    """A slide's patches, at level 0."""

    coords: np.ndarray
    side: int
    extent: tuple[int, int]


def thumbnail_of(slide: Slide, side: int) -> Image.Image | None:
    levels = slide.info.levels
    if levels[-1].width * levels[-1].height > _LARGEST_LEVEL:
        return None
    overview = read_overview(slide, max(levels[0][:2]) / side)
    width, height = np.minimum(np.divide(levels[0][:2], overview.scale), overview.scanned.shape[::-1]).tolist()
    return Image.fromarray(overview.pixels).resize(fitted(levels[0][:2], side), box=(0, 0, width, height))


def fitted(extent: Sequence[int], side: int) -> tuple[int, int]:
    width, height = (max(1, round(length * side / max(extent))) for length in extent)
    return width, height


def read_side(slide: Slide, side: int, size: int) -> tuple[int, int]:
    """Return the level to read a patch from, and its pixels there."""
    level = best_level_for(slide.info.levels, side / size * 1.05)
    return level, max(1, round(side / slide.info.levels[level].downsample))


def patch_picture(slide: Slide, corner: Sequence[int], side: int, size: int) -> Image.Image:
    level, pixels = read_side(slide, side, size)
    patch = slide.read_patch(level, int(corner[0]), int(corner[1]), pixels)
    return Image.fromarray(opaque(patch, WHITE)).resize((size, size))


def ranks(values: np.ndarray) -> np.ndarray:
    """Rank the values from 0 to 1, with the middle rank for ties. NaN stays."""
    finite = pd.Series(values).where(np.isfinite(values))
    return (finite.rank().to_numpy() - 1) / max(finite.count() - 1, 1)


def heat_colours(values: np.ndarray, limits: tuple[float, float] | None = None, ramp: np.ndarray = HEAT) -> np.ndarray:
    """Colour the values as RGBA along the ramp: between the limits, or else by rank. NaN is clear."""
    if limits:
        low, high = limits
        shares = (values - low) / (high - low or 1)
    else:
        shares = ranks(values)
    levels = (np.nan_to_num(shares).clip(0, 1) * 255).round().astype(int)
    alpha = np.where(np.isfinite(values), 255, 0)
    return np.column_stack([ramp[levels], alpha]).astype(np.uint8)


def patch_raster(placed: Placed, colours: np.ndarray) -> tuple[Image.Image, tuple[float, float, float]]:
    """Return RGBA with a pixel for each step of the grid; with that picture's x, y and width at level 0."""
    coords, side, extent = placed
    origin = coords.min(axis=0) if len(coords) else np.zeros(2, int)
    cell: float = int(np.gcd.reduce(np.append(coords - origin, side)))
    cell = max(cell, side / 8, max(extent) / _MOST_CELLS)
    first = np.round((coords - origin) / cell).astype(int)
    span = max(1, round(side / cell))
    columns, rows = first.max(axis=0, initial=0) + span
    pixels = np.zeros((rows, columns, 4), np.uint8)
    rgba = np.column_stack([colours, np.full(len(colours), 255)])[:, :4]
    # From the edges inwards, so that where patches overlap, the nearest centre wins.
    centre = (span - 1) / 2
    for x, y in sorted(np.ndindex(span, span), key=lambda offset: -math.dist(offset, (centre, centre))):
        pixels[first[:, 1] + y, first[:, 0] + x] = rgba
    return Image.fromarray(pixels), (float(origin[0]), float(origin[1]), pixels.shape[1] * cell)


def painted(
    background: Image.Image | None, placed: Placed, colours: np.ndarray, opacity: float, side: int
) -> Image.Image:
    """Lay the patches' colours over the slide's thumbnail in grey, or over white."""
    canvas = Image.new("RGB", fitted(placed.extent, side), "white")
    if background:
        canvas = background.convert("L").convert("RGB")
    cells, (x, y, width) = patch_raster(placed, colours)
    step = placed.extent[0] / canvas.width
    cell = width / cells.width
    layer = cells.transform(canvas.size, Image.Transform.AFFINE, (step / cell, 0, -x / cell, 0, step / cell, -y / cell))
    strength = opacity if background else 1
    canvas.paste(layer, mask=layer.getchannel("A").point(lambda alpha: alpha * strength))
    return canvas


def write(picture: Image.Image, corner: tuple[int, int], text: str, size: int = 16, anchor: str = "la") -> None:
    """Write a line of text, with the font that Matplotlib ships, which has far more letters than Pillow's."""
    ImageDraw.Draw(picture).text(corner, printable(text).replace("\n", " "), "black", _font(size), anchor)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    package = find_spec("matplotlib")  # without importing it, which takes half a second
    assert package
    assert package.origin
    return ImageFont.truetype(Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)


def placed_by(coords: np.ndarray, attributes: dict[str, int]) -> Placed:
    """Place the patches by the attributes of a feature file's `coords`."""
    side = int(attributes.get("patch_size_level0", 1))
    width, height = np.maximum(coords.max(axis=0, initial=0) + side, 1).tolist()
    return Placed(coords, side, (attributes.get("level0_width", width), attributes.get("level0_height", height)))
