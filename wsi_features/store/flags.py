"""The report's flags as a table for `exclude`. Users edit it in place, so only an untouched one is replaced."""

import itertools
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
    names = itertools.chain(["flags.csv"], (f"flags-{number}.csv" for number in itertools.count(2)))
    path = next(folder / name for name in names if not (folder / name).exists() or is_untouched(folder / name))
    rewrite(path, rows)
    return path


def flag_tables(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("flags*.csv")) if re.fullmatch(r"flags(-\d+)?", path.stem)]


def is_untouched(path: Path) -> bool:
    return _digests(path.parent).get(path.name) == whole_digest(path)


def rewrite(path: Path, rows: Iterable[Sequence[str]]) -> None:
    write_table(path, _TITLES, rows)
    write_json(path.with_name(_AS_WRITTEN), _digests(path.parent) | {path.name: whole_digest(path)})


def _digests(folder: Path) -> dict[str, str]:
    stored = read_json(folder / _AS_WRITTEN)
    return stored if isinstance(stored, dict) else {}
