"""An open file from which many threads read ranges."""

import os
from pathlib import Path


class SlideFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.stream = path.open("rb")  # for a parser, on one thread
        self._descriptor = self.stream.fileno()
        self.size = os.fstat(self._descriptor).st_size

    def read(self, offset: int, count: int) -> bytes:
        if (
            0 <= offset <= offset + count <= self.size
            and len(data := os.pread(self._descriptor, count, offset)) == count
        ):
            return data
        raise ValueError("the file is cut short")

    def close(self) -> None:
        self.size = -1  # the descriptor's number may soon be another file's
        self.stream.close()
