"""A slide's two pictures: where its patches lie, and what its features look like."""

import base64
import io
import math
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from wsi_features.errors import WsiFeaturesError
from wsi_features.remote.address import Location
from wsi_features.slides.grid import PatchGrid
from wsi_features.slides.readers import open_slide
from wsi_features.slides.tissue.overlay import draw_overlay
from wsi_features.slides.tissue.overview import read_overview
from wsi_features.store.files import storing

_SIDE = 560
_LARGEST_LEVEL = 400_000_000  # a thumbnail is not worth reading more pixels than this


def thumbnail(
    overlay: Path, slide_path: Location | None, scene: int | None, coords: np.ndarray, footprint: int
) -> Image.Image | None:
    """From tiling's overlay, else from the slide; None if neither can be read."""
    with suppress(OSError, WsiFeaturesError):
        if overlay.exists():
            with Image.open(overlay) as image:
                image.thumbnail((_SIDE, _SIDE))
                return image.copy()
        if slide_path:
            with open_slide(slide_path, scene=scene) as slide:
                levels = slide.info.levels
                if levels[-1].width * levels[-1].height <= _LARGEST_LEVEL:
                    overview = read_overview(slide, max(levels[0][:2]) / _SIDE)
                    drawn = draw_overlay(overview, PatchGrid(coords, 0, footprint, footprint, footprint), [])
                    drawn.thumbnail((_SIDE, _SIDE))
                    return drawn
    return None


def feature_map(coords: np.ndarray, footprint: int, extent: tuple[int, int], colours: np.ndarray) -> Image.Image:
    zoom = _SIDE / max(extent)
    image = Image.new("RGB", (math.ceil(extent[0] * zoom), math.ceil(extent[1] * zoom)), "white")
    pen = ImageDraw.Draw(image)
    boxes = np.round(np.hstack([coords, coords + footprint]) * zoom)
    for box, colour in zip(boxes.tolist(), colours.tolist(), strict=True):
        pen.rectangle(box, fill=tuple(colour))
    return image


def link(image: Image.Image | None, kind: str, path: Path | None) -> str | None:
    """The picture's address: a file in a folder beside the report, or without `path`, its own bytes."""
    if image is None:
        return None
    data = io.BytesIO()
    image.save(data, kind, quality=82)
    if path is None:
        return f"data:image/{kind};base64,{base64.b64encode(data.getvalue()).decode()}"
    with storing(path):
        path.parent.mkdir(exist_ok=True)
        path.with_suffix(f".{kind}").write_bytes(data.getvalue())
    return f"{path.parent.name}/{path.name}.{kind}"
