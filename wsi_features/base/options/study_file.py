"""Reading and writing a study file, which has a table for each step."""

import hashlib
import itertools
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

import tomli_w

from wsi_features.base.errors import RunError, brief
from wsi_features.base.options.declaring import Option, home_expanded, options_of
from wsi_features.base.options.extracting import Machine
from wsi_features.base.options.steps import step_options, with_paths
from wsi_features.base.remote.address import Address
from wsi_features.base.spelling import likely_meant

STUDY_FILE = "study.toml"
A_DATA_FRAME = "<a pandas table>"
_HEADING = "# Repeat this with: wsi-features run study.toml\n# Paths count from this file. As written: {}\n\n"
_NOT_RECORDED = ("overwrite", *options_of(Machine))
_TABLE_HEADER = re.compile(r"""^[ \t]*\[\[?[ \t]*["']?(\w+)["']?[ \t]*\]\]?[ \t]*(?:#.*)?\r?$""", re.MULTILINE)


@dataclass(frozen=True)
class StudyStep:
    """One table of a study file. `options` has whole paths, and the names that the command uses."""

    command: str
    title: str
    options: dict[str, Any]
    written: dict[str, Any]
    file: Path


def read_study(path: Path) -> list[StudyStep]:
    """Read and check every step, in the file's order."""
    text = _text_of(path)
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise RunError(
            f"{path} is not valid TOML: {brief(error)}.",
            "Put text in straight quotes, and a path with backslashes in single ones. Write [[train]] for each of "
            "several trainings.",
        ) from error
    waiting = {command: _tables_of(path, command, value) for command, value in tables.items()}
    order = _order_of_steps(text, waiting)
    if not order:
        raise RunError(f"{path} has no steps.", "Write a table for each, such as [extract] or [train].")
    folder = path.resolve().parent
    steps = []
    for number, command in enumerate(order, 1):
        table = waiting[command].pop(0)
        try:
            steps.append(StudyStep(command, f"{number}. {command}", _options(command, table, folder), table, path))
        except RunError as error:
            raise RunError(f"{path}, step {number} ({command}): {error.cause}", error.remedy) from error
    return steps


def _order_of_steps(text: str, tables: Mapping[str, list[dict[str, Any]]]) -> list[str]:
    """List each step's command, in the order of the file's headings.

    TOML gathers the tables of one name, but a step may need one of another name that stands between them.
    """
    headings = [command for command in _TABLE_HEADER.findall(text) if command in tables]
    if all(headings.count(command) == len(tables[command]) for command in tables):
        return headings
    order: list[str] = []  # some table has no heading, so TOML's own order must do
    for command in tables:
        order += [command] * len(tables[command])
    return order


def write_study(path: Path, command: str, arguments: Mapping[str, Any]) -> None:
    """Write the file that repeats one command, given by its Python arguments.

    It holds no key of an address and no copy of a pandas table. A file that the user has edited is never lost.
    """
    table = _table(command, arguments, path.parent)
    if path.exists():
        if _has_step(path, command, table):
            return
        if _is_edited(path):
            _set_aside(path)
    body = tomli_w.dumps({command: table})
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        temporary.write_bytes((_heading(body) + body).encode(errors="replace"))
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _has_step(path: Path, command: str, table: dict[str, Any]) -> bool:
    """Whether the file already has a step that means the same as this table."""
    with suppress(RunError):
        for step in read_study(path):
            if step.command != command:
                continue
            arguments = {key: step.options.get(option.name) for key, option in step_options()[command].items()}
            if _table(command, arguments, path.parent) == table:
                return True
    return False


def _set_aside(path: Path) -> None:
    """Rename an edited file to the first free name."""
    for number in itertools.count(1):
        target = path.with_name(f"{path.stem}-edited-{number}.toml")
        if not target.exists():
            path.rename(target)
            return


def _heading(body: str) -> str:
    return _HEADING.format(hashlib.sha256(body.encode(errors="replace")).hexdigest()[:8])


def _is_edited(path: Path) -> bool:
    text = path.read_text("utf-8", errors="replace")
    body = text.partition("\n\n")[2]
    return text != _heading(body) + body


def _table(command: str, arguments: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Turn a command's arguments into a table of the file, without those that are at their defaults."""
    table: dict[str, Any] = {}
    for key, option in step_options()[command].items():
        value = arguments.get(key)
        if value is None or key in _NOT_RECORDED:
            continue
        if option.kind is Path and not isinstance(value, str | os.PathLike | Address):
            table[key] = A_DATA_FRAME
            continue
        if isinstance(value, Address):
            table[key] = str(value)
            continue
        checked = option.checked(value)
        if checked == option.default and option.kind is not Path:
            continue
        values = checked if option.is_repeatable else [checked]
        written = [_as_written(option, single, folder) for single in values]
        if written:
            table[key] = written[0] if len(written) == 1 else written
    return table


def _as_written(option: Option, value: object, folder: Path) -> object:
    if isinstance(value, bool | int | float):
        return value
    # The text of an Address has no password and no query.
    return with_paths(option, str(value), lambda text: _relative(text, folder), os.path.exists)


def _relative(text: str, folder: Path) -> str:
    """Write a path as it is reached from the folder, unless the two have only the file system's root in common."""
    target = home_expanded(text)
    start = folder.absolute()
    end = target.absolute()
    if (folder / os.path.relpath(end, start)).resolve() != target.resolve():  # a link lies on the way
        start = folder.resolve()
        end = target.resolve()
    if os.path.commonpath([start, end]) == end.anchor:
        return str(end)
    relative = os.path.relpath(end, start)
    return f"./{relative}" if relative.startswith("~") else relative


def _text_of(path: Path) -> str:
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise RunError(
            f"Cannot read {path}: {brief(error)}.", "Give a study file, such as model/study.toml."
        ) from error
    except UnicodeDecodeError as error:
        raise RunError(f"{path} is not text in UTF-8.", "Give a study file, saved as UTF-8.") from error


def _tables_of(path: Path, command: str, value: object) -> list[dict[str, Any]]:
    tables: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(table, dict) for table in tables):
        raise RunError(f"In {path}, {command} belongs to no step.", "Put it under a heading such as [train].")
    if command not in step_options():
        raise RunError(f"{path} has a table [{command}], which is no step.", _hint(command, step_options()))
    return tables


def _hint(name: str, known: Collection[str]) -> str:
    meant = likely_meant(name, known)
    return f"Did you mean {meant}?" if meant else f"Choose from {', '.join(known)}."


def _options(command: str, table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Check a step's table, and turn it into the command's arguments."""
    declared = step_options()[command]
    for key in table:
        if key not in declared:
            raise RunError(f"There is no key {key!r}.", _hint_for_key(key, declared))
    options = {}
    for key, option in declared.items():
        if key in table:
            options[option.name] = _value(key, option, table[key], folder)
        elif option.default is MISSING:
            raise RunError(f"The key {key} is missing.", "Add it.")
        elif isinstance(option.default, Path):
            options[option.name] = str(folder / option.default)
    return options


def _hint_for_key(key: str, declared: Mapping[str, Option]) -> str:
    """Suggest a key. The user may have written the command line's flag, where that is another word."""
    key_of_flag = {}
    for name, option in declared.items():
        for flag in option.flags:
            key_of_flag[flag.lstrip("-")] = name
    if key in key_of_flag:
        return f"Did you mean {key_of_flag[key]}?"
    return _hint(key, declared)


def _value(key: str, option: Option, value: object, folder: Path) -> object:
    """Check the value of one key, and make its paths absolute."""

    def absolute(text: str) -> str:
        return os.path.normpath(folder / home_expanded(text))

    def exists(text: str) -> bool:
        return os.path.exists(absolute(text))  # noqa: PTH110  False for a name too long

    if option.name == "weights" and option.is_repeatable and isinstance(value, dict):
        value = [f"{name}={path}" for name, path in value.items()]
    values = list(value) if option.is_repeatable and isinstance(value, list) else [value]
    for index, single in enumerate(values):
        _require_type(key, option, single)
        if isinstance(single, str):
            values[index] = with_paths(option, single, absolute, exists)
    result = values if option.is_repeatable else values[0]
    option.checked(result)
    return result


def _require_type(key: str, option: Option, value: object) -> None:
    if value == A_DATA_FRAME:
        raise RunError(
            f"{key} was a pandas table, of which no copy was kept.",
            f"Save that table as a file, and write its path in place of {A_DATA_FRAME}.",
        )
    if option.kind is bool:
        is_right = isinstance(value, bool)
        wanted = "true or false, without quotes"
    elif option.kind in (int, float):
        is_right = type(value) in (int, float)
        wanted = "a number, without quotes"
    else:
        # A class may well be a number, and a sample mostly is.
        is_number = option.name in ("classes", "positive", "sample") and type(value) is int
        is_right = isinstance(value, str) or is_number
        wanted = "text in quotes, or a list of such" if option.is_repeatable else "one text, in quotes"
    if not is_right:
        raise RunError(f"{key} cannot be {value!r}.", f"Give {wanted}.")
