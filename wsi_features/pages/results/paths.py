"""Keeping paths out of a page that may be sent on, since a name in one can be a user's or a patient's."""

import os
import re
from pathlib import Path

_WORD = r"[^/\s'\"`]+"
_FOLDER = rf"(?:{_WORD}(?<![.,;:]) ){{0,3}}{_WORD}/"  # its name may have a few spaces
_FROM_A_ROOT = rf"(?<![\w/])(?:\w+:/|~|\.\.?)?/(?:(?![^/\s]*\.\w+ ){_FOLDER})+"
_FILE = rf"(?:{_WORD}(?<![.,;:]) ){{0,3}}?{_WORD}\.[a-z]\w+"
_RELATIVE = r"(?:[\w.-]+/)+[\w.-]+\.[a-z]\w+"  # without an ending, it could be a grid and its encoder
_PATH = re.compile(rf"{_FROM_A_ROOT}(?:{_FILE}|{_WORD}(?<![.,;:)]))?|{_RELATIVE}")


def without_paths(message: str) -> str:
    return _PATH.sub("…", message)


def way_to_features(page_folder: Path, features: Path, *, is_grid: bool) -> str:
    """Give the features' folder relative to the page, or nothing if that would name any other folder."""
    way = Path(os.path.relpath(features.resolve(), page_folder.resolve()))
    names = [name for name in way.parts if name != os.pardir]
    most_names = 2 if is_grid else 1  # a grid's folder lies within the output folder
    return way.as_posix() if len(names) <= most_names else ""
