"""Copies of slow files on a local disk, within a size cap."""

import os
import shutil
import socket
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from wsi_features.base import liveness
from wsi_features.base.errors import RemoteError, RunError, brief
from wsi_features.base.remote.address import Address, Location
from wsi_features.store.identity import fingerprint

_COPY_BYTES = 8 << 20


class Scratch:
    """This process's folder of copies under `root`. The folders that dead processes left there are removed."""

    def __init__(self, root: Path, capacity: int) -> None:
        prefix = f"wsi-features-{socket.gethostname()}-"
        try:
            root.mkdir(parents=True, exist_ok=True)
            for folder in root.glob(f"{prefix}*"):
                pid = folder.name.removeprefix(prefix).partition("-")[0]
                if not _may_be_running(pid):
                    shutil.rmtree(folder, ignore_errors=True)
            self.folder = Path(tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-", dir=root))
        except OSError as error:
            raise RunError(
                f"Cannot use {root} as scratch: {brief(error)}.", "Give --scratch a writable folder."
            ) from error
        self.capacity = capacity
        self._used: dict[str, int] = {}
        self._changed = threading.Condition()
        self._closed = False

    def copy(self, key: str, files: Sequence[Location]) -> Path:
        """Wait for room, copy the files as they lie around the first, and return its copy. Raises OSError."""
        size = sum(file.stat().st_size for file in files)
        if size > self.capacity:
            raise OSError("larger than the cap")
        with self._changed:
            self._changed.wait_for(lambda: self._closed or sum(self._used.values()) + size <= self.capacity)
            self._used[key] = size
        try:
            for file in files:
                self._copy_file(file, self.folder / key / file.relative_to(files[0].parent))  # type: ignore[arg-type]
        except (OSError, RemoteError):
            self.release(key)
            raise
        return self.folder / key / files[0].name

    def release(self, key: str) -> None:
        shutil.rmtree(self.folder / key, ignore_errors=True)
        with self._changed:
            self._used.pop(key, None)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _copy_file(self, source: Location, copy: Path) -> None:
        with self._changed:
            if self._closed:
                raise OSError("the run is stopping")
            copy.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, Address):
            source.download(copy)
            source.remembered("fingerprint", lambda: fingerprint(copy))
            return
        with source.open("rb") as reader, copy.open("wb") as writer:
            while block := reader.read(_COPY_BYTES):
                writer.write(block)
                liveness.working.set()


def _may_be_running(pid: str) -> bool:
    try:
        os.kill(int(pid), 0)
    except (OSError, ValueError) as error:
        return not isinstance(error, ProcessLookupError)
    return True
