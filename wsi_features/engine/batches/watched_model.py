"""Telling an item that a model cannot take from a model or a device that has broken."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from wsi_features.base.errors import RunError, WorkerError, brief
from wsi_features.encoders.backends.devices import DEVICE_FAULT
from wsi_features.engine.batches.items import EncoderOutput

if TYPE_CHECKING:
    from wsi_features.encoders.backends.backend import Runner

_log = logging.getLogger(__name__)
T = TypeVar("T")


class BatchRows(NamedTuple):
    """A model's answer for a batch: its rows, and a fault for each input that it could not embed.

    `rows` leaves out the inputs in `faults`, which has a cause and a remedy for each, by its index.
    """

    rows: np.ndarray
    faults: dict[int, tuple[str, str]]


class WatchedModel:
    """A runner whose rows are checked, and converted to the stored type.

    After a fault, it runs inputs that are known to be good to see who is to blame.
    """

    def __init__(self, runner: Runner, output: EncoderOutput) -> None:
        self._runner = runner
        self._output = output
        self._lock = threading.Lock()
        self._known_good: Sequence[np.ndarray] = ()

    def submit(self, inputs: Sequence[np.ndarray]) -> Callable[[], BatchRows]:
        """Start on a batch. The function returned waits for its rows."""
        wait = self._start(inputs)
        return lambda: self._answer(inputs, wait())

    def _start(self, inputs: Sequence[np.ndarray]) -> Callable[[], np.ndarray | Exception]:
        with self._lock:
            started = self._caught(lambda: self._runner.submit(inputs))

        def wait() -> np.ndarray | Exception:
            if isinstance(started, Exception):
                return started
            return self._caught(started)

        return wait

    def _run(self, inputs: Sequence[np.ndarray]) -> np.ndarray | Exception:
        wait = self._start(inputs)
        return wait()

    def _caught(self, step: Callable[[], T]) -> T | Exception:
        """Return the step's result, or its error if an input may be to blame for it."""
        try:
            return step()
        except RunError:
            raise
        except Exception as error:
            _log.debug("%s failed", self._output.name, exc_info=True)
            if DEVICE_FAULT.search(str(error)):
                raise self._broken(f"its device failed: {brief(error)}") from error
            return error

    def _answer(self, inputs: Sequence[np.ndarray], features: np.ndarray | Exception) -> BatchRows:
        if isinstance(features, Exception):
            self._require_health(len(inputs))
            return self._one_by_one(inputs)
        answer = self._checked_rows(features)
        if not answer.faults:
            self._known_good = inputs[:2]
        elif self._known_good:
            self._require_health(len(inputs))
        return answer

    def _one_by_one(self, inputs: Sequence[np.ndarray]) -> BatchRows:
        """Embed each input alone, to find those that made the batch fail."""
        rows = []
        faults = {}
        for index, item in enumerate(inputs):
            features = self._run([item])
            if isinstance(features, Exception):
                cause = f"The encoder {self._output.name} raised {type(features).__name__}: {brief(features)}."
                faults[index] = (cause, "Run again with --debug to see where.")
                continue
            answer = self._checked_rows(features)
            if answer.faults:
                faults[index] = answer.faults[0]
            else:
                rows.append(answer.rows)
        return BatchRows(np.concatenate(rows) if rows else np.empty(0), faults)

    def _checked_rows(self, features: np.ndarray) -> BatchRows:
        """Convert the features to the stored type, and give a fault in place of each row that is not finite."""
        with np.errstate(over="ignore"):
            rows = np.array(features, self._output.recipe.stored_dtype, order="C")
        finite = np.isfinite(rows.reshape(len(rows), -1)).all(axis=1)
        if finite.all():
            return BatchRows(rows, {})
        faults = {index: self._why_not_finite(features[index]) for index in np.flatnonzero(~finite).tolist()}
        return BatchRows(rows[finite], faults)

    def _why_not_finite(self, unconverted_row: np.ndarray) -> tuple[str, str]:
        name = self._output.name
        if np.isfinite(unconverted_row).all():
            return f"{name} gave values beyond float16's 65,504.", "Use --store-dtype float32."
        cause = f"The encoder {name} gave NaN or infinite values."
        if self._output.recipe.precision == "fp32":
            return cause, "Check the model and its weights."
        return cause, "Try --precision fp32."

    def _require_health(self, count: int) -> None:
        """Stop the worker unless the model can still embed a batch of `count` good inputs."""
        good = self._known_good or list(self._output.preprocessing.probe(self._output.usual_shape))
        batch = list(islice(cycle(good), count))
        features = self._run(batch)
        if isinstance(features, Exception):
            raise self._broken(f"it fails on test inputs too: {type(features).__name__}: {brief(features)}")
        if self._known_good and not np.isfinite(features).all():
            raise self._broken("it gives NaN for inputs that it could embed before")

    def _broken(self, why: str) -> WorkerError:
        return WorkerError(
            f"{self._output.name} cannot go on here, since {why}.",
            "No input is to blame, and saved work is kept. Run again, on another device if it recurs.",
        )
