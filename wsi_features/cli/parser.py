"""A parser whose --help shows what a newcomer needs, and whose --help-all shows the rest too."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from typing import Any


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._first: list[argparse.Action] = []
        self._help_all = self.add_argument("--help-all", action=_HelpAll, nargs=0, help=argparse.SUPPRESS)

    @property
    def shown_flags(self) -> list[str]:
        """The flags that --help-all lists."""
        shown = [action for action in self._actions if action.help != argparse.SUPPRESS]
        return [flag for action in shown for flag in action.option_strings]

    def accepts(self, flag: str) -> bool:
        return flag in self._option_string_actions

    def show_first(self, flags: Sequence[str]) -> None:
        """Let --help list only these options, in this order."""
        self._first = [self._option_string_actions[flag] for flag in flags]
        self._help_all.help = "show every option"

    def hide(self, flags: Iterable[str]) -> None:
        """Leave these options out of all help. They are still accepted."""
        for flag in flags:
            self._option_string_actions[flag].help = argparse.SUPPRESS

    def format_help(self) -> str:
        if not self._first:
            return self.format_full_help()
        positionals = [action for action in self._actions if not action.option_strings]
        formatter = self.formatter_class(prog=self.prog)
        formatter.add_usage(self.usage, [], [])
        formatter.add_text(self.description)
        for title, actions in (("positional arguments", positionals), ("the main options", self._first)):
            formatter.start_section(title)
            formatter.add_arguments(actions)
            formatter.end_section()
        formatter.add_text("--help-all shows every option.")
        return formatter.format_help()

    def format_full_help(self) -> str:
        return super().format_help()


class _HelpAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        assert isinstance(parser, Parser)
        # As for --help, argparse's own printing passes over a closed pipe.
        parser._print_message(parser.format_full_help(), sys.stdout)
        parser.exit()
