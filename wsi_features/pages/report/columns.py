"""The list's columns in the report: how each is read, and whether the features give it away."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from wsi_features.base.errors import RunError
from wsi_features.evaluation.statistics.recognition import Neighbourhood, Recognition, not_tested
from wsi_features.tables.cells import is_blank, title_key, value_key
from wsi_features.tables.labels import numbers_as_classes, read_column
from wsi_features.tables.patients import is_site, patient_titles

Row = dict[str, Any]

_BATCH = re.compile(r"(.*batch|(stain|staining|scan|scanning)?(run|lot|plate|rack|tray))(id|name|number|no|nr)?")
_FEW_GROUPS = 12


def describe_columns(slides: Sequence[Row], finished: Sequence[Row], neighbourhood: Neighbourhood | None) -> list[Row]:
    """Describe the scanner, and then the list's columns. Each slide gets its `numbers` and its `classes`."""
    columns: list[Row] = [{"title": "Scanner", "key": None, "is_number": False, "is_site": True}]
    for title in dict.fromkeys(title for slide in slides for title in slide["columns"]):
        is_number = _read_into_slides(title, slides)
        columns.append({"title": title, "key": title, "is_number": is_number, "is_site": _is_batch(title)})
    for column in columns:
        column |= {"score": None, "is_flagged": False, "is_open": False}
        if neighbourhood and not patient_titles([column["title"]]):  # a slide's neighbours are never its own patient's
            column |= _test_column(column, finished, neighbourhood)
    return columns


def _is_batch(title: str) -> bool:
    """Whether the column says where or with which others a slide was made. Its numbers are then names."""
    name = title.rpartition(".")[2]
    return is_site(title) or is_site(name) or bool(_BATCH.fullmatch(title_key(name)))


def _read_into_slides(title: str, slides: Sequence[Row]) -> bool:
    """Read a column as `train` does, into the slides, and say whether it holds numbers."""
    cells = {slide["id"]: slide["columns"].get(title, "") for slide in slides}
    try:
        labels = read_column(title, cells)
        if _is_batch(title) and not labels.classes:
            labels = numbers_as_classes(title, cells)
    except RunError:  # an unclear column is shown as text
        spellings: dict[str, str] = {}
        for slide in slides:
            cell = cells[slide["id"]]
            if not is_blank(cell):
                slide["classes"][title] = spellings.setdefault(value_key(cell), cell)
        return False
    for slide in slides:
        if slide["id"] not in labels.values:
            continue
        value = labels.values[slide["id"]]
        if labels.classes:
            slide["classes"][title] = labels.classes[int(value)]
        else:
            slide["numbers"][title] = value
    return bool(labels.values) and not labels.classes


def _test_column(column: Row, finished: Sequence[Row], neighbourhood: Neighbourhood) -> Row:
    """Test a column, and say in words what was found, or why nothing could be."""
    key = column["key"]
    remark = ""
    if column["is_number"]:
        numbers = np.array([slide["numbers"].get(key, np.nan) for slide in finished], float)
        values = np.array(["" if np.isnan(number) else f"{number:.12g}" for number in numbers])
        recognition, remark = _test_numbers(numbers, values, neighbourhood)
    else:
        values = np.array([slide["classes"].get(key, "") if key else slide["scanner"] for slide in finished])
        recognition = neighbourhood.recognition(values, values != "")
    if recognition:
        return {
            "score": recognition.score,
            "is_flagged": recognition.is_flagged,
            "is_open": recognition.is_open,
            "verdict": recognition.verdict(column["title"]) + remark,
        }
    if len(set(values) - {""}) < 2:
        return {"verdict": f"{column['title']} does not vary among these slides, so there is nothing to test."}
    return {"is_open": True, "verdict": not_tested(column["title"])}


def _test_numbers(
    numbers: np.ndarray, names: np.ndarray, neighbourhood: Neighbourhood
) -> tuple[Recognition | None, str]:
    """Test numbers both as groups and as an amount, since those that repeat may name groups whatever their title."""
    is_known = names != ""
    count = len(set(names[is_known]))
    as_groups = None
    if count <= is_known.sum() / 2:
        as_groups = neighbourhood.recognition(names, is_known)
    if count <= 2:
        return as_groups, ""
    as_amount = neighbourhood.recognition(numbers, is_known, is_amount=True)
    if as_amount and as_amount.is_flagged:
        return as_amount, ""
    if as_groups and (as_groups.is_flagged or count <= _FEW_GROUPS):
        return as_groups, ""
    return as_amount, " That takes it as an amount, and not as numbered groups."
