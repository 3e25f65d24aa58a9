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
    """Return each top-level value, with the line on which it starts."""
    text, decoder = read_text(path), json.JSONDecoder()
    start, end, line = 0, 0, 1
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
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
    """Return each record, with its place for messages.

    A record with none of `keys` may instead hold records, as splits do.
    """
    for line, value in read_values(path):
        records = list(_unwrapped(value, keys))
        for number, record in enumerate(records, 1):
            where = f"{path}, line {line}" if record is value else f"{path}, record {number}"
            if not isinstance(record, dict):
                raise RunError(f"{where}: {str(record)[:40]!r} is not an object.", f'Write {{"{keys[0]}": "..."}}.')
            yield where, record


def _unwrapped(value: Any, keys: tuple[str, ...]) -> Iterator[Any]:
    def is_record(item: Any) -> bool:
        return isinstance(item, dict) and any(key in item for key in keys)

    if isinstance(value, list):
        yield from value
    elif isinstance(value, dict) and not is_record(value):
        lists = (item if isinstance(item, list) else [item] for item in value.values())
        yield from [record for items in lists if any(map(is_record, items)) for record in items] or [value]
    else:
        yield value
