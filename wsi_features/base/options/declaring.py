"""An option is declared once, as a field of its group. The command line and the Python API follow from that."""

import inspect
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cache, wraps
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, cast, get_args, get_origin, get_type_hints

from wsi_features.base.errors import RunError
from wsi_features.base.memory_table import MemoryTable
from wsi_features.base.remote.address import require_local

T = TypeVar("T")
P = ParamSpec("P")


@dataclass(frozen=True, kw_only=True)
class Option:
    """How one option is spelt, described and checked."""

    help: str
    metavar: str | None = None
    flags: tuple[str, ...] = ()  # if they are not just its name
    choices: tuple[str, ...] = ()
    limits: tuple[float, float] | None = None
    parse: Callable[[Any], Any] | None = None  # checks one value, and returns it as the field holds it
    twice: str = ""  # if a second value is refused rather than warned of, the remedy
    # The rest comes from the field.
    name: str = ""
    kind: Any = str
    is_repeatable: bool = False
    default: Any = None

    @property
    def flag(self) -> str:
        if self.flags:
            return self.flags[0]
        return "--" + self.name.replace("_", "-")

    @property
    def described(self) -> str:
        """Return the help, with whether the option can be repeated and what its default is."""
        text = self.help
        default = self.default
        if self.is_repeatable:
            text += "; repeatable"
            if default:
                default = default[0]
        if default not in (None, (), MISSING) and self.kind is not bool and "default" not in self.help:
            text += f" (default: {default})"
        return text

    def checked(self, value: Any) -> Any:
        """Check a value, and return it as the field holds it. A repeatable option takes one value or several."""
        if not self.is_repeatable:
            return self._check_one(value)
        if isinstance(value, Mapping) and self.metavar == "OLD=NEW":
            value = [f"{old}={'' if new is None else new}" for old, new in value.items()]
        is_single = isinstance(value, str | os.PathLike) or not isinstance(value, Iterable)
        values = [value] if is_single else value
        return tuple(self._check_one(single) for single in values)

    def from_text(self, text: str) -> str | float:
        """Read one word of a command line as the option's type. Its range is checked later, by `checked`."""
        self._require_choice(text)
        if self.kind not in (int, float):
            return text
        try:
            number: float = self.kind(text)
        except ValueError:
            raise self._wrong_type(text) from None
        return number

    def _require_choice(self, value: Any) -> None:
        if self.choices and value not in self.choices:
            raise RunError(f"{self.flag} cannot be {value!r}.", f"Choose from {', '.join(self.choices)}.")

    def _wrong_type(self, value: Any) -> RunError:
        is_share = self.limits is not None and self.limits[1] <= 1
        if self.kind is int:
            remedy = "Give a whole number."
        elif is_share:
            remedy = "Give a number, such as 0.05 for 5%."
        else:
            remedy = "Give a number."
        return RunError(f"{self.flag} cannot be {value!r}.", remedy)

    def _check_one(self, value: Any) -> Any:
        self._require_choice(value)
        if self.parse:
            return self.parse(value)
        if self.kind is Path:
            require_local(value, self.flag)
            return home_expanded(value)
        if self.kind in (int, float):
            return self._number(value)
        if self.kind is bool:
            return bool(value)
        return str(value)

    def _number(self, value: Any) -> float:
        is_real = isinstance(value, numbers.Real)
        if not is_real or (self.kind is int and value % 1):
            raise self._wrong_type(value)
        is_whole = self.kind is int or isinstance(value, numbers.Integral)
        number = int(value) if is_whole else float(value)
        low, high = self.limits or (0, 10**9)
        if not low <= number <= high:
            raise RunError(f"{self.flag} {number} is out of range.", f"Give a value from {low:,} to {high:,}.")
        return number


def option(default: Any, help: str, metavar: str | None = None, **more: Any) -> Any:
    """Declare a field as an option. Its type says what it takes, and a tuple makes it repeatable."""
    return field(default=default, metadata={"option": Option(help=help, metavar=metavar, **more)})


@cache
def options_of(*groups: type) -> dict[str, Option]:
    """Collect the groups' options by name."""
    options = {}
    for group in groups:
        types = get_type_hints(group)
        for member in fields(group):
            if "option" not in member.metadata:
                continue
            kind, is_repeatable = _value_type(types[member.name])
            options[member.name] = replace(
                member.metadata["option"],
                name=member.name,
                kind=kind,
                is_repeatable=is_repeatable,
                default=member.default,
            )
    return options


def _value_type(annotation: Any) -> tuple[Any, bool]:
    """Read from a field's annotation the type of one value, and whether the field holds any number of them."""
    if isinstance(annotation, UnionType):
        alternatives = [kind for kind in get_args(annotation) if kind is not NoneType]
        annotation = alternatives[0]
    if get_origin(annotation) is tuple and get_args(annotation)[-1] is Ellipsis:
        return get_args(annotation)[0], True
    return annotation, False


def build(group: type[T], given: Mapping[str, Any]) -> T:
    """Make a group of options from the values that belong to it. None stands for the default."""
    values = {}
    for name, declared in options_of(cast(type, group)).items():
        if given.get(name) is not None:
            values[name] = declared.checked(given[name])
    return group(**values)


def takes(*groups: type, without: Collection[str] = ()) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Let a function's `**options` be the groups' options, which then show in its signature and its docstring."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        parameter_names = {parameter.name for parameter in named}
        left_out = parameter_names | set(without)
        options = {name: each for name, each in options_of(*groups).items() if name not in left_out and each.help}

        @wraps(function)
        def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
            unknown = keywords.keys() - options.keys() - parameter_names
            if unknown:
                why = ", which only the command line has" if min(unknown) in without else ""
                raise TypeError(f"{function.__qualname__}() got an unexpected keyword argument {min(unknown)!r}{why}")
            return function(*arguments, **keywords)

        parameters = list(named)
        lines = [inspect.getdoc(function) or "", "", "Options, as on the command line:"]
        for name, declared in options.items():
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=declared.default))
            description = declared.described.replace("; repeatable", "; one or a list")
            lines.append(f"    {name}: {description}")
        checked.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        checked.__doc__ = "\n".join(lines)
        return checked

    return decorate


def table_source(value: Any, option_flag: str) -> Path | MemoryTable:
    """Check an option that takes a table: a file or, in Python, a DataFrame."""
    if isinstance(value, MemoryTable):
        return value
    if hasattr(value, "columns") and hasattr(value, "to_csv"):  # without importing pandas
        return MemoryTable.of(value)
    if not isinstance(value, str | os.PathLike):
        raise RunError(f"{option_flag} cannot be a {type(value).__name__}.", "Give a file or a pandas DataFrame.")
    require_local(value, option_flag)
    return home_expanded(value)


def home_expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111  which leaves an unknown ~user alone


def flag(name: str) -> str:
    """Spell an option's Python name as the command line does."""
    if name == "encoders":
        return "--encoder"
    return "--" + name.replace("_", "-")
