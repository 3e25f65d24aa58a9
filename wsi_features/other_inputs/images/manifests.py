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
        records = [
            [text for key in _KEYS for text in _texts(record.get(key), f"{where}: {key}")]
            for where, record in read_records(path, _KEYS)
        ]
    else:
        records = _table_records(path)
    if not any(records):
        raise RunError(f"{path} names no image.", "Give each record an image_path, or a list in image_paths.")
    return records


def _texts(value: Any, where: str) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(item is None or isinstance(item, str) for item in values):
        raise RunError(f"{where} is neither a path nor a list of paths.", "Correct that record.")
    return [item for item in values if item]


def _columns(cells: list[str]) -> list[int]:
    titles = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
    ours = [number for number, title in enumerate(titles) if title in _KEYS]
    return ours or [titles.index(title) for title in _OTHER_COLUMNS if title in titles][:1]


def _table_records(path: Path) -> list[list[str]]:
    rows = read_table(path, lambda cells: len(_columns(cells)))
    header = next((number for number, row in enumerate(rows[:PREAMBLE_ROWS]) if _columns(row.cells)), None)
    if header is not None:
        columns, rows = _columns(rows[header].cells), [row for row in rows[header:] if row.cells != rows[header].cells]
    elif rows and rows[0].cells[0].lower().endswith(_ENDINGS):  # a bare list of files
        columns = [0]
    else:
        raise RunError(
            f"{path} has no column image_path or image_paths.",
            "Add that title; or if it is JSON, end its name in .json.",
        )
    return [
        [
            text
            for column in columns
            if column < len(row.cells)
            for text in _texts(_cell_value(row.cells[column]), f"{path}, line {row.line}: the cell")
        ]
        for row in rows
        if not row.cells[0].startswith("# ")
    ]


def _cell_value(cell: str) -> Any:
    """Read a cell, in which pandas writes a list as Python does."""
    if cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, SyntaxError):
            return ast.literal_eval(cell)
    return cell
