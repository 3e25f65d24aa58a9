"""The models alone, with no slide to read: their values at each precision, and what each speed setting gives."""

import time
from dataclasses import replace

import numpy as np

from benchmarks import random_models
from benchmarks.cohorts import texture
from benchmarks.gpu.parts import PartFailed, report
from wsi_features.base.cores import usable_cores
from wsi_features.base.errors import RunError
from wsi_features.base.pixels import resample
from wsi_features.encoders.backends.agreement import relative_distances
from wsi_features.encoders.backends.backend import Backend, Hardware
from wsi_features.encoders.backends.network import TOLERANCES
from wsi_features.encoders.encoder import EncoderSpec
from wsi_features.encoders.preprocessing import Preprocessing

_PATCHES = 4
_SETTINGS = {
    "all off": {},
    "channels last": {"channels_last": True},
    "folded batch norm": {"folds_batch_norm": True},
    "both of those": {"channels_last": True, "folds_batch_norm": True},
    "resizing on the device": {"resizes": True},
    "a timed batch size": {"chooses_batch_size": True},
    "compiled": {"channels_last": True, "folds_batch_norm": True, "torch_compile": True},
    "compiled, with CUDA graphs": {
        "channels_last": True,
        "folds_batch_norm": True,
        "torch_compile": True,
        "cuda_graphs": True,
    },
}


def agreement(setup, processes):
    processes.call(_compare_with_cpu, setup)


def settings(setup, processes, model):
    processes.call(_time_settings, setup, setup.models[model])


def _compare_with_cpu(setup):
    cases = [([setup.device], precision) for precision in ("fp16", "bf16", "tf32", "fp32")]
    if len(setup.devices) > 1:
        cases.append((setup.devices, "fp16"))
    patches = _patches(224)
    faults = []
    for model in setup.models.values():
        spec = _spec(model)
        reference = _on_cpu(spec, patches)
        for devices, precision in cases:
            label = f"{model} on {', '.join(devices)} in {precision}"
            hardware = Hardware(devices, usable_cores(), len(patches), openvino=False, torch_compile=False)
            try:
                features = Backend(spec, precision, hardware, lambda _: None).submit(patches)()
                report(f"{label}: {_require_agreement(features, reference, precision)}")
            except (RunError, PartFailed) as error:
                report(f"{label}: {error}")
                faults.append(label)
    if faults:
        raise PartFailed(f"These did not give the CPU's values: {'; '.join(faults)}.")


def _time_settings(setup, model):
    as_read = _patches(256)
    resized = [resample(patch, (224, 224), Preprocessing().interpolation) for patch in as_read]
    reference = _on_cpu(_spec(model), resized)
    plain_rate = None
    faults = []
    for label, changes in _SETTINGS.items():
        hardware = replace(_all_off([setup.device], setup.batch_size), **changes)
        if hardware.chooses_batch_size:
            hardware = replace(hardware, batch_size=2 * setup.batch_size)
        rows = np.arange(hardware.batch_size) % _PATCHES
        batch = [(as_read if hardware.resizes else resized)[row] for row in rows]
        notes = []
        began = time.monotonic()
        try:
            backend = Backend(_spec(model), "fp16", hardware, notes.append)
            distance = _require_agreement(backend.submit(batch)(), reference[rows], "fp16")
            start_up = time.monotonic() - began
            rate = _rate(backend, batch, setup.timed_seconds / 6)
        except (RunError, PartFailed) as error:
            report(f"{model}, {label}: {error}")
            faults.append(label)
            continue
        plain_rate = plain_rate or rate
        report(
            f"{model}, {label}: {rate:,.0f} patches/s, {rate / plain_rate:.2f} times the first line; "
            f"{distance}; ready in {start_up:.0f} s ({'; '.join(notes)})"
        )
    if faults:
        raise PartFailed(f"These settings failed: {'; '.join(faults)}.")


def _all_off(devices, batch_size):
    return Hardware(
        devices,
        usable_cores(),
        batch_size,
        openvino=False,
        torch_compile=False,
        folds_batch_norm=False,
        channels_last=False,
        cuda_graphs=False,
    )


def _rate(backend, batch, seconds):
    """Measure the patches a second with one batch always queued behind another, as in a run."""
    began = time.monotonic()
    waiting = backend.submit(batch)
    batches = 1
    while time.monotonic() - began < seconds:
        following = backend.submit(batch)
        waiting()
        waiting = following
        batches += 1
    waiting()
    return batches * len(batch) / (time.monotonic() - began)


def _require_agreement(features, reference, precision):
    """Say how far the worst row is from the CPU's, and raise that if it is too far."""
    distance = relative_distances(features, reference).max()
    text = f"{distance:.4%} from the CPU's fp32"
    if not distance <= TOLERANCES[precision]:
        raise PartFailed(f"{text}, which is too far.")
    return text


def _on_cpu(spec, patches):
    return Backend(spec, "fp32", _all_off(["cpu"], len(patches)), lambda _: None).submit(patches)()


def _spec(model):
    """Build the model once. Each backend that is given the result fetches it back to the CPU."""
    module = getattr(random_models, model)()
    return EncoderSpec(name=model, preprocessing=Preprocessing(), pooling="model", identity={}, build=module.cpu)


def _patches(side):
    pixels = texture(_PATCHES * side)[:side]
    return [np.ascontiguousarray(patch) for patch in np.hsplit(pixels, _PATCHES)]
