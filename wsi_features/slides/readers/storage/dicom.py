"""A DICOM slide is a series: several files in one folder, of which OpenSlide is given any one."""

import io
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from wsi_features.base.errors import if_readable
from wsi_features.base.remote.address import Address, Location, request_threads

_SETTLED_SECONDS = 0.05  # a folder's time is coarser than the clock, so it can hide a change this recent
_FOLDERS_KEPT = 64
_SERIES_UID = 0x0020000E
_START_BYTES = 64 << 10  # they hold the series


@dataclass(frozen=True)
class _Scan:
    series: Sequence[Sequence[Location]]
    by_file: dict[Location, Sequence[Location]]
    folder_time: int
    expires: float  # a file may be rewritten without its folder showing it

    @classmethod
    def of(cls, series: Sequence[Sequence[Location]], folder_time: int, expires: float) -> "_Scan":
        by_file: dict[Location, Sequence[Location]] = {}
        for files in series:
            by_file.update(dict.fromkeys(files, files))
        return cls(series, by_file, folder_time, expires)


_scans: dict[Path, _Scan] = {}
_lock = threading.Lock()


def series_in(folder: Location) -> Sequence[Sequence[Location]]:
    """Return the files of each series in the folder, sorted by name."""
    return _scan_of(folder).series


def series_of(path: Location) -> Sequence[Location]:
    return _scan_of(path.parent).by_file.get(path, [path])


def is_dicom(path: Location) -> bool:
    if isinstance(path, Address):
        return path.remembered("is DICOM", lambda: path.suffix.lower() == ".dcm" or _start(path)[128:132] == b"DICM")
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def read_until(file: BinaryIO, stop: int) -> Any:
    """Read the elements before that tag, and leave the file there."""
    from pydicom.filereader import read_partial

    warnings.filterwarnings("ignore", module="pydicom")  # for good, since catch_warnings is not safe among threads
    return read_partial(file, stop_when=lambda tag, *_: tag >= stop)


def _scanned(folder: Path) -> _Scan:
    # Kept for a while: reading every header for each of a folder's series would take quadratic time.
    with _lock:
        scan = _scans.pop(folder, None)
        changed = folder.stat().st_ctime_ns
        if scan is None or scan.folder_time != changed or time.monotonic() > scan.expires:
            began = time.monotonic()
            is_settled = abs(time.time() - changed / 1e9) > _SETTLED_SECONDS
            series = _read_series(folder)
            lifetime = max(10, 100 * (time.monotonic() - began)) if is_settled else 0
            scan = _Scan.of(series, changed, began + lifetime)
        _scans[folder] = scan
        if len(_scans) > _FOLDERS_KEPT:
            oldest = next(iter(_scans))
            del _scans[oldest]
        return scan


def _scan_of(folder: Location) -> _Scan:
    if isinstance(folder, Path):
        return _scanned(folder)
    return folder.remembered("series", lambda: _Scan.of(_read_series(folder), 0, 0))


def _read_series(folder: Location) -> Sequence[Sequence[Location]]:
    series = defaultdict(list)
    listed: list[Any] = sorted(folder.iterdir())
    paths = [path for path in listed if _may_be_dicom(path) and path.is_file()]
    uids = map(_series_uid, paths) if isinstance(folder, Path) else request_threads().map(_series_uid, paths)
    for path, uid in zip(paths, uids, strict=True):
        if uid:
            series[uid].append(path)
    return list(series.values())


def _may_be_dicom(path: Location) -> bool:
    return path.suffix.lower() == ".dcm" or not path.suffix[1:].isalpha()


def _series_uid(path: Location) -> str | None:
    """Read a file's series, or return None if it is no DICOM or is damaged."""
    start = io.BytesIO(_start(path)) if isinstance(path, Address) else None
    with if_readable(), start or Path(str(path)).open("rb") as file:
        return str(read_until(file, _SERIES_UID + 1).SeriesInstanceUID)
    return None


def _start(address: Address) -> bytes:
    return address.read(0, min(address.stat().st_size, _START_BYTES))
