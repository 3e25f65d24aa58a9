"""Reading a slide's features back."""

import json
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from wsi_features.cohort.status import encoder_folders
from wsi_features.errors import RunError, UnitError
from wsi_features.store.feature_files import read_header
from wsi_features.store.files import read_json
from wsi_features.store.folder import EncoderFolder


@dataclass(frozen=True, eq=False)
class Features:
    """One slide's features (N, D), and the level-0 x and y of each row's patch (N, 2)."""

    features: np.ndarray
    coords: np.ndarray
    failed_coords: np.ndarray
    patch_size_level0: int
    mpp: float | None
    recipe: dict[str, Any]


def load_features(out: str | os.PathLike[str], slide_id: str, encoder: str | None = None) -> Features:
    """Load a slide from an output folder. `encoder` is a folder's name, and is needed only if there are several."""
    return read_features(choose_folder(Path(out), encoder), slide_id)


def read_features(folder: EncoderFolder, slide_id: str) -> Features:
    path = folder.h5(slide_id)
    damaged = UnitError(f"{path} is damaged, or is another tool's file.", "Run verify, and then extract again.")
    if not path.exists():
        note = read_json(folder.note(slide_id)) or {"reason": "", "remedy": "See `wsi-features status`."}
        raise UnitError(f"{slide_id} has no features in {folder.root}. {note['reason']}".strip(), note["remedy"])
    if fault := read_json(folder.fault(slide_id)):
        raise UnitError(f"verify found {slide_id} faulty. {fault['reason']}", "Run the same extract command again.")
    header = read_header(path)
    if header is None or header.recipe is None:
        raise damaged
    with h5py.File(path, "r", locking=False) as h5:
        attributes = h5["coords"].attrs
        result = Features(
            h5["features"][:],
            h5["coords"][:],
            h5["failed_coords"][:],
            int(attributes["patch_size_level0"]),
            float(attributes["mpp"]) if "mpp" in attributes else None,
            json.loads(h5.attrs["recipe"]),
        )
    if zlib.crc32(result.features.data) != header.crc32:
        raise damaged
    return result


def choose_folder(out: Path, encoder: str | None) -> EncoderFolder:
    folders = encoder_folders(out)
    chosen = [folder for folder in folders if encoder in (None, folder.name)]
    if len(chosen) != 1:
        raise RunError(
            f"{out} holds features of {', '.join(folder.name for folder in folders)}.", "Name one, with --encoder."
        )
    return chosen[0]
