"""The `wsi-features` command. Nothing heavy is imported until a command has been chosen."""

import argparse
import io
import os
import shlex
import signal
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module

from wsi_features.base.errors import RunError, as_reportable, printable, without_secrets
from wsi_features.base.spelling import likely_meant
from wsi_features.cli.commands import build_parser
from wsi_features.cli.parser import Parser

_MOST_COMMANDS_NAMED = 3


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse a command line. A wrong command or option ends the program, with a hint."""
    parser, commands = build_parser()
    typed = list(sys.argv[1:] if argv is None else argv)
    words = typed
    two_words = " ".join(typed[:2])
    if two_words in commands:  # as in `submit images`
        words = [two_words, *typed[2:]]
    if not words:
        parser.exit(2, parser.format_help())
    if words[0] not in commands and not parser.accepts(words[0]):
        parser.error(f"there is no command {words[0]!r} ({_command_hint(words[0], commands)})")
    arguments, unknown = parser.parse_known_args(words)
    if unknown and arguments.command in ("extract", "tile", "check"):
        from wsi_features.slides.readers.storage.names import suffix_of

        arguments.files = [word for word in unknown if suffix_of(word.partition("?")[0]) and not word.startswith("-")]
        unknown = [word for word in unknown if word not in arguments.files]
    if unknown:
        chosen = commands[arguments.command]
        hint = _option_hint(unknown[0], chosen, commands)
        chosen.error(printable(without_secrets(f"unrecognized arguments: {' '.join(unknown)} ({hint})")))
    arguments.command_line = shlex.join(["wsi-features", *typed])
    return arguments


def run_command(arguments: argparse.Namespace) -> int:
    """Import the chosen command, run it, and return its exit status."""
    module = import_module(f"{__package__}.{arguments.module}")
    return getattr(module, arguments.function)(arguments)


def _command_hint(word: str, commands: Mapping[str, Parser]) -> str:
    if commands["extract"].accepts(word.partition("=")[0]):
        return f"did you mean extract {word} ...?"
    meant = likely_meant(word, commands)
    return f"did you mean {meant}?" if meant else "see --help"


def _option_hint(word: str, chosen: Parser, commands: Mapping[str, Parser]) -> str:
    if not word.startswith("-"):
        return "each value needs its own option before it, as in --encoder A --encoder B"
    flag = word.partition("=")[0]
    meant = likely_meant(flag, chosen.shown_flags)
    others = [name for name, command in commands.items() if flag in command.shown_flags]
    # A flag of another command is no misspelling, unless it is only the singular or the plural of one here.
    if meant and (not others or meant.rstrip("s") == flag.rstrip("s")):
        return f"did you mean {meant}?"
    if len(others) > _MOST_COMMANDS_NAMED:
        return f"{flag} is an option of other commands; see --help-all for this one's"
    if others:
        return f"{flag} is an option of {', '.join(others)}"
    return "see --help-all"


def main(argv: Sequence[str] | None = None) -> int:
    _reopen_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # clusters often run with an ASCII locale
            stream.reconfigure(errors="backslashreplace")
    try:
        arguments = parse(argv)
    except RunError as error:
        return _report(error)
    if arguments.debug:
        import logging

        logging.basicConfig(format="%(message)s")
        logging.getLogger("wsi_features").setLevel(logging.DEBUG)
    try:
        status = run_command(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `status --json | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:  # noqa: BLE001  no traceback without --debug
        if arguments.debug:
            sys.excepthook(type(error), error, error.__traceback__)
        return _report(error)


def _report(error: Exception) -> int:
    """Print an error's cause and remedy, and return the exit status."""
    from wsi_features.cli.text import console

    problem = as_reportable(error)
    console(errors=True).print(f"Error: {problem.cause}\n{problem.remedy}".strip())
    return 2


def _reopen_closed_streams() -> None:
    """Open the null device in place of any standard stream that is closed."""
    # Or the next file that is opened would get their number, and with it whatever a library prints.
    number = os.open(os.devnull, os.O_RDWR)
    while number <= 2:
        os.set_inheritable(number, True)
        number = os.open(os.devnull, os.O_RDWR)
    os.close(number)
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", closefd=False)
