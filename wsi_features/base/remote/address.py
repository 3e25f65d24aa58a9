"""An object's address, which offers as much of a `Path` as finding and reading slides needs."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from wsi_features.base import liveness
from wsi_features.base.errors import HIDDEN, RemoteError, RunError
from wsi_features.base.remote.stores import IgnoresRanges, Missing, PastTheEnd, asking, connect, web_folder

REQUESTS_AT_ONCE = 32
_FORM = re.compile(r"(https?|s3|gs|az)://(?:([^/@]*)@)?([^/?]+)/*([^?]*)(?:\?(.*))?", re.IGNORECASE | re.DOTALL)
_DOWNLOAD_BYTES = 4 << 20
T = TypeVar("T")


@cache
def request_threads() -> ThreadPoolExecutor:
    """Return the threads that all requests share. A task in them must not wait for another."""
    return ThreadPoolExecutor(REQUESTS_AT_ONCE, "request")


@dataclass(frozen=True, eq=False)
class Access:
    """How one command reaches addresses, and what it has learnt of them. Copies go to `scratch`."""

    anonymous: bool = False
    scratch: Path | None = None
    scratch_bytes: int = 50 * 10**9
    known: dict[tuple[str, Address], Any] = field(default_factory=dict, repr=False)

    @cached_property
    def as_anonymous(self) -> Access:
        if self.anonymous:
            return self
        return replace(self, anonymous=True, known={})


class Version(NamedTuple):
    """An object's size, and a tag that changes when the object does. It stands in for a file's `stat`."""

    st_size: int
    tag: str

    @classmethod
    def of(cls, meta: Any) -> Version:
        e_tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
        return cls(meta["size"], e_tag or str(meta["last_modified"]))


@dataclass(frozen=True, order=True)
class Address:
    """Where an object lies, in a bucket or on a web server.

    Its text leaves out the password and the query, so it is safe to print and to store.
    """

    root: str  # the scheme, and the bucket or the host
    key: str  # on a web server, as it is sent
    user: str = field(default="", repr=False)
    query: str = field(default="", repr=False)
    access: Access = field(default_factory=Access, compare=False, repr=False)

    @classmethod
    def parse(cls, text: str, access: Access | None = None) -> Address | None:
        """Return None if the text is no address, as a local path is not."""
        match = _FORM.fullmatch(text.strip())
        if not match:
            return None
        scheme, user, host, key, query = match.groups("")
        if scheme.lower().startswith("http"):  # what is encoded stays so, since %2F is not a slash to a server
            key = quote(re.sub(r"%(?![0-9a-fA-F]{2})", "%25", key), safe="%/+=,;:@&$!*'()")
        return cls(f"{scheme.lower()}://{host}", key.strip("/"), user, query, access or Access())

    def __str__(self) -> str:
        secret = f"?{HIDDEN}" if self.query or self.user else ""
        return f"{self.root}/{self.key}{secret}"

    def __truediv__(self, name: str | os.PathLike[str]) -> Address:
        if self.is_web:
            name = quote(os.fspath(name))
        key = os.path.normpath(PurePosixPath(self.key, name))
        return replace(self, key=key.removeprefix("./").strip("/"))

    @property
    def is_web(self) -> bool:
        """Say whether it is on a web server, which cannot list its folders."""
        return self.root.startswith("http")

    @property
    def lacks_secret(self) -> bool:
        """Say whether it was read back from its stored text, which has no secret."""
        return self.query == HIDDEN

    @property
    def name(self) -> str:
        key = unquote(self.key) if self.is_web else self.key
        return key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> Address:
        return replace(self, key=self.key.rpartition("/")[0])

    def relative_to(self, folder: Address | Path) -> str:
        assert isinstance(folder, Address)
        parts = self.key.removeprefix(folder.key).lstrip("/").split("/")
        return "/".join(replace(self, key=part).name for part in parts)

    def absolute(self) -> Address:
        return self

    resolve = absolute

    def remembered(self, what: str, find: Callable[[], T]) -> T:
        """Find something out once for each command, since every question is a round trip."""
        if (what, self) not in self.access.known:
            self.access.known[what, self] = find()
        return self.access.known[what, self]

    @property
    def store(self) -> Any:
        if self.lacks_secret:
            raise RemoteError(f"{self} was a signed address, which is never stored.", "Say where it is with --slides.")
        root = self.root
        if self.user:
            root = root.replace("://", f"://{self.user}@")
        bucket = replace(self, key="")
        return bucket.remembered("store", lambda: connect(root, self.query, self.access.anonymous))

    def as_prefix(self) -> tuple[Any, str]:
        """Return an obstore store and a path in it, for a library that reads the objects under this one."""
        if self.is_web:
            return web_folder(self.store.url(self.key)), ""
        return self.store, self.key

    def stat(self) -> Version:
        """Return its version as this command first saw it. Every read is held to that."""
        return self.remembered("version", self.version_now)

    def version_now(self) -> Version:
        """Ask the server for the object's current version.

        It asks by GET, since a signature is valid for one method, and only a body says why it is refused.
        """
        with suppress(IgnoresRanges, PastTheEnd), asking(self):
            answer = self.store.get(self.key, options={"range": (0, 1)})
            if answer.meta["size"] is not None:
                _content(answer)  # which frees the connection for the next request
                return Version.of(answer.meta)
        self.access.known["ignores ranges", self] = True
        with asking(self):
            answer = self.store.get(self.key)
            if answer.meta["size"] is None:  # only reading it through shows its size
                meta = answer.meta
                size = sum(len(block) for block in _blocks(answer))
                return Version.of(meta | {"size": size})
            return Version.of(answer.meta)

    @property
    def serves_ranges(self) -> bool:
        self.stat()  # which finds it out
        return ("ignores ranges", self) not in self.access.known

    def is_file(self) -> bool:
        if not self.key or ("folder", self) in self.access.known:
            return False
        try:
            self.stat()
        except Missing:
            return False
        return True

    def is_dir(self) -> bool:
        if ("folder", self) in self.access.known:
            return True
        if ("version", self) in self.access.known:
            return False
        folders, files = self.listing()
        return bool(folders or files)

    def iterdir(self) -> Iterator[Address]:
        folders, files = self.listing()
        return iter([*folders, *files])

    def listing(self) -> tuple[list[Address], list[Address]]:
        """Return its folders and its files, from as many pages as it takes."""
        if self.is_web:
            return [], []
        return self.remembered("listing", self._list)

    def _list(self) -> tuple[list[Address], list[Address]]:
        with asking(self):
            listed = self.store.list_with_delimiter(self.key or None)
        folders = [replace(self, key=key.strip("/")) for key in listed["common_prefixes"]]
        # An object named like the folder only marks it.
        files = {replace(self, key=meta["path"]): meta for meta in listed["objects"] if meta["path"] != self.key}
        for folder in folders:
            self.access.known["folder", folder] = True
        for file, meta in files.items():
            self.access.known.setdefault(("version", file), Version.of(meta))
        return sorted(folders), sorted(files)

    def read(self, offset: int, count: int) -> bytes:
        """Read all of that range from the version that `stat` gives, or raise a RemoteError."""
        if not count:
            return b""
        if not self.serves_ranges:
            return self.read_ranges([(offset, count)])[0]
        with asking(self):
            answer = self.store.get(self.key, options={"range": (offset, offset + count)})
            self._require_version(answer)
            data = _content(answer)
        self._require_length(len(data), count)
        return data

    def read_ranges(self, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
        """Read each (offset, count): all at once, or in one pass through the object if the server ignores ranges."""
        if self.serves_ranges:
            return list(request_threads().map(lambda span: self.read(*span), ranges))
        wanted = [(offset, offset + count, bytearray()) for offset, count in ranges]
        for start, block in self._streamed():
            for begin, end, data in wanted:
                data += block[max(begin - start, 0) : max(end - start, 0)]
            if all(start + len(block) >= end for _, end, _ in wanted):
                break
        return [bytes(data) for _, _, data in wanted]

    def download(self, target: Path) -> None:
        """Download the object. A target that exists is written in place, and is not truncated."""
        size = self.stat().st_size
        with os.fdopen(os.open(target, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            if not self.serves_ranges:
                file.writelines(block for _, block in self._streamed())
                return
            for first in range(0, size, 8 * _DOWNLOAD_BYTES):
                starts = range(first, min(first + 8 * _DOWNLOAD_BYTES, size), _DOWNLOAD_BYTES)
                file.writelines(self.read_ranges((start, min(_DOWNLOAD_BYTES, size - start)) for start in starts))

    def _streamed(self) -> Iterator[tuple[int, bytes]]:
        """Yield the whole object in blocks, each with its offset."""
        position = 0
        with asking(self):
            answer = self.store.get(self.key)
            self._require_version(answer)
            for block in _blocks(answer):
                yield position, bytes(block)
                position += len(block)
        self._require_length(position, self.stat().st_size)

    def _require_version(self, answer: Any) -> None:
        seen = Version.of(answer.meta)
        if seen.tag != self.stat().tag or seen.st_size not in (None, self.stat().st_size):
            raise RemoteError(f"{self} changed while it was being read.", "Run again once it is complete.")

    def _require_length(self, got: int, asked: int) -> None:
        if got != asked:
            raise RemoteError(f"The server sent {got:,} of the {asked:,} bytes asked of {self}.", "Run again.")


Location = Path | Address


def _blocks(answer: Any) -> Iterator[bytes]:
    for block in answer.stream(min_chunk_size=1 << 20):
        liveness.working.set()
        yield block


def _content(answer: Any) -> bytes:
    return b"".join(_blocks(answer))


def require_local(text: object, option: str) -> None:
    if Address.parse(str(text)):
        raise RunError(f"{option} cannot be an address; only slides can.", "Give a path on this machine.")
