"""A DICOM slide is a series: several files in one folder, of which OpenSlide is given any one."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path


def series_in(folder: Path) -> list[list[Path]]:
    """The files of each series in the folder, sorted by name."""
    from pydicom import dcmread
    from pydicom.errors import InvalidDicomError

    series = defaultdict(list)
    for path in sorted(folder.iterdir()):
        if path.is_file() and (path.suffix.lower() == ".dcm" or not path.suffix[1:].isalpha()):
            with suppress(InvalidDicomError, AttributeError, EOFError, ValueError, OSError):
                header = dcmread(path, stop_before_pixels=True, specific_tags=["SeriesInstanceUID"])
                series[header.SeriesInstanceUID].append(path)
    return list(series.values())


def series_of(path: Path) -> list[Path]:
    return next((files for files in series_in(path.parent) if path in files), [path])


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"
