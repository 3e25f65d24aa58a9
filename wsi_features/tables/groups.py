"""Dividing patients into groups: by a column's values, at its median, or by a condition such as `age>=65`."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from statistics import median

from wsi_features.base.errors import RunError
from wsi_features.tables.cells import is_missing, value_key
from wsi_features.tables.conditions import Condition
from wsi_features.tables.disclosure import names_a_person
from wsi_features.tables.labels import Labels, read_column

UNKNOWN = "unknown"
MOST_NUMBERED_GROUPS = 10
_MOST_CLASSES = 30
_HALF = re.compile(r"(up to|over) -?[\d.e+-]+")
_OPPOSITES = {">": "<=", ">=": "<", "<": ">=", "<=": ">", "=": "!=", "!=": "="}


def condition_in(name: str, find_title: Callable[[str], str | None]) -> Condition | None:
    """Read a name as a condition, with the column's own title. A column that has this very name is no condition."""
    if find_title(name):
        return None
    with suppress(RunError):
        parsed = Condition.parse(name, find_title)
        return parsed._replace(name=find_title(parsed.name) or parsed.name)
    return None


def sides(condition: Condition, holds: Mapping[str, bool | None]) -> dict[str, str]:
    """Name the side of the condition that each patient or slide lies on, where that is known."""
    opposite = condition._replace(sign=_OPPOSITES[condition.sign])
    return {name: str(condition if answer else opposite) for name, answer in holds.items() if answer is not None}


def known_cells(title: str, cells: Mapping[str, str]) -> dict[str, str]:
    """Keep the cells that say something, in one spelling. None or a dash is a class, but is no number."""
    known = {name for name, cell in cells.items() if not is_missing(cell)}
    with suppress(RunError):  # an unclear column is taken as text
        known = set(read_column(title, cells).values)
    spellings: dict[str, str] = {}
    respelt = {}
    for name, cell in cells.items():
        if name in known:
            respelt[name] = spellings.setdefault(value_key(cell), cell)
    return respelt


def split_at_median(title: str, cells: Mapping[str, str], tested: Collection[str] = ()) -> dict[str, str]:
    """Make two groups of a column of many numbers, at the median of the `tested` or of all. Other columns stay."""
    groups = dict(cells)
    try:
        labels = read_column(title, cells)
    except RunError:
        return groups
    if labels.classes or len(set(labels.values.values())) <= MOST_NUMBERED_GROUPS:
        return groups
    tested_values = [labels.values[name] for name in tested if name in labels.values]
    middle = median(tested_values or labels.values.values())
    for name, value in labels.values.items():
        side = "over" if value > middle else "up to"
        groups[name] = f"{side} {middle:g}"
    return groups


def without_halves(cells: Mapping[str, str]) -> dict[str, str]:
    """Drop the names that `split_at_median` gave, if the other cells are numbers. They fit no other median."""
    others = {name: cell for name, cell in cells.items() if not _HALF.fullmatch(cell)}
    if others and not numbers_or_classes("", others).classes:
        return others
    return dict(cells)


def numbers_or_classes(title: str, cells: Mapping[str, str]) -> Labels:
    """Read a column for a summary. One that mixes numbers and text, as the stages 1, 2 and 3a do, holds classes."""
    with suppress(RunError):
        return read_column(title, cells)
    known = known_cells(title, cells)
    classes = sorted(set(known.values()))
    return Labels({name: classes.index(cell) for name, cell in known.items()}, classes)


def require_describable(title: str, cells: Mapping[str, str]) -> None:
    """Refuse names, dates and free text, which a table of patients would list one by one."""
    count = len(numbers_or_classes(title, cells).classes or ())
    if count <= _MOST_CLASSES:
        if names_a_person(title) and len(set(cells.values())) > len(cells) / 2:
            raise RunError(
                f"The column {title} seems to identify each patient, so it cannot be described.",
                "Leave it out of --describe. If it identifies nobody, give it another title.",
            )
        return
    try:
        read_column(title, cells)
    except RunError as error:
        raise RunError(error.cause, "Correct that cell, or do not --describe the column.") from error
    raise RunError(
        f"The column {title} has {count:,} different words, too many to describe.",
        "Give --describe a column of numbers, or of a few classes.",
    )


def in_order(groups: Iterable[str]) -> list[str]:
    """Sort the names of groups, with 10 after 9, the lower half before the upper, and the unknown last."""

    def place(name: str) -> tuple[bool, bool, str, str]:
        padded = re.sub(r"(?<![.\d])\d+", lambda digits: digits[0].zfill(9), name)
        return name == UNKNOWN, not name.startswith("up to "), padded, name

    return sorted(set(groups), key=place)
