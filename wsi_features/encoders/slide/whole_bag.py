"""Models that see a whole bag at once: the three large ones, and the user's own."""

import inspect
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wsi_features.base.errors import ModelError, RunError, WorkerError, brief
from wsi_features.encoders.backends.arithmetic import float32_arithmetic
from wsi_features.encoders.backends.devices import is_device_fault, is_mostly_taken, using_device
from wsi_features.encoders.backends.network import agrees
from wsi_features.encoders.catalogue import weights
from wsi_features.encoders.catalogue.user_function import UserFunction
from wsi_features.encoders.slide.methods import Method, require_width
from wsi_features.encoders.slide.networks.gigapath import GigaPath
from wsi_features.encoders.slide.networks.prism import Prism
from wsi_features.encoders.slide.networks.titan import Titan
from wsi_features.encoders.slide.rows import PatchRows, Summarise, Summary, whole

_MORE_MEMORY = "Use a machine with more memory, or sample each bag with --max-patches N."
_OTHER_DEVICE = "No slide is to blame. Run again on another GPU, or with --device cpu."
_TOLERANCES = {"tf32": 5e-3, "fp32": 1e-3}  # from the CPU's vector, with the faster precision first
_TEST_PATCHES = 256
_TEST_SIDE = 256
NETWORKS = {"titan": Titan, "prism": Prism, "gigapath": GigaPath}


class LargeModel:
    """TITAN, PRISM or GigaPath on its device. A GPU uses its tensor cores if that keeps the CPU's values."""

    def __init__(self, name: str, network: Any, device: str) -> None:
        self._name = name
        self._network = network.eval()
        self._device = "cpu"
        self._lock = threading.Lock()
        self._test_bag = _test_bag(_TEST_PATCHES, network.width)
        self.precision = "fp32"
        if device != "cpu":
            self._move_to(device)

    def __call__(self, inputs: Sequence[PatchRows]) -> Summary:
        rows = inputs[0]
        call = partial(self._summary, whole(rows), rows.coords, int(rows.side))
        with self._lock:
            return _watched(call, self._test_summary, self._name, self._device)

    def _move_to(self, device: str) -> None:
        reference = self._test_summary().vector
        with using_device(device):
            self._network.to(device)
        self._device = device
        for precision, tolerance in _TOLERANCES.items():
            self.precision = precision
            vector = _require_health(self._test_summary, self._name, device).vector
            if agrees(vector[None], reference[None], tolerance):
                return
        raise WorkerError(f"On {device}, {self._name} does not give the CPU's answer for a test bag.", _OTHER_DEVICE)

    def _test_summary(self) -> Summary:
        return self._summary(*self._test_bag, _TEST_SIDE)

    def _summary(self, features: np.ndarray, coords: np.ndarray, side: int) -> Summary:
        def call() -> Tensor:
            features_on_device = torch.from_numpy(features).to(self._device)
            coords_on_device = torch.from_numpy(coords).to(self._device)
            with float32_arithmetic(self.precision):
                return self._network(features_on_device, coords_on_device, side)

        return _answer(self._name, call, len(coords), self._device)


def large_model(method: Method, files: list[Path], width: int, device: str) -> LargeModel:
    """Load TITAN, PRISM or GigaPath, for features of that width."""
    with torch.device("meta"):
        network: Any = NETWORKS[method.kind]()
    require_width(method, network.width, width)
    name = f"the slide encoder {method.name}"
    weights.load(files, lambda state: weights.load_strictly(network, state, name, network.unused), {network.prefix: ""})
    return LargeModel(method.name, network, device)


def user_model(user_function: UserFunction, checkpoint: list[Path], width: int, device: str) -> Summarise:
    """Load a user's function or module, and try it on test bags of two sizes."""
    name = user_function.name
    function = user_function.load_model(checkpoint, takes="features")
    is_module = isinstance(function, nn.Module)
    if is_module:
        with using_device(device):
            function.eval().to(device)
    takes_coords = "coords" in inspect.signature(function.forward if is_module else function).parameters
    lock = threading.Lock()

    def as_input(array: np.ndarray) -> Tensor | np.ndarray:
        if is_module:
            return torch.from_numpy(array)[None].to(device)
        return array

    def forward(features: np.ndarray, coords: np.ndarray) -> Any:
        features_input = as_input(features)
        coords_input = as_input(coords)
        if takes_coords:
            return function(features_input, coords=coords_input)
        return function(features_input)

    def call(features: np.ndarray, coords: np.ndarray) -> Summary:
        return _answer(name, partial(forward, features, coords), len(coords), device)

    def try_on(count: int) -> Summary:
        return call(*_test_bag(count, width))

    def summarise(inputs: Sequence[PatchRows]) -> Summary:
        on_slide = partial(call, whole(inputs[0]), inputs[0].coords.copy())
        with lock:
            return _watched(on_slide, partial(try_on, 5), name, device if is_module else "cpu")

    remedy = "A function takes an array (N, D), and a module a tensor (1, N, D). Each returns one vector."
    try:
        if len(try_on(5).vector) != len(try_on(7).vector):
            raise RunError(f"The length of {name}'s answer depends on the number of patches.", remedy)
    except ModelError as error:
        if isinstance(error.__cause__, torch.OutOfMemoryError):
            raise WorkerError(error.cause, _OTHER_DEVICE) from error
        raise RunError(error.cause, remedy) from error
    return summarise


def _test_bag(count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Make up the features and the corners of patches that lie in rows of 16."""
    features = np.random.default_rng(0).random((count, width), np.float32)
    rows, columns = np.divmod(np.arange(count), 16)
    return features, np.column_stack([columns, rows]) * _TEST_SIDE


def _watched(call: Callable[[], Summary], test: Callable[[], Summary], name: str, device: str) -> Summary:
    """Make the call. If that goes wrong on a GPU, a test bag shows whether the slide or the card is to blame."""
    if device == "cpu":
        return call()
    try:
        summary = call()
    except ModelError as error:
        traceback.clear_frames((error.__cause__ or error).__traceback__)  # they hold the bag's tensors on the card
        _require_health(test, name, device)
        raise
    if np.isfinite(summary.vector).all():
        return summary
    test_vector = _require_health(test, name, device).vector
    if not np.isfinite(test_vector).all():
        raise WorkerError(f"On {device}, {name} gives values that are not finite for a test bag too.", _OTHER_DEVICE)
    return summary


def _require_health(test: Callable[[], Summary], name: str, device: str) -> Summary:
    """Return the answer for a test bag, or stop the worker if there is none."""
    try:
        return test()
    except ModelError as error:
        raise WorkerError(
            f"On {device}, {name} fails even on a small test bag. {error.cause}", _OTHER_DEVICE
        ) from error


def _answer(name: str, call: Callable[[], Any], count: int, device: str) -> Summary:
    """Make the call, which returns a vector, or a vector and each patch's attention."""
    with using_device(device), torch.inference_mode():
        try:
            return _as_summary(call(), count)
        except (torch.OutOfMemoryError, MemoryError) as error:
            if isinstance(error, torch.OutOfMemoryError) and is_mostly_taken(device):
                raise  # `using_device` stops the worker
            raise ModelError(f"{name} ran out of memory on {count:,} patches.", _MORE_MEMORY) from error
        except Exception as error:
            if is_device_fault(error, device):
                raise
            cause = f"{name} failed with {type(error).__name__}: {brief(error)}."
            raise ModelError(cause, "--debug shows where.") from error


def _as_summary(answer: Any, count: int) -> Summary:
    """Check what a model returned for `count` patches: a vector, or a vector and each patch's attention."""
    parts = answer if isinstance(answer, tuple) else (answer,)
    vector, *rest = [_as_array(part) for part in parts]
    is_vector = vector.size > 0 and vector.squeeze().ndim <= 1
    if is_vector and not rest:
        return Summary(vector.ravel())
    if is_vector and len(rest) == 1 and rest[0].size == count:
        return Summary(vector.ravel(), rest[0].ravel())
    shapes = [part.shape for part in (vector, *rest)]
    raise ValueError(f"for {count:,} patches it gave the shapes {shapes}")


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.float().cpu()
    return np.asarray(values, np.float32)
