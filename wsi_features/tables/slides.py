"""The cohort's table in memory: each slide's columns, from the folder, a list and a clinical table."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

import pandas as pd

from wsi_features.base.errors import RunError
from wsi_features.tables import kinds, patients
from wsi_features.tables.cells import is_blank, is_missing, matching_title, same_value, some, title_key, value_key
from wsi_features.tables.clinical import UNNAMED, Joined, join_clinical
from wsi_features.tables.conditions import Condition
from wsi_features.tables.labels import BOUND
from wsi_features.tables.patients import Columns
from wsi_features.tables.reading import Source

_LISTED_TITLES = 60
_FEW_SLIDES = 2
_KNOWN = ("slide_id", *kinds.BARCODE_COLUMNS, *kinds.FILE_COLUMNS)
_OURS = "slide."  # before the title of what we know of a slide, where a user's column has that title too


class SlideTable:
    """Each slide's columns as text, and its patient.

    `columns` are by slide and title. `read_files` gives what the features say of the slides, by title and slide.
    """

    def __init__(
        self,
        columns: Columns,
        patient_column: str | None = None,
        patient_pattern: str | None = None,
        read_files: Callable[[], Columns] = dict,
    ) -> None:
        slides = pd.Index(list(columns), dtype=object)  # pandas' own strings cannot hold a file name that is not UTF-8
        self._frame = pd.DataFrame(list(columns.values()), slides, dtype=object).fillna("")
        self.patient_column = patient_column
        self.patient_pattern = patient_pattern
        self.chosen = set(columns)  # a doubt about another slide stops nothing
        self.excluded: set[str] = set()
        self.disputes: dict[str, dict[str, RunError]] = defaultdict(dict)  # by title and slide
        self._unclear: dict[str, dict[str, str]] = defaultdict(dict)  # by title and slide, why the cell is blank
        self._read_files = read_files
        self._clinical: Source | None = None
        self._joined = Joined()
        self._clinical_titles: set[str] = set()
        if patient_pattern and patient_column and self.find_title(patient_column):
            raise RunError("--patient-column and --patient-pattern both say who the patient is.", "Give one of them.")

    @property
    def titles(self) -> list[str]:
        """List the columns of the user's tables, without those that we derive, such as `sample_type`."""
        return list(self._frame.columns)

    @cached_property
    def columns(self) -> dict[str, dict[str, str]]:
        """Return the user's columns by slide and title, only to be read."""
        titles = self.titles
        rows = zip(self._frame.index, self._frame.to_numpy(), strict=True)
        return {slide_id: dict(zip(titles, cells, strict=True)) for slide_id, cells in rows}

    def add_column(self, title: str, cells: Mapping[str, str]) -> None:
        self._set_columns({title: cells})

    def find_title(self, name: str) -> str | None:
        """Find the column that a user means. GDC's `demographic.vital_status` also answers to its last part."""
        titles = self.titles
        title = matching_title(name, titles)
        if title:
            return title
        endings = [other for other in titles if title_key(other.partition(".")[2]) == title_key(name)]
        if len(endings) == 1 and endings[0]:
            return endings[0]
        known = matching_title(name, [*_KNOWN, *(_OURS + other for other in _KNOWN)])
        if known and any(self._column(known).values()):
            return known
        return None

    def title(self, name: str) -> str:
        """Find a column that is going to be used, and refuse it if the tables leave its values in doubt."""
        title = self.find_title(name)
        if title is None:
            raise self._no_such_column(name)
        self._refuse_disputed(title)
        unclear = sorted(self.chosen & self._unclear[title].keys())
        # Those whose value changed between visits are no random part of a cohort, so only a few may be left out.
        matched = len(self.chosen & self._joined.slides)
        if len(unclear) > matched / 2 or len(unclear) > max(_FEW_SLIDES, matched / 10):
            raise RunError(
                f"The rows of {len(unclear):,} slide(s) disagree. {unclear[0]}: {self._unclear[title][unclear[0]]}",
                f"Keep one {title} for each patient, such as that of the last visit.",
            )
        return title

    def _no_such_column(self, name: str) -> RunError:
        remedy = "Give the labels with --csv or --clinical."
        if self.titles:
            likeliest_first = sorted(self.titles, key=lambda title: (title_key(name) not in title_key(title), title))
            remedy = f"The columns are: {some(likeliest_first, _LISTED_TITLES)}."
        return RunError(f"There is no column {name!r}.", remedy)

    def cells(self, title: str, slides: Iterable[str]) -> dict[str, str]:
        column = self._column(title)
        return {slide_id: column.get(slide_id, "") for slide_id in slides}

    def why_blank(self, slide_id: str, title: str) -> str:
        """Say in a sentence why a slide has no usable value in this column."""
        reason = self._unclear[title].get(slide_id)
        if reason:
            return reason
        cell = str(self._frame.at[slide_id, title]) if title in self._frame else ""
        if BOUND.fullmatch(cell):
            return f"Its {title} is only known as {cell}."
        if not self.has_clinical_row(slide_id):
            return f"It has no {title}: {self._clinical} has no row for its patient."
        return f"It has no {title}."

    def holds(self, condition: str, slides: Iterable[str]) -> dict[str, bool | None]:
        """Test a condition such as `age>40` on each slide. None means that its cell does not say."""
        parsed = Condition.parse(condition, self.find_title)
        title = self.title(parsed.name)
        all_values = set(self.cells(title, self._frame.index).values())
        return parsed.test(self.cells(title, slides), list(all_values))

    def title_in(self, condition: str) -> str:
        """Find the column that a condition is about."""
        return self.title(Condition.parse(condition, self.find_title).name)

    def kinds(self, slides: Iterable[str]) -> dict[str, dict[str, list[str]]]:
        """Group the slides by title and value, for each column that says that they are of unlike kinds.

        The blank cells of a user's column are a kind, whose value is empty.
        """
        slides = list(slides)
        titles = [title for title in self.titles if kinds.is_kind(title)]
        by_title = {title: kinds.slides_by_value(self.cells(title, slides)) for title in titles}
        for title in kinds.KIND_COLUMNS:
            group = kinds.slides_by_size if title == "field_of_view" else kinds.slides_by_value
            ours = group(self.cells(_OURS + title, slides))
            namesake = self.find_title(title)
            if namesake not in titles:
                by_title[title] = ours
            elif len(by_title[namesake]) < 2:  # as a patient's sample type does not show the normal tissue
                by_title[_OURS + title] = ours
        for title in titles:
            if kinds.is_size(title):
                continue
            blank = self._left_blank(title, slides)  # people fill in only the exceptions
            if blank:
                by_title[title][""] = blank
        return {title: groups for title, groups in by_title.items() if len(groups) > 1}

    def _left_blank(self, title: str, slides: list[str]) -> list[str]:
        """List the slides whose cell is blank. A patient who is not in the clinical table says nothing either way."""
        if title in self._joined.values:
            slides = [slide_id for slide_id in slides if self.has_clinical_row(slide_id)]
        return [slide_id for slide_id, cell in self.cells(title, slides).items() if is_missing(cell)]

    def add_clinical(self, source: Source, warn: Callable[[str], None]) -> None:
        """Join a table of patients. It fills blank cells, and never replaces a slide's value."""
        column = self.patient_column
        is_listed = bool(column and self.find_title(column))
        if not is_listed:
            self.patient_column = None
        names = {slide_id: cells or {UNNAMED: slide_id} for slide_id, cells in self.identifiers().items()}
        if column and self.find_title(column) == "slide_id":
            names = {slide_id: cells or names[slide_id] for slide_id, cells in self._usual_names().items()}
        self._clinical = source
        unnamed = [slide_id for slide_id, cells in names.items() if UNNAMED in cells]
        remedy = patients.ways_to_name_patients(self.titles, unnamed) if unnamed else ""
        self._joined = join_clinical(source, names, column, warn, remedy)
        added: dict[str, Mapping[str, str]] = {}
        for theirs, values in self._joined.values.items():
            added |= self._merged(matching_title(theirs, self.titles) or theirs, values)
        self._set_columns(added)
        self._clinical_titles = set(added)
        key_titles = [theirs for theirs, ours in self._joined.pairs if ours != UNNAMED]
        is_key = column and matching_title(column, key_titles)
        if is_listed or not is_key:
            self.patient_column = column

    def _merged(self, title: str, values: Mapping[str, Mapping[str, int]]) -> dict[str, Mapping[str, str]]:
        """Merge one column. If the two tables disagree, the cell is blank, and each table's column is kept as well."""
        listed = self._column(title) if title in self._frame else {}
        merged = dict(listed)
        for slide_id, cells in values.items():
            cell = listed.get(slide_id, "")
            if is_missing(cell) and len(cells) == 1:
                merged[slide_id] = next(iter(cells))
            elif is_missing(cell):
                spellings = " and ".join(repr(other) for other in cells)
                lines = " and ".join(str(line) for line in cells.values())
                reason = f"{self._clinical} gives it several values of {title}: {spellings}, in lines {lines}."
                self._unclear[title][slide_id] = reason
            elif not any(same_value(cell, other) for other in cells) and not patients.patient_titles([title]):
                merged[slide_id] = ""
                self.disputes[title][slide_id] = RunError(
                    f"The {title} of {slide_id} is {cell!r} in the list, and {next(iter(cells))!r} in "
                    f"{self._clinical}.",
                    f"Correct one of them, or write list.{title} or clinical.{title} in place of {title}.",
                )
        if not self.disputes[title]:
            return {title: merged}
        theirs = {slide_id: next(iter(cells)) for slide_id, cells in values.items() if len(cells) == 1}
        return {title: merged, f"list.{title}": listed, f"clinical.{title}": theirs}

    def is_only_listed(self, title: str) -> bool:
        """Whether none of the column's cells can have come from the clinical table."""
        return title not in self._clinical_titles

    def has_clinical_row(self, slide_id: str) -> bool:
        """Whether the clinical table has the slide's patient. Without such a table, no slide lacks a row."""
        return self._clinical is None or slide_id in self._joined.slides

    def describe_matches(self, slides: Iterable[str]) -> str:
        """Say how many of these slides' patients the clinical table has, and whom it lacks."""
        groups = self.patients(slides)
        lacking = []
        for patient, slide_ids in groups.items():
            if not any(self.has_clinical_row(slide_id) for slide_id in slide_ids):
                lacking.append(patient)
        text = f"{self._clinical} matches {len(groups) - len(lacking):,} of {len(groups):,} patients."
        if lacking:
            text += f" It has no row for {len(lacking):,} patient(s): {some(lacking)}."
        if self._joined.spare_patients:
            text += f" It has {len(self._joined.spare_patients):,} more, without a slide."
        return text

    def summary(self) -> list[str]:
        """Say which column is the patient, and how the clinical table is joined."""
        titles = " and ".join(patients.titles_of(self.identifiers()))
        lines = [f"Patient: {titles or 'not known'}"]
        if self._clinical:
            pairs = " and ".join(f"{theirs} = {ours}" for theirs, ours in self._joined.pairs)
            lines.append(f"Join: {self._clinical}, on {pairs}")
        return lines

    def prefer_patient_column(self, name: str | None, pattern: str | None = None) -> None:
        """Take the patients from that column or pattern, if the slides have it."""
        if name and self.find_title(name):
            self.patient_column = name
        elif pattern and any(re.search(pattern, slide_id) for slide_id in self._frame.index):
            self.patient_pattern = pattern
        self._forget_derived()

    def identifiers(self) -> dict[str, dict[str, str]]:
        """Collect what each slide's patient is called, by column."""
        return self._names

    @cached_property
    def patient_of(self) -> dict[str, str]:
        """Return each slide's patient. It is found from all the slides, so that it is the same whichever are chosen."""
        return patients.find_patients(self._names)

    def patients(self, slides: Iterable[str]) -> dict[str, list[str]]:
        """Group these slides by patient."""
        groups = defaultdict(list)
        for slide_id in slides:
            groups[self.patient_of[slide_id]].append(slide_id)
        return dict(groups)

    def without_patient(self, slides: Iterable[str]) -> list[str]:
        return [slide_id for slide_id in slides if not self._names[slide_id]]

    def require_patients(self, slides: Iterable[str]) -> None:
        """Refuse unless it is known who is who. The caller leaves out the few slides `without_patient`."""
        slides = list(slides)
        unknown = self.without_patient(slides)
        if 2 * len(unknown) > len(slides):
            raise RunError(
                f"Nothing says who the patient is of {len(unknown):,} slide(s), such as {unknown[0]}.",
                patients.ways_to_name_patients(self.titles, unknown),
            )
        for title in patients.titles_of(self._names):
            self._refuse_disputed(title)
        everyone = self.patients(self._names.keys() - self.excluded)
        groups = (sorted(everyone.get(name, [])) for name in self.patients(slides))
        patients.require_agreement(self._names, groups)

    def group_of(self, by: str) -> dict[str, str]:
        """Name each slide's group: its value of that column, in one spelling.

        A usual title of patients stands for the patient where it gives no value. Slides that are excluded, or have no
        value, are absent.
        """
        slides = [slide_id for slide_id in self._frame.index if slide_id not in self.excluded]
        known = {}
        if patients.patient_titles([by]):
            known = {slide_id: self.patient_of[slide_id] for slide_id in slides if self._names[slide_id]}
            if not matching_title(by, self.titles):
                self.require_patients(slide_id for slide_id in slides if slide_id in self.chosen)
                return known
        groups = {}
        spellings: dict[str, str] = {}
        for slide_id, cell in self.cells(self.title(by), slides).items():
            value = known.get(slide_id) if is_blank(cell) else cell
            if value:
                groups[slide_id] = spellings.setdefault(value_key(value), value)
        return groups

    @cached_property
    def _names(self) -> dict[str, dict[str, str]]:
        slides = list(self._frame.index)
        cells: Mapping[str, str]
        if self.patient_pattern:
            title = f"--patient-pattern {self.patient_pattern}"
            cells = patients.names_by_pattern(self.patient_pattern, slides)
        elif self.patient_column:
            title = self.title(self.patient_column)
            cells = self._column(title)
        else:
            return self._usual_names()
        one_column = {slide_id: {title: cells.get(slide_id, "")} for slide_id in slides}
        return patients.identifiers(one_column, title)

    def _refuse_disputed(self, title: str) -> None:
        for slide_id, error in self.disputes[title].items():
            if slide_id in self.chosen:
                raise error

    def _usual_names(self) -> dict[str, dict[str, str]]:
        return patients.identifiers(self.columns)

    def _column(self, title: str) -> Mapping[str, str]:
        """Return a user's column by slide, or else what we know of the slides under that title."""
        if title in self._frame:
            return dict(zip(self._frame.index, self._frame[title], strict=True))
        title = title.removeprefix(_OURS)
        if title == "slide_id":
            return {slide_id: slide_id for slide_id in self._frame.index}
        if title in kinds.BARCODE_COLUMNS:
            return {slide_id: kinds.barcode_cells(slide_id)[title] for slide_id in self._frame.index}
        if title in kinds.FILE_COLUMNS:
            return self._file_columns.get(title, {})
        return {}

    @cached_property
    def _file_columns(self) -> Mapping[str, Mapping[str, str]]:
        return self._read_files()

    def _set_columns(self, columns: Mapping[str, Mapping[str, str]]) -> None:
        slides = self._frame.index
        filled = {title: [cells.get(slide_id, "") for slide_id in slides] for title, cells in columns.items()}
        added = pd.DataFrame(filled, slides, dtype=object)
        kept = self._frame.drop(columns=list(columns), errors="ignore")
        order = list(dict.fromkeys([*self.titles, *columns]))
        self._frame = pd.concat([kept, added], axis="columns")[order]
        self._forget_derived()

    def _forget_derived(self) -> None:
        """Drop the cached properties that depend on the columns."""
        for name in ("columns", "patient_of", "_names"):
            vars(self).pop(name, None)
