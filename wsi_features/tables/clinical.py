"""A table with a row for each patient, as clinics and archives keep it, joined to the slides."""

import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import product

import pandas as pd

from wsi_features.base.errors import RunError
from wsi_features.tables.cells import is_blank, is_missing, matching_title, same_value, title_key
from wsi_features.tables.patients import Columns, looks_like_an_id, numberings, patient_key, patient_titles, titles_of
from wsi_features.tables.reading import PREAMBLE_ROWS, Source, TableRow, padded, read_tables

# These serve only where no usual title does.
_OTHER_ID_TITLES = ("submitterid", "patientidentifier", "barcode", "recordid", "slideid", "sampleid", "sample", "id")
_UUID = r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
UNNAMED = "the slide's id"  # stands in for the patient of a slide that names none

Pair = tuple[str, str]  # a column of the clinical table, and one of the slides
Lines = dict[str, set[int]]  # the lines of the clinical table, by slide
Matches = dict[Pair, Lines]


@dataclass(frozen=True)
class Joined:
    """What a clinical table says of the slides.

    `values` has, by title and slide, each different value that the patient's rows hold, with its line.
    """

    values: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict)
    slides: set[str] = field(default_factory=set)  # those that have a row
    pairs: list[Pair] = field(default_factory=list)
    spare_patients: set[str] = field(default_factory=set)  # those of the table that have no slide


def join_clinical(
    source: Source, names: Columns, column: str | None, warn: Callable[[str], None], remedy: str = ""
) -> Joined:
    """Find each slide's rows by its identifiers, in every sheet or file.

    `column` is --patient-column, as typed. `remedy` says how to name the slides' patients, if they have none.
    """

    def rank(cells: list[str]) -> int:
        if cells[0].startswith("# "):  # a comment
            return 0
        return sum(len(titles) for titles in _id_titles(cells, column))

    joined = Joined()
    examples = []
    tables = read_tables(source, rank, warn).values()
    for rows in tables:
        frame = _frame(source, rows, rank)
        if frame.empty:
            continue
        tiers = [titles for titles in _id_titles(list(frame.columns), column) if titles]
        best_title = tiers[0][0]
        examples.append(f"{frame[best_title].iloc[0]!r} in {best_title}")
        for titles in tiers:
            matches = _matches(frame, titles, names, with_numbers=titles is tiers[0])
            if not matches:
                continue
            if not matching_title(column or "", titles) and not patient_titles(titles):
                _refuse_chance_match(source, frame, matches, names)
            _add(joined, frame, matches, _lines_of_slides(source, matches, names))
            break
    if not examples:
        raise RunError(
            f"{source} has no column that names the patients, or no rows.",
            f"Call that column patient_id, or add --patient-column {_likely_id_title(tables)}.",
        )
    if not joined.slides:
        raise RunError(
            f"{source} has none of the patients: it has {examples[0]}, and a slide is from {_first_name(names)!r}.",
            remedy or "Name its column of patients with --patient-column, or write the patients as it does.",
        )
    return joined


def _likely_id_title(tables: Iterable[list[TableRow]]) -> str:
    """Suggest a value for --patient-column, from the tables' first rows."""
    first_rows = [rows[0] for rows in tables if rows]
    for row in first_rows:
        for cell in row.cells:
            if looks_like_an_id(cell):
                return shlex.quote(cell)
    return "COLUMN"


def _first_name(names: Columns) -> str:
    """Give an example of what the slides' patients are called."""
    for cells in names.values():
        for name in cells.values():
            return name
    return "nobody"


def _id_titles(titles: list[str], column: str | None) -> list[list[str]]:
    """List the columns that may name the patient, in tiers: the chosen one, the usual ones, others, and a bare `id`."""
    chosen = matching_title(column, titles) if column else None
    unusual = [title for title in titles if title_key(title) in _OTHER_ID_TITLES]
    return [
        [chosen] if chosen else [],
        patient_titles(titles),
        [title for title in unusual if title_key(title) != "id"],
        [title for title in unusual if title_key(title) == "id"],
    ]


def _frame(source: Source, rows: list[TableRow], rank: Callable[[list[str]], int]) -> pd.DataFrame:
    """Make a frame of the rows below the header, indexed by their lines."""
    headers = [row for row in rows[:PREAMBLE_ROWS] if rank(row.cells)]
    if not headers:
        return pd.DataFrame()
    # cBioPortal describes its columns in rows that begin with #, and a lone word may be a heading.
    header = max(headers, key=lambda row: (not row.cells[0].startswith("#"), len(row.cells) > 1))
    rows = [row for row in rows if row.line > header.line and row.cells != header.cells]
    if str(source).lower().endswith(".xlsx"):  # a note beside the table shifts no cell
        rows = [TableRow(row.line, row.cells[: len(header.cells)]) for row in rows]
    titles = _numbered_if_repeated(header.cells)
    cells = [padded(source, row, len(titles)) for row in rows]
    frame = pd.DataFrame(cells, index=[row.line for row in rows], columns=titles, dtype=object)
    return frame.drop(columns="", errors="ignore")


def _numbered_if_repeated(header: list[str]) -> list[str]:
    titles = []
    for place, title in enumerate(header):
        earlier = header[:place].count(title)
        titles.append(f"{title} ({earlier + 1})" if title and earlier else title)
    return titles


def _matches(frame: pd.DataFrame, titles: list[str], names: Columns, *, with_numbers: bool) -> Matches:
    """Find the lines of each slide, by each pair of columns that matches any.

    Numbers match by chance, so they count only with `with_numbers`, and where no column of the same title says more.
    """
    matches = {}
    numbering = numberings(names)
    for theirs, ours in product(titles, titles_of(names)):
        named = frame[theirs][~frame[theirs].map(is_blank)]
        lines_of_patient = named.groupby(named.map(patient_key)).groups
        namesake = matching_title(theirs, numbering) or ours
        counts_alike = with_numbers and ours != UNNAMED and numbering[namesake] == numbering[ours]
        lines = {}
        for slide_id, cells in names.items():
            if ours not in cells:
                continue
            key = patient_key(cells[ours])
            if counts_alike or not key.isdecimal():
                lines[slide_id] = set(lines_of_patient.get(key, ()))
        if any(lines.values()):
            matches[theirs, ours] = lines
    return matches


def _key_title(matches: Matches) -> str:
    """Return the first column of the clinical table that matched."""
    theirs, _ = next(iter(matches))
    return theirs


def _refuse_chance_match(source: Source, frame: pd.DataFrame, matches: Matches, names: Columns) -> None:
    """Refuse a join by a column such as `id`, if that may only count the rows or another column fits too."""
    title = _key_title(matches)
    rivals = [other for other in frame.columns if looks_like_an_id(other)]
    rival_matches = _matches(frame, rivals, names, with_numbers=True)
    _lines_of_slides(source, matches | rival_matches, names)  # which refuses columns that disagree
    keys = set(frame[title].map(patient_key))
    from_zero = {str(number) for number in range(len(frame))}
    from_one = {str(number + 1) for number in range(len(frame))}
    counts_rows = keys in (from_zero, from_one)
    if counts_rows and title_key(title) == "id":
        raise RunError(
            f"The column {title} of {source} may only count its rows.",
            f"If it names the patients, add --patient-column {title}. Otherwise name the column that does.",
        )


def _lines_of_slides(source: Source, matches: Matches, names: Columns) -> Lines:
    """Settle each slide's lines. Columns of one title go first, and columns that disagree are refused."""
    settled = {}
    for slide_id, cells in names.items():
        pairs = [pair for pair in matches if slide_id in matches[pair]]
        namesakes = [(theirs, ours) for theirs, ours in pairs if title_key(theirs) == title_key(ours)]
        if namesakes:
            pairs = namesakes
        # A name that finds no row says nothing against another. A number that finds none may be the right one.
        pairs = [pair for pair in pairs if matches[pair][slide_id] or patient_key(cells[pair[1]]).isdecimal()]
        candidates = [matches[pair][slide_id] for pair in pairs]
        if not any(candidates):
            continue
        settled[slide_id] = set.intersection(*candidates)
        if not settled[slide_id]:
            raise _ambiguous_join(source, slide_id, pairs)
    return settled


def _ambiguous_join(source: Source, slide_id: str, pairs: list[Pair]) -> RunError:
    ways = "; ".join(f"its {theirs} to the slides' {ours}" for theirs, ours in pairs)
    titles: list[str] = []
    for side in zip(*pairs, strict=True):  # the clinical table's columns, and then the slides'
        if len(set(side)) > 1:
            titles += side
    choices = [f"--patient-column {shlex.quote(title)}" for title in dict.fromkeys(titles)]
    return RunError(
        f"{source} can be joined in ways that give {slide_id} different rows: {ways}.",
        f"Choose with {' or '.join(choices)}.",
    )


def _add(joined: Joined, frame: pd.DataFrame, matches: Matches, lines: Lines) -> None:
    """Add one sheet's values to what is joined so far."""
    joined.slides.update(lines)
    joined.pairs.extend(pair for pair in matches if pair not in joined.pairs)
    patients = frame[_key_title(matches)].map(patient_key)
    used_lines = list(set().union(*lines.values()))
    joined.spare_patients.update(set(patients) - set(patients.loc[used_lines]))
    keys = {theirs for theirs, ours in matches if ours != UNNAMED}
    for title in frame.columns:
        # GDC's case_id is a number of its own, which would be a poor name for the patient.
        if title in keys or (title.lower().endswith("case_id") and re.fullmatch(_UUID, frame[title].iloc[0])):
            continue
        filled = frame[title][~frame[title].map(is_missing)]
        cells = dict(zip(filled.index, filled, strict=True))
        by_slide = joined.values.setdefault(title, {})
        for slide_id, numbers in lines.items():
            for line in sorted(cells.keys() & numbers):
                values = by_slide.setdefault(slide_id, {})
                if not any(same_value(cells[line], other) for other in values):
                    values[cells[line]] = line
