"""The picture that shows what was tiled."""

import math
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from wsi_features.slides.grid import PatchGrid
from wsi_features.slides.tissue.overview import Overview

_SIDES = (800, 1600)  # the least and the most pixels of the longer side
_OUTLINE = (0, 170, 70)
_PATCH = (10, 30, 90, 150)


def draw_overlay(overview: Overview, grid: PatchGrid, polygons: list[Any]) -> Image.Image:
    """Draw each patch's square and the tissue's outline on the overview."""
    height, width = overview.scanned.shape
    fit = np.clip(max(width, height), *_SIDES) / max(width, height)
    image = Image.fromarray(overview.pixels).resize((math.ceil(width * fit), math.ceil(height * fit)))
    zoom = image.width / overview.pixels.shape[1] / overview.scale
    lines = Image.new("RGBA", image.size)
    pen = ImageDraw.Draw(lines)
    corners = np.hstack([grid.coords, grid.coords + grid.footprint])
    boxes = np.unique(np.round(corners * zoom), axis=0)
    for box in boxes.tolist():
        pen.rectangle(box, outline=_PATCH)
    for polygon in polygons:
        for ring in (polygon.exterior, *polygon.interiors):
            points = np.array(ring.coords)[:, :2] * zoom
            pen.line(points.ravel().tolist(), fill=_OUTLINE, width=2)
    image.paste(lines, mask=lines)
    return image
