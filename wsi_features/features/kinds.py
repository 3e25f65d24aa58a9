"""Refusing to join slides of unlike kinds, such as two stains, without being told to."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from wsi_features.base.errors import RunError
from wsi_features.tables.slides import SlideTable

_LISTED_KINDS = 8


def require_alike(table: SlideTable, groups: Iterable[Collection[str]], pooled: Sequence[str], what: str) -> list[str]:
    """Refuse a group of slides that holds several kinds, unless `pooled` names their column. `what` would join them.

    Returns the columns in which the slides are of several kinds.
    """
    groups = [group for group in groups if len(group) > 1]
    if not groups:
        return []
    allowed = {table.find_title(name) for name in pooled}
    mixtures = table.kinds(slide_id for group in groups for slide_id in group)
    for title, slides_by_kind in mixtures.items():
        if title in allowed:
            continue
        kind_of = {slide_id: kind for kind, slides in slides_by_kind.items() for slide_id in slides}
        for group in groups:
            kinds = defaultdict(list)
            for slide_id in group:
                if slide_id in kind_of:
                    kinds[kind_of[slide_id]].append(slide_id)
            if len(kinds) > 1:
                raise _refusal(title, kinds, what)
    return list(mixtures)


def ways_to_choose(title: str, kinds: Sequence[str]) -> str:
    choices = " or ".join(f"--where {shlex.quote(f'{title}={kind}')}" for kind in kinds)
    return f"Choose a kind, with {choices}. If they are meant to be used together, add --pool {shlex.quote(title)}."


def _refusal(title: str, kinds: Mapping[str, list[str]], what: str) -> RunError:
    commonest = sorted(kinds, key=lambda kind: -len(kinds[kind]))[:_LISTED_KINDS]
    counts = ", ".join(f"{len(kinds[kind]):,} are {kind or 'blank'} (such as {kinds[kind][0]})" for kind in commonest)
    return RunError(f"{what} would join slides of unlike kinds by {title}: {counts}.", ways_to_choose(title, commonest))
