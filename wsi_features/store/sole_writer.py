"""Claiming a whole folder of results, so that two runs cannot mix theirs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from wsi_features.base.errors import RunError
from wsi_features.store.claims import Claims
from wsi_features.store.files import storing
from wsi_features.store.gone import exists

_LEASE_SECONDS = 30
_POLL_SECONDS = 0.2
_UNIT = "the whole folder"


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Hold the folder, or refuse if another run does. A folder that was made only for the claim is removed again."""
    leases = folder / ".work" / "writer"
    with storing(folder):
        made = [path for path in (leases, *leases.parents) if not exists(path)]
    claims = Claims(leases, _LEASE_SECONDS)
    try:
        _take(claims, folder)
        yield
    finally:
        claims.close()
        with suppress(OSError):
            for path in dict.fromkeys([leases, *made]):
                path.rmdir()


def _take(claims: Claims, folder: Path) -> None:
    """Take the claim. Of a holder on another host, only time tells whether it is alive."""
    began = time.monotonic()
    first_seen = None
    while not claims.take(_UNIT):
        holder = claims.holder(_UNIT)
        first_seen = first_seen or holder
        is_alive = holder is not None and (holder.is_on_this_host or holder != first_seen)
        if is_alive or claims.has_outlasted_lease(began):
            raise RunError(
                f"{folder} is being written by {holder or 'another run'}.",
                "Wait until that run has ended, or give this one another folder.",
            )
        time.sleep(_POLL_SECONDS)
