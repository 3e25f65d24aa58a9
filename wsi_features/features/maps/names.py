"""Names of maps and of their classes, in which letter case and spacing do not count."""

from collections.abc import Collection, Iterable

from wsi_features.base.errors import RunError
from wsi_features.slides.tissue.annotations import class_key


def twins_of(name: str, names: Iterable[str]) -> list[str]:
    """List the other spellings of this name."""
    return [other for other in dict.fromkeys(names) if other != name and class_key(other) == class_key(name)]


def one_called(name: str, names: Collection[str]) -> str | None:
    """Find the name that is meant. Earlier releases allowed two that differ in case, so the exact one goes first."""
    name = name.strip()
    if name in names:
        return name
    twins = twins_of(name, names)
    if len(twins) > 1:
        raise RunError(f"{name!r} could mean {twins[0]!r} or {twins[1]!r}.", "Write it as the one that you mean.")
    return twins[0] if twins else None
