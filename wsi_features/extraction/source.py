"""What a worker asks of a job's input."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from wsi_features.encoders.encoder import EncoderSpec
from wsi_features.engine.batches.items import EncoderOutput, UnitOfItems
from wsi_features.engine.events import Words
from wsi_features.store.folder import EncoderFolder


class Source(Protocol):
    """A source reads and checks the list when it is made, and then finds the encoders.

    Nothing is written before `record`.
    """

    words: Words

    @property
    def location(self) -> Path | None:
        """Return where its files lie, if `status` needs that to see what has changed."""

    @property
    def encoders(self) -> Sequence[EncoderSpec[Any]]:
        """Return the job's encoders, as this input feeds them."""

    def folder(self, encoder: str) -> EncoderFolder: ...

    def recipe(self) -> dict[str, Any]:
        """Return its fields of the Recipe."""

    def record(self, outputs: Sequence[EncoderOutput]) -> None:
        """Note in the output folder what is being run."""

    def units(self) -> Sequence[UnitOfItems]: ...


class Sources(Protocol):
    """All of a job's input. Slides have a source for each --grid, whose units are worked on together."""

    @property
    def by_grid(self) -> Mapping[str, Source]: ...

    def settle(self, in_use: bool) -> None:
        """Look at the folder again, under its settings lock. `in_use` says that another run is at work there."""

    def record(self) -> None:
        """Record what the sources share, before each records its own."""

    def close(self) -> None:
        """Save what makes the next run quicker."""

    def units(self) -> Sequence[UnitOfItems]: ...


class OneSource:
    def __init__(self, source: Source) -> None:
        self.by_grid = {"": source}
        self.units = source.units

    def settle(self, in_use: bool) -> None:
        pass

    def record(self) -> None:
        pass

    def close(self) -> None:
        pass
