"""Finding the slides of a job, from a list, a folder or their names."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from wsi_features.base.errors import RemoteError, RunError, UnitError, without_secrets
from wsi_features.base.options.extracting import ClamStyle, Inputs
from wsi_features.base.remote.address import Access, Address, Location
from wsi_features.slides.lists.columns import CORE_TITLE, Listed, parse_mpp, read_list
from wsi_features.slides.lists.entry import Entry
from wsi_features.slides.lists.finding import (
    BagFinder,
    SlideFinder,
    annotation_files,
    annotations_of,
    as_path,
    distinct,
    is_one_slide,
)
from wsi_features.slides.lists.vouching import vouching_cells
from wsi_features.slides.readers.storage.files import is_present
from wsi_features.slides.readers.storage.names import base_name, safe_id, suffix_of, without_suffix
from wsi_features.slides.readers.storage.tile_folders import TileFolder, find_tile_folders
from wsi_features.store.cohort_table import Row
from wsi_features.tables.cells import is_missing, same_value, title_key
from wsi_features.tables.reading import Source

_MAX_ID_BYTES = 240


def find_entries(
    inputs: Inputs,
    clam: ClamStyle | None = None,
    known: Mapping[str, Row] | None = None,
    warn: Callable[[str], None] = lambda _: None,
    access: Access | None = None,
) -> list[Entry]:
    """Find the slides that the inputs name.

    What a list has no column for is taken from the rows that the output folder knows.
    """
    known = known or {}
    access = access or Access()
    entries = _named_entries(inputs, clam, known, warn, access)
    unlisted = set(inputs.only).difference(entry.id for entry in entries)
    entries += [Entry.from_row(row, access) for slide_id, row in known.items() if slide_id in unlisted]
    scales = dict(inputs.scales)
    return [replace(entry, mpp=scales[entry.id]) if entry.id in scales else entry for entry in entries]


def _named_entries(
    inputs: Inputs, clam: ClamStyle | None, known: Mapping[str, Row], warn: Callable[[str], None], access: Access
) -> list[Entry]:
    if inputs.tiles:
        return _bags_of_tiles(inputs, inputs.tiles, warn)[: inputs.limit]
    if inputs.tile_pattern:
        raise RunError("--tile-pattern groups pre-cut tiles.", "Give their folder with --tiles.")
    if inputs.files and inputs.csv:
        raise RunError("Slides were named both one by one and with --csv.", "Give only one of the two.")
    listing = inputs.table_name or inputs.csv
    list_folder = listing.parent if listing else None
    bases = [folder for folder in (inputs.slides, list_folder) if folder] or [Path()]
    slides = SlideFinder(bases, access)
    is_lone = inputs.slides and not inputs.csv and not inputs.files and is_one_slide(inputs.slides)
    if inputs.slides and not is_lone:
        slides.require_root()
    bags = BagFinder(inputs.bags) if inputs.bags else None
    if inputs.csv or inputs.files:
        rows = [Listed(0, text) for text in inputs.files]
        if inputs.csv:
            rows = read_list(inputs.csv, inputs.id_column, lambda text: _exists(text, slides, bags), warn)
        folders = [base for base in bases[::-1] if isinstance(base, Path)]
        if clam:
            named = (_as_clam(row, slides.root if inputs.slides else None, clam) for row in rows)
        else:
            slides.look_ahead(row.path or row.name for row in rows)
            named = (_completed(_resolved(row, slides, folders), row, known, access) for row in rows)
    elif inputs.slides:
        paths = [(without_suffix(slides.root.name), slides.root)] if is_lone else slides.everything()
        named = (Entry(safe_id(name), slide=path) for name, path in paths)
    elif bags:
        missing = UnitError("Its bag holds coordinates, so it needs the slide.", "Give --slides.")
        named = (Entry(name, no_slide=missing) for name in bags.everything())
    else:
        raise RunError("No slides were named.", "Give a list with --csv FILE, or a folder or a slide with --slides.")
    entries = _each_once(named, warn)
    if not entries:
        raise RunError(f"There are no slides under {inputs.slides or inputs.bags}.", "Check the folder.")
    has_annotations_column = bool(inputs.csv) and not clam and rows[0].annotations is not None
    if inputs.annotations:
        entries = _with_annotations_in(inputs.annotations, entries)
    elif known and not has_annotations_column:
        stored = {slide_id: Path(row.annotations) for slide_id, row in known.items() if row.annotations}
        entries = [replace(entry, annotations=stored[entry.id]) if entry.id in stored else entry for entry in entries]
    return [_with_bag(_with_vouching(entry, known), bags) for entry in entries[: inputs.limit]]


def _with_vouching(entry: Entry, known: Mapping[str, Row]) -> Entry:
    """Keep what an earlier list said, unless this one has the column too."""
    if entry.id not in known or vouching_cells(entry.columns):
        return entry
    cells = vouching_cells(known[entry.id].columns)
    return replace(entry, columns=entry.columns | cells) if cells else entry


def _bags_of_tiles(inputs: Inputs, root: Path, warn: Callable[[str], None]) -> list[Entry]:
    """Find the folders of pre-cut tiles. A list chooses among them, and gives their labels and scales."""
    if inputs.slides or inputs.bags or inputs.files:
        raise RunError("--tiles takes the place of --slides and --bags.", "Give only one of them.")
    folders = find_tile_folders(root, inputs.tile_pattern, warn)
    rows = [Listed(0, name) for name in folders]
    if inputs.csv:
        rows = read_list(inputs.csv, inputs.id_column, lambda name: name in folders, warn)
    entries = []
    for row in rows:
        name = row.name if row.name in folders else _id_of(row)
        tiles = folders.get(name) or TileFolder(root / name, name)
        entry = Entry(name, row.line, bag=tiles.path, columns=row.columns, tiles=tiles)
        entries.append(_with_mpp(entry, row))
    if not any(entry.id in folders for entry in entries):
        raise RunError(
            f"{inputs.csv} names no bag under {root}: it has {entries[0].id}, and they are like {min(folders)}.",
            "Choose the column of the bags' ids with --id-column.",
        )
    return _each_once(entries, warn)


def _with_annotations_in(folder: Path, entries: list[Entry]) -> list[Entry]:
    files = annotation_files(folder)
    entries = [_with_annotations(entry, files) for entry in entries]
    if not any(entry.annotations or entry.problem for entry in entries):
        raise RunError(
            f"{folder} has annotations for none of the slides.",
            f"Call each file after its slide, as in {entries[0].id}.geojson or {entries[0].id}.xml.",
        )
    return entries


def _with_annotations(entry: Entry, files: Mapping[str, list[Path]]) -> Entry:
    paths = annotations_of(entry.id, entry.slide, files)
    if entry.annotations or not paths:
        return entry
    if len(paths) > 1 and not entry.problem:
        cause = f"It has two files of annotations, {paths[0]} and {paths[1]}."
        return replace(entry, problem=UnitError(cause, "Move one away, or name one in an annotations column."))
    return replace(entry, annotations=paths[0])


def read_labels(path: Source, id_column: str | None, ids: Collection[str], warn: Callable[[str], None]) -> list[Entry]:
    """Read a list that chooses among the slides `ids`. No file is looked for, so a path stays as it is typed."""
    rows = read_list(path, id_column, lambda text: _id_of(Listed(0, text)) in ids, warn)
    entries = []
    paths = {}
    for row in rows:
        slide_id = row.name if row.name in ids else _id_of(row)
        entry = Entry(slide_id, row.line, columns=row.columns)
        entries.append(replace(entry, mpp=_with_mpp(entry, row).mpp))  # an unreadable mpp is no problem here
        if suffix_of(row.path):
            paths[slide_id] = as_path(row.path)
    return [replace(entry, slide=paths.get(entry.id)) for entry in _each_once(entries, warn)]


def _exists(text: str, slides: SlideFinder, bags: BagFinder | None) -> bool:
    if bags:
        with suppress(UnitError):
            return bool(bags.find(without_suffix(text)))
    return bool(Address.parse(text) or slides.candidates(text))


def _id_of(row: Listed) -> str:
    address = Address.parse(row.name)
    if address:
        return safe_id(without_suffix(address.name) or address.name)
    # Beside a path of its own, an id such as S24/117 is a name, not a place.
    is_name = row.path not in ("", row.name) and not row.name.endswith(base_name(row.path))
    name = row.name if is_name else base_name(row.name)
    return safe_id(without_suffix(name) or row.name)


def _resolved(row: Listed, slides: SlideFinder, bases: list[Path]) -> Entry:
    """Find the files that a row names, and read its numbers."""
    bag = _beside(row.bag, bases)
    mask = _beside(row.mask, bases)
    slide = None
    no_slide = None
    try:
        slide = slides.find(row.path or row.name)
    except UnitError as error:
        no_slide = error.with_traceback(None)
    entry = Entry(
        id=_id_of(row),
        line=row.line,
        slide=slide,
        no_slide=no_slide,
        bag=bag,
        bag_listed=bool(bag),
        mask=mask,
        annotations=_beside(row.annotations, bases),
        columns=row.columns,
    )
    scene = re.sub(r"[.,]0+$", "", row.scene or "")  # pandas writes 2.0 in a column that has blanks
    if row.scene and not (scene.isdecimal() and int(scene)):
        problem = UnitError(f"Its tiff_scene, {row.scene!r} in line {row.line}, is wrong.", "Count scenes from 1.")
        return replace(entry, problem=problem)
    if row.scene:
        entry = replace(entry, scene=int(scene))
    return _with_mpp(entry, row)


def _with_mpp(entry: Entry, row: Listed) -> Entry:
    try:
        return replace(entry, mpp=parse_mpp(row.mpp)) if row.mpp else entry
    except ValueError:
        problem = UnitError(f"Its mpp, {row.mpp!r} in line {row.line}, is not a number.", "Write it like 0.25.")
        return replace(entry, problem=problem)


def _completed(entry: Entry, row: Listed, known: Mapping[str, Row], access: Access) -> Entry:
    """Fill in what the list has no column for from the row that the output folder has stored."""
    if entry.id not in known:
        return entry
    stored = known[entry.id]
    if entry.slide and not (stored.mask or stored.mpp or stored.scene or stored.bag_listed):
        return entry
    before = Entry.from_row(stored, access)
    kept = {name: getattr(before, name) for name in ("mask", "mpp", "scene") if getattr(row, name) is None}
    if row.bag is None and before.bag_listed:
        kept |= {"bag": before.bag, "bag_listed": True}
    if entry.slide is None and row.name == entry.id and not row.path and before.slide:
        try:
            if is_present(before.slide):
                kept |= {"slide": before.slide, "no_slide": None}
        except RemoteError as error:
            kept["no_slide"] = error
    return replace(entry, **kept)


def _beside(text: str | None, bases: list[Path]) -> Path | None:
    """Return the path under the first base that has the file, or else under the first base."""
    if not text or not bases:
        return None
    paths = [base / as_path(without_secrets(text)) for base in bases]
    return next((path for path in paths if os.path.isfile(path)), paths[0])  # noqa: PTH113  False for a name too long


def _as_clam(row: Listed, folder: Location | None, clam: ClamStyle) -> Entry:
    """Find a row's slide as CLAM does.

    The id ends at the first occurrence of the extension, and the slide is in one place only.
    """
    name = row.name.split(clam.slide_ext)[0] if clam.slide_ext else row.name
    if folder is None:
        missing = UnitError("Its bag holds coordinates, not pixels.", "Use --data_h5_dir and --data_slide_dir.")
        slide = None
    else:
        path = folder / (name + clam.slide_ext)
        missing = UnitError(f"The slide {path} was not found.", "Check --data_slide_dir and --slide_ext.")
        slide = path if is_present(path) else None
    return Entry(safe_id(base_name(name) or row.name), row.line, slide, columns=row.columns, no_slide=missing)


def _with_bag(entry: Entry, bags: BagFinder | None) -> Entry:
    if entry.problem or entry.bag or not bags:
        return entry
    names = [without_suffix(entry.slide.name), entry.slide.stem] if entry.slide else []
    try:
        return replace(entry, bag=bags.find(entry.id, *names))
    except UnitError as error:
        return replace(entry, problem=error.with_traceback(None))


def _each_once(entries: Iterable[Entry], warn: Callable[[str], None]) -> list[Entry]:
    """Merge the rows of one id. Raises RunError if they name different files."""
    by_id: dict[str, Entry] = {}
    unclear: dict[str, dict[str, str]] = defaultdict(dict)  # by column and id, the lines
    for entry in entries:
        if len(entry.id.encode(errors="replace")) > _MAX_ID_BYTES:
            raise RunError(f"The id {entry.id[:40]}... is too long for a file name.", "Give it a shorter slide_id.")
        first = by_id.setdefault(entry.id, entry)
        if entry is first:
            continue
        conflict = _conflict(first, entry)
        if conflict:
            lines = f" (lines {first.line} and {entry.line})" if entry.line else ""
            raise RunError(
                f"The id {entry.id!r} is given to {conflict}{lines}.",
                "Give each slide one row, with a path and a slide_id of its own, or choose another --id-column.",
            )
        for title, value in entry.columns.items():
            if is_missing(first.columns[title]):
                first.columns[title] = value or first.columns[title]
            elif not is_missing(value) and not same_value(first.columns[title], value):
                unclear[title].setdefault(entry.id, f"{entry.id} in lines {first.line} and {entry.line}")
    for title, places in unclear.items():
        for slide_id in places:
            by_id[slide_id].columns[title] = ""
        warn(
            f"The list gives {len(places):,} slide(s) two values of {title}, such as {next(iter(places.values()))}. "
            f"They are left without a {title}; give each slide one row."
        )
    return list(by_id.values())


def _conflict(first: Entry, second: Entry) -> str | None:
    """Say why two rows of one id cannot mean the same slide, or return None if they can."""
    if first.slide and second.slide:
        if len(distinct([first.slide, second.slide])) > 1:
            return f"two different slides, {first.slide} and {second.slide}"
    elif first.slide or second.slide:
        return f"two different slides, {first.slide or second.slide} and one that is missing"
    for name in ("bag", "mask", "annotations", "mpp", "scene"):
        if getattr(first, name) != getattr(second, name):
            return f"two rows that differ in their {name}"
    for title, cell in first.columns.items():
        is_core = (first.mask or first.annotations) and CORE_TITLE.fullmatch(title_key(title))
        if is_core and not is_missing(cell) and not same_value(cell, second.columns.get(title) or cell):
            return f"two cores, {cell} and {second.columns[title]}"
    return None
