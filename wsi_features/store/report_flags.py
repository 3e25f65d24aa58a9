"""The report's flags as a table for `exclude`. Users edit it in place, so only an untouched one is replaced."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from wsi_features.store.files import read_json, write_json
from wsi_features.store.identity import whole_digest
from wsi_features.store.spreadsheet import write_table

_TITLES = ("slide_id", "reason", "details")
_AS_WRITTEN = ".flags.json"  # each table's digest, by its name


def write_flags(folder: Path, rows: Iterable[Sequence[str]]) -> Path:
    """Write flags.csv, or flags-2.csv and so on if that has been edited."""
    path = folder / "flags.csv"
    number = 1
    while path.exists() and not is_untouched(path):
        number += 1
        path = folder / f"flags-{number}.csv"
    rewrite(path, rows)
    return path


def flag_tables(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("flags*.csv")) if re.fullmatch(r"flags(-\d+)?", path.stem)]


def is_untouched(path: Path) -> bool:
    return _digests(path.parent).get(path.name) == whole_digest(path)


def rewrite(path: Path, rows: Iterable[Sequence[str]]) -> None:
    """Write the table, and record its digest, by which a later edit is noticed."""
    write_table(path, _TITLES, rows)
    digests = _digests(path.parent)
    digests[path.name] = whole_digest(path)
    write_json(path.with_name(_AS_WRITTEN), digests)


def _digests(folder: Path) -> dict[str, str]:
    stored = read_json(folder / _AS_WRITTEN)
    return stored if isinstance(stored, dict) else {}
