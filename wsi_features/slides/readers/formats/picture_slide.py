"""PNG, JPEG and BMP: one level, decoded whole on the first read."""

import threading
import warnings
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image

from wsi_features.base.errors import UnitError, parsing
from wsi_features.base.jpeg import decode_jpeg
from wsi_features.base.pixels import MAX_PIXELS_AT_ONCE
from wsi_features.slides.grid import Level
from wsi_features.slides.limits import CONVERT
from wsi_features.slides.readers.base import Slide, SlideInfo, not_brightfield
from wsi_features.slides.readers.decoding.channels import narrowing
from wsi_features.slides.readers.formats.stated_mpp import from_dpi


class PictureSlide(Slide):
    def __init__(self, path: Path) -> None:
        too_large = UnitError(f"{path.name} has more than {MAX_PIXELS_AT_ONCE:,} pixels and no tiles.", CONVERT)
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                self._image = Image.open(path, formats=["PNG", "JPEG", "BMP"])
        except Image.DecompressionBombError as error:
            raise too_large from error
        self.resources.callback(self._image.close)
        self.resources.callback(setattr, self, "_decoded", None)
        self._path = path
        self._lock = threading.Lock()
        self._decoded: Image.Image | None = None
        width, height = self._image.size
        stated = from_dpi(self._image.info.get("dpi"))
        self.info = SlideInfo([Level(width, height, 1.0)], str(self._image.format).lower(), **stated._asdict())
        if width * height > MAX_PIXELS_AT_ONCE:
            self.close()
            raise too_large
        mode = self._image.mode
        if mode not in ("RGB", "RGBA", "P"):
            self.close()
            raise not_brightfield(path, f"its colour mode is {mode}")

    def read_block(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        with self._lock:
            if self._decoded is None:
                self._decoded = self._decode()
            image = self._decoded
        x0 = min(max(left, 0), image.width)
        y0 = min(max(top, 0), image.height)
        x1 = max(min(left + width, image.width), x0)
        y1 = max(min(top + height, image.height), y0)
        inside = image.crop((x0, y0, x1, y1))
        if inside.size == (width, height) and inside.mode == "RGB" and not inside.has_transparency_data:
            return np.asarray(inside)
        canvas = Image.new("RGBA", (width, height))
        canvas.paste(inside.convert("RGBA"), (x0 - left, y0 - top))
        return np.asarray(canvas)

    def icc_profile(self) -> bytes | None:
        return self._image.info.get("icc_profile")

    def _decode(self) -> Image.Image:
        with parsing(UnitError, f"{self._path} is damaged", "Copy the file again."):
            if self._image.format == "JPEG":  # Pillow would fill a damaged stretch with grey
                return Image.fromarray(decode_jpeg(self._path.read_bytes()))
            if self._image.format == "PNG" and ";16" in str(self._image.tile):  # Pillow would keep the upper 8 bits
                wide = imagecodecs.png_decode(self._path.read_bytes())
                if wide.shape[2] >= 3:
                    colours = wide[..., :3]
                    alpha = (wide[..., 3:] >> 8).astype(np.uint8)
                    narrow = narrowing([colours])
                    return Image.fromarray(np.dstack([narrow(colours), alpha]))
            self._image.load()
        return self._image
