"""The column by which a list says that a slide in doubt is right as we read it. It stays among the labels."""

from collections.abc import Mapping

from wsi_features.tables.cells import folded, title_key

VOUCHED = "vouched"
_TITLES = (VOUCHED, "vouch", "vouchedfor")
_YES = ("yes", "y", "true", "t", "1", "1.0", "1,0", "x", "ok", "✓", "✔", VOUCHED)
_YES_ELSEWHERE = ("ja", "wahr", "waar", "oui", "vrai", "si", "sí", "sì", "sim", "vero", "verdadero", "是")


def vouching_cells(columns: Mapping[str, str]) -> dict[str, str]:
    return {title: cell for title, cell in columns.items() if title_key(title) in _TITLES}


def is_vouched(columns: Mapping[str, str]) -> bool:
    return any(folded(cell) in (*_YES, *_YES_ELSEWHERE) for cell in vouching_cells(columns).values())


def is_unvouched(columns: Mapping[str, str]) -> bool:
    """Whether the list has the column, and does not say yes in it."""
    return bool(vouching_cells(columns)) and not is_vouched(columns)


def how_to_give(slide_id: str, line: int, title: str, value: str) -> str:
    """Say how to get a value into the list, as the end of a remedy. `line` is 0 if there is no list."""
    if line:
        return "Then run the same command again."
    return (
        f"Without a list, save the two lines slide_id,{title} and {slide_id},{value} as list.csv, "
        "and run again with --csv list.csv and the slide's folder as --slides."
    )
