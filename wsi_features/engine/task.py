"""One unit on its way through the loop, and how it ends for each output."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar

from wsi_features.base.errors import ModelError, RunError, UnitError, brief
from wsi_features.engine.events import Outcome
from wsi_features.engine.notes import remove_note, write_note
from wsi_features.engine.units import Empty, OutputT, Unit
from wsi_features.store.files import make_folder, storing
from wsi_features.store.gone import afresh, exists, is_gone

_log = logging.getLogger(__name__)
UnitT = TypeVar("UnitT", bound=Unit)  # type: ignore[type-arg]


class Task(Generic[UnitT, OutputT]):
    """A task is a claimed unit with its outputs.

    Several threads may share it; each passes over an output that has an outcome.

    `lost_items` is set if a worker has died with the unit open, and has the items that were found to be the cause.
    With `may_redo`, an output whose files went from under it gets no outcome, but is listed in `to_redo`.
    """

    def __init__(
        self,
        unit: UnitT,
        outputs: Sequence[OutputT],
        lost_items: Mapping[int, str] | None = None,
        *,
        may_redo: bool = False,
    ) -> None:
        self.unit = unit
        self.outputs = outputs
        self.lost_items = lost_items
        self.outcomes: dict[OutputT, Outcome] = {}
        self.to_redo: set[OutputT] = set()
        self._may_redo = may_redo
        self._failed_in_model: set[OutputT] = set()
        self._started: set[OutputT] = set()

    @property
    def live(self) -> list[OutputT]:
        return [output for output in self.outputs if output not in self.outcomes and output not in self.to_redo]

    @contextmanager
    def guard(self, *outputs: OutputT) -> Iterator[None]:
        """Catch what goes wrong in a step.

        An error ends the unit for these outputs (by default all), and never the run, unless it is a RunError.
        """
        try:
            yield
        except Exception as error:
            if self._may_redo and is_gone(error):
                _log.debug("%s is done again", self.unit.id, exc_info=True)
                self.to_redo.update(output for output in outputs or self.outputs if output not in self.outcomes)
                return
            if isinstance(error, RunError):
                raise
            _log.debug("%s failed", self.unit.id, exc_info=True)
            for output in outputs or self.outputs:
                self.outcomes.setdefault(output, outcome_of(error, self.unit.id, output.name))
                if isinstance(error, ModelError):
                    self._failed_in_model.add(output)

    def look_for_results(self, *, repair: bool = False) -> None:
        """Look for finished results. Only the holder of the claim may `mend`."""
        for output in self.live:
            with self.guard(output):
                if repair:
                    output.confirm()
                    self.unit.repair(output)
                if outcome := self.unit.finished(output):
                    self.outcomes[output] = outcome

    def start(self, output: OutputT) -> None:
        """Announce that new work begins.

        That of an --overwrite run is marked, since to a plain run the unit looks finished.
        """
        self._started.add(output)
        if output.redo:
            with storing(mark := self._redo_mark(output)):
                make_folder(mark.parent)
                mark.touch()

    def record(self, output: OutputT) -> Outcome:
        outcome = self.outcomes[output]
        if outcome.state != "done":
            afresh(output.confirm)
            write_note(output.folder, outcome, by_model=output in self._failed_in_model)
        if outcome.state == "failed":
            # Another worker may have finished it, and removed our parts. Asked after writing, so no stale note stays.
            with suppress(UnitError, OSError):
                outcome = self.outcomes[output] = self._finished_meanwhile(output) or outcome
        if outcome.state == "done":
            remove_note(output.folder, outcome.id)
        return replace(outcome, grid=output.grid)

    def leftovers(self) -> list[OutputT]:
        """Return the outputs whose unfinished work nobody needs any more."""
        return [
            output
            for output, outcome in self.outcomes.items()
            if outcome.state != "failed"
            and output not in self.to_redo
            and exists(output.folder.unfinished(self.unit.id))
            and (output in self._started or output.redo or not exists(self._redo_mark(output)))
        ]

    def tidy(self) -> None:
        """Remove unfinished work that nobody needs, which only the holder of the claim may do."""
        for output in self.leftovers():
            output.folder.clear_unfinished(self.unit.id)

    def end(self) -> list[Outcome]:
        outcomes = [self.record(output) for output in self.outputs if output not in self.to_redo]
        self.tidy()
        return outcomes

    def _finished_meanwhile(self, output: OutputT) -> Outcome | None:
        may_crash = self.lost_items is not None and output not in self._started
        return None if may_crash else self.unit.finished(output)

    def _redo_mark(self, output: OutputT) -> Path:
        return output.folder.unfinished(self.unit.id) / "overwriting"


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
