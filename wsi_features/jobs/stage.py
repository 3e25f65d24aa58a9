"""One pass of a worker over its units: tiling, embedding, or making vectors."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from wsi_features.engine.events import Words
from wsi_features.engine.loop import Processor
from wsi_features.engine.units import Unit


class Work(NamedTuple):
    """What a stage gives the engine: each output is to be made for each unit."""

    units: Sequence[Unit[Any]]
    outputs: Sequence[Any]
    words: Words


class Stage(ABC):
    """One pass over a job's units. It checks the job when it is made, and writes nothing then."""

    prefix = ""  # for the supervisor, which must not blame a slide's features for a crash in its vector

    @abstractmethod
    def record(self, in_use: bool) -> Work:
        """Record the run in the folder, under its settings lock. `in_use` says that another run is at work there."""

    @abstractmethod
    def processor(self, stop: threading.Event) -> Processor[Any, Any]: ...

    def provenance(self, output: Any) -> tuple[str, Mapping[str, str]]:
        """Return the device, and where the output's weights are from."""
        return "cpu", {}

    def close(self) -> None:  # noqa: B027
        """Clean up when the loop has ended, for whatever reason."""

    def conclude(self) -> None:  # noqa: B027
        """Finish the outputs under the settings lock, once every unit has ended."""
