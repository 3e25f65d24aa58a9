"""One unit on its way through the engine: its sinks, and how it ends for each encoder."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import reduce

import numpy as np

from wsi_features.engine.events import Outcome
from wsi_features.engine.units import Empty, Items, Sink, Target, Unit
from wsi_features.errors import RunError, UnitError, brief
from wsi_features.store.files import storing, write_json

_log = logging.getLogger(__name__)


class Task:
    """The stages share it; each passes over a target that has an outcome."""

    items: Items

    def __init__(self, unit: Unit, targets: Sequence[Target]) -> None:
        self.unit = unit
        self.targets = targets
        self.outcomes: dict[Target, Outcome] = {}
        self.sinks: dict[Target, Sink] = {}

    @property
    def live(self) -> list[Target]:
        return [target for target in self.targets if target not in self.outcomes]

    @contextmanager
    def guard(self, *targets: Target) -> Iterator[None]:
        """An error ends the unit for these targets (by default all), and never the run, unless it is a RunError."""
        try:
            yield
        except RunError:
            raise
        except Exception as error:  # noqa: BLE001
            _log.debug("%s failed", self.unit.id, exc_info=True)
            for target in targets or self.targets:
                self.outcomes.setdefault(target, outcome_of(error, self.unit.id, target.name))

    def look_for_results(self) -> None:
        for target in self.live:
            with self.guard(target):
                if outcome := self.unit.settled(target):
                    self.outcomes[target] = outcome

    def open(self) -> np.ndarray:
        """Open the unit and pick up its saved work. Returns the positions that some encoder still needs."""
        self.look_for_results()
        if self.live:
            with self.guard():
                self.items = self.unit.open()
                for target in self.live:
                    self.sinks[target] = self.items.sink(target)
                needed = reduce(np.union1d, (np.fromiter(sink.needed, np.int64) for sink in self.sinks.values()))
                self.items.start_at(int(needed[0]) if len(needed) else self.items.count)
                return needed
        return np.empty(0, np.int64)

    def append(self, target: Target, stop: int, positions: np.ndarray, features: np.ndarray) -> None:
        with np.errstate(over="ignore"):
            rows = np.array(features, target.recipe.stored_dtype, order="C")
        if not np.isfinite(rows).all():
            if np.isfinite(features).all():
                raise UnitError(f"{target.name} gave values beyond float16's 65,504.", "Use --store-dtype float32.")
            remedy = (
                "Try --precision fp32." if target.recipe.precision != "fp32" else "Check the model and its weights."
            )
            raise UnitError(f"The encoder {target.name} gave NaN or infinite values.", remedy)
        self.sinks[target].append(stop, positions, rows)

    def seal(self) -> None:
        for target in self.live:
            with self.guard(target):
                self.sinks[target].seal()

    def finish(self) -> list[Outcome]:
        for target in self.live:
            with self.guard(target):
                target.folder.confirm(target.recipe)
                try:
                    self.outcomes[target] = self.sinks[target].finish()
                except RunError:
                    with suppress(RunError):  # there may be room for a part, though not for the whole
                        self.sinks[target].seal()
                    raise
        if self.sinks:
            self.items.close()
        return [self.record(target) for target in self.targets]

    def record(self, target: Target) -> Outcome:
        outcome, folder = self.outcomes[target], target.folder
        if outcome.state == "failed" and target in self.sinks:
            with suppress(UnitError, OSError):  # another worker may have finished it, and removed our parts
                outcome = self.unit.settled(target) or outcome
        note = folder.note(outcome.id)
        if outcome.state == "done":
            with storing(note):
                if note.exists():
                    note.unlink(missing_ok=True)
        else:
            write_json(note, asdict(outcome), folder.work)
        if outcome.state != "failed":
            folder.clear_unfinished(outcome.id)
        return outcome


def outcome_of(error: Exception, unit_id: str, encoder: str) -> Outcome:
    if isinstance(error, Empty):
        return Outcome(unit_id, encoder, "empty", reason=str(error))
    if isinstance(error, UnitError):
        return Outcome(unit_id, encoder, "failed", reason=error.cause, remedy=error.remedy)
    if isinstance(error, OSError) and error.errno:
        reason, remedy = f"{error.filename or 'A file'}: {brief(error)}.", "Check the storage, then run again."
    else:
        reason, remedy = f"{type(error).__name__}: {brief(error)}.", "Run again with --debug to see where."
    return Outcome(unit_id, encoder, "failed", reason=reason, remedy=remedy)
