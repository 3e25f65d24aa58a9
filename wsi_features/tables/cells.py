"""The one rule each for the same title, a blank cell, and the same value."""

import math
import re
import unicodedata
from collections.abc import Collection, Sequence
from decimal import Decimal
from functools import lru_cache

_ARCHIVE_WORDS = (
    *("unknown", "not reported", "not available", "not applicable", "not evaluated", "not allowed to collect"),
    *("not performed", "not done", "not recorded", "missing", "pending", "discrepancy"),
    *("no information", "not asked", "asked but unknown", "unk", "nask", "asku", "navu"),  # REDCap
)
_PROGRAM_WORDS = (
    *("na", "n/a", "n.a.", "nan", "nat", "<na>", "[na]", "'--", "\\n", "$null$", "sysmis"),
    *("#n/a", "#null!", "#value!", "#div/0!", "#ref!", "#name?", "#num!"),  # Excel and SPSS
    *(".", "._", *(f".{letter}" for letter in "abcdefghijklmnopqrstuvwxyz")),  # SAS and Stata
)
_MISSING = {"", *_PROGRAM_WORDS, *_ARCHIVE_WORDS}
_MISSING |= {f"[{words}]" for words in _ARCHIVE_WORDS} | {words.replace(" ", "_") for words in _ARCHIVE_WORDS}
_MAYBE_CLASSES = {"-", "--", "?", "none", "null"}
_NUMBER = r"[+-]?((\d+|[1-9]\d{{0,2}}([{group}' ]\d{{3}})+)([{point}]\d*)?|[{point}]\d+)(e[+-]?\d{{1,4}})?"
_NUMBER_STYLES = [  # the pattern, the decimal sign, and the sign between thousands
    (re.compile(_NUMBER.format(point=".", group=",")), ".", ","),
    (re.compile(_NUMBER.format(point=",", group=".")), ",", "."),
]


@lru_cache(maxsize=4096)
def folded(cell: str) -> str:
    """Even out a cell's letter case, spacing and Unicode forms."""
    plain = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    return " ".join(plain.casefold().split())


@lru_cache(maxsize=4096)
def title_key(title: str) -> str:
    """Make a title's key, by which `Case ID` and `case_id` are one column, but `ER+` and `ER-` are two."""
    stripped = folded(title).strip("_*#:. ")
    key = re.sub(r"(?<=[^\W_])[\s_./-]+(?=[^\W_])", "", stripped)  # without the separators between words
    return key or title


def matching_title(title: str, titles: Collection[str]) -> str | None:
    """Find this very title, or else the only one that has the same key."""
    if title in titles:
        return title
    alike = [other for other in titles if title_key(other) == title_key(title)]
    return alike[0] if len(alike) == 1 else None


def is_missing(cell: str) -> bool:
    """Whether a cell says nothing, in a column of any kind. A database's NULL does, but p53's null pattern does not."""
    return cell == "NULL" or folded(cell) in _MISSING


def is_blank(cell: str) -> bool:
    """Whether a cell says nothing, in a column of names or numbers, where a word such as None is no value either."""
    return is_missing(cell) or folded(cell) in _MAYBE_CLASSES


def unwrapped(cell: str) -> str:
    """Take off the formula in which Excel keeps the zeros of 007."""
    return re.sub(r'^="(.*)"$', r"\1", cell)


@lru_cache(maxsize=4096)
def value_key(cell: str) -> str:
    """Make a value's key, which letter case, a full stop and a spreadsheet's 017 or 17.0 for 17 do not change."""
    text = folded(unwrapped(cell)).rstrip(".")
    whole_number = re.fullmatch(r"'?0*(\d+)([.,]00?)?", text)
    return whole_number[1] if whole_number else text


def same_value(first: str, second: str) -> bool:
    """Whether two cells have one key, or can be read as one number."""
    if value_key(first) == value_key(second):
        return True
    return not set(readings(first).values()).isdisjoint(readings(second).values())


@lru_cache(maxsize=4096)
def readings(cell: str) -> dict[str, Decimal]:
    """Return the number that a cell means with a decimal point and with a decimal comma, by each sign that fits."""
    text = folded(cell)
    numbers = {}
    for pattern, point, group in _NUMBER_STYLES:
        if pattern.fullmatch(text):
            ungrouped = re.sub(f"[{group}' ]", "", text)
            value = Decimal(ungrouped.replace(point, "."))
            if math.isfinite(value):
                numbers[point] = value
    return numbers


def some(names: Sequence[str], most: int = 3) -> str:
    """List the first few names, for a message."""
    text = ", ".join(names[:most])
    if len(names) > most:
        text += ", ..."
    return text
