"""Models that see a whole bag at once: the three large ones, and the user's own."""

import inspect
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wsi_features.encoders.backends.devices import using_device
from wsi_features.encoders.catalogue import weights
from wsi_features.encoders.slide.methods import Method, require_width
from wsi_features.encoders.slide.networks.gigapath import GigaPath
from wsi_features.encoders.slide.networks.prism import Prism
from wsi_features.encoders.slide.networks.titan import Titan
from wsi_features.encoders.slide.rows import PatchRows, Summarise, Summary, whole
from wsi_features.encoders.vision.custom import call_function, find_function
from wsi_features.errors import ModelError, RunError, brief

_SAMPLE = "Use a machine with more memory, or sample each bag with --max-patches"
_NETWORKS = {"titan": Titan, "prism": Prism, "gigapath": GigaPath}


def large_model(method: Method, files: list[Path], width: int, device: str) -> Summarise:
    with torch.device("meta"):
        network: Any = _NETWORKS[method.kind]()
    require_width(method, network.width, width)
    name = f"the slide encoder {method.name}"
    weights.load(files, lambda state: weights.load_strictly(network, state, name, network.unused), {network.prefix: ""})
    with using_device(device):
        network.eval().to(device)
    lock = threading.Lock()

    def call(rows: PatchRows) -> Tensor:
        features, coords = (torch.from_numpy(values).to(device) for values in (whole(rows), rows.coords))
        return network(features, coords, int(rows.side))

    def summarise(inputs: Sequence[PatchRows]) -> Summary:
        with lock, torch.inference_mode():
            return _answer(method.name, lambda: call(inputs[0]), len(inputs[0].coords))

    return summarise


def own_model(file: Path, name: str, checkpoint: list[Path], width: int, device: str) -> Summarise:
    function: Any = find_function(file, name)
    if not any(item.default is item.empty for item in inspect.signature(function).parameters.values()):
        function = call_function(file, name, function)
    if is_module := isinstance(function, nn.Module):
        if checkpoint:
            weights.load(checkpoint, lambda state: weights.load_strictly(function, state, name))
        with using_device(device):
            function.eval().to(device)
    elif checkpoint or not callable(function):
        raise RunError(
            f"{file}:{name} gives no torch.nn.Module.", "Return one, or let it take features and no weights."
        )
    takes_coords = "coords" in inspect.signature(function.forward if is_module else function).parameters
    lock = threading.Lock()

    def call(features: np.ndarray, coords: np.ndarray) -> Summary:
        first, second = (torch.from_numpy(item)[None].to(device) if is_module else item for item in (features, coords))
        with lock, torch.inference_mode():
            return _answer(name, lambda: function(first, **{"coords": second} if takes_coords else {}), len(coords))

    remedy = "A function takes an array (N, D), and a module a tensor (1, N, D). Each returns one vector."
    try:
        trials = [
            (np.random.default_rng(0).random((n, width), np.float32), np.indices((n, 2))[0] * 256) for n in (5, 7)
        ]
        if len({len(call(*trial).vector) for trial in trials}) > 1:
            raise RunError(f"The length of {name}'s answer depends on the number of patches.", remedy)
    except ModelError as error:
        raise RunError(error.cause, remedy) from error
    return lambda inputs: call(whole(inputs[0]), inputs[0].coords.copy())


def _answer(name: str, call: Callable[[], Any], count: int) -> Summary:
    """Make the call, which returns a vector, or a vector and each patch's attention."""
    try:
        answer = call()
        parts = answer if isinstance(answer, tuple) else (answer,)
        vector, *rest = (
            np.asarray(part.float().cpu() if isinstance(part, Tensor) else part, np.float32) for part in parts
        )
        if vector.squeeze().ndim > 1 or not vector.size or len(rest) > 1 or (rest and rest[0].size != count):
            raise ValueError(f"for {count:,} patches it gave the shapes {[part.shape for part in (vector, *rest)]}")
        return Summary(vector.ravel(), *(part.ravel() for part in rest))
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise ModelError(f"{name} ran out of memory on {count:,} patches.", f"{_SAMPLE} N.") from error
    except Exception as error:
        raise ModelError(
            f"{name} failed with {type(error).__name__}: {brief(error)}.", "--debug shows where."
        ) from error
