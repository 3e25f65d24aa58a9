"""The one rule for who each slide is from."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from wsi_features.tables.labels import folded, is_blank, is_missing, same_value

# In order of preference for a patient's name, and as `plain_title` writes them.
_PATIENT_TITLES = (
    *("caseid", "patientid", "patient", "case"),
    *("bcrpatientbarcode", "casesubmitterid", "casessubmitterid", "patientbarcode", "subjectid", "participantid"),
)
_BARCODE = re.compile(r"TCGA[-_.]([^\W_]{2})[-_.]([^\W_]{4})(?![^\W_])", re.IGNORECASE)
_SITE = re.compile(r"(tissuesource|source)?(site|cent(er|re)|hospital|institut(e|ion)|lab|scanner|tss)(id|name)?")
_FEW_PATIENTS = 5
BARCODE = "TCGA barcode"

Columns = Mapping[str, Mapping[str, str]]  # by slide and title


def plain_title(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def titles_of(table: Columns) -> list[str]:
    return list(dict.fromkeys(title for columns in table.values() for title in columns))


def patient_titles(titles: Iterable[str]) -> list[str]:
    """Choose the columns that name the patient, in order of preference."""
    naming = [title for title in titles if plain_title(title) in _PATIENT_TITLES]
    return sorted(naming, key=lambda title: _PATIENT_TITLES.index(plain_title(title)))


def is_site(title: str) -> bool:
    """Whether the column says where or on what a slide was made."""
    return bool(_SITE.fullmatch(plain_title(title)))


def barcode_of(text: str) -> str | None:
    """Return the patient's part of a TCGA barcode with which the text begins."""
    match = _BARCODE.match(text)
    return f"TCGA-{match[1]}-{match[2]}".upper() if match else None


def identifiers(table: Columns, column: str | None = None) -> dict[str, dict[str, str]]:
    """Collect what each slide's patient is called, by column. A `column` that the user chose overrules the rest."""
    titles = [column] if column else patient_titles(titles_of(table))
    found = {}
    for slide_id, columns in table.items():
        names = {title: columns[title] for title in titles if not is_blank(columns.get(title, ""))}
        barcode = barcode_of(slide_id)
        if barcode and not (column and names):
            names[BARCODE] = barcode
        found[slide_id] = names
    return found


def find_patients(table: Columns, column: str | None = None) -> dict[str, str]:
    """Name each slide's patient. Slides that share any identifier are one patient, and one with none is its own.

    Where in doubt it joins slides, since a patient on both sides of a split ruins a result.
    """
    names = identifiers(table, column)
    groups = _connected(names)
    titles = [*([column] if column else patient_titles(titles_of(table))), BARCODE]
    # An accession number can differ within a patient, and then does not serve as anyone's name.
    titles.sort(key=lambda title: any(len(_values(names, slides, title)) > 1 for slides in groups))
    patients: dict[str, str] = {}
    taken = set()
    for slides in sorted(groups, key=lambda slides: not names[slides[0]]):
        name = next((value for title in titles for value in _values(names, slides, title)), slides[0])
        while name in taken:
            name += " (slide)"
        taken.add(name)
        patients |= dict.fromkeys(slides, name)
    return patients


def _values(names: Columns, slides: list[str], title: str) -> list[str]:
    """List the distinct values of a column among the slides, each in its first spelling."""
    spellings: dict[str, str] = {}
    for slide_id in slides:
        if title in names[slide_id]:
            spellings.setdefault(folded(names[slide_id][title]), names[slide_id][title])
    return list(spellings.values())


def _connected(names: Columns) -> list[list[str]]:
    """Group the slides that are linked by an identifier, directly or through other slides."""
    parents = {slide_id: slide_id for slide_id in names}

    def root(slide_id: str) -> str:
        while parents[slide_id] != slide_id:
            parents[slide_id] = parents[parents[slide_id]]
            slide_id = parents[slide_id]
        return slide_id

    first_with: dict[tuple[str, str], str] = {}
    for slide_id, own in names.items():
        # Two columns may count alike from 1, so they are kept apart. Lists may also title one column differently.
        keys = [(plain_title(title), folded(name)) for title, name in own.items()]
        keys += [("", name) for _, name in keys[:1]]
        for key in keys:
            parents[root(slide_id)] = root(first_with.setdefault(key, slide_id))
    groups = defaultdict(list)
    for slide_id in names:
        groups[root(slide_id)].append(slide_id)
    return list(groups.values())


def patient_warnings(table: Columns) -> Iterator[str]:
    """Warn of slides without a patient, and of patients whose slides disagree."""
    titles = titles_of(table)
    if not (naming := patient_titles(titles)):
        return
    if blank := [slide_id for slide_id, names in identifiers(table).items() if not names]:
        yield (
            f"{len(blank):,} slide(s) have a blank patient ({naming[0]}), such as {blank[0]}. "
            "Each counts as a patient of its own."
        )
    slides_of = defaultdict(list)
    for slide_id, patient in find_patients(table).items():
        slides_of[patient].append(slide_id)
    shared = {patient: slides for patient, slides in slides_of.items() if len(slides) > 1}
    for title in (title for title in titles if title not in naming):
        splits = {patient: split for patient, slides in shared.items() if (split := _two_values(table, slides, title))}
        # One that differs within most patients, such as the block, describes the slide.
        describes_slides = len(shared) >= _FEW_PATIENTS and len(splits) > len(shared) / 2
        if splits and (not describes_slides or "label" in title.lower()):
            patient, split = next(iter(splits.items()))
            yield f"{len(splits):,} patient(s) have two values of {title}, such as {patient}: {split}."


def _two_values(table: Columns, slides: list[str], title: str) -> str | None:
    cells = [(slide_id, cell) for slide_id in slides if not is_missing(cell := table[slide_id].get(title, ""))]
    for slide_id, cell in cells[1:]:
        if not same_value(cell, cells[0][1]):
            return f"{cells[0][0]} has {cells[0][1]!r}, and {slide_id} has {cell!r}"
    return None
