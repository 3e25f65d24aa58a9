"""The columns of a user's table of predictions that --subgroup and --describe name."""

import pandas as pd

from wsi_features.base.errors import RunError
from wsi_features.base.options.evaluating import Evaluating
from wsi_features.tables import groups
from wsi_features.tables.cells import is_missing, matching_title, some

_PREFIXES = ("subgroup:", "site:", "covariate:", "describe:")  # of one title, the last is read


def mark_named(table: pd.DataFrame, options: Evaluating) -> None:
    """Add a column `subgroup:<title>` or `describe:<title>` for each name that this table of text has."""
    sources: dict[str, str] = {}  # by a title with or without its prefix, the column that holds its cells
    for prefix in _PREFIXES:
        for column in _titled(table, prefix):
            sources[column.removeprefix(prefix)] = column
    for column in table.columns:
        sources[column] = column

    def find_title(name: str) -> str | None:
        return matching_title(name, sources)

    def cells_of(title: str) -> dict[str, str]:
        return {f"line {line}": cell for line, cell in table[sources[title]].items()}

    for prefix, names in (("subgroup:", options.subgroup), ("describe:", options.describe)):
        for name in names:
            title = find_title(name)
            condition = groups.condition_in(name, find_title)
            if title and (prefix + title not in table or sources[title] == title):
                table[prefix + title] = ["" if is_missing(cell) else cell for cell in cells_of(title).values()]
            elif prefix == "subgroup:" and condition and condition.name in sources:
                cells = cells_of(condition.name)
                holds = condition.test(cells, list(set(cells.values())))
                sides = groups.sides(condition, holds)
                table[f"{prefix}{condition}"] = [sides.get(line, "") for line in cells]


def settle_named(table: pd.DataFrame, options: Evaluating) -> None:
    """Check that the joined table has every named column, and split a subgroup of many numbers at its median."""
    cases = _cases(table)
    for name in options.describe:
        title = _title(table, "describe:", name)
        cells = dict(zip(cases, table[f"describe:{title}"].fillna(""), strict=True))
        groups.require_describable(title, cells)
    for name in options.subgroup:
        title = _title(table, "subgroup:", name)
        cells = dict(zip(cases, table[f"subgroup:{title}"].fillna(""), strict=True))
        group_of = groups.split_at_median(title, groups.known_cells(title, cells))
        table[f"subgroup:{title}"] = cases.map(group_of)


def with_split_subgroups(answers: pd.DataFrame) -> pd.DataFrame:
    """Split each subgroup of many numbers at one median, whichever runs of `predict` gave the answers.

    That is the median of those with a label, as in a fixed split. An earlier release kept only each run's halves.
    """
    cases = _cases(answers)
    tested = set(cases[answers["label"].notna()])
    columns = {}
    for column in _titled(answers, "subgroup:"):
        title = column.removeprefix("subgroup:")
        stated = answers[column].notna() & answers[column].ne(groups.UNKNOWN)
        cells = groups.without_halves(dict(zip(cases[stated], answers[column][stated], strict=True)))
        group_of = groups.split_at_median(title, groups.known_cells(title, cells), tested)
        columns[column] = [group_of.get(case, groups.UNKNOWN) for case in cases]
    return answers.assign(**columns)


def _cases(table: pd.DataFrame) -> "pd.Series[str]":
    """Name each row's case, by its patient and, if the table has one, its slide."""
    if "slide_id" not in table:
        return table["case_id"]
    return table[["case_id", "slide_id"]].astype(str).agg(", ".join, axis=1)


def _titled(table: pd.DataFrame, prefix: str) -> list[str]:
    return [title for title in table.columns if title.startswith(prefix)]


def _title(table: pd.DataFrame, prefix: str, name: str) -> str:
    """Find the title, after that prefix, of the column that a name or a condition means."""
    titles = [title.removeprefix(prefix) for title in _titled(table, prefix)]
    condition = groups.condition_in(name, lambda _: None)
    title = matching_title(name, titles)
    if not title and condition:
        title = matching_title(str(condition), titles)
    if title:
        return title
    column = condition.name if condition and prefix == "subgroup:" else name
    raise RunError(f"No table has a column {column}.", f"Choose from {some(list(table.columns), 20)}.")
