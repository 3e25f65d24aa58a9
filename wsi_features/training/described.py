"""The columns by which a study's patients are divided (--subgroup) or described (--describe)."""

from collections.abc import Iterable, Mapping

import numpy as np

from wsi_features.base.errors import RunError
from wsi_features.tables import groups
from wsi_features.tables.slides import SlideTable
from wsi_features.training.cases import Candidates
from wsi_features.training.folds import Folds


def column_in(name: str, table: SlideTable) -> str:
    """Return the column that a subgroup needs, whether it is named or is part of a condition."""
    condition = groups.condition_in(name, table.find_title)
    return condition.name if condition else name


def subgroup_title(name: str, table: SlideTable) -> str:
    """Spell a column or a condition as the results do."""
    return str(groups.condition_in(name, table.find_title) or table.find_title(name) or name)


def read_subgroups(cases: Candidates, names: Iterable[str], folds: Folds | None) -> dict[str, np.ndarray]:
    """Name each case's group in each column, and its side of each condition.

    A prediction has no folds. Its numbers stay as they are, since their median is of all the folder's answers.
    """
    table = cases.table
    tested: list[str] = []
    if folds and folds.is_fixed:
        tested = [cases.ids[case] for case in folds.with_role("test")]
    subgroups = {}
    for name in names:
        condition = groups.condition_in(name, table.find_title)
        if condition:
            title = str(condition)
            by_case = _by_case(cases, groups.sides(condition, table.holds(name, cases.slide_ids)))
        else:
            title = table.title(name)
            cells = _by_case(cases, groups.known_cells(title, cases.cells(title)))
            by_case = groups.split_at_median(title, cells, tested) if folds else cells
        subgroups[title] = np.array([group or groups.UNKNOWN for group in by_case.values()])
    return subgroups


def read_described(cases: Candidates, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Give each case's cell in each column, with no text where it has none."""
    described = {}
    for title in map(cases.table.title, names):
        known = groups.known_cells(title, cases.cells(title))
        groups.require_describable(title, known)
        by_case = _by_case(cases, known)
        holds_numbers = not groups.numbers_or_classes(title, known).classes
        several = [name for name, cell in by_case.items() if " + " in cell]
        if holds_numbers and several:
            raise RunError(
                f"The slides of {several[0]} differ in {title} ({by_case[several[0]]}), so it describes no patient.",
                "Correct the list, or do not --describe the column.",
            )
        described[title] = np.array(list(by_case.values()))
    return described


def _by_case(cases: Candidates, cells: Mapping[str, str]) -> dict[str, str]:
    """Join the distinct values that each case's slides have."""
    return {
        name: " + ".join(sorted({cells[slide_id] for slide_id in slides if slide_id in cells}))
        for name, slides in zip(cases.ids, cases.slides, strict=True)
    }
