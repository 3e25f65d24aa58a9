"""The one rule for who each slide is from."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from wsi_features.base.errors import RunError
from wsi_features.tables.cells import is_blank, title_key, value_key
from wsi_features.tables.kinds import slides_by_value

# In order of preference for a patient's name, and as `title_key` writes them.
_PATIENT_TITLES = (
    *("caseid", "patientid", "patient", "case"),
    *("bcrpatientbarcode", "casesubmitterid", "casessubmitterid", "patientbarcode", "subjectid", "participantid"),
)
_ACCESSION_TITLES = ("caseid", "case")  # a person may have several of these
_BARCODE = re.compile(r"TCGA[-_.]([^\W_]{2})[-_.]([^\W_]{4})(?![^\W_])", re.IGNORECASE)
_SITE = re.compile(r"(tissuesource|source)?(site|cent(er|re)|hospital|institut(e|ion)|lab|scanner|tss)(id|name)?")
_LIKE_AN_ID = re.compile(r"mrn|^pat(?!h)|^pt(?!en)|subj|person|donor|record|accession|pseudonym|(id|number|no|nr)$")
_PATTERNS = (r"^(\D*\d+)", r"^([^_]+)_", r"^(.+)[-_ ]")
BARCODE = "TCGA barcode"

Columns = Mapping[str, Mapping[str, str]]  # by slide and title


def titles_of(table: Columns) -> list[str]:
    return list(dict.fromkeys(title for columns in table.values() for title in columns))


def patient_titles(titles: Iterable[str]) -> list[str]:
    """Choose the columns that name the patient, in order of preference."""
    naming = [title for title in titles if title_key(title) in _PATIENT_TITLES]
    return sorted(naming, key=lambda title: _PATIENT_TITLES.index(title_key(title)))


def is_site(title: str) -> bool:
    """Whether the column says where or on what a slide was made."""
    return bool(_SITE.fullmatch(title_key(title)))


def barcode_of(text: str) -> str | None:
    """Return the patient's part of a TCGA barcode with which the text begins."""
    match = _BARCODE.match(text)
    return f"TCGA-{match[1]}-{match[2]}".upper() if match else None


def patient_key(name: str) -> str:
    return value_key(barcode_of(name) or name)


def identifiers(table: Columns, column: str | None = None) -> dict[str, dict[str, str]]:
    """Collect what each slide's patient is called, by column. A `column` that the user chose overrules the rest."""
    titles = [column] if column else patient_titles(titles_of(table))
    by_slide = {}
    for slide_id, columns in table.items():
        names = {title: columns[title] for title in titles if not is_blank(columns.get(title, ""))}
        barcode = barcode_of(slide_id)
        is_named_by_user = bool(column and names)
        if barcode and not is_named_by_user:
            names[BARCODE] = barcode
        by_slide[slide_id] = names
    return by_slide


def names_by_pattern(pattern: str, slides: Collection[str]) -> dict[str, str]:
    """Take each patient from the slide's id: the pattern's groups, or without any, all that it matches."""
    remedy = r"Put the patient's part of the id in brackets, as in '^(patient_\d+)'."
    try:
        matches = {slide_id: re.search(pattern, slide_id) for slide_id in slides}
    except re.error as error:
        raise RunError(f"--patient-pattern {pattern} is not a regular expression: {error}.", remedy) from error
    if not any(matches.values()):
        raise RunError(f"--patient-pattern {pattern} matches no slide, such as {next(iter(slides), '')}.", remedy)
    patients = {}
    for slide_id, match in matches.items():
        if match:
            parts = [group for group in match.groups() if group]
            patients[slide_id] = "-".join(parts) or match[0]
    return patients


def numberings(names: Columns) -> dict[str, str]:
    """Map each column to the first one that may count alike, because no slide has different values in the two."""

    def differ(first: str, second: str) -> bool:
        both = (cells for cells in names.values() if first in cells and second in cells)
        return any(patient_key(cells[first]) != patient_key(cells[second]) for cells in both)

    titles = titles_of(names)
    first_alike = {}
    for title in titles:
        for first in titles:
            if first == title or not differ(first, title):
                first_alike[title] = first
                break
    return first_alike


def find_patients(names: Columns) -> dict[str, str]:
    """Name each slide's patient, from its `identifiers`. Slides that share one are one patient.

    A slide with none stands for itself, which is only good enough where nothing is learned from it.
    """
    groups = _connected(names)
    titles = titles_of(names)
    titles = list(dict.fromkeys([*patient_titles(titles), *titles]))
    # An accession number can differ within a patient, and then does not serve as anyone's name.
    titles.sort(key=lambda title: any(len(_values(names, slides, title)) > 1 for slides in groups))
    patients: dict[str, str] = {}
    taken = set()
    named_first = sorted(groups, key=lambda slides: not names[slides[0]])
    for slides in named_first:
        name = _patient_name(names, slides, titles)
        while name in taken:
            name += " (slide)"
        taken.add(name)
        patients |= dict.fromkeys(slides, name)
    return patients


def _patient_name(names: Columns, slides: list[str], titles: list[str]) -> str:
    """Name a patient by the first of these columns that has a value, or else after the first slide."""
    for title in titles:
        values = _values(names, slides, title)
        if values:
            return values[0]
    return slides[0]


def require_agreement(names: Columns, groups: Iterable[list[str]]) -> None:
    """Refuse identifiers that give one group of slides two patients, or that a spreadsheet has rounded."""
    titles = titles_of(names)
    for slides in groups:
        values = {title: _values(names, slides, title) for title in titles}
        of_person = [title for title in titles if values[title] and title_key(title) not in _ACCESSION_TITLES]
        for title in of_person or titles:
            if len(values[title]) > 1:
                raise _disagreement(title, values)
        for title in titles:
            if values[title] and re.fullmatch(r"\d[.,]\d+E\+\d+", values[title][0], re.IGNORECASE):
                raise RunError(
                    f"The {title} of {slides[0]}, {values[title][0]}, has been rounded, so patients may share it.",
                    "Format that column as text in the spreadsheet, and save the table again.",
                )


def _disagreement(title: str, values: Mapping[str, list[str]]) -> RunError:
    """Explain that this column has two patients where the others have one. `values` are each column's patients."""
    others = " and ".join(other for other in values if other != title and values[other])
    choices = [f"--patient-column {shlex.quote(other)}" for other in values if other != BARCODE]
    return RunError(
        f"{title} and {others} disagree on who is who: {values[title][0]!r} and {values[title][1]!r} are "
        f"two patients by {title}, and one by {others}.",
        f"Correct the table, or choose with {' or '.join(choices)}.",
    )


def looks_like_an_id(title: str) -> bool:
    """Whether a column of an unusual title, such as MRN, may name the patient. That is never taken for granted."""
    return bool(_LIKE_AN_ID.search(title_key(title))) and not patient_titles([title])


def ways_to_name_patients(titles: Iterable[str], slides: list[str]) -> str:
    """Write the options that could say who these slides are from."""
    likely = [title for title in titles if looks_like_an_id(title)]
    lines = [f"--patient-column {shlex.quote(title)}   if that column names the patient" for title in likely[:5]]
    if not lines:
        lines.append("--csv LIST   with a column case_id, or with another that --patient-column names")
    lines.append(_suggested_pattern(slides))
    lines.append("--patient-column slide_id   if each slide is from another patient")
    return "\n  ".join(["Say who is who, with one of:", *lines])


def _suggested_pattern(slides: list[str]) -> str:
    """Write out --patient-pattern, with the first usual pattern that fits every slide and groups some of them."""
    for pattern in _PATTERNS:
        matches = [re.search(pattern, slide_id) for slide_id in slides]
        parts = [match[1] for match in matches if match]
        if len(parts) == len(slides) and 1 < len(set(parts)) < len(slides):
            return f"--patient-pattern {shlex.quote(pattern)}   if {slides[0]} is from {parts[0]}"
    return "--patient-pattern REGEX   if a part of the slide's id names the patient"


def _values(names: Columns, slides: list[str], title: str) -> list[str]:
    """List the distinct patients that a column gives the slides, each in its first spelling."""
    spellings: dict[str, str] = {}
    for slide_id in slides:
        name = names[slide_id].get(title)
        if name:
            spellings.setdefault(patient_key(name), name)
    return list(spellings.values())


def _connected(names: Columns) -> list[list[str]]:
    """Group the slides that are linked by an identifier, directly or through other slides."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    numbering = numberings(names)
    first_with: dict[tuple[str, str], int] = {}
    slides = []
    linked_slides = []
    for slide, (slide_id, cells) in enumerate(names.items()):
        for title, name in cells.items():
            key = slide_id if title == "slide_id" else patient_key(name)
            # Two columns may both count from 1. A name with letters is the same under any title.
            scope = numbering[title] if key.isdecimal() else ""
            slides.append(slide)
            linked_slides.append(first_with.setdefault((scope, key), slide))
    links = coo_array(([True] * len(slides), (slides, linked_slides)), shape=(len(names), len(names)))
    _, components = connected_components(links, directed=False)
    groups = defaultdict(list)
    for slide_id, component in zip(names, components.tolist(), strict=True):
        groups[component].append(slide_id)
    return list(groups.values())


def patient_warnings(table: Columns) -> Iterator[str]:
    """Say ahead of time what `train` will leave out or refuse: blank patients, and patients with two labels."""
    titles = titles_of(table)
    naming = patient_titles(titles)
    if not naming:
        return
    names = identifiers(table)
    blank = [slide_id for slide_id in names if not names[slide_id]]
    if blank:
        yield f"{len(blank):,} slide(s) have a blank patient ({naming[0]}), such as {blank[0]}. train leaves them out."
    slides_of = defaultdict(list)
    for slide_id, patient in find_patients(names).items():
        slides_of[patient].append(slide_id)
    label_titles = [title for title in titles if "label" in title_key(title)]
    for title in label_titles:
        splits = []
        for patient, slides in slides_of.items():
            values = slides_by_value({slide_id: table[slide_id].get(title, "") for slide_id in slides})
            if len(values) > 1:
                examples = ", and ".join(f"{slide_ids[0]} has {cell!r}" for cell, slide_ids in values.items())
                splits.append(f"{patient}: {examples}")
        if splits:
            yield f"{len(splits):,} patient(s) have two values of {title}, such as {splits[0]}."
