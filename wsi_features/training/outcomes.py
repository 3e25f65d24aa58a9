"""From the table's columns to what a model learns: each case's class, number or survival."""

import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from wsi_features.base.errors import RunError, Warn
from wsi_features.base.options.training import Question
from wsi_features.engine.events import LeftOut
from wsi_features.tables.cells import folded, is_blank, is_missing, same_value
from wsi_features.tables.dates import read_dates
from wsi_features.tables.labels import Labels, numbers_as_classes, read_column
from wsi_features.tables.slides import SlideTable
from wsi_features.tables.time_units import differing_units
from wsi_features.training.attrition import unfair_loss
from wsi_features.training.cases import Candidates
from wsi_features.training.meanings import events_of, finding_of
from wsi_features.training.targets import Target

_MOST_NUMBERED_CLASSES = 10
_LISTED_VALUES = 10
_DAYS_IN_A_MONTH = 365.25 / 12
_NO_CLINICAL_ROW = "not in the clinical table"
_NEGATIVE_TIME = "with a negative time"


class Outcomes(NamedTuple):
    """The cases that have an outcome, their target, and the lines that say how it was read."""

    cases: Candidates
    target: Target
    lines: list[str]


def read_outcomes(cases: Candidates, question: Question, warn: Warn) -> Outcomes:
    """Read each case's outcome, and leave out those that have none, each at the step that says why."""
    return _labels(cases, question, warn) if question.label else _survival(cases, question)


def outcome_columns(table: SlideTable, question: Question) -> list[str]:
    """Name the columns that the outcome is read from. A title may itself hold a comma or an equals sign."""
    events = [_event_and_value(table, question.event)[0]] if question.event else []
    starts = [question.since] if question.since else []
    return [*question.label, *_time_columns(table, question), *events, *starts]


def require_relabelled_classes(table: SlideTable, slides: Sequence[str], question: Question) -> None:
    """Refuse a --relabel that names no class of any label, or gives one class two names."""
    titles = [table.title(label) for label in question.label] if question.relabel else []
    values = sorted({cell for title in titles for cell in table.cells(title, slides).values() if cell})
    new_names: dict[str, str] = {}
    for text in question.relabel:
        renamed = _renaming([text], values)
        if not renamed:
            raise RunError(
                f"--relabel {text} names no class of {' or '.join(titles)}.",
                f"Give OLD=NEW, where OLD is one of: {', '.join(values[:_LISTED_VALUES])}.",
            )
        for old, new in renamed.items():
            if new_names.setdefault(old, new) != new:
                raise RunError(f"--relabel gives {old!r} two names.", "Name each class once.")


def read_labels(title: str, cells: Mapping[str, str], classes: Sequence[str] | None, warn: Warn) -> Labels:
    """Read a column of classes or numbers, with messages in the command line's words."""
    try:
        labels = read_column(title, cells, classes, option="--classes")
    except RunError as error:
        remedy = error.remedy
        if classes:
            remedy += " --relabel OLD=NEW renames a class, and --relabel OLD= leaves it out."
        raise RunError(error.cause, remedy) from error
    if labels.warning:
        warn(labels.warning_with_remedy("--classes"))
    return labels


def _labels(cases: Candidates, question: Question, warn: Warn) -> Outcomes:
    title = cases.table.title(question.label[0])
    renamed = _renaming(question.relabel, set(cases.cells(title).values()))
    for old in sorted(old for old, new in renamed.items() if not new):
        cases = _without_class(cases, title, old, renamed)
    cells = {slide_id: renamed.get(cell, cell) for slide_id, cell in cases.cells(title).items()}
    classes: Sequence[str] | None = question.classes
    if question.classes:
        classes = _class_names(question.classes, {folded(cell) for cell in cells.values()})
    labels = read_labels(title, cells, classes, warn)
    task = question.task or _likely_task(labels)
    if task == "regression" and labels.classes:
        raise RunError(f"The column {title} holds text, such as {labels.classes[0]!r}.", "Regression needs numbers.")
    is_numbered = task == "classification" and not labels.classes
    if is_numbered:
        labels = numbers_as_classes(title, cells)
    by_case = cases.by_case(title, labels.values)
    blank = {case: title for case in range(len(cases)) if case not in by_case}
    cases = _without_blank(cases, f"without a value of {title}", blank)
    if task == "regression":
        numbers = np.array(list(by_case.values()), float)
        return Outcomes(cases, Target(task, numbers), [f"Outcome: the number {title}."])
    values = np.array(list(by_case.values()), int)
    names = labels.classes or []
    is_in_order = is_numbered or bool(classes)
    positive = positive_class(names, values, question.positive, is_in_order) if len(names) == 2 else 1
    target = Target(task, values, names, positive=positive, is_ordered=is_in_order or are_grades(names))
    merged = "".join(f" {old} counts as {new}." for old, new in sorted(renamed.items()) if new)
    return Outcomes(cases, target, [f"Outcome: {title} ({target.counts_in_words()}).{merged}"])


def _likely_task(labels: Labels) -> str:
    """Take words, two values or a few whole numbers for classes, and all else for a quantity."""
    numbers = np.unique(list(labels.values.values()))
    if labels.classes or len(numbers) <= 2:
        return "classification"
    are_whole = not (numbers % 1).any()
    return "classification" if are_whole and len(numbers) <= _MOST_NUMBERED_CLASSES else "regression"


def _renaming(relabel: Sequence[str], cells: Collection[str]) -> dict[str, str]:
    """Give the new name of each cell that some OLD=NEW names. Either side may hold an equals sign, as >=3 does."""
    renamed: dict[str, str] = {}
    for text in relabel:
        for sign in re.finditer("=", text):
            old = text[: sign.start()].strip()
            new = text[sign.end() :].strip()
            named = [cell for cell in cells if cell and same_value(cell, old)]
            if named:
                renamed = dict.fromkeys(named, new) | renamed
                break
    return renamed


def _without_class(cases: Candidates, title: str, old: str, renamed: Mapping[str, str]) -> Candidates:
    """Leave out the slides of a class. A slide without a label goes with its case, unless that has another class."""
    cells = cases.cells(title)
    gone = []
    for slides in cases.slides:
        named = [slide_id for slide_id in slides if cells[slide_id] == old]
        if named:
            stays = any(not is_missing(renamed.get(cells[slide_id], cells[slide_id])) for slide_id in slides)
            gone += named if stays else slides
    reason = f"Its {title} is {old}, which --relabel leaves out."
    first_spelling = next(cell for cell in sorted(renamed) if same_value(cell, old))
    return cases.without_slides(f"of the class {first_spelling}", (LeftOut(slide_id, reason) for slide_id in gone))


def _without_blank(cases: Candidates, step: str, blank: Mapping[int, str]) -> Candidates:
    """Leave out the cases that lack a value, given with its column. Those in no clinical row are a step apart."""
    steps: dict[str, list[LeftOut]] = {_NO_CLINICAL_ROW: [], step: []}
    for case, title in blank.items():
        slides = cases.slides[case]
        has_row = any(cases.table.has_clinical_row(slide_id) for slide_id in slides)
        gone = [LeftOut(slide_id, cases.table.why_blank(slide_id, title)) for slide_id in slides]
        steps[step if has_row else _NO_CLINICAL_ROW] += gone
    for words, gone in steps.items():
        cases = cases.without_slides(words, gone)
    return cases


def _class_names(texts: Sequence[str], cells: Collection[str]) -> list[str]:
    names = _split_at_commas(texts, lambda name: folded(name) in cells)
    return [name.strip() for name in names]


def _split_at_commas(texts: Sequence[str], is_name: Callable[[str], object]) -> list[str]:
    """Split the texts at their commas, except at those inside a known name. The longest such name counts."""
    names = []
    for text in texts:
        parts = text.split(",")
        while parts:
            length = len(parts)
            while length > 1 and not is_name(",".join(parts[:length])):
                length -= 1
            names.append(",".join(parts[:length]))
            del parts[:length]
    return names


def positive_class(classes: list[str], values: np.ndarray, named: str | None, is_in_order: bool) -> int:
    """Choose the class that a user would look for: as it is named or ordered, by its meaning, or else the rarer."""
    if named is not None:
        return int(read_column("--positive", {"the option": named}, classes).values.get("the option", 1))
    if is_in_order:
        return 1
    first = finding_of(classes[0])
    second = finding_of(classes[1])
    if first != second:
        return 1 if second > first else 0
    is_second_rarer = (values == 1).sum() <= (values == 0).sum()
    return 1 if is_second_rarer else 0


def are_grades(classes: list[str]) -> bool:
    """Whether the sorted names differ only in a digit or a small Roman numeral, as G1 and G2 do."""
    return len({re.sub(r"\d|\b(i{1,3}|iv)\b", "#", folded(name)) for name in classes}) == 1


def _time_columns(table: SlideTable, question: Question) -> list[str]:
    return _split_at_commas(question.time, table.find_title)


def _event_and_value(table: SlideTable, text: str) -> tuple[str, str]:
    """Split COLUMN=VALUE. A title such as "status (1=dead)" is not split."""
    if "=" not in text or table.find_title(text):
        return text, ""
    splits = [(text[: sign.start()], text[sign.end() :]) for sign in re.finditer("=", text)]
    for column, value in splits:
        if table.find_title(column):
            return column, value
    return splits[0]


def _survival(cases: Candidates, question: Question) -> Outcomes:
    event_title, events, meaning = _events(cases, question.event or "")
    since = cases.table.title(question.since) if question.since else None
    titles = [cases.table.title(name) for name in _time_columns(cases.table, question)]
    units = differing_units(titles)
    if units and not since:
        raise RunError(
            f"By their titles, {' and '.join(titles)} count in {units}.",
            "Convert the times to one unit, and title the columns so.",
        )
    columns = {title: _times(cases, title, since) for title in titles}
    happened = {case for case in events if events[case]}
    censored = events.keys() - happened
    event_columns, censored_columns = _preferred_columns(titles, columns, happened, censored)
    starts = cases.column(since) if since else []
    times = {}
    blank = {}  # by case, the column in which it lacks a value
    for case in range(len(cases)):
        if case not in events:
            blank[case] = event_title
            continue
        sources = event_columns if events[case] else censored_columns
        known = [columns[title][case] for title in sources if case in columns[title]]
        if known:
            times[case] = known[0]
        elif since and not starts[case]:
            blank[case] = since
        else:
            blank[case] = sources[0]
    negative = []
    for case, time in times.items():
        if time < 0:
            negative += [LeftOut(slide_id, f"Its time is negative ({time:g}).") for slide_id in cases.slides[case]]
    times = {case: time for case, time in times.items() if time >= 0}
    kept = _without_blank(cases, "without a time or an event", blank).without_slides(_NEGATIVE_TIME, negative)
    _require_times_of_both(cases, {"with an event": happened, "without an event": censored}, kept.ids, titles)
    flags = np.array([events[case] for case in times], bool)
    unit = f", in months since {since}" if since else ""
    lines = [f"Outcome: survival, timed by {' or '.join(titles)}{unit}.", f"Event: {meaning} ({flags.sum():,} events)."]
    return Outcomes(kept, Target("survival", np.array(list(times.values()), float), events=flags), lines)


def _preferred_columns(
    titles: list[str], columns: Mapping[str, Mapping[int, float]], happened: set[int], censored: set[int]
) -> tuple[list[str], list[str]]:
    """Order the columns of times for the cases with an event, and for the censored ones."""
    # The column that is filled mostly for those with an event holds its time, as GDC's days_to_death does.
    ranked = sorted(titles, key=lambda title: _share(censored, columns[title]) - _share(happened, columns[title]))
    first = columns[ranked[0]]
    is_only_of_events = bool(censored and first) and censored.isdisjoint(first)
    event_columns = ranked[:1] if is_only_of_events else ranked
    return event_columns, ranked[::-1]


def _times(cases: Candidates, title: str, since: str | None) -> dict[int, float]:
    """Read a column's time for each case that has one. With `since`, it holds dates, and the times are months."""
    cells = cases.cells(title)
    if since:
        starts = cases.by_case(since, read_dates(since, cases.cells(since)))
        ends = cases.by_case(title, read_dates(title, cells))
        return {case: (end - starts[case]).days / _DAYS_IN_A_MONTH for case, end in ends.items() if case in starts}
    remedy = "Give each time as a number of 0 or more. For dates, add --since with the column that they count from."
    times = read_column(title, {slide_id: cell for slide_id, cell in cells.items() if not is_blank(cell)})
    if times.classes:
        raise RunError(f"The column {title} holds {times.classes[0]!r}.", remedy)
    numbers = list(times.values.values())
    if numbers and all(re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d", str(number)) for number in numbers):
        raise RunError(f"The column {title} holds dates, such as {numbers[0]}.", remedy)
    return cases.by_case(title, times.values)


def _events(cases: Candidates, option: str) -> tuple[str, dict[int, bool], str]:
    """Read whether each case's event happened, and say in words which values mean that."""
    name, value = _event_and_value(cases.table, option)
    title = cases.table.title(name)
    cells = {slide_id: cell for slide_id, cell in cases.cells(title).items() if not is_blank(cell)}
    values = sorted(set(cells.values()))
    meanings = {cell: same_value(cell, value) for cell in values} if value else events_of(title, values)
    if value and values and not any(meanings.values()):
        raise RunError(
            f"No {title} is {value!r}.",
            f"Give the value that means that the event happened, of: {', '.join(values[:_LISTED_VALUES])}.",
        )
    happened = " or ".join(cell for cell in values if meanings[cell])
    censored = " or ".join([cell for cell in values if not meanings[cell]][:_LISTED_VALUES])
    words = f"{title} is {happened}" if happened else f"none in {title}"
    if censored:
        words += f"; {censored} is censored"
    events = cases.by_case(title, {slide_id: meanings[cell] for slide_id, cell in cells.items()})
    return title, events, words


def _share(cases: Collection[int], among: Collection[int]) -> float:
    return sum(case in among for case in cases) / max(len(cases), 1)


def _require_times_of_both(
    cases: Candidates, groups: Mapping[str, set[int]], kept: Collection[str], titles: list[str]
) -> None:
    """Refuse to go on if whether a patient has a time depends on whether the event happened."""
    named = {words: {cases.ids[case] for case in members} for words, members in groups.items()}
    loss = unfair_loss(named, kept, cases.noun)
    if not loss:
        return
    slides_of = dict(zip(cases.ids, cases.slides, strict=True))
    lost = [slides_of[name][0] for name in loss.lost]
    others = [
        title
        for title in cases.table.titles
        if re.search("follow|contact|alive|death", title.lower()) and title not in titles
    ]
    filled = {title: sum(not is_blank(cell) for cell in cases.table.cells(title, lost).values()) for title in others}
    other = max(filled, key=lambda title: filled[title]) if any(filled.values()) else "COLUMN"
    example = shlex.join(["--time", titles[0], "--time", other])
    raise RunError(
        f"For want of a time in {' or '.join(titles)}, {loss.words}. That would bias the result.",
        f"If their time is in another column, give that too, as in {example}. "
        "If it is not known, leave them out with --where or with `exclude`, so that the methods say so.",
    )
