"""Samples of slides in an output folder: how large they are meant to be, and the rows that a larger one takes over.

Throughout, a sample is its number of patches, and None stands for all of them.
"""

import zlib
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from wsi_features.base.errors import if_readable
from wsi_features.store.feature_files import Header, blocks
from wsi_features.store.folder import EncoderFolder, OutputFolder


class StoredRows(NamedTuple):
    bag_rows: np.ndarray
    coords: np.ndarray
    features: np.ndarray  # memory-mapped


def sample_to_embed(asked: int | str | None, folder: EncoderFolder, out: OutputFolder) -> int | None:
    """Resolve --sample. Without it, a new encoder or grid gets as many patches as the fullest of those beside it."""
    if asked is not None:
        return asked if isinstance(asked, int) else None
    if folder.stored_recipe():
        return folder.stored_sample()
    samples: list[int | None] = []
    for grid in out.grids() or [out]:
        samples += [other.stored_sample() for other in grid.encoders()]
    return largest_sample(samples)


def largest_sample(samples: list[int | None]) -> int | None:
    if None in samples:
        return None
    return max((sample for sample in samples if sample), default=None)


def sample_to_record(sample: int | None, folder: EncoderFolder, in_use: bool) -> int | None:
    """Return what the folder records after a run with this sample. It stays larger if any slide has more already."""
    stored = folder.stored_sample()
    if sample is None or (stored and stored <= sample) or not folder.stored_recipe():
        return sample
    if in_use or any(header.patches + header.lost > sample for header in folder.headers()):
        return stored
    return sample


def stored_rows(path: Path, header: Header) -> StoredRows | None:
    """Map a sample's rows, or return None if the file is damaged or is no longer the one with that header."""
    rows = None
    with if_readable(), path.open("rb") as file, h5py.File(file, "r") as h5:
        stored = h5["features"]
        features = np.memmap(file, stored.dtype, "r", stored.id.get_offset(), stored.shape)
        rows = StoredRows(h5["bag_rows"][:], h5["coords"][:], features)
    if rows is None:
        return None
    checksum = 0
    for _, block in blocks(features):
        checksum = zlib.crc32(block.data, checksum)
    return rows if checksum == header.crc32 else None
