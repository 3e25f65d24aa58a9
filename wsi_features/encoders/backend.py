"""Choosing the fastest way to run an encoder that still gives its values."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from wsi_features.encoders.cache import cache_folder
from wsi_features.encoders.eager import EagerRunner
from wsi_features.encoders.encoder import Blueprint
from wsi_features.encoders.network import TOLERANCES, Network, agrees, answer_probe
from wsi_features.encoders.preprocessing import Preprocessing, Shape
from wsi_features.errors import RunError, WorkerError, brief
from wsi_features.store.files import digest

_CACHE_EDITION = 1  # raise it when a change here or in a loader alters a built model
_COMPILED_SHAPES = 3  # with more, converting for each costs more than it saves
_BUILDERS = ("openvino", "torch", "timm", "transformers")


class Runner(Protocol):
    def submit(self, patches: Sequence[np.ndarray]) -> Callable[[], np.ndarray]:
        """Start on prepared items. The function returned waits for their features."""


@dataclass(frozen=True)
class Hardware:
    devices: Sequence[str]
    threads: int
    batch_size: int
    openvino: bool = True
    torch_compile: bool = False


class Backend:
    """An encoder, ready to run. A compiled model takes one input shape, so each shape gets its own runner."""

    def __init__(
        self, blueprint: Blueprint[Any], precision: str, hardware: Hardware, say: Callable[[str], None]
    ) -> None:
        self._blueprint = blueprint
        self._precision = precision
        self._hardware = hardware
        self._say = say
        self._runners: dict[Shape, Runner] = {}
        self._eager: EagerRunner | None = None
        self._runner(blueprint.usual_shape)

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
                and isinstance(self._blueprint.preprocessing, Preprocessing)  # a copy of T5-XXL would take 19 GB
                and len(self._runners) < _COMPILED_SHAPES
            )
            runner = (compiles and self._compiled_runner(shape)) or self._eager_runner(shape)
            self._runners[shape] = runner
            engine = "PyTorch" if self._eager else "OpenVINO"
            self._say(f"{self._blueprint.name}: {engine} on {', '.join(self._hardware.devices)}, {self._precision}")
        return self._runners[shape]

    def _network(self, probe: np.ndarray) -> tuple[Network, np.ndarray]:
        network = Network(self._blueprint.build(), self._blueprint.preprocessing)
        return network, answer_probe(network, probe, self._blueprint.name, self._blueprint.pooling == "tokens")

    def _eager_runner(self, shape: Shape) -> Runner:
        torch.set_num_threads(self._hardware.threads)
        probe = self._blueprint.preprocessing.probe(shape)
        network, reference = self._network(probe)
        if network.takes_pictures and not _try_memory_format(network, torch.channels_last, probe, reference):
            _try_memory_format(network, torch.contiguous_format, probe, reference)
        self._eager = EagerRunner(network, self._hardware.devices, self._precision, self._hardware.batch_size)
        if self._hardware.torch_compile:
            try:
                self._eager.compile(probe, reference, TOLERANCES[self._precision])
            except Exception as error:  # noqa: BLE001  the compiler's errors have no common base
                self._say(f"{self._blueprint.name} runs without --compile, which failed ({brief(error)[:100]})")
        return self._eager

    def _compiled_runner(self, shape: Shape) -> Runner | None:
        from wsi_features.encoders import compiled

        if not compiled.supports(self._precision):
            return None
        cached, probe = self._cache_entry(shape), self._blueprint.preprocessing.probe(shape)
        if cached:
            with suppress(OSError, RuntimeError, ValueError, EOFError, compiled.Disagreement):  # absent or damaged
                return compiled.checked_runner(*compiled.load(cached), probe, self._precision, self._hardware.threads)
        network, reference = self._network(probe)
        try:
            with compiled.hushed():
                model = compiled.convert(network, probe)
            runner = compiled.checked_runner(model, reference, probe, self._precision, self._hardware.threads)
        except Exception as error:  # noqa: BLE001  exporting runs the model's own code
            self._say(f"{self._blueprint.name} does not convert to OpenVINO ({brief(error)[:100]})")
            return None
        if cached:
            compiled.save(cached, model, reference)
        return runner

    def _cache_entry(self, shape: Shape) -> Path | None:
        """None for a user's own code, since no key can tell when that has changed."""
        blueprint = self._blueprint
        if blueprint.probe is not None:
            return None
        key = [blueprint.identity, blueprint.pooling, blueprint.preprocessing.settings(), shape, _CACHE_EDITION]
        return cache_folder() / "openvino" / f"{blueprint.name}-{digest([key, *map(version, _BUILDERS)])[:16]}"


def quantised_runner(path: Path, name: str, threads: int, say: Callable[[str], None]) -> Runner:
    from wsi_features.encoders import compiled, quantised

    stored = quantised.read(path)
    runner = compiled.CompiledRunner(stored.model, "int8", threads)
    if not agrees(runner.submit(list(stored.patches))(), stored.features, TOLERANCES["int8"]):
        raise WorkerError(
            f"This CPU computes other int8 values for {name} than the first did.", "Use nodes of one kind."
        )
    say(f"{name}: OpenVINO on cpu, int8; {stored.describe()}")
    return runner


def _try_memory_format(network: Network, layout: torch.memory_format, probe: np.ndarray, reference: np.ndarray) -> bool:
    """Channels-last makes convolutions faster, but breaks a model that calls `view` on them."""
    network.to(memory_format=layout)
    network.channels_last = layout == torch.channels_last
    try:
        return agrees(answer_probe(network, probe, "", reference.ndim == 3), reference, TOLERANCES["fp32"])
    except RunError:
        return False
