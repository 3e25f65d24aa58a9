"""Reading one table of predictions, ours or another program's, and refusing what could be misread."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from wsi_features.base.errors import RunError, Warn
from wsi_features.base.options.evaluating import Evaluating
from wsi_features.evaluation.named_columns import mark_named
from wsi_features.evaluation.scored import NEW_SITES, classes_in
from wsi_features.store.spreadsheet import FORMULA_STARTS
from wsi_features.tables.cells import (
    folded,
    is_missing,
    matching_title,
    readings,
    some,
    title_key,
    unwrapped,
    value_key,
)
from wsi_features.tables.reading import PREAMBLE_ROWS, Source, padded, read_table
from wsi_features.training.meanings import events_of, flag_of
from wsi_features.training.referral import REFER

_SAME_NAME = ("encoder", "model", "fold", "repeat", "slide_id", "event", "risk_group", "threshold", "horizon")
_SYNONYMS = {
    "case_id": ("case_id", "patient_id", "patient", "case"),
    "label": ("label", "y_true", "true_label", "time"),
    "prediction": ("prediction", "y_pred", "risk", "risk_score"),
    "fold": ("fold", "split"),
}
_FLAGS = ("fitted", "ordered", "unlike_training", "answer")
_TITLES = {name: (name,) for name in (*_SAME_NAME, *_FLAGS, "positive", "time_unit")} | _SYNONYMS
_LIKE_AN_EVENT = r"(is|os|vital)?(cens|censor|censored|censoring|censorship|status|dead|death|died|events?)"
_ROUNDING = 0.02  # by which rounded probabilities may miss a sum of 1
_FORMAT = (
    "Give case_id, label, and p_<class> for classes; prediction for a number; or prediction and event for survival."
)


def read_predictions(source: Source, warn: Warn, options: Evaluating | None = None) -> pd.DataFrame:
    """Read a table into our columns, with numbers as numbers and NaN for no value. Its index is the line's number."""
    table = _cells(source, warn)
    options = options or Evaluating()
    for name in ["site", *options.site]:
        title = matching_title(name, list(table.columns))
        if title:
            table[f"site:{title}"] = table[title].mask(table[title].map(is_missing), "")
    try:
        mark_named(table, options)
        return _typed(_with_our_titles(table))
    except RunError as error:
        raise RunError(f"{source}: {error.cause}", error.remedy) from error


def _header_rank(cells: list[str]) -> int:
    """Count the columns of a predictions table that this row would name, as a header."""
    keys = {title_key(cell) for cell in cells}
    rank = 0
    for synonyms in _TITLES.values():
        if any(title_key(synonym) in keys for synonym in synonyms):
            rank += 1
    return rank


def _cells(source: Source, warn: Warn) -> pd.DataFrame:
    """Read the table as text, from its header on."""
    rows = read_table(source, _header_rank, warn)
    header = max(rows[:PREAMBLE_ROWS], key=lambda row: _header_rank(row.cells), default=None)
    if not header or not _header_rank(header.cells):
        raise RunError(f"{source} has no header of a table of predictions.", _FORMAT)
    titles = [_as_typed(cell) for cell in header.cells]
    for title in titles:
        if title and titles.count(title) > 1:
            raise RunError(f"{source} has two columns called {title}.", "Remove or rename one.")
    rows = [row for row in rows if row.line > header.line and row.cells != header.cells]
    if not rows:
        raise RunError(f"{source} has no rows.", "Give a row for each patient.")
    cells = [[_as_typed(cell) for cell in padded(source, row, len(titles))] for row in rows]
    table = pd.DataFrame(cells, columns=titles, index=[row.line for row in rows], dtype=object)
    return table.loc[:, table.columns != ""].copy()


def _as_typed(cell: str) -> str:
    """Take off what keeps a spreadsheet from running or changing a text."""
    if cell.startswith("'") and cell[1:].lstrip(" ").startswith(FORMULA_STARTS):
        return cell[1:]
    return unwrapped(cell) if cell.startswith("=") else cell


def _with_our_titles(table: pd.DataFrame) -> pd.DataFrame:
    """Rename the columns to our titles, and refuse a table that lacks one or leaves its task open."""
    new_titles = _our_titles(list(table.columns))
    table = table.rename(columns=new_titles)
    if table.columns.has_duplicates:
        repeated = table.columns[table.columns.duplicated()]
        raise RunError(f"Two columns could be {repeated[0]}.", "Remove one.")
    if "p_event" in table and "prediction" not in table and not classes_in(table):
        table["prediction"] = table["p_event"]
    needed = ["case_id", "label"] if classes_in(table) else ["case_id", "label", "prediction"]
    for name in needed:
        if name not in table:
            raise RunError(f"There is no column {name}, only {some(list(table.columns), 8)}.", _FORMAT)
    if classes_in(table):
        return table.drop(columns=["event", "risk_group"], errors="ignore")
    if "event" in table:
        _require_one_time_and_risk(table)
    else:
        _require_no_survival(table, list(new_titles))
    return table


def _our_titles(titles: list[str]) -> dict[str, str]:
    """Map each title that we recognise to ours. Our own title wins over a synonym."""
    new_titles: dict[str, str] = {}
    for name, synonyms in _TITLES.items():
        matches = [title for title in titles if title_key(title) == title_key(name)]
        if not matches:
            synonym_keys = {title_key(synonym) for synonym in synonyms}
            matches = [title for title in titles if title_key(title) in synonym_keys]
        if len(matches) > 1:
            raise RunError(f"Both {matches[0]} and {matches[1]} could be the column {name}.", "Remove or rename one.")
        if matches:
            new_titles[matches[0]] = name
    for title in titles:
        probability = re.fullmatch(r"(?:p|prob|probability)[_ ](.+)", title, re.IGNORECASE)
        if probability:
            new_titles[title] = f"p_{probability[1]}"
    return new_titles


def _require_one_time_and_risk(table: pd.DataFrame) -> None:
    """Beside a time, a label is often its bin; and beside a risk, a prediction is often a time."""
    for name, meaning, others in (("label", "time", ["time"]), ("prediction", "risk", ["risk", "riskscore"])):
        for title in table.columns:
            if title_key(title) in others and not _numbers(table, title).equals(_numbers(table, name)):
                raise RunError(
                    f"Both {name} and {title} could be the {meaning}, and they differ.", "Remove or rename one."
                )


def _require_no_survival(table: pd.DataFrame, used: list[str]) -> None:
    """Refuse to score times as plain numbers because their event has another title, or is missing."""
    signs = [title for title in used if title_key(title) in ("time", "risk", "riskscore")]
    signs += [
        title
        for title in table.columns
        if re.fullmatch(_LIKE_AN_EVENT, title_key(title)) and f"subgroup:{title}" not in table
    ]
    if signs:
        raise RunError(
            f"There is a column {signs[0]}, but no column event.",
            f"Add it: 1 if the event happened, and 0 if not. If this is not survival, rename {signs[0]}.",
        )


def _typed(table: pd.DataFrame) -> pd.DataFrame:
    """Turn each column's text into values, and refuse the first cell that is none."""
    table = _with_fitted_marked(table)
    for title in ("case_id", "slide_id", "model", "fold", "repeat"):
        if title in table and (title == "case_id" or table[title].any()):
            _refuse(table, table[title] == "", title, "is blank", "Fill it in, or remove the row.")
        elif title in table and title != "fold":
            table = table.drop(columns=title)
    is_summary = table["case_id"].map(folded).isin(["total", "sum", "mean", "average"])
    _refuse(table, is_summary, "case_id", "is no patient", "Remove that row.")
    classes = classes_in(table)
    for title in table.columns:
        plain = title.removeprefix(NEW_SITES)
        if _holds_numbers(title, classes, is_survival="event" in table):
            table[title] = _numbers(table, title)
        elif plain in _FLAGS:
            table[title] = _flags(table, title)
        elif title == "event":
            table[title] = _events(table[title])
        else:
            table[title] = table[title].where(table[title] != "")
    if classes:
        return _with_classes(table)
    _refuse(table, table["prediction"].isna(), "prediction", "is blank", "Fill it in, or remove the row.")
    if "event" in table:
        _refuse(table, table["label"] < 0, "label", "is a negative time", "Correct it, or leave it blank.")
    if "risk_group" in table:
        table["risk_group"] = table["risk_group"].fillna("").map(folded)
        _refuse(table, ~table["risk_group"].isin(["high", "low"]), "risk_group", "is no group", "Write high or low.")
    return table


def _holds_numbers(title: str, classes: list[str], *, is_survival: bool) -> bool:
    plain = title.removeprefix(NEW_SITES)
    if title == "horizon":
        return is_survival
    if plain in ("label", "prediction"):
        return not classes
    if plain in ("threshold", "distance", "repeat", "max_error") or plain.startswith(("p_", "prior_")):
        return True
    return any(plain == f"limit_{name}" for name in classes)


def _with_fitted_marked(table: pd.DataFrame) -> pd.DataFrame:
    """Mark the rows of a fixed split's training and validation patients, so that they are not scored."""
    if "fold" not in table:
        return table.assign(fold="")
    names = table["fold"].map(folded)
    for title in table.columns:
        if title_key(title) == "split" and table[title].map(folded).str.fullmatch(r"test(ing)?").any():
            names = table[title].map(folded)  # beside a column fold, which only numbers the split
    has_test = names.str.fullmatch(r"test(ing)?").any() and names.nunique() <= 3
    if not (has_test or names.str.fullmatch(r"train(ing)?").any()):
        return table
    is_fitted = names.str.fullmatch(r"train(ing)?|val|valid|validation|dev|tune|tuning")
    if not is_fitted.any():
        return table
    fitted = table.get("fitted", pd.Series("false", table.index))
    return table.assign(fitted=fitted.mask(is_fitted, "true"))


def _refuse(table: pd.DataFrame, is_bad: "pd.Series[bool]", title: str, fault: str, remedy: str) -> None:
    """Raise an error that names the first bad cell of a column, if there is one."""
    if is_bad.any():
        line = table.index[is_bad][0]
        cell = table[title][line]
        shown = "" if pd.isna(cell) or cell == "" else f" ({cell})"
        raise RunError(f"On line {line}, {title}{shown} {fault}.", remedy)


def _numbers(table: pd.DataFrame, title: str) -> "pd.Series[float]":
    """Read a column with one decimal sign, which is the point unless it has commas."""
    cells = {cell for cell in table[title] if not is_missing(cell)}
    by_cell = {cell: readings(cell) for cell in cells}  # each gives the cell's number by the decimal sign
    remedy = "Write a number."
    if title in ("label", "prediction"):
        remedy += " Classes need their probabilities, in columns called p_<class>."
    unreadable = [cell for cell in cells if not by_cell[cell]]
    _refuse(table, table[title].isin(unreadable), title, "is no number", remedy)
    signs = [sign for sign in ".," if all(sign in by_sign for by_sign in by_cell.values())]
    is_ambiguous = len(signs) > 1 and any("," in cell for cell in cells)
    if not signs or is_ambiguous:
        raise RunError(f"In {title}, it is open whether a comma marks decimals or thousands.", "Write 1234.5.")
    numbers = {cell: float(by_sign[signs[0]]) for cell, by_sign in by_cell.items()}
    return table[title].map(numbers).astype(float)


def _flags(table: pd.DataFrame, title: str) -> "pd.Series[bool]":
    flags = table[title].map({cell: flag_of(cell) if cell else False for cell in set(table[title])})
    _refuse(table, flags.isna(), title, "is neither true nor false", "Write true or false.")
    return flags.astype(bool)


def _events(cells: pd.Series) -> "pd.Series[float]":
    try:
        meanings = events_of("event", {cell for cell in cells if not is_missing(cell)})
    except RunError as error:
        raise RunError(error.cause, "Write 1 if the event happened, and 0 if not.") from error
    return cells.map({cell: float(meaning) for cell, meaning in meanings.items()}).astype(float)


def _with_classes(table: pd.DataFrame) -> pd.DataFrame:
    """Check the probabilities, add the other of two classes if it has no column, and spell each class in one way."""
    classes = classes_in(table)
    _require_probabilities(table, classes)
    if len(classes) == 1:
        named = classes[0]
        other = _other_class(table["label"], named)
        position = list(table.columns).index(f"p_{named}")
        table.insert(position, f"p_{other}", 1 - table[f"p_{named}"])
        table.attrs["named_class"] = named
        classes = [other, named]
    _require_sum_of_one(table, classes)
    _respell_classes(table, classes)
    return table


def _require_probabilities(table: pd.DataFrame, classes: list[str]) -> None:
    remedy = "Give probabilities from 0 to 1, and not logits or percentages."
    for name in classes:
        title = f"p_{name}"
        _refuse(table, table[title].isna(), title, "is no probability", "Fill it in, or remove the row.")
        _refuse(table, ~table[title].between(0, 1), title, "is no probability", remedy)
    for name in classes:
        title = f"{NEW_SITES}p_{name}"
        if title in table:
            _refuse(table, (table[title] < 0) | (table[title] > 1), title, "is no probability", remedy)


def _require_sum_of_one(table: pd.DataFrame, classes: list[str]) -> None:
    sums = table[[f"p_{name}" for name in classes]].sum(axis=1)
    is_off = ~np.isclose(sums, 1, rtol=0, atol=_ROUNDING)
    if is_off.any():
        line = table.index[is_off][0]
        raise RunError(
            f"On line {line}, the probabilities of {some(classes)} sum to {sums[line]:.3g}.",
            "They must sum to 1. Give each class a column p_<class>, and no other column a title that starts so.",
        )


def _respell_classes(table: pd.DataFrame, classes: list[str]) -> None:
    """Spell the labels and the calls as the columns of probabilities do."""
    for title in ("label", "prediction", "positive", f"{NEW_SITES}prediction"):
        if title in table:
            names = {cell: class_called(cell, classes) for cell in table[title].dropna().unique()}
            unknown = [cell for cell, name in names.items() if name is None and not is_missing(cell)]
            remedy = f"Write one of {some(classes, 8)}, or add its column p_<class>."
            _refuse(table, table[title].isin(unknown), title, "is no class that has a probability", remedy)
            table[title] = table[title].map(names).astype(object)
    for title in ("call", f"{NEW_SITES}call"):
        if title in table and "max_error" in table:
            names = {cell: class_called(cell, [*classes, REFER]) for cell in table[title].dropna().unique()}
            unknown = [cell for cell, name in names.items() if name is None]
            _refuse(table, table[title].isin(unknown), title, "is no call", f"Write {', '.join(classes)} or {REFER}.")
            table[title] = table[title].map(names).astype(object)


def class_called(text: str, classes: Sequence[str]) -> str | None:
    """Find the one class that a text means, whatever letter case or a spreadsheet has done to it."""
    if text in classes:
        return text
    alike = [name for name in classes if value_key(name) == value_key(text)]
    return alike[0] if len(alike) == 1 else None


def _other_class(labels: pd.Series, named: str) -> str:
    """Name the second of two classes, when only the first has a column of probabilities."""
    spellings = {value_key(cell): cell for cell in sorted(labels.dropna().unique()) if not is_missing(cell)}
    others = [cell for key, cell in spellings.items() if key != value_key(named)]
    if len(others) > 1:
        raise RunError(
            f"The labels are {some(sorted(spellings.values()), 8)}, but only {named} has a probability.",
            f"Name each column p_<class> as the labels spell the class, as in p_{others[-1]}. One of two is enough.",
        )
    return others[0] if others else f"not {named}"
