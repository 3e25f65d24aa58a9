"""Telling an earlier result of `mine`, which may be replaced, from anything else that lies in its place."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from wsi_features.base.errors import RunError, if_readable
from wsi_features.store.files import make_folder, storing
from wsi_features.store.gone import exists, retry_if_stale
from wsi_features.store.identity import digest, whole_digest

_MOVE = "Move it away, or choose another --out."
_DATASET_FILE = re.compile(r"state\.json|dataset_info\.json|data-\d+-of-\d+\.arrow")


def is_mined(columns: Collection[str]) -> bool:
    has_gold = any(re.fullmatch(r"gold_in_top_\d+", name) for name in columns)
    return has_gold and {"positive_passages", "negative_passages"} <= set(columns)


def first_columns(path: Path) -> list[str]:
    with path.open("rb") as file:
        return list(json.loads(file.readline(1 << 26)).keys())


def require_replaceable_lines(path: Path) -> None:
    """Refuse to replace a file that is not an earlier result of mining matrices."""
    with suppress(OSError, ValueError, AttributeError):
        if not path.exists() or not path.stat().st_size:
            return
        columns = first_columns(path)
        if is_mined(columns) and len(columns) == 3:
            return
    raise RunError(f"{path} is not an earlier result of mine, and would be replaced.", _MOVE)


class MinedFiles:
    """The `documents` and `mined` under a folder. A digest of each is noted there before it takes its name."""

    def __init__(self, out: Path, suffix: str, columns_of: Callable[[Path], list[str]]) -> None:
        self.documents = out / f"documents{suffix}"
        self.mined = out / f"mined{suffix}"
        self._receipts = out / ".wsi-features"
        # An early release noted nothing, so its results are known by their columns and the cache beside them.
        adopted_mark = self._receipts / f"adopted{suffix}"
        if not adopted_mark.exists() and (out / "embeddings").is_dir():
            with if_readable():  # absent, or no dataset at all
                if is_mined(columns_of(self.mined)):
                    self.note(self.mined)
                    if sorted(columns_of(self.documents)) == ["image", "image_filename"]:
                        self.note(self.documents)
        for path in (self.documents, self.mined):
            self.require_replaceable(path)
        self._touch(adopted_mark)

    def require_replaceable(self, path: Path) -> None:
        with suppress(FileNotFoundError):  # another run is replacing it
            if exists(path) and not exists(self._receipts / retry_if_stale(_digest, path)):
                raise RunError(f"{path} is not an earlier result of mine, or was changed since. It is kept.", _MOVE)

    def note(self, path: Path) -> None:
        """Record a result as ours, unless it is a folder that holds other files too."""
        if not path.is_dir() or all(_DATASET_FILE.fullmatch(file.name) for file in _dataset_files(path)):
            self._touch(self._receipts / _digest(path))

    def put(self, new: Path, path: Path) -> Path:
        """Move a finished file or folder, from the staging folder, into its place."""
        self.require_replaceable(path)
        self.note(new)
        with storing(path):
            if not new.is_dir():
                return new.replace(path)
            with suppress(FileNotFoundError):
                retry_if_stale(path.rename, new.with_suffix(".old"))
            try:
                new.rename(path)
            except OSError:
                if not (path / "state.json").exists():  # else another run has just put the same there
                    raise
        return path

    def _touch(self, path: Path) -> None:
        with storing(path):
            make_folder(path.parent)
            path.touch()


def _dataset_files(folder: Path) -> list[Path]:
    """List a folder's files, without the caches that `datasets` leaves beside a dataset that it has loaded."""
    return sorted(path for path in folder.iterdir() if not re.fullmatch(r"cache-\w+\.arrow", path.name))


def _digest(path: Path) -> str:
    if not path.is_dir():
        return whole_digest(path)
    return digest([(file.name, file.is_file() and whole_digest(file)) for file in _dataset_files(path)])
