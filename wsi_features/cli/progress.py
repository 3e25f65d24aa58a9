"""Following a run: bars on a terminal, plain lines in a log."""

import time
from collections import Counter
from typing import Self

from rich.text import Text

from wsi_features.api.bars import Bars
from wsi_features.api.tally import Tally
from wsi_features.base.wording import duration
from wsi_features.cli.text import STYLES, console, counted, describe
from wsi_features.engine.events import (
    Advanced,
    Attempting,
    Event,
    Holding,
    Loading,
    Note,
    Outcome,
    Planned,
    Step,
)

_LINE_SECONDS = 15
_MOST_SHOWN_ALIKE = 10  # a wrong folder should not print 10,000 lines


class Display:
    """Show a run on the terminal. Call it with each event; its bars show only inside a `with`."""

    def __init__(self) -> None:
        self.tally = Tally()
        self.earlier: list[Tally] = []  # of the run's steps before this one
        self._console = console(errors=True)
        self._bars = Bars(self._console)
        self._notes: set[Note] = set()
        self._text_counts: Counter[str] = Counter()
        self._remedies: Counter[str] = Counter()
        self._printed_at = time.monotonic()
        self._step_began = self._printed_at
        self._step_title = ""

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.stop()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Note):
            self._note(event)
            return
        if isinstance(event, Holding | Attempting | Loading):
            return
        if isinstance(event, Step):
            self._step(event)
            return
        if isinstance(event, Planned) and self.tally.plan.encoders:
            if any(event.encoders == tally.plan.encoders for tally in (*self.earlier, self.tally)):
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
        if isinstance(event, Planned):
            _, total, noun = tally.counts
            self._print(Text(f"{counted(total, noun)}, {', '.join(event.encoders)}"))
        elif isinstance(event, Advanced):
            self._advance(event)
        elif isinstance(event, Outcome) and not repeated:
            self._end(event)
        self._bars.show_run(tally, event)

    def _note(self, note: Note) -> None:
        if note in self._notes:
            return
        self._notes.add(note)
        self._text_counts[note.text] += 1
        if note.about:
            self.tally.doubts.append(note)
            if len(self.tally.doubts) > _MOST_SHOWN_ALIKE or self._text_counts[note.text] > 1:
                return  # the summary names the other units that it is about
        self._print(Text(f"Warning: {note}", "yellow") if note.warning else Text(str(note)))

    def _step(self, step: Step) -> None:
        now = time.monotonic()
        if step.title != self._step_title:
            self._step_title = step.title
            self._step_began = now
            self._printed_at = now
        self._bars.show_step(step)
        if self._console.is_interactive or now - self._printed_at <= _LINE_SECONDS:
            return
        if 0 < step.done < step.total:
            seconds_left = (now - self._step_began) * (step.total - step.done) / step.done
            self._print(Text(f"{step.title}: {step.done / step.total:.0%}, {duration(seconds_left)} left"))

    def _advance(self, event: Advanced) -> None:
        if self._console.is_interactive or time.monotonic() - self._printed_at <= _LINE_SECONDS:
            return
        pace = self.tally.pace()
        if pace:
            self._print(Text(f"[{self.tally.fraction}] {event.id}: {self.tally.position(event)}; {pace}"))

    def _end(self, outcome: Outcome) -> None:
        is_routine = outcome.state == "done" and not outcome.lost
        if outcome.skipped or (is_routine and (self._console.is_interactive or not self.tally.plan.words.unit)):
            return
        if outcome.state == "failed":
            self._remedies[outcome.remedy] += 1
            if self._remedies[outcome.remedy] > _MOST_SHOWN_ALIKE:
                self(Note("More fail in the same way; the summary will count them.", warning=True))
                return
        name = outcome.id
        if len(self.tally.plan.encoders) > 1:
            name += f" ({outcome.label})"
        detail = f": {describe(outcome, self.tally.plan.words.item)}"
        pace = self.tally.pace()
        if outcome.state == "done" and pace:
            detail += f"; {pace}"
        state = (outcome.state, STYLES[outcome.state])
        self._print(Text.assemble(f"[{self.tally.fraction}] {name} ", state, detail))

    def _print(self, text: Text) -> None:
        self._console.print(text)
        self._printed_at = time.monotonic()
