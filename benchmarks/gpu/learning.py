"""What follows extraction, on made-up features: training, and the slide encoders."""

import shutil
import time
from typing import NamedTuple

import h5py
import numpy as np
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file

from benchmarks.gpu.parts import PartFailed, report
from benchmarks.random_models import fill_randomly
from wsi_features import train
from wsi_features.encoders.backends.agreement import relative_distances
from wsi_features.encoders.slide.methods import methods
from wsi_features.encoders.slide.whole_bag import NETWORKS, large_model

_COMPARED_PATCHES = 1000  # a whole bag would take the CPU minutes
_TOLERANCE = 0.01
_FOLDS = 2
_EPOCHS = 5


class Bag(NamedTuple):
    features: np.ndarray
    coords: np.ndarray
    side: int = 1

    def blocks(self):
        yield self.features


def training(setup, processes):
    folder = processes.call(_write_bags, setup)
    bags, patches, width = setup.training_shape
    work = f"{_FOLDS} folds of {_EPOCHS} epochs, on {bags} bags of {patches:,} × {width:,}"
    models = []
    for run in ("first", "second"):
        seconds, model = processes.call(_train, setup, folder)
        report(f"{run} run: {seconds:.1f} s for {work}")
        models.append(model)
    first, second = models
    if first.keys() != second.keys() or any(first[name].tobytes() != second[name].tobytes() for name in first):
        raise PartFailed("The two runs gave different models.")
    report(f"the two runs gave identical models, of {len(first)} tensors")


def slide_encoders(setup, processes):
    for name in setup.slide_encoders:
        processes.call(_time_slide_encoder, setup, name)


def _write_bags(setup):
    bags, patches, width = setup.training_shape
    folder = setup.root / f"gpu-bags-{bags}x{patches}"
    (folder / "features").mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    lines = ["slide_id,case_id,label"]
    for number in range(bags):
        features = random.standard_normal((patches, width), np.float32)
        features[: patches // 4, :8] += number % 2
        with h5py.File(folder / "features" / f"s{number}.h5", "w") as file:
            file["features"] = features
        lines.append(f"s{number},p{number},{'ab'[number % 2]}")
    (folder / "list.csv").write_text("\n".join([*lines, ""]))
    return folder


def _train(setup, folder):
    """Return the seconds that `train` took, and the tensors of its model."""
    shutil.rmtree(folder / "model", ignore_errors=True)  # or its folds would be reused
    began = time.monotonic()
    train(
        folder / "features",
        "label",
        folder / "model",
        csv=folder / "list.csv",
        model="attention",
        folds=_FOLDS,
        epochs=_EPOCHS,
        device=setup.command_device,
    )
    return time.monotonic() - began, load_file(folder / "model" / "model.safetensors")


def _time_slide_encoder(setup, name):
    with torch.device("meta"):
        network = NETWORKS[name]()
    network = fill_randomly(network.to_empty(device="cpu"))
    checkpoint = setup.root / "gpu-slide-encoder.safetensors"
    save_file({network.prefix + key: values for key, values in network.state_dict().items()}, checkpoint)
    on_cpu = large_model(methods()[name][0], [checkpoint], network.width, "cpu")
    on_device = large_model(methods()[name][0], [checkpoint], network.width, setup.device)
    sample = _bag(min(setup.bag_patches, _COMPARED_PATCHES), network.width)
    distance = relative_distances(on_device([sample]).vector[None], on_cpu([sample]).vector[None]).max()
    report(f"{name} chose {on_device.precision}, and is {distance:.4%} from the CPU's fp32")
    bag = _bag(setup.bag_patches, network.width)
    for precision in ("tf32", "fp32"):
        on_device.precision = precision
        began = time.monotonic()
        on_device([bag])
        report(f"{name} in {precision}: {time.monotonic() - began:.2f} s for {setup.bag_patches:,} patches")
    checkpoint.unlink()
    if not distance <= _TOLERANCE:
        raise PartFailed(f"{name} does not give the CPU's values.")


def _bag(patches, width):
    features = np.random.default_rng(0).standard_normal((patches, width), np.float32)
    return Bag(features, np.column_stack(np.divmod(np.arange(patches), 100)))
