"""Counting a run's events: how far it has come, and how fast it goes."""

import time
from collections import Counter
from dataclasses import asdict, dataclass

from wsi_features.base.wording import duration, plural
from wsi_features.engine.events import Advanced, Note, Outcome, Planned, Receipt, Spent

_RATE_SECONDS = 0.5  # Ray's events come in bursts, so a shorter span says nothing


@dataclass(frozen=True)
class _FirstBatch:
    """How the run stood at its first batch. Speed is measured from there, so that loading does not count."""

    time: float
    embedded: int
    work_done: float


class Tally:
    """What has happened so far. A unit counts by its weight, since its items are unknown until it is opened."""

    def __init__(self) -> None:
        self.plan = Planned({}, ())
        self.outcomes: dict[tuple[str, str], Outcome] = {}
        self.embedded = 0
        self.finished = 0
        self.ended = 0.0
        self.spent: Counter[str] = Counter()
        self.written: Counter[str] = Counter()  # items with files of their own, by encoder
        self.doubts: list[Note] = []  # warnings about single units
        self._finished_weight = 0
        self._planned_weight = 0
        self._outcome_counts: Counter[str] = Counter()  # by unit; it has ended when each encoder has given one
        self._open_work: dict[str, float] = {}  # by unit
        self._total_work = 0.0
        self._finished_work = 0.0
        self._first_batch: _FirstBatch | None = None
        self._last_batch_time = 0.0

    def add(self, event: Planned | Advanced | Outcome | Spent) -> None:
        if isinstance(event, Spent):
            self.spent.update(asdict(event))
        elif isinstance(event, Planned):
            self._add_plan(event)
        elif isinstance(event, Advanced):
            self._add_batch(event)
        else:
            self._add_outcome(event)

    def _add_plan(self, plan: Planned) -> None:
        self.plan = plan
        self._planned_weight = sum(plan.weights.values())
        self._total_work = self._planned_weight + len(plan.weights)
        for outcome in plan.known:
            self.add(outcome)

    def _add_batch(self, batch: Advanced) -> None:
        self.embedded += batch.embedded
        self._last_batch_time = time.monotonic()
        if self._outcome_counts[batch.id] < len(self.plan.encoders):
            self._open_work[batch.id] = self._weight(batch.id) * batch.position / max(batch.count, 1)
        if self._first_batch is None:
            self._first_batch = _FirstBatch(self._last_batch_time, self.embedded, self._work_done)

    def _add_outcome(self, outcome: Outcome) -> None:
        if isinstance(outcome, Receipt):
            self.written[outcome.encoder] += outcome.embedded
        key = (outcome.id, outcome.label)
        if key in self.outcomes:
            # Every worker reports every unit; the one that did the work knows best.
            if not outcome.skipped or self.outcomes[key].state != outcome.state:
                self.outcomes[key] = outcome
            return
        self.outcomes[key] = outcome
        self._outcome_counts[outcome.id] += 1
        if self._outcome_counts[outcome.id] == len(self.plan.encoders):
            self._finish(outcome.id)

    def _finish(self, unit_id: str) -> None:
        self.finished += 1
        self._finished_weight += self.plan.weights[unit_id]
        if unit_id in self._open_work:
            del self._open_work[unit_id]
            self._finished_work += self._weight(unit_id)
        else:  # skipped or failed at once: it says nothing of speed
            self._total_work -= self._weight(unit_id)

    @property
    def has_failures(self) -> bool:
        # A slide or a shard is done even if it lost items; a lost image or prompt is itself a failure.
        loss_is_failure = not self.plan.words.unit
        outcomes = self.outcomes.values()
        return any(outcome.state == "failed" or (outcome.lost and loss_is_failure) for outcome in outcomes)

    @property
    def counts(self) -> tuple[int, int, str]:
        """Say how many units have ended, of how many, and of what kind."""
        words = self.plan.words
        if words.unit:
            return self.finished, len(self.plan.weights), words.unit
        return self._finished_weight, self._planned_weight, words.item

    @property
    def fraction(self) -> str:
        ended, total, _ = self.counts
        return f"{ended:,}/{total:,}"

    def position(self, event: Advanced) -> str:
        return f"{event.position:,}/{event.count:,} {plural(self.plan.words.item)}"

    @property
    def share(self) -> float:
        """The part of the work that is done, from 0 to 1."""
        if self._total_work:
            return self._work_done / self._total_work
        return 1.0 if self.finished else 0.0

    @property
    def rate(self) -> float | None:
        """Items per second, or None while it is too early to say."""
        first = self._first_batch
        if first is None:
            return None
        seconds = self._last_batch_time - first.time
        if seconds < _RATE_SECONDS:
            return None
        return (self.embedded - first.embedded) / seconds

    def pace(self) -> str:
        """Put the rate and the time left into words, once they are known."""
        first = self._first_batch
        if first is None or not self.rate or self._work_done <= first.work_done:
            return ""
        work_left = self._total_work - self._work_done
        timed_work = self._work_done - first.work_done
        seconds_left = work_left / timed_work * (self._last_batch_time - first.time)
        return f"{self.rate:,.0f} {plural(self.plan.words.item)}/s, {duration(seconds_left)} left"

    @property
    def _work_done(self) -> float:
        return self._finished_work + sum(self._open_work.values())

    def _weight(self, unit_id: str) -> int:
        return self.plan.weights[unit_id] + 1  # so that an empty unit is some work too
