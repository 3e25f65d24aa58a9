"""Finding the files that a list's rows stand for."""

import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from wsi_features.base.errors import RemoteError, RunError, UnitError
from wsi_features.base.options.declaring import home_expanded
from wsi_features.base.remote.address import REQUESTS_AT_ONCE, Access, Address, Location, request_threads
from wsi_features.base.remote.stores import Unreachable
from wsi_features.slides.readers.storage import dicom
from wsi_features.slides.readers.storage.files import companion_folder, is_present, slide_fingerprint
from wsi_features.slides.readers.storage.names import (
    DRAWING_SUFFIXES,
    PICTURE_SUFFIXES,
    base_name,
    caseless,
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
# They are found, so as to be refused by name.
_UNREAD_ANNOTATIONS = (".ndpa", ".qpdata", ".anno", ".roi", ".svg", ".shp", ".wkt")
_SECOND_SUFFIX = re.compile(r"\.(session(?=\.xml$)|(geo)?json(?=\.(gz|zip)$))", re.I)  # Sedeen's, and QuPath's packed


def is_one_slide(place: Location) -> bool:
    """Say whether the place is one slide, and not a folder of slides."""
    if not suffix_of(place.name):
        return False
    return isinstance(place, Address) or place.is_file() or place.suffix.lower() == ".zarr"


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
    """Finds slides: by a relative path under each of `bases`, or by a bare name anywhere under the first."""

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
        """Look up the remote slides in parallel. A server that is down is not asked about every slide."""
        down: dict[str, Unreachable] = {}

        def look(text: str, server: str) -> None:
            try:
                self._found[text] = down.get(server) or self.find(text)
            except UnitError as error:
                self._found[text] = error
                if isinstance(error, Unreachable):
                    down[server] = Unreachable(f"Cannot reach {server}.", error.remedy)

        server_of = {}
        for text in dict.fromkeys(texts):
            place = Address.parse(text) or self.root
            if isinstance(place, Address):
                server_of[text] = place.root
        if server_of:
            with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
                list(pool.map(look, server_of.keys(), server_of.values()))

    def find(self, text: str) -> Location:
        """Find the slide that a text names.

        Raises UnitError if there is no such slide, and RunError if the text could mean several.
        """
        known = self._found.get(text)
        if isinstance(known, UnitError):
            raise known.with_traceback(None)
        if known:
            return known
        slides = distinct(_slide_file(path) for path in self.candidates(text))
        if len(slides) > 1:
            raise RunError(
                f"{text!r} could be any of these different slides: {', '.join(map(str, slides[:4]))}.",
                "Give each row a path, and a slide_id of its own.",
            )
        if slides:
            return slides[0]
        address = Address.parse(text)
        if address:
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
        """List the files and folders that a list's cell may mean."""
        address = Address.parse(text, self._access)
        if address:
            return [address] if _is_slide(address) else []
        listed = as_path(text)
        bases = [base for base in self._bases if isinstance(base, Path) or not listed.is_absolute()] or [Path()]
        # IDC names a folder after its series, in a bucket that is far too large to search.
        is_remote_folder = isinstance(self.root, Address) and _FOLDER.fullmatch(text)
        if suffix_of(listed.name) or len(listed.parts) > 1 or is_remote_folder:
            matches = self._at_path(listed, bases)
            if matches:
                return matches
        with self._walking:
            matches = _named(listed.name, self._by_name.get(_key(listed.name), []))
        if listed.parent.parts:  # moved since the list was made; a namesake in some other folder will not do
            matches = [path for path in matches if path.parent == self.root or path.parent.name == listed.parent.name]
        if matches or not listed.name:
            return matches
        return [base / listed for base in bases if _is_slide(base / listed)]

    def _at_path(self, listed: Path, bases: Sequence[Location]) -> list[Location]:
        """Find the slides at a path, which may lack its extension."""
        exact = [base / listed for base in bases if _is_slide(base / listed)]
        if exact or not listed.parent.parts:
            return exact
        namesakes: list[Location] = []
        for base in bases:
            namesakes += self._listing(base / listed.parent).get(_key(listed.name), [])
        return _named(listed.name, namesakes)

    def everything(self) -> Iterator[tuple[str, Location]]:
        """Return each slide under the root, with its id. A picture named like a slide is its preview."""
        if isinstance(self.root, Address) and self.root.is_web:
            raise RunError(f"{self.root} is on a web server, which cannot list its slides.", "Name them with --csv.")
        scans = {without_suffix(path.name) for path in self._walked if not suffix_of(path.name, PICTURE_SUFFIXES)}
        folders = [path for path in self._walked if not is_zarr(path.name) and path.is_dir()]
        with _stopping_the_run(), ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            series_in = dict(zip(folders, pool.map(dicom.series_in, folders), strict=True))
        for path in self._walked:
            stem = without_suffix(path.name)
            if path in series_in:
                series = series_in[path]
                if len(series) == 1 and path != self.root:
                    yield path.name, series[0][0]
                else:
                    yield from ((without_suffix(files[0].name), files[0]) for files in series)
            elif suffix_of(path.name, PICTURE_SUFFIXES):
                is_preview = stem in scans or _PART_OF_SCAN.sub("", stem) in scans
                if not is_preview:
                    yield stem, path
            elif path.suffix.lower() != ".dcm":
                yield stem, path

    @cached_property
    def _walked(self) -> list[Location]:
        """List the slide files, Zarrs, and folders of DICOM files under the root."""
        paths: list[Location] = []
        walk = _walk_address(self.root) if isinstance(self.root, Address) else _walk(self.root)
        with _stopping_the_run():
            for folder, subfolders, names in walk:
                is_companion = any(name.lower() == "slidedat.ini" or name.lower().endswith(".ets") for name in names)
                names = sorted(name for name in names if suffix_of(name) and not name.startswith("."))
                companions = [companion_folder(folder / name) for name in names]
                skipped = {companion.name for companion in companions if companion}
                visible = sorted(name for name in subfolders if not name.startswith(".") and name not in skipped)
                zarrs = [name for name in visible if is_zarr(name)]
                subfolders[:] = [name for name in visible if not is_zarr(name)]  # the walk enters only these
                if is_companion or (folder != self.root and folder.name in _PREVIEW_FOLDERS):
                    names = [name for name in names if not suffix_of(name, PICTURE_SUFFIXES)]
                paths += [folder / name for name in names + zarrs]
                if any(name.lower().endswith(".dcm") for name in names):
                    paths.append(folder)
        return paths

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
        real = os.path.realpath(folder)
        if real in seen:
            subfolders.clear()
            continue
        seen.add(real)
        yield Path(folder), subfolders, names


def _walk_address(root: Address) -> Iterator[tuple[Location, list[str], list[str]]]:
    """Walk as `os.walk` does, with the folders of one depth listed side by side."""
    folders = [root]
    count = 0
    while folders:
        count += len(folders)
        if count > _MOST_FOLDERS:
            raise RunError(f"{root} has over {_MOST_FOLDERS:,} folders to search.", "Give each row of the list a path.")
        deeper = []
        listings = request_threads().map(Address.listing, folders)
        for folder, (subfolders, files) in zip(folders, listings, strict=True):
            names = [subfolder.name for subfolder in subfolders]
            yield folder, names, [file.name for file in files]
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
    return caseless(without_suffix(name))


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
    stem = without_suffix(name)
    matches = list(paths)
    if suffix_of(name):
        matches = [path for path in matches if caseless(path.name) == caseless(name)]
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
    """Finds a slide's bag in the folder of --bags, under the names that we and other tools give it."""

    def __init__(self, root: Path) -> None:
        self._folders = [folder for folder in (root / "patches", root / "tiles", root) if folder.is_dir()]
        if not self._folders:
            raise RunError(f"The bag folder {root} does not exist.", "Check --bags.")
        if any(self.everything()):
            return
        nested = sorted(root.glob("*/patches"))  # as in a TRIDENT job folder
        if len(nested) > 1:
            names = ", ".join(path.parent.name for path in nested)
            raise RunError(f"{root} holds several sets of bags: {names}.", "Give --bags one of them.")
        if nested:
            self._folders = nested

    def find(self, *names: str) -> Path:
        for name in dict.fromkeys(map(base_name, names)):
            for folder in self._folders:
                for suffix in _BAG_SUFFIXES:
                    path = folder / (name + suffix)
                    if os.path.isfile(path):  # noqa: PTH113  False for a name too long
                        return path
        raise UnitError(
            f"There is no bag {names[0]}.h5 (or its like from another tool) in {' or '.join(map(str, self._folders))}.",
            "CLAM writes none when it finds no tissue. Check --bags, or leave it out to have the slides tiled.",
        )

    def everything(self) -> Iterator[str]:
        longest_first = tuple(sorted(_BAG_SUFFIXES, key=len, reverse=True))
        for folder in self._folders:
            for path in sorted(folder.iterdir()):
                suffix = suffix_of(path.name, longest_first)
                if suffix and not path.name.startswith("."):
                    yield path.name.removesuffix(suffix)


def annotation_files(folder: Path) -> dict[str, list[Path]]:
    """Find the files of annotations, by the slide's name in lower case.

    QuPath calls an export after the whole file, as in `a.svs.geojson`.
    """
    if not folder.is_dir():
        raise RunError(f"--annotations {folder} is not a folder.", "Give the folder of the GeoJSON or XML files.")
    by_slide = defaultdict(list)
    for path in sorted(folder.rglob("*")):
        name, has_second_suffix = _SECOND_SUFFIX.subn("", path.name)
        is_drawing = has_second_suffix or path.suffix.lower() in (*DRAWING_SUFFIXES, *_UNREAD_ANNOTATIONS)
        if is_drawing and not name.startswith("."):
            by_slide[without_suffix(Path(name).stem).casefold()].append(path)
    return by_slide


def annotations_of(slide_id: str, slide: Location | None, files: Mapping[str, list[Path]]) -> list[Path]:
    """Choose a slide's files among `annotation_files`, preferring a format that we read and the id's exact case."""
    key = slide_id.casefold()
    if key not in files and slide:
        key = without_suffix(slide.name).casefold()
    paths = files.get(key, [])
    paths = [path for path in paths if path.suffix.lower() in DRAWING_SUFFIXES] or paths
    return [path for path in paths if path.stem == slide_id] or paths
