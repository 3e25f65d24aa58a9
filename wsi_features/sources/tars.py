"""A WebDataset tar: where its samples lie, and copying it with members added."""

import gzip
import os
import tarfile
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

from wsi_features import liveness
from wsi_features.errors import UnitError, brief

_BLOCK_BYTES = 4 << 20


@dataclass(frozen=True, slots=True)
class Member:
    key: str
    extension: str
    offset: int
    size: int
    mtime: int

    @property
    def end(self) -> int:
        return self.offset + self.size + -self.size % tarfile.BLOCKSIZE


def _key_and_extension(name: str) -> tuple[str, str] | None:
    """The key ends at the base name's first dot. Hidden files and those under `__meta__` belong to no sample."""
    folder, slash, base = name.rpartition("/")
    stem, dot, extension = base.partition(".")
    top = name.partition("/")[0]
    is_metadata = top.startswith("__") and top.endswith("__")
    return (folder + slash + stem, extension) if stem and dot and not is_metadata else None


class Tar:
    """Read by position, from any thread. One that is gzipped is first unpacked into a nameless file in `scratch`."""

    def __init__(self, path: Path, scratch: Path) -> None:
        self._path = path
        self._file: BinaryIO = path.open("rb")
        self._gzipped = os.pread(self._file.fileno(), 2, 0) == b"\x1f\x8b"
        if self._gzipped:
            with self._file:
                self._file = self._unpacked(scratch)
        self._end = 0

    def samples(self) -> Iterator[list[Member]]:
        return (list(members) for _, members in groupby(self._members(), lambda member: member.key))

    def read(self, member: Member) -> bytes:
        return b"".join(self._blocks(member.offset, member.offset + member.size))

    def copy(self, file: BinaryIO, additions: Iterable[tuple[Member, str, bytes]]) -> None:
        """Each addition is the member that it follows, its extension and its content. Call `samples` first."""
        with ExitStack() as stack:
            out = stack.enter_context(gzip.GzipFile("", "wb", 1, file, mtime=0)) if self._gzipped else file
            position = 0
            for member, extension, content in additions:
                out.writelines(self._blocks(position, member.end))
                position = member.end
                header = tarfile.TarInfo(f"{member.key}.{extension}")
                header.size, header.mtime = len(content), member.mtime
                out.write(header.tobuf() + content + bytes(-len(content) % tarfile.BLOCKSIZE))
            out.writelines(self._blocks(position, self._end))
            out.write(bytes(2 * tarfile.BLOCKSIZE))
            out.write(bytes(-out.tell() % tarfile.RECORDSIZE))

    def close(self) -> None:
        self._file.close()

    def _members(self) -> Iterator[Member]:
        try:
            self._file.seek(0)
            archive = tarfile.TarFile(fileobj=self._file)
            while entry := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
                liveness.working.set()
                if entry.isreg() and (name := _key_and_extension(entry.name)):
                    yield Member(*name, entry.offset_data, entry.size, int(entry.mtime))
        except tarfile.TarError as error:
            raise self._damaged(brief(error)) from error
        # tarfile takes a damaged header, or the end of a file that is cut short, for the end of the archive.
        self._end, size = archive.offset, os.fstat(self._file.fileno()).st_size
        if size < self._end + tarfile.BLOCKSIZE:
            raise self._damaged("it is cut short")
        if any(block.strip(b"\0") for block in self._blocks(self._end, size)):
            raise self._damaged(f"what follows byte {self._end:,} is not a member")

    def _blocks(self, start: int, stop: int) -> Iterator[bytes]:
        while start < stop:
            if not (block := os.pread(self._file.fileno(), min(_BLOCK_BYTES, stop - start), start)):
                raise self._damaged("it is cut short")
            start += len(block)
            liveness.working.set()
            yield block

    def _unpacked(self, scratch: Path) -> BinaryIO:
        with ExitStack() as cleanup:
            plain = cleanup.enter_context(tempfile.TemporaryFile(dir=scratch))
            try:
                with gzip.GzipFile(fileobj=self._file) as packed:
                    while block := packed.read(_BLOCK_BYTES):
                        plain.write(block)
                        liveness.working.set()
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise self._damaged(brief(error)) from error
            plain.flush()
            cleanup.pop_all()
        return plain

    def _damaged(self, why: str) -> UnitError:
        return UnitError(f"{self._path} is damaged, or is not a tar file: {why}.", "Copy it again.")
