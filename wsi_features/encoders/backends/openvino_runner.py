"""Running a network with OpenVINO on the CPU: a stream per core, and as a rule one patch at a time in each."""

import io
import logging
import math
import shutil
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wsi_features.base.pixels import stack
from wsi_features.encoders.backends.network import TOLERANCES, Network, agrees

# Importing OpenVINO sends a usage event, unless this package is absent; then it uses a silent stub.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino
from openvino.tools.ovc import convert_impl, telemetry_stub, telemetry_utils, utils
from openvino.tools.ovc.logger import get_logger_state, restore_logger_state

for _sender in (convert_impl, telemetry_utils, utils):  # in case the calling program imported OpenVINO before us
    _sender.tm = telemetry_stub

_TINY_PARAMETERS = 100_000  # with fewer, a call costs more than its arithmetic, so such a network takes batches
_TINY_BATCH = 8
_HINTS = {"fp32": "f32", "bf16": "bf16", "int8": "f32"}


def supports(precision: str) -> bool:
    """Whether OpenVINO can compute at that precision on this CPU."""
    capabilities = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return precision in _HINTS and precision.upper() in capabilities


def compile_file(path: Path, threads: int) -> Any:
    """Compile a model file for the CPU, in fp32."""
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    return openvino.Core().compile_model(str(path), "CPU", settings)


class Disagreement(Exception):
    """A converted model does not give PyTorch's values."""


class OpenVinoRunner:
    """A compiled model for one input shape. Each of its threads takes a share of every batch."""

    def __init__(self, model: Any, precision: str, threads: int) -> None:
        settings = {
            "INFERENCE_PRECISION_HINT": _HINTS[precision],  # left alone, it picks bf16 where the CPU has it
            "NUM_STREAMS": threads,
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # several workers would pin themselves to the same cores
        }
        self._compiled = openvino.Core().compile_model(model, "CPU", settings)
        self._threads = threads
        self._local = threading.local()
        self._pool = ThreadPoolExecutor(threads, "openvino")
        # The bindings set themselves up on first use, and deadlock if two threads get there together.
        patch_shape = list(model.input(0).shape)[1:]
        self._infer([np.zeros(patch_shape, np.uint8)])

    def submit(self, patches: Sequence[np.ndarray]) -> Callable[[], np.ndarray]:
        size = math.ceil(len(patches) / self._threads)
        shares = [
            self._pool.submit(self._infer, patches[start : start + size]) for start in range(0, len(patches), size)
        ]

        def collect() -> np.ndarray:
            blocks: list[np.ndarray] = []
            for share in shares:
                blocks += share.result()
            return np.concatenate(blocks)

        return collect

    def embed(self, patches: Sequence[np.ndarray]) -> np.ndarray:
        """Submit the patches, and wait for their features."""
        collect = self.submit(patches)
        return collect()

    def _infer(self, patches: Sequence[np.ndarray]) -> list[np.ndarray]:
        # Through the request's own buffers: OpenVINO's Python conveniences hold the GIL several times as long.
        if not hasattr(self._local, "request"):
            self._local.request = self._compiled.create_infer_request()
        request = self._local.request
        buffer = request.get_input_tensor().data
        blocks = []
        for start in range(0, len(patches), len(buffer)):
            batch = patches[start : start + len(buffer)]
            stack(batch, buffer[: len(batch)])
            request.infer(share_outputs=True)
            blocks.append(request.get_output_tensor().data[: len(batch)].copy())
        return blocks


def checked_runner(
    model: Any, reference: np.ndarray, probe: np.ndarray, precision: str, threads: int
) -> OpenVinoRunner:
    """Compile the model, and check its values.

    Raises Disagreement unless the model gives PyTorch's `reference` for the probe, on this very CPU.
    """
    runner = OpenVinoRunner(model, precision, threads)
    if not agrees(runner.embed(list(probe)), reference, TOLERANCES[precision]):
        raise Disagreement("its output differs from PyTorch's")
    return runner


def convert(network: Network, probe: np.ndarray, *, singly: bool = False) -> Any:
    """Convert a network for the probe's shape. It takes one patch at a time, unless it is tiny and not `singly`."""
    is_tiny = not singly and sum(weight.numel() for weight in network.parameters()) < _TINY_PARAMETERS
    batch_size = _TINY_BATCH if is_tiny else 1
    example = torch.from_numpy(probe[:1].repeat(batch_size, axis=0))
    # By export, not tracing: a trace would silently freeze a branch that depends on the pixels.
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        model = openvino.convert_model(torch.export.export(network, (example,)))
    model.reshape(list(example.shape))
    return model


def load(folder: Path) -> tuple[Any, np.ndarray]:
    """Read a cached model, and PyTorch's answer for the probe."""
    model = openvino.Core().read_model(folder / "model.xml")
    return model, np.load(folder / "reference.npy")


def save(folder: Path, model: Any, reference: np.ndarray) -> None:
    # A cache that is full or read-only only costs time.
    with suppress(OSError, RuntimeError):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as staging:
            fresh = Path(staging, "model")
            fresh.mkdir()
            openvino.save_model(model, fresh / "model.xml", compress_to_fp16=False)
            np.save(fresh / "reference.npy", reference)
            shutil.rmtree(folder, ignore_errors=True)
            fresh.rename(folder)


@contextmanager
def hushed() -> Iterator[None]:
    """Silence logs and printing.

    A failed export logs pages of graph, and NNCF draws progress bars. We report both outcomes ourselves.
    """
    disabled = logging.root.manager.disable
    root_logger = get_logger_state()
    logging.disable()
    try:
        with redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
        # OpenVINO does this only after a success, and its own settings would hide every later warning.
        restore_logger_state(root_logger)
