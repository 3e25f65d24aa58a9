"""The one rule for which of a cohort's columns may leave, in a page or an export."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from wsi_features.tables.cells import is_missing, value_key
from wsi_features.tables.patients import titles_of
from wsi_features.tables.slides import SlideTable

_MAX_CLASSES = 40
_MAX_LETTERS = 40
_MAX_WORDS = 4
_MAX_AMOUNT = 1000  # years, serial dates, postcodes and record numbers are larger
_MAX_DAYS = 20_000
_MAX_SCORE = 150
_NEARLY_ALL = 0.9
_LISTED = 30

# Titles are matched as lower-case words without accents. The longer stems also count inside a word.
_IDENTITY = re.compile(
    r"(?<!file)(?<!file )name|birth|geburt|naissance|nacimiento|geboorte|phone|telef|address|adres|mail|postc|postal"
    r"|passport|insur|patholog(ist|e)\b|physician|surgeon|doctor|clinician|contact"
    r"|\b(nom|prenom|nombre|apellidos?|nome|cognome|naam|initials?|dob|dod|born|bday|yob"
    r"|mrn|ssn|nhs|bsn|record|chart|account|tel|mobile|fax|zip|plz|street|city|town|kin)\b"
)
_MAY_IDENTIFY = re.compile(
    r"name|comment|remark|bemerk|notiz|befund|accession"
    r"|\b(date|datum|fecha|number|nummer|no|nr|num|id|pid|ref|reference|uid|uuid|identifier"
    r"|notes?|memo|text|report|description|path|file|url)\b"
)
_HARMLESS_PHRASES = re.compile(
    r"\b(batch|site|cent(er|re)|scanner|stain|class|label|fold|project|cohort|study) (name|id|number|no|nr)\b"
    r"|\b(last|first) (follow|contact|line)|\b(number|no|num) of\b|\bpath (?=[tnm]\b|stage|grade)"
)
_USUAL = re.compile(
    r"\b(label|class|target|diagnosis|subtype|type|grade|stage|status|outcome|response|event|censor\w*|sex|gender|age"
    r"|site|cent(er|re)|batch|scanner|stain\w*|fold|split|cohort|project|group|arm|score)\b"
)
_GROUPING = re.compile(
    r"histolog|diagnos|therap|treatment|mutation|smok|ethnic|laterality|preparation|hospital|institut|zentrum|klinik"
    r"|\b(race|lab|laboratory|tissue|organ|specimen|cancer|tumou?r|disease|msi|centro|stadium|stade|geschlecht|sexe|sexo)\b"
)
_MEASURE = re.compile(
    r"\b(alter|edad|eta|leeftijd|years?|weight|height|bmi|size|mm|cm|percent\w*|pct|purity|count|nodes|ki|psa|tils?)\b"
)
# Under a title that we do not know, only such words tell a class from a surname or a village that patients share.
_CLASS_WORD = re.compile(
    r"[a-z]\d?|\d{1,2}[a-d+]?|[ycp]{0,2}[tnmgr](\d[a-d]?|x|is)|(i{1,3}|iv)[abc]?"
    r"|yes|no|not|non|none|true|false|ja|nein|oui|si|pos|neg|(posi|nega)tive?|equivocal|present|absent|other"
    r"|high|low|intermediate|medium|mild|moderate|severe|good|poor|early|late|left|right|male|female|alive|dead|deceased"
    r"|mut|mutant|mutated|wt|wild|type|wildtype|amplified|(un)?methylated|msi|mss|[dp]mmr|stage|grade|ffpe|frozen"
    r"|normal|benign|malignant|tumou?r|primary|metasta\w+|invasive|ductal|lobular|squamous|cell|\w*(carcin|sarc)oma"
    r"|train|test|val|validation|control|case|never|former|current"
)
_DURATION = re.compile(r"\b(days?|time|months?|survival|os|pfs|dfs|dss|rfs|pfi)\b")
_NUMBER = re.compile(r"[<>≤≥]?=? ?([-+]?(?:0|[1-9]\d*)(?:[.,]\d+)?(?:e[-+]?\d+)?) ?%?", re.IGNORECASE)
_CODED = re.compile(r"\d{4}|\d+[-/. ]\w+[-/. ]\d+|@|://")  # a record or phone number, a date, or an address


@dataclass(frozen=True)
class Disclosure:
    """The titles of the user's columns that may leave, and of those that stay behind."""

    shown: list[str]
    withheld: list[str]

    def __str__(self) -> str:
        text = "It has the slides' and patients' ids"
        if self.shown:
            text += f", and the columns {', '.join(self.shown)}."
        else:
            text += ", and no other column."
        if self.withheld:
            titles = ", ".join(self.withheld[:_LISTED])
            if len(self.withheld) > _LISTED:
                titles += f" and {len(self.withheld) - _LISTED:,} more"
            text += f" Left out, since they could identify someone: {titles}."
            text += " --column COLUMN puts one in."
        return text


def disclosure(table: SlideTable, named: Iterable[str] = (), *, keeps_list: bool = False) -> Disclosure:
    """Choose the columns that are `named`, that only repeat the ids, or that are plainly classes or amounts.

    With `keeps_list`, as for an export, a column that only the slide list has also goes along, unless its title says
    that it identifies a person. All of the table's slides are looked at, so that the choice is the same whichever of
    them are shown.
    """
    asked = [table.find_title(name) or table.title(name) for name in named]
    shown = []
    withheld = []
    for title in titles_of(table.columns):
        cells = table.cells(title, table.columns)
        filled = {slide_id: cell.strip() for slide_id, cell in cells.items() if not is_missing(cell)}
        goes_with_list = keeps_list and table.is_only_listed(title) and not names_a_person(title)
        is_wanted = title in asked or goes_with_list
        if is_wanted or _repeats_ids(filled, table.patient_of) or _is_plain(title, filled, table.patient_of):
            shown.append(title)
        else:
            withheld.append(title)
    return Disclosure(shown, withheld)


def names_a_person(title: str) -> bool:
    """Say whether a column's title plainly stands for a name, a date of birth, an address or a record number."""
    return _says(_IDENTITY, title)


def _repeats_ids(cells: Mapping[str, str], patient_of: Mapping[str, str]) -> bool:
    return all(value_key(cell) in (value_key(name), value_key(patient_of[name])) for name, cell in cells.items())


def _is_plain(title: str, cells: Mapping[str, str], patient_of: Mapping[str, str]) -> bool:
    """Whether a column plainly holds classes or amounts, by both its title and its cells."""
    if _says(_IDENTITY, title) or _says(_MAY_IDENTIFY, title):
        return False
    words = _words(title)
    distinct_cells = set(cells.values())
    value_count = len({value_key(cell) for cell in distinct_cells})
    patient_count = len({patient_of[slide_id] for slide_id in cells})
    is_shared = 2 * value_count <= patient_count
    numbers = [_NUMBER.fullmatch(cell) for cell in distinct_cells]
    if all(numbers):
        amounts = [abs(float(match[1].replace(",", "."))) for match in numbers if match]
        is_unique = value_count >= _NEARLY_ALL * patient_count
        return _are_amounts(words, amounts, is_shared=is_shared, is_unique=is_unique)
    return value_count <= _MAX_CLASSES and _are_classes(words, distinct_cells, is_shared=is_shared)


def _are_classes(words: str, cells: Collection[str], *, is_shared: bool) -> bool:
    """Judge a column of text. The better its title is known, the more its cells may say."""
    if any(_CODED.search(cell) for cell in cells):
        return False
    is_short = all(len(cell) <= _MAX_LETTERS and len(cell.split()) <= _MAX_WORDS for cell in cells)
    if _USUAL.search(words):
        is_fairly_short = all(len(cell) <= 2 * _MAX_LETTERS for cell in cells)
        return is_short or (is_shared and is_fairly_short)
    if not is_short:
        return False
    if is_shared and _GROUPING.search(words):
        return True
    return all(_is_class(cell) for cell in cells)


def _says(pattern: re.Pattern[str], title: str) -> bool:
    return bool(pattern.search(_HARMLESS_PHRASES.sub("", _words(title))))


def _is_class(cell: str) -> bool:
    parts = re.split(r"[\s_/-]+", cell.lower())
    single_letters = [part for part in parts if len(part) == 1 and part.isalpha()]
    if len(single_letters) > 1:  # initials
        return False
    return all(_CLASS_WORD.fullmatch(part) for part in parts if part.strip("+"))


def _are_amounts(words: str, amounts: Collection[float], *, is_shared: bool, is_unique: bool) -> bool:
    """Judge a column of numbers, which must be too small to be dates or record numbers."""
    if _DURATION.search(words):
        return max(amounts) < _MAX_DAYS
    if is_shared or not all(amount.is_integer() for amount in amounts):
        return max(amounts) < _MAX_AMOUNT
    is_known = _USUAL.search(words) or _MEASURE.search(words)
    if is_unique and not is_known:  # one for each patient, as a record number is
        return False
    return max(amounts) <= _MAX_SCORE


def _words(title: str) -> str:
    """Write a title as lower-case words without accents or digits, so that `PatientName2` is `patient name`."""
    plain = "".join(letter for letter in unicodedata.normalize("NFKD", title) if not unicodedata.combining(letter))
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", plain).lower()
    return " ".join(re.findall(r"[^\W\d_]+", spaced))
