"""The slides that `exclude` has left out of a folder's later results, each with its reason."""

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from wsi_features.base.errors import RunError
from wsi_features.store.claims import Claims
from wsi_features.store.files import make_folder, read_json, refresh, storing, write_json
from wsi_features.store.folder import GRID_NAME, OutputFolder

EXCLUSIONS_FILE = "excluded_slides.json"
_FORMAT_VERSION = 1
_NESTING = 3  # as in TRIDENT's JOB/GRID/features_ENCODER, with one to spare
_LEASE_SECONDS = 30
_POLL_SECONDS = 0.02


def read_exclusions(root: Path) -> dict[str, str]:
    """Return the reason for each slide that is excluded from this folder."""
    reasons: dict[str, str] = {}
    for path in exclusion_files(root):
        reasons.update(_read(path))
    return reasons


def exclusion_files(root: Path) -> list[Path]:
    """List the files that count for a folder. Another tool's may be named at any of its levels."""
    home = home_of(root)
    paths = [home / EXCLUSIONS_FILE]
    if not _is_ours(home):
        above = [folder / EXCLUSIONS_FILE for folder in home.parents[:_NESTING]]
        below = [*home.glob(f"*/{EXCLUSIONS_FILE}"), *home.glob(f"*/*/{EXCLUSIONS_FILE}")]
        paths = [*above, *sorted(below), *paths]
    return [path for path in paths if path.is_file()]


def add_exclusions(root: Path, reasons: Mapping[str, str]) -> None:
    with _edited(home_of(root) / EXCLUSIONS_FILE) as excluded:
        excluded.update(reasons)


def remove_exclusions(root: Path, slide_ids: Collection[str]) -> list[Path]:
    """Take slides back, and return the files that named them."""
    paths = [path for path in exclusion_files(root) if not _read(path).keys().isdisjoint(slide_ids)]
    for path in paths:
        with _edited(path) as excluded:
            for slide_id in slide_ids:
                excluded.pop(slide_id, None)
    return paths


def home_of(root: Path) -> Path:
    """Return the folder that keeps the exclusions, which for all grids and encoders of ours is the output folder."""
    home = root.resolve()
    if home.name in ("h5_files", "pt_files") and (home.parent / "recipe.json").exists():
        home = home.parent
    if (home / "recipe.json").exists() and not _is_ours(home) and _is_ours(home.parent):
        home = home.parent
    if GRID_NAME.fullmatch(home.name) and OutputFolder(home.parent).grids_path.exists():
        home = home.parent
    return home


def _is_ours(folder: Path) -> bool:
    out = OutputFolder(folder)
    return out.lists.is_dir() or out.grids_path.exists()


def _read(path: Path) -> dict[str, str]:
    if not path.exists():
        return {}
    stored = read_json(path)
    is_ours = isinstance(stored, dict) and "format_version" in stored
    excluded = stored.get("excluded") if is_ours else None
    if not isinstance(excluded, dict) or not all(isinstance(reason, str) for reason in excluded.values()):
        raise RunError(
            f"{path} is damaged or is not ours, so it is unknown which slides are excluded.",
            "Restore it, or move it away and run exclude again.",
        )
    return excluded


@contextmanager
def _edited(path: Path) -> Iterator[dict[str, str]]:
    """Read, change and write the file under a claim, so that two commands at once lose nothing."""
    work = OutputFolder(path.parent).work
    with storing(path):
        make_folder(work)
        with closing(Claims(work / "turn", _LEASE_SECONDS)) as claims:
            while not claims.take("exclusions"):
                time.sleep(_POLL_SECONDS)
            refresh(path.parent)
            excluded = _read(path)
            yield excluded
            write_json(path, {"format_version": _FORMAT_VERSION, "excluded": excluded}, work)
