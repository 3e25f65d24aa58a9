"""Printing for all commands: the console, counts and sizes, and lists of slides with their reasons."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from wsi_features.base.errors import printable
from wsi_features.base.wording import plural
from wsi_features.engine.events import LeftOut, Outcome, State
from wsi_features.engine.reasons import by_reason, some_of

STYLES: dict[State, str] = {"done": "green", "empty": "yellow", "failed": "red", "running": "cyan", "pending": "dim"}
_LISTED = 30  # lines under one remedy
_EXAMPLES = 8  # names on one line
_REPEATS = 3  # more slides than this with the same reason share a line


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


def plain_table(*titles: str) -> Table:
    """Make a table whose only line is the one under its titles."""
    return Table(*titles, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def print_left_out(out: Console, left_out: Sequence[LeftOut], table: Path) -> None:
    rows = [(slide.slide_id, slide.reason, slide.remedy) for slide in left_out]
    print_group(out, f"Left out (also in {table})", "yellow", rows, str(table))


def print_warnings(out: Console, texts: Iterable[str]) -> None:
    for text in texts:
        out.print(f"Warning: {text}", style="yellow")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun if number == 1 else plural(noun)}"


def size(count: float) -> str:
    """Write a count of bytes in a fitting unit."""
    for unit in ("kB", "MB", "GB"):
        count /= 1000
        if count < 1000:
            return f"{count:.1f} {unit}"
    return f"{count / 1000:,.1f} TB"


def describe(outcome: Outcome, item: str = "patch") -> str:
    if outcome.state != "done":
        return outcome.reason
    kept = counted(outcome.patches, item)
    if not outcome.lost:
        return kept
    lost = "unreadable and left out" if item == "patch" else "more unreadable"
    return f"{kept}, {outcome.lost:,} {lost}"


def print_totals(out: Console, outcomes: Iterable[Outcome], item: str = "patch") -> None:
    by_encoder = defaultdict(list)
    for outcome in outcomes:
        by_encoder[outcome.label].append(outcome)
    for encoder, group in by_encoder.items():
        states = Counter(outcome.state for outcome in group)
        skipped = sum(outcome.skipped for outcome in group)
        words = {state: f"{states[state]:,} {state}" for state in STYLES if states[state] or state == "done"}
        if skipped:
            words["done"] += f" ({skipped:,} skipped as already done)"
        listed = Text(", ").join(Text(text, STYLES[state]) for state, text in words.items())
        patches = counted(sum(outcome.patches for outcome in group), item)
        if any(outcome.sample_of for outcome in group):
            patches += f", a sample of {sum(outcome.sample_of or outcome.patches for outcome in group):,}"
        out.print(Text.assemble((encoder, "bold"), ": ", listed, f"; {patches}"))


def print_troubles(out: Console, outcomes: Sequence[Outcome], more: str, item: str = "patch") -> None:
    """Print every slide that needs a look, once, with the remedy under each group that shares it."""

    def print_those(title: str, style: str, chosen: list[Outcome]) -> None:
        rows = []
        for outcome in chosen:
            name = f"{outcome.id} ({outcome.grid})" if outcome.grid else outcome.id
            rows.append((name, describe(outcome, item), outcome.remedy))
        print_group(out, title, style, rows, more)

    empty = [outcome for outcome in outcomes if outcome.state == "empty"]
    with_losses = [outcome for outcome in outcomes if outcome.lost]
    unfinished = [outcome for outcome in outcomes if outcome.state == "pending" and outcome.reason]
    failed = [outcome for outcome in outcomes if outcome.state == "failed"]
    hint = " (see failed_coords)" if item == "patch" else ""
    print_those("Empty", "yellow", empty)
    print_those(f"With unreadable {plural(item)}{hint}", "yellow", with_losses)
    print_those("Unfinished", "yellow", unfinished)
    print_those("Failed", "red", failed)


def print_group(
    out: Console, title: str, style: str, rows: Sequence[tuple[str, str, str]], more: str, limit: int | None = _LISTED
) -> None:
    """Print rows of a name, a reason and a remedy under a title, summed up by remedy and reason.

    `more` says where all of them are listed. Give no `limit` only where nothing else lists them all.
    """
    by_remedy = defaultdict(list)
    for name, reason, remedy in sorted(set(rows)):
        by_remedy[remedy].append((name, reason))
    if by_remedy:
        out.print(f"\n{title}:", style=f"bold {style}")
    for remedy, slides in by_remedy.items():
        lines = list(_reason_lines(slides, names_all=not limit))
        for name, reason, _ in lines[:limit]:
            out.print(Text.assemble("  ", (name, "bold"), f": {reason}"))
        if limit and len(lines) > limit:
            unlisted = sum(count for *_, count in lines[limit:])
            pointer = f"; see {more}" if more else ""
            out.print(f"  and {unlisted:,} more{pointer}")
        elif more and any(count > _EXAMPLES for *_, count in lines):
            out.print(f"  For all of them, see {more}")
        if remedy:
            out.print(f"    Remedy: {remedy}", style="cyan")


def _reason_lines(rows: Sequence[tuple[str, str]], *, names_all: bool) -> Iterator[tuple[str, str, int]]:
    """Yield each line's names, reason and count. A kind of reason that many share gets one line.

    With `names_all`, everyone is named, on as many lines as that takes.
    """
    for group in by_reason(rows):
        is_common = len(group.names) > (_EXAMPLES if group.varies else _REPEATS)
        if is_common and names_all and not group.varies:
            for start in range(0, len(group.names), _EXAMPLES):
                names = group.names[start : start + _EXAMPLES]
                yield ", ".join(names), group.reason, len(names)
        elif is_common and not names_all:
            yield some_of(group.names, _EXAMPLES), group.example, len(group.names)
        else:
            yield from ((name, reason, 1) for name, reason in zip(group.names, group.reasons, strict=True))
