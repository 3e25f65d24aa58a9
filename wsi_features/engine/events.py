"""What a run reports while it goes. Plain data, so that it can cross between processes."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from wsi_features.base.errors import UnitError, printable

_log = logging.getLogger("wsi_features")
T = TypeVar("T")
State = Literal["done", "empty", "failed", "running", "pending"]


@dataclass(frozen=True)
class Outcome:
    """The state of one slide for one encoder.

    `state` is done, empty, failed, running or pending. `patches` have features, and `lost` could not be read. `reason`
    and `remedy` explain a failure. `skipped` means that it was finished before this run came to it.
    `doubts` are worth a look, though it is done. If only a sample is embedded, `sample_of` counts all its patches.
    """

    id: str
    encoder: str
    state: State
    patches: int = 0
    lost: int = 0
    reason: str = ""
    remedy: str = ""
    skipped: bool = False
    grid: str = field(default="", kw_only=True)  # with --grid, the name of its folder
    doubts: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    sample_of: int | None = field(default=None, kw_only=True)

    @property
    def label(self) -> str:
        return label_of(self.grid, self.encoder)


class LeftOut(NamedTuple):
    """A slide that a command does not use. `is_fault` says that its features are missing or damaged."""

    slide_id: str
    reason: str
    remedy: str = ""
    is_fault: bool = False


def label_of(grid: str, encoder: str) -> str:
    return f"{grid}/{encoder}" if grid else encoder


@dataclass(frozen=True)
class Receipt(Outcome):
    """An outcome that also says how many items this worker embedded, and names each lost one with its reason."""

    embedded: int = 0
    losses: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Words:
    """What users call a unit and an item.

    `unit` is None where a unit is only our grouping of items. Its weight is then the number of its items.
    """

    unit: str | None = "slide"
    item: str = "patch"


@dataclass(frozen=True)
class Planned:
    """The units of the run, each with its share of the work."""

    weights: dict[str, int]
    encoders: tuple[str, ...]
    words: Words = field(default_factory=Words)
    on_gpu: bool = False
    known: Sequence[Outcome] = ()  # of the units that were finished before, which get no events of their own


@dataclass(frozen=True)
class Advanced:
    """Progress within a unit.

    `position` of the unit's `count` items are behind us, `embedded` of them since the last such event.
    """

    id: str
    position: int
    count: int
    embedded: int


@dataclass(frozen=True)
class Step:
    """Progress in a piece of work that is not shared among workers."""

    title: str
    done: int
    total: int


@dataclass(frozen=True)
class Note:
    """A message for the user. If it is a warning `about` one unit, the summary repeats it."""

    text: str
    warning: bool = False
    about: str = ""

    def __str__(self) -> str:
        return f"{self.about}: {self.text}" if self.about else self.text


@dataclass(frozen=True)
class Spent:
    """The seconds for which each stage held the others up, since the last such event."""

    reading: float = 0
    model: float = 0
    writing: float = 0


@dataclass(frozen=True)
class Holding:
    """The worker has taken up a unit, or let go of it: if it dies, these are the suspects."""

    id: str
    held: bool


@dataclass(frozen=True)
class Attempting:
    """The worker is busy with this one item of a unit and nothing else, or (None) is past it."""

    id: str
    position: int | None


@dataclass(frozen=True)
class Loading:
    """A model has begun or finished loading. In between, no unit is to blame for a silence or a crash."""

    busy: bool


@dataclass(frozen=True)
class History:
    """What a worker is told of those that died before it: the units open then, and those found to be the cause."""

    suspects: Collection[str] = ()
    given_up: Mapping[str, UnitError] = field(default_factory=dict)
    lost_items: Mapping[str, Mapping[int, str]] = field(default_factory=dict)  # by unit and position, with the reason

    def under(self, prefix: str) -> "History":
        """Return the entries of the units whose names begin with the prefix, without that prefix."""
        suspects = {name.removeprefix(prefix) for name in self.suspects if name.startswith(prefix)}
        given_up = {
            name.removeprefix(prefix): error for name, error in self.given_up.items() if name.startswith(prefix)
        }
        return History(suspects, given_up, self.lost_items)


Event = Outcome | Planned | Advanced | Step | Note | Spent | Holding | Attempting | Loading
Emit = Callable[[Event], None]


def log_event(event: Event) -> None:
    """Pass a note on to the logger of a Python program."""
    if isinstance(event, Note):
        level = logging.WARNING if event.warning else logging.INFO
        _log.log(level, "%s", printable(str(event)))


def warner(emit: Emit) -> Callable[[str], None]:
    """Return a function that emits its text as a warning."""
    return lambda text: emit(Note(text, warning=True))


def stepping(emit: Emit, title: str, items: Iterable[T], total: int) -> Iterator[T]:
    """Yield the items, and report each as a step once the caller has dealt with it."""
    emit(Step(title, 0, total))
    for done, item in enumerate(items, 1):
        yield item
        emit(Step(title, done, total))
