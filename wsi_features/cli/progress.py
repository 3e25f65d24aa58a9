"""Following a run: bars on a terminal, plain lines in a log."""

import time
from collections import Counter
from dataclasses import asdict
from typing import Self

from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn
from rich.table import Column
from rich.text import Text

from wsi_features.cli.text import STYLES, console, counted, describe, duration, plural
from wsi_features.engine.events import (
    Advanced,
    Attempting,
    Event,
    Holding,
    Loading,
    Note,
    Outcome,
    Planned,
    Receipt,
    Spent,
    Step,
)

_LINE_SECONDS = 15
_RATE_SECONDS = 0.5  # Ray's events come in bursts, so a shorter span says nothing
_LIKE_FAILURES = 10  # a wrong folder should not print 10,000 lines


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


class Display:
    """Call it with each event. Its bars show only inside a `with`."""

    def __init__(self) -> None:
        self.tally = Tally()
        self.earlier: list[Tally] = []  # of the run's steps before this one
        self._console = console(errors=True)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False, table_column=Column(max_width=36, no_wrap=True)),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._console.is_interactive,
        )
        self._overall = self._bars.add_task("starting", total=None, detail="")
        self._rows: dict[str, TaskID] = {}
        self._said: set[Note] = set()
        self._texts: Counter[str] = Counter()
        self._remedies: Counter[str] = Counter()
        self._printed_at = self._step_began = time.monotonic()
        self._step_title = ""

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_interactive:
            self._bars.stop()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Note):
            if event not in self._said:
                self._said.add(event)
                if event.about:
                    self.tally.doubts.append(event)
                self._texts[event.text] += 1  # the summary names the other units that it is about
                if not event.about or (len(self.tally.doubts) <= _LIKE_FAILURES and self._texts[event.text] == 1):
                    self._print(Text(f"Warning: {event}", "yellow") if event.warning else Text(str(event)))
            return
        if isinstance(event, Holding | Attempting | Loading):
            return
        if isinstance(event, Step):
            self._step(event)
            return
        if isinstance(event, Planned) and self.tally.plan.encoders:
            if any(event.encoders == item.plan.encoders for item in (*self.earlier, self.tally)):
                return  # every worker announces each step
            self.tally.ended = time.monotonic()
            self.earlier.append(self.tally)
            self.tally = Tally()
        for earlier in self.earlier:
            if isinstance(event, Outcome) and event.label in earlier.plan.encoders:
                earlier.add(event)
                return
        tally = self.tally
        repeated = isinstance(event, Outcome) and tally.outcomes.get((event.id, event.label)) == event
        tally.add(event)
        ended, total, noun = tally.counts
        fraction = f"{ended:,}/{total:,}"
        if isinstance(event, Planned):
            self._print(Text(f"{counted(total, noun)}, {', '.join(event.encoders)}"))
        elif isinstance(event, Advanced):
            self._advance(event, fraction)
        elif isinstance(event, Outcome) and not repeated:
            self._end(event, fraction)
        self._bars.update(
            self._overall, description=f"{fraction} {plural(noun)}", total=1, completed=tally.share, detail=tally.pace()
        )

    def _step(self, step: Step) -> None:
        now = time.monotonic()
        if step.title != self._step_title:
            self._step_title, self._step_began, self._printed_at = step.title, now, now
        self._bars.update(self._overall, description=step.title, completed=step.done, total=step.total)
        if 0 < step.done < step.total and now - self._printed_at > _LINE_SECONDS and not self._console.is_interactive:
            left = (now - self._step_began) * (step.total - step.done) / step.done
            self._print(Text(f"{step.title}: {step.done / step.total:.0%}, {duration(left)} left"))

    def _advance(self, event: Advanced, fraction: str) -> None:
        detail = f"{event.position:,}/{event.count:,} {plural(self.tally.plan.words.item)}"
        if self._console.is_interactive:
            if event.id not in self._rows:
                self._rows[event.id] = self._bars.add_task(event.id, total=event.count, detail=detail)
            self._bars.update(self._rows[event.id], completed=event.position, detail=detail)
        elif time.monotonic() - self._printed_at > _LINE_SECONDS and (pace := self.tally.pace()):
            self._print(Text(f"[{fraction}] {event.id}: {detail}; {pace}"))

    def _end(self, outcome: Outcome, fraction: str) -> None:
        if outcome.id in self._rows:
            self._bars.remove_task(self._rows.pop(outcome.id))
        is_routine = outcome.state == "done" and not outcome.lost
        if outcome.skipped or (is_routine and (self._console.is_interactive or not self.tally.plan.words.unit)):
            return
        if outcome.state == "failed":
            self._remedies[outcome.remedy] += 1
            if self._remedies[outcome.remedy] > _LIKE_FAILURES:
                self(Note("More fail in the same way; the summary will count them.", warning=True))
                return
        name = outcome.id + (f" ({outcome.label})" if len(self.tally.plan.encoders) > 1 else "")
        detail = f": {describe(outcome, self.tally.plan.words.item)}"
        pace = f"; {pace}" if outcome.state == "done" and (pace := self.tally.pace()) else ""
        self._print(Text.assemble(f"[{fraction}] {name} ", (outcome.state, STYLES[outcome.state]), detail, pace))

    def _print(self, text: Text) -> None:
        self._console.print(text)
        self._printed_at = time.monotonic()
