"""The bags of a study, each a patient's slides or one slide, and who was left out on the way to them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from wsi_features.cohort.feature_file import FeatureFile
from wsi_features.cohort.feature_sets import FeatureSet, usable
from wsi_features.cohort.reader import Cohort
from wsi_features.engine.events import Emit, LeftOut, warner
from wsi_features.errors import RunError
from wsi_features.store.cohort_table import title_key
from wsi_features.tables.labels import folded, is_blank
from wsi_features.tables.patients import is_site
from wsi_features.tables.slides import SlideTable

NO_FEATURES = "without usable features"


@dataclass(frozen=True, eq=False, kw_only=True)
class Cases:
    ids: list[str]
    slides: list[list[str]]
    per_slide: bool
    table: SlideTable
    files: Mapping[FeatureSet, Mapping[str, FeatureFile]]
    listed: int  # patients, before any was left out
    left_out: dict[str, list[LeftOut]] = field(default_factory=dict)  # by the step, in words

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def noun(self) -> str:
        return "slide" if self.per_slide else "patient"

    @property
    def patients(self) -> np.ndarray:
        """Return each bag's patient."""
        return np.array([self.table.patient_of[slides[0]] for slides in self.slides], object)

    @property
    def all_left_out(self) -> list[LeftOut]:
        return [item for items in self.left_out.values() for item in items]

    def without(self, step: str, reasons: Mapping[int, str], *, is_fault: bool = False) -> Cases:
        """Leave out the bags of these numbers, each for its reason."""
        gone = [
            LeftOut(name, reason, is_fault=is_fault) for bag, reason in reasons.items() for name in self.slides[bag]
        ]
        kept = [bag for bag in range(len(self)) if bag not in reasons]
        if not kept:
            raise RunError(
                f"No {self.noun} is left: the last {len(self):,} are {step}. {gone[0].slide_id}: {gone[0].reason}",
                "Check the list, the clinical table and the features.",
            )
        left_out = self.left_out | {step: [*self.left_out.get(step, []), *gone]} if gone else self.left_out
        return replace(
            self, ids=[self.ids[bag] for bag in kept], slides=[self.slides[bag] for bag in kept], left_out=left_out
        )

    def flow(self) -> dict[str, int]:
        """Count the patients that were lost at each step. One counts at the step that took the last of its slides."""
        accounted, lost = set(self.patients), {}
        for step, items in reversed(self.left_out.items()):
            patients = {self.table.patient_of[item.slide_id] for item in items} - accounted
            accounted |= patients
            lost[step] = len(patients)
        return {step: count for step, count in reversed(lost.items()) if count}

    def cells(self, title: str) -> dict[str, str]:
        return self.table.cells(title, (name for slides in self.slides for name in slides))

    def column(self, name: str) -> list[list[str]]:
        """List each bag's distinct values of a column, in one spelling."""
        cells, spellings = self.cells(self.table.title(name)), dict[str, str]()
        return [
            sorted(
                {spellings.setdefault(folded(cells[name]), cells[name]) for name in own if not is_blank(cells[name])}
            )
            for own in self.slides
        ]

    def sites(self, named: Iterable[str]) -> dict[str, np.ndarray]:
        """Gather the columns that say where or on what a slide was made, if they vary."""
        titles = [*map(self.table.title, named), *filter(is_site, self.table.titles)]
        columns = {title: self.column(title) for title in titles}
        if not any(title_key(title) == "scanner" for title in columns):
            files = next(iter(self.files.values()))
            scanners = ({files[name].attributes.get("scanner", "") for name in own} for own in self.slides)
            columns["scanner"] = [sorted(own - {""}) for own in scanners]
        joined = {
            title: np.array([" + ".join(own) or "unknown" for own in values]) for title, values in columns.items()
        }
        return {title: values for title, values in joined.items() if len(set(values)) > 1}


def listed_cases(cohort: Cohort, per_slide: bool) -> Cases:
    """Make a bag of every listed patient or slide, whether or not it has features."""
    patients = cohort.table.patients(cohort.slide_ids)
    bags = {slide_id: [slide_id] for slide_id in cohort.slide_ids} if per_slide else patients
    slides = list(bags.values())
    return Cases(ids=list(bags), slides=slides, per_slide=per_slide, table=cohort.table, files={}, listed=len(patients))


def finished_cases(cohort: Cohort, sets: Sequence[FeatureSet], per_slide: bool, emit: Emit) -> Cases:
    """Keep the bags that are whole with every encoder, so that the encoders are compared on the same ones."""
    slides = list(dict.fromkeys(slide_id for features in sets for slide_id in features.slide_ids))
    cohort.table.warn_of_unknown_patients(slides, warner(emit))
    patients = cohort.table.patients(slides)
    found = usable(sets, {slide_id: [slide_id] for slide_id in slides} if per_slide else patients)
    if not found.groups:
        first = found.left_out[0]
        raise RunError(
            f"No patient has all of the features. {first.slide_id}: {first.reason}",
            "Finish them, or choose some with --encoder.",
        )
    ids = sorted(found.groups)
    return Cases(
        ids=ids,
        slides=[sorted(found.groups[name]) for name in ids],
        per_slide=per_slide,
        table=cohort.table,
        files=found.files,
        listed=len(patients),
        left_out={NO_FEATURES: found.left_out} if found.left_out else {},
    )
