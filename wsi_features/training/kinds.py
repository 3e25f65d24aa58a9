"""Slides of unlike kinds, such as two stains, are used together only when the user says so."""

import re
import shlex
from collections.abc import Mapping, Sequence

from wsi_features.errors import RunError
from wsi_features.tables.cells import is_blank, value_key
from wsi_features.training.cases import Candidates

Kinds = dict[str, list[str]]  # by column, its values
_LISTED_KINDS = 8


def require_one_kind(cases: Candidates, pooled: Sequence[str]) -> list[str]:
    """Refuse a mixture in any column but the pooled ones, and return the columns that do hold one."""
    allowed = set(map(cases.table.find_title, pooled))
    mixtures = cases.table.kinds(cases.slide_ids)
    for title, kinds in mixtures.items():
        if title not in allowed:
            commonest = sorted(kinds, key=lambda kind: -len(kinds[kind]))[:_LISTED_KINDS]
            counts = ", ".join(f"{len(kinds[kind]):,} are {kind}" for kind in commonest)
            raise RunError(
                f"The slides are of unlike kinds by {title}: {counts}. A model would take that for a finding.",
                _remedy(title, commonest),
            )
    return list(mixtures)


def kinds_to_remember(cases: Candidates, pooled: Sequence[str]) -> Kinds:
    """Collect the training slides' kinds, in the columns in which the listed slides had several."""
    listed = cases.table.kinds(list(cases.patient_of)) if cases.left_out else {}
    kinds = {title: _words(cases, title) for title in dict.fromkeys([*pooled, *listed])}
    return {title: values for title, values in kinds.items() if values}


def require_trained_kinds(cases: Candidates, trained: Mapping[str, Sequence[str]], pooled: Sequence[str]) -> None:
    """Refuse slides of a kind that the model was not trained on."""
    allowed = set(map(cases.table.find_title, pooled))
    for name, kinds in trained.items():
        title = cases.table.find_title(name)
        if not title or title in allowed:
            continue
        if others := [kind for kind in _words(cases, title) if value_key(kind) not in map(value_key, kinds)]:
            raise RunError(
                f"The model was trained on slides whose {title} is {' or '.join(kinds)}, not {others[0]}.",
                _remedy(title, kinds),
            )


def _words(cases: Candidates, title: str) -> list[str]:
    """List a column's values, without the numbers: the model's recipe is what checks a field of view."""
    return sorted({cell for cell in cases.cells(title).values() if not is_blank(cell) and re.search(r"[^\d.,]", cell)})


def _remedy(title: str, kinds: Sequence[str]) -> str:
    choices = " or ".join(f"--where {shlex.quote(f'{title}={kind}')}" for kind in kinds)
    return f"Choose a kind, with {choices}. If they are meant to be used together, add --pool {shlex.quote(title)}."
