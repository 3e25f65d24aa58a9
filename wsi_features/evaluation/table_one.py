"""Table 1: who the patients are, by their outcome or by their part in a fixed split."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from wsi_features.evaluation.prediction_table import case_rows
from wsi_features.evaluation.scored import Scored
from wsi_features.evaluation.statistics.survival import kaplan_meier
from wsi_features.tables.groups import MOST_NUMBERED_GROUPS, in_order, numbers_or_classes
from wsi_features.training.study import Study
from wsi_features.training.targets import Target

MISSING = "missing"
_PREFIXES = ("describe:", "covariate:", "subgroup:", "site:")  # of one title, the first is shown
_PARTS = {"train": "training", "val": "validation", "test": "test"}
_LISTED_SITES = 10
Groups = Mapping[str, np.ndarray]  # by a column's title, which cases it holds


class CharacteristicRow(NamedTuple):
    characteristic: str
    level: str  # a class, or what the cells hold
    cells: list[str]


class TableOne(NamedTuple):
    columns: list[str]
    rows: list[CharacteristicRow]


def table_one(table: pd.DataFrame, scored: Scored, study: Study | None, name: str) -> TableOne:
    """Describe the scored patients, and those of a fixed split who were trained on. Without labels, describe all."""
    cases = _cases(table, scored, study)
    titles = []
    for prefix in _PREFIXES:
        titles += [title for title in cases.columns if title.startswith(prefix)]
    cases = cases.reindex(columns=["case_id", "part", "label", "event", *titles])
    # A patient counts once, unless the slides of one differ in what the table shows.
    patients = cases.drop_duplicates()
    counts_patients = patients["case_id"].is_unique
    if counts_patients:
        cases = patients
    target = scored.target
    groups = _groups(cases, target, name)
    patient_counts = [str(cases["case_id"][in_group].nunique()) for in_group in groups.values()]
    rows = [CharacteristicRow("Patients", "n", patient_counts)]
    if not counts_patients:
        slide_counts = [str(in_group.sum()) for in_group in groups.values()]
        rows.append(CharacteristicRow("Slides, which are counted below", "n", slide_counts))
    if len(scored.case_ids):
        rows += _outcome_rows(cases, target, name, groups, scored.time_unit)
    shown: dict[str, pd.Series] = {}
    for title in titles:
        prefix, _, plain = title.partition(":")
        is_site = prefix == "site"
        if plain in shown:
            continue
        if is_site and any(cases[title].equals(column) for column in shown.values()):
            continue
        shown[plain] = cases[title]
        rows += _column_rows(plain, cases[title], groups, is_site=is_site)
    return TableOne(list(groups), rows)


def _cases(table: pd.DataFrame, scored: Scored, study: Study | None) -> pd.DataFrame:
    """Make a row for each case. Its column `part` says what it was used for."""
    if study and study.folds and study.folds.is_fixed:  # the table of predictions lacks the training patients
        cases = pd.DataFrame(case_rows(study)).assign(part="")
        for role, part in _PARTS.items():
            cases.loc[study.folds.with_role(role), "part"] = part
        return cases
    keys = ["case_id", "slide_id"] if "slide_id" in table else ["case_id"]
    cases = table.groupby(keys, as_index=False).first().assign(part="test")
    if not len(scored.case_ids):
        return cases
    is_scored = cases[keys[-1]].isin(scored.ids) & cases["case_id"].isin(scored.case_ids)
    if study or "fitted" not in cases:
        return cases[is_scored]
    is_fitted = cases["fitted"].eq(True)
    cases.loc[is_fitted, "part"] = "training"
    return cases[is_scored | is_fitted]


def _groups(cases: pd.DataFrame, target: Target, name: str) -> Groups:
    """Choose the table's columns: all cases, and then those of each part of a fixed split or of each outcome."""
    groups = {"all": pd.Series(True, cases.index)}
    if cases["part"].nunique() > 1:
        groups |= {part: cases["part"] == part for part in _PARTS.values()}
    elif target.task == "survival" and len(target.values):
        events = cases["event"].astype(float)
        groups["event"] = events == 1
        groups["censored"] = events == 0
    elif len(target.values):
        groups |= {f"{name}: {label}": cases["label"] == label for label in target.classes}
    return {title: in_group.to_numpy(bool) for title, in_group in groups.items() if in_group.any()}


def _outcome_rows(
    cases: pd.DataFrame, target: Target, name: str, groups: Groups, unit: str | None
) -> Iterator[CharacteristicRow]:
    labels = cases["label"]
    if target.classes:
        yield from _class_rows(name, labels, {label: [label] for label in target.classes}, groups)
    elif target.task == "regression":
        yield _number_row(name, labels.to_numpy(float), groups)
    else:
        times = labels.to_numpy(float)
        events = cases["event"].astype(float)
        yield from _class_rows("Outcome", events, {"event": [1], "censored": [0]}, groups)
        in_unit = f", {unit}s" if unit else ""
        yield _number_row(f"Time to event or censoring{in_unit}", times, groups)
        # The method needs both outcomes, so it says nothing of a column that has one by design.
        cells = [
            "" if title in ("event", "censored") else _follow_up(times[in_group], events.to_numpy()[in_group])
            for title, in_group in groups.items()
        ]
        yield CharacteristicRow(f"Follow-up{in_unit}", "median (reverse Kaplan-Meier)", cells)
    if labels.isna().any():
        yield _missing_row(name, labels, groups)


def _follow_up(times: np.ndarray, events: np.ndarray) -> str:
    """Give the median of Kaplan and Meier's curve with the outcomes reversed, so that an event censors."""
    known = np.isfinite(times) & np.isfinite(events)
    if not known.any():
        return ""
    followed = kaplan_meier(times[known], events[known] == 0)
    reached = followed.times[followed.shares <= 0.5 + 1e-9]
    return _number(reached[0]) if len(reached) else "not reached"


def _column_rows(title: str, column: pd.Series, groups: Groups, *, is_site: bool) -> Iterator[CharacteristicRow]:
    cells = {str(row): "" if pd.isna(cell) else str(cell) for row, cell in enumerate(column)}
    labels = numbers_or_classes(title, cells)
    values: pd.Series = pd.Series([labels.values.get(row) for row in cells], dtype=float)
    has_few_values = values.nunique() <= min(MOST_NUMBERED_GROUPS, values.count() / 2)
    are_codes = has_few_values and (values.dropna() % 1 == 0).all()
    if labels.classes:
        values = values.map(dict(enumerate(labels.classes)))
    elif is_site:  # a site 07 is no quantity
        values = pd.Series(list(cells.values())).where(values.notna())
    elif are_codes:
        values = values.map("{:.0f}".format, na_action="ignore")
    else:
        yield _number_row(title, values.to_numpy(), groups)
    if labels.classes or is_site or are_codes:
        yield from _class_rows(title, values, _levels(values, is_site=is_site), groups)
    yield _missing_row(title, values, groups)


def _levels(values: pd.Series, *, is_site: bool) -> dict[str, list[object]]:
    """Give each class a row, but the smallest of many sites one row together."""
    names = in_order(values.dropna())
    if not is_site or len(names) <= _LISTED_SITES + 1:
        return {name: [name] for name in names}
    counts = values.value_counts()
    names.sort(key=lambda name: -counts[name])
    others = names[_LISTED_SITES:]
    levels: dict[str, list[object]] = {name: [name] for name in names[:_LISTED_SITES]}
    return levels | {f"{len(others)} others": list(others)}


def _class_rows(
    title: str, values: pd.Series, levels: Mapping[str, list[object]], groups: Groups
) -> Iterator[CharacteristicRow]:
    is_known = values.notna().to_numpy()
    for level, members in levels.items():
        is_member = values.isin(members).to_numpy()
        cells = [_share(is_member[in_group & is_known]) for in_group in groups.values()]
        yield CharacteristicRow(title, level, cells)


def _share(is_member: np.ndarray) -> str:
    return f"{is_member.sum()} ({is_member.mean():.1%})" if len(is_member) else ""


def _number_row(title: str, values: np.ndarray, groups: Groups) -> CharacteristicRow:
    is_known = np.isfinite(values)
    cells = [_quartiles(values[in_group & is_known]) for in_group in groups.values()]
    return CharacteristicRow(title, "median (quartiles)", cells)


def _quartiles(values: np.ndarray) -> str:
    if not len(values):
        return ""
    median, low, high = np.quantile(values, [0.5, 0.25, 0.75])
    return f"{_number(median)} ({_number(low)} to {_number(high)})"


def _number(value: float) -> str:
    """Keep three digits, and all that stand before the point."""
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _missing_row(title: str, values: pd.Series, groups: Groups) -> CharacteristicRow:
    return CharacteristicRow(title, MISSING, [str(values[in_group].isna().sum()) for in_group in groups.values()])
