"""Runs that share an output folder agree on its settings one at a time."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

from wsi_features.store.claims import Claims, live_claims
from wsi_features.store.files import refresh
from wsi_features.store.folder import OutputFolder

_TURN_SECONDS = 90  # the same for all, since leases of different lengths do not exclude each other
_POLL_SECONDS = 0.05


class Stopped(Exception):
    """A signal came while waiting for a turn."""


class Presence:
    """Shows later runs that this one uses the folder, even before it has written anything there."""

    def __init__(self, out: OutputFolder, lease_seconds: float) -> None:
        self._out = out
        self._runs = out.work / "runs"
        self._claims = Claims(self._runs, lease_seconds)

    @contextmanager
    def turn(self, stop: threading.Event) -> Iterator[bool]:
        """Inside, no other run records its list, grid or recipe. Gives whether others are at work."""
        self._out.create()
        with closing(Claims(self._out.work / "turn", _TURN_SECONDS)) as turns:
            while not turns.take("settings"):
                if stop.wait(_POLL_SECONDS):
                    raise Stopped
            root = self._out.root
            refresh(root, self._runs, *(path for path in root.iterdir() if path.is_dir()))
            yield bool(live_claims(self._runs))
            self._claims.take(secrets.token_hex(8))

    def close(self) -> None:
        self._claims.close()
