"""From file names to slide ids."""

import re
import unicodedata

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp")
# The last few we cannot read; knowing them gets their owners a message that says so, not "no such slide".
SLIDE_SUFFIXES = (
    *(".ome.tiff", ".ome.tif", ".ome.btf", ".svs", ".tiff", ".tif", ".btf", ".tf8", ".qptiff", ".ndpi", ".mrxs"),
    *(".scn", ".bif", ".czi", ".dcm", ".vms", ".vmu", ".svslide", ".avs", *PICTURE_SUFFIXES),
    *(".isyntax", ".vsi", ".kfb", ".sdpc"),
)
_FEATURE_SUFFIXES = (".h5", ".pt")  # other tools' lists name the feature files


def suffix_of(name: str, suffixes: tuple[str, ...] = SLIDE_SUFFIXES) -> str:
    lowered = name.lower()
    return next((name[-len(suffix) :] for suffix in suffixes if lowered.endswith(suffix)), "")


def without_suffix(name: str) -> str:
    """Only a known extension goes, so that `a.1.svs` and `a.2.svs` stay apart."""
    return name.removesuffix(suffix_of(name, SLIDE_SUFFIXES + _FEATURE_SUFFIXES))


def base_name(text: str) -> str:
    return re.split(r"[/\\]", text.rstrip("/\\"))[-1]


def safe_id(text: str) -> str:
    """An id is a file name, and must not lead out of the output folder."""
    name = re.sub(r"[/\\\x00-\x1f]", "_", text)
    return "_" * len(name) if not name.strip(".") else name


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
