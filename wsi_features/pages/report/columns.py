"""The list's columns in the report: how each is read, and whether the features give it away."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wsi_features.errors import RunError
from wsi_features.evaluation.statistics.recognition import Neighbourhood
from wsi_features.tables.cells import is_blank, value_key
from wsi_features.tables.labels import read_column
from wsi_features.tables.patients import is_site

Row = dict[str, Any]


def describe_columns(slides: Sequence[Row], finished: Sequence[Row], nearby: Neighbourhood | None) -> list[Row]:
    """Describe the scanner, and then the list's columns. Each slide gets its `numbers` and its `classes`."""
    columns: list[Row] = [{"title": "Scanner", "key": None, "is_number": False, "is_site": True}]
    for title in dict.fromkeys(title for slide in slides for title in slide["columns"]):
        columns.append({"title": title, "key": title, "is_number": _read(title, slides), "is_site": is_site(title)})
    for column in columns:
        found = _recognition(column, finished, nearby) if nearby else None
        column |= {"score": None, "is_flagged": False}
        if found:
            column |= found._asdict() | {"verdict": found.verdict(column["title"])}
    return columns


def _read(title: str, slides: Sequence[Row]) -> bool:
    """Read a column as `train` does, into the slides, and say whether it holds numbers."""
    cells = {slide["id"]: slide["columns"].get(title, "") for slide in slides}
    try:
        labels = read_column(title, cells)
    except RunError:  # an unclear column is shown as text
        spellings: dict[str, str] = {}
        for slide in slides:
            if not is_blank(cell := cells[slide["id"]]):
                slide["classes"][title] = spellings.setdefault(value_key(cell), cell)
        return False
    for slide in slides:
        if slide["id"] in labels.values and labels.classes:
            slide["classes"][title] = labels.classes[int(labels.values[slide["id"]])]
        elif slide["id"] in labels.values:
            slide["numbers"][title] = labels.values[slide["id"]]
    return bool(labels.values) and not labels.classes


def _recognition(column: Row, finished: Sequence[Row], nearby: Neighbourhood) -> Any:
    key = column["key"]
    if column["is_number"]:
        numbers = np.array([slide["numbers"].get(key, np.nan) for slide in finished], float)
        is_known = np.isfinite(numbers)
        if not column["is_site"] and len(set(numbers[is_known])) > 2:
            return nearby.recognition(numbers, is_known, is_amount=True)
        return nearby.recognition(np.array([f"{number:.12g}" for number in numbers]), is_known)
    values = np.array([slide["classes"].get(key, "") if key else slide["scanner"] for slide in finished])
    return nearby.recognition(values, values != "")
