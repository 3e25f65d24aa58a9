"""The unit of time that a column's title or a cell names."""

import re
from collections.abc import Iterable

_UNITS = r"(?<![a-z])(day|week|month|year)s?(?![a-z])"


def unit_named_in(texts: Iterable[str]) -> str | None:
    """Give, in the singular, the unit of time that the texts name, if they name exactly one."""
    units = set(re.findall(_UNITS, " ".join(texts).lower()))
    return units.pop() if len(units) == 1 else None


def differing_units(texts: Iterable[str]) -> str | None:
    """Word the units, as in "days and months", if one text names one and another text another."""
    units = {unit_named_in([text]) for text in texts}
    named = sorted(f"{unit}s" for unit in units if unit)
    return " and ".join(named) if len(named) > 1 else None
