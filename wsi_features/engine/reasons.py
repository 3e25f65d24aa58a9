"""Summing up a long list of who is left out, and why."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

EXAMPLES = 5
# What differs from one slide to the next: a quoted cell, a path, a file's name, or a word with a digit in it.
# A condition such as age>40 is not among them.
_PARTICULAR = re.compile(
    r"""(?<!\w)'[^']*'|"[^"]*"|(?<!\S)(?:\S*[/\\]\S*|\S+\.[A-Za-z]\w{1,7}\b|[^\s<>=]*\d[^\s<>=]*(?!\S))"""
)
_SAME_BAG = re.compile(r"^.*(?=, which is in the same bag)")


class ReasonGroup(NamedTuple):
    """The slides or patients that share a kind of reason, each with its own wording of it."""

    names: list[str]
    reasons: list[str]

    @property
    def reason(self) -> str:
        return self.reasons[0]

    @property
    def varies(self) -> bool:
        return len(set(self.reasons)) > 1

    @property
    def example(self) -> str:
        """Give the reason, and say whose it is if it is not everyone's."""
        return f"As for {self.names[0]}: {self.reason}" if self.varies else self.reason


def by_reason(pairs: Iterable[tuple[str, str]]) -> list[ReasonGroup]:
    """Group names by their reasons, the commonest first. Reasons that differ only in a path or a name are one."""
    kinds: dict[str, list[tuple[str, str]]] = {}
    for name, reason in pairs:
        kinds.setdefault(_kind(name, reason), []).append((name, reason))
    groups = []
    for members in kinds.values():
        names, reasons = zip(*members, strict=True)
        groups.append(ReasonGroup(list(names), list(reasons)))
    return sorted(groups, key=lambda group: -len(group.names))


def some_of(names: Sequence[str], most: int = EXAMPLES) -> str:
    """Name the first few, and count the rest."""
    examples = ", ".join(names[:most])
    if len(names) <= most:
        return examples
    return f"{examples} and {len(names) - most:,} more"


def _kind(name: str, reason: str) -> str:
    """Reduce a reason to what it shares with others of its kind, with a star for each run of particulars."""
    kind = _without_name(name, reason)
    kind = _SAME_BAG.sub("*", kind)
    kind = _PARTICULAR.sub("*", kind)
    return re.sub(r"\*(?:[\s,*]|and)*\*", "*", kind)


def _without_name(name: str, reason: str) -> str:
    # A slide may well be called "a", so a short name counts only as part of a path.
    return reason.replace(name, "0") if len(name) > 3 else reason
