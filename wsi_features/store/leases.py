"""What a lease says, and whether its holder lives.

A file's time is the server's on NFS and the writer's on Lustre, so it may be hours from ours. A lease whose time is
recent passes for live, which is wrong for no longer than a lease lasts. Any other is watched briefly, since a living
holder rewrites one of its leases every PULSE_SECONDS.
"""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from wsi_features.store.gone import exists, retry_if_stale
from wsi_features.store.identity import digest

PULSE_SECONDS = 1
_WATCH_SECONDS = 2.5
_POLL_SECONDS = 0.1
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
        return self.process_space == process_space()

    @property
    def has_died(self) -> bool:
        """Whether its process is known to be gone, which only its own host can tell."""
        if not self.is_on_this_host:
            return False
        try:
            os.kill(self.pid, 0)
            status = Path(f"/proc/{self.pid}/stat").read_text()
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        state = status.rpartition(")")[2].split()[0]  # it follows the program's name, which is in brackets
        return state == "Z"  # a zombie


@dataclass(frozen=True)
class Lease:
    """A lease as it was read. One without a holder is still being written, or is damaged."""

    path: Path
    holder: Holder | None
    is_empty: bool
    modified: float


_silent: set[Lease] = set()  # watched in vain, so that no command waits twice for one


def read_lease(path: Path) -> Lease | None:
    try:
        holder = read_holder(path)
        status = retry_if_stale(path.stat)
    except OSError:
        return None
    is_empty = holder is None and not status.st_size
    return Lease(path, holder, is_empty, status.st_mtime)


def read_holder(path: Path) -> Holder | None:
    """Return None for a lease that is absent, is still empty, or cannot be read."""
    try:
        return Holder(**json.loads(retry_if_stale(path.read_bytes)))
    except (OSError, ValueError, TypeError):
        return None


def live_and_dead(paths: Iterable[Path], now: float) -> tuple[list[Lease], list[Lease]]:
    """Sort leases into the live and the dead. `now` need not be right: a wrong one costs a few seconds."""
    leases = []
    for path in paths:
        lease = read_lease(path)
        if lease:
            leases.append(lease)
    old = [lease for lease in leases if not _is_recent(lease, now)]
    doubtful = [lease for lease in old if _may_live(lease)]
    silent = _watch(doubtful, leases)
    _silent.update(silent)
    renewed = {lease for lease in doubtful if lease not in silent and exists(lease.path)}
    dead = set(old) - renewed
    return [lease for lease in leases if lease not in dead], list(dead)


def _is_recent(lease: Lease, now: float) -> bool:
    if lease.holder is None:
        return False
    return abs(now - lease.modified) < lease.holder.seconds and not lease.holder.has_died


def _may_live(lease: Lease) -> bool:
    if lease in _silent:
        return False
    if lease.holder is None:
        return lease.is_empty
    return not lease.holder.has_died


def _watch(doubtful: list[Lease], leases: list[Lease]) -> list[Lease]:
    """Watch the doubtful leases briefly. Return those that stay unchanged, and whose holder renews no other lease."""
    deadline = time.monotonic() + _WATCH_SECONDS
    while doubtful and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        tokens = {_token(lease) for lease in doubtful}
        latest = {lease: read_lease(lease.path) for lease in leases if _token(lease) in tokens}
        beating = set()
        for old, new in latest.items():
            if new and new != old and _token(new) == _token(old):
                beating.add(_token(old))
        doubtful = [lease for lease in doubtful if latest[lease] == lease and _token(lease) not in beating]
    return doubtful


def _token(lease: Lease) -> str:
    """Identify a lease's holder. A lease that names none stands for itself."""
    return lease.holder.token if lease.holder else lease.path.name


@cache
def process_space() -> str:
    """Name the set of processes whose ids mean the same as ours. Containers on one host each have their own."""
    names = [socket.gethostname()]
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        namespace = Path("/proc/self/ns/pid").readlink()
        names += [boot_id, str(namespace)]
    return digest(names)[:16]
