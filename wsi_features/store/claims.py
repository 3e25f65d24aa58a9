"""Who is working on what. Claims only save duplicate work: results are right without them.

A claim is a small file, its lease, which the holder keeps rewriting. That needs only what NFS, Lustre and SMB all
give: creating a file exclusively, and reading what another host has written and closed. It needs no lock, link or
rename, and no two hosts need agree on the time.
"""

from __future__ import annotations

import math
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from wsi_features.store.files import make_folder, storing
from wsi_features.store.gone import matching, remove, retry_if_stale
from wsi_features.store.identity import digest
from wsi_features.store.leases import (
    PULSE_SECONDS,
    Holder,
    Lease,
    live_and_dead,
    process_space,
    read_holder,
    read_lease,
)

_HEARTBEAT_SECONDS = 10
_EMPTY_LEASE_SECONDS = 2


@dataclass(frozen=True)
class _Observation:
    """Another worker's lease, as it was last read."""

    holder: Holder | None
    read_at: float
    unchanged_seconds: float


class Claims:
    """Leases under `folder`. One lapses when its holder has died on this host, or has been silent for `seconds`."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self.seconds = seconds
        self._folder = folder
        self._me = Holder(socket.gethostname(), os.getpid(), process_space(), seconds, secrets.token_hex(8))
        self._observed: dict[str, _Observation] = {}
        self._held: list[str] = []  # the oldest first
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._heartbeat: threading.Thread | None = None

    def take(self, unit_id: str) -> bool:
        """Try to claim a unit, without waiting. Only repeated tries can show that another's lease has lapsed."""
        with self._lock, storing(self._folder):
            if self._closed.is_set() or unit_id in self._held:
                return False
            try:
                is_taken = retry_if_stale(self._acquire, unit_id)
            except FileNotFoundError:  # another worker has just removed the lease, or the whole folder
                return False
            if not is_taken:
                return False
            self._observed.pop(unit_id, None)
            self._held.append(unit_id)
            if self._heartbeat is None:
                self._heartbeat = threading.Thread(target=self._keep_renewing, name="claims", daemon=True)
                self._heartbeat.start()
            return True

    def holder(self, unit_id: str) -> Holder | None:
        """Return who had the claim when `take` last failed."""
        observation = self._observed.get(unit_id)
        return observation.holder if observation else None

    def has_outlasted_lease(self, began: float) -> bool:
        """Whether a wait that began at that monotonic time is so long that a dead holder's claim would have lapsed."""
        return time.monotonic() - began > 1.25 * self.seconds + 1

    def release(self, unit_id: str) -> None:
        with self._lock, suppress(OSError):
            if unit_id in self._held:
                self._held.remove(unit_id)
                if self._is_mine(self._path(unit_id)):
                    remove(self._path(unit_id))

    def live(self) -> set[str]:
        """List the live claims as `live_claims` does, and clear the dead away, so that nobody watches them again."""
        with suppress(OSError):
            return _keys(self._sweep("*.lease"))
        return set()

    def close(self) -> None:
        """Release all claims, and clear away what dead workers left."""
        self._closed.set()
        for unit_id in list(self._held):
            self.release(unit_id)
        with suppress(OSError):
            self._sweep("*")

    def _sweep(self, pattern: str) -> list[Lease]:
        """Remove the dead leases, and return the live."""
        paths = matching(self._folder, pattern)
        if not paths:
            return []
        live, dead = live_and_dead(paths, retry_if_stale(self._storage_time))
        for lease in dead:
            with suppress(OSError):
                if read_lease(lease.path) == lease:
                    remove(lease.path)
        return live

    def _path(self, unit_id: str) -> Path:
        return self._folder / f"{_key(unit_id)}.lease"

    def _is_mine(self, path: Path) -> bool:
        holder = read_holder(path)
        return holder is not None and holder.token == self._me.token

    def _acquire(self, unit_id: str) -> bool:
        return self._create_lease(unit_id) or self._take_over(unit_id)

    def _create_lease(self, unit_id: str) -> bool:
        """Make the lease and its folder. Return False if there is a lease already."""
        try:
            return self._write_if_absent(unit_id)
        except FileNotFoundError:
            make_folder(self._folder)
            return self._write_if_absent(unit_id)

    def _write_if_absent(self, unit_id: str) -> bool:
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
        return self._create_lease(unit_id)

    def _has_lapsed(self, unit_id: str) -> bool:
        path = self._path(unit_id)
        holder = read_holder(path)
        now = time.monotonic()
        if holder and (holder.has_died or holder.token == self._me.token):  # ours, if creating it seemed to fail
            return True
        seconds = holder.seconds if holder else self.seconds
        if not path.stat().st_size:  # it is being written, or its maker was killed just then
            seconds = min(seconds, _EMPTY_LEASE_SECONDS)
        last = self._observed.get(unit_id)
        unchanged_seconds = 0.0
        if last and last.holder == holder:
            # A long gap counts for little: the server may have stalled, and the holder with it.
            unchanged_seconds = last.unchanged_seconds + min(now - last.read_at, seconds / 2)
        self._observed[unit_id] = _Observation(holder, now, unchanged_seconds)
        return unchanged_seconds >= seconds

    def _keep_renewing(self) -> None:
        """Renew all leases now and then, and the oldest at every pulse, for whoever cannot trust the files' times."""
        interval = min(_HEARTBEAT_SECONDS, self.seconds / 4)
        pulses = math.ceil(interval / PULSE_SECONDS)
        while not self._closed.wait(interval / pulses):
            self._me = replace(self._me, beat=self._me.beat + 1)
            renews_all = self._me.beat % pulses == 0
            due = list(self._held) if renews_all else self._held[:1]
            for unit_id in due:
                with self._lock, suppress(OSError):  # the next beat tries again
                    if unit_id in self._held:
                        self._renew(unit_id)

    def _renew(self, unit_id: str) -> None:
        """Rewrite a lease. One that was cleared away while this process was suspended is made again."""
        path = self._path(unit_id)
        if self._is_mine(path):
            with path.open("r+b") as file:
                file.write(self._me.encoded())
        else:
            self._create_lease(unit_id)  # which leaves another worker's lease alone

    def _storage_time(self) -> float:
        """Read the time that the storage gives to a file written now."""
        probe = self._folder / f".{secrets.token_hex(8)}.tmp"
        try:
            with probe.open("xb") as file:
                return os.fstat(file.fileno()).st_mtime
        finally:
            with suppress(OSError):
                remove(probe)


def live_claims(folder: Path) -> set[str]:
    """Find the claims that are being renewed, without writing anything."""
    live, _ = live_and_dead(matching(folder, "*.lease"), time.time())
    return _keys(live)


def possible_holder(lease: Path) -> str | None:
    """Name whoever may still act on a lease, however long ago it was renewed."""
    holder = read_holder(lease)
    if holder and holder.has_died:
        return None
    if holder:
        return str(holder)
    live, _ = live_and_dead([lease], time.time())
    return "another worker" if live else None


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


def _keys(leases: list[Lease]) -> set[str]:
    return {lease.path.stem for lease in leases}
