"""A model remembers the kinds of slide that it was trained on, such as a stain, and answers only for those."""

import re
from collections.abc import Mapping, Sequence

from wsi_features.base.errors import RunError
from wsi_features.features.kinds import ways_to_choose
from wsi_features.tables.cells import is_blank, value_key
from wsi_features.training.cases import Candidates

Kinds = dict[str, list[str]]  # by column, its values


def kinds_to_remember(cases: Candidates, pooled: Sequence[str]) -> Kinds:
    """Collect the training slides' kinds, in the columns in which the listed slides had several."""
    listed = cases.table.kinds(list(cases.patient_of)) if cases.left_out else {}
    kinds = {title: _words(cases, title) for title in dict.fromkeys([*pooled, *listed])}
    return {title: values or [""] for title, values in kinds.items() if values or "" in listed.get(title, ())}


def require_trained_kinds(cases: Candidates, trained: Mapping[str, Sequence[str]], pooled: Sequence[str]) -> None:
    """Refuse slides of a kind that the model was not trained on."""
    allowed = set(map(cases.table.find_title, pooled))
    for name, kinds in trained.items():
        title = cases.table.find_title(name)
        if not title or title in allowed:
            continue
        if others := [kind for kind in _words(cases, title) if value_key(kind) not in map(value_key, kinds)]:
            raise RunError(
                f"The model was trained on slides whose {title} is {' or '.join(kinds) or 'blank'}, not {others[0]}.",
                ways_to_choose(title, kinds),
            )


def _words(cases: Candidates, title: str) -> list[str]:
    """List a column's values, without the numbers: the model's recipe is what checks a field of view."""
    return sorted({cell for cell in cases.cells(title).values() if not is_blank(cell) and re.search(r"[^\d.,]", cell)})
