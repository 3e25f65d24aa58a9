"""What the rows and columns of a slide list mean."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from wsi_features.base.errors import RunError, without_secrets
from wsi_features.slides.readers.storage.names import DRAWING_SUFFIXES, suffix_of
from wsi_features.tables.cells import is_blank, title_key, unwrapped
from wsi_features.tables.reading import PREAMBLE_ROWS, Source, TableRow, padded, read_table

# Each in order of preference, and as `_key` writes them.
_IDS = "slideid slide slidename wsiid wsiname imageid imagename sampleid".split()  # noqa: SIM905
_PATHS = (  # noqa: SIM905
    "path slidepath wsipath imagepath filepath filename file slidefile slidefilename imagefile wsifile wsi image"
).split()
_LAST_RESORT_IDS = ["id", "name", "sample", "slides"]  # in a GDC manifest, `id` is no slide's name
_OTHERS = {
    "bag": ["bag", "bagpath", "bagfile"],
    "mask": ["mask", "maskpath", "maskfile"],
    "mpp": ["mpp", "spacingatlevel0", "level0mpp", "basempp", "micronsperpixel", "umperpixel", "umpx", "mppx"],
    "scene": ["tiffscene"],
}
# Such a column may as well hold labels, so it counts only if it names files, and it stays among the labels.
_ANNOTATIONS = re.compile(r"annotations?(path|file)?|labelimage")
ANNOTATION_SUFFIXES = (*DRAWING_SUFFIXES, ".png", ".tif", ".tiff")
CORE_TITLE = re.compile(r"(tma|array)?(core|spot)(id|name|label|position|pos|location|no|number)?")  # also a label
_NAMING = [*_IDS, *_PATHS, *_LAST_RESORT_IDS]
_ALSO_VALUES = {"slide", "slides", "path", "file", "wsi", "image", "id", "name", "sample"}  # as in a modality column
_TOTAL = re.compile(
    r"((grand|sub) ?)?(totals?|sum|count|totale|totaal|summe|gesamt|合计|总计)\b[\s\d:=(),.n]*(slides)?", re.I
)
_SIGNED = re.compile(r"\w+://([^/]*@|.*[?&][\w-]*(sig|signature|token|key|credential)=)", re.I)


@dataclass(frozen=True)
class Listed:
    """One row, still as text. None means that the list has no such column."""

    line: int
    name: str
    path: str = ""
    bag: str | None = None
    mask: str | None = None
    mpp: str | None = None
    scene: str | None = None
    annotations: str | None = None
    columns: dict[str, str] = field(default_factory=dict)


def read_list(
    path: Source,
    id_column: str | None = None,
    exists: Callable[[str], bool] = lambda _: False,
    warn: Callable[[str], None] = lambda _: None,
) -> list[Listed]:
    """Read a slide list.

    `exists` says whether a text names a slide or a bag, which shows the id column of a list without a header.
    """
    naming = [_key(id_column), *_NAMING] if id_column else _NAMING

    def rank(cells: list[str]) -> int:
        """Rate a row as a header: the more preferred its best title, the higher. It is 0 without a known title."""
        keys = [_key(cell) for cell in cells]
        return max((len(naming) - naming.index(key) for key in keys if key in naming), default=0)

    def names_a_slide(cell: str) -> bool:
        return bool(cell) and (bool(suffix_of(cell)) or exists(cell))

    def is_comment(row: TableRow) -> bool:
        return row.cells[0].startswith(("# ", "```")) and not rank(row.cells)

    rows = [row for row in read_table(path, rank, warn) if not is_comment(row)]
    if not rows:
        raise RunError(f"The list {path} is empty.", "Give it a slide_id column and a row for each slide.")
    header_row = _header_row(rows[:PREAMBLE_ROWS], rank, names_a_slide)
    if header_row:
        header = header_row.cells
        rows = [row for row in rows if row.line > header_row.line and row.cells != header]
        roles = _roles(path, header, id_column)
    else:
        header = [f"column_{number + 1}" for number in range(max(len(row.cells) for row in rows))]
        roles = {"name": _id_position(path, rows, id_column, names_a_slide)}
    while len(rows) > 1 and _is_total(rows, roles, names_a_slide):
        rows.pop()
    if not rows:
        raise RunError(f"The list {path} has a header but no slides.", "Add a row for each slide.")
    return _with_annotations([_listed(path, row, header, roles) for row in rows])


def _with_annotations(rows: list[Listed]) -> list[Listed]:
    for title in rows[0].columns:
        if not _ANNOTATIONS.fullmatch(_key(title)):
            continue
        cells = ["" if is_blank(row.columns[title]) else row.columns[title] for row in rows]
        are_all_files = all(re.search(r"\w\.[a-z]\w{1,11}$", cell.lower()) for cell in cells if cell)
        if are_all_files or any(cell.lower().endswith((*ANNOTATION_SUFFIXES, ".jpg", ".jpeg")) for cell in cells):
            return [replace(row, annotations=cell) for row, cell in zip(rows, cells, strict=True)]
    return rows


def _header_row(
    rows: list[TableRow], rank: Callable[[list[str]], int], names_a_slide: Callable[[str], bool]
) -> TableRow | None:
    """Return the row with the best title, of those that are not rows of values."""
    header = None
    for row in rows:
        if not rank(row.cells) or _holds_values(row, header, rows, rank, names_a_slide):
            continue
        if header is None or _fitness(row, rank) > _fitness(header, rank):
            header = row
    return header


def _fitness(row: TableRow, rank: Callable[[list[str]], int]) -> tuple[bool, int, bool]:
    # A lone word such as `Slide` above a wider header is a heading.
    is_lone_word = len(row.cells) == 1 and _key(row.cells[0]) in _ALSO_VALUES
    return not is_lone_word, rank(row.cells), len(row.cells) > 1


def _holds_values(
    row: TableRow,
    header: TableRow | None,
    rows: list[TableRow],
    rank: Callable[[list[str]], int],
    names_a_slide: Callable[[str], bool],
) -> bool:
    """Whether a row that has a known title in it is all the same a row of values. `header` is the best one so far."""
    # A word such as WSI is a title in one list, and a modality in another.
    titles = {place: cell for place, cell in enumerate(row.cells) if rank([cell])}
    if not all(_key(cell) in _ALSO_VALUES for cell in titles.values()):
        return False
    if header and not header.cells[0].endswith(":") and len(header.cells) >= len(row.cells):
        return len(header.cells) > 1 or names_a_slide(row.cells[0])  # a lone word above it may be a heading
    others = [cell for place, cell in enumerate(row.cells) if place not in titles]
    is_repeated = any(
        len(other.cells) == len(row.cells)
        and other.cells != row.cells
        and all(_cell(other, place) == cell for place, cell in titles.items())
        for other in rows
    )
    return is_repeated or any(map(names_a_slide, others))


def _cell(row: TableRow, place: int) -> str:
    return row.cells[place] if place < len(row.cells) else ""


def _is_total(rows: list[TableRow], roles: dict[str, int], names_a_slide: Callable[[str], bool]) -> bool:
    """Whether the last row sums the others up. `Total` may also be a value, as it is of a resection."""
    *others, last = rows
    word = next(cell for cell in last.cells if cell)
    place = last.cells.index(word)
    name = _cell(last, roles["name"])
    path = _cell(last, roles.get("path", roles["name"]))
    if not _TOTAL.fullmatch(word) or names_a_slide(name) or suffix_of(path):
        return False
    is_count = name.isdecimal() and not any(_cell(row, roles["name"]).isdecimal() for row in others)
    return (name in ("", word) or is_count) and all(_cell(row, place) != word for row in others)


def parse_mpp(text: str) -> float:
    """Read an mpp with a decimal point or comma, and perhaps a unit. Raises ValueError."""
    return float(re.sub(r"\s*(mpp|[µμu]m(/(px|pixel))?)$", "", text.lower()).replace(",", "."))


def _key(name: str) -> str:
    """Make the key by which a title is known as a role. A remark in brackets, such as a unit, is dropped."""
    without_remark = re.sub(r"(?<=\S)\s*[(\[][^,;\t|]*[)\]]$", "", name)
    return title_key(without_remark).replace("μ", "u")


def _roles(path: Source, header: list[str], id_column: str | None) -> dict[str, int]:
    """Find which column gives each field of `Listed`, such as the name, the path or the mpp."""
    keys = [_key(name) for name in header]

    def find(names: list[str]) -> int | None:
        """Return the column that has the most preferred of these titles."""
        for key in names:
            if keys.count(key) > 1:
                same = " and ".join(repr(name) for name in header if _key(name) == key)
                raise RunError(f"{path} has the columns {same}, which mean the same.", "Remove or rename one.")
            if key in keys:
                return keys.index(key)
        return None

    location = find(_PATHS)
    if id_column:
        name = _chosen_column(path, header, id_column)
    else:
        choices = [find(_IDS), location, find(_LAST_RESORT_IDS)]
        name = next(index for index in choices if index is not None)
    roles = {"name": name, "path": location} | {role: find(names) for role, names in _OTHERS.items()}
    return {role: index for role, index in roles.items() if index is not None}


def _chosen_column(path: Source, header: list[str], id_column: str) -> int:
    if id_column in header:
        return header.index(id_column)
    keys = [_key(name) for name in header]
    if _key(id_column) in keys:
        return keys.index(_key(id_column))
    if id_column.isdecimal() and 1 <= int(id_column) <= len(header):
        return int(id_column) - 1
    raise RunError(f"{path} has no column {id_column!r}.", f"Give --id-column one of: {', '.join(header)}.")


def _id_position(
    path: Source, rows: list[TableRow], id_column: str | None, names_a_slide: Callable[[str], bool]
) -> int:
    """Find the column of the slides' ids in a list that has no header that we know."""
    first = rows[0].cells
    if id_column:
        return _chosen_column(path, first, id_column)
    sample = [row.cells for row in rows[:200]]
    columns = []
    hits = []
    for index in range(len(first)):
        column = [cells[index] for cells in sample if index < len(cells)]
        columns.append(column)
        hits.append(len({cell for cell in column if names_a_slide(cell)}))
    best = hits.index(max(hits))
    if max(hits) and hits.count(max(hits)) > 1:
        raise RunError(
            f"{path} has no header that we know, and several columns name slides.",
            "Call the right one slide_id, or give its name or number with --id-column.",
        )
    name = first[best]
    patterns_below = {_pattern(cell) for cell in columns[best][1:]} - {"a"}
    if names_a_slide(name) or _pattern(name) in patterns_below:
        return best
    suggestion = repr(name) if max(hits) and name else "NAME"
    raise RunError(
        f"{path} has no slide_id column; line {rows[0].line} reads: {', '.join(first)[:200]}.",
        f"If that is its header, add --id-column {suggestion}. Otherwise put a header with slide_id above the slides.",
    )


def _pattern(text: str) -> str:
    """Reduce a text to its pattern, in which `test_001` and `tumor_17` look alike, and unlike a column's title."""
    if not re.search(r"\d", text):
        return "a"
    without_words = re.sub(r"[^\W\d_]+", "a", text)
    return re.sub(r"\d+", "0", without_words)


def _listed(path: Source, row: TableRow, header: list[str], roles: dict[str, int]) -> Listed:
    where = f"{path}, line {row.line}"
    cells = padded(path, row, len(header))
    values = {}
    for role, index in roles.items():
        is_empty = role != "name" and is_blank(cells[index])
        values[role] = "" if is_empty else cells[index]
    values["name"] = unwrapped(values["name"]) or values.get("path", "")
    if not values["name"]:
        raise RunError(f"{where} has nothing in its {header[roles['name']]} column.", "Fill it in, or remove the row.")
    if re.search(r"[\r\n]", values["name"]):
        raise RunError(f"{where}: the slide's name runs over several lines.", "Look for a stray quote.")
    kept: dict[str, str] = {}
    for index, (name, cell) in enumerate(zip(header, cells, strict=True)):
        if not name or index in roles.values():
            continue
        first_cell = kept.setdefault(name, cell)
        if first_cell != cell:
            raise RunError(f"{where} has two values for {name!r}, which titles two columns.", "Rename one of them.")
    kept = {name: without_secrets(cell) if _SIGNED.match(cell) else cell for name, cell in kept.items()}
    return Listed(row.line, columns=kept, **values)
