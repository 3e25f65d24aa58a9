"""What a column of the cohort's table holds: numbers or classes. The whole column decides, never one cell."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from wsi_features.errors import RunError

_MISSING = {"", "na", "n/a", "#n/a", "n.a.", "nan", "<na>", "'--", "[not available]"}
_MISSING_AMONG_NUMBERS = {"-", "--", "?", ".", "none", "null"}  # among words, each may be a class
_NUMBER = r"[+-]?((\d+|[1-9]\d{{0,2}}([{group}' ]\d{{3}})+)([{point}]\d*)?|[{point}]\d+)(e[+-]?\d+)?"
_STYLES = [(re.compile(_NUMBER.format(point=point, group=group)), point, group) for point, group in (".,", ",.")]
_GIVE_CLASSES = "Correct the list, or name the classes in order, with classes=[...]."


@dataclass(frozen=True)
class Labels:
    """By slide, without those that have none. With `classes`, each value is an index into them."""

    values: Mapping[str, float]
    classes: list[str] | None = None
    warning: str = ""


def folded(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).replace("\u2212", "-").casefold().split())


def is_missing(cell: str) -> bool:
    return folded(cell) in _MISSING


def is_blank(cell: str) -> bool:
    """For a column of names, in which no word for nothing is a name."""
    return folded(cell) in _MISSING | _MISSING_AMONG_NUMBERS


def read_column(title: str, cells: Mapping[str, str], classes: Sequence[object] | None = None) -> Labels:
    """`cells` are by slide. Raises RunError if they can be read in more than one way."""
    if classes is not None:
        return _given_classes(title, cells, [str(name) for name in classes])
    cells = {slide_id: cell for slide_id, cell in cells.items() if not is_missing(cell)}
    numbers = {slide_id: cell for slide_id, cell in cells.items() if any(_readings(cell))}
    if not numbers:
        return _classes(title, cells)
    for slide_id, cell in cells.items():
        if slide_id not in numbers and not is_blank(cell):
            other, number = next(iter(numbers.items()))
            raise RunError(
                f"The column {title} mixes numbers and text: {other} has {number!r}, and {slide_id} has {cell!r}.",
                _GIVE_CLASSES,
            )
    return Labels(_numbers(title, numbers))


def same_value(first: str, second: str) -> bool:
    numbers = {item[0] for item in _readings(first) if item} & {item[0] for item in _readings(second) if item}
    return folded(first) == folded(second) or bool(numbers)


def _readings(cell: str) -> list[tuple[float] | None]:
    """With a decimal point, and with a decimal comma. In a tuple, so that 0 is not taken for none."""
    text, readings = folded(cell), []
    for pattern, point, group in _STYLES:
        value = float(re.sub(f"[{group}' ]", "", text).replace(point, ".")) if pattern.fullmatch(text) else math.inf
        readings.append((value,) if math.isfinite(value) else None)
    return readings


def _numbers(title: str, cells: Mapping[str, str]) -> dict[str, float]:
    readings = {slide_id: _readings(cell) for slide_id, cell in cells.items()}
    styles = [style for style in (0, 1) if all(both[style] for both in readings.values())]
    if len(styles) == 2 and not any("," in cell for cell in cells.values()):
        styles = [0]
    values = {}
    for slide_id, both in readings.items():
        possible = sorted({item[0] for style in styles or (0, 1) if (item := both[style])})
        # 1.234 beside 0,5 is as likely to come from another list as to be a thousand.
        if styles == [1] and both[0] and both[0] != both[1] and "," not in cells[slide_id]:
            possible = sorted({both[0][0], *possible})
        if len(possible) > 1:
            raise RunError(
                f"In the column {title}, {slide_id}'s {cells[slide_id]!r} could be {possible[0]:g} or {possible[1]:g}.",
                "Write the column with decimal points, and without separators for thousands.",
            )
        values[slide_id] = possible[0]
    is_whole = all(value.is_integer() for value in values.values())
    return {slide_id: int(value) if is_whole else value for slide_id, value in values.items()}


def _classes(title: str, cells: Mapping[str, str]) -> Labels:
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for cell in cells.values():
        spellings[_class_key(cell)][cell] += 1
    # The usual spelling names the class; of equally usual ones, that in lower case.
    names = {key: max(counts, key=lambda name: (counts[name], name)) for key, counts in spellings.items()}
    classes = sorted(names.values())
    numbers = {name: number for number, name in enumerate(classes)}
    merged = [" and ".join(map(repr, sorted(counts))) for counts in spellings.values() if len(counts) > 1]
    warning = f"In the column {title}, {'; '.join(merged)} are taken as one class. To keep them apart, give classes=."
    values = {slide_id: numbers[names[_class_key(cell)]] for slide_id, cell in cells.items()}
    return Labels(values, classes or None, warning if merged else "")


def _class_key(cell: str) -> str:
    return folded(cell).rstrip(".")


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


def _matches(cell: str, classes: Iterable[str]) -> list[int]:
    names = list(classes)
    return [names.index(cell)] if cell in names else [n for n, name in enumerate(names) if same_value(cell, name)]
