"""Models that see a whole bag at once: the large ones, which run their authors' code, and the user's own."""

import inspect
import math
import threading
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wsi_features.cores import free_memory
from wsi_features.encoders.backends.devices import using_device
from wsi_features.encoders.catalogue import weights
from wsi_features.encoders.slide.methods import Method
from wsi_features.encoders.slide.rows import PatchRows, Summarise, Summary, whole
from wsi_features.encoders.vision.custom import call_function, find_function
from wsi_features.errors import ModelError, RunError, UnitError, brief, parsing

_SAMPLE = "Use a machine with more memory, or sample each bag with --max-patches"
_GIGAPATH_STEP = 256


def authors_model(method: Method, files: list[Path], device: str) -> Summarise:
    with parsing(
        RunError, f"Cannot load {method.name} from {files[0].parent}", "Check --weights; --debug shows where."
    ):
        model = (_gigapath(files[0]) if method.kind == "gigapath" else _from_repository(method, files[0].parent)).eval()
        model.to(device)
    lock = threading.Lock()

    def call(features: Tensor, coords: Tensor, side: int) -> Tensor:
        if method.kind == "titan":
            return model.encode_slide_from_patch_features(features, coords, side)
        if method.kind == "prism":
            return model.slide_representations(features)["image_embedding"]
        return model(features, coords // side * _GIGAPATH_STEP)[-1]

    def summarise(inputs: Sequence[PatchRows]) -> Summary:
        rows = inputs[0]
        with lock, torch.inference_mode(), torch.autocast("cuda", torch.float16, device.startswith("cuda")):
            _require_memory(method, len(rows.coords), device)
            features, coords = (torch.from_numpy(values)[None].to(device) for values in (whole(rows), rows.coords))
            return _answer(method.name, lambda: call(features, coords, rows.side), len(rows.coords))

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
    """A vector, or a vector and each patch's attention."""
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


def _require_memory(method: Method, count: int, device: str) -> None:
    if not method.bytes_a_pair:
        return
    if device.startswith("cuda"):
        torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0] if device.startswith("cuda") else free_memory()
    if (needed := method.bytes_a_pair * count**2) > free:
        raise UnitError(
            f"For {count:,} patches {method.name} needs about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} are free.",
            f"{_SAMPLE} {int(float(f'{0.9 * math.sqrt(free / method.bytes_a_pair):.2g}'))}.",
        )


def _from_repository(method: Method, folder: Path) -> Any:
    from transformers import AutoModel

    from wsi_features.encoders.catalogue.transformers_loading import quietly

    with quietly():
        model, report = AutoModel.from_pretrained(
            folder, trust_remote_code=True, dtype="float32", output_loading_info=True
        )
    weights.require_fit(method.name, missing=report["missing_keys"])  # transformers would leave them random
    return model


def _gigapath(checkpoint: Path) -> Any:
    return import_module("gigapath.slide_encoder").create_model(str(checkpoint), "gigapath_slide_enc12l768d", 1536)
