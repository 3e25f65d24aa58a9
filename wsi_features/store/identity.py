"""Digests that survive a move or a copy, and noticing that a file has changed."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from wsi_features.base import liveness
from wsi_features.base.errors import UnitError
from wsi_features.base.remote.address import Address, Location, Version
from wsi_features.store.gone import retry_if_stale

_SAMPLE_BYTES = 32 << 10
_SAMPLES = 8
_WHOLE_BELOW = 1 << 20


def digest(value: Any) -> str:
    """Digest a value that JSON can hold. The order of a dict's keys does not count."""
    return content_digest(json.dumps(value, sort_keys=True).encode())


def content_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def whole_digest(path: Path) -> str:
    """Digest every byte of a file."""
    result = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while block := file.read(_WHOLE_BELOW):
            result.update(block)
            liveness.working.set()
    return result.hexdigest()[:32]


def fingerprint(path: Location, *, whole_below: int = _WHOLE_BELOW) -> str:
    """Return a digest of the file's size and content; of a large file, only evenly spaced samples are read."""
    if isinstance(path, Address):
        size = path.stat().st_size
        return path.remembered("fingerprint", lambda: _of_samples(size, path.read_ranges(_samples(size, whole_below))))
    with path.open("rb", buffering=0) as file:
        return fingerprint_of_open(file.fileno(), whole_below)


def fingerprint_of_open(descriptor: int, whole_below: int = _WHOLE_BELOW) -> str:
    size = os.fstat(descriptor).st_size
    samples = [os.pread(descriptor, count, offset) for offset, count in _samples(size, whole_below)]
    return _of_samples(size, samples)


def _samples(size: int, whole_below: int) -> list[tuple[int, int]]:
    """Return the offset and the length of each part of a file that its fingerprint covers."""
    if size < whole_below:
        return [(0, size)]
    last_offset = size - _SAMPLE_BYTES
    return [(last_offset * number // (_SAMPLES - 1), _SAMPLE_BYTES) for number in range(_SAMPLES)]


def _of_samples(size: int, samples: list[bytes]) -> str:
    return content_digest(b"".join([str(size).encode(), *samples]))


def last_seen(status: os.stat_result | Version) -> str:
    """Describe a file's size and times, which spares reading one that nobody has touched.

    The change time cannot be set back.
    """
    if isinstance(status, Version):
        return f"{status.st_size} {status.tag}"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class InputWatch:
    """The state of some inputs before they are read, by which a write in the meantime is noticed."""

    def __init__(self, paths: Iterable[Location]) -> None:
        self._seen = {path: last_seen(path.stat()) for path in paths}
        self.seen = digest(sorted(self._seen.values()))

    def require_unchanged(self) -> None:
        for path, seen in self._seen.items():
            # What was read of a file that has gone is still of one piece, and each remote read has checked its version.
            with suppress(FileNotFoundError):
                if isinstance(path, Path) and last_seen(retry_if_stale(path.stat)) != seen:
                    raise UnitError(f"{path} changed while it was being read.", "Run again once it is complete.")
