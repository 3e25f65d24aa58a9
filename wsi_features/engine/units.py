"""What the loop asks of the things that it works through."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

from wsi_features.base.remote.address import Location
from wsi_features.engine.events import Outcome, label_of
from wsi_features.store.folder import WorkFolder


@dataclass(frozen=True, eq=False)
class Output:
    """One result that a run wants of each unit, such as its bag or one encoder's features."""

    folder: WorkFolder
    redo: str | None = None  # with --overwrite, the mark of this run
    grid: str = ""  # the name of its folder, if the run has several
    # Raises RunError if another run has changed the folder's settings, as it may while this one is suspended.
    confirm: Callable[[], None] = field(default=lambda: None)

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def label(self) -> str:
        return label_of(self.grid, self.name)


Copy = Callable[[Sequence[Location]], Path]
OutputT = TypeVar("OutputT", bound=Output)


class Empty(Exception):
    """The unit has no items, for the reason given."""


class Unit(ABC, Generic[OutputT]):
    """What one worker claims at a time: a slide, a shard, or a group of images or texts."""

    id: str

    @cached_property
    def weight(self) -> int:
        """Return a number in proportion to the work that it takes."""
        return 0

    @cached_property
    def needs_copy(self) -> bool:
        """Whether it can be read only from scratch."""
        return False

    def known(self, output: OutputT) -> Outcome | None:
        """Return what `finished` would, if that can be told without opening a file."""
        return None

    @abstractmethod
    def finished(self, output: OutputT) -> Outcome | None:
        """Return the outcome, if nothing is left to do. Raises UnitError if a result for other inputs is in the way.

        It is asked without the claim, so it must not write or delete.
        """

    def precheck(self) -> None:
        """Raise UnitError for what is quick to see, so that it is reported before any work."""

    def use_copy(self, copy: Copy) -> None:
        """Have its large files copied, and read from the copy of the first."""

    def repair(self, output: OutputT) -> None:
        """Look at the files again once the claim is taken, and make the repairs that need no new rows."""
