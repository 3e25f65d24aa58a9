"""A DICOM slide is a series: several files in one folder, of which OpenSlide is given any one."""

import threading
import time
import warnings
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

_SETTLED_SECONDS = 0.05  # a folder's time is coarser than the clock, so it can hide a change this recent
_FOLDERS_KEPT = 64
_SERIES_UID = 0x0020000E


@dataclass(frozen=True)
class _Scan:
    series: list[list[Path]]
    by_file: dict[Path, list[Path]]
    folder_time: int
    expires: float  # a file may be rewritten without its folder showing it


_scans: dict[Path, _Scan] = {}
_lock = threading.Lock()


def series_in(folder: Path) -> list[list[Path]]:
    """The files of each series in the folder, sorted by name."""
    return _scanned(folder).series


def series_of(path: Path) -> list[Path]:
    return _scanned(path.parent).by_file.get(path, [path])


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def read_until(file: BinaryIO, stop: int) -> Any:
    """The elements before that tag, at which the file is left."""
    from pydicom.filereader import read_partial

    with warnings.catch_warnings(action="ignore"):
        return read_partial(file, stop_when=lambda tag, *_: tag >= stop)


def _scanned(folder: Path) -> _Scan:
    """Kept for a while: reading every header for each of a folder's series would take quadratic time."""
    with _lock:
        scan, changed = _scans.pop(folder, None), folder.stat().st_ctime_ns
        if scan is None or scan.folder_time != changed or time.monotonic() > scan.expires:
            began, is_settled = time.monotonic(), abs(time.time() - changed / 1e9) > _SETTLED_SECONDS
            series = _read_series(folder)
            lifetime = max(10, 100 * (time.monotonic() - began)) if is_settled else 0
            scan = _Scan(series, {path: files for files in series for path in files}, changed, began + lifetime)
        _scans[folder] = scan
        if len(_scans) > _FOLDERS_KEPT:
            del _scans[next(iter(_scans))]
        return scan


def _read_series(folder: Path) -> list[list[Path]]:
    series = defaultdict(list)
    for path in sorted(folder.iterdir()):
        if path.is_file() and (path.suffix.lower() == ".dcm" or not path.suffix[1:].isalpha()):
            # It may be no DICOM, or damaged.
            with suppress(Exception), warnings.catch_warnings(action="ignore"), path.open("rb") as file:
                series[str(read_until(file, _SERIES_UID + 1).SeriesInstanceUID)].append(path)
    return list(series.values())
