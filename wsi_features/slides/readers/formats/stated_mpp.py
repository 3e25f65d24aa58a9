"""Where writers put a slide's µm per pixel, when it is not where OpenSlide looks."""

import re
from contextlib import suppress
from typing import NamedTuple
from xml.etree import ElementTree

Mpp = tuple[float, float]
MICROSCOPIC_MPP = 10  # any coarser may be a printer's dpi

_MICRONS = {
    **dict.fromkeys(("inch", "in"), 25_400),
    **dict.fromkeys(("centimeter", "cm"), 10_000),
    **dict.fromkeys(("millimeter", "mm"), 1000),
    **dict.fromkeys(("micrometer", "micron", "microns", "µm", "μm", "um", "\\u00b5m"), 1),
    **dict.fromkeys(("nanometer", "nm"), 1e-3),
    **dict.fromkeys(("angstrom", "å"), 1e-4),
    "pm": 1e-6,
    **dict.fromkeys(("meter", "m"), 1e6),
}
_NUMBER = r"(\d*[.,]?\d+(?:e-?\d+)?)"
_IN_DESCRIPTIONS = [
    re.compile(pattern + _NUMBER, re.IGNORECASE)
    for pattern in (
        r"\bmpp(?:[_-]?x)?\"?\s*[=:]\s*[\[\"]?",  # Aperio and its imitators; tifffile's JSON
        r"<name>(?:openslide\.mpp-x|aperio\.MPP)</name>\s*<value[^>]*>",  # libvips, with --properties
        r"<PixelSizeMicrons>",  # PerkinElmer and Akoya
        r"\b3dh_PixelSizeX\s*=\s*",  # 3DHISTECH
    )
]


class Stated(NamedTuple):
    mpp: Mpp | None = None
    mpp_source: str = ""
    other_mpp: float | None = None


def from_tiff(pixels_per_unit: Mpp, unit: str, description: str) -> Stated:
    """Return the resolution tags, unless they describe paper and the description knows better."""
    if description.startswith("ImageJ=") and (named := re.search(r"^unit=(.*)", description, re.MULTILINE)):
        tags = _per_pixel(pixels_per_unit, named[1].strip().lower())
    else:
        tags = _per_pixel(pixels_per_unit, unit) if pixels_per_unit != (1, 1) else None  # 1 stands for unknown
    described = _described(description)
    if described and not (tags and tags[0] <= MICROSCOPIC_MPP):
        return Stated((described, described), "TIFF description")
    disagrees = tags and described and abs(described / tags[0] - 1) > 0.05
    return Stated(tags, "TIFF resolution", described if disagrees else None) if tags else Stated()


def in_microns(length: float, unit: str) -> float | None:
    return length * _MICRONS[unit.lower()] if unit.lower() in _MICRONS else None


def from_ome(pixels: ElementTree.Element | None) -> Mpp | None:
    if pixels is not None:
        with suppress(KeyError, ValueError):
            x, y = (
                float(pixels.attrib[f"PhysicalSize{axis}"])
                * _MICRONS[pixels.get(f"PhysicalSize{axis}Unit", "µm").lower()]
                for axis in ("XY" if "PhysicalSizeY" in pixels.attrib else "XX")
            )
            return x, y
    return None


def from_dpi(dpi: Mpp | None) -> Stated:
    mpp = dpi and _per_pixel(dpi, "inch")
    return Stated(mpp, "picture's dpi") if mpp and mpp[0] <= MICROSCOPIC_MPP else Stated()


def _per_pixel(pixels_per_unit: Mpp, unit: str) -> Mpp | None:
    x, y = map(float, pixels_per_unit)
    return (_MICRONS[unit] / x, _MICRONS[unit] / y) if unit in _MICRONS and min(x, y) > 0 else None


def _described(description: str) -> float | None:
    found = next(filter(None, (pattern.search(description) for pattern in _IN_DESCRIPTIONS)), None)
    if found:
        return float(found[1].replace(",", "."))
    # OME's names in tifffile's JSON, which is what it writes unless the file is called .ome.tif.
    if size := re.search(rf'"PhysicalSizeX":\s*{_NUMBER}', description):
        unit = re.search(r'"PhysicalSizeXUnit":\s*"([^"]*)"', description)
        return float(size[1].replace(",", ".")) * _MICRONS.get(unit[1].lower() if unit else "µm", 0) or None
    return None
