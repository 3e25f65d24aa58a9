"""Finding the files that a list's rows stand for."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from wsi_features.errors import RunError, UnitError
from wsi_features.options import home_expanded
from wsi_features.slides.readers import dicom
from wsi_features.slides.readers.files import slide_fingerprint
from wsi_features.slides.readers.names import PICTURE_SUFFIXES, base_name, folded, suffix_of, without_suffix

_BAG_SUFFIXES = (".h5", "_patches.h5", ".coordinates.meta.json", ".coordinates.npz", ".patch.h5", ".features.h5")
# Where we, CLAM and TRIDENT put pictures that carry the slides' own names.
_PREVIEW_FOLDERS = ("overlays", "masks", "stitches", "thumbnails", "contours", "visualization", "report_files")


def distinct(paths: Iterable[Path]) -> list[Path]:
    """One path for each different slide: links and copies are the same slide."""
    unique = list({path.resolve(): path for path in paths}.values())
    if len(unique) < 2:
        return unique
    return list({slide_fingerprint(path) if os.access(path, os.R_OK) else path: path for path in unique}.values())


class SlideFinder:
    """Looks for relative paths under each of `bases`, and for bare names anywhere under the first."""

    def __init__(self, bases: Sequence[Path]) -> None:
        self._bases = list(dict.fromkeys(bases))
        self._root = bases[0]
        self._listings: dict[Path, dict[str, list[Path]]] = {}

    def find(self, text: str) -> Path:
        """Raises UnitError if there is no such slide, and RunError if the text could mean several."""
        found = distinct(map(_slide_file, self.candidates(text)))
        if len(found) > 1:
            raise RunError(
                f"{text!r} could be any of these different slides: {', '.join(map(str, found[:4]))}.",
                "Give each row a path, and a slide_id of its own.",
            )
        if not found:
            root = self._root if self._root.name else self._root.absolute()
            tried = ", ".join(dict.fromkeys(str(base / as_path(text)) for base in self._bases))
            raise UnitError(
                f"The slide was not found: tried {tried}, and its name with any slide extension under {root}.",
                "Correct the row, or point --slides to the folder of the slides.",
            )
        return found[0]

    def candidates(self, text: str) -> list[Path]:
        given = as_path(text)
        if suffix_of(given.name) or len(given.parts) > 1:
            if direct := [path for base in self._bases if _is_slide(path := base / given)]:
                return direct
            if given.parent.parts:  # a path without its extension
                folders = [base / given.parent for base in self._bases if os.path.isdir(base / given.parent)]  # noqa: PTH112
                near = [path for folder in folders for path in self._listing(folder).get(_key(given.name), [])]
                if matches := _named(given.name, near):
                    return matches
        matches = _named(given.name, self._by_name.get(_key(given.name), []))
        if given.parent.parts:  # moved since the list was made; a namesake in some other folder will not do
            matches = [path for path in matches if path.parent == self._root or path.parent.name == given.parent.name]
        return matches or [path for base in self._bases if given.name and _is_slide(path := base / given)]

    def everything(self) -> Iterator[tuple[str, Path]]:
        """Each slide under the root, with its id. A picture named like a slide is its preview."""
        scans = {without_suffix(path.name) for path in self._walked if not suffix_of(path.name, PICTURE_SUFFIXES)}
        for path in self._walked:
            if path.is_dir():
                series = dicom.series_in(path)
                if len(series) == 1 and path != self._root:
                    yield path.name, series[0][0]
                else:
                    yield from ((without_suffix(files[0].name), files[0]) for files in series)
            elif suffix_of(path.name, PICTURE_SUFFIXES):
                if without_suffix(path.name) not in scans:
                    yield without_suffix(path.name), path
            elif path.suffix.lower() != ".dcm":
                yield without_suffix(path.name), path

    @cached_property
    def _walked(self) -> list[Path]:
        """Slide files, and folders of DICOM files."""
        found, seen = [], set()
        for folder, subfolders, names in os.walk(self._root, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:
                subfolders.clear()
                continue
            seen.add(real)
            names = sorted(name for name in names if suffix_of(name) and not name.startswith("."))
            companions = {name[:-5] for name in names if name.lower().endswith(".mrxs")}
            subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name not in companions)
            if folder != str(self._root) and Path(folder).name in _PREVIEW_FOLDERS:
                names = [name for name in names if not suffix_of(name, PICTURE_SUFFIXES)]
            found += [Path(folder, name) for name in names]
            if any(name.lower().endswith(".dcm") for name in names):
                found.append(Path(folder))
        return found

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        return _indexed(self._walked)

    def _listing(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._listings:
            self._listings[folder] = _indexed(path for path in folder.glob("*") if suffix_of(path.name))
        return self._listings[folder]


def _key(name: str) -> str:
    return folded(without_suffix(name))


def _indexed(paths: Iterable[Path]) -> dict[str, list[Path]]:
    index = defaultdict(list)
    for path in paths:
        index[_key(path.name)].append(path)
    return index


def as_path(text: str) -> Path:
    """A cell of a list, which may have been written on Windows."""
    return home_expanded(text.replace("\\", "/").replace("\0", "\ufffd"))


def _named(name: str, paths: Iterable[Path]) -> list[Path]:
    """The paths that best fit the name: with its extension if it has one, in its very case, and no mere preview."""
    stem = without_suffix(name)
    matches = [path for path in paths if folded(without_suffix(path.name)) == folded(stem)]
    if suffix_of(name):
        matches = [path for path in matches if folded(path.name) == folded(name)]
    matches = [path for path in matches if without_suffix(path.name) == stem] or matches
    return [path for path in matches if not suffix_of(path.name, PICTURE_SUFFIXES)] or matches


def _is_slide(path: Path) -> bool:
    try:
        return path.is_file() or (path.is_dir() and bool(dicom.series_in(path)))
    except OSError:
        return False


def _slide_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    series = dicom.series_in(path)
    if len(series) != 1:
        raise UnitError(
            f"The folder {path} holds {len(series)} DICOM series.", "List one file of each series, in a row of its own."
        )
    return series[0][0]


class BagFinder:
    def __init__(self, root: Path) -> None:
        self._folders = [folder for folder in (root / "patches", root / "tiles", root) if folder.is_dir()]
        if not self._folders:
            raise RunError(f"The bag folder {root} does not exist.", "Check --bags.")
        if not any(self.everything()) and (nested := sorted(root.glob("*/patches"))):  # a TRIDENT job folder
            if len(nested) > 1:
                names = ", ".join(path.parent.name for path in nested)
                raise RunError(f"{root} holds several sets of bags: {names}.", "Give --bags one of them.")
            self._folders = nested

    def find(self, *names: str) -> Path:
        for name in dict.fromkeys(map(base_name, names)):
            for folder in self._folders:
                for suffix in _BAG_SUFFIXES:
                    if os.path.isfile(path := folder / (name + suffix)):  # noqa: PTH113  False for a name too long
                        return path
        raise UnitError(
            f"There is no bag {names[0]}.h5 (or its like from another tool) in {' or '.join(map(str, self._folders))}.",
            "CLAM writes none when it finds no tissue. Check --bags, or leave it out to have the slides tiled.",
        )

    def everything(self) -> Iterator[str]:
        longest_first = tuple(sorted(_BAG_SUFFIXES, key=len, reverse=True))
        for folder in self._folders:
            for path in sorted(folder.iterdir()):
                if (suffix := suffix_of(path.name, longest_first)) and not path.name.startswith("."):
                    yield path.name.removesuffix(suffix)
