"""Telling colour profiles apart by their first bytes, since a whole one can take megabytes."""

import hashlib
import struct
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from wsi_features.slides.readers.storage.slide_file import SlideFile

NO_PROFILE = "none"
START_BYTES = 4096
TIFF_TAG = 34675
_TABLE = 128  # where the table of tags begins
_LONGEST_NAME = 60


def profile_name(start: bytes | None) -> str:
    """Name a profile by its own description, if that lies in its first bytes, and by a digest of those."""
    if not start:
        return NO_PROFILE
    # The header is left out, since it holds the time at which the profile was written.
    mark = hashlib.sha256(start[_TABLE:START_BYTES]).hexdigest()[:8]
    return f"{_description(start[:START_BYTES])} {mark}".strip()


def tiff_profile_start(file: SlideFile, pages: Iterable[Any]) -> bytes | None:
    """Read the first bytes of the first profile that any of the pages has."""
    for page in pages:
        tag = page.tags.get(TIFF_TAG)
        if tag:
            return file.read(tag.valueoffset, min(tag.valuebytecount, START_BYTES))
    return None


def _description(start: bytes) -> str:
    text = ""
    with suppress(struct.error):  # it lies further on, or is malformed
        data = _description_tag(start)
        if data.startswith(b"mluc"):  # version 4, of whose languages we take the first
            length, offset = struct.unpack_from(">II", data, 20)
            text = data[offset : offset + length].decode("utf-16-be", "ignore")
        else:
            text = data[12:].partition(b"\0")[0].decode("ascii", "ignore")
    printable = "".join(character for character in text if character.isprintable())
    return printable.strip()[:_LONGEST_NAME]


def _description_tag(start: bytes) -> bytes:
    (count,) = struct.unpack_from(">I", start, _TABLE)
    for number in range(count):
        name, offset, size = struct.unpack_from(">4sII", start, _TABLE + 4 + 12 * number)
        if name == b"desc":
            return start[offset : offset + size]
    return b""
