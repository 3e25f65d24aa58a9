"""The reasons for which a user's exclusions and conditions leave slides out, in the words of each place."""

from typing import NamedTuple


class Criterion(NamedTuple):
    """`step` names it in messages and in stored files. The methods and the flow figure may word it otherwise."""

    step: str
    in_methods: str
    in_figure: str


def worded_alike(step: str) -> Criterion:
    return Criterion(step, in_methods=step, in_figure=step)


def unknown_value(title: str) -> Criterion:
    step = f"with an unknown {title}"
    return Criterion(step, in_methods=f'with no value in the column "{title}"', in_figure=step)


def unmet(condition: str) -> Criterion:
    step = f"not meeting {condition}"
    in_figure = step
    if condition.endswith("!="):  # COLUMN!= asks only that there be a value
        in_figure = f"without a value of {condition.removesuffix('!=')}"
    return Criterion(step, in_methods=f'not meeting the condition "{condition}"', in_figure=in_figure)
