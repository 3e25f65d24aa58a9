"""What a run reports while it goes. Plain data, so that it can cross between processes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

State = Literal["done", "empty", "failed", "running", "pending"]


@dataclass(frozen=True)
class Outcome:
    """How one slide stands with one encoder. `skipped` means that it was finished before this run came to it."""

    id: str
    encoder: str
    state: State
    patches: int = 0
    lost: int = 0
    reason: str = ""
    remedy: str = ""
    skipped: bool = False


@dataclass(frozen=True)
class Planned:
    """The units of the run, each with its share of the work."""

    weights: dict[str, int]
    encoders: tuple[str, ...]


@dataclass(frozen=True)
class Advanced:
    """`position` of the unit's `count` items are behind us, `embedded` of them since the last such event."""

    id: str
    position: int
    count: int
    embedded: int


@dataclass(frozen=True)
class Note:
    text: str
    warning: bool = False


Event = Outcome | Planned | Advanced | Note
Emit = Callable[[Event], None]
