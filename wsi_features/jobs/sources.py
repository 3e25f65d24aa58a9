"""What a worker asks of a job's input, and the sources of the other inputs than slides."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from wsi_features.base.options.extracting import Images, Prompts, RetrievalSide, Shards
from wsi_features.encoders.encoder import EncoderSpec
from wsi_features.engine.batches.items import EncoderOutput, UnitOfItems
from wsi_features.engine.events import Emit, Words
from wsi_features.jobs.job import Job
from wsi_features.other_inputs.images.source import ImageSource
from wsi_features.other_inputs.mining.source import RetrievalSource
from wsi_features.other_inputs.prompts import PromptSource
from wsi_features.other_inputs.shards.source import ShardSource
from wsi_features.store.folder import EncoderFolder, OutputFolder


class Source(Protocol):
    """A job's input, which reads and checks the list when it is made, and then finds the encoders.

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


def other_source(options: Images | Shards | Prompts | RetrievalSide, job: Job, emit: Emit) -> Source:
    out = OutputFolder(job.out)
    limit = job.inputs.limit
    match options:
        case Images():
            return ImageSource(options, job.models, out, limit, emit)
        case Shards():
            return ShardSource(options, job.models, out, limit, job.redo_changed)
        case Prompts():
            return PromptSource(options, job.models, out, limit, emit)
        case RetrievalSide():
            return RetrievalSource(options, job.models, out, emit)
