"""A table with a row for each patient, as clinics and archives keep it, joined to the slides."""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product

import pandas as pd

from wsi_features.base.errors import RunError
from wsi_features.tables.cells import is_blank, is_missing, matching_title, same_value, title_key
from wsi_features.tables.patients import Columns, looks_like_an_id, numberings, patient_key, patient_titles, titles_of
from wsi_features.tables.reading import PREAMBLE_ROWS, Row, Source, padded, read_tables

# These serve only where no usual title does.
_OTHER_ID_TITLES = ("submitterid", "patientidentifier", "barcode", "recordid", "slideid", "sampleid", "sample", "id")
_UUID = r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
UNNAMED = "the slide's id"  # stands in for the patient of a slide that names none

Pair = tuple[str, str]  # a column of the clinical table, and one of the slides


@dataclass(frozen=True)
class Joined:
    """`values` has, by title and slide, each different value that the patient's rows hold, with its line."""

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
        return 0 if cells[0].startswith("# ") else sum(map(len, _id_titles(cells, column)))

    joined = Joined()
    examples = []
    tables = read_tables(source, rank, warn).values()
    for rows in tables:
        frame = _frame(source, rows, rank)
        if frame.empty:
            continue
        tiers = [titles for titles in _id_titles(list(frame.columns), column) if titles]
        examples.append(f"{frame[tiers[0][0]].iloc[0]!r} in {tiers[0][0]}")
        for titles in tiers:
            found = _matches(frame, titles, names, with_numbers=titles is tiers[0])
            if found:
                if not matching_title(column or "", titles) and not patient_titles(titles):
                    _refuse_chance_match(source, frame, found, names)
                _add(joined, frame, found, _lines_of_slides(source, found, names))
                break
    if not examples:
        likely = [cell for rows in tables for row in rows[:1] for cell in row.cells if looks_like_an_id(cell)]
        raise RunError(
            f"{source} has no column that names the patients, or no rows.",
            f"Call that column patient_id, or add --patient-column {shlex.quote(likely[0]) if likely else 'COLUMN'}.",
        )
    if not joined.slides:
        ours = next((name for cells in names.values() for name in cells.values()), "nobody")
        raise RunError(
            f"{source} has none of the patients: it has {examples[0]}, and a slide is from {ours!r}.",
            remedy or "Name its column of patients with --patient-column, or write the patients as it does.",
        )
    return joined


def _id_titles(titles: list[str], column: str | None) -> list[list[str]]:
    """List the columns that may name the patient: the chosen one, the usual ones, and others."""
    chosen = matching_title(column, titles) if column else None
    others = [title for title in titles if title_key(title) in _OTHER_ID_TITLES]
    plain = [title for title in others if title_key(title) == "id"]
    return [[chosen] if chosen else [], patient_titles(titles), [name for name in others if name not in plain], plain]


def _frame(source: Source, rows: list[Row], rank: Callable[[list[str]], int]) -> pd.DataFrame:
    """Make a frame of the rows below the header, indexed by their lines."""
    headers = [row for row in rows[:PREAMBLE_ROWS] if rank(row.cells)]
    if not headers:
        return pd.DataFrame()
    # cBioPortal describes its columns in rows that begin with #, and a lone word may be a heading.
    header = max(headers, key=lambda row: (not row.cells[0].startswith("#"), len(row.cells) > 1))
    rows = [row for row in rows if row.line > header.line and row.cells != header.cells]
    if str(source).lower().endswith(".xlsx"):  # a note beside the table shifts no cell
        rows = [Row(row.line, row.cells[: len(header.cells)]) for row in rows]
    titles = []
    for place, title in enumerate(header.cells):
        earlier = header.cells[:place].count(title)
        titles.append(f"{title} ({earlier + 1})" if title and earlier else title)
    cells = [padded(source, row, len(titles)) for row in rows]
    return pd.DataFrame(cells, [row.line for row in rows], titles, dtype=object).drop(columns="", errors="ignore")


def _matches(
    frame: pd.DataFrame, titles: list[str], names: Columns, *, with_numbers: bool
) -> dict[Pair, dict[str, set[int]]]:
    """Find the lines of each slide, by each pair of columns that matches any.

    Numbers match by chance, so they count only with `with_numbers`, and where no column of the same title says more.
    """
    found = {}
    numbering = numberings(names)
    for theirs, ours in product(titles, titles_of(names)):
        named = frame[theirs][~frame[theirs].map(is_blank)]
        lines = named.groupby(named.map(patient_key)).groups
        namesake = matching_title(theirs, numbering) or ours
        counts_alike = with_numbers and ours != UNNAMED and numbering[namesake] == numbering[ours]
        keys = {slide_id: patient_key(cells[ours]) for slide_id, cells in names.items() if ours in cells}
        matched = {
            slide_id: set(lines.get(key, ())) for slide_id, key in keys.items() if counts_alike or not key.isdecimal()
        }
        if any(matched.values()):
            found[theirs, ours] = matched
    return found


def _refuse_chance_match(
    source: Source, frame: pd.DataFrame, found: dict[Pair, dict[str, set[int]]], names: Columns
) -> None:
    """Refuse a join by a column such as `id`, if that may only count the rows or another column fits too."""
    title = next(iter(found))[0]
    rivals = [other for other in frame.columns if looks_like_an_id(other)]
    _lines_of_slides(source, found | _matches(frame, rivals, names, with_numbers=True), names)
    numbers = set(frame[title].map(patient_key))
    counts_rows = any(numbers == set(map(str, range(start, start + len(frame)))) for start in (0, 1))
    if counts_rows and title_key(title) == "id":
        raise RunError(
            f"The column {title} of {source} may only count its rows.",
            f"If it names the patients, add --patient-column {title}. Otherwise name the column that does.",
        )


def _lines_of_slides(source: Source, found: dict[Pair, dict[str, set[int]]], names: Columns) -> dict[str, set[int]]:
    """Settle each slide's lines. Columns of one title go first, and columns that disagree are refused."""
    settled = {}
    for slide_id, cells in names.items():
        pairs = [pair for pair in found if slide_id in found[pair]]
        pairs = [pair for pair in pairs if title_key(pair[0]) == title_key(pair[1])] or pairs
        # A name that finds no row says nothing against another. A number that finds none may be the right one.
        pairs = [pair for pair in pairs if found[pair][slide_id] or patient_key(cells[pair[1]]).isdecimal()]
        candidates = [found[pair][slide_id] for pair in pairs]
        if not any(candidates):
            continue
        settled[slide_id] = set.intersection(*candidates)
        if not settled[slide_id]:
            ways = "; ".join(f"its {theirs} to the slides' {ours}" for theirs, ours in pairs)
            titles = dict.fromkeys(title for side in zip(*pairs, strict=True) if len(set(side)) > 1 for title in side)
            raise RunError(
                f"{source} can be joined in ways that give {slide_id} different rows: {ways}.",
                f"Choose with {' or '.join(f'--patient-column {shlex.quote(title)}' for title in titles)}.",
            )
    return settled


def _add(
    joined: Joined, frame: pd.DataFrame, found: dict[Pair, dict[str, set[int]]], lines: dict[str, set[int]]
) -> None:
    joined.slides.update(lines)
    joined.pairs.extend(pair for pair in found if pair not in joined.pairs)
    patients = frame[next(iter(found))[0]].map(patient_key)
    joined.spare_patients.update(set(patients) - set(patients.loc[list(set().union(*lines.values()))]))
    keys = {theirs for theirs, ours in found if ours != UNNAMED}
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
