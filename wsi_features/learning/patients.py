"""The patients of a study: their slides, their labels and their sites."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from wsi_features.cohort.feature_sets import FeatureSet, Usable, describe_left_out, usable
from wsi_features.cohort.reader import Cohort
from wsi_features.cohort.table.labels import folded, is_blank, numbers_as_classes, read_column
from wsi_features.cohort.table.patients import is_site
from wsi_features.cohort.table.slides import SlideTable
from wsi_features.errors import RunError
from wsi_features.learning.targets import Target
from wsi_features.options.learning import Question
from wsi_features.store.cohort_table import title_key

T = TypeVar("T")
_MOST_NUMBERED_CLASSES = 10
_EVENTS = {
    True: r"1([.,]0*)?(:.*)?|true|yes|y|dead|died|deceased|death|event",
    False: r"0([.,]0*)?(:.*)?|false|no|n|alive|living|censored",
}


@dataclass(frozen=True, eq=False)
class Patients:
    ids: list[str]
    slides: list[list[str]]
    table: SlideTable

    def column(self, name: str) -> list[list[str]]:
        """Each patient's distinct values, in one spelling."""
        title, spellings = self.table.title(name), dict[str, str]()
        cells = ([self.table.columns[slide].get(title, "") for slide in own] for own in self.slides)
        return [
            sorted({spellings.setdefault(folded(cell), cell) for cell in own if not is_blank(cell)}) for own in cells
        ]

    def only(self, rows: Iterable[int]) -> "Patients":
        rows = list(rows)
        return Patients([self.ids[row] for row in rows], [self.slides[row] for row in rows], self.table)

    def sites(self, named: Iterable[str], scanners: Mapping[str, str]) -> dict[str, np.ndarray]:
        """The columns that say where a slide was made, if they vary."""
        titles = self.table.titles
        chosen = [*(self.table.title(name) for name in named), *filter(is_site, titles)]
        columns = {title: self.column(title) for title in chosen}
        if not any(title_key(title) == "scanner" for title in columns):
            columns["scanner"] = [sorted({scanners.get(slide, "") for slide in own} - {""}) for own in self.slides]
        joined = {
            title: np.array([" + ".join(own) or "unknown" for own in values]) for title, values in columns.items()
        }
        return {title: values for title, values in joined.items() if 1 < len(set(values)) <= len(values) / 2}


def finished_patients(cohort: Cohort, sets: Sequence[FeatureSet], warnings: list[str]) -> tuple[Patients, Usable]:
    """Keep those whose slides are all finished with every encoder, so that the encoders are compared on the same."""
    slides = list(dict.fromkeys(slide_id for features in sets for slide_id in features.slide_ids))
    cohort.table.warn_of_unknown_patients(slides, warnings.append)
    found = usable(sets, cohort.table.patients(slides))
    if not found.groups:
        raise RunError(
            f"No patient has all of the features. {found.left_out[0].slide_id}: {found.left_out[0].reason}",
            "Finish them, or choose some with --encoder.",
        )
    if found.left_out:
        warnings.append(describe_left_out(found.left_out))
    ids = sorted(found.groups)
    return Patients(ids, [sorted(found.groups[patient]) for patient in ids], cohort.table), found


def read_target(patients: Patients, question: Question, warnings: list[str]) -> tuple[np.ndarray, Target]:
    """The rows of the patients that have one, and their target."""
    if question.label is None:
        return _survival(patients, question, warnings)
    title, cells = _cells(patients, question.label)
    try:
        labels = read_column(title, cells, question.classes)
    except RunError as error:
        raise RunError(error.cause, error.remedy.replace("classes=[...]", "--classes")) from error
    warnings += [labels.warning.replace("classes=", "--classes")] if labels.warning else []
    by_row = _by_patient(patients, title, labels.values, cells)
    rows, values = np.array(list(by_row), int), np.array(list(by_row.values()))
    distinct = np.unique(values)
    is_few = len(distinct) <= 2 or (len(distinct) <= _MOST_NUMBERED_CLASSES and not (distinct % 1).any())
    task = question.task or ("classification" if labels.classes or is_few else "regression")
    if task == "regression":
        if labels.classes:
            raise RunError(
                f"The column {title} holds text, such as {labels.classes[0]!r}.", "Regression needs numbers."
            )
        return rows, Target(task, values.astype(float))
    if labels.classes:
        return rows, Target(task, values.astype(int), labels.classes)
    labels = numbers_as_classes(title, cells)
    return rows, Target(
        task, np.array(list(_by_patient(patients, title, labels.values, cells).values())), labels.classes or []
    )


def _survival(patients: Patients, question: Question, warnings: list[str]) -> tuple[np.ndarray, Target]:
    (time_title, time_cells), (title, cells) = (_cells(patients, name) for name in question.columns)
    times = read_column(time_title, time_cells)
    if times.classes or min(times.values.values(), default=0) < 0:
        wrong = times.classes[0] if times.classes else min(times.values.values())
        raise RunError(f"The column {time_title} holds {wrong!r}.", "Give each time as a number of 0 or more.")
    if "censor" in title.lower():
        warnings.append(
            f"In the column {title}, 1 is taken to mean that the event happened, and not that it is censored."
        )
    events = {}
    for slide_id, cell in ((slide_id, cell) for slide_id, cell in cells.items() if not is_blank(cell)):
        if not (meanings := [meaning for meaning, words in _EVENTS.items() if re.fullmatch(words, folded(cell))]):
            raise RunError(f"The {title} of {slide_id} is {cell!r}.", "Write 1 if the event happened, and 0 if not.")
        events[slide_id] = meanings[0]
    time_of, event_of = (
        _by_patient(patients, time_title, times.values, time_cells),
        _by_patient(patients, title, events, cells),
    )
    rows = [row for row in time_of if row in event_of]
    happened = np.array([event_of[row] for row in rows], bool)
    return np.array(rows, int), Target("survival", np.array([time_of[row] for row in rows], float), events=happened)


def _cells(patients: Patients, name: str) -> tuple[str, dict[str, str]]:
    title = patients.table.title(name)
    return title, {slide: patients.table.columns[slide].get(title, "") for own in patients.slides for slide in own}


def _by_patient(patients: Patients, title: str, values: Mapping[str, T], cells: Mapping[str, str]) -> dict[int, T]:
    found = {}
    for row, slides in enumerate(patients.slides):
        own = defaultdict(list)
        for slide in (slide for slide in slides if slide in values):
            own[values[slide]].append(slide)
            found[row] = values[slide]
        if len(own) > 1:
            first, second, *_ = (names[0] for names in own.values())
            raise RunError(
                f"The patient {patients.ids[row]} has two values of {title}: {first} has {cells[first]!r}, and "
                f"{second} has {cells[second]!r}.",
                "A patient's slides form one bag, with one label. Correct the list, or leave one out with --csv.",
            )
    return found
