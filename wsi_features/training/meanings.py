"""What the usual words of a clinical table mean. Where a word leaves it open, the user is asked."""

import re
import shlex
from collections.abc import Collection, Mapping

from wsi_features.base.errors import RunError
from wsi_features.tables.cells import folded

_FLAGS = {True: r"1([.,]0*)?|true|yes|y", False: r"0([.,]0*)?|false|no|n"}
_EVENT_WORDS = {True: r"dead|died|deceased|death|event", False: r"alive|living|censored|no event"}
_NEGATION = r"no|not|non\w*|never|without|w/o|free|\w+free"
# Titles under which 1 is the event, and words that leave that open. Registries code the living as 1 in vital status.
_EVENT_TITLE = (
    r"\w*(event|dead|death|died|deceased|mortality|relapse|recur|progress|metasta|fail|status)\w*"
    r"|os|dss|css|pfs|pfi|dfs|dfi|rfs|efs|bcr|e|delta|fustat"
)
_OPEN_TITLE = rf"{_NEGATION}|\w*(alive|living|surviv|vital|cens)\w*"
_CENSORED_TITLE = r"(.* )?(is)?(censorship|censored)"
_POSITIVE = (
    r"(tumou?r|cancer|carcinoma|malignan|metasta|mut|pos|abnormal|amplif|respon|recur|relaps|progress|high|msi|dmmr)\w*"
    r"|yes|y|true|dead|deceased|present|case|with"
)
_NEGATIVE = (
    rf"{_NEGATION}|(neg|normal|benign|wild|mss|pmmr|healthy|control|absen|alive|living)\w*"
    r"|un(mut|methyl|amplif|affect|involv|respons|detect|alter)\w*|low|lowgrade|wt|false"
)


def words_of(text: str) -> list[str]:
    """Split a title or a name into its words, in lower case. `isAlive` has two."""
    return re.findall(r"w/o|[^\W_]+", folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)))


def flag_of(cell: str) -> bool | None:
    """Read 1, yes or true, and their opposites."""
    return _meaning_among(_FLAGS, folded(cell))


def _meaning_among(patterns: Mapping[bool, str], text: str) -> bool | None:
    for meaning, pattern in patterns.items():
        if re.fullmatch(pattern, text):
            return meaning
    return None


def finding_of(name: str) -> int:
    """Return 1 for a class that names a finding, -1 for one that denies it, as "tumour free" does, and else 0."""
    if folded(name) == "n" or folded(name).endswith(("-", "(-)")) or _has(name, _NEGATIVE):
        return -1
    if folded(name).endswith(("+", "(+)")) or _has(name, _POSITIVE):
        return 1
    return 0


def events_of(title: str, cells: Collection[str]) -> dict[str, bool]:
    """Say of each value of a column whether it means that the event happened."""
    return {cell: _is_event(title, cell, cells) for cell in cells}


def _is_event(title: str, cell: str, cells: Collection[str]) -> bool:
    code, colon, word = folded(cell).rpartition(":")  # as in cBioPortal's 1:DECEASED
    said_in_words = _meaning_among(_EVENT_WORDS, word.strip())
    if said_in_words is not None:
        return said_in_words
    flag = flag_of(code if colon else cell)
    if flag is None:
        raise RunError(
            f"The column {title} holds {cell!r}, which does not say whether the event happened.",
            f"Write 1 if the event happened, and 0 if not; or name its value, as in {_event_options(title, cells)}.",
        )
    if colon:
        expected_finding = 1 if flag else -1
        if finding_of(word) == expected_finding:
            return flag
    else:
        one_is_event = _meaning_of_one(title)
        if one_is_event is not None:
            return flag == one_is_event
    raise RunError(
        f"In a column called {title}, {cell!r} may mean that the event happened, or that it did not.",
        f"Name the value that means that it happened, as in {_event_options(title, cells)}.",
    )


def _meaning_of_one(title: str) -> bool | None:
    """Whether 1 or yes under this title is the event. None says that the title does not tell."""
    words = words_of(title)
    if re.fullmatch(_CENSORED_TITLE, " ".join(words)):
        return None if _has(title, r"no|not|non|un") else False
    if words[-1:] == ["event"] and not _has(title, r"no|not|non|without|cens\w*|alive"):
        return True  # as in progression_free_survival_event
    if _has(title, _EVENT_TITLE) and not _has(title, _OPEN_TITLE):
        return True
    return None


def _has(text: str, pattern: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in words_of(text))


def _event_options(title: str, cells: Collection[str]) -> str:
    return " or ".join(f"--event {shlex.quote(f'{title}={cell}')}" for cell in sorted(cells)[:4])
