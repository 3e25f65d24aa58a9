"""Running a network with OpenVINO on the CPU: a stream per core, and as a rule one patch at a time in each."""

import io
import logging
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

_TINY_PARAMETERS, _TINY_BATCH = 100_000, 8  # for such a network, a call costs more than its arithmetic
_HINTS = {"fp32": "f32", "bf16": "bf16", "int8": "f32"}


def supports(precision: str) -> bool:
    capabilities = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return precision in _HINTS and precision.upper() in capabilities


def compile_file(path: Path, threads: int) -> Any:
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    return openvino.Core().compile_model(str(path), "CPU", settings)


class Disagreement(Exception):
    pass


class OpenVinoRunner:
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
        self._infer([np.zeros(list(model.input(0).shape)[1:], np.uint8)])

    def submit(self, patches: Sequence[np.ndarray]) -> Callable[[], np.ndarray]:
        size = -(-len(patches) // self._threads)
        shares = [
            self._pool.submit(self._infer, patches[start : start + size]) for start in range(0, len(patches), size)
        ]
        return lambda: np.concatenate([row for share in shares for row in share.result()])

    def _infer(self, patches: Sequence[np.ndarray]) -> list[np.ndarray]:
        # Through the request's own buffers: OpenVINO's Python conveniences hold the GIL several times as long.
        if not hasattr(self._local, "request"):
            self._local.request = self._compiled.create_infer_request()
        request, rows = self._local.request, []
        buffer = request.get_input_tensor().data
        for start in range(0, len(patches), len(buffer)):
            some = patches[start : start + len(buffer)]
            stack(some, buffer[: len(some)])
            request.infer(share_outputs=True)
            rows.append(request.get_output_tensor().data[: len(some)].copy())
        return rows


def checked_runner(
    model: Any, reference: np.ndarray, probe: np.ndarray, precision: str, threads: int
) -> OpenVinoRunner:
    """Compile the model.

    Raises Disagreement unless the model gives PyTorch's `reference` for the probe, on this very CPU.
    """
    runner = OpenVinoRunner(model, precision, threads)
    if not agrees(runner.submit(list(probe))(), reference, TOLERANCES[precision]):
        raise Disagreement("its output differs from PyTorch's")
    return runner


def convert(network: Network, probe: np.ndarray, *, singly: bool = False) -> Any:
    # By export, not tracing: a trace would silently freeze a branch that depends on the pixels.
    is_tiny = not singly and sum(item.numel() for item in network.parameters()) < _TINY_PARAMETERS
    example = torch.from_numpy(probe[:1].repeat(_TINY_BATCH if is_tiny else 1, axis=0))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        model = openvino.convert_model(torch.export.export(network, (example,)))
    model.reshape(list(example.shape))
    return model


def load(folder: Path) -> tuple[Any, np.ndarray]:
    return openvino.Core().read_model(folder / "model.xml"), np.load(folder / "reference.npy")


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
    """A failed export logs pages of graph, and NNCF draws progress bars. We report both outcomes ourselves."""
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
