"""Counting a run's events: how far it has come, and how fast it goes."""

import time
from collections import Counter
from dataclasses import asdict

from wsi_features.base.wording import duration, plural
from wsi_features.engine.events import Advanced, Note, Outcome, Planned, Receipt, Spent

_RATE_SECONDS = 0.5  # Ray's events come in bursts, so a shorter span says nothing


class Tally:
    """What has happened so far. A unit counts by its weight, since its items are unknown until it is opened."""

    def __init__(self) -> None:
        self.plan = Planned({}, ())
        self.outcomes: dict[tuple[str, str], Outcome] = {}
        self.embedded = self.finished = 0
        self.spent: Counter[str] = Counter()
        self.written: Counter[str] = Counter()  # items with files of their own, by encoder
        self.doubts: list[Note] = []  # warnings about single units
        self._finished_weight = self._planned_weight = 0
        self._ends: Counter[str] = Counter()
        self._open: dict[str, float] = {}
        self._total = self._behind = 0.0
        self._first: tuple[float, int, float] | None = None  # time, patches and weight at the first batch
        self._latest = self.ended = 0.0

    def add(self, event: Planned | Advanced | Outcome | Spent) -> None:
        if isinstance(event, Spent):
            self.spent.update(asdict(event))
        elif isinstance(event, Planned):
            self.plan, self._planned_weight = event, sum(event.weights.values())
            self._total = self._planned_weight + len(event.weights)
            for outcome in event.known:
                self.add(outcome)
        elif isinstance(event, Advanced):
            self.embedded += event.embedded
            self._latest = time.monotonic()
            if self._ends[event.id] < len(self.plan.encoders):
                self._open[event.id] = self._weight(event.id) * event.position / max(event.count, 1)
            self._first = self._first or (self._latest, self.embedded, self._worked)
        else:
            if isinstance(event, Receipt):
                self.written[event.encoder] += event.embedded
            # Every worker reports every unit; the one that did the work knows best.
            is_new = (event.id, event.label) not in self.outcomes
            if is_new or not event.skipped or self.outcomes[event.id, event.label].state != event.state:
                self.outcomes[event.id, event.label] = event
            self._ends[event.id] += is_new
            if is_new and self._ends[event.id] == len(self.plan.encoders):
                self.finished += 1
                self._finished_weight += self.plan.weights[event.id]
                if self._open.pop(event.id, None) is None:  # skipped or failed at once: it says nothing of speed
                    self._total -= self._weight(event.id)
                else:
                    self._behind += self._weight(event.id)

    @property
    def has_failures(self) -> bool:
        # A slide or a shard is done even if it lost items; a lost image or prompt is itself a failure.
        return any(
            item.state == "failed" or (item.lost and not self.plan.words.unit) for item in self.outcomes.values()
        )

    @property
    def counts(self) -> tuple[int, int, str]:
        """Say how many units have ended, of how many, and of what kind."""
        if unit := self.plan.words.unit:
            return self.finished, len(self.plan.weights), unit
        return self._finished_weight, self._planned_weight, self.plan.words.item

    @property
    def fraction(self) -> str:
        ended, total, _ = self.counts
        return f"{ended:,}/{total:,}"

    def position(self, event: Advanced) -> str:
        return f"{event.position:,}/{event.count:,} {plural(self.plan.words.item)}"

    @property
    def share(self) -> float:
        return self._worked / self._total if self._total else float(bool(self.finished))

    @property
    def rate(self) -> float | None:
        if self._first is None or self._latest - self._first[0] < _RATE_SECONDS:
            return None
        return (self.embedded - self._first[1]) / (self._latest - self._first[0])

    def pace(self) -> str:
        if self._first is None or not self.rate or self._worked <= self._first[2]:
            return ""
        left = (self._total - self._worked) / (self._worked - self._first[2]) * (self._latest - self._first[0])
        return f"{self.rate:,.0f} {plural(self.plan.words.item)}/s, {duration(left)} left"

    @property
    def _worked(self) -> float:
        return self._behind + sum(self._open.values())

    def _weight(self, unit_id: str) -> int:
        return self.plan.weights[unit_id] + 1
