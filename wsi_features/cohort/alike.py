"""Refusing to join slides of unlike kinds, such as two stains, without being told to."""

import shlex
from collections.abc import Collection, Iterable, Sequence

from wsi_features.cohort.reader import Cohort
from wsi_features.engine.reasons import EXAMPLES, some_of
from wsi_features.errors import RunError


def require_alike(cohort: Cohort, groups: Iterable[Collection[str]], pooled: Sequence[str], what: str) -> None:
    """Refuse a group of slides that holds several kinds, unless `pooled` names their column. `what` would join them."""
    groups = [group for group in groups if len(group) > 1]
    if not groups:
        return
    allowed = {cohort.table.find_title(name) or name for name in pooled}
    for title, slides_by_value in cohort.table.kinds([name for group in groups for name in group]).items():
        if title in allowed:
            continue
        value_of = {name: value for value, slides in slides_by_value.items() for name in slides}
        for group in groups:
            examples = {value_of[name]: name for name in group if name in value_of}
            if len(examples) > 1:
                raise _refusal(title, examples, what)


def _refusal(title: str, examples: dict[str, str], what: str) -> RunError:
    shown = some_of([f"{name} has {value}" for value, name in examples.items()])
    choices = " or ".join(f"--where {shlex.quote(f'{title}={value}')}" for value in list(examples)[:EXAMPLES])
    return RunError(
        f"{what} would join slides that differ in {title}: {shown}.",
        f"Choose one kind with {choices}. If they are meant to be used together, add --pool {shlex.quote(title)}.",
    )
