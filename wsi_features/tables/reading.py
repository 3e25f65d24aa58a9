"""A CSV file or a workbook as rows of text, however it was saved."""

import csv
import io
import re
import zipfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from wsi_features.base.errors import RunError, brief, parsing
from wsi_features.base.memory_table import MemoryTable
from wsi_features.tables.archives import is_archive, packed_tables
from wsi_features.tables.decoding import decoded, require_distinct_cells
from wsi_features.tables.workbooks import Sheet, read_sheets

MAX_LIST_BYTES = 256 << 20
MAX_LIST_ROWS = 1_000_000
PREAMBLE_ROWS = 40
_DELIMITERS = "\t;,|"  # in order of preference: commas also stand in numbers and names
_SAVE_AS = "Save it as CSV or .xlsx."
_END = "\0end"  # added as a last row, which a quote that is never closed swallows
_PADDING = " \t\r\n\xa0\u200b\ufeff\x1a\u2009\u202f\u3000"

Source = Path | MemoryTable
HeaderRank = Callable[[list[str]], int]  # above 0 for a header; it picks the delimiter and the sheets


class TableRow(NamedTuple):
    line: int
    cells: list[str]


def read_table(path: Source, header_rank: HeaderRank, warn: Callable[[str], None] = lambda _: None) -> list[TableRow]:
    """Read the rows that are not blank, from a file that holds one table."""
    tables = read_tables(path, header_rank, warn)
    if len(tables) > 1:
        raise RunError(
            f"{path} has several sheets that could be the list: {', '.join(tables)}.", "Save one as its own file."
        )
    return next(iter(tables.values()), [])


def read_tables(path: Source, header_rank: HeaderRank, warn: Callable[[str], None]) -> dict[str, list[TableRow]]:
    """Read each sheet of a workbook, or each table of an archive. If some have a header, the others are left out."""
    if isinstance(path, MemoryTable):
        return {"": _limited(path, _parse(path.text, ","))}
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
        tables = _read_archive(path, header_rank, warn)
    filled = {name: rows for name, rows in tables.items() if rows}
    headed = {name: rows for name, rows in filled.items() if _has_header(rows, header_rank)}
    return headed or filled


def _has_header(rows: list[TableRow], header_rank: HeaderRank) -> bool:
    return any(header_rank(row.cells) for row in rows[:PREAMBLE_ROWS])


def _read_archive(path: Path, header_rank: HeaderRank, warn: Callable[[str], None]) -> dict[str, list[TableRow]]:
    tables = {}
    bytes_left = MAX_LIST_BYTES
    with parsing(RunError, f"{path} is damaged, or is not an archive", "Unpack it, and give the table itself."):
        for name, member in packed_tables(path):
            data = member.read(bytes_left + 1)
            bytes_left -= len(data)
            if bytes_left < 0:
                raise _too_large(path)
            for sheet, rows in _tables_in(path / name, data, header_rank, warn).items():
                tables[f"{name} {sheet}".strip()] = rows
    return tables


def padded(path: Source, row: TableRow, width: int) -> list[str]:
    """Return a cell for each of the header's columns."""
    if len(row.cells) > width:
        raise RunError(
            f"{path}, line {row.line} has {len(row.cells)} values, but the header names {width} columns.",
            "Put quotes around a value that holds the separator (such as 0,25), or name every column.",
        )
    return row.cells + [""] * (width - len(row.cells))


def _tables_in(
    path: Path, data: bytes, header_rank: HeaderRank, warn: Callable[[str], None]
) -> dict[str, list[TableRow]]:
    if len(data) > MAX_LIST_BYTES:
        raise _too_large(path)
    if data.startswith(b"PK\x03\x04"):
        return _read_workbook(path, data, header_rank)
    return {"": _read_text(path, data, header_rank, warn)}


def _read_text(path: Path, data: bytes, header_rank: HeaderRank, warn: Callable[[str], None]) -> list[TableRow]:
    text = decoded(data, lambda problem: warn(f"{path} {problem}"))
    if re.search(r"[\x00-\x08]", text[:4096]):
        raise RunError(f"{path} is not a text file or an .xlsx workbook.", f"Check that it is the list. {_SAVE_AS}")
    require_distinct_cells(path, data, text)
    try:
        # Excel lets the first line name the delimiter.
        declared = re.match(r'"?sep=([^\r\n"])"?[^\S\r\n]*[,;]*(?=[\r\n])', text, re.IGNORECASE)
        if declared:
            delimiter = declared[1]
            text = text[declared.end() :]
        else:
            delimiter = max(_DELIMITERS, key=lambda candidate: _fitness(text[:65_536], candidate, header_rank))
        rows = _limited(path, _parse(f"{text}\n{_END}", delimiter))
    except csv.Error as error:
        raise RunError(f"{path} is not valid CSV: {error}.", "Look for a quote that is never closed.") from error
    if rows[-1].cells != [_END]:
        raise RunError(f"{path}, line {rows[-1].line}: a quote is never closed.", "Close or remove it.")
    return rows[:-1]


def _parse(text: str, delimiter: str) -> Iterator[TableRow]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for cells in reader:
        row = _tidy(line, cells)
        if row:
            yield row
        line = reader.line_num + 1


def _tidy(line: int, cells: list[str]) -> TableRow | None:
    """Strip the cells, and drop the empty ones at the end. A blank row is None."""
    cells = [cell.strip(_PADDING) for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return TableRow(line, cells) if cells else None


def _fitness(text: str, delimiter: str, header_rank: HeaderRank) -> tuple[int, bool, bool]:
    """Score a delimiter: by the best header that it gives, then by whether it divides the lines, then as a tab."""
    rows = [row.cells for row in islice(_parse(text, delimiter), PREAMBLE_ROWS)]
    lines = text.splitlines()[:PREAMBLE_ROWS]
    rank = max((header_rank(cells) for cells in rows), default=0)
    if not rank:
        divided_lines = [line for line in lines if delimiter in line]
        return 0, len(divided_lines) > 0.8 * len(rows), False
    header = max(rows, key=header_rank)
    is_used = len(header) > 1 or any(line.endswith(delimiter) for line in lines)
    return rank, is_used, delimiter == "\t"


def _limited(path: Source, rows: Iterator[TableRow]) -> list[TableRow]:
    most = MAX_LIST_ROWS + 2  # with the header, and the row `_END`
    result = list(islice(rows, most + 1))
    if len(result) > most:
        raise _too_large(path)
    return result


def _too_large(path: Source) -> RunError:
    return RunError(
        f"{path} is past the limit of {MAX_LIST_ROWS:,} rows or {MAX_LIST_BYTES >> 20} MiB for a list.",
        "Check that it is the list; if so, split it.",
    )


def _read_workbook(path: Path, data: bytes, header_rank: HeaderRank) -> dict[str, list[TableRow]]:
    with (
        parsing(RunError, f"{path} is damaged, or is not an .xlsx workbook", _SAVE_AS),
        zipfile.ZipFile(io.BytesIO(data)) as archive,
    ):
        if sum(entry.file_size for entry in archive.infolist()) > MAX_LIST_BYTES:
            raise _too_large(path)
        sheets = read_sheets(path, data, header_rank)
    return {name: _limited(path, _sheet_rows(sheet)) for name, sheet in sheets.items()}


def _sheet_rows(sheet: Sheet) -> Iterator[TableRow]:
    for line, cells in sheet.items():
        row = _tidy(line, cells)
        if row:
            yield row
