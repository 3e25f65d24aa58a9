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
    """A model answers a batch with rows, and with a fault for each input that it could not embed.

    `rows` leaves out the inputs in `faults`, which has a cause and a remedy for each, by its index.
    """

    rows: np.ndarray
    faults: dict[int, tuple[str, str]]


class WatchedModel:
    """A WatchedModel gives rows in the stored type.

    After a fault, it runs inputs that are known to be good to see who is to blame.
    """

    def __init__(self, runner: Runner, output: EncoderOutput) -> None:
        self._runner = runner
        self._output = output
        self._lock = threading.Lock()
        self._known_good: Sequence[np.ndarray] = ()

    def submit(self, inputs: Sequence[np.ndarray]) -> Callable[[], BatchRows]:
        wait = self._start(inputs)
        return lambda: self._answer(inputs, wait())

    def _start(self, inputs: Sequence[np.ndarray]) -> Callable[[], np.ndarray | Exception]:
        with self._lock:
            started = self._caught(lambda: self._runner.submit(inputs))
        return lambda: started if isinstance(started, Exception) else self._caught(started)

    def _caught(self, step: Callable[[], T]) -> T | Exception:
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
        answer = self._stored(features)
        if not answer.faults:
            self._known_good = inputs[:2]
        elif self._known_good:
            self._require_health(len(inputs))
        return answer

    def _one_by_one(self, inputs: Sequence[np.ndarray]) -> BatchRows:
        rows, faults = [], {}
        for index, item in enumerate(inputs):
            if isinstance(features := self._start([item])(), Exception):
                cause = f"The encoder {self._output.name} raised {type(features).__name__}: {brief(features)}."
                faults[index] = cause, "Run again with --debug to see where."
            elif (answer := self._stored(features)).faults:
                faults[index] = answer.faults[0]
            else:
                rows.append(answer.rows)
        return BatchRows(np.concatenate(rows) if rows else np.empty(0), faults)

    def _stored(self, features: np.ndarray) -> BatchRows:
        name, recipe = self._output.name, self._output.recipe
        with np.errstate(over="ignore"):
            rows = np.array(features, recipe.stored_dtype, order="C")
        finite = np.isfinite(rows.reshape(len(rows), -1)).all(axis=1)
        if finite.all():
            return BatchRows(rows, {})
        remedy = "Try --precision fp32." if recipe.precision != "fp32" else "Check the model and its weights."
        faults = {
            index: (f"{name} gave values beyond float16's 65,504.", "Use --store-dtype float32.")
            if np.isfinite(features[index]).all()
            else (f"The encoder {name} gave NaN or infinite values.", remedy)
            for index in np.flatnonzero(~finite).tolist()
        }
        return BatchRows(rows[finite], faults)

    def _require_health(self, count: int) -> None:
        good = self._known_good or list(self._output.preprocessing.probe(self._output.usual_shape))
        features = self._start(list(islice(cycle(good), count)))()
        if isinstance(features, Exception):
            raise self._broken(f"it fails on test inputs too: {type(features).__name__}: {brief(features)}")
        if self._known_good and not np.isfinite(features).all():
            raise self._broken("it gives NaN for inputs that it could embed before")

    def _broken(self, why: str) -> WorkerError:
        return WorkerError(
            f"{self._output.name} cannot go on here, since {why}.",
            "No input is to blame, and saved work is kept. Run again, on another device if it recurs.",
        )
