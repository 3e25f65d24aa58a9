"""Torch files that say what they were made from, in the comment of their zip archive, which torch.load ignores."""

import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any

from wsi_features.store.files import publish
from wsi_features.store.gone import retry_if_stale

_MARK = b"wsi-features "
_TAIL_BYTES = 512


def save_stamped(path: Path, content: object, stamp: dict[str, Any], staging: Path) -> None:
    import torch

    comment = _MARK + json.dumps(stamp).encode()
    archive = io.BytesIO()
    torch.save(content, archive)
    archive.seek(-2, os.SEEK_END)  # a zip archive ends with the length of its comment
    archive.write(len(comment).to_bytes(2, "little") + comment)
    publish(path, lambda file: file.write(archive.getbuffer()), staging)


def read_stamp(path: Path) -> dict[str, Any] | None:
    """Read a file's stamp, or return None if the file is absent, cut short or not ours."""
    try:
        tail = retry_if_stale(_tail, path)
        _, mark, comment = tail.rpartition(_MARK)
        stamp = json.loads(comment) if mark else None
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    if isinstance(stamp, dict) and stamp.keys() >= {"recipe", "origin", "redo"}:
        return stamp
    return None


def _first_bytes(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        return file.read(2)


def _tail(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        return os.pread(file.fileno(), _TAIL_BYTES, max(0, size - _TAIL_BYTES))


def is_foreign(path: Path) -> bool:
    """Whether a file lies there that we did not write. One of ours that is cut short still begins as a zip archive."""
    try:
        start = retry_if_stale(_first_bytes, path)
        has_mark = _MARK in retry_if_stale(_tail, path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    if has_mark:
        return False
    could_be_ours = not start.strip(b"PK\0")  # a zip archive's first letters, or zeros, or nothing
    return not could_be_ours or zipfile.is_zipfile(path)
