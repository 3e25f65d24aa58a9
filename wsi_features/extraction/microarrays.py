"""Which core of a tissue microarray each row of a list stands for."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from wsi_features.base.errors import UnitError, parsing
from wsi_features.slides.doubts import VOUCHED_FOR, InDoubt
from wsi_features.slides.lists.columns import CORE_TITLE
from wsi_features.slides.lists.entries import Entry
from wsi_features.slides.lists.vouching import VOUCHED, is_vouched
from wsi_features.slides.readers.storage.names import without_suffix
from wsi_features.slides.tissue.drawings import SUFFIXES, Core, Drawing, read_drawing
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
        by_file = defaultdict(list)
        for row in slide_rows:
            by_file[row.mask or row.annotations].append(row)
        cores: dict[str, str | UnitError] = {}
        for file, sharers in by_file.items():
            is_wanted = any(row.slide_id in rows for row in sharers)
            if is_wanted and (len(slide_rows) > 1 or _may_be_core(sharers[0], known.get(sharers[0].slide_id))):
                cores |= {row.slide_id: core for row, core in _chosen(file, sharers, known)}
        if cores or _are_cores(slide_rows):
            for row in by_file[None]:
                if _core_titles([row]) or not _is_whole_slide(row):
                    cause = "Other rows are cores of its file, and it has no mask, so it would get all of the array."
                    cores.setdefault(row.slide_id, UnitError(cause, _NAME_THE_CORE))
        for slide_id, core in cores.items():
            if (entry := changed.get(slide_id)) and not entry.problem:
                changed[slide_id] = (
                    replace(entry, problem=core) if isinstance(core, UnitError) else replace(entry, core=core)
                )
    return list(changed.values())


def whole_array_doubt(entry: Entry) -> str | None:
    """Raise InDoubt if a row that is not called after its file would get many cores. Return one that is vouched for."""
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
    cells = [{row.columns.get(title) for row in rows} for title in _core_titles(rows)]
    return len(rows) > 1 and (any(row.core for row in rows) or any(len(values) > 1 for values in cells))


def _is_whole_slide(row: Row) -> bool:
    return row.slide_id == without_suffix(Path(row.path or "").name)


def _core_titles(rows: list[Row], pattern: re.Pattern[str] = CORE_TITLE) -> list[str]:
    filled = (title for row in rows for title, cell in row.columns.items() if not is_blank(cell))
    return [title for title in dict.fromkeys(filled) if pattern.fullmatch(title_key(title))]


def _chosen(file: str | None, rows: list[Row], known: Mapping[str, Row]) -> Iterator[tuple[Row, str | UnitError]]:
    """Tell the cores of the rows that have one slide and one file of shapes."""
    drawing = Drawing({}, None, None)
    if file and Path(file).suffix.lower() in SUFFIXES:
        try:
            with parsing(UnitError, "", ""):
                drawing = read_drawing(Path(file))
        except UnitError:  # tiling says what is wrong with it
            return
    cores = drawing.cores or (drawing.numbered if len(rows) > 1 else [])
    names = list(dict.fromkeys(core.name for core in cores))
    titles = _core_titles(rows)
    naming = [*titles, *_core_titles(rows, _MAYBE_CORE_TITLE)]
    title = next((item for item in naming if any(cores_called(row.columns.get(item, ""), names) for row in rows)), "")
    texts = [_text(row, title) for row in rows]
    if not any(cores_called(text, names) for text in texts):
        cell = rows[0].columns.get(titles[0], "") if titles else ""
        is_other_core = all(map(_ENDS_LIKE_A_CORE.search, [cell, *names]))
        if len(drawing.cores) == len(rows) == 1 and not is_other_core:
            texts = names
        elif titles and (drawing.cores or len({row.columns.get(titles[0]) for row in rows}) > 1):
            texts = [_text(row, titles[0]) for row in rows]
        elif not drawing.cores or len(rows) == 1:
            return
    for row, text in zip(rows, texts, strict=True):
        before = known.get(row.slide_id)
        # An earlier release took a file with one core for a plain mask, and those patches stay.
        is_settled = before and not before.core and (before.mask, before.annotations) == (row.mask, row.annotations)
        if text and not (is_settled and len(cores) == len(rows) == 1):
            yield row, _core(text, file, cores, is_array=bool(drawing.cores))


def _text(row: Row, title: str) -> str:
    """Return what should name the row's core. A row that is called after its file stands for all of it."""
    if not is_blank(cell := row.columns.get(title, "")):
        return cell
    return "" if _is_whole_slide(row) else row.slide_id


def _core(text: str, file: str | None, cores: list[Core], *, is_array: bool) -> str | UnitError:
    names = [core.name for core in cores]
    if not names:
        lack = f"{file} names no cores" if file else "it has no mask"
        return UnitError(f"It is the core {text!r} of a file that other rows share, but {lack}.", _NAME_THE_CORE)
    found = cores_called(text, names)
    if not found:
        return UnitError(
            f"{file} holds {len(names):,} core(s) of a tissue microarray ({some(names)}), and {text!r} names none.",
            "Give the core's name in a core column.",
        )
    if len(found) > 1 or (is_array and names.count(found[0]) > 1):
        return UnitError(f"{text!r} could be several cores of {file}.", "Give each core a name and a row of its own.")
    return found[0]
