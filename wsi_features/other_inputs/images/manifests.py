"""Which images to embed: those that a manifest names, or all under a folder."""

import ast
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from wsi_features.base.errors import RunError
from wsi_features.extraction.pictures import SUFFIXES
from wsi_features.tables.reading import PREAMBLE_ROWS, read_table
from wsi_features.tables.records import read_records

_KEYS = ("image_path", "image_paths")
_OTHER_COLUMNS = ("image", "images", "img_path", "path", "file_path", "filepath", "file_name", "filename", "file")
_ENDINGS = tuple(f".{suffix}" for suffix in SUFFIXES)


def images_under(root: Path) -> Iterator[str]:
    """List the images in order, through links and without hidden files."""

    def refuse(error: OSError) -> None:
        raise RunError(f"Cannot list {error.filename}: {error.strerror}.", "Check its permissions.")

    for folder, subfolders, files in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        if here.is_symlink() and any(here.samefile(root / above) for above in here.relative_to(root).parents):
            subfolders.clear()  # a loop
            continue
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for name in sorted(files):
            if name.lower().endswith(_ENDINGS) and not name.startswith("."):
                yield (here / name).relative_to(root).as_posix()


def read_manifest(path: Path) -> list[list[str]]:
    """Return the paths of each record, as written."""
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        records = [_record_paths(record, where) for where, record in read_records(path, _KEYS)]
    else:
        records = _table_records(path)
    if not any(records):
        raise RunError(f"{path} names no image.", "Give each record an image_path, or a list in image_paths.")
    return records


def _record_paths(record: dict[str, Any], where: str) -> list[str]:
    paths = []
    for key in _KEYS:
        paths += _paths(record.get(key), f"{where}: {key}")
    return paths


def _paths(value: Any, where: str) -> list[str]:
    """Read a path or a list of paths, without the blank ones."""
    values = value if isinstance(value, list) else [value]
    if not all(path is None or isinstance(path, str) for path in values):
        raise RunError(f"{where} is neither a path nor a list of paths.", "Correct that record.")
    return [path for path in values if path]


def _path_columns(cells: list[str]) -> list[int]:
    """Find the columns of paths in a row of titles: ours, or else the first with another usual title."""
    titles = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
    ours = [number for number, title in enumerate(titles) if title in _KEYS]
    if ours:
        return ours
    for title in _OTHER_COLUMNS:
        if title in titles:
            return [titles.index(title)]
    return []


def _table_records(path: Path) -> list[list[str]]:
    rows = read_table(path, lambda cells: len(_path_columns(cells)))
    header_numbers = [number for number, row in enumerate(rows[:PREAMBLE_ROWS]) if _path_columns(row.cells)]
    if header_numbers:
        start = header_numbers[0]
        titles = rows[start].cells
        columns = _path_columns(titles)
        rows = [row for row in rows[start:] if row.cells != titles]
    elif rows and rows[0].cells[0].lower().endswith(_ENDINGS):  # a bare list of files
        columns = [0]
    else:
        raise RunError(
            f"{path} has no column image_path or image_paths.",
            "Add that title; or if it is JSON, end its name in .json.",
        )
    records = []
    for row in rows:
        if row.cells[0].startswith("# "):
            continue
        paths = []
        for column in columns:
            if column < len(row.cells):
                paths += _paths(_cell_value(row.cells[column]), f"{path}, line {row.line}: the cell")
        records.append(paths)
    return records


def _cell_value(cell: str) -> Any:
    """Read a cell, in which pandas writes a list as Python does."""
    if cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, SyntaxError):
            return ast.literal_eval(cell)
    return cell
