"""What names patients in passing: reports, logs, recorded commands, notes, indexes and unfinished files."""

import gzip
import re
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from wsi_features.features.foreign.feature_set import index_path
from wsi_features.store import report_flags
from wsi_features.store.files import publish, read_json, write_json
from wsi_features.store.folder import OutputFolder
from wsi_features.tables.decoding import decoded
from wsi_features.tools.forget.names import Names
from wsi_features.tools.forget.tables import read_rows
from wsi_features.tools.forget.withdrawal import Withdrawal

_UNFINISHED = re.compile(r"\.([0-9a-f]{16}|study\.toml\.\d+)\.tmp")
_NOTES = {"runs": ("command",), "outcomes": ("reason", "remedy"), "faults": ("reason",)}  # their texts, by folder
_ONE_SLIDE_EACH = (".h5", ".pt", ".geojson", ".jpg", ".png", ".parquet", ".h5ad", ".tar", ".part", ".lease")
_ID_TITLE = re.compile(r"(?i)slide|case|patient|file|\bid\b|_id")
_SAMPLE_BYTES = 8192


def forget_in_reports(out: OutputFolder, names: Names, slides: Iterable[str], withdrawal: Withdrawal) -> None:
    """Remove the reports, which show every slide, and the patients' flags."""
    pages = [path for path in out.root.glob("report*.html") if b"<title>wsi-features report<" in _start_of(path)]
    withdrawal.remove([*pages, *out.root.glob(f"report_files/{'[0-9a-f]' * 16}.*g")])
    gone = set(slides)
    for path in report_flags.flag_tables(out.root):
        if not report_flags.is_untouched(path):
            continue
        rows = [list(row.values()) for row in read_rows(path)]
        kept = []
        for slide_id, *cells in rows:
            if slide_id not in gone:
                kept.append([slide_id, *(names.blotted(cell) for cell in cells)])
        if kept != rows:
            report_flags.rewrite(path, kept)
            withdrawal.edited.append(path)


def forget_in_logs(out: OutputFolder, names: Names, withdrawal: Withdrawal) -> None:
    """Remove the patients' lines. A line that is about others too only loses their names."""
    for path in out.root.glob("logs/[0-9]*_*.log"):
        lines = path.read_bytes().decode(errors="surrogateescape").splitlines(keepends=True)
        kept = [names.blotted(line) for line in lines if not names.are_in(line) or names.names_others(line)]
        if kept != lines:
            _write(path, "".join(kept).encode(errors="surrogateescape"))
            withdrawal.edited.append(path)


def forget_in_notes(files: Iterable[Path], names: Names, withdrawal: Withdrawal) -> None:
    """Blot the names out of commands and other slides' reasons.

    The file of any write that was killed may hold them, and is removed.
    """
    for path in files:
        if _UNFINISHED.fullmatch(path.name):
            withdrawal.remove([path])
        elif path.suffix == ".json" and path.parent.name in _NOTES:
            note = read_json(path)
            if not isinstance(note, dict) or (path.parent.name == "runs" and "wsi_features" not in note):
                continue
            texts = {key: note[key] for key in _NOTES[path.parent.name] if isinstance(note.get(key), str)}
            if any(names.are_in(text) for text in texts.values()):
                write_json(path, note | {key: names.blotted(text) for key, text in texts.items()})
                withdrawal.edited.append(path)


def forget_in_cache(root: Path, files: Iterable[Path], withdrawal: Withdrawal) -> None:
    """Remove the indexes of the folder, at whichever of its levels it was opened as another tool's."""
    folders = {root, *root.parents}
    for place in {path.parent for path in files}:
        folders.update([place, *place.parents])
    withdrawal.remove(index_path(folder) for folder in folders)


def why_still_theirs(path: Path, root: Path, names: Names) -> str | None:
    """Look at a file's name, and into it if it is text or a workbook."""
    if names.are_in(str(path.relative_to(root))):
        return "Its name is theirs. It is not a file that we may remove."
    if path.suffix in _ONE_SLIDE_EACH or not path.is_file():
        return None
    try:
        if names.are_in(_text_of(path)) or _has_row(path, names):
            return "It names them. It is not a file that we may change."
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile):
        return "It cannot be read, so it is unknown whether it holds them."
    return None


def _text_of(path: Path) -> str:
    if path.suffix in (".xlsx", ".docx", ".pptx", ".ods"):
        with zipfile.ZipFile(path) as archive:
            parts = [archive.read(name) for name in archive.namelist() if name.endswith(".xml")]
        return re.sub(r"<[^>]*>", " ", b"".join(parts).decode(errors="replace"))
    if path.name.endswith((".csv.gz", ".tsv.gz", ".txt.gz", ".json.gz", ".log.gz")):
        return gzip.decompress(path.read_bytes()).decode(errors="replace")
    start = _start_of(path)
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        return decoded(path.read_bytes())
    if b"\0" in start or start.startswith(b"%PDF"):
        return ""
    return re.sub(r"base64,[\w+/=\s]+", "", path.read_bytes().decode(errors="replace"))


def _has_row(path: Path, names: Names) -> bool:
    """Find an id such as 5, which only its column tells from a number."""
    rows = read_rows(path) if path.suffix == ".csv" else []
    return any(names.is_id(cell) for row in rows for title, cell in row.items() if _ID_TITLE.search(title))


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_SAMPLE_BYTES)


def _write(path: Path, content: bytes) -> None:
    publish(path, lambda file: file.write(content))
