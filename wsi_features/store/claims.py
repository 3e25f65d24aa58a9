"""Who is working on what. Claims only save duplicate work: results are right without them.

A claim is a small file, its lease, which the holder keeps rewriting. That needs only what NFS, Lustre and SMB all
give: creating a file exclusively, and reading what another host has written and closed. It needs no lock, link or
rename, and no two hosts need agree on the time.
"""

from __future__ import annotations

import json
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

from wsi_features.store import older_folders
from wsi_features.store.files import make_folder, storing
from wsi_features.store.identity import digest

_HEARTBEAT_SECONDS = 10
_SIGNING_SECONDS = 2
_LEASE_BYTES = 512  # always the same, since a host that caches a file's size would cut a longer one short


@dataclass(frozen=True)
class Holder:
    """What a lease says. `beat` changes for as long as its holder lives."""

    host: str
    pid: int
    process_space: str
    seconds: float
    token: str
    beat: int = 0

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def encoded(self) -> bytes:
        return json.dumps(asdict(self)).encode().ljust(_LEASE_BYTES)

    @property
    def is_on_this_host(self) -> bool:
        return self.process_space == _process_space()

    @property
    def has_died(self) -> bool:
        """Whether its process is known to be gone, which only its own host can tell."""
        if not self.is_on_this_host:
            return False
        try:
            os.kill(self.pid, 0)
            return Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
        except OSError as error:
            return isinstance(error, ProcessLookupError)


@dataclass(frozen=True)
class _Sighting:
    """Another worker's lease, as it was last read."""

    holder: Holder | None
    read_at: float
    still_seconds: float


class Claims:
    """Leases under `folder`. One lapses when its holder has died on this host, or has been silent for `seconds`."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self.seconds = seconds
        self._folder = folder
        self._me = Holder(socket.gethostname(), os.getpid(), _process_space(), seconds, secrets.token_hex(8))
        self._sightings: dict[str, _Sighting] = {}
        self._held: set[str] = set()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._heart: threading.Thread | None = None

    def take(self, unit_id: str) -> bool:
        with self._lock, storing(self._folder):
            if self._closed.is_set() or unit_id in self._held:
                return False
            try:
                if not self._sign(unit_id) and not self._take_over(unit_id):
                    return False
            except FileNotFoundError:  # another worker has just removed the lease, or the whole folder
                return False
            self._sightings.pop(unit_id, None)
            self._held.add(unit_id)
            if self._heart is None:
                self._heart = threading.Thread(target=self._keep_renewing, name="claims", daemon=True)
                self._heart.start()
            return True

    def holder(self, unit_id: str) -> Holder | None:
        """Return who had the claim when `take` last failed."""
        sighting = self._sightings.get(unit_id)
        return sighting.holder if sighting else None

    def has_outlasted_lease(self, began: float) -> bool:
        """Whether a wait that began at that monotonic time is so long that a dead holder's claim would have lapsed."""
        return time.monotonic() - began > 1.25 * self.seconds + 1

    def release(self, unit_id: str) -> None:
        with self._lock, suppress(OSError):
            if unit_id in self._held:
                self._held.remove(unit_id)
                if self._is_mine(self._path(unit_id)):
                    self._path(unit_id).unlink()

    def live(self) -> set[str]:
        """List the live claims as `live_claims` does, but by the storage's clock, which takes writing a file."""
        with suppress(OSError):
            if any(self._folder.glob("*.lease")):
                return live_claims(self._folder, self._storage_time())
        return set()

    def close(self) -> None:
        """Release all claims, and clear away what dead workers left."""
        self._closed.set()
        for unit_id in list(self._held):
            self.release(unit_id)
        with suppress(OSError):
            leftovers = list(self._folder.iterdir())
            for path in leftovers:
                _wait_until_signed(path)
            now = self._storage_time() if leftovers else 0
            for path in leftovers:
                if not _is_live(path, now):
                    with suppress(OSError):
                        path.unlink()

    def _path(self, unit_id: str) -> Path:
        return self._folder / f"{_key(unit_id)}.lease"

    def _is_mine(self, path: Path) -> bool:
        holder = _read(path)
        return holder is not None and holder.token == self._me.token

    def _sign(self, unit_id: str) -> bool:
        """Make the lease, unless there is one."""
        try:
            return self._create_lease(unit_id)
        except FileNotFoundError:
            make_folder(self._folder)
            return self._create_lease(unit_id)

    def _create_lease(self, unit_id: str) -> bool:
        try:
            with self._path(unit_id).open("xb") as file:
                file.write(self._me.encoded())
        except FileExistsError:
            return False
        except PermissionError:  # sshfs says this of a name that another host has just taken
            self._storage_time()  # which fails too if the folder really is closed to us
            return False
        return True

    def _take_over(self, unit_id: str) -> bool:
        try:
            if not self._has_lapsed(unit_id):
                return False
            self._path(unit_id).unlink()
        except PermissionError:  # another user's lease must not hold up the work
            return True
        return self._sign(unit_id)

    def _has_lapsed(self, unit_id: str) -> bool:
        path = self._path(unit_id)
        holder, now = _read(path), time.monotonic()
        if holder and holder.has_died:
            return True
        if not path.stat().st_size and not _is_live(path, self._storage_time()):
            return True
        seconds = holder.seconds if holder else self.seconds
        last, still_seconds = self._sightings.get(unit_id), 0.0
        if last and last.holder == holder:
            # A long gap counts for little: the server may have stalled, and the holder with it.
            still_seconds = last.still_seconds + min(now - last.read_at, seconds / 2)
        self._sightings[unit_id] = _Sighting(holder, now, still_seconds)
        return still_seconds >= seconds

    def _keep_renewing(self) -> None:
        while not self._closed.wait(min(_HEARTBEAT_SECONDS, self.seconds / 4)):
            self._me = replace(self._me, beat=self._me.beat + 1)
            for unit_id in list(self._held):
                with self._lock, suppress(OSError):  # the next beat tries again
                    if unit_id in self._held:
                        self._renew(unit_id)

    def _renew(self, unit_id: str) -> None:
        """Renew a lease.

        A lease that was cleared away while this process was suspended is made again, but another's is left.
        """
        path = self._path(unit_id)
        if self._is_mine(path):
            with path.open("r+b") as file:
                file.write(self._me.encoded())
        else:
            self._sign(unit_id)

    def _storage_time(self) -> float:
        """Read the time that the storage gives to a file written now."""
        probe = self._folder / f".{secrets.token_hex(8)}.tmp"
        try:
            with probe.open("xb") as file:
                return os.fstat(file.fileno()).st_mtime
        finally:
            with suppress(OSError):
                probe.unlink()


def live_claims(folder: Path, now: float | None = None) -> set[str]:
    """Find the claims that were renewed lately. Without `now` that is by this host's clock, so only fit to report."""
    now = now or time.time()
    return {path.name.partition(".")[0] for path in folder.glob("*.lease") if _is_live(path, now)}


def possible_holder(lease: Path) -> str | None:
    """Name whoever may still act on a lease, however long ago it was renewed."""
    if holder := _read(lease):
        return None if holder.has_died else str(holder)
    return "another worker" if _is_live(lease, time.time()) else None


def is_claimed(unit_id: str, live: set[str]) -> bool:
    return _key(unit_id) in live


def long_wait(what: str, holder: Holder | None) -> str:
    """Explain a wait that has outlasted the lease."""
    if holder is None:
        return f"Still waiting for {what}, which another worker holds. If that worker is stuck, stop it."
    return (
        f"Still waiting for {what}, which {holder} holds. If that process is stuck, stop it; "
        f"this run takes over once it has been silent for {holder.seconds:g} s."
    )


def _key(unit_id: str) -> str:
    return digest(unit_id)[:20]


def _read(path: Path) -> Holder | None:
    """Return None for a lease that is absent, is not signed yet, or cannot be read."""
    try:
        return Holder(**json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _is_live(path: Path, now: float) -> bool:
    try:
        holder, status = _read(path), path.stat()
        age = now - status.st_mtime
        if holder:
            return age < holder.seconds and not holder.has_died
        if not status.st_size:
            return age < _SIGNING_SECONDS
        return age < older_folders.lease_seconds(path)
    except (OSError, ValueError):
        return False


def _wait_until_signed(path: Path) -> None:
    """Wait for a lease's signature.

    An empty lease is being signed, or its maker was killed just then. Only time tells which.
    """
    deadline = time.monotonic() + _SIGNING_SECONDS + 0.1
    with suppress(OSError):
        while not path.stat().st_size and time.monotonic() < deadline:
            time.sleep(0.02)


@cache
def _process_space() -> str:
    """Name the set of processes whose ids mean the same as ours. Containers on one host each have their own."""
    names = [socket.gethostname()]
    with suppress(OSError):
        names += [Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink())]
    return digest(names)[:16]
