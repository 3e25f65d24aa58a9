"""The slides of a job: each with its id, its files, and whatever is wrong with its row."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from wsi_features.errors import RunError, UnitError
from wsi_features.job import ClamStyle, Inputs
from wsi_features.slides.finding import BagFinder, SlideFinder, distinct
from wsi_features.slides.lists import Listed, parse_mpp, read_list
from wsi_features.slides.names import base_name, safe_id, without_suffix

_MAX_ID_BYTES = 240


@dataclass(frozen=True, slots=True)
class Entry:
    id: str
    line: int = 0
    slide: Path | None = None
    bag: Path | None = None
    mask: Path | None = None
    mpp: float | None = None
    columns: dict[str, str] = field(default_factory=dict)
    problem: UnitError | None = None
    no_slide: UnitError | None = None  # no problem for a bag of stored pixels

    def required_slide(self) -> Path:
        if self.slide is None:
            raise self.no_slide or UnitError("The slide was not found.")
        return self.slide


def find_entries(inputs: Inputs, clam: ClamStyle | None = None) -> list[Entry]:
    if inputs.slides and not inputs.slides.is_dir():
        swapped = " The list goes to --csv." if inputs.slides.suffix.lower() in (".csv", ".tsv", ".xlsx") else ""
        raise RunError(f"--slides {inputs.slides} is not a folder.", f"Give the folder that holds the slides.{swapped}")
    bags = BagFinder(inputs.bags) if inputs.bags else None
    bases = [folder for folder in (inputs.slides, inputs.csv and inputs.csv.parent) if folder] or [Path()]
    slides = SlideFinder(bases)
    if inputs.csv:
        rows = read_list(inputs.csv, inputs.id_column, lambda text: _exists(text, slides, bags))
        found = (_as_clam(row, inputs, clam) if clam else _resolved(row, slides, bases[::-1]) for row in rows)
    elif inputs.slides:
        found = (Entry(safe_id(name), slide=path) for name, path in slides.everything())
    elif bags:
        missing = UnitError("Its bag holds coordinates, so it needs the slide.", "Give --slides.")
        found = (Entry(name, no_slide=missing) for name in bags.everything())
    else:
        raise RunError("No slides were named.", "Give a list with --csv FILE, or a folder with --slides DIR.")
    entries = _each_once(found)
    if not entries:
        raise RunError(f"There are no slides under {inputs.slides or inputs.bags}.", "Check the folder.")
    return [_with_bag(entry, bags) for entry in entries[: inputs.limit]]


def _exists(text: str, slides: SlideFinder, bags: BagFinder | None) -> bool:
    if bags:
        with suppress(UnitError):
            return bool(bags.find(without_suffix(text)))
    return bool(slides.candidates(text))


def _resolved(row: Listed, slides: SlideFinder, bases: list[Path]) -> Entry:
    # Beside a path of its own, an id such as S24/117 is a name, not a place.
    name = (
        row.name
        if row.path not in ("", row.name) and not row.name.endswith(base_name(row.path))
        else base_name(row.name)
    )
    entry = Entry(
        safe_id(without_suffix(name) or row.name),
        row.line,
        bag=_beside(row.bag, bases),
        mask=_beside(row.mask, bases),
        columns=row.columns,
    )
    try:
        entry = replace(entry, slide=slides.find(row.path or row.name))
    except UnitError as error:
        entry = replace(entry, no_slide=error.with_traceback(None))
    try:
        return replace(entry, mpp=parse_mpp(row.mpp)) if row.mpp else entry
    except ValueError:
        problem = UnitError(f"Its mpp, {row.mpp!r} in line {row.line}, is not a number.", "Write it like 0.25.")
        return replace(entry, problem=problem)


def _beside(text: str, bases: list[Path]) -> Path | None:
    paths = [base / Path(text.replace("\\", "/")).expanduser() for base in bases] if text else []
    return next((path for path in paths if path.is_file()), paths[0] if paths else None)


def _as_clam(row: Listed, inputs: Inputs, clam: ClamStyle) -> Entry:
    """The id ends at the first occurrence of the extension, and the slide is in one place only."""
    name = row.name.split(clam.slide_ext)[0] if clam.slide_ext else row.name
    if inputs.slides is None:
        missing = UnitError("Its bag holds coordinates, not pixels.", "Use --data_h5_dir and --data_slide_dir.")
        slide = None
    else:
        path = inputs.slides / (name + clam.slide_ext)
        missing = UnitError(f"The slide {path} was not found.", "Check --data_slide_dir and --slide_ext.")
        slide = path if path.is_file() else None
    return Entry(safe_id(base_name(name) or row.name), row.line, slide, columns=row.columns, no_slide=missing)


def _with_bag(entry: Entry, bags: BagFinder | None) -> Entry:
    if entry.problem or entry.bag or not bags:
        return entry
    names = [without_suffix(entry.slide.name), entry.slide.stem] if entry.slide else []
    try:
        return replace(entry, bag=bags.find(entry.id, *names))
    except UnitError as error:
        return replace(entry, problem=error.with_traceback(None))


def _each_once(entries: Iterable[Entry]) -> list[Entry]:
    by_id: dict[str, Entry] = {}
    for entry in entries:
        if len(entry.id.encode(errors="replace")) > _MAX_ID_BYTES:
            raise RunError(f"The id {entry.id[:40]}... is too long for a file name.", "Give it a shorter slide_id.")
        first = by_id.setdefault(entry.id, entry)
        if conflict := next(_conflicts(first, entry), None):
            lines = f" (lines {first.line} and {entry.line})" if entry.line else ""
            raise RunError(
                f"The id {entry.id!r} is given to {conflict}{lines}.",
                "Give each slide one row, with a path and a slide_id of its own, or choose another --id-column.",
            )
    return list(by_id.values())


def _conflicts(first: Entry, second: Entry) -> Iterator[str]:
    if first is second:
        return
    if first.slide and second.slide:
        if len(distinct([first.slide, second.slide])) > 1:
            yield f"two different slides, {first.slide} and {second.slide}"
    elif first.slide or second.slide:
        yield f"two different slides, {first.slide or second.slide} and one that is missing"
    for name in ("bag", "mask", "mpp"):
        if getattr(first, name) != getattr(second, name):
            yield f"two rows that differ in their {name}"
