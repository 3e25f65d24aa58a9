"""Unfinished work: the rows of one unit, saved as sealed parts that a later run continues from.

A part is a small HDF5 file that is written once, because one reopened for appending can be wrong after a kill.
Its name holds the range of input positions it covers; a position in that range without a row was unreadable.
Two workers may leave parts that overlap, so they are trimmed on reading.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import h5py
import numpy as np

from wsi_features.base.errors import if_readable
from wsi_features.store.files import publish
from wsi_features.store.gone import LostWork, matching, retry_if_stale
from wsi_features.store.hdf5 import open_h5

_OPEN_PART_BYTES = 16 << 20


@dataclass(frozen=True)
class _SealedRows:
    """Rows of a part on disk. Plain reads, not a memory map: another worker may delete the file meanwhile."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        try:
            return retry_if_stale(self._read, indices)
        except FileNotFoundError as error:
            raise LostWork(f"{self.path} was removed while it was in use.", "Run again.") from error

    def _read(self, indices: np.ndarray) -> np.ndarray:
        rows = np.empty((len(indices), *self.shape[1:]), self.dtype)
        # Rows that follow each other are read in one call.
        gaps = np.flatnonzero(np.diff(indices) != 1) + 1
        breaks = [0, *gaps, len(indices)]
        with self.path.open("rb", buffering=0) as file:
            for begin, end in pairwise(breaks):
                file.seek(self.offset + int(indices[begin]) * rows[0].nbytes)
                if file.readinto(rows[begin:end].data) != rows[begin:end].nbytes:
                    raise OSError(f"{self.path} is cut short")
        return rows


Segment = tuple[np.ndarray, np.ndarray | _SealedRows]  # positions, and their rows


class Rows:
    """All rows of a unit, wherever they lie, addressed by input position."""

    def __init__(self, segments: list[Segment]) -> None:
        self._segments = segments
        self.positions = np.concatenate([positions for positions, _ in segments])
        self._order = np.argsort(self.positions, kind="stable")
        _, first_rows = segments[0]
        self.row_shape = first_rows.shape[1:]
        self.dtype = first_rows.dtype

    def take(self, wanted: np.ndarray) -> np.ndarray:
        """Read the rows of these positions, in that order."""
        result = np.empty((len(wanted), *self.row_shape), self.dtype)
        numbers = self._order[np.searchsorted(self.positions, wanted, sorter=self._order)]
        start = 0
        for positions, rows in self._segments:
            here = np.flatnonzero((numbers >= start) & (numbers < start + len(positions)))
            if len(here):
                result[here] = rows[numbers[here] - start]
            start += len(positions)
        return result


class Parts:
    """The rows computed so far for positions 0 to `covered`. `key` tells this work from that for other inputs."""

    def __init__(self, folder: Path, key: str) -> None:
        self._folder = folder
        self._key = key
        self._losses: dict[int, str] = {}
        self._sealed: list[Segment] = []
        self._open: list[tuple[np.ndarray, np.ndarray]] = []
        self._open_bytes = 0
        self._sealed_until = 0
        self.covered = 0
        self.kept = 0  # how many of the covered positions have a row
        self._resume()

    def append(self, stop: int, positions: np.ndarray, rows: np.ndarray, losses: Mapping[int, str]) -> None:
        """Cover the input up to `stop`, with rows for the (ascending) `positions`, and reasons for the rest."""
        self._losses |= losses
        new = positions >= self.covered
        if new.any():
            self._open.append((positions[new], rows[new]))
            self._open_bytes += rows.nbytes
            self.kept += int(new.sum())
        self.covered = max(self.covered, stop)
        if self._open_bytes >= _OPEN_PART_BYTES:
            self.seal()

    def seal(self) -> None:
        """Save the rows that are still only in memory as a new part."""
        if not self._open:
            return
        positions, rows = self._open_rows()
        path = self._folder / f"{self._key}.{self._sealed_until}-{self.covered}.part"
        losses = {position: reason for position, reason in self._losses.items() if position >= self._sealed_until}
        offset = publish(path, lambda file: _write_part(file, positions, rows, losses))
        self._sealed.append((positions, _SealedRows(path, offset, rows.shape, rows.dtype)))
        self._open = []
        self._open_bytes = 0
        self._sealed_until = self.covered

    def segments(self) -> list[Segment]:
        if not self._open:
            return self._sealed
        return [*self._sealed, self._open_rows()]

    def rows(self) -> Rows:
        return Rows(self.segments())

    def reason(self, position: int | None = None) -> str:
        """Say why that position, or else the first that was lost, has no row."""
        if position is None:
            position = min(self._losses, default=-1)
        return self._losses.get(position, "An earlier run could not read it.")

    def _open_rows(self) -> tuple[np.ndarray, np.ndarray]:
        positions, rows = zip(*self._open, strict=True)
        return np.concatenate(positions), np.concatenate(rows)

    def _resume(self) -> None:
        """Take over the saved parts, as far as they follow each other without a gap."""
        saved = []
        for path in matching(self._folder, "*.part"):
            match = re.fullmatch(rf"{self._key}\.(\d+)-(\d+)\.part", path.name)
            if match:
                saved.append((int(match[1]), int(match[2]), path))
        for start, stop, path in sorted(saved):
            if start <= self.covered < stop and self._adopt(path):
                self._sealed_until = stop
                self.covered = stop

    def _adopt(self, path: Path) -> bool:
        """Take over a part's rows that lie beyond `covered`. Return False if the part is damaged."""
        is_sound = False
        with if_readable():
            with open_h5(path) as part:
                positions = part["positions"][:]
                rows = part["features"][:]
                offset = part["features"].id.get_offset()
                checksum = part.attrs["crc32"]
                losses = dict(json.loads(part["losses"][()])) if "losses" in part else {}
            is_sound = bool(checksum == _checksum(positions, rows))
        if not is_sound:
            return False
        self._losses |= losses
        skipped = int(np.searchsorted(positions, self.covered))
        if skipped < len(positions):
            trimmed = _SealedRows(path, offset + rows[:skipped].nbytes, rows[skipped:].shape, rows.dtype)
            self._sealed.append((positions[skipped:], trimmed))
            self.kept += len(positions) - skipped
        return True


def _write_part(file: BinaryIO, positions: np.ndarray, rows: np.ndarray, losses: Mapping[int, str]) -> int:
    """Write a part, and return where in the file its rows begin."""
    with h5py.File(file, "w") as part:
        part["positions"] = positions
        part["features"] = rows
        if losses:
            part["losses"] = json.dumps(list(losses.items()))
        part.attrs["crc32"] = _checksum(positions, rows)
        return part["features"].id.get_offset()


def _checksum(positions: np.ndarray, rows: np.ndarray) -> int:
    return zlib.crc32(rows.data, zlib.crc32(positions.data))
