"""Which files make up a slide, and what tells it from every other."""

from pathlib import Path

from wsi_features.slides.readers import dicom
from wsi_features.slides.readers.names import suffix_of
from wsi_features.store.identity import digest, fingerprint


def slide_files(path: Path) -> list[Path]:
    """The file and the companions that hold its pixels; none for Hamamatsu's VMS and VMU, where we cannot tell."""
    if path.suffix.lower() in (".vms", ".vmu"):
        return []
    if path.suffix.lower() == ".mrxs":
        return [path, *(file for file in path.with_suffix("").glob("*") if file.suffix.lower() in (".dat", ".ini"))]
    if suffix_of(path.name).lower() in ("", ".dcm") and dicom.is_dicom(path):
        return [path, *(file for file in dicom.series_of(path) if file != path)]
    return [path]


def identifying_files(path: Path) -> list[Path]:
    """Viewers write to a MIRAX slide's .ini."""
    return [file for file in slide_files(path) or [path] if file.suffix.lower() != ".ini"]


def slide_fingerprint(path: Path, scene: int | None = None) -> str:
    """Covers the companions, but no names."""
    return digest([*sorted(map(fingerprint, identifying_files(path))), *([scene] if (scene or 1) > 1 else [])])
