"""From the bytes of a file that someone has saved to its text."""

from collections.abc import Callable

import chardet

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# What spreadsheets save as CSV. With rarer ones to choose from, a short list is often misjudged.
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "gb18030", "cp932", "cp949")


def decoded(data: bytes, warn: Callable[[str], None] = lambda _: None) -> str:
    data = data.rstrip(b"\x1a")  # DOS's end of file
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_UNICODE + _CODE_PAGES)["encoding"]
    if found and found.lower() not in _UNICODE:
        warn(f"is not in UTF-8, and is read as {found}. If its names or labels look wrong, save it as CSV UTF-8.")
    return data.decode(found or "utf-8", "replace")
