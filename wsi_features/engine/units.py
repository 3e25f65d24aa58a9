"""What the engine asks of the things it embeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from wsi_features.encoders.preprocessing import Feed, Shape
from wsi_features.engine.events import Outcome
from wsi_features.store.folder import EncoderFolder
from wsi_features.store.recipe import Recipe


@dataclass(frozen=True, eq=False)
class Target:
    """One encoder's side of a run."""

    folder: EncoderFolder
    recipe: Recipe
    preprocessing: Feed

    @property
    def name(self) -> str:
        return self.folder.name


class Sink(Protocol):
    """Where one encoder's rows for an open unit go."""

    needed: Sequence[int]  # the positions that earlier runs have left to do, ascending

    def append(self, stop: int, positions: np.ndarray, rows: np.ndarray) -> None:
        """A needed position below `stop` that has been given no row is unreadable."""

    def seal(self) -> None:
        """Make all that was appended survive a kill."""

    def finish(self) -> Outcome: ...


class Items(Protocol):
    """An open unit: `count` items in an order that is the same in every run."""

    count: int
    shape: Shape  # of a typical item, by which the reading ahead is bounded

    def sink(self, target: Target) -> Sink: ...

    def start_at(self, position: int) -> None:
        """Each item from here on is about to be loaded once."""

    def load(self, position: int) -> Any:
        """A Picture or a text. Called from many threads. Raises ItemError to have the item left out."""

    def close(self) -> None: ...


class Empty(Exception):
    """The unit has no items, for the reason given."""


class Unit(Protocol):
    id: str
    weight: int  # in proportion to the work it takes

    def settled(self, target: Target) -> Outcome | None:
        """The outcome, if a valid result is there already. Raises UnitError if one for other inputs is."""

    def vet(self) -> None:
        """Raise UnitError for what is quick to see, so that it is reported before any work."""

    def use_copy(self, copy: Callable[[list[Path]], Path]) -> None:
        """Have its large files copied, and read from the copy of the first."""

    def open(self) -> Items:
        """Raises Empty or UnitError."""
