"""The patches of each slide that networks train on. They are set aside while the slide is read through."""

import math
import os
import tempfile
import weakref
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from wsi_features.base.errors import RunError, parsing
from wsi_features.training.models.attention import POOL_SIZE, SAMPLE_SIZE, UNUSUAL
from wsi_features.training.models.extremes import whitening_axes

_KEPT_BYTES = 256 << 20  # the pools beyond it go to a temporary file
_CHUNK_ROWS = 8192  # a patch is unusual or not among at most so many of its slide
_FITTED_ROWS = 1024
_CACHED_ROWS = 128  # which stay in the processor's cache
_LEVELS = 30_000  # across a value's range. Integers convert several times as fast as float16.


class PoolBuilder:
    """Keeps a slide's most unusual rows and a fixed random sample, from one reading of its blocks."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._random = np.random.default_rng(count)
        drawn_count = count if count <= POOL_SIZE else POOL_SIZE - UNUSUAL
        self._is_drawn = self._random.permutation(count) < drawn_count
        self._chunk = np.empty((0, 0), np.float32)
        self._filled = 0
        self._seen = 0
        self._rows: dict[int, np.ndarray] = {}
        self._distances: list[np.ndarray] = []
        self._unusual = np.empty(0, int)

    def add(self, block: np.ndarray) -> None:
        """Take the next rows. They are regrouped into chunks of about equal size, whatever the blocks' size is."""
        while len(block):
            if not self._filled:
                left = self.count - self._seen
                chunks_left = math.ceil(left / _CHUNK_ROWS)
                self._chunk = np.empty((left // chunks_left, block.shape[1]), np.float32)
            part = block[: len(self._chunk) - self._filled]
            block = block[len(part) :]
            self._chunk[self._filled : self._filled + len(part)] = part
            self._seen += len(part)
            self._filled = (self._filled + len(part)) % len(self._chunk)
            if not self._filled:
                self._choose(self._chunk, self._seen - len(self._chunk))

    def _choose(self, chunk: np.ndarray, start: int) -> None:
        if self.count > SAMPLE_SIZE:
            self._distances.append(_distances(chunk, self._random))
            ranks = np.argsort(-np.concatenate(self._distances), axis=0, kind="stable")[:UNUSUAL]
            most_unusual_first = list(dict.fromkeys(ranks.ravel().tolist()))
            self._unusual = np.array(most_unusual_first[:UNUSUAL])
        wanted = np.union1d(np.flatnonzero(self._is_drawn[: self._seen]), self._unusual).tolist()
        self._rows = {row: self._rows[row] if row < start else chunk[row - start].copy() for row in wanted}

    def gathered(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the kept rows in the slide's order, and the places of the unusual ones, the most unusual first."""
        return np.stack(list(self._rows.values())), np.searchsorted(list(self._rows), self._unusual)


def _distances(rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Measure (N, 2) how far each row lies out along the whitened principal components, and how far beside them."""
    sample = rows[random.permutation(len(rows))[:_FITTED_ROWS]]
    mean = sample.mean(axis=0)
    sample -= mean
    std = np.sqrt(np.einsum("nd,nd->d", sample, sample) / len(sample))
    scales = 1 / np.maximum(std, 0.01 * std.mean() + 1e-9)
    axes = whitening_axes(sample * scales, rounds=2)
    variances = 1 / np.square(axes).sum(axis=0)
    distances = []
    for start in range(0, len(rows), _CACHED_ROWS):
        scaled = rows[start : start + _CACHED_ROWS] - mean
        scaled *= scales
        along = np.square(scaled @ axes)
        beside = np.einsum("nd,nd->n", scaled, scaled) - along @ variances
        distances.append(np.column_stack([along.sum(axis=1), beside]))
    return np.concatenate(distances)


class SlidePool(NamedTuple):
    size: int
    unusual: np.ndarray
    stored: np.ndarray | int  # the rows, or their offset in the temporary file
    width: int
    scaling: np.ndarray | None  # a large slide's rows are stored as int16: this centre, and this step


class Pools:
    """The pools of one command's slides, in bounded memory and in a file that vanishes with the command."""

    def __init__(self) -> None:
        self.slides: dict[object, SlidePool] = {}
        self._room = _KEPT_BYTES

    @cached_property
    def _file(self) -> BinaryIO:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def keep(self, key: object, builder: PoolBuilder) -> None:
        rows, unusual = builder.gathered()
        scaling = None
        if builder.count > POOL_SIZE:
            centre = rows.mean(axis=0)
            step = np.maximum(np.ptp(rows, axis=0) / _LEVELS, 1e-30)
            scaling = np.stack([centre, step])
            rows = np.rint((rows - centre) / step).astype(np.int16)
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
            dtype = np.float32 if pool.scaling is None else np.int16
            stored = np.asarray(np.memmap(self._file, dtype, "r", stored, (pool.size, pool.width)))
        values = stored[rows].astype(np.float32, copy=False)
        if pool.scaling is not None:
            centre, step = pool.scaling
            values *= step
            values += centre
        return values
