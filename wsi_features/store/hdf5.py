"""Opening an HDF5 file to read it."""

import errno
import os
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

_HEAP_REACH = 32 << 10  # the texts of our files lie this close to either end


@contextmanager
def open_h5(path: Path) -> Iterator[Any]:
    """Open an HDF5 file. An OSError with an errno is the system's; any other error means that the file is damaged."""
    with path.open("rb", buffering=0) as raw:  # HDF5 would not say why it cannot open a file
        status = os.fstat(raw.fileno())
        for start in {0, max(0, status.st_size - _HEAP_REACH)}:
            _require_sound_heaps(os.pread(raw.fileno(), _HEAP_REACH, start))
    # Without locks, which some file systems lack. HDF5 refuses that for a file which the calling program has open
    # with locks, unless it comes through another driver.
    try:
        with h5py.File(path, "r", driver="stdio", locking=False) as file:
            yield file
    except (OSError, KeyError, RuntimeError) as error:
        # This driver gives no errno, so a file that was removed or replaced meanwhile would pass for a damaged one.
        if path.stat().st_ino != status.st_ino:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), str(path)) from error
        raise


def _require_sound_heaps(data: bytes) -> None:
    # HDF5 keeps texts in heaps, and loops for ever on one in which a wrong size leads it to an entry of no length.
    for heap in re.finditer(b"GCOL\x01...(.{8})", data, re.DOTALL):
        heap_bytes = int.from_bytes(heap[1], "little")
        end = min(heap.start() + heap_bytes, len(data))
        position = heap.end()
        while position + 16 <= end:
            number, size = struct.unpack_from("<H6xQ", data, position)
            padded_size = (size + 7) // 8 * 8
            # Entry 0 is the free space, whose size includes its header.
            step = 16 + padded_size if number else size
            step %= 2**64  # as it overflows in HDF5
            if not step:
                raise ValueError("its table of texts is damaged")
            position += step


def attributes_of(node: Any, names: Iterable[str]) -> dict[str, Any]:
    """Read the named attributes that exist.

    HDF5 crashes on reading a text whose type is damaged, so that is looked at first.
    """
    values = {}
    attributes = node.attrs
    for name in names:
        if not h5py.h5a.exists(node.id, name.encode()):
            continue
        stored = attributes.get_id(name)
        dtype = stored.dtype
        if dtype.kind not in "biufS" and not h5py.check_string_dtype(dtype):
            raise ValueError(f"its attribute {name} is neither a number nor a text")
        if dtype.kind in "iuf" and stored.shape == ():  # quicker than h5py's general way
            scalar = np.empty((), dtype)
            stored.read(scalar)
            values[name] = scalar[()]
        else:
            values[name] = attributes[name]
    return values
