"""The stage that makes vectors: all of `aggregate`, or the second step of `extract --slide-encoder`."""

import threading
from collections.abc import Mapping
from typing import Any

from wsi_features.base.cores import usable_cores
from wsi_features.base.options.reading import Reading
from wsi_features.encoders.catalogue.presets import canonical_name, presets
from wsi_features.engine.events import Emit, Words
from wsi_features.engine.loop import Processor
from wsi_features.engine.pool import Pool
from wsi_features.jobs.job import Job
from wsi_features.jobs.stage import Stage, Work
from wsi_features.vectors.plan import VectorPlan
from wsi_features.vectors.unit import VectorOutput, VectorUnit

_MAX_THREADS = 8


class Aggregation(Stage):
    prefix = "the vector of "

    def __init__(self, job: Job, emit: Emit) -> None:
        self._job = job
        self._emit = emit
        self._plan = VectorPlan(job.vectors, job.runtime.device, emit)
        self._outputs: list[VectorOutput] = []
        if job.only_vectors:
            self._outputs = self._plan.outputs(job.out, job.reading, job.redo is not None)
        else:
            self._check_methods()

    def _check_methods(self) -> None:
        """Load the slide encoders now, so that a fault does not wait until the features have been made."""
        patch_encoders = {canonical_name(name) for name in self._job.models.encoders}
        for name, variants in self._plan.variants.items():
            usable = [
                variant
                for variant in variants
                if not variant.needs or patch_encoders.issuperset(variant.needs.encoders)
            ]
            method = usable[0]
            encoder = self._plan.encoder(name, method)
            if method.needs:
                encoder.load(presets()[method.needs.encoders[0]].dimensions, "cpu")

    def record(self, in_use: bool) -> Work:
        job = self._job
        if not self._outputs:  # the features did not exist when the stage was made
            self._outputs = self._plan.outputs(job.out, Reading(), job.redo is not None)
        self._plan.record(self._outputs)
        ids: list[str] = []
        for output in self._outputs:
            ids.extend(output.groups)
        units = [VectorUnit(name) for name in dict.fromkeys(ids)]
        return Work(units, self._outputs, Words("group" if job.vectors.by else "slide"))

    def processor(self, stop: threading.Event) -> Processor[Any, Any]:
        threads = 1  # a model has threads of its own
        if all(output.method.is_pooling for output in self._outputs):
            threads = min(self._job.runtime.threads or usable_cores(), _MAX_THREADS)
        return Pool(threads, self._emit, stop)

    def provenance(self, output: VectorOutput) -> tuple[str, Mapping[str, str]]:
        device = "cpu" if output.method.streams else self._plan.device
        return device, output.published

    def conclude(self) -> None:
        for output in self._outputs:
            output.gather()
