"""What OpenSlide's properties say of a slide."""

from collections.abc import Mapping

import openslide

from wsi_features.base.pixels import WHITE
from wsi_features.slides.grid import Level
from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.readers.formats.canvas_region import Box
from wsi_features.slides.readers.formats.stated_mpp import Stated, from_tiff

_SCANNER_KEYS = ("aperio.ScanScope ID", "hamamatsu.Product", "tiff.Model", "dicom.ManufacturerModelName")


def slide_info(properties: Mapping[str, str], levels: list[Level]) -> SlideInfo:
    vendor = properties[openslide.PROPERTY_NAME_VENDOR]
    colour = bytes.fromhex(properties.get(openslide.PROPERTY_NAME_BACKGROUND_COLOR, "")) or WHITE
    whole = (0, 0, levels[0].width, levels[0].height)
    bounds = (
        int(properties.get("openslide.bounds-x", 0)),
        int(properties.get("openslide.bounds-y", 0)),
        int(properties.get("openslide.bounds-width", levels[0].width)),
        int(properties.get("openslide.bounds-height", levels[0].height)),
    )
    return SlideInfo(
        levels=levels,
        vendor=vendor,
        scanner=next((properties[key] for key in _SCANNER_KEYS if key in properties), ""),
        background=(colour[0], colour[1], colour[2]),
        bounds=None if bounds == whole else bounds,
        **_stated_mpp(properties, vendor)._asdict(),
    )


def scanned_regions(properties: Mapping[str, str]) -> list[Box]:
    boxes: list[Box] = []
    while True:
        prefix = f"openslide.region[{len(boxes)}]"
        if f"{prefix}.x" not in properties:
            return boxes
        x, y, width, height = (int(properties[f"{prefix}.{name}"]) for name in ("x", "y", "width", "height"))
        boxes.append((x, y, width, height))


def _stated_mpp(properties: Mapping[str, str], vendor: str) -> Stated:
    across = float(properties.get("tiff.XResolution", 0))
    down = float(properties.get("tiff.YResolution", 0))
    unit = properties.get("tiff.ResolutionUnit", "")
    description = properties.get("tiff.ImageDescription", "")
    in_tiff = from_tiff((across, down), unit, description)
    # A converter that shrinks an SVS may copy its description, which is all that OpenSlide goes by.
    is_contradicted = vendor == "aperio" and in_tiff.other_mpp
    if "openslide.mpp-x" in properties and vendor != "generic-tiff" and not is_contradicted:
        x = properties["openslide.mpp-x"]
        y = properties.get("openslide.mpp-y", x)
        return Stated((float(x), float(y)), "scanner")
    return in_tiff
