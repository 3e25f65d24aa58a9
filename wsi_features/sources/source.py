"""What a worker asks of a job's input, and which source serves which job."""

from collections.abc import Sequence
from typing import Any, Protocol

from wsi_features.encoders.encoder import Blueprint
from wsi_features.engine.events import Emit, Words
from wsi_features.engine.items import Target, UnitOfItems
from wsi_features.job import Images, Job, Prompts, RetrievalSide, Shards
from wsi_features.sources.images import ImageSource
from wsi_features.sources.prompts import PromptSource
from wsi_features.sources.retrieval import RetrievalSource
from wsi_features.sources.shards import ShardSource
from wsi_features.sources.slide_source import SlideSource
from wsi_features.store.folder import EncoderFolder


class Source(Protocol):
    """Making one reads and checks the list, and then finds the encoders. Nothing is written before `record`."""

    words: Words

    @property
    def encoders(self) -> Sequence[Blueprint[Any]]:
        """The job's encoders, as this input feeds them."""

    def folder(self, encoder: str) -> EncoderFolder: ...

    def recipe(self, in_use: bool) -> dict[str, Any]:
        """Its fields of the Recipe. `in_use` says that another run is at work in the folder."""

    def record(self, targets: Sequence[Target]) -> None:
        """Note in the output folder what is being run."""

    def units(self) -> Sequence[UnitOfItems]: ...


def open_source(job: Job, emit: Emit) -> Source:
    match job.source:
        case Images():
            return ImageSource(job, job.source, emit)
        case Shards():
            return ShardSource(job, job.source)
        case Prompts():
            return PromptSource(job, job.source, emit)
        case RetrievalSide():
            return RetrievalSource(job, job.source, emit)
        case None:
            return SlideSource(job, emit)
