"""What the batch pipeline asks of the units that it embeds."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from wsi_features.base.pixels import Picture, Shape
from wsi_features.encoders.preprocessing import Preprocessor
from wsi_features.engine.events import Outcome
from wsi_features.engine.units import Output, Unit
from wsi_features.store.folder import EncoderFolder
from wsi_features.store.recipe import Recipe


@dataclass(frozen=True, eq=False, kw_only=True)
class EncoderOutput(Output):
    """The features that a run wants of each unit from one encoder."""

    folder: EncoderFolder
    recipe: Recipe
    preprocessing: Preprocessor
    usual_shape: Shape = (224, 224)  # of a prepared item that the model is known to take
    sample: int | None = None  # how many patches of each slide to embed, if not all


class Sink(Protocol):
    """Where one encoder's rows for an open unit go."""

    @property
    def needed(self) -> Collection[int]:
        """Return the positions that earlier runs have left to do, ascending."""

    def append(self, stop: int, positions: np.ndarray, rows: np.ndarray, losses: Mapping[int, str]) -> None:
        """Add rows. Each needed position below `stop` comes once: with a row, or with the reason why it has none."""

    def seal(self) -> None:
        """Make all that was appended survive a kill."""

    def finish(self) -> Outcome: ...


class Items(Protocol):
    """An open unit: `count` items in an order that is the same in every run."""

    count: int
    read_shape: Shape  # of a typical item as it is loaded, by which the reading ahead is bounded
    unrelated: bool  # they merely share a unit, so one that breaks the model or the worker costs only itself

    def sink(self, output: EncoderOutput) -> Sink: ...

    def start_at(self, position: int) -> None:
        """Announce that each item from here on is about to be loaded once."""

    def load(self, position: int) -> Any:
        """Load an item, which is a Picture or a text.

        Called from many threads. Raises ItemError to have the item left out.
        """

    def load_strips(self, positions: list[int]) -> Iterable[tuple[list[int], Picture]]:
        """Load as strips any positions that are quicker to load and resize together. The rest are loaded one by one."""
        return ()

    def name(self, position: int) -> str:
        """Name an item for a message."""

    def close(self) -> None: ...


class UnitOfItems(Unit[EncoderOutput]):
    """A unit that the batch pipeline can embed."""

    @abstractmethod
    def open(self) -> Items:
        """Open the unit, or raise Empty or UnitError."""

    def open_for(self, outputs: Sequence[EncoderOutput]) -> Items:
        """Open the unit for these outputs, which need not all take the same items."""
        return self.open()
