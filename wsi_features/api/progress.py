"""Following a run in a Python program: the log, and a bar in a notebook or on a terminal."""

from typing import Any, Self

from wsi_features.base.errors import printable
from wsi_features.engine.events import Advanced, Event, Note, Outcome, Planned, Step, log_event


class Logged:
    """Call it with each event. `warnings` keeps the text of each warning."""

    def __init__(self) -> None:
        from rich.console import Console

        screen = Console(stderr=True)
        self._is_shown = screen.is_jupyter or screen.is_interactive
        self._bar: Any = None
        self._said: dict[Note, None] = {}

    @property
    def warnings(self) -> list[str]:
        return [str(note) for note in self._said if note.warning]

    def __call__(self, event: Event) -> None:
        match event:
            case Note() if event not in self._said:
                self._said[event] = None
                log_event(event)
            case Planned():
                self._show(", ".join(event.encoders), len(event.known), len(event.weights) * len(event.encoders))
            case Step():
                self._show(event.title, event.done, event.total)
            case Advanced():
                self._bar.set_postfix_str(
                    printable(f"{event.id}: {event.position:,} of {event.count:,}"), refresh=False
                )
                self._bar.update(0)
            case Outcome():
                self._bar.update()
                if event.state == "failed":
                    log_event(Note(f"{event.id} failed: {event.reason} {event.remedy}", warning=True))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def _show(self, title: str, done: int, total: int) -> None:
        from tqdm import tqdm  # rich's bars would need a notebook's widgets

        if self._bar is None or self._title != title:
            self.__exit__()
            self._bar = tqdm(desc=printable(title), total=total, miniters=0, disable=not self._is_shown)
            self._title: str = title
        self._bar.update(done - self._bar.n)
