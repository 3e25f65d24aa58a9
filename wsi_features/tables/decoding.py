"""From the bytes of a file that someone has saved to its text."""

import re
from collections.abc import Callable

import chardet

from wsi_features.base.errors import RunError
from wsi_features.tables.cells import value_key

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# What spreadsheets save as CSV. With rarer ones to choose from, a short list is often misjudged.
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "gb18030", "cp932", "cp949")


def decoded(data: bytes, warn: Callable[[str], None] = lambda _: None) -> str:
    """Decode a file in whatever encoding it seems to have. `warn` is told if that is only a guess."""
    data = data.rstrip(b"\x1a")  # DOS's end of file
    encoding = _detect(data)
    if encoding and encoding.lower() not in _UNICODE:
        # A label that is repeated in every row misleads chardet, so it gets each word that is not ASCII once.
        words = dict.fromkeys(word for word in re.split(rb"[\s,;]+", data) if not word.isascii())
        encoding = _detect(b" ".join(words)) or encoding
        warn(f"is not in UTF-8, and is read as {encoding}. If its names or labels look wrong, save it as CSV UTF-8.")
    return data.decode(encoding or "utf-8", "replace")


def _detect(data: bytes) -> str | None:
    return chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_UNICODE + _CODE_PAGES)["encoding"]


def require_distinct_cells(name: object, data: bytes, text: str) -> None:
    """Refuse Korean or Chinese text that was taken for a European code page, if two of its words then look alike."""
    words = set(re.findall(rb"[\x80-\xff]+", data))
    was_read_bytewise = len(text) == len(data.rstrip(b"\x1a"))
    if not was_read_bytewise:
        return
    could_be_double_byte = all(re.fullmatch(rb"([\xa1-\xfe]{2})+", word) for word in words)
    if not could_be_double_byte:
        return
    misread = {text[match.start() : match.end()] for match in re.finditer(rb"[\x80-\xff]+", data)}
    if len({value_key(word) for word in misread}) < len(words):
        raise RunError(
            f"{name} is not in UTF-8, and its code page is unclear, so two of its words may be one or two.",
            "Save it as CSV UTF-8, or as .xlsx.",
        )
