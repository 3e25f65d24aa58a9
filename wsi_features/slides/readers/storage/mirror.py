"""A slide at an address, read by ranges.

Tiles go from the network to our decoder. OpenSlide needs a path, so it gets a sparse local copy, the mirror, with
the headers and the few tiles that it is asked for. So a slide has the same pixels at an address as on a disk.
"""

import io
import os
import tempfile
import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from wsi_features.base.errors import RemoteError
from wsi_features.base.remote.address import Address, Location
from wsi_features.base.remote.lookahead import Lookahead
from wsi_features.slides.readers.storage.slide_file import OpenFiles, Range, SlideFile
from wsi_features.store.scratch import Scratch

_BLOCK = 32 << 10
_REQUEST_BYTES = 2 << 20
_SORTED_BYTES = 8 << 20  # tiles need not be stored in the order of their use
_MOST_WASTE = 0.2  # the share of unwanted bytes that may be fetched to join two requests


class Mirror(OpenFiles):
    """The open files of a slide at an address, each with a sparse copy in a scratch folder."""

    def __init__(self, address: Address) -> None:
        super().__init__()
        self._address = address
        self._scratch = Scratch(address.access.scratch or Path(tempfile.gettempdir()), address.access.scratch_bytes)
        self._used = 0
        self.failure: RemoteError | None = None

    def copy_whole(self, files: Sequence[Location]) -> Path:
        self.reserve(sum(file.stat().st_size for file in files))
        return self._scratch.copy("whole", files)

    def reserve(self, nbytes: int) -> None:
        self._used += nbytes
        if self._used > self._scratch.capacity:
            raise RemoteError(
                f"{self._address} can be read only from a copy, which needs {self._used / 1e9:,.3g} GB or more.",
                f"Raise --scratch-gb, of which this worker has {self._scratch.capacity / 1e9:,.3g}.",
            )

    def require_sound(self) -> None:
        if self.failure:
            raise RemoteError(self.failure.cause, self.failure.remedy)

    def close(self) -> None:
        super().close()
        self._scratch.close()

    def _open(self, path: Location) -> SlideFile:
        if isinstance(path, Path):
            return SlideFile(path)
        local = self._scratch.folder / path.name
        with local.open("wb") as file:
            file.truncate(path.stat().st_size)
        return _RemoteFile(path, local, self)


class _RemoteFile(SlideFile):
    is_remote = True

    def __init__(self, address: Address, local: Path, mirror: Mirror) -> None:
        super().__init__(local)
        self.path = address
        self._address = address
        self._mirror = mirror
        self._held = bytearray(-(-self.size // _BLOCK))  # 1 for each block that the copy has
        self._holding = threading.Lock()
        self._last_miss = range(0)
        self._plan: _Plan | None = None

    def stream(self) -> BinaryIO:
        return _Stream(self)  # type: ignore[return-value]

    def read(self, offset: int, count: int) -> bytes:
        if 0 <= offset <= offset + count <= self.size and self._lacks(offset, count):
            data = self._plan.read(offset, count) if self._plan else None
            if data is not None:
                return data
            first = offset // _BLOCK
            # A parser that walks through the file gets more with each request.
            is_walking = 0 <= first - self._last_miss.stop < 8
            blocks = min(2 * len(self._last_miss), _SORTED_BYTES // _BLOCK) if is_walking else 1
            self._last_miss = range(first, first + max(blocks, 1))
            self.hold([(offset, max(count, (blocks - 1) * _BLOCK))])
        return super().read(offset, count)

    def expect(self, ranges: Sequence[Range]) -> None:
        if self._plan:
            self._plan.close()
        wanted = [
            (offset, count) for offset, count in ranges if offset + count <= self.size and self._lacks(offset, count)
        ]
        self._plan = _Plan(self._address, wanted)

    def hold(self, ranges: Sequence[Range]) -> None:
        with self._holding:
            self._mirror.require_sound()
            missing: set[int] = set()
            for offset, count in ranges:
                missing.update(block for block in self._blocks(offset, count) if not self._held[block])
            try:
                self._fetch(sorted(missing))
            except RemoteError as error:
                self._mirror.failure = error
                raise
            except OSError as error:
                self._mirror.failure = RemoteError(f"Cannot write {self.local}: {error.strerror}.", "Change --scratch.")
                raise self._mirror.failure from error

    def close(self) -> None:
        if self._plan:
            self._plan.close()
        super().close()

    def _blocks(self, offset: int, count: int) -> range:
        return range(max(offset, 0) // _BLOCK, -(-min(offset + count, self.size) // _BLOCK))

    def _lacks(self, offset: int, count: int) -> bool:
        blocks = self._blocks(offset, count)
        return self._held.find(0, blocks.start, blocks.stop) >= 0

    def _fetch(self, blocks: list[int]) -> None:
        pieces = [(block * _BLOCK, min(_BLOCK, self.size - block * _BLOCK)) for block in blocks]
        self._mirror.reserve(sum(count for _, count in pieces))
        requests = list(_joined(pieces, 0))
        for first in range(0, len(requests), 16):
            batch = requests[first : first + 16]
            with self.local.open("r+b") as file:
                for (offset, _), data in zip(batch, self._address.read_ranges(batch), strict=True):
                    file.seek(offset)
                    file.write(data)
        for block in blocks:
            self._held[block] = 1


class _Plan:
    """The requests that fetch some ranges, each shortly before it is needed."""

    def __init__(self, address: Address, ranges: Sequence[Range]) -> None:
        self._requests: list[Range] = []
        for stage in _stages(ranges):
            self._requests += _joined(sorted(stage), _MOST_WASTE)
        self._by_offset = sorted(range(len(self._requests)), key=lambda number: self._requests[number])
        self._offsets = [self._requests[number][0] for number in self._by_offset]
        sizes = [count for _, count in self._requests]
        self._ahead = Lookahead(lambda number: address.read(*self._requests[number]), sizes)
        self.close = self._ahead.close

    def read(self, offset: int, count: int) -> bytes | None:
        after = bisect_right(self._offsets, offset)
        for number in reversed(self._by_offset[max(0, after - 4) : after]):  # a gap of one may hold another
            start, length = self._requests[number]
            if offset + count <= start + length:
                return self._ahead.get(number)[offset - start : offset - start + count]
        return None


def _stages(ranges: Sequence[Range]) -> Iterator[list[Range]]:
    """Cut the ranges, in their order, into groups that are each fetched in the file's order."""
    stage: list[Range] = []
    total = 0
    for offset, count in ranges:
        stage.append((offset, count))
        total += count
        if total >= _SORTED_BYTES:
            yield stage
            stage = []
            total = 0
    yield stage


def _joined(ranges: Sequence[Range], most_waste: float) -> Iterator[Range]:
    """Join ascending ranges into fewer requests."""
    start = 0
    end = 0
    wanted = 0  # the bytes from start to end that some range asks for
    for offset, count in ranges:
        length = max(end, offset + count) - start
        if wanted and (length > _REQUEST_BYTES or length > (1 + most_waste) * (wanted + count)):
            yield start, end - start
            wanted = 0
        if not wanted:
            start = offset
            end = offset
        stop = offset + count
        wanted += stop - max(offset, min(end, stop))
        end = max(end, stop)
    if wanted:
        yield start, end - start


class _Stream(io.RawIOBase):
    def __init__(self, file: _RemoteFile) -> None:
        self._file = file
        self._position = 0
        self.name = file.path.name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        count = max(0, min(len(target), self._file.size - self._position))
        if count:
            target[:count] = self._file.read(self._position, count)
        self._position += count
        return count
