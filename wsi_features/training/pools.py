"""The patches of each slide that networks train on. They are set aside while the slide is read through."""

import os
import tempfile
import weakref
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from wsi_features.errors import RunError, parsing
from wsi_features.training.models.attention import POOL_SIZE, SAMPLE_SIZE, UNUSUAL
from wsi_features.training.models.extremes import whitening_axes

_KEPT_BYTES = 256 << 20  # the pools beyond it go to a temporary file
_CHUNK_ROWS = 8192  # a patch is unusual or not among about so many of its slide
_FITTED_ROWS = 1024


class Gathering:
    """A Gathering is shown a slide's blocks once, and keeps its most unusual rows and a fixed random sample."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._random = np.random.default_rng(count)
        self._is_drawn = self._random.permutation(count) < POOL_SIZE - UNUSUAL
        self._waiting: list[np.ndarray] = []
        self._seen = 0
        self._rows: dict[int, np.ndarray] = {}
        self._distances: list[np.ndarray] = []
        self._unusual = np.empty(0, int)

    def add(self, block: np.ndarray) -> None:
        self._waiting.append(block.copy())
        self._seen += len(block)
        left = self.count - self._seen
        if not left or (sum(map(len, self._waiting)) >= _CHUNK_ROWS and left >= _FITTED_ROWS):
            chunk = np.concatenate(self._waiting)
            self._waiting = []
            self._choose(chunk, self._seen - len(chunk))

    def _choose(self, chunk: np.ndarray, start: int) -> None:
        if self.count > SAMPLE_SIZE:
            self._distances.append(_distances(chunk, self._random))
            ranks = np.argsort(-np.concatenate(self._distances), axis=0, kind="stable")[:UNUSUAL]
            self._unusual = np.array(list(dict.fromkeys(ranks.ravel().tolist()))[:UNUSUAL])
        wanted = np.union1d(np.flatnonzero(self._is_drawn[: self._seen]), self._unusual).tolist()
        self._rows = {row: self._rows[row] if row < start else chunk[row - start].copy() for row in wanted}

    def gathered(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the kept rows in the slide's order, and the places of the unusual ones, the most unusual first."""
        return np.stack(list(self._rows.values())), np.searchsorted(list(self._rows), self._unusual)


def _distances(rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Measure (N, 2) how far each row lies out along the whitened principal components, and how far beside them."""
    sample = rows[random.permutation(len(rows))[:_FITTED_ROWS]]
    scaled = rows - sample.mean(axis=0)
    std = sample.std(axis=0)
    scaled /= np.maximum(std, 0.01 * std.mean() + 1e-9)
    axes = whitening_axes(scaled[random.permutation(len(rows))[:_FITTED_ROWS]], rounds=2)
    along = np.square(scaled @ axes)
    beside = np.einsum("nd,nd->n", scaled, scaled) - along @ (1 / np.square(axes).sum(axis=0))
    return np.column_stack([along.sum(axis=1), beside])


class SlidePool(NamedTuple):
    size: int
    unusual: np.ndarray
    stored: np.ndarray | int  # the rows, or their offset in the temporary file
    width: int
    scaling: np.ndarray | None  # a large slide's rows are stored as float16, less this centre and over this spread


class Pools:
    """Pools holds the pools of one command's slides, in bounded memory and in a file that vanishes with it."""

    def __init__(self) -> None:
        self.slides: dict[object, SlidePool] = {}
        self._room = _KEPT_BYTES

    @cached_property
    def _file(self) -> BinaryIO:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def keep(self, key: object, gathering: Gathering) -> None:
        rows, unusual = gathering.gathered()
        scaling = None
        if gathering.count > SAMPLE_SIZE:
            scaling = np.stack([rows.mean(axis=0), np.maximum(np.ptp(rows, axis=0), 1e-30)])
            rows = ((rows - scaling[0]) / scaling[1]).astype(np.float16)
        stored: np.ndarray | int = rows
        if rows.nbytes <= self._room:
            self._room -= rows.nbytes
        else:
            cause = f"Cannot keep the training's patches in {Path(tempfile.gettempdir())}"
            with parsing(RunError, cause, "Free some space there, or name another folder in TMPDIR."):
                stored = self._file.seek(0, os.SEEK_END)
                self._file.write(rows.data)
                self._file.flush()
        self.slides[key] = SlidePool(len(rows), unusual, stored, rows.shape[1], scaling)

    def take(self, key: object, rows: np.ndarray) -> np.ndarray:
        """Copy those rows of a slide's pool, as float32."""
        pool = self.slides[key]
        stored = pool.stored
        if isinstance(stored, int):
            dtype = np.float32 if pool.scaling is None else np.float16
            stored = np.asarray(np.memmap(self._file, dtype, "r", stored, (pool.size, pool.width)))
        values = stored[rows].astype(np.float32, copy=False)
        if pool.scaling is not None:
            values *= pool.scaling[1]
            values += pool.scaling[0]
        return values
