"""Where writers put a slide's µm per pixel, when it is not where OpenSlide looks."""

import re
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
    imagej_unit = re.search(r"^unit=(.*)", description, re.MULTILINE) if description.startswith("ImageJ=") else None
    if imagej_unit:
        tagged = _per_pixel(pixels_per_unit, imagej_unit[1].strip().lower())
    elif pixels_per_unit == (1, 1):  # 1 stands for unknown
        tagged = None
    else:
        tagged = _per_pixel(pixels_per_unit, unit)
    described = _described(description)
    is_microscopic = tagged and tagged[0] <= MICROSCOPIC_MPP
    if described and not is_microscopic:
        return Stated((described, described), "TIFF description")
    if not tagged:
        return Stated()
    disagrees = described and abs(described / tagged[0] - 1) > 0.05
    return Stated(tagged, "TIFF resolution", described if disagrees else None)


def in_microns(length: float, unit: str) -> float | None:
    return length * _MICRONS[unit.lower()] if unit.lower() in _MICRONS else None


def from_ome(pixels: ElementTree.Element | None) -> Mpp | None:
    if pixels is None:
        return None
    try:
        x = _physical_size(pixels, "X")
        y = _physical_size(pixels, "Y") if "PhysicalSizeY" in pixels.attrib else x
    except (KeyError, ValueError):
        return None
    return x, y


def _physical_size(pixels: ElementTree.Element, axis: str) -> float:
    unit = pixels.get(f"PhysicalSize{axis}Unit", "µm")
    return float(pixels.attrib[f"PhysicalSize{axis}"]) * _MICRONS[unit.lower()]


def from_dpi(dpi: Mpp | None) -> Stated:
    mpp = _per_pixel(dpi, "inch") if dpi else None
    return Stated(mpp, "picture's dpi") if mpp and mpp[0] <= MICROSCOPIC_MPP else Stated()


def _per_pixel(pixels_per_unit: Mpp, unit: str) -> Mpp | None:
    x, y = map(float, pixels_per_unit)
    return (_MICRONS[unit] / x, _MICRONS[unit] / y) if unit in _MICRONS and min(x, y) > 0 else None


def _described(description: str) -> float | None:
    for pattern in _IN_DESCRIPTIONS:
        match = pattern.search(description)
        if match:
            return float(match[1].replace(",", "."))
    # OME's names in tifffile's JSON, which is what it writes unless the file is called .ome.tif.
    size = re.search(rf'"PhysicalSizeX":\s*{_NUMBER}', description)
    if not size:
        return None
    named_unit = re.search(r'"PhysicalSizeXUnit":\s*"([^"]*)"', description)
    unit = named_unit[1].lower() if named_unit else "µm"
    mpp = float(size[1].replace(",", ".")) * _MICRONS.get(unit, 0)
    return mpp or None
