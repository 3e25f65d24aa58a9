"""Opening an HDF5 file to read it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py


@contextmanager
def open_h5(path: Path) -> Iterator[Any]:
    """An OSError with an errno is the system's; any other error means that the file is damaged."""
    path.open("rb").close()  # HDF5 would not say why it cannot
    # Without locks, which some file systems lack. HDF5 refuses that for a file which the calling program has open
    # with locks, unless it comes through another driver.
    with h5py.File(path, "r", driver="stdio", locking=False) as file:
        yield file
