"""From the table's columns to what a model learns: each bag's class, number or survival, and its covariates."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from wsi_features.errors import RunError
from wsi_features.options.learning import Question
from wsi_features.tables.labels import (
    Labels,
    class_key,
    folded,
    is_blank,
    numbers_as_classes,
    read_column,
    same_value,
)
from wsi_features.tables.patients import plain_title
from wsi_features.training.cases import Cases
from wsi_features.training.targets import Target

T = TypeVar("T")
Warn = Callable[[str], None]
_MOST_NUMBERED_CLASSES = 10
_MOST_COVARIATE_CLASSES = 30
_EVENT_WORDS = {True: r"dead|died|deceased|death|event|1:.*", False: r"alive|living|censored|0:.*"}
_FLAG_WORDS = {True: r"1([.,]0*)?|true|yes|y", False: r"0([.,]0*)?|false|no|n"}
_CENSORED_TITLES = ("censorship", "censored", "iscensored")
_POSITIVE = re.compile(
    r".*\+|(tumou?r|cancer|carcinoma|malignan|metasta|mut|pos|abnormal|amplif|respon|recur|progress|high|msi|dmmr).*"
    r"|yes|y|true|dead|deceased|present|case"
)
_NEGATIVE = re.compile(
    r".*-|(non|not?\b|neg|normal|benign|wild|low|mss|pmmr|healthy|control|absent|alive|living).*|wt|n|false"
)


class Outcomes(NamedTuple):
    """Outcomes are what a model should predict for each bag.

    `target` is of the bags that have one, in their order. `lacking` says why each other bag has none.
    """

    target: Target
    lacking: dict[int, str]


def read_outcomes(cases: Cases, question: Question, warn: Warn) -> Outcomes:
    if not question.label:
        return _survival(cases, question, warn)
    title = cases.table.title(question.label[0])
    cells = cases.cells(title)
    classes = question.classes and _class_names(question.classes, set(map(folded, cells.values())))
    labels = _read(title, cells, classes, warn)
    numbers = np.unique(list(labels.values.values()))
    is_few = len(numbers) <= 2 or (len(numbers) <= _MOST_NUMBERED_CLASSES and not (numbers % 1).any())
    task = question.task or ("classification" if labels.classes or is_few else "regression")
    if task == "regression" and labels.classes:
        raise RunError(f"The column {title} holds text, such as {labels.classes[0]!r}.", "Regression needs numbers.")
    is_numbered = task == "classification" and not labels.classes
    if is_numbered:
        labels = numbers_as_classes(title, cells)
    by_bag = _by_bag(cases, title, labels.values)
    lacking = {bag: cases.table.why_blank(own[0], title) for bag, own in enumerate(cases.slides) if bag not in by_bag}
    if task == "regression":
        return Outcomes(Target(task, np.array(list(by_bag.values()), float)), lacking)
    values, names = np.array(list(by_bag.values()), int), labels.classes or []
    is_in_order = is_numbered or bool(classes)
    positive = _positive(names, values, question.positive, is_in_order) if len(names) == 2 else 1
    return Outcomes(
        Target(task, values, names, positive=positive, is_ordered=is_in_order or _are_grades(names)), lacking
    )


def _read(title: str, cells: Mapping[str, str], classes: Sequence[str] | None, warn: Warn) -> Labels:
    try:
        labels = read_column(title, cells, classes)
    except RunError as error:
        raise RunError(error.cause, error.remedy.replace("classes=[...]", "--classes")) from error
    if labels.warning:
        warn(labels.warning.replace("classes=", "--classes"))
    return labels


def _class_names(given: Sequence[str], cells: Collection[str]) -> list[str]:
    """Split the given texts at their commas, except at those inside a name that the column has."""
    names = []
    for text in given:
        parts = text.split(",")
        while parts:
            length = next((n for n in range(len(parts), 1, -1) if folded(",".join(parts[:n])) in cells), 1)
            names.append(",".join(parts[:length]).strip())
            del parts[:length]
    return names


def _positive(classes: list[str], values: np.ndarray, named: str | None, is_in_order: bool) -> int:
    """Choose the class that a user would look for: as it is named or ordered, by its meaning, or else the rarer."""
    if named is not None:
        return int(read_column("--positive", {"the option": named}, classes).values.get("the option", 1))
    if is_in_order:
        return 1
    meanings = [
        -1 if _NEGATIVE.fullmatch(name) else int(bool(_POSITIVE.fullmatch(name))) for name in map(folded, classes)
    ]
    if meanings[0] != meanings[1]:
        return int(meanings[1] > meanings[0])
    return int((values == 1).sum() <= (values == 0).sum())


def _are_grades(classes: list[str]) -> bool:
    """Whether the sorted names differ only in a digit or a small Roman numeral, as G1 and G2 do."""
    return len({re.sub(r"\d|\b(i{1,3}|iv)\b", "#", folded(name)) for name in classes}) == 1


def _by_bag(cases: Cases, title: str, values: Mapping[str, T]) -> dict[int, T]:
    found = {}
    for bag, slides in enumerate(cases.slides):
        known = [name for name in slides if name in values]
        for other in known:
            if values[other] != values[known[0]]:
                cells = cases.table.cells(title, known)
                raise RunError(
                    f"The patient {cases.ids[bag]} has two values of {title}: {known[0]} has {cells[known[0]]!r}, and "
                    f"{other} has {cells[other]!r}.",
                    "A patient's slides form one bag, with one label. Correct the list, or add --per-slide.",
                )
            found[bag] = values[other]
    return found


def _survival(cases: Cases, question: Question, warn: Warn) -> Outcomes:
    event_title, events = _events(cases, question.event or "", warn)
    names = [part for name in question.time for part in ([name] if cases.table.find_title(name) else name.split(","))]
    columns = {title: _times(cases, title) for title in map(cases.table.title, names)}
    happened, censored = ({bag for bag in events if events[bag] == wanted} for wanted in (True, False))
    # The column that is filled mostly for those with an event holds its time, as GDC's days_to_death does.
    ranked = sorted(columns.values(), key=lambda own: _share(censored, own) - _share(happened, own))
    times, lacking = {}, {}
    for bag, slides in enumerate(cases.slides):
        known = [own[bag] for own in (ranked if events.get(bag) else ranked[::-1]) if bag in own]
        if bag not in events or not known:
            lacking[bag] = cases.table.why_blank(slides[0], event_title if bag not in events else " or ".join(columns))
        elif known[0] < 0:
            lacking[bag] = f"Its time is negative ({known[0]:g})."
        else:
            times[bag] = known[0]
    _require_fair_losses(cases, {"with an event": happened, "without an event": censored}, times, list(columns), warn)
    flags = np.array([events[bag] for bag in times], bool)
    return Outcomes(Target("survival", np.array(list(times.values()), float), events=flags), lacking)


def _times(cases: Cases, title: str) -> dict[int, float]:
    times = read_column(title, cases.cells(title))
    if times.classes:
        raise RunError(f"The column {title} holds {times.classes[0]!r}.", "Give each time as a number of 0 or more.")
    return _by_bag(cases, title, times.values)


def _events(cases: Cases, given: str, warn: Warn) -> tuple[str, dict[int, bool]]:
    """Read whether each bag's event happened. `given` is a column, or COLUMN=VALUE with the value that says so."""
    name, _, value = (given, "", "") if cases.table.find_title(given) else given.partition("=")
    title = cases.table.title(name)
    cells = {slide_id: cell for slide_id, cell in cases.cells(title).items() if not is_blank(cell)}
    if value:
        labels = read_column(
            title,
            cells,
            list(dict.fromkeys([value, *(cell for cell in cells.values() if not same_value(cell, value))])),
        )
        if 0 not in labels.values.values():
            raise RunError(f"No {title} is {value!r}.", "Give the value that means that the event happened.")
        return title, _by_bag(cases, title, {slide_id: not number for slide_id, number in labels.values.items()})
    is_reversed, events = plain_title(title).endswith(_CENSORED_TITLES), {}
    for slide_id, cell in cells.items():
        word, flag = (_meaning(cell, words) for words in (_EVENT_WORDS, _FLAG_WORDS))
        if word is None and flag is None:
            raise RunError(
                f"The {title} of {slide_id} is {cell!r}.",
                f"Write 1 if the event happened, and 0 if not; or name its value, as in --event {title}=2.",
            )
        if word is None and "cens" in title.lower() and not is_reversed:
            raise RunError(
                f"In a column called {title}, {cell!r} may mean that the event happened, or that it did not.",
                f"Name the value that means that it happened, as in --event {title}=0 or --event {title}=1.",
            )
        events[slide_id] = flag != is_reversed if word is None else word
    if is_reversed:
        warn(f"In the column {title}, 1 is taken to mean censored. If it means the event, give --event {title}=1.")
    return title, _by_bag(cases, title, events)


def _meaning(cell: str, words: Mapping[bool, str]) -> bool | None:
    return next((meaning for meaning, pattern in words.items() if re.fullmatch(pattern, folded(cell))), None)


def _share(bags: Collection[int], among: Collection[int]) -> float:
    return sum(bag in among for bag in bags) / max(len(bags), 1)


def _require_fair_losses(
    cases: Cases, groups: Mapping[str, set[int]], kept: Collection[int], titles: list[str], warn: Warn
) -> None:
    """Refuse to go on if whether a patient has a time plainly depends on whether the event happened."""
    if not (unfair := unfair_losses(groups, kept)):
        return
    text, worst = unfair
    cause = f"For want of a {' or '.join(titles)}, {text}."
    if max(shares := [_share(bags, kept) for bags in groups.values()]) - min(shares) < 0.5:
        warn(f"{cause} That may bias the result.")
        return
    lost = [cases.slides[bag][0] for bag in groups[worst] if bag not in kept]
    others = [
        title
        for title in cases.table.titles
        if re.search("follow|contact|alive|death", title.lower()) and title not in titles
    ]
    filled = {title: sum(not is_blank(cell) for cell in cases.table.cells(title, lost).values()) for title in others}
    other = max(filled, key=filled.__getitem__) if any(filled.values()) else "COLUMN"
    raise RunError(
        f"{cause} The result would say nothing about survival.",
        f"If their time is in another column, give that too, as in --time {titles[0]} --time {other}.",
    )


def unfair_losses(groups: Mapping[str, set[int]], kept: Collection[int], level: float = 0.01) -> tuple[str, str] | None:
    """If one group loses more of its members than chance explains, say so in words, and name that group."""
    if all(bag in kept for bags in groups.values() for bag in bags):
        return None
    from scipy.stats import fisher_exact

    worst = min(groups, key=lambda name: _share(groups[name], kept) if groups[name] else 1)
    own, rest = groups[worst], set().union(*groups.values()) - groups[worst]
    lost = [sum(bag not in kept for bag in bags) for bags in (own, rest)]
    if fisher_exact([lost, [len(own) - lost[0], len(rest) - lost[1]]]).pvalue >= level:
        return None
    return (
        f"{lost[0]:,} of {len(own):,} patients {worst} are left out, and {lost[1]:,} of the {len(rest):,} others",
        worst,
    )


def warn_of_unfair_features(listed: Cases, kept: Collection[str], question: Question, warn: Warn) -> None:
    """Warn if whether a bag has patches to train on seems to depend on its outcome. `kept` are those that have."""
    try:
        target, lacking = read_outcomes(listed, question, lambda _: None)
    except RunError:  # of a bag that is left out anyway
        return
    bags = np.array([bag for bag in range(len(listed)) if bag not in lacking], int)
    names = [f"of the class {name}" for name in target.classes]
    if target.task == "survival":
        names, values = ["without an event", "with an event"], target.events
    elif target.task == "regression":
        names, values = ["with a low value", "with a high value"], target.values > np.median(target.values)
    else:
        values = target.values
    groups = {name: set(bags[values == number].tolist()) for number, name in enumerate(names)}
    if unfair := unfair_losses(groups, {bag for bag, name in enumerate(listed.ids) if name in kept}, level=0.1):
        warn(f"For want of usable patches, {unfair[0]}. That depends on the label, and may bias the result.")


def describe_covariates(cases: Cases, names: Sequence[str], warn: Warn) -> list[dict[str, Any]]:
    """Find each covariate's column, and its classes if it holds text."""
    described = []
    for title in dict.fromkeys(map(cases.table.title, names)):
        labels = _read(title, cases.cells(title), None, warn)
        if not labels.values or len(labels.classes or ()) > _MOST_COVARIATE_CLASSES:
            has = f"{len(labels.classes):,} different words" if labels.classes else "no values"
            raise RunError(f"The covariate {title} has {has}.", "Give a column of numbers, or of a few classes.")
        described.append({"column": title, "classes": labels.classes})
    return described


def read_covariates(cases: Cases, described: Sequence[Mapping[str, Any]], warn: Warn) -> np.ndarray:
    """Make a column for each number and for each class, with NaN where a bag has no value or an unknown class."""
    columns = []
    for covariate in described:
        title, classes = cases.table.title(covariate["column"]), covariate["classes"]
        cells = cases.cells(title)
        if classes:
            numbers = {class_key(name): number for number, name in enumerate(classes)}
            values: Mapping[str, float] = {
                name: numbers[class_key(cell)] for name, cell in cells.items() if class_key(cell) in numbers
            }
        elif (labels := _read(title, cells, None, warn)).classes:
            raise RunError(f"The covariate {title} holds {labels.classes[0]!r}.", "In training it held numbers.")
        else:
            values = labels.values
        by_bag = _by_bag(cases, title, values)
        own = np.array([by_bag.get(bag, np.nan) for bag in range(len(cases))], float)[:, None]
        columns.append(np.where(np.isnan(own), np.nan, own == np.arange(len(classes))) if classes else own)
        if unknown := len(cases) - len(by_bag):
            warn(f"{unknown:,} {cases.noun}(s) have no usable {title}, so the training patients' mean stands for it.")
    return np.hstack(columns)
