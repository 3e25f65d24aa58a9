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
    kinds = {}
    for title in dict.fromkeys([*pooled, *listed]):
        values = _words(cases, title)
        if values:
            kinds[title] = values
        elif "" in listed.get(title, ()):
            kinds[title] = [""]
    return kinds


def require_trained_kinds(cases: Candidates, trained: Mapping[str, Sequence[str]], pooled: Sequence[str]) -> None:
    """Refuse slides of a kind that the model was not trained on."""
    allowed = {cases.table.find_title(name) for name in pooled}
    for name, kinds in trained.items():
        title = cases.table.find_title(name)
        if not title or title in allowed:
            continue
        trained_keys = {value_key(kind) for kind in kinds}
        others = [kind for kind in _words(cases, title) if value_key(kind) not in trained_keys]
        if others:
            raise RunError(
                f"The model was trained on slides whose {title} is {' or '.join(kinds) or 'blank'}, not {others[0]}.",
                ways_to_choose(title, kinds),
            )


def _words(cases: Candidates, title: str) -> list[str]:
    """List a column's values, without the numbers: the model's recipe is what checks a field of view."""
    return sorted({cell for cell in cases.cells(title).values() if not is_blank(cell) and re.search(r"[^\d.,]", cell)})
