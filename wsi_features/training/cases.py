"""The cases of a study, each a patient or one slide, and who was left out on the way to them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TypeVar

import numpy as np

from wsi_features.base.errors import RunError
from wsi_features.engine.events import LeftOut
from wsi_features.features.feature_file import FeatureFile
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.tables.cells import is_blank, value_key
from wsi_features.tables.slides import SlideTable

T = TypeVar("T")


@dataclass(frozen=True, eq=False, kw_only=True)
class Cases:
    """A study's cases in order. A case's number is its index in `ids` and `slides`."""

    ids: list[str]
    slides: list[list[str]]
    per_slide: bool
    patient_of: Mapping[str, str]  # of every listed slide
    files: Mapping[FeatureSet, Mapping[str, FeatureFile]] = field(default_factory=dict)
    left_out: dict[str, list[LeftOut]] = field(default_factory=dict)  # by the step, in words

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def noun(self) -> str:
        return "slide" if self.per_slide else "patient"

    @property
    def listed(self) -> int:
        """Count the patients before any was left out."""
        return len(set(self.patient_of.values()))

    @property
    def slide_ids(self) -> list[str]:
        return [slide_id for slides in self.slides for slide_id in slides]

    @property
    def patients(self) -> np.ndarray:
        """Return each case's patient."""
        return np.array([self.patient_of[slides[0]] for slides in self.slides], object)

    @property
    def all_left_out(self) -> list[LeftOut]:
        return [slide for slides in self.left_out.values() for slide in slides]

    def files_of(self, features: FeatureSet) -> list[FeatureFile]:
        """List one encoder's files of the slides that are in."""
        return [self.files[features][slide_id] for slide_id in self.slide_ids]

    def flow(self) -> dict[str, int]:
        """Count the patients that were lost at each step. One counts at the step that took the last of its slides."""
        accounted = set(self.patients)
        lost = {}
        for step, slides in reversed(self.left_out.items()):
            patients = {self.patient_of[slide.slide_id] for slide in slides} - accounted
            accounted |= patients
            lost[step] = len(patients)
        return {step: count for step, count in reversed(lost.items()) if count}

    def slides_lost(self) -> dict[str, int]:
        """Count, by step, the slides that were left out although their patient is in."""
        patients = set(self.patients)
        counts = {}
        for step, slides in self.left_out.items():
            count = sum(self.patient_of[slide.slide_id] in patients for slide in slides)
            if count:
                counts[step] = count
        return counts


@dataclass(frozen=True, eq=False, kw_only=True)
class Candidates(Cases):
    """The cases while a study is being resolved. Only these can read the user's table."""

    table: SlideTable

    def settled(self) -> Cases:
        """Return the cases without the table."""
        return Cases(**{attribute.name: getattr(self, attribute.name) for attribute in fields(Cases)})

    def only(self, is_kept: np.ndarray) -> Candidates:
        """Take some of the cases, without counting the others as left out."""
        kept = np.flatnonzero(is_kept).tolist()
        return replace(self, ids=[self.ids[case] for case in kept], slides=[self.slides[case] for case in kept])

    def without_slides(self, step: str, gone: Iterable[LeftOut]) -> Candidates:
        """Leave out these slides, and each case that then has none."""
        present = set(self.slide_ids)
        removed = {slide.slide_id: slide for slide in gone if slide.slide_id in present}
        if not removed:
            return self
        kept = {}
        for name, slides in zip(self.ids, self.slides, strict=True):
            remaining = [slide_id for slide_id in slides if slide_id not in removed]
            if remaining:
                kept[name] = remaining
        left_out = dict(self.left_out)
        left_out[step] = [*left_out.get(step, []), *removed.values()]
        return replace(self, ids=list(kept), slides=list(kept.values()), left_out=left_out)

    def without(self, step: str, reasons: Mapping[int, str]) -> Candidates:
        """Leave out the cases of these numbers, each for its reason."""
        gone = (LeftOut(slide_id, reason) for case, reason in reasons.items() for slide_id in self.slides[case])
        return self.without_slides(step, gone)

    def require_some(self) -> None:
        if self.ids:
            return
        steps = "; ".join(f"{count:,} left out, {step}" for step, count in self.flow().items())
        example = ""
        if self.all_left_out:
            last = self.all_left_out[-1]
            example = f" {last.slide_id}: {last.reason}"
        raise RunError(
            f"No {self.noun} is left: of {self.listed:,} patients, {steps}.{example}",
            "Check the list, the clinical table and --where. Finish the features, or choose some with --encoder.",
        )

    def cells(self, title: str) -> dict[str, str]:
        return self.table.cells(title, self.slide_ids)

    def column(self, name: str) -> list[list[str]]:
        """List each case's distinct values of a column, in one spelling."""
        spellings: dict[str, str] = {}
        known = {}
        for slide_id, cell in self.cells(self.table.title(name)).items():
            if not is_blank(cell):
                known[slide_id] = spellings.setdefault(value_key(cell), cell)
        return [sorted({known[slide] for slide in slides if slide in known}) for slides in self.slides]

    def by_case(self, title: str, values: Mapping[str, T]) -> dict[int, T]:
        """Give each case the value of its slides, which must agree."""
        case_values = {}
        for case, slides in enumerate(self.slides):
            known = [slide_id for slide_id in slides if slide_id in values]
            for other in known:
                if values[other] != values[known[0]]:
                    cells = self.table.cells(title, known)
                    raise RunError(
                        f"The patient {self.ids[case]} has two values of {title}: {known[0]} has {cells[known[0]]!r}, "
                        f"and {other} has {cells[other]!r}.",
                        "A patient's slides form one bag, with one label. Correct the list, or add --per-slide.",
                    )
                case_values[case] = values[other]
        return case_values
