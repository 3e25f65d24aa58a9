"""A column of dates. The whole column decides whether the day or the month comes first."""

from collections.abc import Mapping

import pandas as pd

from wsi_features.base.errors import RunError
from wsi_features.tables.cells import is_blank

_FORMATS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%d%b%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
_REMEDY = "Write the dates as year-month-day, like 2024-01-31."
# Where no date is known, databases and Excel write one such as 1899-12-30, 1900-01-01, 2099-12-31 or 9999-12-31.
_FIRST_REAL_DAY = pd.Timestamp("1900-01-02")
_LAST_REAL_DAY = pd.Timestamp("2098-12-31")


def read_dates(title: str, cells: Mapping[str, str]) -> dict[str, pd.Timestamp]:
    """Read the cells that are neither blank nor a placeholder. Raises RunError if two readings differ."""
    return {slide_id: day for slide_id, day in _days(title, cells).items() if _FIRST_REAL_DAY <= day <= _LAST_REAL_DAY}


def read_limit(title: str, text: str) -> pd.Timestamp:
    """Read the date that a condition compares with, however early or late it is."""
    return _days(title, {"the condition": text})["the condition"]


def _days(title: str, cells: Mapping[str, str]) -> dict[str, pd.Timestamp]:
    """Read the cells that are not blank, without their time of day."""
    slides = pd.Index([slide_id for slide_id, cell in cells.items() if not is_blank(cell)], dtype=object)
    typed = pd.Series([cells[slide_id] for slide_id in slides], slides, dtype=object)
    days = typed.str.replace(r"[ T]\d+:\d\d.*", "", regex=True)
    days = days.str.replace(r"[./]", "-", regex=True)
    days = days.str.replace("9999", "2099")  # both are placeholders, and pandas 2 reads no date after 2262
    attempts = [pd.to_datetime(days, format=style, errors="coerce") for style in _FORMATS]
    whole = [dates for dates in attempts if dates.notna().all()]
    if not whole:
        best = max(attempts, key=lambda dates: dates.count())
        slide_id = str(best.isna().idxmax())  # the first that it cannot read
        raise RunError(f"In the column {title}, {slide_id}'s {typed[slide_id]!r} cannot be read as a date.", _REMEDY)
    if not whole[0].equals(whole[-1]):
        example = typed[whole[0] != whole[-1]].iloc[0]
        raise RunError(f"In the column {title}, {example!r} could begin with the day or with the month.", _REMEDY)
    return dict(zip(typed.index, whole[0], strict=True))
