"""Reading the tables that we wrote, and taking patients' rows out of them."""

import csv
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from wsi_features.store.spreadsheet import write_table
from wsi_features.tools.forget.names import Names
from wsi_features.tools.forget.withdrawal import Withdrawal


def read_rows(path: Path) -> list[dict[str, str]]:
    """Read a table that we wrote, without the apostrophes that guard its cells."""
    titles, rows = _read(path)
    return [_by_title(titles, row) for row in rows]


def ids_in(row: Mapping[str, str]) -> tuple[str, str]:
    """Return a row's patient and slide, under any of our titles."""
    patient = row.get("case_id", row.get("PATIENT", ""))
    slide_id = row.get("slide_id", row.get("FILENAME", "").removesuffix(".h5"))
    return patient, slide_id


def remove_rows(
    path: Path, names: Names, slides: Collection[str], withdrawal: Withdrawal, cases: Collection[str] = ()
) -> None:
    """Take the patients' rows out of a table that we wrote, and blot them out of others' reasons.

    `cases` is what a training has called those who have these slides, since it may have named patients in another way.
    """
    titles, rows = _read(path)
    kept = []
    for row in rows:
        cells = _by_title(titles, row)
        patient, slide_id = ids_in(cells)
        is_theirs = bool(patient) and (names.is_theirs(patient, slide_id) or (not slide_id and patient in cases))
        if not is_theirs and set(slides).isdisjoint([slide_id, *cells.get("slides", "").split("; ")]):
            reasons = [number for number, title in enumerate(titles) if title in ("reason", "remedy")]
            kept.append([names.blotted(cell) if number in reasons else cell for number, cell in enumerate(row)])
    if kept != rows:
        write_table(path, titles, kept)
        withdrawal.edited.append(path)


def _read(path: Path) -> tuple[list[str], list[list[str]]]:
    with (
        suppress(FileNotFoundError, csv.Error),
        path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file,
    ):
        rows = csv.reader(file)
        return next(rows, []), list(rows)
    return [], []


def _by_title(titles: list[str], row: list[str]) -> dict[str, str]:
    return {title: re.sub(r"^'(?= *[=+@-])", "", cell) for title, cell in zip(titles, row, strict=False)}
