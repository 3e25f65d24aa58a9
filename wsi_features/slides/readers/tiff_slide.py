"""TIFFs that OpenSlide refuses or misreads: striped ones, OME-TIFF, and pyramids in SubIFDs."""

import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from wsi_features.errors import UnitError
from wsi_features.slides.grid import Level
from wsi_features.slides.limits import CONVERT
from wsi_features.slides.readers.base import Slide, SlideInfo, not_brightfield
from wsi_features.slides.readers.tiles import TiledLevel

_MICRONS = {
    "inch": 25_400,
    "centimeter": 10_000,
    "cm": 10_000,
    "millimeter": 1000,
    "mm": 1000,
    "micrometer": 1,
    "µm": 1,
    "μm": 1,
    "um": 1,
    "nm": 0.001,
    "m": 1e6,
}
_OME_COLOURS = {0xFF0000: "r", 0x00FF00: "g", 0x0000FF: "b"}
_COLOUR_NAMES = {"r": "r", "red": "r", "g": "g", "green": "g", "b": "b", "blue": "b"}
_UNINFORMATIVE_NAME = re.compile(r"((channel|ch|c)?[\s:_\d-]*|.*(bright\s*field|rgb|bf).*)", re.IGNORECASE)


class TiffSlide(Slide):
    """Takes over the open file."""

    def __init__(self, path: Path, tiff: tifffile.TiffFile) -> None:
        self._tiff = tiff
        number, series = max(enumerate(tiff.series), key=lambda item: item[1].keyframe.size)
        self._page = page = series.keyframe
        pixels = _ome_pixels(tiff, number)
        if len(series.pages) == 3 and page.samplesperpixel == 1 and page.dtype == np.uint8 and "C" in series.axes:
            order = _colour_order(path, pixels)
        elif len(series.pages) == 1:
            require_rgb(path, page)
            order = [0]
        else:
            raise not_brightfield(path, f"it has the axes {series.axes}, of sizes {series.shape}, in {series.dtype}")
        if any(frame is None or frame.parent is not tiff for frame in series.pages):
            raise UnitError(f"{path.name} keeps some of its channels in other files.", "Export it as one OME-TIFF.")
        if page.compression != COMPRESSION.JPEG and page.compression not in tifffile.TIFF.DECOMPRESSORS:
            raise UnitError(f"{path.name} uses a compression ({page.compression}) that we cannot decode.", CONVERT)
        self._levels = [TiledLevel([level.pages[index] for index in order]) for level in series.levels]
        sizes = [(level.keyframe.imagewidth, level.keyframe.imagelength) for level in series.levels]
        mpp, source = _ome_mpp(pixels), "OME metadata"
        if mpp is None:
            unit = getattr(page.resolutionunit, "name", "").lower()
            mpp, source = mpp_from_resolution(page.resolution, unit), "TIFF resolution"
        self.info = SlideInfo(
            levels=[Level(w, h, (sizes[0][0] / w + sizes[0][1] / h) / 2) for w, h in sizes],
            vendor="ome-tiff" if tiff.is_ome else "tiff",
            scanner=page.tags.valueof("Model", ""),
            mpp=mpp,
            mpp_source=source if mpp else "",
            striped=not page.is_tiled,
        )

    def read_block(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        return self._levels[level].read(left, top, width, height)

    def expect(self, level: int, corners: np.ndarray, width: int, height: int) -> None:
        self._levels[level].expect(np.round(corners).astype(np.int64), np.array([width, height]))

    def icc_profile(self) -> bytes | None:
        return self._page.iccprofile

    def close(self) -> None:
        self._tiff.close()


def require_rgb(path: Path, page: Any) -> None:
    decodes_to_rgb = page.photometric == PHOTOMETRIC.RGB or (
        page.photometric == PHOTOMETRIC.YCBCR and page.compression != COMPRESSION.NONE
    )
    if page.dtype != np.uint8 or page.samplesperpixel not in (3, 4) or not decodes_to_rgb:
        model = getattr(page.photometric, "name", page.photometric)
        raise not_brightfield(path, f"it has {page.samplesperpixel} channel(s) of {page.dtype}, stored as {model}")


def mpp_from_resolution(pixels_per_unit: tuple[float, float], unit: str) -> tuple[float, float] | None:
    x, y = pixels_per_unit
    if unit not in _MICRONS or min(x, y) <= 1:  # writers put 1 for "unknown"
        return None
    return _MICRONS[unit] / x, _MICRONS[unit] / y


def _ome_pixels(tiff: tifffile.TiffFile, number: int) -> ElementTree.Element | None:
    if not tiff.ome_metadata:
        return None
    images = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels")
    return images[number] if number < len(images) else None


def _ome_mpp(pixels: ElementTree.Element | None) -> tuple[float, float] | None:
    if pixels is None:
        return None
    try:
        x, y = (
            float(pixels.attrib[f"PhysicalSize{axis}"]) * _MICRONS[pixels.get(f"PhysicalSize{axis}Unit", "µm")]
            for axis in "XY"
        )
    except (KeyError, ValueError):
        return None
    return x, y


def _colour_order(path: Path, pixels: ElementTree.Element | None) -> list[int]:
    """Which of three channels is red, green and blue. Other names, such as DAPI, mean that they are no colours."""
    channels = [] if pixels is None else pixels.findall("{*}Channel")
    names = [channel.get("Name", "") for channel in channels]
    by_name = [_COLOUR_NAMES.get(name.strip().lower(), "") for name in names]
    if not all(by_name) and not all(map(_UNINFORMATIVE_NAME.fullmatch, names)):
        raise not_brightfield(path, f"its channels are {', '.join(names)}")
    by_colour = [_OME_COLOURS.get(int(channel.get("Color", 0)) >> 8 & 0xFFFFFF, "") for channel in channels]
    for letters in (by_name, by_colour):
        if sorted(letters) == ["b", "g", "r"]:
            return [letters.index(letter) for letter in "rgb"]
    return [0, 1, 2]
