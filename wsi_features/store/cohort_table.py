"""The one table of an output folder: each slide's files and labels, as the lists that were run have left them."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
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
        self.columns[title] = value
        self.disputed = [other for other in self.disputed if other != title]


_ROW_FIELDS = {item.name for item in fields(Row)}


class Changes(NamedTuple):
    """What a list has done to the table, in words."""

    additions: list[str]
    corrections: list[str]


class CohortTable:
    def __init__(self, out: OutputFolder) -> None:
        self._out = out
        self.rows: dict[str, Row] = {}
        self._absorbed: list[str] = []
        self._submissions: list[str] = []
        if (path := out.lists / _FILE).exists():
            with _reading(path):
                stored = read_json(path)
                self.rows = {row.slide_id: row for row in map(_row, stored["slides"])}
                self._absorbed, self._submissions = stored["absorbed"], stored["submissions"]
        for path, stored in migration.unread_lists(out.lists, self._absorbed):
            with _reading(path):
                self._absorb(path.stem, list(map(_row, stored["slides"])))
            self._absorbed.append(digest(stored))

    @property
    def titles(self) -> list[str]:
        return list(dict.fromkeys(title for row in self.rows.values() for title in row.columns))

    def warnings(self, slide_ids: Iterable[str] | None = None) -> Iterator[str]:
        by_title = defaultdict(list)
        for row in map(self.rows.__getitem__, self.rows if slide_ids is None else slide_ids):
            for title in row.disputed:
                by_title[title].append(row.slide_id)  # not its cell, since warnings go into pages
        for title, cells in by_title.items():
            yield (
                f"Lists that were run into {self._out.root} disagree on the {title} of {_slides(cells)}. Only their "
                "file times say which came last, and a copy changes those. To settle it, run extract again with the "
                "right list; finished slides are skipped."
            )

    def update(self, origin: Location, rows: list[Row], *, partial: bool = False) -> Changes:
        """Take over the columns that these rows have. `partial` is --limit's list."""
        name = digest(str(origin.resolve()))[:16]
        if submission := os.environ.get(SUBMISSION_VARIABLE):
            # A task that is requeued must not undo a correction that was run since its first start.
            if (mark := digest([submission, list(map(asdict, rows))])) in self._submissions:
                return Changes([], [])
            self._submissions.append(mark)
        was_empty, new = not self.rows, [row.slide_id for row in rows if row.slide_id not in self.rows]
        changed, added = defaultdict(list), defaultdict(list)
        for row, title, value in self.cells(rows):
            if title not in row.columns:
                added[title].append(row.slide_id)
            elif row.columns[title] != value:
                changed[title].append(f"{row.slide_id} from {row.columns[title]!r} to {value!r}")
            row.settle(title, value)
        for row in rows:
            for option in self._take_inputs(name, row):
                changed[option].append(row.slide_id)
        named = {row.slide_id for row in rows}
        dropped = [row for row in self.rows.values() if name in row.lists and row.slide_id not in named and not partial]
        for row in dropped:
            row.lists.remove(name)
        if was_empty:
            return Changes([], [])
        fresh = set(new)
        additions = [f"The list adds {_slides(new)}."] if new else []
        corrections = [f"The list changes the {title} of {_slides(cells)}." for title, cells in changed.items()]
        for title, ids in added.items():
            if known := [slide_id for slide_id in ids if slide_id not in fresh]:
                additions.append(f"The list adds the column {title} to {_slides(known)}.")
        if dropped:
            corrections.append(
                f"The list no longer names {_slides([row.slide_id for row in dropped])}. What is finished stays, with "
                "its labels; to leave it out, use `exclude`, or give the list to each command with --csv."
            )
        return Changes(additions, corrections)

    def forget(self, slide_ids: Iterable[str]) -> None:
        """Remove those rows, also from the disk."""
        for slide_id in slide_ids:
            self.rows.pop(slide_id, None)
        self.save()
        for path in migration.list_files(self._out.lists):  # the table has taken over their other rows
            path.unlink()

    def cells(self, rows: list[Row]) -> Iterator[tuple[Row, str, str]]:
        """Yield each cell of a list as the table's row, its column's title and the value. Missing rows are added."""
        theirs = dict.fromkeys(title for row in rows for title in row.columns)
        ours = self.titles
        unmatched = [title for title in ours if title not in theirs]
        titles = {
            title: (title not in ours and matching_title(title, unmatched)) or title
            for title in theirs
            if sum(title_key(other) == title_key(title) for other in theirs) == 1
        }
        for row in rows:
            stored = self.rows.setdefault(row.slide_id, Row(row.slide_id))
            for title, value in row.columns.items():
                yield stored, titles.get(title, title), value

    def save(self) -> bool:
        """Save the table, and say whether the file has changed."""
        slides = [vars(row) for row in self.rows.values()]
        content = {"slides": slides, "absorbed": self._absorbed, "submissions": self._submissions}
        return update_json(self._out.lists / _FILE, content, self._out.work)

    def _absorb(self, name: str, rows: list[Row]) -> None:
        for row, title, value in self.cells(rows):
            if row.columns.get(title, value) != value and title not in row.disputed:
                row.disputed.append(title)
            row.columns[title] = value
        for row in rows:
            self._take_inputs(name, row)

    def _take_inputs(self, name: str, row: Row) -> list[str]:
        """Take over a slide's settings, and say which of them change.

        A slide that has gone keeps its last known path.
        """
        stored = self.rows[row.slide_id]
        was_known = bool(stored.lists or stored.path)
        changed = [item for item in ("mask", "mpp", "scene") if getattr(row, item) != getattr(stored, item)]
        for item in _INPUTS:
            if item not in ("path", "anonymous") or row.path:
                setattr(stored, item, getattr(row, item))
        if name not in stored.lists:
            stored.lists.append(name)
        return changed if was_known else []


def _reading(path: Path) -> Any:
    remedy = "Restore it; or remove it and run extract with your whole list, which skips the finished slides."
    return parsing(RunError, f"{path}, which holds the labels, is damaged", remedy)


def _row(stored: dict[str, Any]) -> Row:
    if stored.keys() <= _ROW_FIELDS:
        return Row(**stored)
    return Row(**{name: stored[name] for name in _ROW_FIELDS & stored.keys()})


def _slides(examples: list[str]) -> str:
    return f"{len(examples):,} slide{'' if len(examples) == 1 else 's'} ({some(examples)})"
