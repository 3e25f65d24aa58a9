"""How runs that share an output folder see each other, and take turns to record its settings."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from wsi_features.store.claims import Claims, long_wait
from wsi_features.store.files import refresh
from wsi_features.store.folder import OutputFolder
from wsi_features.store.gone import TRIES, matching

_POLL_SECONDS = 0.05
_SETTINGS = "settings"


class StoppedWaiting(Exception):
    """A signal came while waiting for the settings lock."""


class Presence:
    """A run's mark in an output folder, by which later runs see it even before it has written anything there."""

    def __init__(self, out: OutputFolder, lease_seconds: float, warn: Callable[[str], None]) -> None:
        self._out = out
        self._warn = warn
        self._runs = out.work / "runs"
        self._claims = Claims(self._runs, lease_seconds)

    @contextmanager
    def settings_lock(self, stop: threading.Event) -> Iterator[bool]:
        """Keep every other run from recording its list, grid or recipe meanwhile.

        Yields whether other runs are at work. From the end of the block, this one counts as being at work.
        """
        self._out.create()
        with closing(Claims(self._out.work / "turn", self._claims.seconds)) as lock:
            self._wait_for(lock, stop)
            root = self._out.root
            refresh(root, self._runs, *matching(root, "*/"))
            yield bool(self._claims.live())
            for _ in range(TRIES):  # a lease can go stale while it is written
                if self._claims.take(secrets.token_hex(8)):
                    break

    def close(self) -> None:
        self._claims.close()

    def _wait_for(self, lock: Claims, stop: threading.Event) -> None:
        began = time.monotonic()
        has_warned = False
        while not lock.take(_SETTINGS):
            if stop.wait(_POLL_SECONDS):
                raise StoppedWaiting
            if not has_warned and lock.has_outlasted_lease(began):
                self._warn(long_wait(f"the settings of {self._out.root}", lock.holder(_SETTINGS)))
                has_warned = True
