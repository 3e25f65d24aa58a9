"""The progress bars, for the command line and for Python programs."""

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn
from rich.table import Column

from wsi_features.api.tally import Tally
from wsi_features.base.errors import printable
from wsi_features.base.wording import plural
from wsi_features.engine.events import Advanced, Event, Outcome, Step


class Bars:
    """A bar for the whole work, and one for each open unit. They show only on an interactive console.

    A notebook can redraw only its last line, so it gets only the first bar, at a constant width.
    """

    def __init__(self, console: Console, *, in_notebook: bool = False, redirect_stdout: bool = True) -> None:
        self._is_shown = console.is_interactive
        self._shows_units = self._is_shown and not in_notebook
        self._progress = Progress(
            TextColumn("{task.description}", markup=False, table_column=Column(max_width=36, no_wrap=True)),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=console,
            transient=not in_notebook,
            expand=in_notebook,
            redirect_stdout=redirect_stdout,
            refresh_per_second=4,
            disable=not self._is_shown,
        )
        self._overall = self._progress.add_task("starting", total=None, detail="")
        self._rows: dict[str, TaskID] = {}

    def start(self) -> None:
        self._progress.start()

    def stop(self) -> None:
        if self._is_shown:  # rich would otherwise write an empty line into a log
            self._progress.stop()

    def show_step(self, step: Step) -> None:
        self._progress.update(
            self._overall, description=printable(step.title), completed=step.done, total=step.total, detail=""
        )

    def show_run(self, tally: Tally, event: Event) -> None:
        """Show how far the run has come, with the event that was last added to its tally."""
        if isinstance(event, Advanced) and self._shows_units:
            detail = tally.position(event)
            if event.id not in self._rows:
                self._rows[event.id] = self._progress.add_task(printable(event.id), total=event.count, detail=detail)
            self._progress.update(self._rows[event.id], completed=event.position, detail=detail)
        elif isinstance(event, Outcome) and event.id in self._rows:
            self._progress.remove_task(self._rows.pop(event.id))
        _, _, noun = tally.counts
        description = f"{tally.fraction} {plural(noun)}"
        self._progress.update(
            self._overall, description=description, total=1, completed=tally.share, detail=tally.pace()
        )
