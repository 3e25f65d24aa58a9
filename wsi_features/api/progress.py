"""Following a run in a Python program: the log, and bars in a notebook or on a terminal."""

import sys
from typing import Self

from rich.console import Console

from wsi_features.api.bars import Bars
from wsi_features.api.tally import Tally
from wsi_features.engine.events import Advanced, Event, Note, Outcome, Planned, Step, log_event

_NOTEBOOK_WIDTH = 100


class ProgressLog:
    """Log a run's notes and draw its bars. Call it with each event."""

    def __init__(self) -> None:
        self._bars = _make_bars()
        self._tally = Tally()
        self._notes: dict[Note, None] = {}  # in order, and each once

    @property
    def warnings(self) -> list[str]:
        return [str(note) for note in self._notes if note.warning]

    def __call__(self, event: Event) -> None:
        if isinstance(event, Note) and event not in self._notes:
            self._notes[event] = None
            log_event(event)
        elif isinstance(event, Step):
            self._bars.show_step(event)
            self._bars.start()
        elif isinstance(event, Planned | Advanced | Outcome):
            if isinstance(event, Planned):
                self._tally = Tally()
            self._tally.add(event)
            self._bars.show_run(self._tally, event)
            self._bars.start()
        if isinstance(event, Outcome) and event.state == "failed":
            log_event(Note(f"{event.id} failed: {event.reason} {event.remedy}", warning=True))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.stop()


def _make_bars() -> Bars:
    console = Console(file=sys.stderr)
    in_notebook = console.is_jupyter
    if in_notebook:
        # Drawn as text, since rich's own bars for a notebook need ipywidgets.
        console = Console(
            file=sys.stderr,
            force_jupyter=False,
            force_terminal=True,
            color_system=None,
            width=_NOTEBOOK_WIDTH,
        )
    return Bars(console, in_notebook=in_notebook, redirect_stdout=False)
