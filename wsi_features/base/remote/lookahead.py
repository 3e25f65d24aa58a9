"""Fetching a known series of things shortly before they are needed, within a bound on memory."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from itertools import accumulate
from typing import Generic, TypeVar

from wsi_features.base.remote.address import request_threads

_AHEAD_BYTES = 32 << 20
_BEHIND_BYTES = 128 << 20  # a row of patches spans several rows of tiles, which it reads side by side
T = TypeVar("T")


class Lookahead(Generic[T]):
    """A window of fetched things, which moves along the series as it is read.

    `fetch` takes a number in the series, and `sizes` has the bytes of each.
    """

    def __init__(self, fetch: Callable[[int], T], sizes: Sequence[int]) -> None:
        self._fetch = fetch
        self._starts = list(accumulate(sizes, initial=0))[:-1]
        self._fetched: dict[int, Future[T]] = {}
        self._oldest = 0
        self._next = 0
        self._lock = threading.Lock()
        self._move_to(0)

    def get(self, number: int) -> T:
        with self._lock:
            self._move_to(self._starts[number])
            future = self._fetched.get(number)
        try:
            return future.result() if future else self._fetch(number)
        except CancelledError:
            return self._fetch(number)

    def close(self) -> None:
        with self._lock:
            self._forget_before(self._next)
            self._next = len(self._starts)

    def _move_to(self, position: int) -> None:
        self._forget_before(bisect_right(self._starts, position - _BEHIND_BYTES) - 1)
        end = bisect_right(self._starts, position + _AHEAD_BYTES)
        for number in range(max(self._next, self._oldest), end):
            self._fetched[number] = request_threads().submit(self._fetch, number)
        self._next = max(self._next, end)

    def _forget_before(self, stop: int) -> None:
        for number in range(self._oldest, stop):
            future = self._fetched.pop(number, None)
            if future:
                future.cancel()
        self._oldest = max(self._oldest, stop)
