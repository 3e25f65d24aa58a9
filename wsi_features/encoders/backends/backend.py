"""Choosing the fastest way to run an encoder that still gives its values."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from wsi_features.encoders.backends.device_resize import DeviceResize
from wsi_features.encoders.backends.network import TOLERANCES, Network, agrees, answer_probe
from wsi_features.encoders.backends.proof import prove
from wsi_features.encoders.backends.pytorch_runner import PyTorchRunner
from wsi_features.encoders.catalogue.cache import cache_folder
from wsi_features.encoders.encoder import EncoderSpec
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.errors import RunError, WorkerError, brief
from wsi_features.pixels import Shape
from wsi_features.store.identity import digest

_CACHE_EDITION = 1  # raise it when a change here or in a loader alters a built model
_COMPILED_SHAPES = 3  # with more, converting for each costs more than it saves
_BUILDERS = ("openvino", "torch", "timm", "transformers")


class Runner(Protocol):
    def submit(self, patches: Sequence[np.ndarray]) -> Callable[[], np.ndarray]:
        """Start on prepared items. The function returned waits for their features."""


@dataclass(frozen=True)
class Hardware:
    """Where an encoder runs, and how.

    A speed setting that is None is chosen by timing. One that is True is used if it keeps the values.
    """

    devices: Sequence[str]
    threads: int
    batch_size: int
    openvino: bool = True
    torch_compile: bool | None = None  # None also waits until the work repays it
    chooses_batch_size: bool = False  # by timing, with `batch_size` as the largest
    resizes: bool = False  # patches come as `Unresized` leaves them
    folds_batch_norm: bool | None = None
    channels_last: bool | None = None
    cuda_graphs: bool = True  # for a compiled model


class Backend:
    """An encoder, ready to run. A compiled model takes one input shape, so each shape gets its own runner."""

    def __init__(
        self,
        spec: EncoderSpec[Any],
        precision: str,
        hardware: Hardware,
        say: Callable[[str], None],
        warn: Callable[[str], None] | None = None,
    ) -> None:
        self._spec = spec
        self._precision = "fp32" if (precision, hardware.devices[0]) == ("tf32", "cpu") else precision
        self._hardware = hardware
        self._say = say
        self._warn = warn or say
        self._runners: dict[Shape, Runner] = {}
        self._proof = ""
        self._eager: PyTorchRunner | None = None
        self._runner(spec.usual_shape)

    def submit(self, patches: Sequence[np.ndarray]) -> Callable[[], np.ndarray]:
        runs = [self._runner(shape[:2]).submit(list(run)) for shape, run in groupby(patches, lambda item: item.shape)]
        return runs[0] if len(runs) == 1 else lambda: np.concatenate([collect() for collect in runs])

    def _runner(self, shape: Shape) -> Runner:
        if self._eager:
            return self._eager
        if shape not in self._runners:
            compiles = (
                self._hardware.openvino
                and self._hardware.devices[0] == "cpu"
                and isinstance(self._spec.preprocessing, Preprocessing)  # a copy of T5-XXL would take 19 GB
                and len(self._runners) < _COMPILED_SHAPES
            )
            runner = (compiles and self._openvino_runner(shape)) or self._eager_runner(shape)
            self._runners[shape] = runner
            engine = "PyTorch" if self._eager else "OpenVINO"
            self._say(
                f"{self._spec.name}: {engine} on {', '.join(self._hardware.devices)}, {self._precision}{self._proof}"
            )
        return self._runners[shape]

    def _network(self, probe: np.ndarray) -> tuple[Network, np.ndarray]:
        network = Network(self._spec.build(), self._spec.preprocessing)
        return network, answer_probe(network, probe, self._spec.name, self._spec.pooling == "tokens")

    def _eager_runner(self, shape: Shape) -> Runner:
        torch.set_num_threads(self._hardware.threads)
        probe = self._spec.preprocessing.probe(shape)
        network, reference = self._network(probe)
        if network.takes_pictures:
            _try_channels_last(network, probe, reference)
        hardware = self._hardware
        on_gpu = hardware.devices[0] != "cpu"
        runner = PyTorchRunner(network, hardware.devices, self._precision, hardware.batch_size, self._warn)
        if on_gpu:
            self._prove(runner, probe, reference)
        if on_gpu and network.channels_last:
            runner.choose_layout(probe)
        if hardware.torch_compile:
            try:
                runner.compile(probe, reference, TOLERANCES[self._precision])
            except Exception as error:  # noqa: BLE001  the compiler's errors have no common base
                self._say(f"{self._spec.name} runs without --compile, which failed ({brief(error)[:100]})")
        if on_gpu and network.takes_pictures and hardware.chooses_batch_size:
            runner.choose_batch_size(probe)
        if on_gpu:
            distance = self._prove(runner, probe, reference)
            self._proof = f", batches of {runner.batch_size}; {distance:.2%} from the CPU's fp32 on the test input"
        if hardware.resizes:
            runner.resize = DeviceResize(self._spec.preprocessing, torch.device(hardware.devices[0]), self._warn)
        self._eager = runner
        return runner

    def _prove(self, runner: PyTorchRunner, probe: np.ndarray, reference: np.ndarray) -> float:
        devices = self._hardware.devices
        rows = np.arange(len(probe) * len(devices)) % len(probe)  # each card of a DataParallel gets the probe
        answer = partial(runner.answer, probe[rows])
        return prove(answer, reference[rows], self._precision, self._spec.name, ", ".join(devices))

    def _openvino_runner(self, shape: Shape) -> Runner | None:
        from wsi_features.encoders.backends import openvino_runner

        if not openvino_runner.supports(self._precision):
            return None
        cached, probe = self._cache_entry(shape), self._spec.preprocessing.probe(shape)
        if cached:
            with suppress(
                OSError, RuntimeError, ValueError, EOFError, openvino_runner.Disagreement
            ):  # absent or damaged
                return openvino_runner.checked_runner(
                    *openvino_runner.load(cached), probe, self._precision, self._hardware.threads
                )
        network, reference = self._network(probe)
        try:
            with openvino_runner.hushed():
                model = openvino_runner.convert(network, probe)
            runner = openvino_runner.checked_runner(model, reference, probe, self._precision, self._hardware.threads)
        except Exception as error:  # noqa: BLE001  exporting runs the model's own code
            self._say(f"{self._spec.name} does not convert to OpenVINO ({brief(error)[:100]})")
            return None
        if cached:
            openvino_runner.save(cached, model, reference)
        return runner

    def _cache_entry(self, shape: Shape) -> Path | None:
        """Return the converted model's place in the cache, or None for a user's code, whose changes no key can show."""
        spec = self._spec
        if spec.probe is not None:
            return None
        key = [spec.identity, spec.pooling, spec.preprocessing.settings(), shape, _CACHE_EDITION]
        return cache_folder() / "openvino" / f"{spec.name}-{digest([key, *map(version, _BUILDERS)])[:16]}"


def quantised_runner(path: Path, name: str, threads: int, say: Callable[[str], None]) -> Runner:
    from wsi_features.encoders.backends import int8, openvino_runner

    stored = int8.read(path)
    runner = openvino_runner.OpenVinoRunner(stored.model, "int8", threads)
    if not agrees(runner.submit(list(stored.patches))(), stored.features, TOLERANCES["int8"]):
        raise WorkerError(
            f"This CPU computes other int8 values for {name} than the first did.", "Use nodes of one kind."
        )
    say(f"{name}: OpenVINO on cpu, int8; {stored.describe()}")
    return runner


def _try_channels_last(network: Network, probe: np.ndarray, reference: np.ndarray) -> None:
    # It makes convolutions faster, but breaks a model that calls `view` on them.
    network.lay_out(channels_last=True)
    with suppress(RunError):
        if agrees(answer_probe(network, probe, "", reference.ndim == 3), reference, TOLERANCES["fp32"]):
            return
    network.lay_out(channels_last=False)
