"""Files that are whole or absent."""

import errno
import io
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from wsi_features.base.errors import RunError, brief
from wsi_features.store.gone import is_gone, remove, retry_if_stale

_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_UNWRITABLE = {errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST, errno.EISDIR}
_RETRIES = 3

T = TypeVar("T")


@contextmanager
def storing(path: Path) -> Iterator[None]:
    """Stop the run on a fault of the output's storage, since every later slide would meet it too."""
    try:
        yield
    except OSError as error:
        if error.errno in _FULL:
            remedy = "Free some space or raise the quota, then run the same command again; saved work is kept."
        elif error.errno in _UNWRITABLE:
            remedy = "Make the folder writable, or choose another --out."
        elif error.errno == errno.EXDEV:
            remedy = "Keep the whole output folder, with its .work, on one file system."
        else:
            raise
        raise RunError(f"Cannot write {path}: {brief(error)}.", remedy) from error


def publish(path: Path, write: Callable[[BinaryIO], T], staging: Path | None = None, *, replace: bool = True) -> T:
    """Write a file under a temporary name in `staging`, and give it its real name once it is safely on disk.

    Without `replace`, the first of several writers wins and the others' files are dropped.
    """
    staging = staging or path.parent
    with storing(path):
        for tries in range(_RETRIES):
            with suppress(FileNotFoundError):  # another worker has tidied the file or the staging folder away
                return retry_if_stale(_publish, path, write, staging, replace)
            time.sleep(2 * tries)  # this host's cache may still show that folder
        return _publish(path, write, staging, replace)


class _Temporary(io.BufferedRandom):
    """A file that keeps its first error, since h5py drops the cause of a write that fails on closing."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        return self._keeping_error(super().write, data)

    def seek(self, *where: int) -> int:
        return self._keeping_error(super().seek, *where)

    def truncate(self, size: int | None = None) -> int:
        return self._keeping_error(super().truncate, size)

    def flush(self) -> None:
        self._keeping_error(super().flush)

    def _keeping_error(self, method: Callable[..., T], *arguments: Any) -> T:
        try:
            return method(*arguments)
        except OSError as error:
            self.error = self.error or error
            raise


def _publish(path: Path, write: Callable[[BinaryIO], T], staging: Path, replace: bool) -> T:
    # Not mkstemp: its mode 0600 would survive the rename and lock colleagues out.
    temporary = staging / f".{secrets.token_hex(8)}.tmp"
    make_folder(staging)
    make_folder(path.parent)
    try:
        with _Temporary(temporary.open("x+b", buffering=0)) as file:
            try:
                result = write(file)
            finally:
                if file.error:
                    raise file.error
            file.flush()
            os.fsync(file.fileno())
        if replace:
            temporary.replace(path)
        else:
            _link_if_absent(temporary, path)
    finally:
        with suppress(OSError):
            remove(temporary)
    return result


def make_folder(folder: Path) -> None:
    """Make the folder and its parents, while other hosts may be making them too."""
    for tries_left in reversed(range(len(folder.parts) + _RETRIES)):
        try:
            with suppress(FileExistsError):
                retry_if_stale(folder.mkdir, parents=True)
            return
        except PermissionError:  # sshfs says this of a folder that another host has just made
            if not tries_left:
                raise


def keep_private(folder: Path) -> None:
    """Close a folder and its files to all but their owner, if it exists and is still open."""
    with suppress(OSError):
        if folder.stat().st_mode & 0o077:
            for path in folder.iterdir():
                with suppress(OSError):
                    path.chmod(0o600)
            folder.chmod(0o700)


def publish_private(path: Path, content: bytes) -> None:
    """Write a file that only its owner can read, in a folder that only she can list."""

    def write(file: BinaryIO) -> None:
        with suppress(OSError):  # some file systems have no modes
            os.fchmod(file.fileno(), 0o600)
        file.write(content)

    with storing(path):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    keep_private(path.parent)
    publish(path, write)


def _link_if_absent(temporary: Path, path: Path) -> None:
    try:
        os.link(temporary, path)
    except FileExistsError:
        pass
    except OSError as error:  # SMB, exFAT and object-store mounts have no hard links
        if is_gone(error):
            raise
        if not path.exists():
            temporary.replace(path)


def write_text(path: Path, text: str, staging: Path | None = None) -> None:
    publish(path, lambda file: file.write(text.encode(errors="replace")), staging)


def write_json(path: Path, value: Any, staging: Path | None = None) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n", staging)


def update_json(path: Path, value: Any, staging: Path) -> bool:
    """Write the value unless the file holds it already, and say whether it was written."""
    if json.dumps(read_json(path)) == json.dumps(value):  # the order of an index counts
        return False
    write_json(path, value, staging)
    return True


def read_json(path: Path) -> Any:
    """Return the file's value, or None if it is absent or is not JSON."""
    try:
        return json.loads(retry_if_stale(path.read_bytes))
    except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        return None


def refresh(*folders: Path) -> None:
    """Make this host notice the files that others have added to these folders.

    NFS remembers for up to a minute that a name was missing, unless its folder is read again.
    """
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            next(entries, None)
