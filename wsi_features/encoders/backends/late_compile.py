"""Compiling in the middle of a run, once there has been work enough to repay it.

A worker cannot know how much work is left, since slides are tiled as they come and other workers take their share. So
it compiles when the time that compiling would have saved so far equals what it costs. If the estimates here are right,
it then never loses more than that cost, however long the run turns out to be, and a short run loses nothing.
"""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

from wsi_features.base.pixels import Shape
from wsi_features.encoders.backends.pytorch_runner import PyTorchRunner
from wsi_features.encoders.backends.replica import Collect

_COMPILE_SECONDS = 60
# The share of its time that a model saves. In timm's tables, that is 47% for ResNet-50 and 10% for ViT-L.
_SAVED_WITH_BATCH_NORM = 0.4
_SAVED_OTHERWISE = 0.1


def repaying_items(rate: float, has_batch_norm: bool) -> float:
    """Return after how many items to compile a model that embeds `rate` of them a second."""
    if not rate:
        return math.inf
    saved = _SAVED_WITH_BATCH_NORM if has_batch_norm else _SAVED_OTHERWISE
    return rate * _COMPILE_SECONDS / saved


class LateCompile:
    """A runner that calls `compile_now` once, when `runner` has embedded `items` items that the graph would take.

    Those are the items of `shape`, or all of them if that is None.
    """

    def __init__(
        self, runner: PyTorchRunner, items: float, shape: Shape | None, compile_now: Callable[[], None]
    ) -> None:
        self._runner = runner
        self._items_left = items
        self._shape = shape
        self._compile_now = compile_now
        self._lock = threading.Lock()  # no other thread may use the graph before it has been checked

    def submit(self, patches: Sequence[Any]) -> Collect:
        with self._lock:
            if self._items_left <= 0 and not self._runner.is_short_of_memory:
                self._items_left = math.inf
                self._compile_now()
            if self._shape in (None, patches[0].shape[:2]):
                self._items_left -= len(patches)
            return self._runner.submit(patches)
