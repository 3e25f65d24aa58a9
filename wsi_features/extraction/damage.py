"""Whether a slide that was partly unreadable can be read now. Its fingerprint samples too little of it to say."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from wsi_features.base.errors import ItemError

_TRIED = 32
Place = TypeVar("Place")


def some_of(places: Sequence[Place]) -> Sequence[Place]:
    """Choose few enough places to try quickly, from all over the slide."""
    stride = len(places) // _TRIED + 1
    return places[::stride]


def any_reads(read: Callable[..., object], places: Sequence[Sequence[int]]) -> bool:
    """Say whether one of the places that once failed can be read now. Each holds the arguments of `read`."""
    for place in some_of(places):
        with suppress(ItemError):
            read(*place)
            return True
    return False
