"""A CSV file or a workbook as rows of text, however it was saved."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from wsi_features.errors import RunError, brief, parsing
from wsi_features.tables.archives import is_archive, packed_tables
from wsi_features.tables.decoding import decoded

MAX_LIST_BYTES = 256 << 20
MAX_LIST_ROWS = 1_000_000
MAX_SHEET_ROWS = 1_048_576  # Excel's own
MAX_SHEET_CELLS = 20_000_000  # with the blank ones to the left of a stored cell
PREAMBLE_ROWS = 40
_DELIMITERS = "\t;,|"  # in order of preference: commas also stand in numbers and names
_SAVE_AS = "Save it as CSV or .xlsx."
_END = "\0end"
_PADDING = " \t\r\n\xa0\u200b\ufeff\x1a\u2009\u202f\u3000"

HeaderRank = Callable[[list[str]], int]  # above 0 for a header; it picks the delimiter and the sheets


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_table(path: Path, header_rank: HeaderRank, warn: Callable[[str], None] = lambda _: None) -> list[Row]:
    """Read the rows that are not blank, from a file that holds one table."""
    tables = read_tables(path, header_rank, warn)
    if len(tables) > 1:
        raise RunError(
            f"{path} has several sheets that could be the list: {', '.join(tables)}.", "Save one as its own file."
        )
    return next(iter(tables.values()), [])


def read_tables(path: Path, header_rank: HeaderRank, warn: Callable[[str], None]) -> dict[str, list[Row]]:
    """Read each sheet of a workbook, or each table of an archive. If some have a header, the others are left out."""
    tables = {}
    try:
        with path.open("rb") as file:
            if not is_archive(path):
                tables = _tables_in(path, file.read(MAX_LIST_BYTES + 1), header_rank, warn)
    except OSError as error:
        raise RunError(
            f"Cannot read the list {path}: {brief(error)}.", "Give the path of a CSV or .xlsx file."
        ) from error
    if is_archive(path):
        room = MAX_LIST_BYTES
        with parsing(RunError, f"{path} is damaged, or is not an archive", "Unpack it, and give the table itself."):
            for name, member in packed_tables(path):
                data = member.read(room + 1)
                room -= len(data)
                if room < 0:
                    raise _too_large(path)
                inside = _tables_in(path / name, data, header_rank, warn)
                tables |= {f"{name} {sheet}".strip(): rows for sheet, rows in inside.items()}
    filled = {name: rows for name, rows in tables.items() if rows}
    headed = {
        name: rows for name, rows in filled.items() if any(header_rank(row.cells) for row in rows[:PREAMBLE_ROWS])
    }
    return headed or filled


def _tables_in(path: Path, data: bytes, header_rank: HeaderRank, warn: Callable[[str], None]) -> dict[str, list[Row]]:
    if len(data) > MAX_LIST_BYTES:
        raise _too_large(path)
    if data.startswith(b"PK\x03\x04"):
        return _read_workbook(path, data)
    return {"": _read_text(path, data, header_rank, warn)}


def _read_text(path: Path, data: bytes, header_rank: HeaderRank, warn: Callable[[str], None]) -> list[Row]:
    text = decoded(data, lambda problem: warn(f"{path} {problem}"))
    if re.search(r"[\x00-\x08]", text[:4096]):
        raise RunError(f"{path} is not a text file or an .xlsx workbook.", f"Check that it is the list. {_SAVE_AS}")
    try:
        if declared := re.match(r'"?sep=([^\r\n"])"?[^\S\r\n]*[,;]*(?=[\r\n])', text, re.IGNORECASE):
            text, delimiter = text[declared.end() :], declared[1]
        else:
            delimiter = max(_DELIMITERS, key=lambda candidate: _fitness(text[:65_536], candidate, header_rank))
        rows = _limited(path, _parse(f"{text}\n{_END}", delimiter))
    except csv.Error as error:
        raise RunError(f"{path} is not valid CSV: {error}.", "Look for a quote that is never closed.") from error
    if rows[-1].cells != [_END]:
        raise RunError(f"{path}, line {rows[-1].line}: a quote is never closed.", "Close or remove it.")
    return rows[:-1]


def _parse(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for cells in reader:
        if row := _tidy(line, cells):
            yield row
        line = reader.line_num + 1


def _tidy(line: int, cells: list[str]) -> Row | None:
    cells = [cell.strip(_PADDING) for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return Row(line, cells) if cells else None


def _fitness(text: str, delimiter: str, header_rank: HeaderRank) -> tuple[int, bool, bool]:
    rows = [row.cells for row in islice(_parse(text, delimiter), PREAMBLE_ROWS)]
    if rank := max(map(header_rank, rows), default=0):
        header = max(rows, key=header_rank)
        ends_in_it = any(line.endswith(delimiter) for line in text.splitlines()[:PREAMBLE_ROWS])
        return rank, len(header) > 1 or ends_in_it, delimiter == "\t"
    return 0, sum(delimiter in line for line in text.splitlines()[:PREAMBLE_ROWS]) > 0.8 * len(rows), False


def _limited(path: Path, rows: Iterator[Row]) -> list[Row]:
    result = list(islice(rows, MAX_LIST_ROWS + 3))
    if len(result) > MAX_LIST_ROWS + 2:
        raise _too_large(path)
    return result


def _too_large(path: Path) -> RunError:
    return RunError(
        f"{path} is past the limit of {MAX_LIST_ROWS:,} rows or {MAX_LIST_BYTES >> 20} MiB for a list.",
        "Check that it is the list; if so, split it.",
    )


def _read_workbook(path: Path, data: bytes) -> dict[str, list[Row]]:
    import openpyxl

    with parsing(RunError, f"{path} is damaged, or is not an .xlsx workbook", _SAVE_AS):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_LIST_BYTES:
                raise _too_large(path)
        with warnings.catch_warnings(action="ignore"):  # about styles and other things that we do not read
            workbook = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            return {sheet.title: _limited(path, _sheet_rows(path, sheet)) for sheet in workbook.worksheets}


def _sheet_rows(path: Path, sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some writers record a wrong extent
    seen = 0
    for line, cells in enumerate(sheet.iter_rows(), 1):
        seen += len(cells)
        if line > MAX_SHEET_ROWS or seen > MAX_SHEET_CELLS:
            raise RunError(
                f"The sheet {sheet.title!r} of {path} is past the limit of {MAX_SHEET_ROWS:,} rows or "
                f"{MAX_SHEET_CELLS:,} cells, counting blank ones.",
                "Delete the empty rows and columns around the list, or save it as CSV.",
            )
        width = next((len(cells) - back for back, cell in enumerate(reversed(cells)) if cell.value is not None), 0)
        if width and (row := _tidy(line, [_cell_text(cell) for cell in cells[:width]])):
            yield row


def _cell_text(cell: Any) -> str:
    """Write a cell as Excel shows it, so that the number 7 in the format 000 is the id 007."""
    value = cell.value
    if isinstance(value, int | float) and not isinstance(value, bool) and value == int(value):
        return str(int(value)).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    return "" if value is None else str(value)
