"""How things are worded and printed."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.text import Text

from wsi_features.base.errors import printable
from wsi_features.base.wording import plural
from wsi_features.engine.events import LeftOut, Outcome, State
from wsi_features.engine.reasons import by_reason, some_of

STYLES: dict[State, str] = {"done": "green", "empty": "yellow", "failed": "red", "running": "cyan", "pending": "dim"}
_LISTED, _EXAMPLES, _REPEATS = 30, 8, 3


class _Console(Console):
    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterator[Segment]:
        # Ids, labels and paths come from files, and must not steer the terminal.
        for segment in super().render(renderable, options):
            yield segment if segment.control else segment._replace(text=printable(segment.text))

    def on_broken_pipe(self) -> None:
        # Nobody is reading, which is no reason to stop the work or to change its exit status.
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def console(*, errors: bool = False) -> Console:
    """Make a console that never reads ids and paths as markup, nor breaks them across lines."""
    return _Console(
        file=sys.stderr if errors else sys.stdout, markup=False, highlight=False, emoji=False, soft_wrap=True
    )


def print_left_out(out: Console, left_out: Sequence[LeftOut], table: Path) -> None:
    rows = [(item.slide_id, item.reason, item.remedy) for item in left_out]
    print_group(out, f"Left out (also in {table})", "yellow", rows, str(table))


def print_warnings(out: Console, texts: Iterable[str]) -> None:
    for text in texts:
        out.print(f"Warning: {text}", style="yellow")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun if number == 1 else plural(noun)}"


def size(count: float) -> str:
    for unit in ("kB", "MB", "GB"):
        if (count := count / 1000) < 1000:
            return f"{count:.1f} {unit}"
    return f"{count / 1000:,.1f} TB"


def describe(outcome: Outcome, item: str = "patch") -> str:
    if outcome.state != "done":
        return outcome.reason
    lost = "unreadable and left out" if item == "patch" else "more unreadable"
    return counted(outcome.patches, item) + (f", {outcome.lost:,} {lost}" if outcome.lost else "")


def print_totals(out: Console, outcomes: Iterable[Outcome], item: str = "patch") -> None:
    by_encoder = defaultdict(list)
    for outcome in outcomes:
        by_encoder[outcome.label].append(outcome)
    for encoder, group in by_encoder.items():
        states = Counter(outcome.state for outcome in group)
        skipped = sum(outcome.skipped for outcome in group)
        words = {state: f"{states[state]:,} {state}" for state in STYLES if states[state] or state == "done"}
        words["done"] += f" ({skipped:,} skipped as already done)" if skipped else ""
        listed = Text(", ").join(Text(text, STYLES[state]) for state, text in words.items())
        patches = counted(sum(outcome.patches for outcome in group), item)
        if any(outcome.sample_of for outcome in group):
            patches += f", a sample of {sum(outcome.sample_of or outcome.patches for outcome in group):,}"
        out.print(Text.assemble((encoder, "bold"), ": ", listed, f"; {patches}"))


def print_troubles(out: Console, outcomes: Sequence[Outcome], more: str, item: str = "patch") -> None:
    """Print every slide that needs a look, once, with the remedy under each group that shares it."""
    for title, style, chosen in (
        ("Empty", "yellow", [outcome for outcome in outcomes if outcome.state == "empty"]),
        (
            f"With unreadable {plural(item)}{' (see failed_coords)' if item == 'patch' else ''}",
            "yellow",
            [outcome for outcome in outcomes if outcome.lost],
        ),
        ("Unfinished", "yellow", [outcome for outcome in outcomes if outcome.state == "pending" and outcome.reason]),
        ("Failed", "red", [outcome for outcome in outcomes if outcome.state == "failed"]),
    ):
        rows = [
            (f"{outcome.id} ({outcome.grid})" if outcome.grid else outcome.id, describe(outcome, item), outcome.remedy)
            for outcome in chosen
        ]
        print_group(out, title, style, rows, more)


def print_group(
    out: Console, title: str, style: str, rows: Sequence[tuple[str, str, str]], more: str, limit: int | None = _LISTED
) -> None:
    """Sum up the rows by remedy and reason. Give no `limit` only where nothing else lists them all."""
    by_remedy = defaultdict(list)
    for name, reason, remedy in sorted(set(rows)):
        by_remedy[remedy].append((name, reason))
    if by_remedy:
        out.print(f"\n{title}:", style=f"bold {style}")
    for remedy, slides in by_remedy.items():
        lines = list(_said_once(slides, is_whole=not limit))
        for name, reason, _ in lines[:limit]:
            out.print(Text.assemble("  ", (name, "bold"), f": {reason}"))
        if limit and len(lines) > limit:
            out.print(f"  and {sum(count for *_, count in lines[limit:]):,} more{more and f'; see {more}'}")
        elif more and any(count > _EXAMPLES for *_, count in lines):
            out.print(f"  For all of them, see {more}")
        if remedy:
            out.print(f"    Remedy: {remedy}", style="cyan")


def _said_once(rows: Sequence[tuple[str, str]], *, is_whole: bool) -> Iterator[tuple[str, str, int]]:
    """Give one line to a kind of reason that many share. Each line comes with its count.

    With `is_whole`, everyone is named, on as many lines as that takes.
    """
    for group in by_reason(rows):
        if not group.varies and len(group.names) > _REPEATS and is_whole:
            for start in range(0, len(group.names), _EXAMPLES):
                names = group.names[start : start + _EXAMPLES]
                yield ", ".join(names), group.reason, len(names)
        elif len(group.names) > (_EXAMPLES if group.varies else _REPEATS) and not is_whole:
            yield some_of(group.names, _EXAMPLES), group.example, len(group.names)
        else:
            yield from ((name, reason, 1) for name, reason in zip(group.names, group.reasons, strict=True))
