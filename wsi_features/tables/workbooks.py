"""The sheets of an .xlsx workbook, as Excel shows them."""

import io
import re
import warnings
from collections.abc import Callable
from datetime import datetime
from itertools import zip_longest
from pathlib import Path
from typing import Any

from wsi_features.base.errors import RunError

MAX_SHEET_ROWS = 1_048_576  # Excel's own
MAX_SHEET_CELLS = 20_000_000  # with the blank ones to the left of a stored cell
_MERGED = re.compile(rb"""mergeCell\s[^>]{0,200}?ref=["']([A-Z]{1,3})(\d+):[A-Z]+(\d+)""")

Sheet = dict[int, list[str]]  # the cells of each row that has any, by line


def read_sheets(path: Path, data: bytes, is_header: Callable[[list[str]], int]) -> dict[str, Sheet]:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # about styles and other things that we do not read
        workbook = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        return {sheet.title: _unmerged(sheet, _rows(path, sheet), is_header) for sheet in workbook.worksheets}


def _rows(path: Path, sheet: Any) -> Sheet:
    sheet.reset_dimensions()  # some writers record a wrong extent
    rows = {}
    seen = 0
    for line, cells in enumerate(sheet.iter_rows(), 1):
        seen += len(cells)
        if line > MAX_SHEET_ROWS or seen > MAX_SHEET_CELLS:
            raise RunError(
                f"The sheet {sheet.title!r} of {path} is past the limit of {MAX_SHEET_ROWS:,} rows or "
                f"{MAX_SHEET_CELLS:,} cells, counting blank ones.",
                "Delete the empty rows and columns around the list, or save it as CSV.",
            )
        width = len(cells)
        while width and cells[width - 1].value is None:
            width -= 1
        if width:
            rows[line] = [_cell_text(cell) for cell in cells[:width]]
    return rows


def _unmerged(sheet: Any, rows: Sheet, is_header: Callable[[list[str]], int]) -> Sheet:
    """Give each row the value of a cell that is merged down over it. A header of two rows becomes one."""
    from openpyxl.utils import column_index_from_string

    with sheet._get_source() as source:  # a read-only sheet does not list its merged cells
        merged = _MERGED.findall(source.read())
    header = _header_line(rows, is_header)
    is_header_tall = False
    last_line = max(rows, default=0)
    for letters, first, last in merged:
        place = column_index_from_string(letters.decode()) - 1
        top = rows.get(int(first), [])
        for line in range(int(first) + 1, min(int(last), last_line) + 1):
            if line in rows and place < len(top):
                rows[line] += [""] * (place + 1 - len(rows[line]))
                rows[line][place] = top[place]
                if int(first) == header and line == header + 1:
                    is_header_tall = True
    if is_header_tall:
        titles = zip_longest(rows.pop(header), rows[header + 1], fillvalue="")
        rows[header + 1] = [lower or upper for upper, lower in titles]
    return rows


def _header_line(rows: Sheet, is_header: Callable[[list[str]], int]) -> int:
    """Return the line of the first header, or 0 if there is none."""
    for line, cells in rows.items():
        if is_header(cells):
            return line
    return 0


def _cell_text(cell: Any) -> str:
    """Write a cell as Excel shows it, so that the number 7 in the format 000 is the id 007."""
    value = cell.value
    if isinstance(value, int | float) and not isinstance(value, bool) and value == int(value):
        digits = str(int(value))
        if set(cell.number_format) == {"0"}:
            return digits.zfill(len(cell.number_format))
        return digits
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)
