"""Which files under a folder are pre-cut tiles, and which bag each belongs to."""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from wsi_features.base import liveness
from wsi_features.base.errors import RunError
from wsi_features.slides.readers.storage.names import safe_id
from wsi_features.slides.readers.storage.tile_names import are_of_one_slide
from wsi_features.store.identity import content_digest, last_seen
from wsi_features.store.index import state_of

_PICTURES = (".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".jp2", ".ppm", ".pgm", ".avif")
_BESIDE_TILES = r"(masks?|thumb(nail)?s?|overview|preview|macro|labelled)"
_NO_TILE = re.compile(rf"^{_BESIDE_TILES}[_. -]|[_. -]{_BESIDE_TILES}\.\w+$", re.I)
_NO_BAG = re.compile(rf"\..*|__MACOSX|@eaDir|{_BESIDE_TILES}", re.I)
_NO_NAME = re.compile(r"tiles?|patch(es)?|images?|imgs?|[\d.]+x|level_?\d+", re.I)  # as in SLIDE/tiles
_LABELS = re.compile(r"labels?|annotations?|targets?|gt|ground_?truths?|seg(mentation)?s?", re.I)  # beside such a one
_CLASSES = ("0", "1")  # as in PATIENT/0 and PATIENT/1
_TCGA_SLIDE = r"TCGA-\w\w-\w{4}(?:-\w{3}-\w\w-\w{3})?"

Groups = dict[str, list[str]]
_grouped: dict[tuple[Path, str], tuple[dict[str, str | None], Groups]] = {}  # with the state of each folder


@dataclass(frozen=True)
class TileFolder:
    """One bag's tiles: those in a folder or, with a pattern, those under it for which that gives the id."""

    path: Path
    id: str
    pattern: str = ""
    just_seen: str = ""  # what `seen` has returned a moment ago, which spares another look at every tile

    def names(self) -> list[str]:
        """List the tiles as they are now, by their paths from the folder."""
        if self.pattern:
            return self._matching()
        names, folders, _ = _listing(self.path)
        if names:
            return names
        for part in _CLASSES:
            if part in folders:
                part_names, _, _ = _listing(self.path / part)
                names += [f"{part}/{name}" for name in part_names]
        return names

    def _matching(self) -> list[str]:
        """List the tiles that match. The bags of a flat folder share one listing while their folders stay the same."""
        states, groups = _grouped.get((self.path, self.pattern), ({}, {}))
        folders = {"", *(name.rpartition("/")[0] for name in groups.get(self.id, []))}
        if not all(states.get(name) and states[name] == state_of([self.path / name]) for name in folders):
            groups = _groups(self.path, self.pattern)
        return groups.get(self.id, [])

    def seen(self) -> str | None:
        """Digest the tiles' names, sizes and times. Return None if the folder has gone."""
        if self.just_seen:
            return self.just_seen
        if not self.path.is_dir():
            return None
        states = []
        for name in self.names():
            with suppress(FileNotFoundError):
                states.append(f"{name} {last_seen(os.stat(f'{self.path}/{name}'))}")  # noqa: PTH116  a Path is slow
            liveness.working.set()
        return content_digest(os.fsencode("\n".join(states)))


def find_tile_folders(root: Path, pattern: str | None, warn: Callable[[str], None]) -> dict[str, TileFolder]:
    """Find the bags under the folder, by their ids."""
    if not root.is_dir():
        raise RunError(f"--tiles {root} is not a folder.", "Give the folder that holds the tiles, unpacked.")
    root = Path(os.path.abspath(root))  # noqa: PTH100  a link keeps its name
    try:
        bags = _by_pattern(root, pattern, warn) if pattern else _by_folder(root, warn)
    except OSError as error:
        raise RunError(f"Cannot read {error.filename}: {error.strerror}.", "Check its permissions.") from error
    return {bag.id: bag for bag in sorted(bags, key=lambda bag: bag.id)}


def _listing(folder: Path) -> tuple[list[str], list[str], list[str]]:
    """Return the names of a folder's tiles, of its folders, and of its other pictures."""
    tiles: list[str] = []
    folders: list[str] = []
    others: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                folders.append(entry.name)
            elif entry.name.lower().endswith(_PICTURES) and not entry.name.startswith("."):
                if _NO_TILE.search(entry.name):
                    others.append(entry.name)
                else:
                    tiles.append(entry.name)
    return sorted(tiles), sorted(folders), others


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Yield each folder with its tiles and its other pictures. Links are followed, and our own results passed over."""
    real = folder.resolve()
    tiles, folders, others = _listing(folder)
    if real in above or (above and ".work" in folders):
        return
    yield folder, tiles, others
    has_pictures_apart = any(map(_NO_NAME.fullmatch, folders))
    for name in folders:
        if not _NO_BAG.fullmatch(name) and not (has_pictures_apart and _LABELS.fullmatch(name)):
            yield from _walk(folder / name, (*above, real))


def _groups(root: Path, pattern: str) -> Groups:
    """Group the tiles by id; those without one have the id ""."""
    search = re.compile(pattern).search
    states = {}
    groups = defaultdict(list)
    for folder, tiles, _ in _walk(root):
        start = "" if folder == root else f"{folder.relative_to(root).as_posix()}/"
        states[start.removesuffix("/")] = state_of([folder])
        for name in tiles:
            match = search(start + name if "/" in pattern else name)
            groups[_id_in(match)].append(start + name)
    _grouped[root, pattern] = states, dict(groups)
    return dict(groups)


def _id_in(match: re.Match[str] | None) -> str:
    """Make an id of the groups that matched, or of the whole match if the pattern has no groups."""
    if not match:
        return ""
    parts = match.groups() or [match[0]]
    text = "_".join(part for part in parts if part)
    return safe_id(text) if text else ""


def _by_pattern(root: Path, pattern: str, warn: Callable[[str], None]) -> list[TileFolder]:
    try:
        groups = _groups(root, pattern)
    except re.error as error:
        raise RunError(f"--tile-pattern is no regular expression: {error}.", "Write it like '^(.+?)_'.") from error
    if not groups:
        raise _no_tiles(root)
    strays = groups.get("", [])
    if strays and len(groups) == 1:
        raise RunError(f"--tile-pattern matches no tile, such as {strays[0]}.", f"Try {_suggestion(strays)}.")
    if strays:
        warn(f"{len(strays):,} picture(s) do not match --tile-pattern and are in no bag, such as {strays[0]}.")
    return [TileFolder(root, bag_id, pattern) for bag_id in groups if bag_id]


def _by_folder(root: Path, warn: Callable[[str], None]) -> list[TileFolder]:
    walked = list(_walk(root))
    filled = {folder: tiles for folder, tiles, _ in walked if tiles}
    if not filled:
        raise _no_tiles(root)
    others: list[Path] = []
    for folder, _, names in walked:
        others += [folder / name for name in names]
    if others:
        warn(f"{len(others):,} picture(s) are named as masks or thumbnails and are left out, such as {min(others)}.")
    if filled.keys() == {root} and not are_of_one_slide(filled[root]):
        raise RunError(
            f"{root} has no folder for each bag, and its tiles' names differ in more than their positions, "
            f"as {filled[root][0]} and {filled[root][-1]} do.",
            f"Say which part of a name is the bag's id, as with {_suggestion(filled[root])}.",
        )
    if root in filled and len(filled) > 1:
        strays = filled.pop(root)
        warn(f"{len(strays):,} picture(s) lie beside the folders of {root}, and are in no bag.")
    siblings = defaultdict(list)
    for folder in filled:
        siblings[folder.parent].append(folder.name)
    bags = list(dict.fromkeys(_bag_of(folder, siblings[folder.parent], root) for folder in filled))
    _require_distinct(bags, root)
    ids = {bag.id for bag in bags}
    bag_parents = {bag.path.parent for bag in bags if bag.id == bag.path.name}
    parents = {folder.parent for folder, _, _ in walked}
    for folder, tiles, _ in walked:
        is_empty = not tiles and folder not in parents
        if is_empty and folder.parent in bag_parents and folder.name not in ids:
            bags.append(TileFolder(folder, safe_id(folder.name)))  # it is listed as empty
    return bags


def _bag_of(folder: Path, siblings: list[str], root: Path) -> TileFolder:
    """Name the bag after the folder or, where that name is only a part's, after the folder above."""
    parent = folder.parent
    if parent.name.endswith("_files") and all(re.fullmatch(r"\d+(\.\d+)?", name) for name in siblings):
        finest = folder if folder == root else parent / max(siblings, key=float)  # of Deep Zoom's levels
        return TileFolder(finest, safe_id(parent.name.removesuffix("_files")))
    if root in parent.parents:
        if set(siblings) <= set(_CLASSES) and not _listing(parent)[0]:
            return TileFolder(parent, safe_id(parent.name))
        if len(siblings) == 1 and _NO_NAME.fullmatch(folder.name):
            return TileFolder(folder, safe_id(parent.name))
        if _NO_NAME.fullmatch(folder.name):
            pattern = shlex.quote(f"([^/]+)/{re.escape(folder.name)}/")
            raise RunError(
                f"{parent} has several kinds of tiles, in {', '.join(siblings[:5])}.",
                f"Choose one, as with --tile-pattern {pattern}.",
            )
    return TileFolder(folder, safe_id(folder.name))


def _require_distinct(bags: list[TileFolder], root: Path) -> None:
    bag_id, count = Counter(bag.id for bag in bags).most_common(1)[0]
    if count > 1:
        first, second, *_ = (bag.path.relative_to(root) for bag in bags if bag.id == bag_id)
        raise RunError(
            f"Two folders of tiles would have the id {bag_id!r}: {first} and {second}.",
            "To keep them apart, add --tile-pattern '^(.+)/'. To join the folders of one name, add --tile-pattern "
            "'([^/]+)/[^/]+$'. To make a bag of each top folder, add --tile-pattern '^([^/]+)/'.",
        )


def _suggestion(names: list[str]) -> str:
    """Propose the first usual pattern that fits every name, and show what it makes of one."""
    names = [name.rpartition("/")[2] for name in names]
    usual = (
        f"({_TCGA_SLIDE})",
        r"^(.+?)[ _-]*[\[(]",
        r"^(.+?)[_-]x[_=-]?\d",
        r"^(.+)[_-]\d+[_-]\d+\.",
        r"^(.+)[_-]",
    )
    for pattern in usual:
        matches = [re.search(pattern, name) for name in names]
        if matches[0] and all(matches):
            return f"--tile-pattern {shlex.quote(pattern)} (the first id would be {matches[0][1]})"
    return r"--tile-pattern '^(.+)\.' (each tile would be a bag)"


def _no_tiles(root: Path) -> RunError:
    return RunError(f"There are no tiles under {root}.", "Tiles are pictures, such as PNG, JPEG or TIFF files.")
