"""The cohort's table in memory: each slide's columns, from the folder, a list and a clinical table."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from wsi_features.engine.events import Emit, Note, warner
from wsi_features.errors import RunError
from wsi_features.store.cohort_table import matching_title, title_key
from wsi_features.tables.clinical import join_clinical
from wsi_features.tables.labels import folded, is_blank, is_missing, same_value
from wsi_features.tables.patients import find_patients, identifiers, patient_titles, titles_of

_LISTED_TITLES = 60


class SlideTable:
    """The slide table holds each slide's columns, and knows its patient.

    `columns` are by slide and title. `patient_column` is as the user typed it.
    """

    def __init__(self, columns: dict[str, dict[str, str]], patient_column: str | None = None) -> None:
        self.columns = columns
        self._patient_column = patient_column
        self._clinical: Path | None = None
        self._unclear: dict[tuple[str, str], list[str]] = {}  # by slide and title
        self._without_row: set[str] = set()

    def add_clinical(self, path: Path, chosen: list[str], emit: Emit) -> None:
        """Join a table of patients, whose values go before the slides' own, and say how many of `chosen` matched."""
        joined = join_clinical(path, self.columns, self._patient_column, warner(emit))
        known = titles_of(self.columns)
        titles = {title: matching_title(title, known) or title for title in joined.titles}
        naming, overruled = patient_titles(known), defaultdict(list)
        for slide_id, values in joined.values.items():
            columns = self.columns[slide_id]
            for theirs, title in titles.items():
                cells, own = values.get(theirs, []), columns.setdefault(title, "")
                if len(cells) > 1 and is_missing(own):
                    self._unclear[slide_id, title] = cells
                elif len(cells) == 1 and (is_missing(own) or title not in naming):
                    if not is_missing(own) and not same_value(own, cells[0]):
                        overruled[title].append(f"{slide_id} has {own!r}, and is taken as {cells[0]!r}")
                    columns[title] = cells[0]
        self._clinical, self._without_row = path, self.columns.keys() - joined.values.keys()
        if self._patient_column and not self.find_title(self._patient_column):  # it was the clinical table's
            self._patient_column = None
        for title, cases in overruled.items():
            emit(Note(f"{path} gives {len(cases):,} slide(s) another {title}: {cases[0]}.", warning=True))
        patients = self.patients(chosen)
        lacking = [name for name, slides in patients.items() if self._without_row.issuperset(slides)]
        spare = f" It has {len(joined.spare_patients):,} more, without a slide." if joined.spare_patients else ""
        emit(Note(f"{path} matches {len(patients) - len(lacking):,} of {len(patients):,} patients.{spare}"))
        if lacking:
            emit(Note(f"{path} has no row for {len(lacking):,} patient(s): {', '.join(lacking)}.", warning=True))

    def prefer_patient_column(self, name: str | None) -> None:
        """Take the patients from that column, if there is one."""
        if name and self.find_title(name):
            self._patient_column = name
            vars(self).pop("patient_of", None)

    @property
    def titles(self) -> list[str]:
        return titles_of(self.columns)

    def find_title(self, name: str) -> str | None:
        """Find the column that a user means. GDC's `demographic.vital_status` also answers to its last part."""
        titles = self.titles
        endings = [title for title in titles if title_key(title.partition(".")[2]) == title_key(name)]
        return matching_title(name, titles) or (endings[0] if len(endings) == 1 else None)

    def title(self, name: str) -> str:
        if title := self.find_title(name):
            return title
        titles = sorted(self.titles, key=lambda title: (title_key(name) not in title_key(title), title))
        listed = ", ".join(titles[:_LISTED_TITLES]) + (", ..." if len(titles) > _LISTED_TITLES else "")
        remedy = f"The columns are: {listed}." if titles else "Give the labels with --csv or --clinical."
        raise RunError(f"There is no column {name!r}.", remedy)

    def cells(self, title: str, slides: Iterable[str]) -> dict[str, str]:
        return {slide_id: self.columns[slide_id].get(title, "") for slide_id in slides}

    def why_blank(self, slide_id: str, title: str) -> str:
        if values := self._unclear.get((slide_id, title)):
            return f"{self._clinical} gives it several values of {title}: {' and '.join(map(repr, values))}."
        if slide_id in self._without_row:
            return f"It has no {title}: {self._clinical} has no row for its patient."
        return f"It has no {title}."

    @cached_property
    def patient_of(self) -> dict[str, str]:
        """Return each slide's patient. It is found from all the slides, so that it is the same whichever are chosen."""
        return find_patients(self.columns, self._own_patient_title)

    def patients(self, slides: Iterable[str]) -> dict[str, list[str]]:
        """Group these slides by patient."""
        groups = defaultdict(list)
        for slide_id in slides:
            groups[self.patient_of[slide_id]].append(slide_id)
        return dict(groups)

    def identifiers(self) -> dict[str, dict[str, str]]:
        """Collect what each slide's patient is called, by column."""
        return identifiers(self.columns, self._own_patient_title)

    def warn_of_unknown_patients(self, slides: Iterable[str], warn: Callable[[str], None]) -> None:
        names = self.identifiers()
        if unknown := [slide_id for slide_id in slides if not names[slide_id]]:
            warn(
                f"{len(unknown):,} slide(s) name no patient, such as {unknown[0]}, so each counts as a patient of its "
                "own. If some share one, add a case_id column."
            )

    def group_of(self, by: str) -> dict[str, str]:
        """Name each slide's group: its value of that column, in one spelling. Slides without a value are absent."""
        names = self.identifiers() if patient_titles([by]) else {}
        patients = {slide_id: self.patient_of[slide_id] for slide_id, own in names.items() if own}
        if patients and not matching_title(by, self.titles):
            return patients
        groups, spellings = {}, dict[str, str]()
        for slide_id, cell in self.cells(self.title(by), self.columns).items():
            if value := patients.get(slide_id) if is_blank(cell) else cell:
                groups[slide_id] = spellings.setdefault(folded(value), value)
        return groups

    @property
    def _own_patient_title(self) -> str | None:
        return self.title(self._patient_column) if self._patient_column else None
