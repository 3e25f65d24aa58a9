"""Which core of a tissue microarray each row of a list stands for."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from wsi_features.base.errors import UnitError, parsing
from wsi_features.slides.doubts import VOUCHED_FOR, InDoubt
from wsi_features.slides.lists.columns import CORE_TITLE
from wsi_features.slides.lists.entry import Entry
from wsi_features.slides.lists.vouching import VOUCHED, is_vouched
from wsi_features.slides.readers.storage.names import DRAWING_SUFFIXES, without_suffix
from wsi_features.slides.tissue.drawings import Core, Drawing, read_drawing
from wsi_features.slides.tissue.microarrays import cores_called, count_cores
from wsi_features.store.cohort_table import Row
from wsi_features.tables.cells import is_blank, some, title_key

_MAYBE_CORE_TITLE = re.compile(r"(tma|array|grid)?(position|pos|location|coordinates?|name)")
_ENDS_LIKE_A_CORE = re.compile(r"(^|[\W\d_])[a-z]{1,2}[\W_]?\d{1,3}$", re.I)
_NAME_THE_CORE = "Give the array's GeoJSON from QuPath as the row's mask, and the core's name in a core column."


def with_cores(entries: list[Entry], known: Mapping[str, Row]) -> list[Entry]:
    """Give each row its core, or a problem if it would otherwise get all of an array."""
    rows = {entry.id: entry.as_row() for entry in entries}
    for slide_id, row in rows.items():  # a list for a retry lacks the columns, and the other rows
        if slide_id in known:
            row.columns = known[slide_id].columns | row.columns
    by_slide = defaultdict(list)
    for row in {**known, **rows}.values():
        if row.path and not row.bag:
            by_slide[row.path, row.scene].append(row)
    changed = {entry.id: entry for entry in entries}
    for slide_rows in by_slide.values():
        for slide_id, core in _cores_of_slide(slide_rows, rows, known).items():
            entry = changed.get(slide_id)
            if not entry or entry.problem:
                continue
            if isinstance(core, UnitError):
                changed[slide_id] = replace(entry, problem=core)
            else:
                changed[slide_id] = replace(entry, core=core)
    return list(changed.values())


def _cores_of_slide(
    rows: list[Row], listed_ids: Collection[str], known: Mapping[str, Row]
) -> dict[str, str | UnitError]:
    """Return the core's name, or the problem, by the id of each row that has one. The rows share one slide."""
    by_file = defaultdict(list)
    for row in rows:
        by_file[row.mask or row.annotations].append(row)
    cores: dict[str, str | UnitError] = {}
    for file, file_rows in by_file.items():
        if not any(row.slide_id in listed_ids for row in file_rows):
            continue
        if len(rows) > 1 or _may_be_core(rows[0], known.get(rows[0].slide_id)):
            for row, core in _cores_in_file(file, file_rows, known):
                cores[row.slide_id] = core
    if cores or _are_cores(rows):
        for row in by_file[None]:
            if _core_titles([row]) or not _is_whole_slide(row):
                cause = "Other rows are cores of its file, and it has no mask, so it would get all of the array."
                cores.setdefault(row.slide_id, UnitError(cause, _NAME_THE_CORE))
    return cores


def whole_array_doubt(entry: Entry) -> str | None:
    """Raise InDoubt if a row that is not called after its file would get many cores.

    If the list vouches for the row, return the doubt as a text instead.
    """
    path = entry.mask or entry.annotations
    if entry.core or not path or _is_whole_slide(entry.as_row()):
        return None
    count = count_cores(path)
    if count < 2:
        return None
    cause = f"{path.name} holds {count:,} cores of a tissue microarray, and the row names none."
    if is_vouched(entry.columns):
        return f"{cause} {VOUCHED_FOR}"
    raise InDoubt(cause, f"Give the core's name in a core column, or yes in a {VOUCHED} column if all are its own.")


def _may_be_core(row: Row, before: Row | None) -> bool:
    """Say whether the only row of a slide is worth reading its shapes for."""
    if _core_titles([row]) or (_ENDS_LIKE_A_CORE.search(row.slide_id) and not _is_whole_slide(row)):
        return True
    is_plain_mask = before and before.mask == row.mask and not before.core
    return bool(row.mask and not is_plain_mask and count_cores(Path(row.mask)) == 1)


def _are_cores(rows: list[Row]) -> bool:
    """Say whether the several rows of one slide are known as cores, or are listed as different ones."""
    if len(rows) < 2:
        return False
    return any(row.core for row in rows) or any(_differ_in(rows, title) for title in _core_titles(rows))


def _differ_in(rows: list[Row], title: str) -> bool:
    return len({row.columns.get(title) for row in rows}) > 1


def _is_whole_slide(row: Row) -> bool:
    return row.slide_id == without_suffix(Path(row.path or "").name)


def _core_titles(rows: list[Row], pattern: re.Pattern[str] = CORE_TITLE) -> list[str]:
    """List the columns that have such a title, and a value in some row."""
    filled: list[str] = []
    for row in rows:
        filled += [title for title, cell in row.columns.items() if not is_blank(cell)]
    return [title for title in dict.fromkeys(filled) if pattern.fullmatch(title_key(title))]


def _cores_in_file(
    file: str | None, rows: list[Row], known: Mapping[str, Row]
) -> Iterator[tuple[Row, str | UnitError]]:
    """Tell the cores of the rows that have one slide and one file of shapes."""
    drawing = Drawing({}, None, None)
    if file and Path(file).suffix.lower() in DRAWING_SUFFIXES:
        try:
            with parsing(UnitError, "", ""):
                drawing = read_drawing(Path(file))
        except UnitError:  # tiling says what is wrong with it
            return
    cores = drawing.cores
    if not cores and len(rows) > 1:
        cores = drawing.numbered
    texts = _core_texts(rows, drawing, list(dict.fromkeys(core.name for core in cores)))
    if texts is None:
        return
    for row, text in zip(rows, texts, strict=True):
        before = known.get(row.slide_id)
        # An earlier release took a file with one core for a plain mask, and those patches stay.
        is_settled = before and not before.core and (before.mask, before.annotations) == (row.mask, row.annotations)
        if text and not (is_settled and len(cores) == len(rows) == 1):
            yield row, _match_core(text, file, cores, is_array=bool(drawing.cores))


def _core_texts(rows: list[Row], drawing: Drawing, names: list[str]) -> list[str] | None:
    """Return the text that should name each row's core, or None if the rows are no cores."""
    naming_title = _column_with_names(rows, names)
    texts = [_core_text(row, naming_title) for row in rows]
    if any(cores_called(text, names) for text in texts):
        return texts
    titles = _core_titles(rows)
    cell = rows[0].columns.get(titles[0], "") if titles else ""
    is_other_core = all(_ENDS_LIKE_A_CORE.search(text) for text in [cell, *names])
    if len(drawing.cores) == len(rows) == 1 and not is_other_core:
        return names
    if titles and (drawing.cores or _differ_in(rows, titles[0])):
        return [_core_text(row, titles[0]) for row in rows]
    if not drawing.cores or len(rows) == 1:
        return None
    return texts


def _column_with_names(rows: list[Row], names: list[str]) -> str:
    """Return the title of the first likely column in which some row names a core, or else an empty one."""
    for title in [*_core_titles(rows), *_core_titles(rows, _MAYBE_CORE_TITLE)]:
        if any(cores_called(row.columns.get(title, ""), names) for row in rows):
            return title
    return ""


def _core_text(row: Row, title: str) -> str:
    """Return what should name the row's core. A row that is called after its file stands for all of it."""
    cell = row.columns.get(title, "")
    if not is_blank(cell):
        return cell
    return "" if _is_whole_slide(row) else row.slide_id


def _match_core(text: str, file: str | None, cores: list[Core], *, is_array: bool) -> str | UnitError:
    names = [core.name for core in cores]
    if not names:
        lack = f"{file} names no cores" if file else "it has no mask"
        return UnitError(f"It is the core {text!r} of a file that other rows share, but {lack}.", _NAME_THE_CORE)
    matches = cores_called(text, names)
    if not matches:
        return UnitError(
            f"{file} holds {len(names):,} core(s) of a tissue microarray ({some(names)}), and {text!r} names none.",
            "Give the core's name in a core column.",
        )
    if len(matches) > 1 or (is_array and names.count(matches[0]) > 1):
        return UnitError(f"{text!r} could be several cores of {file}.", "Give each core a name and a row of its own.")
    return matches[0]
