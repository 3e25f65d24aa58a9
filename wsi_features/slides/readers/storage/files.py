"""Which files make up a slide, and what tells it from every other."""

import os
from pathlib import Path

from wsi_features.base.errors import UnitError, parsing
from wsi_features.base.remote.address import Address, Location
from wsi_features.slides.readers.formats.zarr_slide import ROOT_FILES, sampled_files
from wsi_features.slides.readers.storage import dicom
from wsi_features.slides.readers.storage.names import is_zarr, suffix_of
from wsi_features.store.identity import digest, fingerprint

_READ_BY_RANGES = (".svs", ".tif", ".tiff", ".btf", ".tf8", ".qptiff", ".ndpi", ".dcm")


def is_present(path: Location) -> bool:
    """Say whether a slide is there.

    On a disk, what we may not see counts as absent. At an address, that raises RemoteError.
    """
    if isinstance(path, Address) and path.lacks_secret:
        return False
    files = [path / name for name in ROOT_FILES] if is_zarr(path.name) else [path]
    return any(file.is_file() if isinstance(file, Address) else os.path.isfile(file) for file in files)  # noqa: PTH113


def is_read_by_ranges(address: Address) -> bool:
    if is_zarr(address.name):
        return True
    return address.serves_ranges and (address.suffix.lower() in _READ_BY_RANGES or not suffix_of(address.name))


def companion_folder(path: Location) -> Location | None:
    name = {".mrxs": path.stem, ".vsi": f"_{path.stem}_"}.get(path.suffix.lower())
    return path.parent / name if name else None


def slide_files(path: Location) -> list[Location]:
    """Return the file and the companions that hold its pixels.

    The list is empty for a Zarr, VMS or VMU, where we cannot tell which they are.
    """
    if path.suffix.lower() in (".vms", ".vmu", ".zarr"):
        return []
    folder = companion_folder(path)
    if folder:
        inside = _inside(folder)
        stacks = [child for child in inside if child.name.startswith("stack")]
        for stack in stacks:
            inside += _inside(stack)
        return [path, *(file for file in inside if file.suffix.lower() in (".dat", ".ini", ".ets"))]
    if suffix_of(path.name).lower() in ("", ".dcm") and dicom.is_dicom(path):
        return [path, *(file for file in dicom.series_of(path) if file != path)]
    return [path]


def _inside(folder: Location) -> list[Location]:
    return list(folder.glob("*") if isinstance(folder, Path) else folder.iterdir())


def identifying_files(path: Location) -> list[Location]:
    if is_zarr(path.name):
        with parsing(UnitError, f"{path} is damaged or incomplete", "Copy it again."):
            return sampled_files(path)
    files = slide_files(path) or [path]
    return [file for file in files if file.suffix.lower() != ".ini"]  # viewers write to a MIRAX slide's .ini


def slide_fingerprint(path: Location, scene: int | None = None) -> str:
    """Digest the slide's files, with their companions but without any name."""
    fingerprints = sorted(fingerprint(file) for file in identifying_files(path))
    if scene and scene > 1:
        return digest([*fingerprints, scene])
    return digest(fingerprints)
