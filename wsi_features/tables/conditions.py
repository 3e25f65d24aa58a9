"""A condition such as `age>40` or `centre=C,D`. It is parsed, and never evaluated as code."""

import csv
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from wsi_features.base.errors import RunError
from wsi_features.tables.cells import is_missing, readings, same_value, some
from wsi_features.tables.dates import read_dates, read_limit
from wsi_features.tables.labels import BOUND, read_column

_SIGN = re.compile(r"[<>!=]=|<>|[<>=≥≤≠]")
_SYNONYMS = {"==": "=", "<>": "!=", "≠": "!=", "≥": ">=", "≤": "<="}
_ORDERS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
_LISTED_VALUES = 30
_EXAMPLES = "Write it like 'age>40', stain=HE, centre=C,D or 'grade!=1'. A shell needs the quotes around <, > and !."


class Condition(NamedTuple):
    """A column's name, a sign such as `>=`, and what the column is compared with."""

    name: str
    sign: str
    value: str

    @classmethod
    def parse(cls, text: str, find_title: Callable[[str], str | None]) -> "Condition":
        """Split the text after the longest title, since a title such as `age>=65` may hold a sign itself."""
        splits = []
        for match in _SIGN.finditer(text):
            name = text[: match.start()].strip()
            sign = _SYNONYMS.get(match[0], match[0])
            value = text[match.end() :].strip()
            splits.append(cls(name, sign, value))
        if not splits:
            raise RunError(f"{text!r} is not a condition.", _EXAMPLES)
        for split in reversed(splits):
            if find_title(split.name):
                return split
        return splits[0]

    def __str__(self) -> str:
        return "".join(self)

    def test(self, cells: Mapping[str, str], column: list[str]) -> dict[str, bool | None]:
        """Test the cells, which are by slide. None means that the cell does not say. `column` has every value."""
        if self.sign in _ORDERS:
            return dict.fromkeys(cells) | self._compare(cells)
        wants_equal = self.sign == "="
        if not self.value:  # `stain=` asks for the blank cells
            return {slide_id: is_missing(cell) == wants_equal for slide_id, cell in cells.items()}
        wanted = self._values(column)
        answers: dict[str, bool | None] = {}
        for cell in set(cells.values()):
            if any(same_value(cell, value) for value in wanted):
                answers[cell] = wants_equal
            elif is_missing(cell):
                answers[cell] = None
            else:
                answers[cell] = not wants_equal
        return {slide_id: answers[cell] for slide_id, cell in cells.items()}

    def _values(self, column: list[str]) -> list[str]:
        """Read the value as one or as a list, by which of the two occurs in the column."""

        def occurs(value: str) -> bool:
            return any(same_value(value, cell) for cell in column)

        reader = csv.reader(self.value.splitlines(), skipinitialspace=True)
        first_line = next(reader, [""])
        parts = [part.strip() for part in first_line]
        absent = [part for part in parts if not occurs(part)]
        if not occurs(self.value):
            if absent:
                values = some([repr(cell) for cell in sorted(column) if cell], _LISTED_VALUES)
                remedy = f"The values are: {values}." if any(column) else "That column is blank. Fill it in."
                raise RunError(f"No slide has {absent[0]!r} as its {self.name}.", remedy)
            return parts
        if len(parts) > 1 and not absent:
            raise RunError(
                f"In {self}, {self.value} could be one value or several.", "Put double quotes around each value."
            )
        return [self.value]  # the comma is part of it, as in 0,5

    def _compare(self, cells: Mapping[str, str]) -> dict[str, bool | None]:
        compare: Callable[[Any, Any], bool] = _ORDERS[self.sign]
        if re.fullmatch(r"\d{4}-\d\d?-\d\d?", self.value):
            day = read_limit(self.name, self.value)
            return {slide_id: compare(date, day) for slide_id, date in read_dates(self.name, cells).items()}
        limit = self._limit()
        numbers = read_column(self.name, cells)
        if numbers.classes:
            raise RunError(
                f"{self} needs numbers, and {self.name} holds {some(numbers.classes)}.",
                f"Name the values, as in {self.name}={numbers.classes[0]}. Compare dates with one like 2024-01-31.",
            )
        answers: dict[str, bool | None] = {}
        for slide_id, number in numbers.values.items():
            at_ends = {compare(end, limit) for end in _extremes(cells[slide_id], number)}
            answers[slide_id] = at_ends.pop() if len(at_ends) == 1 else None
        return answers

    def _limit(self) -> float:
        """Read the value as a number. Without a comma, a point is a decimal point."""
        by_sign = readings(self.value)
        if "," not in self.value and "." in by_sign:
            return float(by_sign["."])
        limits = set(by_sign.values())
        if len(limits) != 1:
            raise RunError(
                f"In {self}, {self.value!r} is not plainly one number or date.",
                "Write it like 40, 0.5 or 2024-01-31, and give each condition its own option.",
            )
        return float(limits.pop())


def _extremes(cell: str, number: float) -> list[float]:
    """Return the ends of what a cell may stand for. An age of >89 is above 40, but may or may not be above 95."""
    if not BOUND.fullmatch(cell):
        return [number]
    far_end = math.inf if cell[0] in ">≥" else -math.inf
    includes_number = cell[0] in "≥≤" or cell[1] == "="
    near_end = number if includes_number else math.nextafter(number, far_end)
    return [near_end, far_end]
