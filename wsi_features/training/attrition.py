"""Refusing a step that leaves out much more of one outcome than of the others."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from wsi_features.training.targets import Target

# A difference between the shares that are lost, and the p-value under which that difference is no chance.
_LIMITS = ((0.15, 0.01), (0.5, 0.1))


class UnfairLoss(NamedTuple):
    words: str
    lost: list[str]  # the cases that the worst hit group loses


def outcome_groups(ids: Sequence[str], target: Target) -> dict[str, set[str]]:
    """Group the cases' ids by their outcome, in words."""
    if target.task == "survival":
        names = ["without an event", "with an event"]
        values = target.events
    elif target.task == "regression":
        names = ["with a low value", "with a high value"]
        values = target.values > np.median(target.values)
    else:
        names = [f"of the class {name}" for name in target.classes]
        values = target.values
    groups = {}
    for number, name in enumerate(names):
        groups[name] = {ids[case] for case in np.flatnonzero(values == number).tolist()}
    return groups


def unfair_loss(groups: Mapping[str, set[str]], kept: Collection[str], noun: str) -> UnfairLoss | None:
    """Find a group that loses far more of its members than the others do, and more than chance explains."""
    everyone = set().union(*groups.values())
    gone = everyone.difference(kept)
    for name, members in groups.items():
        rest = everyone - members
        if members.isdisjoint(gone) or not rest:
            continue
        from scipy.stats import fisher_exact

        lost = len(members & gone)
        others_lost = len(rest & gone)
        gap = lost / len(members) - others_lost / len(rest)
        p_value = fisher_exact([[lost, len(members) - lost], [others_lost, len(rest) - others_lost]]).pvalue
        if any(gap >= least and p_value < level for least, level in _LIMITS):
            words = f"{lost:,} of {len(members):,} {noun}s {name} are left out"
            return UnfairLoss(f"{words}, and {others_lost:,} of the {len(rest):,} others", sorted(members & gone))
    return None
