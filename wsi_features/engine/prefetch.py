"""Running one stage of a pipeline ahead of the next: in order, and by a bounded amount."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """An iterable that draws from `source` on a thread of its own.

    It pauses while the waiting items together cost `budget` or more.
    """

    def __init__(self, source: Iterable[T], budget: float, cost: Callable[[T], float] = lambda _: 1) -> None:
        self._waiting: deque[tuple[T, float]] = deque()
        self._room = budget
        self._changed = threading.Condition()
        self._ended = False
        self._cancelled = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._fill, args=(source, cost), daemon=True)
        self._thread.start()

    def __iter__(self) -> Iterator[T]:
        return (item for item in self.poll(None) if item is not None)

    def poll(self, seconds: float | None) -> Iterator[T | None]:
        """Yield the items, and a None each time that `seconds` pass without one.

        If the source raised an error, it is raised here after the items that came before it.
        """
        while True:
            item = None
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._ended or self._cancelled, seconds)
                if self._cancelled:
                    return
                if self._waiting:
                    item, cost = self._waiting.popleft()
                    self._room += cost
                    self._changed.notify_all()
                elif self._error:
                    raise self._error
                elif self._ended:
                    return
            yield item

    def cancel(self) -> None:
        with self._changed:
            self._cancelled = True
            self._changed.notify_all()

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _fill(self, source: Iterable[T], cost: Callable[[T], float]) -> None:
        try:
            for item in source:
                with self._changed:
                    item_cost = cost(item)
                    self._waiting.append((item, item_cost))
                    self._room -= item_cost
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._room > 0 or not self._waiting or self._cancelled)
                    if self._cancelled:
                        return
        except BaseException as error:  # noqa: BLE001  raised again on the consumer's thread
            self._error = error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()
