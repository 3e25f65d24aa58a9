"""Files that another host has removed or replaced.

A local disk says ENOENT of a name that is gone, and lets an open file be used to the end. NFS says ESTALE, on any call,
of a file that is gone or whose name now leads to another. Only asking again by name tells which.
"""

import errno
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import ParamSpec, TypeVar

from wsi_features.base.errors import UnitError

TRIES = 4

P = ParamSpec("P")
T = TypeVar("T")


class LostWork(UnitError):
    """Saved work has gone while it was still needed, so it must be done again."""


def is_stale(error: BaseException | None) -> bool:
    """Whether ESTALE led to this error, which a library or we may have put in other words since."""
    while error is not None:
        if isinstance(error, OSError) and error.errno == errno.ESTALE:
            return True
        if f"errno = {errno.ESTALE}," in str(error):  # HDF5's words, which h5py raises under several types
            return True
        error = error.__context__
    return False


def is_gone(error: BaseException) -> bool:
    return isinstance(error, FileNotFoundError | LostWork) or is_stale(error)


def retry_if_stale(step: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
    """Call a function that opens its files by name, and call it again if one of them goes stale.

    A file that is still stale after the last try counts as not found.
    """
    tries_left = TRIES
    while True:
        try:
            return step(*arguments, **keywords)
        except Exception as error:
            tries_left -= 1
            if not is_stale(error):
                raise
            if tries_left:
                continue
            if isinstance(error, OSError):
                raise FileNotFoundError(errno.ENOENT, error.strerror, error.filename) from error
            raise


def exists(path: Path) -> bool:
    """Whether a file exists, though another host may be removing it just now."""
    try:
        return retry_if_stale(path.exists)
    except FileNotFoundError:
        return False


def remove(path: Path) -> None:
    """Remove a file, unless it is gone already."""
    try:
        retry_if_stale(path.unlink)
    except FileNotFoundError:
        return


def matching(folder: Path, pattern: str) -> list[Path]:
    """List what matches in a folder that may be gone."""
    try:
        return retry_if_stale(lambda: list(folder.glob(pattern)))
    except FileNotFoundError:
        return []


def clear_away(folder: Path) -> None:
    """Remove what can be removed of a folder, which another host may be removing too."""
    with suppress(OSError):  # rmtree lets the error of an fstat through, even when it is told to ignore errors
        retry_if_stale(shutil.rmtree, folder, ignore_errors=True)
