"""Pages from the templates in assets/. Whatever is put into one is escaped, so ids and labels stay text."""

import base64
import io
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup
from PIL import Image

from wsi_features.features.pictures.drawing import Placed, patch_raster
from wsi_features.features.pictures.scales import ColourScale

COLOURS = [
    "#3e63dd", "#e5731a", "#12a594", "#d6409f", "#8e4ec6", "#8a9a12", "#0b9bd6", "#a1622f", "#e5484d", "#1b2a72",
    "#f5c400", "#0b5d3b", "#ff9ec7", "#7a1238", "#7fd6f5", "#86d94f", "#c9a6ff", "#222222", "#ffb98a", "#6b7f99",
]  # fmt: skip


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


def asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text("utf-8")


def _scripts(*names: str) -> Markup:
    return Markup("\n".join(asset(f"{name}.js") for name in names))


def scale_for_page(scale: ColourScale) -> dict[str, Any]:
    stops = ["#{:02x}{:02x}{:02x}".format(*colour) for colour in scale.ramp[[0, 64, 128, 191, 255]]]
    return {"title": scale.title, "ramp": [scale.ticks[0], scale.ticks[-1], stops]}


def encoded(image: Image.Image, kind: str) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, quality=82)
    return file.getvalue()


def data_address(image: Image.Image, kind: str = "jpeg") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(encoded(image, kind)).decode()}"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(asset), autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.globals.update(asset=lambda name: Markup(asset(name)), scripts=_scripts, colours=COLOURS)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def map_layer(placed: Placed, colours: np.ndarray) -> dict[str, Any]:
    """Draw a pixel for each patch, and say where that picture lies on the slide, in level-0 pixels."""
    image, (x, y, width) = patch_raster(placed, colours)
    return {"image": data_address(image, "png"), "box": [x, y, width, width * image.height / image.width]}
