"""A slide's open files, from which many threads read ranges."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import tifffile

from wsi_features.base.remote.address import Location

Range = tuple[int, int]  # an offset, and a number of bytes


class SlideFile:
    """One of a slide's files, read by byte ranges. `local` is the path that a library can open."""

    is_remote = False

    def __init__(self, local: Path) -> None:
        self.path: Location = local
        self.local = local
        self._file = local.open("rb")
        self._descriptor = self._file.fileno()
        self.size = os.fstat(self._descriptor).st_size

    def stream(self) -> BinaryIO:
        """Open a stream from the file's start, for one parser at a time."""
        self._file.seek(0)
        return self._file

    @cached_property
    def tiff(self) -> tifffile.TiffFile:
        """The file as a TIFF, for one thread at a time. Each page is parsed once, which takes a millisecond."""
        tiff = tifffile.TiffFile(self.stream())
        tiff.pages.cache = True
        return tiff

    def read(self, offset: int, count: int) -> bytes:
        if 0 <= offset <= offset + count <= self.size:
            data = os.pread(self._descriptor, count, offset)
            if len(data) == count:
                return data
        raise ValueError("the file is cut short")

    def expect(self, ranges: Sequence[Range]) -> None:
        """Take note that these ranges will be read, in about this order."""

    def hold(self, ranges: Sequence[Range]) -> None:
        """Make sure that the file at `local` has the bytes of these ranges."""

    def close(self) -> None:
        self.size = -1  # the descriptor's number may soon be another file's
        self._file.close()


class OpenFiles:
    """The files of one slide on a disk, each opened once."""

    def __init__(self) -> None:
        self._files: dict[Location, SlideFile] = {}

    def get(self, path: Location) -> SlideFile:
        if path not in self._files:
            self._files[path] = self._open(path)
        return self._files[path]

    def hold_everything(self) -> None:
        for file in list(self._files.values()):
            file.hold([(0, file.size)])

    def require_sound(self) -> None:
        """Raise any network error that a parser has swallowed, since it has then seen only a part of the file."""

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _open(self, path: Location) -> SlideFile:
        assert isinstance(path, Path)
        return SlideFile(path)
