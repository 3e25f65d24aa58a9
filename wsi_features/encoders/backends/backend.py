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

from wsi_features.base.errors import WorkerError, brief
from wsi_features.base.pixels import Shape
from wsi_features.encoders.backends.arithmetic import float32_arithmetic
from wsi_features.encoders.backends.device_resize import DeviceResize
from wsi_features.encoders.backends.folding import has_batch_norm
from wsi_features.encoders.backends.late_compile import LateCompile, repaying_items
from wsi_features.encoders.backends.network import TOLERANCES, Network, agrees, answer_probe
from wsi_features.encoders.backends.proof import prove
from wsi_features.encoders.backends.pytorch_runner import PyTorchRunner
from wsi_features.encoders.backends.tuning import NotCompiled, Tuner, try_channels_last, try_folding
from wsi_features.encoders.catalogue.cache import cache_folder
from wsi_features.encoders.encoder import EncoderSpec
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.store.identity import digest

_CACHE_EDITION = 2  # raise it when a change here or in a loader alters a built model
_MOST_OPENVINO_SHAPES = 3  # with more, converting for each costs more than it saves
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

    @property
    def compiles_late(self) -> bool:
        """Whether to compile once the work repays it. PyTorch's compiler for Apple's GPUs is still a prototype."""
        return self.torch_compile is None and len(self.devices) == 1 and self.devices[0] not in ("cpu", "mps")


class Backend:
    """An encoder, ready to run. An OpenVINO model takes one input shape, so each shape gets its own runner."""

    def __init__(
        self,
        spec: EncoderSpec[Any],
        precision: str,
        hardware: Hardware,
        say: Callable[[str], None],
        warn: Callable[[str], None] | None = None,
    ) -> None:
        self._spec = spec
        self._precision = precision
        if precision == "tf32" and hardware.devices[0] == "cpu":
            self._precision = "fp32"
        self._hardware = hardware
        self._say = say
        self._warn = warn or say
        self._runners: dict[Shape, Runner] = {}
        self._details = ""
        self._eager: Runner | None = None  # PyTorch's runner, which takes every shape once it exists
        self._runner(spec.usual_shape)

    def submit(self, patches: Sequence[np.ndarray]) -> Callable[[], np.ndarray]:
        started = []
        for shape, same_shape in groupby(patches, lambda patch: patch.shape):
            runner = self._runner(shape[:2])
            started.append(runner.submit(list(same_shape)))
        if len(started) == 1:
            return started[0]
        return lambda: np.concatenate([collect() for collect in started])

    def _runner(self, shape: Shape) -> Runner:
        if self._eager:
            return self._eager
        if shape not in self._runners:
            self._runners[shape] = self._new_runner(shape)
            self._announce_runner()
        return self._runners[shape]

    def _new_runner(self, shape: Shape) -> Runner:
        tries_openvino = (
            self._hardware.openvino
            and self._hardware.devices[0] == "cpu"
            and isinstance(self._spec.preprocessing, Preprocessing)  # a copy of T5-XXL would take 19 GB
            and len(self._runners) < _MOST_OPENVINO_SHAPES
        )
        if tries_openvino:
            runner = self._openvino_runner(shape)
            if runner is not None:
                return runner
        return self._eager_runner(shape)

    def _announce_runner(self) -> None:
        if self._hardware.torch_compile and not self._eager:
            self._say("--compile has no effect, since OpenVINO runs the model. Add --backend eager to use it.")
        engine = "PyTorch" if self._eager else "OpenVINO"
        devices = ", ".join(self._hardware.devices)
        self._say(f"{self._spec.name}: {engine} on {devices}, {self._precision}{self._details}")

    def _network(self, probe: np.ndarray) -> tuple[Network, np.ndarray]:
        """Build the network, and compute its fp32 answer for the probe on the CPU."""
        network = Network(self._spec.build(), self._spec.preprocessing)
        with float32_arithmetic("fp32"):
            return network, answer_probe(network, probe, self._spec.name, self._spec.pooling == "tokens")

    def _eager_runner(self, shape: Shape) -> Runner:
        """Make PyTorch's runner, with the speed settings that keep the values and pay on this device."""
        hardware = self._hardware
        on_gpu = hardware.devices[0] != "cpu"
        torch.set_num_threads(hardware.threads)
        probe = self._spec.preprocessing.probe(shape)
        network, reference = self._network(probe)
        if network.takes_pictures and hardware.channels_last is not False:
            try_channels_last(network, probe, reference)
        tries_folding = on_gpu if hardware.folds_batch_norm is None else hardware.folds_batch_norm
        folded = try_folding(network, probe, reference) if tries_folding else None

        runner = PyTorchRunner(network, hardware.devices, self._precision, hardware.batch_size, self._warn)
        tuner = Tuner(runner, probe, reference)
        if on_gpu:
            self._prove(runner, probe, reference)
        if on_gpu and network.channels_last and hardware.channels_last is None:
            tuner.choose_layout()
        if folded is not None:
            tuner.choose_folding(folded, forced=bool(hardware.folds_batch_norm))
        if on_gpu and network.takes_pictures and hardware.chooses_batch_size:
            tuner.choose_batch_size()
        if hardware.torch_compile:
            self._compile_at_once(tuner)

        self._details = "".join(f", {setting}" for setting in self._settings(runner, runner.network is folded))
        if on_gpu:
            distance = self._prove(runner, probe, reference)
            self._details += f", batches of {runner.batch_size}; {distance:.2%} from the CPU's fp32 on the test input"
        if hardware.resizes:
            for replica in runner.replicas:
                replica.resize = DeviceResize(self._spec.preprocessing, replica.device, self._warn)
        self._eager = runner
        if hardware.compiles_late:
            items = repaying_items(tuner.rate(), has_batch_norm(network))
            compile_now = partial(_compile_late, tuner, hardware.cuda_graphs, self._spec.name, self._say)
            compiled_shape = None if hardware.resizes else shape  # the device resizes every patch to one shape
            self._eager = LateCompile(runner, items, compiled_shape, compile_now)
        return self._eager

    def _compile_at_once(self, tuner: Tuner) -> None:
        try:
            tuner.compile(cuda_graphs=self._hardware.cuda_graphs, forced=True)
        except NotCompiled as reason:
            self._say(f"{self._spec.name} runs without --compile, which failed ({reason})")

    def _settings(self, runner: PyTorchRunner, is_folded: bool) -> list[str]:
        """Name the speed settings that are in use."""
        settings = []
        first = runner.replicas[0]
        if runner.network.takes_pictures and self._hardware.devices[0] != "cpu":
            settings.append("channels last" if runner.network.channels_last else "channels first")
        if is_folded:
            settings.append("batch norm folded")
        if first.compiled:
            has_graphs = self._hardware.cuda_graphs and first.device.type == "cuda"
            settings.append("compiled with CUDA graphs" if has_graphs else "compiled")
        return settings

    def _prove(self, runner: PyTorchRunner, probe: np.ndarray, reference: np.ndarray) -> float:
        devices = self._hardware.devices
        # Each card gets the probe, backwards, so that a replica that only repeats the CPU's last answer fails.
        rows = np.tile(np.arange(len(probe))[::-1], len(devices))
        answer = partial(runner.answer, probe[rows])
        return prove(answer, reference[rows], self._precision, self._spec.name, ", ".join(devices))

    def _openvino_runner(self, shape: Shape) -> Runner | None:
        """Make OpenVINO's runner, from the cache if it can. Return None if OpenVINO cannot run the model here."""
        from wsi_features.encoders.backends import openvino_runner

        if not openvino_runner.supports(self._precision):
            return None
        cached = self._cache_entry(shape)
        probe = self._spec.preprocessing.probe(shape)
        if cached:
            absent_or_damaged = (OSError, RuntimeError, ValueError, EOFError, openvino_runner.Disagreement)
            with suppress(*absent_or_damaged):
                model, reference = openvino_runner.load(cached)
                return openvino_runner.checked_runner(model, reference, probe, self._precision, self._hardware.threads)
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
        versions = [version(package) for package in _BUILDERS]
        short_digest = digest([key, *versions])[:16]
        return cache_folder() / "openvino" / f"{spec.name}-{short_digest}"


def quantised_runner(path: Path, name: str, threads: int, say: Callable[[str], None]) -> Runner:
    """Load a stored int8 model, and check that this CPU gives the values of the one that made it."""
    from wsi_features.encoders.backends import int8, openvino_runner

    stored = int8.read(path)
    runner = openvino_runner.OpenVinoRunner(stored.model, "int8", threads)
    if not agrees(runner.embed(list(stored.patches)), stored.features, TOLERANCES["int8"]):
        raise WorkerError(
            f"This CPU computes other int8 values for {name} than the first did.", "Use nodes of one kind."
        )
    say(f"{name}: OpenVINO on cpu, int8; {stored.describe()}")
    return runner


def _compile_late(tuner: Tuner, cuda_graphs: bool, name: str, say: Callable[[str], None]) -> None:
    say(f"{name}: the run is long enough to try torch.compile, which pauses it for a minute or so")
    try:
        gain = tuner.compile(cuda_graphs=cuda_graphs, forced=False)
    except NotCompiled as reason:
        say(f"{name}: goes on uncompiled ({reason})")
    else:
        say(f"{name}: compiled, and {gain:.2f} times as fast")
