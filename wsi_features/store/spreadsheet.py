"""CSV files in which a user's text stays text, also when a spreadsheet opens them."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from wsi_features.store.files import write_text

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [_line(cells) for cells in [header, *rows]]
    write_text(path, "".join(lines))


def _line(cells: Sequence[str]) -> str:
    line = io.StringIO()
    writer = csv.writer(line, lineterminator="\r\n")  # it quotes only its terminator's characters
    writer.writerow([_escaped(cell) for cell in cells])
    return line.getvalue().removesuffix("\r\n") + "\n"


def _escaped(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run. A negative number stays a number."""
    is_number = re.fullmatch(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?", cell)
    if cell.lstrip(" ").startswith(FORMULA_STARTS) and not is_number:
        return f"'{cell}"
    return cell
