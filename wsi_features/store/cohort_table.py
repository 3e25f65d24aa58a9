"""The one table of an output folder: each slide's files and labels, as the lists that were run have left them."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from wsi_features.base.errors import RunError, parsing
from wsi_features.base.remote.address import Location
from wsi_features.store import migration
from wsi_features.store.files import read_json, update_json
from wsi_features.store.folder import OutputFolder
from wsi_features.store.identity import digest
from wsi_features.tables.cells import matching_title, some, title_key

SUBMISSION_VARIABLE = "WSI_FEATURES_SUBMISSION"
_FILE = "cohort.json"
_INPUTS = ("path", "bag", "bag_listed", "mask", "mpp", "scene", "anonymous", "tiles", "annotations", "core")


@dataclass
class Row:
    """One slide: where its files are, how it is to be read, and the user's columns."""

    slide_id: str
    path: str | None = None
    bag: str | None = None
    bag_listed: bool = False  # the list named it, and not --bags
    mask: str | None = None
    mpp: float | None = None
    scene: int | None = None
    columns: dict[str, str] = field(default_factory=dict)
    lists: list[str] = field(default_factory=list)  # those whose last edition names it
    disputed: list[str] = field(default_factory=list)  # columns in which early lists disagree
    anonymous: bool = False  # its address needs no credentials
    annotations: str | None = None
    tiles: str | None = None  # if `bag` is a folder of pre-cut tiles: the pattern that chooses among them, or ""
    core: str | None = None  # of a tissue microarray

    def settle(self, title: str, value: str) -> None:
        """Set a cell, which ends any dispute about it."""
        self.columns[title] = value
        self.disputed = [other for other in self.disputed if other != title]


_ROW_FIELDS = {member.name for member in fields(Row)}


class Changes(NamedTuple):
    """What a list has done to the table, in words."""

    additions: list[str]
    corrections: list[str]


class CohortTable:
    """An output folder's slides, by id. Changes stay in memory until `save`."""

    def __init__(self, out: OutputFolder) -> None:
        self._out = out
        self.rows: dict[str, Row] = {}
        self._absorbed: list[str] = []  # digests of the first release's list files that the table has taken in
        self._submissions: list[str] = []
        table_path = out.lists / _FILE
        if table_path.exists():
            with _reading(table_path):
                stored = read_json(table_path)
                self.rows = {row.slide_id: row for row in _rows_in(stored)}
                self._absorbed = stored["absorbed"]
                self._submissions = stored["submissions"]
        for path, stored in migration.unread_lists(out.lists, self._absorbed):
            with _reading(path):
                self._absorb(path.stem, _rows_in(stored))
            self._absorbed.append(digest(stored))

    @property
    def titles(self) -> list[str]:
        return _titles_of(self.rows.values())

    def warnings(self, slide_ids: Iterable[str] | None = None) -> Iterator[str]:
        """Warn of each column on which early lists disagree, for these slides or for all."""
        if slide_ids is None:
            slide_ids = self.rows
        disputed = defaultdict(list)
        for slide_id in slide_ids:
            for title in self.rows[slide_id].disputed:
                disputed[title].append(slide_id)  # not its cell, since warnings go into pages
        for title, ids in disputed.items():
            yield (
                f"Lists that were run into {self._out.root} disagree on the {title} of {_slides(ids)}. Only their "
                "file times say which came last, and a copy changes those. To settle it, run extract again with the "
                "right list; finished slides are skipped."
            )

    def update(self, origin: Location, rows: list[Row], *, partial: bool = False) -> Changes:
        """Take over the columns that these rows have. `partial` is --limit's list."""
        list_name = digest(str(origin.resolve()))[:16]
        if not self._record_submission(rows):
            return Changes([], [])
        was_empty = not self.rows
        new_slides = [row.slide_id for row in rows if row.slide_id not in self.rows]
        changed = defaultdict(list)
        added = defaultdict(list)
        for row, title, value in self.cells(rows):
            if title not in row.columns:
                added[title].append(row.slide_id)
            elif row.columns[title] != value:
                changed[title].append(f"{row.slide_id} from {row.columns[title]!r} to {value!r}")
            row.settle(title, value)
        for row in rows:
            for option in self._take_inputs(list_name, row):
                changed[option].append(row.slide_id)
        dropped = [] if partial else self._unlist_others(list_name, rows)
        if was_empty:
            return Changes([], [])
        return Changes(_additions(new_slides, added), _corrections(changed, dropped))

    def forget(self, slide_ids: Iterable[str]) -> None:
        """Remove those rows, also from the disk."""
        for slide_id in slide_ids:
            self.rows.pop(slide_id, None)
        self.save()
        for path in migration.list_files(self._out.lists):  # the table has taken over their other rows
            path.unlink()

    def cells(self, rows: list[Row]) -> Iterator[tuple[Row, str, str]]:
        """Yield each cell of a list as the table's row, its column's title and the value. Missing rows are added."""
        table_titles = self._match_titles(_titles_of(rows))
        for row in rows:
            stored = self.rows.setdefault(row.slide_id, Row(row.slide_id))
            for title, value in row.columns.items():
                yield stored, table_titles.get(title, title), value

    def save(self) -> bool:
        """Save the table, and say whether the file has changed."""
        slides = [vars(row) for row in self.rows.values()]
        content = {"slides": slides, "absorbed": self._absorbed, "submissions": self._submissions}
        return update_json(self._out.lists / _FILE, content, self._out.work)

    def _record_submission(self, rows: list[Row]) -> bool:
        """Note that this SLURM submission applies these rows. Return False if it has done so before.

        A task that is requeued must not undo a correction that was run since its first start.
        """
        submission = os.environ.get(SUBMISSION_VARIABLE)
        if not submission:
            return True
        mark = digest([submission, [asdict(row) for row in rows]])
        if mark in self._submissions:
            return False
        self._submissions.append(mark)
        return True

    def _unlist_others(self, list_name: str, rows: list[Row]) -> list[str]:
        """Take the list off the slides that it no longer names, and return their ids."""
        named = {row.slide_id for row in rows}
        dropped = []
        for row in self.rows.values():
            if list_name in row.lists and row.slide_id not in named:
                row.lists.remove(list_name)
                dropped.append(row.slide_id)
        return dropped

    def _match_titles(self, listed: list[str]) -> dict[str, str]:
        """Find the table's title for each column that a list spells otherwise, such as `Case ID` for `case_id`."""
        stored = self.titles
        unmatched = [title for title in stored if title not in listed]
        key_counts = Counter(title_key(title) for title in listed)
        matches = {}
        for title in listed:
            if title not in stored and key_counts[title_key(title)] == 1:
                matches[title] = matching_title(title, unmatched) or title
        return matches

    def _absorb(self, list_name: str, rows: list[Row]) -> None:
        """Take in a list of the first release. The order of those is unsure, so a changed cell counts as disputed."""
        for row, title, value in self.cells(rows):
            if row.columns.get(title, value) != value and title not in row.disputed:
                row.disputed.append(title)
            row.columns[title] = value
        for row in rows:
            self._take_inputs(list_name, row)

    def _take_inputs(self, list_name: str, row: Row) -> list[str]:
        """Take over a slide's settings, and say which of them change.

        A slide that has gone keeps its last known path.
        """
        stored = self.rows[row.slide_id]
        was_known = bool(stored.lists or stored.path)
        changed = [name for name in ("mask", "mpp", "scene") if getattr(row, name) != getattr(stored, name)]
        for name in _INPUTS:
            if row.path or name not in ("path", "anonymous"):
                setattr(stored, name, getattr(row, name))
        if list_name not in stored.lists:
            stored.lists.append(list_name)
        return changed if was_known else []


def _reading(path: Path) -> AbstractContextManager[None]:
    remedy = "Restore it; or remove it and run extract with your whole list, which skips the finished slides."
    return parsing(RunError, f"{path}, which holds the labels, is damaged", remedy)


def _rows_in(content: dict[str, Any]) -> list[Row]:
    return [_row(stored) for stored in content["slides"]]


def _row(stored: dict[str, Any]) -> Row:
    """Make a row, without any field that this release does not know."""
    if stored.keys() <= _ROW_FIELDS:
        return Row(**stored)
    return Row(**{name: stored[name] for name in _ROW_FIELDS & stored.keys()})


def _titles_of(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(title for row in rows for title in row.columns))


def _additions(new_slides: list[str], added: dict[str, list[str]]) -> list[str]:
    """Describe the new slides, and the columns that were added to slides which the table had already."""
    sentences = []
    if new_slides:
        sentences.append(f"The list adds {_slides(new_slides)}.")
    new_ids = set(new_slides)
    for title, slide_ids in added.items():
        known = [slide_id for slide_id in slide_ids if slide_id not in new_ids]
        if known:
            sentences.append(f"The list adds the column {title} to {_slides(known)}.")
    return sentences


def _corrections(changed: dict[str, list[str]], dropped: list[str]) -> list[str]:
    sentences = [f"The list changes the {title} of {_slides(cells)}." for title, cells in changed.items()]
    if dropped:
        sentences.append(
            f"The list no longer names {_slides(dropped)}. What is finished stays, with "
            "its labels; to leave it out, use `exclude`, or give the list to each command with --csv."
        )
    return sentences


def _slides(examples: list[str]) -> str:
    noun = "slide" if len(examples) == 1 else "slides"
    return f"{len(examples):,} {noun} ({some(examples)})"
