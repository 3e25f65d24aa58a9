"""A WebDataset tar: where its samples lie, and copying it with members added."""

import gzip
import hashlib
import os
import tarfile
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

from wsi_features.base import liveness
from wsi_features.base.errors import UnitError, brief, parsing

_BLOCK_BYTES = 4 << 20
_COPY_AGAIN = "Copy it again."


@dataclass(frozen=True, slots=True)
class Member:
    """One file of a tar. Members that follow each other with the same key are a sample."""

    key: str
    extension: str
    offset: int
    size: int
    mtime: int
    end: int  # where the next header begins
    pieces: tuple[tuple[int, int], ...] | None = None  # of a sparse file: where each stored stretch goes, and its size


def _key_and_extension(name: str) -> tuple[str, str] | None:
    """Split a member's name into its sample's key and its extension, or return None if it is of no sample.

    The key ends at the base name's first dot. Hidden files and those under `__meta__` belong to no sample.
    """
    folder, slash, base = name.rpartition("/")
    stem, dot, extension = base.partition(".")
    top = name.partition("/")[0]
    is_metadata = top.startswith("__") and top.endswith("__")
    if not stem or not dot or is_metadata:
        return None
    return folder + slash + stem, extension


def _checked_member(entry: tarfile.TarInfo, end: int, file_size: int) -> Member | None:
    """Return the member that a header describes, or None if it is of no sample. Raises ValueError if it is damaged."""
    stretches: Any = entry.sparse
    pieces = None
    stored_size = entry.size
    if stretches is not None:
        pieces = tuple((start, length) for start, length in stretches if length)
        stored_size = sum(length for _, length in pieces)
    has_negative_piece = any(min(piece) < 0 for piece in pieces or ())
    if entry.size < 0 or end <= entry.offset or has_negative_piece:
        raise ValueError(f"the member at byte {entry.offset:,} has a negative size")
    if not entry.isreg():
        return None
    if entry.offset_data + stored_size > min(end, file_size):
        raise ValueError("it is cut short")
    name = _key_and_extension(entry.name)
    if not name:
        return None
    return Member(*name, entry.offset_data, entry.size, int(entry.mtime), end, pieces)


class Tar:
    """A shard that any thread can read by position.

    One that is gzipped is first unpacked into a nameless file in `scratch`.
    """

    def __init__(self, path: Path, scratch: Path | None) -> None:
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
        if member.pieces is None:
            return b"".join(self._blocks(member.offset, member.offset + member.size))
        content = bytearray(member.size)
        position = member.offset
        for start, size in member.pieces:
            content[start : start + size] = b"".join(self._blocks(position, position + size))
            position += size
        return bytes(content)

    def copy(self, file: BinaryIO, additions: Iterable[tuple[Member, str, bytes]]) -> None:
        """Copy the shard with additions.

        Each addition is the member that it follows, its extension and its content. Call `samples` first.
        """
        with ExitStack() as stack:
            out = stack.enter_context(gzip.GzipFile("", "wb", 1, file, mtime=0)) if self._gzipped else file
            position = 0
            for member, extension, content in additions:
                out.writelines(self._blocks(position, member.end))
                position = member.end
                header = tarfile.TarInfo(f"{member.key}.{extension}")
                header.size = len(content)
                header.mtime = member.mtime
                padding = bytes(-len(content) % tarfile.BLOCKSIZE)
                out.write(header.tobuf() + content + padding)
            out.writelines(self._blocks(position, self._end))
            out.write(bytes(2 * tarfile.BLOCKSIZE))
            out.write(bytes(-out.tell() % tarfile.RECORDSIZE))

    def contents(self, without: Collection[str] = ()) -> Iterator[tuple[str, str, str]]:
        """Return the key, the extension and a digest of each member whose extension is not among these."""
        for member in self._members():
            if member.extension not in without:
                checksum = hashlib.sha256()
                for block in self._blocks(member.offset, member.end):
                    checksum.update(block)
                yield member.key, member.extension, checksum.hexdigest()

    def close(self) -> None:
        self._file.close()

    def _members(self) -> Iterator[Member]:
        size = os.fstat(self._file.fileno()).st_size
        with parsing(UnitError, f"{self._path} is damaged, or is not a tar file", _COPY_AGAIN):
            self._file.seek(0)
            archive = tarfile.TarFile(fileobj=self._file)
            while entry := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
                liveness.working.set()
                member = _checked_member(entry, archive.offset, size)
                if member:
                    yield member
        # tarfile takes a damaged header, or the end of a file that is cut short, for the end of the archive.
        self._end = archive.offset
        if size < self._end + tarfile.BLOCKSIZE:
            raise self._damaged("it is cut short")
        if any(block.strip(b"\0") for block in self._blocks(self._end, size)):
            raise self._damaged(f"what follows byte {self._end:,} is not a member")

    def _blocks(self, start: int, stop: int) -> Iterator[bytes]:
        while start < stop:
            block = os.pread(self._file.fileno(), min(_BLOCK_BYTES, stop - start), start)
            if not block:
                raise self._damaged("it is cut short")
            start += len(block)
            liveness.working.set()
            yield block

    def _unpacked(self, scratch: Path | None) -> BinaryIO:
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
        return UnitError(f"{self._path} is damaged, or is not a tar file: {why}.", _COPY_AGAIN)
