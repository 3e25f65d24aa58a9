"""Where pre-cut tiles lie, as far as their names say it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_START = r"(?<![a-z])"
_IS = r"[_=-]?"
_AND = r"[_, -]*"
_X = rf"x{_IS}(?P<x>\d+)"
_Y = rf"y{_IS}(?P<y>\d+)"
_COLUMN = rf"c(?:ol(?:umn)?)?{_IS}(?P<x>\d+)"
_ROW = rf"r(?:ow)?{_IS}(?P<y>\d+)"
_FORMS = {
    "qupath": r"\[(?:d=[\d.]+,)?x=(?P<x>\d+),y=(?P<y>\d+),w=(?P<width>\d+),h=\d+",
    "histolab": r"tile_\d+_level\d+_(?P<x>\d+)-(?P<y>\d+)-(?P<right>\d+)-\d+$",
    "x, y": rf"{_START}{_X}{_AND}{_Y}(?:{_AND}w{_IS}(?P<width>\d+))?",
    "y, x": rf"{_START}{_Y}{_AND}{_X}",
    "suffixes": r"(?<!\d)(?P<x>\d+)x_(?P<y>\d+)y",
    "column, row": rf"{_START}{_COLUMN}{_AND}{_ROW}",
    "row, column": rf"{_START}{_ROW}{_AND}{_COLUMN}",
    "brackets": r"\((?P<x>\d+), ?(?P<y>\d+)\)",
    "only numbers": r"^(?P<x>\d+)[_,-](?P<y>\d+)$",
    "last numbers": r"(?<![a-z\d])(?P<x>\d+)[_,-](?P<y>\d+)(?:[_-][a-z]+\d*)?$",
}
_COUNTED = ("column, row", "row, column")
_UNLABELLED = ("only numbers", "last numbers")
_LARGEST = 2**31


class TilePositions(NamedTuple):
    """The tiles' corners, and the side of one in the same unit.

    `kind` is `pixels` where the names give them, `grid` where they count columns and rows, and else `unknown`.
    """

    kind: str
    coords: np.ndarray
    side: int


def positions_of(names: Sequence[str], size: int) -> TilePositions:
    """Read the positions of tiles that are `size` pixels wide. Unless all names agree on them, each is (-1, -1)."""
    unknown = TilePositions("unknown", np.full((len(names), 2), -1, np.int64), size)
    form, matches = _matches(names)
    pairs = [(int(match["x"]), int(match["y"])) for match in matches]
    if not pairs or len(set(pairs)) < len(pairs) or max(max(pair) for pair in pairs) >= _LARGEST:
        return unknown
    coords = np.array(pairs, np.int64)
    if form in _COUNTED:
        return TilePositions("grid", coords * size, size)
    stated_side = max(_stated_side(match) for match in matches)
    if stated_side:
        return TilePositions("pixels", coords, stated_side)
    gaps = _gaps(coords)
    gap = np.median(gaps)
    is_line = not np.ptp(coords, axis=0).all()
    if form in _UNLABELLED and is_line and (coords % size).any():  # as a slide's number and a counter are
        return unknown
    if gap == 1 and form != "last numbers":  # those may as well number a section and its tiles
        return TilePositions("grid", coords * size, size)
    if gap < size / 4:
        return unknown
    # Neighbours that touch are further apart than their size if the names count the pixels of a finer level.
    is_finer = len(coords) > 3 and gap == gaps.min() and size < gap <= 16 * size
    return TilePositions("pixels", coords, int(gap) if is_finer else size)


def are_of_one_slide(names: Sequence[str]) -> bool:
    """Whether the names differ only in a position, or in a counter at their end."""
    form, matches = _matches(names)
    if form in _UNLABELLED and len({match["x"] for match in matches}) > 1:
        coords = np.array([(match["x"], match["y"]) for match in matches], float)
        return form == "only numbers" or np.median(_gaps(coords)) > 1
    return bool(matches) or len({_stem(name).rstrip("0123456789") for name in names}) == 1


def _matches(names: Sequence[str]) -> tuple[str, list[re.Match[str]]]:
    """Find the first form that all names have. There are no matches if what precedes it tells of several slides."""
    stems = [_stem(name) for name in names]
    for form, pattern in _FORMS.items():
        search = re.compile(pattern, re.I).search
        if not stems or not search(stems[0]):
            continue
        searched = [search(stem) for stem in stems]
        matches = [match for match in searched if match]
        if len(matches) < len(stems):
            continue
        starts = {match.string[: match.start()] for match in matches}
        is_counter = len(starts) == len(stems) and len({re.sub(r"\d+\D*$", "", start) for start in starts}) == 1
        if len(starts) == 1 or is_counter:
            return form, matches
        return form, []
    return "", []


def _stem(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0]


def _stated_side(match: re.Match[str]) -> int:
    parts = match.groupdict()
    if "right" in parts:
        return max(0, int(parts["right"]) - int(parts["x"]))
    return int(parts.get("width") or 0)


def _gaps(coords: np.ndarray) -> np.ndarray:
    """Measure how far each tile is from its nearest neighbour, along the axis on which that is further."""
    from scipy.spatial import KDTree

    return KDTree(coords).query(coords, k=2, p=np.inf)[0][:, 1]
