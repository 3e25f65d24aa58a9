"""Runs that share an output folder agree on its settings one at a time."""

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


class Stopped(Exception):
    """A signal came while waiting for a turn."""


class Presence:
    """A Presence shows later runs that this one uses the folder, even before it has written anything there."""

    def __init__(self, out: OutputFolder, lease_seconds: float, warn: Callable[[str], None]) -> None:
        self._out = out
        self._warn = warn
        self._runs = out.work / "runs"
        self._claims = Claims(self._runs, lease_seconds)

    @contextmanager
    def settings_lock(self, stop: threading.Event) -> Iterator[bool]:
        """Take a turn, during which no other run records its list, grid or recipe.

        Yields whether others are at work.
        """
        self._out.create()
        with closing(Claims(self._out.work / "turn", self._claims.seconds)) as turns:
            began, has_warned = time.monotonic(), False
            while not turns.take(_SETTINGS):
                if stop.wait(_POLL_SECONDS):
                    raise Stopped
                if not has_warned and turns.has_outlasted_lease(began):
                    self._warn(long_wait(f"the settings of {self._out.root}", turns.holder(_SETTINGS)))
                    has_warned = True
            root = self._out.root
            refresh(root, self._runs, *matching(root, "*/"))
            yield bool(self._claims.live())
            for _ in range(TRIES):  # a lease can go stale while it is signed
                if self._claims.take(secrets.token_hex(8)):
                    break

    def close(self) -> None:
        self._claims.close()
