"""From the declared options to a parser's arguments, and back."""

import argparse
from collections.abc import Callable, Collection
from dataclasses import MISSING, replace
from typing import Any

from wsi_features.base.options.declaring import Option, options_of


class Once(argparse.Action):
    """Store a value, and refuse a second one that differs from it."""

    def __init__(self, *arguments: Any, remedy: str = "", **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._remedy = remedy

    def __call__(self, parser: argparse.ArgumentParser, given: argparse.Namespace, value: object, *_: object) -> None:
        seen = vars(given).setdefault("seen", set())
        if self.dest in seen and getattr(given, self.dest) != value:
            raise argparse.ArgumentError(
                self, f"it is given twice; {self._remedy or 'it takes one value, so keep one'}"
            )
        seen.add(self.dest)
        setattr(given, self.dest, value)


class Section:
    """A titled part of a command's options."""

    def __init__(self, parser: argparse.ArgumentParser, title: str) -> None:
        self._parser = parser
        self._group = parser.add_argument_group(title)

    def add(self, group: type, *names: str, without: Collection[str] = (), **changes: Any) -> "Section":
        """Add those of a group's options, or else all that the command lacks. `changes` are for `add_argument`."""
        declared, added = options_of(group), self._parser.get_default("declared") or []
        for name in names or [name for name in declared if name not in added and name not in without]:
            option = replace(declared[name], choices=changes.get("choices", declared[name].choices))
            settings: dict[str, Any] = {"action": "store_true", "default": None}
            if option.kind is not bool:
                settings = {"action": "append"} if option.is_repeatable else {"remedy": option.twice}
                settings |= {"metavar": option.metavar, "choices": option.choices or None}
                settings |= {"type": option.from_text}
            settings |= {"help": option.described if option.help else argparse.SUPPRESS}
            settings |= {"required": option.default is MISSING, "dest": name}
            self._group.add_argument(*(option.flags or [option.flag]), **settings | changes)
            added = [*added, name]
        self._parser.set_defaults(declared=added)
        return self


def whole_number(flag: str) -> Callable[[str], object]:
    """Return the `type` for a whole number that only the command line takes."""
    return Option(help="", flags=(flag,), kind=int).from_text


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Collect the declared options that were given, unchecked."""
    options = {name: getattr(arguments, name) for name in arguments.declared}
    options["files"] = tuple(getattr(arguments, "files", ())) or None
    return {name: value for name, value in options.items() if value is not None}
