"""The `wsi-features` command. Nothing heavy is imported until a command has been chosen."""

import argparse
import difflib
import io
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from wsi_features.base.errors import as_reportable, printable, without_secrets
from wsi_features.cli.commands import build_parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser, commands = build_parser()
    words = list(sys.argv[1:] if argv is None else argv)
    if " ".join(words[:2]) in commands:
        words[:2] = [" ".join(words[:2])]
    if not words:
        parser.exit(2, parser.format_help())
    if words[0] not in commands and words[0] not in parser._option_string_actions:
        guess = (
            [f"extract {words[0]} ..."] if words[0].startswith("-") else difflib.get_close_matches(words[0], commands)
        )
        parser.error(f"there is no command {words[0]!r} ({f'did you mean {guess[0]}?' if guess else 'see --help'})")
    arguments, unknown = parser.parse_known_args(words)
    if unknown and arguments.command in ("extract", "tile", "check"):
        from wsi_features.slides.readers.storage.names import suffix_of

        arguments.files = [word for word in unknown if suffix_of(word.partition("?")[0]) and not word.startswith("-")]
        unknown = [word for word in unknown if word not in arguments.files]
    if unknown:
        chosen = commands[arguments.command]
        close = difflib.get_close_matches(unknown[0].split("=")[0], list(chosen._option_string_actions), n=1)
        hint = f" (did you mean {close[0]}?)" if close else ""
        if not unknown[0].startswith("-"):
            hint = " (each value needs its own option before it, as in --encoder A --encoder B)"
        chosen.error(printable(without_secrets(f"unrecognized arguments: {' '.join(unknown)}{hint}")))
    arguments.command_line = shlex.join(["wsi-features", *(sys.argv[1:] if argv is None else argv)])
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    _reopen_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # clusters often run with an ASCII locale
            stream.reconfigure(errors="backslashreplace")
    arguments = parse(argv)
    if arguments.debug:
        import logging

        logging.basicConfig(format="%(message)s")
        logging.getLogger("wsi_features").setLevel(logging.DEBUG)
    try:
        status = getattr(import_module(f"{__package__}.{arguments.module}"), arguments.function)(arguments)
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
        from wsi_features.cli.text import console

        problem = as_reportable(error)
        console(errors=True).print(f"Error: {problem.cause}\n{problem.remedy}".strip())
        return 2


def _reopen_closed_streams() -> None:
    # Or the next file that is opened would get their number, and with it whatever a library prints.
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
    os.close(number)
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", closefd=False)
