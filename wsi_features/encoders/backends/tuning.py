"""Choosing a PyTorch runner's speed settings. Each is kept only if it gives the CPU's values."""

import logging
import math

import numpy as np

from wsi_features.base.errors import RunError, brief
from wsi_features.encoders.backends.arithmetic import float32_arithmetic
from wsi_features.encoders.backends.compiling import CompiledNetwork, compiler_at_work
from wsi_features.encoders.backends.folding import folded
from wsi_features.encoders.backends.network import TOLERANCES, Network, agrees, answer_probe
from wsi_features.encoders.backends.pytorch_runner import PyTorchRunner

_log = logging.getLogger(__name__)
_FIRST_TIMED_BATCH = 32
_COMPARED_BATCH = 128
_WORTHWHILE_GAIN = 1.03
_CHECKED_ROWS = [1, 0, 1]  # not the probe's order, so that a copy that only repeats the model's last answer fails


class NotCompiled(Exception):
    """The model goes on uncompiled, for the reason given."""


def try_channels_last(network: Network, probe: np.ndarray, reference: np.ndarray) -> None:
    """Lay the network out channels-last, unless that breaks it, as it does a model that calls `view`."""
    network.lay_out(channels_last=True)
    if not _agrees_on_cpu(network, probe, reference):
        network.lay_out(channels_last=False)


def try_folding(network: Network, probe: np.ndarray, reference: np.ndarray) -> Network | None:
    """Return a copy with its batch norms folded, if there is one that gives the same values on the CPU."""
    try:
        # Tracing patches nn.Module for all threads. This lock keeps our other models from running meanwhile.
        with float32_arithmetic("fp32"):
            candidate = folded(network)
    except Exception:  # noqa: BLE001  copying and tracing run the model's own code
        _log.debug("batch norm cannot be folded", exc_info=True)
        return None
    if candidate is not None and _agrees_on_cpu(candidate, probe[_CHECKED_ROWS], reference[_CHECKED_ROWS]):
        return candidate
    return None


def _agrees_on_cpu(network: Network, probe: np.ndarray, reference: np.ndarray) -> bool:
    try:
        with float32_arithmetic("fp32"):
            answer = answer_probe(network, probe, "", tokens=reference.ndim == 3)
    except RunError:
        return False
    return agrees(answer, reference, TOLERANCES["fp32"])


class Tuner:
    """Trials of speed settings on a runner's device. `reference` is the CPU's fp32 answer for `probe`."""

    def __init__(self, runner: PyTorchRunner, probe: np.ndarray, reference: np.ndarray) -> None:
        self._runner = runner
        self._probe = probe
        self._reference = reference

    def rate(self) -> float:
        """Measure the items a second in full batches, which is 0 if they do not fit into memory."""
        return self._runner.rate(self._probe, self._runner.batch_size)

    def choose_layout(self) -> None:
        """Time both layouts, since channels-last is usually faster on tensor cores and slower without them."""
        self._lay_out(channels_last=False)
        channels_first_rate = self._compared_rate()
        self._lay_out(channels_last=True)
        channels_last_rate = self._compared_rate()
        if channels_last_rate <= channels_first_rate:
            self._lay_out(channels_last=False)

    def choose_folding(self, candidate: Network, forced: bool) -> None:
        """Use the folded network if it keeps the values at the run's precision and, unless forced, is faster."""
        plain = self._runner.network
        plain_rate = 0 if forced else self._compared_rate()
        candidate.lay_out(channels_last=plain.channels_last)
        self._runner.load(candidate)
        is_kept = self._agrees(_CHECKED_ROWS) and (forced or self._compared_rate() > plain_rate)
        if not is_kept:
            self._runner.load(plain)

    def choose_batch_size(self) -> None:
        """Double the batch for as long as that pays, up to the size that was given."""
        largest = self._runner.batch_size
        best = min(_FIRST_TIMED_BATCH, largest)
        best_rate = self._runner.rate(self._probe, best)
        while 2 * best <= largest:
            rate = self._runner.rate(self._probe, 2 * best)
            if rate < _WORTHWHILE_GAIN * best_rate:
                break
            best = 2 * best
            best_rate = rate
        self._runner.set_batch_size(best)

    def compile(self, *, cuda_graphs: bool, forced: bool) -> float:
        """Compile for the batch size and the probe's shape, and return how many times as fast that is.

        If it fails, changes the values or, unless forced, is no faster, stay as before and raise NotCompiled.
        """
        if len(self._runner.replicas) > 1:
            raise NotCompiled("it runs on several devices")
        plain_rate = self.rate()
        if not plain_rate or self._runner.is_short_of_memory:
            raise NotCompiled("memory is short")
        try:
            # The compiler traces too, so the lock is held throughout.
            with compiler_at_work(), float32_arithmetic(self._runner.precision):
                return self._compile(plain_rate, cuda_graphs, forced)
        except Exception as error:  # noqa: BLE001  the compiler's errors have no common base
            _log.debug("torch.compile is not used", exc_info=True)
            reason = brief(error)[:100]
        self._runner.drop_compiled()  # outside the handler, whose traceback holds the graph
        raise NotCompiled(reason)

    def _compile(self, plain_rate: float, cuda_graphs: bool, forced: bool) -> float:
        (replica,) = self._runner.replicas
        batch_size = self._runner.batch_size
        compiled = CompiledNetwork(self._runner.network, (batch_size, *self._probe.shape[1:]), cuda_graphs)
        replica.compiled = compiled
        full = [index % len(self._probe) for index in range(batch_size)]
        # With CUDA graphs, the first call warms up, the second records, and the others replay, here on other inputs.
        # The padded batches also show up a model whose rows depend on one another.
        for rows in (full, full, [1], [0]):
            if not self._agrees(rows):
                raise NotCompiled("it changed the values")
            compiled.stop_compiling()
        gain = self.rate() / plain_rate
        if not gain or replica.compiled is None:
            raise NotCompiled("memory is short")
        if gain < _WORTHWHILE_GAIN and not forced:
            raise NotCompiled("it is no faster")
        # A padded batch takes as long as `batch_size / gain` items do uncompiled.
        compiled.fewest_items = min(batch_size, math.ceil(batch_size / gain))
        return gain

    def _lay_out(self, channels_last: bool) -> None:
        network = self._runner.network
        network.lay_out(channels_last=channels_last)
        self._runner.load(network)

    def _compared_rate(self) -> float:
        return self._runner.rate(self._probe, min(self._runner.batch_size, _COMPARED_BATCH))

    def _agrees(self, rows: list[int]) -> bool:
        precision = self._runner.precision
        answer = self._runner.answer(self._probe[rows], precision)
        return agrees(answer, self._reference[rows], TOLERANCES[precision])
