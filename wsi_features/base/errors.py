"""Errors, sorted by how much they cost: the run, one unit (a slide), or one item (a patch)."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_ADDRESS = re.compile(r"\b((?:https?|s3|gs|az):/+)(?:[^/\s@]*@)?([^\s?'\"]*)(\?[^\s'\"]*[^\s'\".,])?", re.IGNORECASE)
HIDDEN = "..."

Warn = Callable[[str], None]  # tells the user of something that does not stop the work


class WsiFeaturesError(Exception):
    """Every error that a user can act on has a `cause` and a `remedy`."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        cause = without_secrets(cause)
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}".strip()


class RunError(WsiFeaturesError):
    """The run cannot start or go on."""


class WorkerError(RunError):
    """This worker's device or model is broken. Other workers may be well, and take over its slides."""


class NeedsOverwrite(RunError):
    """A stored result is in the way, and --overwrite would make it anew."""


class UnitError(WsiFeaturesError):
    """One slide fails; the rest go on."""


class ModelError(UnitError):
    """The model failed on one slide. Another worker tries it all the same, in case the device was to blame."""


class RemoteError(UnitError):
    """An object store did not give what was asked for. It never costs only a patch, since the patch is not to blame."""


class ItemError(WsiFeaturesError):
    """One patch cannot be read; it is left out and listed."""


@contextmanager
def translating(explain: Callable[[Exception], WsiFeaturesError]) -> Iterator[None]:
    """Turn any error of other people's code into one of ours. Ours pass unchanged.

    This is for code whose errors have no common type: a parser on damaged data, a model, or a network client.
    """
    try:
        yield
    except WsiFeaturesError:
        raise
    except Exception as error:
        raise explain(error) from error


def parsing(kind: type[WsiFeaturesError], cause: str, remedy: str) -> AbstractContextManager[None]:
    """Explain whatever a library raises while it reads a file. Its own words follow `cause`."""
    return translating(lambda error: kind(f"{cause}: {brief(error)}.", remedy))


def if_readable() -> suppress:
    """Leave the block if a library cannot read a file, for a caller to whom absent and damaged are the same.

    On damaged data, h5py, tifffile, pydicom and zipfile raise errors of every type.
    """
    return suppress(Exception)


def without_secrets(text: str) -> str:
    """Hide each address's password and query, since they may be keys."""
    return _ADDRESS.sub(_public_part, text)


def _public_part(address: re.Match[str]) -> str:
    scheme, place, query = address.groups()
    return f"{scheme}{place}?{HIDDEN}" if query else scheme + place


def printable(text: str) -> str:
    """Write out as escapes the characters that would steer a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def brief(error: BaseException) -> str:
    """Turn another library's error into a clause for one of our sentences."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0][:300].rstrip(".")


def as_reportable(error: BaseException) -> WsiFeaturesError:
    """Give an unexpected error a cause and a remedy, so that it can be shown without a traceback."""
    if isinstance(error, WsiFeaturesError):
        return error
    where = f" ({error.filename})" if isinstance(error, OSError) and error.filename else ""
    return RunError(f"{type(error).__name__}: {brief(error)}{where}.", "Add --debug to see where.")


def missing_extra(extra: str, needed_by: str) -> RunError:
    return RunError(
        f"{needed_by} needs the extra {extra!r}, which is not installed.",
        f'In a clone of wsi-features, run: pip install ".[{extra}]"',
    )
