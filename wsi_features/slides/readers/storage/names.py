"""From file names to slide ids."""

import re
import unicodedata
from functools import cache

from wsi_features.slides.readers.formats.plugins import plugins

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp")
# Knowing these gets their owners a message that says so, and not "no such slide".
UNREAD_SUFFIXES = (".kfb", ".sdpc")
SLIDE_SUFFIXES = (
    *(".ome.tiff", ".ome.tif", ".ome.btf", ".svs", ".tiff", ".tif", ".btf", ".tf8", ".qptiff", ".ndpi", ".mrxs"),
    *(".scn", ".bif", ".czi", ".dcm", ".vms", ".vmu", ".svslide", ".avs", *PICTURE_SUFFIXES),
    *(".isyntax", ".i2syntax", ".vsi", ".ome.zarr", ".zarr"),
)
DRAWING_SUFFIXES = (".geojson", ".json", ".xml", ".annotations")
_FEATURE_SUFFIXES = (".h5", ".pt")  # other tools' lists name the feature files


@cache
def _known_suffixes() -> tuple[str, ...]:
    return (*SLIDE_SUFFIXES, *UNREAD_SUFFIXES, *plugins())


def is_zarr(name: str) -> bool:
    return name.lower().endswith(".zarr")


def suffix_of(name: str, suffixes: tuple[str, ...] = ()) -> str:
    """Return the longest of the suffixes that the name ends in, ignoring case. The default is those of slides."""
    match = _ending_pattern(suffixes or _known_suffixes()).search(name)
    return match[0] if match else ""


@cache
def _ending_pattern(suffixes: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(rf"(?:{'|'.join(map(re.escape, suffixes))})\Z", re.IGNORECASE)


def without_suffix(name: str) -> str:
    """Remove only a known extension, so that `a.1.svs` and `a.2.svs` stay apart."""
    return name.removesuffix(suffix_of(name, _known_suffixes() + _FEATURE_SUFFIXES))


def base_name(text: str) -> str:
    return re.split(r"[/\\]", text.rstrip("/\\"))[-1]


def safe_id(text: str) -> str:
    # An id is a file name, and must not lead out of the output folder.
    name = re.sub(r"[/\\\x00-\x1f]", "_", text)
    return name if name.strip(".") else "_" * len(name)


def caseless(name: str) -> str:
    """Even out a file name's letter case, and the way in which its accents are stored."""
    return unicodedata.normalize("NFC", name).casefold()
