"""Finding the files that a list's rows stand for."""

import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from wsi_features.base.errors import RemoteError, RunError, UnitError
from wsi_features.base.options.declaring import home_expanded
from wsi_features.base.remote.address import REQUESTS_AT_ONCE, Access, Address, Location, requests
from wsi_features.base.remote.stores import Unreachable
from wsi_features.slides.readers.storage import dicom
from wsi_features.slides.readers.storage.files import companion_folder, is_present, slide_fingerprint
from wsi_features.slides.readers.storage.names import (
    PICTURE_SUFFIXES,
    base_name,
    folded,
    is_zarr,
    suffix_of,
    without_suffix,
)

_MOST_FOLDERS = 200_000
_FOLDER = re.compile(r".*/|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_BAG_SUFFIXES = (".h5", "_patches.h5", ".coordinates.meta.json", ".coordinates.npz", ".patch.h5", ".features.h5")
# Where we, CLAM and TRIDENT put pictures that carry the slides' own names.
_PREVIEW_FOLDERS = ("overlays", "masks", "stitches", "thumbnails", "contours", "visualization", "report_files")
# What scanners add to a slide's name for its other pictures. A VMS keeps its scan in such pieces too.
_PART_OF_SCAN = re.compile(r"([ _.-](label|macro|map\d*|overview|preview|thumb(nail)?)|\(\d+, ?\d+\))$", re.IGNORECASE)


def distinct(paths: Iterable[Location]) -> list[Location]:
    """Return one path for each different slide: links and copies are the same slide."""
    unique = list(paths)
    if len(unique) > 1:
        unique = list({path.resolve(): path for path in unique}.values())
    if len(unique) < 2:
        return unique

    def identity(path: Location) -> object:
        with suppress(OSError, UnitError):
            return slide_fingerprint(path)
        return path

    return list({identity(path): path for path in unique}.values())


class SlideFinder:
    """A SlideFinder looks for relative paths under each of `bases`, and for bare names anywhere under the first."""

    def __init__(self, bases: Sequence[Location], access: Access) -> None:
        self._bases = [
            replace(base, access=access) if isinstance(base, Address) else base for base in dict.fromkeys(bases)
        ]
        self.root = self._bases[0]
        self._access = access
        self._listings: dict[Location, dict[str, list[Location]]] = {}
        self._found: dict[str, Location | UnitError] = {}
        self._walking = threading.Lock()

    def require_root(self) -> None:
        try:
            is_folder = (isinstance(self.root, Address) and self.root.is_web) or self.root.is_dir()
        except RemoteError as error:
            raise RunError(error.cause, error.remedy) from None
        if not is_folder:
            swapped = " The list goes to --csv." if self.root.suffix.lower() in (".csv", ".tsv", ".xlsx") else ""
            raise RunError(f"--slides {self.root} is not a folder.", f"Give the folder that holds the slides.{swapped}")

    def look_ahead(self, texts: Iterable[str]) -> None:
        """Ask about those at addresses side by side. A server that is down is not asked about every one."""
        down: dict[str, Unreachable] = {}

        def look(text: str, server: str) -> None:
            try:
                self._found[text] = down.get(server) or self.find(text)
            except UnitError as error:
                self._found[text] = error
                if isinstance(error, Unreachable):
                    down[server] = Unreachable(f"Cannot reach {server}.", error.remedy)

        places = ((text, Address.parse(text) or self.root) for text in dict.fromkeys(texts))
        if remote := {text: place.root for text, place in places if isinstance(place, Address)}:
            with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
                list(pool.map(look, remote, remote.values()))

    def find(self, text: str) -> Location:
        """Find the slide that a text names.

        Raises UnitError if there is no such slide, and RunError if the text could mean several.
        """
        if isinstance(known := self._found.get(text), UnitError):
            raise known.with_traceback(None)
        found = [known] if known else distinct(map(_slide_file, self.candidates(text)))
        if len(found) > 1:
            raise RunError(
                f"{text!r} could be any of these different slides: {', '.join(map(str, found[:4]))}.",
                "Give each row a path, and a slide_id of its own.",
            )
        if found:
            return found[0]
        if address := Address.parse(text):
            raise UnitError(f"The slide was not found: there is nothing at {address}.", "Correct the row.")
        tried = ", ".join(dict.fromkeys(str(base / as_path(text)) for base in self._bases))
        if isinstance(self.root, Address) and self.root.is_web:
            remedy = "A web server's folders cannot be searched, so give each file's whole name, with its extension."
            raise UnitError(f"The slide was not found: tried {tried}.", remedy)
        root = self.root if self.root.name else self.root.absolute()
        raise UnitError(
            f"The slide was not found: tried {tried}, and its name with any slide extension under {root}.",
            "Correct the row, or point --slides to the folder of the slides.",
        )

    def candidates(self, text: str) -> list[Location]:
        if address := Address.parse(text, self._access):
            return [address] if _is_slide(address) else []
        given = as_path(text)
        bases = [base for base in self._bases if isinstance(base, Path) or not given.is_absolute()] or [Path()]
        # IDC names a folder after its series, in a bucket that is far too large to search.
        if (
            suffix_of(given.name)
            or len(given.parts) > 1
            or (isinstance(self.root, Address) and _FOLDER.fullmatch(text))
        ):
            if direct := [base / given for base in bases if _is_slide(base / given)]:
                return direct
            if given.parent.parts:  # a path without its extension
                near = [path for base in bases for path in self._listing(base / given.parent).get(_key(given.name), [])]
                if matches := _named(given.name, near):
                    return matches
        with self._walking:
            matches = _named(given.name, self._by_name.get(_key(given.name), []))
        if given.parent.parts:  # moved since the list was made; a namesake in some other folder will not do
            matches = [path for path in matches if path.parent == self.root or path.parent.name == given.parent.name]
        return matches or [path for base in bases if given.name and _is_slide(path := base / given)]

    def everything(self) -> Iterator[tuple[str, Location]]:
        """Return each slide under the root, with its id. A picture named like a slide is its preview."""
        if isinstance(self.root, Address) and self.root.is_web:
            raise RunError(f"{self.root} is on a web server, which cannot list its slides.", "Name them with --csv.")
        scans = {without_suffix(path.name) for path in self._walked if not suffix_of(path.name, PICTURE_SUFFIXES)}
        folders = [path for path in self._walked if not is_zarr(path.name) and path.is_dir()]
        with _stopping_the_run(), ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            series_in = dict(zip(folders, pool.map(dicom.series_in, folders), strict=True))
        for path in self._walked:
            if (series := series_in.get(path)) is not None:
                if len(series) == 1 and path != self.root:
                    yield path.name, series[0][0]
                else:
                    yield from ((without_suffix(files[0].name), files[0]) for files in series)
            elif suffix_of(path.name, PICTURE_SUFFIXES):
                if not {without_suffix(path.name), _PART_OF_SCAN.sub("", without_suffix(path.name))} & scans:
                    yield without_suffix(path.name), path
            elif path.suffix.lower() != ".dcm":
                yield without_suffix(path.name), path

    @cached_property
    def _walked(self) -> list[Location]:
        """Return slide files, Zarrs, and folders of DICOM files."""
        found: list[Location] = []
        with _stopping_the_run():
            for folder, subfolders, names in (
                _walk_address(self.root) if isinstance(self.root, Address) else _walk(self.root)
            ):
                is_companion = any(name.lower() == "slidedat.ini" or name.lower().endswith(".ets") for name in names)
                names = sorted(name for name in names if suffix_of(name) and not name.startswith("."))
                companions = {inner.name for name in names if (inner := companion_folder(folder / name))}
                shown = sorted(name for name in subfolders if not name.startswith(".") and name not in companions)
                subfolders[:] = [name for name in shown if not is_zarr(name)]
                if is_companion or (folder != self.root and folder.name in _PREVIEW_FOLDERS):
                    names = [name for name in names if not suffix_of(name, PICTURE_SUFFIXES)]
                found += [folder / name for name in (*names, *filter(is_zarr, shown))]
                if any(name.lower().endswith(".dcm") for name in names):
                    found.append(folder)
        return found

    @cached_property
    def _by_name(self) -> dict[str, list[Location]]:
        return _indexed(self._walked)

    def _listing(self, folder: Location) -> dict[str, list[Location]]:
        if folder not in self._listings:
            paths: list[Location] = []
            with suppress(OSError):
                paths = [path for path in folder.iterdir() if suffix_of(path.name)]
            self._listings[folder] = _indexed(paths)
        return self._listings[folder]


def _walk(root: Path) -> Iterator[tuple[Location, list[str], list[str]]]:
    seen = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        yield Path(folder), subfolders, names


def _walk_address(root: Address) -> Iterator[tuple[Location, list[str], list[str]]]:
    """Walk as `os.walk` does, with the folders of one depth listed side by side."""
    folders, count = [root], 0
    while folders:
        if (count := count + len(folders)) > _MOST_FOLDERS:
            raise RunError(f"{root} has over {_MOST_FOLDERS:,} folders to search.", "Give each row of the list a path.")
        deeper = []
        for folder, (inner, files) in zip(folders, requests().map(Address.listing, folders), strict=True):
            names = [item.name for item in inner]
            yield folder, names, [item.name for item in files]
            deeper += [folder / name for name in names]
        folders = deeper


@contextmanager
def _stopping_the_run() -> Iterator[None]:
    # A folder that was listed only in part would silently lose slides.
    try:
        yield
    except RemoteError as error:
        raise RunError(error.cause, error.remedy) from None


def _key(name: str) -> str:
    return folded(without_suffix(name))


def _indexed(paths: Iterable[Location]) -> dict[str, list[Location]]:
    index = defaultdict(list)
    for path in paths:
        index[_key(path.name)].append(path)
    return index


def as_path(text: str) -> Path:
    """Make a path of a list's cell, which may have been written on Windows."""
    return home_expanded(text.replace("\\", "/").replace("\0", "\ufffd"))


def _named(name: str, paths: Iterable[Location]) -> list[Location]:
    """Choose among paths of this stem: with the name's extension if it has one, in its case, and no preview."""
    stem, matches = without_suffix(name), list(paths)
    if suffix_of(name):
        matches = [path for path in matches if folded(path.name) == folded(name)]
    if len(matches) < 2:
        return matches
    matches = [path for path in matches if without_suffix(path.name) == stem] or matches
    return [path for path in matches if not suffix_of(path.name, PICTURE_SUFFIXES)] or matches


def _is_slide(path: Location) -> bool:
    try:
        return is_present(path) or (path.is_dir() and bool(dicom.series_in(path)))
    except OSError:
        return False


def _slide_file(path: Location) -> Location:
    if is_zarr(path.name) or not path.is_dir():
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
