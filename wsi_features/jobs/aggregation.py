"""The side of a worker that makes vectors: all of `aggregate`, or the second step of `extract --slide-encoder`."""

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
        self._job, self._emit = job, emit
        self._plan = plan = VectorPlan(job.vectors, job.runtime.device, emit)
        self._outputs: list[VectorOutput] = []
        if job.only_vectors:
            self._outputs = plan.outputs(job.out, job.reading, job.redo is not None)
            return
        # What would stop this step must not wait until the features have been made.
        named = set(map(canonical_name, job.models.encoders))
        for given, variants in plan.variants.items():
            method = next(item for item in variants if not item.needs or named >= {*item.needs.encoders})
            encoder = plan.encoder(given, method)
            if method.needs:
                encoder.load(presets()[method.needs.encoders[0]].dimensions, "cpu")

    def record(self, in_use: bool) -> Work:
        job = self._job
        self._outputs = self._outputs or self._plan.outputs(job.out, Reading(), job.redo is not None)
        self._plan.record(self._outputs)
        ids = dict.fromkeys(name for output in self._outputs for name in output.groups)
        return Work([VectorUnit(name) for name in ids], self._outputs, Words("group" if job.vectors.by else "slide"))

    def processor(self, stop: threading.Event) -> Processor[Any, Any]:
        # A model has threads of its own.
        is_pooling = all(output.method.is_pooling for output in self._outputs)
        return Pool(
            min(self._job.runtime.threads or usable_cores(), _MAX_THREADS) if is_pooling else 1, self._emit, stop
        )

    def provenance(self, output: VectorOutput) -> tuple[str, Mapping[str, str]]:
        return "cpu" if output.method.streams else self._plan.device, output.published

    def conclude(self) -> None:
        for output in self._outputs:
            output.gather()
