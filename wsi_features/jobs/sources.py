"""Which source serves which job, each with the options that it needs."""

from wsi_features.base.options.extracting import Images, Prompts, RetrievalSide, Shards
from wsi_features.engine.events import Emit
from wsi_features.extraction.job import Job
from wsi_features.extraction.slides.source import SlideSources
from wsi_features.extraction.source import OneSource, Sources
from wsi_features.other_inputs.images.source import ImageSource
from wsi_features.other_inputs.mining.source import RetrievalSource
from wsi_features.other_inputs.prompts import PromptSource
from wsi_features.other_inputs.shards.source import ShardSource
from wsi_features.store.folder import OutputFolder


def open_sources(job: Job, emit: Emit) -> Sources:
    models, out, limit = job.models, OutputFolder(job.out), job.inputs.limit
    match job.source:
        case Images():
            return OneSource(ImageSource(job.source, models, out, limit, emit))
        case Shards():
            return OneSource(ShardSource(job.source, models, out, limit, job.redo_changed))
        case Prompts():
            return OneSource(PromptSource(job.source, models, out, limit, emit))
        case RetrievalSide():
            return OneSource(RetrievalSource(job.source, models, out, emit))
        case None:
            return SlideSources(job.slides, models, emit)
