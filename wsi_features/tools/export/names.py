"""Keeping names that differ apart, in an export's files and columns."""

import unicodedata
from collections.abc import Container, Iterable

from wsi_features.store.spreadsheet import FORMULA_STARTS

RESERVED_NAMES = ("export.json", "dataset.csv", "left_out.csv", "clini_table.csv", "vectors", ".exported", ".work")


def distinct(name: str, taken: Container[str]) -> str:
    """Put underscores before a name until it is free."""
    while name in taken:
        name = f"_{name}"
    return name


def file_names(slide_ids: Iterable[str], reserved: Iterable[str]) -> dict[str, str]:
    """Keep each id as it is, unless it is not UTF-8, a spreadsheet would run it, or it would name another file."""
    names = {slide_id: slide_id for slide_id in slide_ids}
    wanted = {_on_disk(slide_id) for slide_id in names}
    taken = set(reserved)
    for slide_id in sorted(names):
        # A byte that is not UTF-8 is read as Latin-1.
        name = "".join(chr(ord(letter) - 0xDC00) if "\udc80" <= letter <= "\udcff" else letter for letter in slide_id)
        while (
            name.lstrip(" ").startswith(FORMULA_STARTS)
            or _on_disk(name) in taken
            or (name != slide_id and _on_disk(name) in wanted)
        ):
            name = f"_{name}"
        names[slide_id] = name
        taken.add(_on_disk(name))
    return names


def _on_disk(name: str) -> str:
    # Some file systems heed neither letter case nor the way that an accent is stored.
    return unicodedata.normalize("NFC", name).lower()
