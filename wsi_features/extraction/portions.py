"""The part of a slide's patches that one encoder gets in one run."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from wsi_features.engine.batches.items import Sink
from wsi_features.engine.events import Outcome
from wsi_features.slides.sampling import sample_rows
from wsi_features.store.feature_files import Header
from wsi_features.store.gone import LostWork
from wsi_features.store.parts import Parts, Rows
from wsi_features.store.samples import stored_rows


class Portion:
    """The bag's rows that a feature file is to hold, and the positions that must be embedded for that.

    `positions` has the position of each of the bag's rows. `smaller` is the header of a sample at `path`, whose rows
    are taken over if they are sound. Its lost patches are tried again, so the result is that of a single run.
    """

    def __init__(
        self, coords: np.ndarray, positions: np.ndarray, sample: int | None, path: Path, smaller: Header | None
    ) -> None:
        self.sample = sample if sample and sample < len(coords) else None
        self.bag_rows = sample_rows(coords, sample or len(coords))
        self._path = path
        self._smaller = None
        self._taken_over = np.empty(0, np.int64)  # the positions of the smaller sample's rows
        stored = stored_rows(path, smaller) if smaller else None
        if (
            stored
            and _lie_in(stored.bag_rows, self.bag_rows)
            and np.array_equal(coords[stored.bag_rows], stored.coords)
        ):
            self._smaller = smaller
            self._taken_over = positions[stored.bag_rows]
        self.to_embed = np.setdiff1d(positions[self.bag_rows], self._taken_over)

    @property
    def identity(self) -> dict[str, int | None]:
        """Return what tells its saved parts from those of another portion. It is empty for a whole bag in one run."""
        if self.sample is None and self._smaller is None:
            return {}
        return {"sample": self.sample, "held": self._smaller.crc32 if self._smaller else None}

    def rows(self, embedded: Parts) -> Rows:
        """Join the new rows, which are numbered by their index in `to_embed`, with those that are taken over."""
        segments = [(self.to_embed[numbers], rows) for numbers, rows in embedded.segments()]
        if self._smaller:
            stored = stored_rows(self._path, self._smaller)
            if stored is None:
                raise LostWork(f"{self._path} was replaced while its sample was being filled.", "Run again.")
            segments.append((self._taken_over, stored.features))
        return Rows(segments)


def _lie_in(rows: np.ndarray, others: np.ndarray) -> bool:
    """Say whether the rows are some of the others, each once and in their order."""
    return np.array_equal(np.intersect1d(rows, others), rows)


class SinkOfSome:
    """A sink that takes only some of a unit's positions, and passes them on numbered from 0.

    Its saved parts therefore serve whichever other grids and encoders are run beside it.
    """

    def __init__(self, sink: Sink, positions: np.ndarray) -> None:
        self._sink = sink
        self._positions = positions
        self.needed = dict.fromkeys(positions[np.fromiter(sink.needed, np.int64)].tolist())

    def append(self, stop: int, positions: np.ndarray, rows: np.ndarray, losses: Mapping[int, str]) -> None:
        number_of = self._positions.searchsorted
        lost = {int(number_of(position)): reason for position, reason in losses.items() if position in self.needed}
        self._sink.append(int(number_of(stop)), number_of(positions), rows, lost)

    def seal(self) -> None:
        self._sink.seal()

    def finish(self) -> Outcome:
        return self._sink.finish()
