"""A claimed unit while its items pass through the pipeline."""

from collections.abc import Mapping
from contextlib import suppress
from functools import reduce

import numpy as np

from wsi_features.base.errors import ModelError, RunError
from wsi_features.encoders.preprocessing import Preprocessor
from wsi_features.engine.batches.items import EncoderOutput, Items, Sink, UnitOfItems
from wsi_features.engine.batches.watched_model import BatchRows
from wsi_features.engine.events import Outcome
from wsi_features.engine.task import Task


class OpenUnit:
    """A unit that is open for reading, with a sink for each encoder that resumes its saved work.

    `needed` has the positions that some encoder still lacks.
    """

    items: Items

    def __init__(self, task: Task[UnitOfItems, EncoderOutput]) -> None:
        self.task = task
        self.sinks: dict[EncoderOutput, Sink] = {}
        self.needed = np.empty(0, np.int64)
        task.look_for_results(repair=True)
        if not task.live:
            return
        with task.guard():
            self.items = task.unit.open_for(task.live)
            for output in task.live:
                with task.guard(output):
                    self.sinks[output] = self.items.sink(output)
                    task.start(output)
            if not self.sinks:
                self.items.close()
                return
            needed_by_sink = (np.fromiter(sink.needed, np.int64) for sink in self.sinks.values())
            self.needed = reduce(np.union1d, needed_by_sink)
            first = int(self.needed[0]) if len(self.needed) else self.items.count
            self.items.start_at(first)

    def by_preprocessing(self, span: list[int]) -> dict[frozenset[Preprocessor], list[int]]:
        """Return the positions, grouped by how the encoders that lack them want them prepared."""
        live = self.task.live
        if len(live) == 1 and len(self.sinks) == 1:
            return {frozenset([live[0].preprocessing]): span}
        wants = [(self.sinks[output].needed, output.preprocessing) for output in live]
        groups: dict[frozenset[Preprocessor], list[int]] = {}
        for position in span:
            preprocessors = frozenset(preprocessor for needed, preprocessor in wants if position in needed)
            if preprocessors:
                groups.setdefault(preprocessors, []).append(position)
        return groups

    def append(
        self, output: EncoderOutput, stop: int, positions: list[int], answer: BatchRows, losses: Mapping[int, str]
    ) -> None:
        """Pass a model's answer for a batch to its sink.

        `losses` are the items that did not load, and `positions` those that the answer is for.
        """
        losses = dict(losses)
        for index, (cause, remedy) in answer.faults.items():
            if not self.items.unrelated:
                raise ModelError(f"{cause} The first is for {self.items.name(positions[index])}.", remedy)
            losses[positions[index]] = f"{cause} {remedy}"
        kept = np.delete(np.array(positions, np.int64), list(answer.faults))
        self.sinks[output].append(stop, kept, answer.rows, losses)

    def seal(self) -> None:
        """Make the rows so far survive a kill."""
        for output in self.task.live:
            with self.task.guard(output):
                self.sinks[output].seal()

    def finish(self) -> list[Outcome]:
        """Publish each encoder's result, close the unit, and return the outcomes."""
        task = self.task
        for output in task.live:
            with task.guard(output):
                output.confirm()
                try:
                    task.outcomes[output] = self.sinks[output].finish()
                except RunError:
                    with suppress(RunError):  # there may be room for a part, though not for the whole
                        self.sinks[output].seal()
                    raise
        if self.sinks:
            self.items.close()
        return task.end()
