"""Who each slide is from, and what in the table would put a patient on both sides of a split."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from wsi_features.cohort.labels import folded, is_blank, is_missing, same_value

_PATIENT_KEYS = ("caseid", "patientid", "patient", "case")
_TCGA_PATIENT = re.compile(r"TCGA-\w\w-\w{4}(?=-)", re.IGNORECASE)
_SITE = re.compile(r"(tissuesource|source)?(site|cent(er|re)|hospital|institut(e|ion)|lab|scanner|tss)(id|name)?")
_FEW_PATIENTS = 5

Table = Mapping[str, Mapping[str, str]]  # by slide and title


def patient_titles(titles: Iterable[str]) -> list[str]:
    """In order of preference."""
    by_key = {re.sub(r"[\W_]", "", title.lower()): title for title in titles}
    return [by_key[key] for key in _PATIENT_KEYS if key in by_key]


def patient_of(columns: Mapping[str, str]) -> str | None:
    return next((columns[title] for title in patient_titles(columns) if not is_blank(columns[title])), None)


def patient_warnings(table: Table) -> Iterator[str]:
    titles = list(dict.fromkeys(title for columns in table.values() for title in columns))
    if not (naming := patient_titles(titles)):
        return
    slides_of = defaultdict(list)
    for slide_id, columns in table.items():
        slides_of[patient_of(columns)].append(slide_id)
    if blank := slides_of.pop(None, []):
        yield (
            f"{len(blank):,} slide(s) have a blank patient ({naming[0]}), such as {blank[0]}. "
            "Each counts as a patient of its own."
        )
    spellings = defaultdict(list)
    for patient in slides_of:
        spellings[folded(patient or "")].append(patient)
    if alike := [names for names in spellings.values() if len(names) > 1]:
        yield f"{alike[0][0]!r} and {alike[0][1]!r} count as two patients, though only case or spaces differ."
    shared = {patient: slides for patient, slides in slides_of.items() if len(slides) > 1}
    for title in (title for title in titles if title != naming[0]):
        splits = {patient: split for patient, slides in shared.items() if (split := _two_values(table, slides, title))}
        # One that differs within most patients, such as the block, describes the slide.
        describes_slides = len(shared) >= _FEW_PATIENTS and len(splits) > len(shared) / 2
        if splits and (not describes_slides or "label" in title.lower()):
            patient, split = next(iter(splits.items()))
            yield f"{len(splits):,} patient(s) have two values of {title}, such as {patient}: {split}."


def _two_values(table: Table, slides: list[str], title: str) -> str | None:
    cells = [(slide_id, cell) for slide_id in slides if not is_missing(cell := table[slide_id].get(title, ""))]
    for slide_id, cell in cells[1:]:
        if not same_value(cell, cells[0][1]):
            return f"{cells[0][0]} has {cells[0][1]!r}, and {slide_id} has {cell!r}"
    return None


def group_by_patient(table: Table, title: str | None, warn: Callable[[str], None]) -> dict[str, list[str]]:
    """Each patient's slides. Where in doubt it joins them, since a patient on both sides of a split ruins a result."""
    groups, spellings, unknown = defaultdict(list), dict[str, str](), []
    for slide_id, columns in table.items():
        cell = (columns.get(title) if title else patient_of(columns)) or ""
        if is_blank(cell):
            cell = match[0] if (match := _TCGA_PATIENT.match(slide_id)) else ""
        if cell:
            groups[spellings.setdefault(folded(cell), cell)].append(slide_id)
        else:
            unknown.append(slide_id)
    if unknown:
        warn(
            f"{len(unknown):,} slide(s) name no patient, such as {unknown[0]}, so each counts as a patient of its own. "
            "If some share one, add a case_id column."
        )
    return groups | {f"{name} (slide)" if name in groups else name: [name] for name in unknown}


def is_site(title: str) -> bool:
    """Whether the column says where or on what a slide was made."""
    return bool(_SITE.fullmatch(re.sub(r"[\W_]", "", title.lower())))
