"""Who is working on what. Claims only save duplicate work: results are right without them."""

import os
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import SoftFileLease, Timeout

from wsi_features.store.files import storing
from wsi_features.store.identity import digest

_HEARTBEAT_SECONDS = 10
_SIGNING_SECONDS = 2


class Claims:
    """Leases under `folder`. One lapses when its holder has died on this host, or been silent for `seconds`."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self._folder = folder
        self._seconds = seconds
        self._watched: dict[str, SoftFileLease] = {}  # a lease object itself times how long a claim stands still
        self._held: dict[str, SoftFileLease] = {}
        self._lock = threading.Lock()
        self._closed = False

    def take(self, unit_id: str) -> bool:
        lease = self._watched.pop(unit_id, None) or SoftFileLease(
            # The duration is in the name because filelock will not take over a lease of another length.
            self._folder / f"{_key(unit_id)}.{self._seconds:g}.lease",
            lease_duration=self._seconds,
            heartbeat_interval=min(_HEARTBEAT_SECONDS, self._seconds / 4),
            thread_local=False,
        )
        with self._lock, storing(self._folder):
            if self._closed:
                return False
            if not _acquire(lease):
                if _holder_has_died(lease):  # filelock takes a process that nobody has reaped for a living one
                    lease.force_break()
                if not _acquire(lease):
                    self._watched[unit_id] = lease
                    return False
            self._held[unit_id] = lease
            return True

    def release(self, unit_id: str) -> None:
        with self._lock, suppress(OSError):
            if lease := self._held.pop(unit_id, None):
                lease.release()

    def close(self) -> None:
        """Release all, and clear away what dead workers left."""
        with self._lock:
            self._closed = True
        for unit_id in list(self._held):
            self.release(unit_id)
        for path in self._folder.glob("*"):
            _wait_until_signed(path)
            if path.suffix != ".lease" or not _is_live(path):  # filelock renames a lease while it breaks it
                with suppress(OSError):
                    path.unlink()


def live_claims(folder: Path) -> set[str]:
    return {path.name.partition(".")[0] for path in folder.glob("*.lease") if _is_live(path)}


def is_claimed(unit_id: str, live: set[str]) -> bool:
    return _key(unit_id) in live


def _key(unit_id: str) -> str:
    return digest(unit_id)[:20]


def _acquire(lease: SoftFileLease) -> bool:
    try:
        lease.acquire(blocking=False)
    except Timeout:
        return False
    return True


def _is_live(path: Path) -> bool:
    """By this host's clock, so only fit for reporting and tidying."""
    try:
        seconds = float(path.name.partition(".")[2].removesuffix(".lease"))
        fresh = time.time() - path.stat().st_mtime < seconds
        return fresh and not _holder_has_died(SoftFileLease(path, lease_duration=seconds))
    except (OSError, ValueError):
        return False


def _wait_until_signed(path: Path) -> None:
    """An empty lease is being signed, or its maker was killed just then. Only time tells which."""
    deadline = time.monotonic() + _SIGNING_SECONDS + 0.1
    with suppress(OSError):
        while not path.stat().st_size and _is_live(path) and time.monotonic() < deadline:
            time.sleep(0.02)


def _holder_has_died(lease: SoftFileLease) -> bool:
    owner = lease.owner
    try:
        if owner is None:  # killed between making the file and signing it
            return time.time() - Path(lease.lock_file).stat().st_mtime > _SIGNING_SECONDS
        if owner.hostname != _this_host():
            return False
        os.kill(owner.pid, 0)
        return Path(f"/proc/{owner.pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError as error:
        return isinstance(error, ProcessLookupError)


@cache
def _this_host() -> str | None:
    """As filelock writes it, which tells containers on one host apart."""
    with suppress(OSError), TemporaryDirectory() as folder, SoftFileLease(Path(folder, "probe")) as lease:
        return lease.owner.hostname if lease.owner else None
    return None
