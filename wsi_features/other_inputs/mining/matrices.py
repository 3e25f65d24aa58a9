"""Vectors on disk, read a block of rows at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wsi_features.base.errors import RunError, brief, translating
from wsi_features.store.feature_files import map_pt
from wsi_features.store.files import read_json
from wsi_features.store.hdf5 import open_h5
from wsi_features.store.prompt_files import SPECIAL_PROMPTS

_ACCEPTED = "Give a .npy or .pt matrix, a slide's .h5, or the folder of an encoder's images or of prompts."


@dataclass(frozen=True)
class Matrix:
    """Vectors on disk. `read` takes a start and a stop, and `names` has each row's item, where that is known."""

    origin: Path
    count: int
    width: int
    read: Callable[[int, int], Any]
    names: Sequence[str] = ()

    def rows(self, start: int, stop: int) -> torch.Tensor:
        """Read these rows as float32, and refuse values that are not finite."""
        rows = self.read(start, min(stop, self.count))
        if isinstance(rows, torch.Tensor):
            block = rows.float().contiguous()
        else:
            block = torch.from_numpy(np.array(rows, np.float32, order="C"))
        if block.sum().isfinite():  # the quick test; a sum can also overflow
            return block
        bad = (~block.isfinite().all(1)).nonzero()
        if len(bad):
            raise RunError(f"Row {start + int(bad[0])} of {self.origin} has NaN or infinite values.", "Embed it again.")
        return block


def open_matrix(path: Path) -> Matrix:
    if path.is_dir():
        return _of_folder(path)
    if path.suffix == ".h5":
        # tuple() is inside the reading, so that a dataset without a shape is reported as unreadable.
        count, width = _matrix_shape(path, _h5_features(path, lambda features: tuple(features.shape)))
        return Matrix(path, count, width, lambda start, stop: _h5_features(path, lambda features: features[start:stop]))
    count, width = _matrix_shape(path, mapped(path).shape)
    # Mapped anew for each block, so that the pages of earlier ones are let go.
    return Matrix(path, count, width, lambda start, stop: mapped(path)[start:stop])


def of_files(origin: Path, files: Sequence[Path], names: Sequence[str] = ()) -> Matrix:
    """Make a matrix with a row from each file."""

    def vector(path: Path) -> torch.Tensor:
        stored = _loaded(path, lambda: map_pt(path))
        return (stored["pooled_prompt_embeds"] if isinstance(stored, dict) else stored).clone()

    def read(start: int, stop: int) -> torch.Tensor:
        return torch.stack([vector(path) for path in files[start:stop]])

    shape = vector(files[0]).shape
    if len(shape) != 1:
        raise RunError(f"{origin} holds token grids, not vectors.", "Embed them without --pooling tokens.")
    return Matrix(origin, len(files), shape[0], read, names)


def mapped(path: Path) -> Any:
    """Map a .npy or .pt file into memory."""
    if path.suffix == ".npy":
        return _loaded(path, lambda: np.load(path, mmap_mode="r"))
    if path.suffix not in (".pt", ".pth"):
        raise RunError(f"{path} is not a matrix that we can read.", _ACCEPTED)
    stored = _loaded(path, lambda: map_pt(path))
    if not isinstance(stored, torch.Tensor):
        raise RunError(f"{path} holds a {type(stored).__name__}, not a tensor.", "Save the tensor alone.")
    return stored.detach()


def _of_folder(folder: Path) -> Matrix:
    if not (folder / "index.json").exists():
        inner = list(folder.glob("*/index.json"))
        if len(inner) == 1:  # an output folder with a single encoder
            folder = inner[0].parent
    stored = read_json(folder / "index.json") or {}
    index = {name: file for name, file in stored.items() if name not in SPECIAL_PROMPTS}
    if not index:
        raise RunError(f"{folder} has no index.json of images or prompts.", _ACCEPTED)
    for name, file in index.items():
        if file is None or not (folder / file).exists():  # leaving it out would shift every later row
            raise RunError(
                f"{folder} has no embedding of {name!r}.", "Finish that run, or take it off the list and rerun."
            )
    return of_files(folder, [folder / file for file in index.values()], list(index))


def _h5_features(path: Path, take: Callable[[Any], Any]) -> Any:
    def read() -> Any:
        with open_h5(path) as h5:
            return take(h5["features"])

    return _loaded(path, read)


def _loaded(path: Path, load: Callable[[], Any]) -> Any:
    def explain(error: Exception) -> RunError:
        reason = brief(error) if path.exists() else "it does not exist"
        return RunError(f"Cannot read {path}: {reason}.", _ACCEPTED)

    with translating(explain):
        return load()


def _matrix_shape(path: Path, dimensions: Sequence[int]) -> tuple[int, int]:
    shape = tuple(dimensions)
    if len(shape) != 2 or not all(shape):
        raise RunError(f"{path} has the shape {shape}.", "Give a matrix with a row for each vector.")
    return shape[0], shape[1]
