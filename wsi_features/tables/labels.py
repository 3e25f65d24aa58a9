"""What a column of the cohort's table holds: numbers or classes. The whole column decides, never one cell."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

from wsi_features.base.errors import RunError
from wsi_features.tables.cells import is_blank, is_missing, readings, same_value, value_key

BOUND = re.compile(r"[<>≤≥]=? ?(.+)")  # a cell such as >89
_MOST_CODES = 3  # with no more distinct numbers than this, >2 is likelier a class


@dataclass(frozen=True)
class Labels:
    """The labels by slide, without the slides that have none. With `classes`, each value is an index into them."""

    values: Mapping[str, float]
    classes: list[str] | None = None
    warning: str = ""
    merges_spellings: bool = False

    def warning_with_remedy(self, option: str) -> str:
        """Add to a warning about merged spellings that `option` keeps them apart."""
        if self.merges_spellings:
            return f"{self.warning} To keep them apart, give {option}."
        return self.warning


def read_column(
    title: str, cells: Mapping[str, str], classes: Sequence[object] | None = None, *, option: str = "classes=[...]"
) -> Labels:
    """Read the cells, which are by slide. Raises RunError if they can be read in more than one way.

    `option` is how the user gives `classes`, for that error's remedy.
    """
    if classes is not None:
        return _given_classes(title, cells, [str(name) for name in classes])
    cells = {slide_id: cell for slide_id, cell in cells.items() if not is_missing(cell)}
    numbers = {slide_id: cell for slide_id, cell in cells.items() if readings(cell)}
    if not numbers:
        return _classes(title, cells, lambda slide_id: value_key(cells[slide_id]))
    bounds = _bounds(cells)
    warning = ""
    if bounds and len(set(numbers.values())) > _MOST_CODES:
        numbers |= bounds
        first = next(iter(bounds))
        warning = f"In the column {title}, {len(bounds):,} value(s) such as {cells[first]!r} are taken as their bound."
    for slide_id, cell in cells.items():
        if slide_id not in numbers and not is_blank(cell):
            other, number = next(iter(numbers.items()))
            raise RunError(
                f"The column {title} mixes numbers and text: {other} has {number!r}, and {slide_id} has {cell!r}.",
                f"Correct or empty that cell. If the column is a label of classes, name them in order with {option}.",
            )
    values = _numbers(title, numbers)
    kind = int if all(value == int(value) for value in values.values()) else float
    return Labels({slide_id: kind(value) for slide_id, value in values.items()}, warning=warning)


def numbers_as_classes(title: str, cells: Mapping[str, str]) -> Labels:
    """Take each number for a class, in ascending order. A class keeps the spelling that was typed."""
    cells = {slide_id: cell for slide_id, cell in cells.items() if not is_blank(cell)}
    values = _numbers(title, cells)
    # A table that pandas has saved with blanks in it has 1.0 where 1 was typed.
    typed = {slide_id: re.sub(r"[.,]0$", "", cell) for slide_id, cell in cells.items()}
    return _classes(title, typed, values.__getitem__, by_name=False)


def _bounds(cells: Mapping[str, str]) -> dict[str, str]:
    """Find the cells that state only a bound, and return its number. Archives write the oldest patients' age as >89."""
    bounds = {}
    for slide_id, cell in cells.items():
        match = BOUND.fullmatch(cell)
        if match and readings(match[1]):
            bounds[slide_id] = match[1]
    return bounds


def _decimal_signs(cells: Collection[str]) -> list[str]:
    """List the decimal signs with which every cell is a number. Where there is no comma at all, it is the point."""
    signs = []
    for sign in ".,":
        if all(sign in readings(cell) for cell in cells):
            signs.append(sign)
    if len(signs) == 2 and not any("," in cell for cell in cells):
        return ["."]
    return signs


def _numbers(title: str, cells: Mapping[str, str]) -> dict[str, Decimal]:
    """Read each cell as a number, and refuse one whose value the column leaves open."""
    signs = _decimal_signs(cells.values())
    values = {}
    for slide_id, cell in cells.items():
        # 1.234 beside 0,5 is as likely to come from another list as to be a thousand.
        is_open = not signs or (signs == [","] and "," not in cell)
        possible = sorted({value for sign, value in readings(cell).items() if is_open or sign in signs})
        if len(possible) > 1:
            raise RunError(
                f"In the column {title}, {slide_id}'s {cell!r} could be {possible[0]:f} or {possible[1]:f}.",
                "Write the column with decimal points, and without separators for thousands.",
            )
        values[slide_id] = possible[0]
    return values


def _classes(
    title: str, cells: Mapping[str, str], key_of: Callable[[str], Hashable], *, by_name: bool = True
) -> Labels:
    """Make one class of the slides that have the same key. The classes are sorted by their names, or their keys."""
    spellings: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for slide_id, cell in cells.items():
        spellings[key_of(slide_id)][cell] += 1
    names = {key: _usual_spelling(counts) for key, counts in spellings.items()}
    keys = sorted(names, key=names.__getitem__ if by_name else None)  # type: ignore[type-var, arg-type]
    classes = [names[key] for key in keys]
    numbers = {key: number for number, key in enumerate(keys)}
    values = {slide_id: numbers[key_of(slide_id)] for slide_id in cells}
    merged = []
    for counts in spellings.values():
        if len(counts) > 1:
            merged.append(" and ".join(repr(spelling) for spelling in sorted(counts)))
    if not merged:
        return Labels(values, classes or None)
    warning = f"In the column {title}, {'; '.join(merged)} are taken as one class."
    return Labels(values, classes, warning, merges_spellings=True)


def _usual_spelling(counts: Counter[str]) -> str:
    """Choose the most frequent spelling, and of equally frequent ones that in lower case."""
    return max(counts, key=lambda spelling: (counts[spelling], spelling))


def _given_classes(title: str, cells: Mapping[str, str], classes: list[str]) -> Labels:
    if len(set(classes)) != len(classes) or not classes:
        raise RunError(f"The classes {classes} are empty, or name one twice.", "Name each class once.")
    numbers = {cell: _matches(cell, classes) for cell in set(cells.values())}
    values = {}
    for slide_id, cell in cells.items():
        if len(numbers[cell]) == 1:
            values[slide_id] = numbers[cell][0]
        elif numbers[cell] or not is_blank(cell):
            raise RunError(
                f"The {title} of {slide_id}, {cell!r}, is not exactly one of the classes {', '.join(classes)}.",
                "Add it to classes, correct the list, or leave the slide out.",
            )
    return Labels(values, classes)


def _matches(cell: str, classes: list[str]) -> list[int]:
    """Return the number of each class that a cell could mean."""
    if cell in classes:
        return [classes.index(cell)]
    return [number for number, name in enumerate(classes) if same_value(cell, name)]
