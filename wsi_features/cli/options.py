"""Turning the options that base/options declares into argparse's arguments, and collecting their values."""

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

    def __call__(self, parser: argparse.ArgumentParser, parsed: argparse.Namespace, value: object, *_: object) -> None:
        seen = vars(parsed).setdefault("seen", set())
        if self.dest in seen and getattr(parsed, self.dest) != value:
            remedy = self._remedy or "it takes one value, so keep one"
            raise argparse.ArgumentError(self, f"it is given twice; {remedy}")
        seen.add(self.dest)
        setattr(parsed, self.dest, value)


class Section:
    """A titled part of a command's options."""

    def __init__(self, parser: argparse.ArgumentParser, title: str) -> None:
        self._parser = parser
        self._group = parser.add_argument_group(title)

    def add(self, group: type, *names: str, without: Collection[str] = (), **changes: Any) -> "Section":
        """Add the named options of a group, or else all that the command lacks. `changes` are for `add_argument`."""
        declared = options_of(group)
        added = self._parser.get_default("declared") or []
        if not names:
            names = tuple(name for name in declared if name not in added and name not in without)
        for name in names:
            option = declared[name]
            if "choices" in changes:
                option = replace(option, choices=changes["choices"])
            flags = option.flags or (option.flag,)
            settings = _argument_settings(name, option) | changes
            self._group.add_argument(*flags, **settings)
        self._parser.set_defaults(declared=[*added, *names])
        return self


def _argument_settings(name: str, option: Option) -> dict[str, Any]:
    """Translate a declared option into the keywords of `add_argument`."""
    settings: dict[str, Any] = {
        "dest": name,
        "help": option.described if option.help else argparse.SUPPRESS,
        "required": option.default is MISSING,
    }
    if option.kind is bool:
        return settings | {"action": "store_true", "default": None}
    if option.is_repeatable:
        settings["action"] = "append"
    else:
        settings["remedy"] = option.twice
    return settings | {"metavar": option.metavar, "choices": option.choices or None, "type": option.from_text}


def whole_number(flag: str) -> Callable[[str], object]:
    """Return the `type` for a whole number that only the command line takes."""
    return Option(help="", flags=(flag,), kind=int).from_text


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Collect the declared options that were given, unchecked."""
    options = {name: getattr(arguments, name) for name in arguments.declared}
    options["files"] = tuple(getattr(arguments, "files", ())) or None
    return {name: value for name, value in options.items() if value is not None}
