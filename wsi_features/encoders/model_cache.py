"""Keeping loaded models between the jobs of one command, which otherwise load their own."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
_store: ContextVar[dict[Hashable, Any] | None] = ContextVar("kept_models", default=None)


@contextmanager
def keeping_models() -> Iterator[None]:
    """Keep the models that this thread loads, until the block ends."""
    token = _store.set({})
    try:
        yield
    finally:
        _store.reset(token)


def kept_models() -> dict[Hashable, Any] | None:
    """Return what this thread keeps, or None outside `keeping_models`."""
    return _store.get()


def kept(store: dict[Hashable, Any] | None, key: Hashable, load: Callable[[], T]) -> T:
    """Return what the store has under the key, loading it the first time. Without a store, load it every time."""
    if store is None:
        return load()
    if key not in store:
        store[key] = load()
    return store[key]
