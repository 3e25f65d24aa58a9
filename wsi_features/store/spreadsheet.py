"""CSV files in which a user's text stays text, also when a spreadsheet opens them."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from wsi_features.store.files import write_text

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    write_text(path, "".join(map(_line, [header, *rows])))


def _line(cells: Sequence[str]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="\r\n").writerow(map(_inert, cells))  # it quotes only its terminator's characters
    return line.getvalue()[:-2] + "\n"


def _inert(cell: str) -> str:
    # Text that a spreadsheet would run gets an apostrophe. A negative number stays a number.
    is_number = re.fullmatch(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?", cell)
    return f"'{cell}" if cell.lstrip(" ").startswith(FORMULA_STARTS) and not is_number else cell
