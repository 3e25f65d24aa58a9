"""A table with a row for each patient, as clinics and archives keep it, joined to the slides."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from wsi_features.errors import RunError
from wsi_features.tables.labels import folded, is_blank, is_missing, same_value
from wsi_features.tables.patients import (
    Columns,
    barcode_of,
    find_patients,
    identifiers,
    patient_titles,
    plain_title,
    titles_of,
)
from wsi_features.tables.reading import PREAMBLE_ROWS, Row, read_tables

_OTHER_ID_TITLES = ("submitterid", "patientidentifier", "barcode", "sampleid", "sample", "id")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_ANY_COLUMN = ""  # stands for the name that the rule for patients gives


@dataclass(frozen=True)
class Joined:
    """The join gives each slide its patient's cells from a clinical table.

    `values` has, by slide and title, each different value that the patient's rows hold.
    """

    values: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    titles: dict[str, None] = field(default_factory=dict)
    spare_patients: set[str] = field(default_factory=set)  # those of the table that have no slide


def join_clinical(path: Path, slides: Columns, column: str | None, warn: Callable[[str], None]) -> Joined:
    """Find each slide's rows, in every sheet or file that `path` holds. `column` is --patient-column, as typed."""
    own_column = next(
        (title for title in titles_of(slides) if column and plain_title(title) == plain_title(column)), None
    )
    patients = find_patients(slides, own_column)
    names = {
        slide_id: own | {_ANY_COLUMN: patients[slide_id]} for slide_id, own in identifiers(slides, own_column).items()
    }

    def rank(cells: list[str]) -> int:
        return 0 if cells[0].startswith("# ") else len(_id_titles(cells, column))

    joined, examples = Joined(), []
    for rows in read_tables(path, rank, warn).values():
        records = _records(path, rows, rank)
        id_titles = _id_titles(list(records[0]), column) if records else []
        pairs = [(theirs, ours) for theirs in id_titles for ours in titles_of(names)]
        matches = {pair: _matched(records, pair[0], names, pair[1]) for pair in pairs}
        examples += [record[title] for record in records[:1] for title in id_titles]
        if any(matches.values()):
            best = max(pairs, key=lambda pair: _fitness(pair, matches[pair]))
            _add(joined, records, best[0], matches[best])
    if not examples:
        raise RunError(
            f"{path} has no column that names the patients, or no rows.",
            "Call that column patient_id, or name it with --patient-column.",
        )
    if not joined.values:
        raise RunError(
            f"{path} has none of the patients: it has {examples[0]!r}, and a slide is from "
            f"{next(iter(patients.values()), 'nobody')!r}.",
            "Give a list with --csv that has each slide's patient, named as in that table.",
        )
    return joined


def _id_titles(titles: list[str], column: str | None) -> list[str]:
    if chosen := [title for title in titles if column and plain_title(title) == plain_title(column)]:
        return chosen
    return patient_titles(titles) + [title for title in titles if plain_title(title) in _OTHER_ID_TITLES]


def _records(path: Path, rows: list[Row], rank: Callable[[list[str]], int]) -> list[dict[str, str]]:
    headers = [row for row in rows[:PREAMBLE_ROWS] if rank(row.cells)]
    if not headers:
        return []
    # cBioPortal describes its columns in rows that begin with #, and a lone word may be a heading.
    header = max(headers, key=lambda row: (not row.cells[0].startswith("#"), len(row.cells) > 1))
    titles = header.cells
    for title in {title for title in titles if title and titles.count(title) > 1}:
        places = [place for place, other in enumerate(titles) if other == title]
        for number, place in enumerate(places[1:], 2):
            titles[place] = f"{title} ({number})"
    records = []
    for row in rows:
        if row.line > header.line and row.cells != titles:
            if len(row.cells) > len(titles) and path.suffix.lower() != ".xlsx":
                raise RunError(
                    f"{path}, line {row.line} has {len(row.cells)} values, but the header names {len(titles)} columns.",
                    "Put quotes around a value that holds the separator (such as 0,25), or name every column.",
                )
            cells = row.cells + [""] * (len(titles) - len(row.cells))
            records.append({title: cell for title, cell in zip(titles, cells, strict=False) if title})
    return records


def _key(name: str) -> str:
    return barcode_of(name) or folded(re.sub(r'^="(.*)"$', r"\1", name))  # Excel's way to keep 007


def _matched(records: list[dict[str, str]], theirs: str, names: Columns, ours: str) -> dict[str, list[dict[str, str]]]:
    by_key = defaultdict(list)
    for record in records:
        if not is_blank(record[theirs]):
            by_key[_key(record[theirs])].append(record)
    keys = {slide_id: _key(own[ours]) for slide_id, own in names.items() if ours in own}
    return {slide_id: by_key[key] for slide_id, key in keys.items() if key in by_key}


def _fitness(pair: tuple[str, str], matched: Columns | dict[str, list[dict[str, str]]]) -> tuple[bool, int]:
    # Two columns of one title mean the same, even if another pair of numbers happens to match more often.
    return bool(matched) and plain_title(pair[0]) == plain_title(pair[1]), len(matched)


def _add(
    joined: Joined, records: list[dict[str, str]], id_title: str, matched: dict[str, list[dict[str, str]]]
) -> None:
    # GDC's case_id is a number of its own, which would be a poor name for the patient.
    unwanted = [
        id_title,
        *(title for title in records[0] if title.lower().endswith("case_id") and _UUID.fullmatch(records[0][title])),
    ]
    titles = [title for title in records[0] if title not in unwanted]
    joined.titles.update(dict.fromkeys(titles))
    for slide_id, own in matched.items():
        values = joined.values.setdefault(slide_id, {})
        for title in titles:
            for cell in (record[title] for record in own if not is_missing(record[title])):
                if not any(same_value(cell, other) for other in values.setdefault(title, [])):
                    values[title].append(cell)
    used = {_key(own[0][id_title]) for own in matched.values()}
    joined.spare_patients.update({_key(record[id_title]) for record in records} - used)
