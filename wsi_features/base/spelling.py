"""Guess which name a mistyped one was meant to be. A wrong hint is worse than none."""

import difflib
from collections.abc import Iterable

_LEAST_SIMILARITY = 0.8  # difflib's own 0.6 takes `where` for `workers`
_FEWEST_LETTERS = 3


def likely_meant(typed: str, names: Iterable[str]) -> str | None:
    """Return the name that `typed` misspells, shortens or lengthens, if there is one."""
    word = _plain(typed)
    if len(word) < _FEWEST_LETTERS:
        return None
    known: dict[str, str] = {}
    for name in names:
        known.setdefault(_plain(name), name)  # of two spellings, the first is the usual one
    close = difflib.get_close_matches(word, known, n=1, cutoff=_LEAST_SIMILARITY)
    if close:
        return known[close[0]]
    related = [name for name in known if _is_swapped(word, name) or _is_stem(word, name) or _is_stem(name, word)]
    if len(related) == 1:
        return known[related[0]]
    return None


def _plain(name: str) -> str:
    # The dashes that every flag begins with would make any two look similar.
    return name.lstrip("-").lower().replace("_", "-")


def _is_swapped(word: str, name: str) -> bool:
    """Tell whether two neighbouring letters are swapped, which makes short names look quite different."""
    return any(word[:at] + word[at + 1] + word[at] + word[at + 2 :] == name for at in range(len(word) - 1))


def _is_stem(stem: str, word: str) -> bool:
    return len(stem) >= _FEWEST_LETTERS and word.startswith(stem)
