"""Finding the withdrawn patients' ids in a text or a row, and blotting them out."""

import re
from collections.abc import Iterable

from wsi_features.tables.cells import folded

_BLOT = "(forgotten)"
_AMBIGUOUS = re.compile(r"\d{1,4}([.,]\d+)?|[^\W\d]{1,3}")  # such an id could as well be a count, a scale or a word
_BEFORE_AN_ID = re.compile(r"(_id!?=|[Ss]lide |[Pp]atient |such as |duplicate of |same as |slides? \()([\w.-]+, ?)*$")
_PROGRESS = re.compile(r"\[[\d,]+/[\d,]+\] ")  # before the slide that a log's line is about
_LINE_START = re.compile(r"\s*(Warning: )?")
_CONTEXT_LETTERS = 200  # before an ambiguous id, in which to look for what marks it as one


class Names:
    """The withdrawn patients' ids, told apart from everyone else's, of which they may be a part."""

    def __init__(
        self,
        patients: set[str],
        slides: set[str],
        files: Iterable[str],
        other_patients: set[str],
        other_slides: set[str],
    ) -> None:
        self._other_patients = other_patients
        self.patients = {folded(patient) for patient in patients}
        self.slides = slides
        self._words = {*patients, *self.slides, *files} - {""}
        self._others = (other_patients | other_slides) - {""}
        self._other_slides = other_slides - slides
        lowered = [word.lower() for word in self._words]
        # Another's id that holds one of theirs, as bob_1_b holds bob_1, is matched first, so that it can be spared.
        longer = [other for other in self._others - self._words if any(word in other.lower() for word in lowered)]
        longest_first = sorted([*self._words, *longer], key=len, reverse=True)
        alternatives = "|".join(re.escape(word) for word in longest_first)
        # An id counts as a whole word, and not as a part of a decimal number.
        self._pattern = re.compile(rf"(?<![^\W_])(?<!\d\.(?=\d))({alternatives})(?![^\W_])(?!(?<=\d)\.\d)", re.I)
        self._longer = {other.lower() for other in longer} - set(lowered)

    def is_theirs(self, patient: str, slide_id: str) -> bool:
        """Whether a row is theirs. A slide of that name may be another patient's, in another cohort."""
        if patient in self._other_patients:
            return False
        return folded(patient) in self.patients or (slide_id or patient) in self.slides

    def is_id(self, cell: str) -> bool:
        return cell.strip() in self._words and cell.strip() not in self._others

    def are_in(self, text: str) -> bool:
        return any(self._is_mention(match) for match in self._pattern.finditer(text))

    def blotted(self, text: str) -> str:
        """Replace each mention of them with "(forgotten)"."""
        return self._pattern.sub(lambda match: _BLOT if self._is_mention(match) else match[0], text)

    def names_others(self, text: str) -> bool:
        """Whether a log's line also names another patient or their slide."""
        words = {word.strip(".") for word in re.findall(r"[\w.-]+", text)}
        words |= {word.rpartition(".")[0] for word in words}
        subject = re.match(rf"{_PROGRESS.pattern}([^\s:]+)", text)
        if subject and subject[1] in self._other_slides:
            return True
        return any(word in self._others and not _AMBIGUOUS.fullmatch(word) for word in words - self._words)

    def _is_mention(self, match: re.Match[str]) -> bool:
        """Whether a match is one of their ids. A short one, such as 5, counts only where an id is expected."""
        is_anothers = match[0] in self._others and match[0] not in self._words
        if is_anothers or match[0] in self._other_slides or match[0].lower() in self._longer:
            return False
        if not _AMBIGUOUS.fullmatch(match[0]):
            return True
        before = match.string[max(0, match.start() - _CONTEXT_LETTERS) : match.start()].rpartition("\n")[2]
        after = match.string[match.end() : match.end() + 2]
        if match[0] not in self._words or before.endswith(("_", "-", ".")) or after.startswith(("_", "-")):
            return False
        is_a_file = re.fullmatch(r"\.[A-Za-z]", after)
        opens_the_line = _PROGRESS.fullmatch(before) or (after in (": ", "  ") and _LINE_START.fullmatch(before))
        return bool(is_a_file or opens_the_line or _BEFORE_AN_ID.search(before))
