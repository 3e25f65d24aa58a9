"""How many workers a machine gets, and each one's share of it."""

import math
from dataclasses import replace
from typing import NamedTuple

from wsi_features.base.options.extracting import Runtime
from wsi_features.encoders.backends.devices import shareable_memory
from wsi_features.encoders.catalogue.presets import preset_of
from wsi_features.jobs.job import Job

_CORES_PER_WORKER = 10  # Python's lock keeps one process from reading on more
_MOST_WORKERS_PER_GPU = 4
_USABLE_MEMORY = 0.8
# Generous estimates of what a worker holds on its card.
_BYTES_PER_WORKER = 4e9
_BYTES_PER_MODEL = 6e9  # for its largest batch
_BYTES_PER_PARAMETER = 6  # in 32 bits, and again in 16
_UNKNOWN_PARAMETERS = 1_100_000_000  # as the largest presets have


class Shares(NamedTuple):
    """The `first` workers start at once. An `extra` one joins the first on its GPU if there is work left for it."""

    first: list[Runtime]
    extra: list[Runtime]


def plan_workers(job: Job, devices: list[str], cores: int) -> Shares:
    """Give each GPU as many workers as its cores call for and its memory allows, unless the user has chosen."""
    first = divide(job.runtime, devices, cores)
    if not _may_add_workers(job):
        return Shares(first, [])
    cores_per_gpu = cores // len(devices)
    extra = []
    for runtime in first:
        count = _workers_on(runtime.device, job, cores_per_gpu)
        # The first worker keeps all its threads, since it may stay alone. Those that it does not need are idle.
        extra += [replace(runtime, threads=cores_per_gpu // count)] * (count - 1)
    scratch_gb = job.runtime.scratch_gb / (len(first) + len(extra))
    return Shares(
        first=[replace(runtime, scratch_gb=scratch_gb) for runtime in first],
        extra=[replace(runtime, scratch_gb=scratch_gb) for runtime in extra],
    )


def divide(runtime: Runtime, devices: list[str], cores: int) -> list[Runtime]:
    """Return each worker's share of the machine, for one worker on each device or as many as were asked for."""
    if runtime.data_parallel:
        devices = [",".join(devices)]
    count = runtime.workers or len(devices)
    threads = runtime.threads or max(1, cores // count)
    return [
        replace(runtime, device=devices[index % len(devices)], threads=threads, scratch_gb=runtime.scratch_gb / count)
        for index in range(count)
    ]


def _may_add_workers(job: Job) -> bool:
    runtime = job.runtime
    if runtime.workers or runtime.threads or runtime.data_parallel:
        return False
    if job.source is not None or job.only_tiles or job.only_vectors:
        return False
    # A slide encoder that takes whole bags may need all of the card's memory for one of them.
    return not replace(job, only_vectors=True).has_model


def _workers_on(device: str, job: Job, cores: int) -> int:
    for_cores = min(math.ceil(cores / _CORES_PER_WORKER), _MOST_WORKERS_PER_GPU)
    if for_cores <= 1:
        return 1
    for_memory = int(_USABLE_MEMORY * shareable_memory(device) / _worker_bytes(job))
    return max(1, min(for_cores, for_memory))


def _worker_bytes(job: Job) -> float:
    total = _BYTES_PER_WORKER
    if job.patches.uses_segmenter:
        total += _BYTES_PER_MODEL
    for name in job.models.encoders:
        preset = preset_of(name)
        parameters = preset.parameters if preset and preset.parameters else _UNKNOWN_PARAMETERS
        total += _BYTES_PER_MODEL + _BYTES_PER_PARAMETER * parameters
    return total
