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
from wsi_features.store.gone import exists, is_gone, retry_if_stale

_log = logging.getLogger(__name__)
UnitT = TypeVar("UnitT", bound=Unit)  # type: ignore[type-arg]


class Task(Generic[UnitT, OutputT]):
    """A claimed unit with its outputs, and the outcome of each that has ended.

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
        """Return the outputs that are still being worked on."""
        return [output for output in self.outputs if output not in self.outcomes and output not in self.to_redo]

    @contextmanager
    def guard(self, *outputs: OutputT) -> Iterator[None]:
        """Turn an error in a step into an outcome.

        An error ends the unit for these outputs (by default all), and never the run, unless it is a RunError.
        """
        try:
            yield
        except Exception as error:
            affected = outputs or self.outputs
            if self._may_redo and is_gone(error):
                _log.debug("%s is done again", self.unit.id, exc_info=True)
                self.to_redo.update(output for output in affected if output not in self.outcomes)
                return
            if isinstance(error, RunError):
                raise
            _log.debug("%s failed", self.unit.id, exc_info=True)
            for output in affected:
                self.outcomes.setdefault(output, outcome_of(error, self.unit.id, output.name))
                if isinstance(error, ModelError):
                    self._failed_in_model.add(output)

    def look_for_results(self, *, repair: bool = False) -> None:
        """Look for finished results. Only the holder of the claim may `repair`."""
        for output in self.live:
            with self.guard(output):
                if repair:
                    output.confirm()
                    self.unit.repair(output)
                outcome = self.unit.finished(output)
                if outcome:
                    self.outcomes[output] = outcome

    def start(self, output: OutputT) -> None:
        """Note that new work begins on an output.

        With --overwrite it leaves a mark, since a plain run would take the unit for finished and remove the new parts.
        """
        self._started.add(output)
        if output.redo:
            mark = self._redo_mark(output)
            with storing(mark):
                make_folder(mark.parent)
                mark.touch()

    def record(self, output: OutputT) -> Outcome:
        """Write or remove the output's note, and return its final outcome."""
        outcome = self.outcomes[output]
        if outcome.state != "done":
            retry_if_stale(output.confirm)
            write_note(output.folder, outcome, by_model=output in self._failed_in_model)
        if outcome.state == "failed":
            # Another worker may have finished it, and removed our parts. Asked after writing, so no stale note stays.
            with suppress(UnitError, OSError):
                outcome = self._finished_meanwhile(output) or outcome
                self.outcomes[output] = outcome
        if outcome.state == "done":
            remove_note(output.folder, outcome.id)
        return replace(outcome, grid=output.grid)

    def leftovers(self) -> list[OutputT]:
        """Return the outputs whose unfinished work nobody needs any more."""
        return [output for output, outcome in self.outcomes.items() if self._has_leftovers(output, outcome)]

    def tidy(self) -> None:
        """Remove unfinished work that nobody needs, which only the holder of the claim may do."""
        for output in self.leftovers():
            output.folder.clear_unfinished(self.unit.id)

    def end(self) -> list[Outcome]:
        """Record the outcomes, tidy up, and return them."""
        outcomes = [self.record(output) for output in self.outputs if output not in self.to_redo]
        self.tidy()
        return outcomes

    def _has_leftovers(self, output: OutputT, outcome: Outcome) -> bool:
        if outcome.state == "failed" or output in self.to_redo:
            return False
        if not exists(output.folder.unfinished(self.unit.id)):
            return False
        if output in self._started or output.redo:
            return True
        return not exists(self._redo_mark(output))  # marked work belongs to an --overwrite run

    def _finished_meanwhile(self, output: OutputT) -> Outcome | None:
        # A worker has died on this unit, perhaps while it asked this very question.
        may_crash = self.lost_items is not None and output not in self._started
        if may_crash:
            return None
        return self.unit.finished(output)

    def _redo_mark(self, output: OutputT) -> Path:
        return output.folder.unfinished(self.unit.id) / "overwriting"


def outcome_of(error: Exception, unit_id: str, encoder: str) -> Outcome:
    """Say how a unit ends after this error."""
    if isinstance(error, Empty):
        return Outcome(unit_id, encoder, "empty", reason=str(error))
    if isinstance(error, UnitError):
        return Outcome(unit_id, encoder, "failed", reason=error.cause, remedy=error.remedy)
    if isinstance(error, OSError) and error.errno:
        reason = f"{error.filename or 'A file'}: {brief(error)}."
        remedy = "Check the storage, then run again."
    else:
        reason = f"{type(error).__name__}: {brief(error)}."
        remedy = "Run again with --debug to see where."
    return Outcome(unit_id, encoder, "failed", reason=reason, remedy=remedy)
