"""Records from JSON or JSON Lines, however the file was saved."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wsi_features.base.errors import RunError, brief
from wsi_features.tables.decoding import decoded

_GAP = re.compile(r"[\s\ufeff\x1a]*")


def read_text(path: Path) -> str:
    try:
        return decoded(path.read_bytes())
    except OSError as error:
        raise RunError(f"Cannot read {path}: {brief(error)}.", "Check the path.") from error


def read_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each top-level value, with the line on which it starts."""
    text = read_text(path)
    decoder = json.JSONDecoder()
    start = 0
    end = 0
    line = 1
    while True:
        gap = _GAP.match(text, end)
        if not gap or gap.end() == len(text):
            return
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            reason = f"{error.msg}, on line {error.lineno}" if isinstance(error, json.JSONDecodeError) else "too deep"
            raise RunError(
                f"{path}, line {line}: this is not valid JSON ({reason}).", "Write one JSON object on each line."
            ) from error
        yield line, value


def read_records(path: Path, keys: tuple[str, ...]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each record, with its place for messages.

    A record with none of `keys` may instead hold records, as splits do.
    """
    for line, value in read_values(path):
        records = _records_in(value, keys)
        for number, record in enumerate(records, 1):
            where = f"{path}, line {line}" if record is value else f"{path}, record {number}"
            if not isinstance(record, dict):
                raise RunError(f"{where}: {str(record)[:40]!r} is not an object.", f'Write {{"{keys[0]}": "..."}}.')
            yield where, record


def _records_in(value: Any, keys: tuple[str, ...]) -> list[Any]:
    """List the records that a top-level value holds, or else the value itself."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict) or _is_record(value, keys):
        return [value]
    records: list[Any] = []
    for member in value.values():
        candidates = member if isinstance(member, list) else [member]
        if any(_is_record(candidate, keys) for candidate in candidates):
            records += candidates
    return records or [value]


def _is_record(value: Any, keys: tuple[str, ...]) -> bool:
    return isinstance(value, dict) and any(key in value for key in keys)
