"""Making one predictions table of several, so that their models are compared on the same patients."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from wsi_features.base.errors import RunError, Warn
from wsi_features.base.options.evaluating import Evaluating
from wsi_features.evaluation.covariate_columns import COVARIATE, with_covariates
from wsi_features.evaluation.horizon_columns import with_one_horizon
from wsi_features.evaluation.named_columns import settle_named
from wsi_features.evaluation.reading import class_called, read_predictions
from wsi_features.evaluation.referral import require_sound_calls
from wsi_features.evaluation.scored import NEW_SITES, classes_in, model_name
from wsi_features.tables.cells import matching_title, some, value_key
from wsi_features.tables.reading import Source
from wsi_features.tables.time_units import differing_units
from wsi_features.training.baseline import require_survival
from wsi_features.training.outcomes import are_grades, positive_class
from wsi_features.training.trained import NO_ENCODER

_SAME_NUMBER = 1e-4  # of a label's size: a program may have rounded it


def joined_table(sources: Sequence[Source], options: Evaluating, warn: Warn) -> pd.DataFrame:
    """Read the tables, give them the same classes, ids and columns, and refuse those that contradict each other."""
    tables = [read_predictions(source, warn, options) for source in sources]
    tasks = [_task(table) for table in tables]
    for source, task in zip(sources, tasks, strict=True):
        if task != tasks[0]:
            raise RunError(f"{sources[0]} predicts {tasks[0]}, and {source} {task}.", "Evaluate them apart.")
    if options.horizon is not None:
        require_survival(tasks[0])
    _name_models(tables, sources)
    tables = _with_same_cases(tables, sources)
    for source, table in zip(sources, tables, strict=True):
        _number_repeats_and_check_rows(table, source)
        if "max_error" in table:
            require_sound_calls(table)
    if classes_in(tables[0]):
        tables = _with_same_classes(tables, sources, options.positive)
    elif options.positive:
        raise RunError("--positive is for two classes.", "Leave it out.")
    elif "event" in tables[0]:
        _require_one_time_unit(tables)
        tables = [_with_risk_groups(table) for table in tables]
        tables = with_one_horizon(tables, options.horizon)
    table = pd.concat(tables, ignore_index=True)
    table = with_covariates(table, options.covariate, warn)
    _agree_on_cases(table)
    _require_sites(table, options.site)
    settle_named(table, options)
    if tasks[0] == "a number" and table["label"].nunique() == 2:
        raise RunError(
            "The label has two values, so it is open what the column prediction holds.",
            f"If it is the probability of {table['label'].max():g}, call it p_{table['label'].max():g}.",
        )
    leading = ["encoder", "model", "case_id", "fold", "label", "prediction"]
    others = [title for title in table.columns if title not in leading]
    return table[leading + others]


def _task(table: pd.DataFrame) -> str:
    if classes_in(table):
        return "classes"
    return "survival" if "event" in table else "a number"


def _name_models(tables: list[pd.DataFrame], sources: Sequence[Source]) -> None:
    """Call a model after its file if it has no name, and add that to a name that several tables have."""
    files = [_file_name(source, number) for number, source in enumerate(sources, 1)]
    if len(set(files)) < len(files):
        files = [f"{name} {number}" for number, name in enumerate(files, 1)]
    for table, name in zip(tables, files, strict=True):
        table["encoder"] = table["encoder"].fillna(NO_ENCODER) if "encoder" in table else NO_ENCODER
        if "model" not in table:
            table["model"] = name
    uses: Counter[tuple[str, str]] = Counter()
    for table in tables:
        uses.update(set(zip(table["encoder"], table["model"], strict=True)))
    for table, name in zip(tables, files, strict=True):
        keys = zip(table["encoder"], table["model"], strict=True)
        table["model"] = [f"{model} ({name})" if uses[encoder, model] > 1 else model for encoder, model in keys]


def _file_name(source: Source, number: int) -> str:
    if not isinstance(source, Path):
        return f"table {number}"
    return source.absolute().parent.name if source.stem == "predictions" else source.stem


def _with_same_cases(tables: list[pd.DataFrame], sources: Sequence[Source]) -> list[pd.DataFrame]:
    """Agree on whether a case is a patient or a slide, and spell the ids as the first table does."""
    if not all("slide_id" in table for table in tables):
        for source, table in zip(sources, tables, strict=True):
            if "slide_id" in table and (table.groupby("case_id")["slide_id"].nunique() > 1).any():
                raise RunError(
                    f"{source} has a row for each slide, and another table one for each patient.",
                    "Give all tables a row for each patient, or all a column slide_id.",
                )
        tables = [table.drop(columns="slide_id", errors="ignore") for table in tables]
    for title in _keys(tables[0]):
        known = _by_key(tables[0][title])
        for table in tables[1:]:
            spellings = {name: known[key] for key, name in _by_key(table[title]).items() if key in known}
            table[title] = [spellings.get(name, name) for name in table[title]]
    for source, table in zip(sources, tables, strict=True):
        if set(table["case_id"]).isdisjoint(tables[0]["case_id"]):
            raise RunError(
                f"{sources[0]} and {source} have no patient in common: one has {tables[0]['case_id'].iloc[0]}, and the "
                f"other {table['case_id'].iloc[0]}.",
                "Write the ids alike, or evaluate the tables apart.",
            )
    return tables


def _by_key(ids: pd.Series) -> dict[str, str]:
    """Index the ids by what letter case and a spreadsheet do not change, unless two are alike in that."""
    keys = {name: value_key(name) for name in ids.unique()}
    uses = Counter(keys.values())
    return {key: name for name, key in keys.items() if uses[key] == 1}


def _keys(table: pd.DataFrame) -> list[str]:
    """List the columns that name a case."""
    return [title for title in ("case_id", "slide_id") if title in table]


def _run_keys(table: pd.DataFrame) -> list[str]:
    """List the columns that name one model's answers in one repeat."""
    return [title for title in ("encoder", "model", "repeat") if title in table]


def _number_repeats_and_check_rows(table: pd.DataFrame, source: Source) -> None:
    """Number the repeats from 0, and refuse a patient in two folds or a case with two rows."""
    if "repeat" in table:
        table["repeat"] = table["repeat"].rank(method="dense") - 1
    run = _run_keys(table)
    for title in ("fold", f"{NEW_SITES}fold"):
        if title not in table:
            continue
        is_split = table.groupby([*run, "case_id"])[title].transform("nunique") > 1
        if is_split.any():
            row = table[is_split].iloc[0]
            folds = table[title][table["case_id"] == row["case_id"]].dropna().unique()
            raise RunError(
                f"{source}: the patient {row['case_id']} lies in the folds {some(sorted(folds))} of "
                f"{model_name(row['encoder'], row['model'])}.",
                "Keep each patient in one fold, and give only the row of the model that did not see that patient. "
                "Tell several cross-validations apart by a column repeat.",
            )
    is_repeated = table.duplicated([*run, *_keys(table)])
    if is_repeated.any():
        line = table.index[is_repeated][0]
        raise RunError(
            f"{source}: line {line} is a second row for {table['case_id'][line]}.",
            "Give each patient one row, or tell the rows apart by a column model, repeat or slide_id.",
        )


def _with_same_classes(tables: list[pd.DataFrame], sources: Sequence[Source], named: str | None) -> list[pd.DataFrame]:
    classes = classes_in(tables[0])
    tables = [_respelled(table, classes, source) for source, table in zip(sources, tables, strict=True)]
    if len(classes) > 2:
        if named:
            raise RunError(f"--positive is for two classes, and there are {len(classes)}.", "Leave it out.")
        is_ordered = _are_ordered(tables, classes)
        return [_with_likeliest(table, classes).assign(ordered=is_ordered) for table in tables]
    positive = _positive(tables, classes, named)
    return [_with_two_calls(table, classes, positive) for table in tables]


def _are_ordered(tables: list[pd.DataFrame], classes: list[str]) -> bool:
    """Whether the classes are grades, by the first table that says so, or else by their names."""
    for table in tables:
        if "ordered" in table:
            return bool(table["ordered"].all())
    return are_grades(classes) and classes == sorted(classes)


def _respelled(table: pd.DataFrame, classes: list[str], source: Source) -> pd.DataFrame:
    """Spell a table's classes as `classes` does, in its titles and in its cells."""
    names = {name: class_called(name, classes) for name in classes_in(table)}
    if Counter(names.values()) != Counter(classes):
        raise RunError(
            f"{source} has the classes {some(list(names), 8)}, and the first table {some(classes, 8)}.",
            "Name the classes alike, or evaluate the tables apart.",
        )
    new_titles: dict[str, str] = {}
    for prefix in ("", NEW_SITES):
        for kind in ("p_", "prior_", "limit_"):
            new_titles |= {f"{prefix}{kind}{old}": f"{prefix}{kind}{new}" for old, new in names.items()}
    table = table.rename(columns=new_titles)
    for title in ("label", "prediction", "positive", f"{NEW_SITES}prediction"):
        if title in table:
            table[title] = table[title].map(names).astype(object)
    for title in table.columns.intersection(["call", f"{NEW_SITES}call"]):
        table[title] = table[title].replace(names)
    table.attrs["named_class"] = names.get(table.attrs.get("named_class", ""))
    return table


def _positive(tables: list[pd.DataFrame], classes: list[str], named: str | None) -> str:
    """Choose the positive class: as it is given, as the tables state it, or as `train` would."""
    choices = " or ".join(f"--positive {shlex.quote(name)}" for name in classes)
    if named is not None:
        positive = class_called(named, classes)
        if positive is None:
            raise RunError(f"--positive {named} is no class of the tables.", f"Give {choices}.")
        return positive
    stated: set[str] = set()
    for table in tables:
        if "positive" in table:
            stated.update(table["positive"].dropna())
    if not stated:  # a table with one column of probabilities has named its positive class by that
        stated = {table.attrs["named_class"] for table in tables} - {None}
    if len(stated) > 1:
        raise RunError("The tables differ in which class is positive.", f"Give {choices}.")
    if stated:
        return str(stated.pop())
    values = (tables[0]["label"].dropna() == classes[1]).to_numpy(int)
    if all(name.isdecimal() for name in classes):
        return max(classes, key=int)
    return classes[positive_class(classes, values, None, False)]


def _with_two_calls(table: pd.DataFrame, classes: list[str], positive: str) -> pd.DataFrame:
    """Keep the table's calls, or make them by its threshold, or by 0.5. Then state the threshold for `positive`."""
    stated_positive = pd.Series(table.attrs["named_class"] or positive, table.index)
    if "positive" in table:
        stated_positive = table["positive"].fillna(stated_positive)
    is_flipped = stated_positive != positive  # those rows' thresholds are for the other class
    negative = classes[1 - classes.index(positive)]
    for prefix in _prediction_prefixes(table):
        calls = table.get(f"{prefix}prediction", pd.Series(None, table.index, object))
        thresholds = table.get(f"{prefix}threshold", pd.Series(np.nan, table.index))
        thresholds = thresholds.mask(calls.isna() & thresholds.isna(), 0.5)
        _require_probabilities(thresholds)
        probabilities = table[f"{prefix}p_{positive}"].mask(is_flipped, table[f"{prefix}p_{negative}"])
        is_positive = (probabilities >= thresholds) != is_flipped
        by_threshold = pd.Series(np.where(is_positive, positive, negative), table.index)
        table[f"{prefix}prediction"] = calls.fillna(by_threshold)
        table[f"{prefix}threshold"] = thresholds.mask(is_flipped, 1 - thresholds)
    return table.assign(positive=positive)


def _require_probabilities(thresholds: pd.Series) -> None:
    is_bad = (thresholds < 0) | (thresholds > 1)
    if is_bad.any():
        raise RunError(f"The threshold {thresholds[is_bad].iloc[0]:g} is no probability.", "Give one from 0 to 1.")


def _with_likeliest(table: pd.DataFrame, classes: list[str]) -> pd.DataFrame:
    """Keep the table's calls, or call the class with the highest probability over its prior."""
    for prefix in _prediction_prefixes(table):
        probabilities = table[[f"{prefix}p_{name}" for name in classes]].to_numpy(float)
        priors = table.reindex(columns=[f"{prefix}prior_{name}" for name in classes]).fillna(1).to_numpy(float)
        class_numbers = (probabilities / priors).argmax(axis=1)
        likeliest = pd.Series(np.array(classes)[class_numbers], table.index)
        table[f"{prefix}prediction"] = table.get(f"{prefix}prediction", likeliest).fillna(likeliest)
    return table


def _require_one_time_unit(tables: list[pd.DataFrame]) -> None:
    cells: set[str] = set()
    for table in tables:
        if "time_unit" in table:
            cells.update(table["time_unit"].dropna())
    units = differing_units(cells)
    if units:
        raise RunError(f"The column time_unit has {units}.", "Convert all the times to one unit, and write that there.")


def _with_risk_groups(table: pd.DataFrame) -> pd.DataFrame:
    """Keep the table's groups, or split at its threshold, or at the median of each fold."""
    run = _run_keys(table)
    for prefix in _prediction_prefixes(table):
        if f"{prefix}risk_group" not in table:
            risks = table[f"{prefix}prediction"]
            medians = table.groupby([*run, f"{prefix}fold"], dropna=False)[f"{prefix}prediction"].transform("median")
            table[f"{prefix}threshold"] = table.get(f"{prefix}threshold", medians).fillna(medians)
            table[f"{prefix}risk_group"] = np.where(risks > table[f"{prefix}threshold"], "high", "low")
    return table


def _prediction_prefixes(table: pd.DataFrame) -> list[str]:
    """List the prefixes of the table's sets of predictions, and refuse a set at new sites that lacks a column."""
    if f"{NEW_SITES}fold" not in table:
        return [""]
    classes = classes_in(table)
    needed = [f"p_{name}" for name in classes] if classes else ["prediction"]
    for title in needed:
        values = table.get(NEW_SITES + title)
        if values is None or (values.isna() & table[f"{NEW_SITES}fold"].notna()).any():
            raise RunError(f"A row has a {NEW_SITES}fold, but no {NEW_SITES}{title}.", "Add it, or remove the first.")
    return ["", NEW_SITES]


def _agree_on_cases(table: pd.DataFrame) -> None:
    """Refuse a case whose outcome or group differs between rows, and give all its rows the first one's value."""
    cases = [table[key] for key in _keys(table)]
    outcomes = ["label", "event"] if "event" in table else ["label"]
    groups = [title for title in table.columns if title.startswith(("site:", COVARIATE, "subgroup:", "describe:"))]
    for title in outcomes + groups:
        values = table[title]
        first = values.groupby(cases).transform("first")
        differs = values.notna() & (values != first)
        if pd.api.types.is_float_dtype(values):
            differs &= ~np.isclose(values, first, rtol=_SAME_NUMBER, atol=0)
        if differs.any():
            names = list(table["case_id"][differs].unique())
            raise RunError(
                f"The rows disagree on the {title} of {len(names):,} patient(s): {names[0]} has both "
                f"{first[differs].iloc[0]} and {values[differs].iloc[0]}.",
                f"Correct {some(names)}, or remove those rows.",
            )
        table[title] = first


def _require_sites(table: pd.DataFrame, names: Sequence[str]) -> None:
    titles = [title.removeprefix("site:") for title in table.columns if title.startswith("site:")]
    for name in names:
        if not matching_title(name, titles):
            raise RunError(f"No table has a column {name}.", f"Choose from {some(list(table.columns), 20)}.")
