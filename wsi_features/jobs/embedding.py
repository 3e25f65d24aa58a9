"""The stage that embeds: its encoders' recipes, its device and its models."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from wsi_features.base.cores import usable_cores
from wsi_features.base.errors import RunError
from wsi_features.encoders.backends.devices import automatic_precision, choose_devices
from wsi_features.encoders.catalogue import weights
from wsi_features.encoders.encoder import EncoderSpec
from wsi_features.encoders.model_cache import kept, kept_models
from wsi_features.encoders.preprocessing import Unresized
from wsi_features.engine.batches.items import EncoderOutput
from wsi_features.engine.batches.pipeline import BatchSettings, Pipeline
from wsi_features.engine.events import Emit, Note, warner
from wsi_features.engine.loop import Processor
from wsi_features.extraction.grid_choice import require_same_grid
from wsi_features.extraction.grid_plan import GridPlan
from wsi_features.extraction.source import SlideSource, slide_sources, slide_units
from wsi_features.extraction.status import tiling_of
from wsi_features.jobs.from_recipes import require_as_trained
from wsi_features.jobs.int8_samples import calibration_sample
from wsi_features.jobs.job import Job
from wsi_features.jobs.sources import Source, other_source
from wsi_features.jobs.stage import Stage, Work
from wsi_features.store.files import publish
from wsi_features.store.folder import EncoderFolder, OutputFolder
from wsi_features.store.recipe import Recipe
from wsi_features.store.samples import sample_to_embed, sample_to_record

if TYPE_CHECKING:
    from wsi_features.encoders.backends.backend import Runner

_GPU_BATCH = 128
_LARGEST_TIMED_BATCH = 256
_GPU_WINDOW_BYTES = 768 << 20
_CPU_WINDOW_BYTES_PER_THREAD = 8 << 20


class Embedding(Stage):
    def __init__(self, job: Job, emit: Emit) -> None:
        self._job = job
        self._emit = emit
        self._threads = job.runtime.threads or usable_cores()
        self._grid_plan: GridPlan | None = None
        self._slide_sources: dict[str, SlideSource] = {}
        self._sources: Mapping[str, Source]  # by grid; other inputs than slides have one source, and no grid
        if job.source is None:
            self._grid_plan = GridPlan(job.slides, job.models.encoders, emit)
            self._slide_sources = slide_sources(self._grid_plan, job.models, emit)
            self._sources = self._slide_sources
        else:
            self._sources = {"": other_source(job.source, job, emit)}
        self._specs: dict[str, EncoderSpec[Any]] = {}
        for source in self._sources.values():
            self._specs.update({spec.name: spec for spec in source.encoders})
        self._runners: dict[object, Runner] = {}
        self._kept = kept_models()  # taken here, since another thread starts the runners
        self.planned = self._outputs(in_use=False)  # as things stand; `record` settles them

    def record(self, in_use: bool) -> Work:
        if self._grid_plan:
            self._grid_plan.settle_tilings(in_use)
        planned = self._outputs(in_use)
        outputs = []
        if self._grid_plan:
            self._grid_plan.record()
        for grid, source in self._sources.items():
            outputs += self._record_source(source, [output for output in planned if output.grid == grid], in_use)
        units = slide_units(self._slide_sources) if self._grid_plan else self._sources[""].units()
        return Work(units, outputs, source.words)

    def _record_source(self, source: Source, planned: list[EncoderOutput], in_use: bool) -> list[EncoderOutput]:
        """Record one grid and its encoders' recipes. Return the outputs, with int8 models calibrated."""
        source.record(planned)
        location = {"input": str(source.location.absolute())} if source.location else {}
        outputs = [self._calibrated(output, in_use) for output in planned]
        for output in outputs:
            origin = self._specs[output.name].origin | location
            output.folder.record(output.recipe, origin, self._recorded_sample(output, in_use))
        return outputs

    def _recorded_sample(self, output: EncoderOutput, in_use: bool) -> int | None:
        """Choose the size of sample that the folder is to record, and say what that means for this run."""
        if not output.sample:
            return None
        recorded = output.sample if output.redo else sample_to_record(output.sample, output.folder, in_use)
        text = f"{output.label}: a sample of {output.sample:,} patches of each slide. --sample all adds the rest."
        if recorded != output.sample:
            text = f"{output.label} has more than {output.sample:,} patches of some slides already, and keeps them."
        self._emit(Note(text))
        return recorded

    def processor(self, stop: threading.Event) -> Processor[Any, Any]:
        return Pipeline(self.start, self.batching, self._emit, stop)

    def provenance(self, output: EncoderOutput) -> tuple[str, Mapping[str, str]]:
        return self.devices[0], self._specs[output.name].published

    def close(self) -> None:
        for source in self._slide_sources.values():
            source.save_status_indexes()

    def conclude(self) -> None:
        self._runners.clear()  # a slide encoder may need the device's memory next

    def _outputs(self, in_use: bool) -> list[EncoderOutput]:
        outputs = []
        for grid, source in self._sources.items():
            outputs += [self._output(grid, spec, in_use) for spec in source.encoders]
        return outputs

    @cached_property
    def devices(self) -> list[str]:
        runtime = self._job.runtime
        devices = choose_devices(runtime.device, warner(self._emit))
        if runtime.data_parallel and len(devices) < 2:
            self._emit(Note(f"--data-parallel has no effect on one device ({devices[0]}).", warning=True))
        return devices if runtime.data_parallel else devices[:1]

    @cached_property
    def batching(self) -> BatchSettings:
        runtime = self._job.runtime
        if self.devices != ["cpu"]:
            usual = _LARGEST_TIMED_BATCH if self._job.source is None else _GPU_BATCH
            batch_size = runtime.batch_size or usual * len(self.devices)
            return BatchSettings(self._threads, batch_size, _GPU_WINDOW_BYTES, runtime.checkpoint_seconds)
        # A large batch does not speed a model up here, and delays the checkpoint.
        limit = runtime.batch_size or _GPU_BATCH
        least = min(limit, 4 * self._threads)
        most = min(limit, 32 * self._threads)
        window_bytes = _CPU_WINDOW_BYTES_PER_THREAD * self._threads
        return BatchSettings(self._threads, least, window_bytes, runtime.checkpoint_seconds, most)

    def _precision(self, spec: EncoderSpec[Any], folder: EncoderFolder, in_use: bool) -> str:
        """Return the precision that was asked for, or else the folder's, or else the best for the device."""
        if self._job.models.precision != "auto":
            return self._job.models.precision
        stored = folder.stored_recipe()
        if stored and (in_use or folder.holds_work()):
            return stored.precision
        return automatic_precision(spec.gpu_precision, self.devices[0])

    def _output(self, grid: str, spec: EncoderSpec[Any], in_use: bool) -> EncoderOutput:
        source = self._sources[grid]
        folder = source.folder(spec.name)
        precision = self._precision(spec, folder, in_use)
        recipe = Recipe(
            encoder=spec.name,
            model=spec.identity,
            preprocessing=spec.preprocessing.settings(),
            pooling=spec.pooling,
            precision=precision,
            stored_dtype=self._job.models.store_dtype,
            probe=spec.probe,
            **source.recipe(),
        )
        if precision == "int8" and folder.quantised(recipe).exists():
            recipe = replace(recipe, int8_sha256=weights.sha256([folder.quantised(recipe)]))
        require_as_trained(recipe, self._job.recipes)
        recipe = folder.reconcile(recipe, in_use)

        def confirm() -> None:
            require_same_grid(OutputFolder(self._job.out / grid), tiling_of(recipe))
            folder.confirm(recipe)

        sample_size = None
        if self._job.source is None:
            sample_size = sample_to_embed(self._job.patches.sample, folder, OutputFolder(self._job.out))
        return EncoderOutput(
            folder=folder,
            redo=self._job.redo,
            grid=grid,
            confirm=confirm,
            recipe=recipe,
            preprocessing=Unresized(spec.preprocessing) if self._resizes_on_gpu(spec) else spec.preprocessing,
            usual_shape=spec.usual_shape,
            sample=sample_size,
        )

    def _resizes_on_gpu(self, spec: EncoderSpec[Any]) -> bool:
        # Only a slide's patches do, since they have one size, and so make a batch before they are resized.
        return self._job.source is None and spec.preprocessing.resize is not None and self.devices[0].startswith("cuda")

    def _calibrated(self, output: EncoderOutput, in_use: bool) -> EncoderOutput:
        if output.recipe.precision != "int8" or output.recipe.int8_sha256:
            return output
        from wsi_features.encoders.backends.int8 import quantise

        self._require_cpu()
        self._emit(Note(f"{output.name}: calibrating int8 on a sample of the input"))
        spec = self._specs[output.name]
        patches = calibration_sample(self._sources[output.grid].units(), output.preprocessing)
        model = quantise(spec, patches, self._threads)
        publish(output.folder.quantised(output.recipe), model.write, output.folder.work, replace=False)
        return self._output(output.grid, spec, in_use)

    def _require_cpu(self) -> None:
        if self.devices != ["cpu"]:
            raise RunError("--precision int8 runs on CPUs only.", "Add --device cpu, or on a GPU use fp16.")

    def start(self, output: EncoderOutput) -> Runner:
        """Return the output's model, loading it at the first call. Grids share a model."""
        key = (output.name, output.recipe.precision, output.recipe.int8_sha256)
        if key not in self._runners:
            self._runners[key] = kept(self._kept, (*key, self._job.models), lambda: self._runner(output))
        return self._runners[key]

    def _runner(self, output: EncoderOutput) -> Runner:
        _import_torch()
        from wsi_features.encoders.backends.backend import Backend, Hardware, quantised_runner

        def say(text: str) -> None:
            self._emit(Note(text))

        if output.recipe.precision == "int8":
            self._require_cpu()
            return quantised_runner(output.folder.quantised(output.recipe), output.name, self._threads, say)
        runtime = self._job.runtime
        hardware = Hardware(
            devices=self.devices,
            threads=self._threads,
            batch_size=self.batching.batch_size,
            openvino=runtime.backend == "auto",
            torch_compile=runtime.torch_compile,
            chooses_batch_size=runtime.batch_size is None,
            resizes=isinstance(output.preprocessing, Unresized),
        )
        spec = self._specs[output.name]
        if spec.call:
            from wsi_features.encoders.backends.function_runner import FunctionRunner

            return FunctionRunner(spec, self.devices[0], output.recipe.precision, self._threads)
        return Backend(spec, output.recipe.precision, hardware, say, warner(self._emit))


def _import_torch() -> None:
    """Import PyTorch with the garbage collector paused, which would spend a fifth of that time and find nothing."""
    if "torch" in sys.modules:
        return
    gc.disable()
    try:
        import torch  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
