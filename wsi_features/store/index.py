"""A disposable record of what was found in files, so that they need not be opened again while they stay the same."""

import gzip
import hashlib
import json
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Any

from wsi_features.base.errors import RunError
from wsi_features.store.files import keep_private, publish, publish_private
from wsi_features.version import __version__

_SECOND = 10**9
_SETTLING_SECONDS = 2
_is_read_only = ContextVar("is_read_only", default=False)


def state_of(paths: Iterable[str | Path]) -> str | None:
    """Digest the files' sizes and times. Return None if a change could go unnoticed."""
    states: list[tuple[int, int, int] | None] = []
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116  making a Path costs more than the call
        except (FileNotFoundError, NotADirectoryError):
            states.append(None)
            continue
        except OSError:
            return None
        # Where times are whole seconds, a second write within the same second would look like none.
        has_whole_seconds = status.st_ctime_ns % _SECOND == 0
        if has_whole_seconds and abs(time.time() - status.st_ctime) < _SETTLING_SECONDS:
            return None
        states.append((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return hashlib.blake2b(str(states).encode(), digest_size=12).hexdigest()


@contextmanager
def read_only() -> Iterator[None]:
    """Keep every index from being saved, for a command that promises to write nothing."""
    token = _is_read_only.set(True)
    try:
        yield
    finally:
        _is_read_only.reset(token)


class Index:
    """JSON values by name. A file that is missing, damaged or unwritable, or is about something else, counts as empty.

    Each value must carry the `state_of` the files that it describes, and is good only while they are in that state.
    """

    def __init__(self, path: Path, subject: str, staging: Path | None = None, *, private: bool = False) -> None:
        """Only its owner can read a `private` index, which lies outside the protection of the folder that it lists."""
        if private:
            keep_private(path.parent)
        self._private = private
        self.path = path
        self._subject = f"{__version__} {subject}"
        self._staging = staging
        self._new: dict[str, Any] = {}
        self._lock = threading.Lock()

    def get(self, name: str) -> Any:
        return self._values.get(name)

    def put(self, name: str, value: Any) -> None:
        with self._lock:
            self._values[name] = value
            self._new[name] = value

    def remembered(self, name: str, state: str | None, find: Callable[[], Any]) -> Any:
        """Return what `find` returned when the files were in this state, or else call it now."""
        record = self.get(name)
        if state and record and record[0] == state:
            return record[1]
        value = find()
        self.put(name, [state, value])
        return value

    def distrust(self) -> None:
        """Set aside all that is recorded."""
        self._values = {}

    def save(self) -> None:
        """Add what is new to the file. If two hosts do so at once, one's additions are lost, which costs only time."""
        with self._lock:
            new = self._new
            self._new = {}
        if not new or _is_read_only.get():
            return
        text = json.dumps({"subject": self._subject, "values": self._read() | new}, separators=(",", ":"))
        content = gzip.compress(text.encode(), compresslevel=1)
        with suppress(RunError, OSError):
            if self._private:
                publish_private(self.path, content)
            else:
                publish(self.path, lambda file: file.write(content), self._staging)

    @cached_property
    def _values(self) -> dict[str, Any]:
        return self._read()

    def _read(self) -> dict[str, Any]:
        with suppress(OSError, EOFError, zlib.error, ValueError, KeyError, TypeError):
            stored = json.loads(gzip.decompress(self.path.read_bytes()))  # gzip has a checksum
            if stored["subject"] == self._subject:
                return dict(stored["values"])
        return {}
