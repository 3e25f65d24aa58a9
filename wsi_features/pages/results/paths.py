"""Keeping paths out of a page that may be sent on, since a folder's name can be a user's or a patient's."""

import os
import re
from pathlib import Path

_WORD = r"[^/\s'\"`]+"
_FOLDER = rf"(?:{_WORD}(?<![.,;:]) ){{0,3}}{_WORD}/"  # its name may have a few spaces
_FROM_A_ROOT = rf"(?<![\w/])(?:\w+:/|~|\.\.?)?/(?:(?![^/\s]*\.\w+ ){_FOLDER})+"
_BEFORE_A_FILE = r"(?:[\w.-]+/)+(?=[\w.-]+\.[a-z]\w+)"
_FOLDERS = re.compile(f"{_FROM_A_ROOT}|{_BEFORE_A_FILE}")
_PATH_OF_A_FOLDER = re.compile(rf"(?>{_FROM_A_ROOT})(?!{_WORD}\.\w)(?:{_WORD}(?<![.,;:)]))?")


def without_folders(message: str) -> str:
    """Shorten each path in a message to its file's name. A folder's name goes too, since it may be a home."""
    return _FOLDERS.sub("", _PATH_OF_A_FOLDER.sub("…", message))


def way_to_features(page_folder: Path, features: Path, *, is_grid: bool) -> str:
    """Give the features' folder relative to the page, or nothing if that would name any other folder."""
    way = Path(os.path.relpath(features.resolve(), page_folder.resolve()))
    names = [name for name in way.parts if name != os.pardir]
    return way.as_posix() if len(names) <= 1 + is_grid else ""
