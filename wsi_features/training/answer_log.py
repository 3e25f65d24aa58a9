"""The answers that a prediction's folder has gathered over its runs.

One file holds them, and is replaced whole, so that a kill loses none. predictions.csv and the page follow from it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from wsi_features.base.errors import RunError, parsing
from wsi_features.store import migration
from wsi_features.store.files import read_json, write_json
from wsi_features.tables.cells import some, value_key
from wsi_features.training.answering import Name, name_of, weights_digests
from wsi_features.training.model_folder import ModelFolder
from wsi_features.training.trained import Trained

Row = dict[str, Any]
_FORMAT_VERSION = 1
_OUTCOME = ("label", "event")
_RULE = ("threshold", "positive", "ordered")
_NEW_FOLDER = "Give --to a new folder."


@dataclass(kw_only=True)
class CaseAnswer:
    """What each model has said of one patient, or of one slide after --per-slide."""

    name: str
    patient: str
    slides: dict[str, list[str]]  # each one's fingerprints; an earlier release kept none
    rows: list[Row]  # the first is the answer
    of_study_file: bool = False


@dataclass
class AnswerLog:
    """The answers in a prediction's folder, one for each case.

    With `renews`, a study file has asked, and its answers take the place of those that it gave before.
    """

    folder: ModelFolder
    models: dict[str, str]  # the digest of each one's weights
    renews: bool = False
    answers: list[CaseAnswer] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)  # by slide, its patient and the reason
    replaced: list[CaseAnswer] = field(default_factory=list)

    @classmethod
    def read(cls, folder: ModelFolder, trained: Trained, *, renews: bool = False) -> "AnswerLog":
        """Read the folder's answers. They must be of this model, to which models may have been added since."""
        log = cls(folder, weights_digests(trained), renews)
        path = folder.root / "answers.json"
        if path.exists():
            reading = parsing(RunError, f"{path} is damaged", f"Restore it. Or: {_NEW_FOLDER}")
        else:
            reading = parsing(RunError, f"Cannot read the earlier answers in {folder.root}", _NEW_FOLDER)
        with reading:
            stored = _stored_answers(path, trained, log.models)
            log.answers = [CaseAnswer(**answer) for answer in stored["answers"]]
            log.left_out = dict(stored["left_out"])
            is_same_model = _weights_agree(stored["models"], log.models)
        if is_same_model:
            log.models = stored["models"] | log.models
        if renews:
            log.left_out = {}
            outdated = [
                answer for answer in log.answers if answer.of_study_file or (not is_same_model and is_older(answer))
            ]
            log._drop(outdated)
        if log.answers and not is_same_model:
            raise RunError(f"{folder.root} holds the answers of another model.", _NEW_FOLDER)
        return log

    @property
    def by_slide(self) -> dict[str, CaseAnswer]:
        return {slide_id: answer for answer in self.answers for slide_id in answer.slides}

    def require_same_slides(self, fingerprints: Mapping[str, Collection[str]]) -> None:
        """Refuse a slide that has the name of one that was answered, and other content."""
        earlier = self.by_slide
        for slide_id, now in fingerprints.items():
            if slide_id not in earlier:
                continue
            before = earlier[slide_id].slides[slide_id]
            if before and set(before).isdisjoint(now):
                raise RunError(
                    f"{self.folder.root} holds the answer for {earlier[slide_id].name}, from another slide or other "
                    f"features that were also called {slide_id}.",
                    f"Rename the new one. Or: {_NEW_FOLDER} --redo-changed replaces the earlier answer.",
                )

    def require_whole(self, cases: Mapping[str, Sequence[str]], given_up: Collection[str]) -> None:
        """Refuse to replace an answer by one that lacks some of its slides, unless the user has left those out."""
        present = {slide_id for slides in cases.values() for slide_id in slides}
        for answer in self._earlier_answers(cases):
            lacking = [name for name in answer.slides if name not in present and name not in given_up]
            if lacking and not is_older(answer):
                raise RunError(
                    f"{self.folder.root} holds an answer for {answer.name} that rests on {some(lacking)}, which this "
                    "run lacks. A patient has one answer, from all their slides.",
                    f"Give all of that patient's slides together. Or: {_NEW_FOLDER}",
                )

    def add(self, new: Sequence[CaseAnswer], applied: Collection[Name], *, has_outcomes: bool) -> None:
        """Let these answers take the place of earlier ones for the same patients or slides.

        Where the slides are the same, what other models than the `applied` have said stays, and so does an outcome
        that this run had no column for.
        """
        superseded = self._earlier_answers({answer.name: list(answer.slides) for answer in new})
        earlier = {_key(answer.name, answer.slides): answer for answer in superseded}
        for answer in new:
            answer.of_study_file = self.renews
            before = earlier.get(_key(answer.name, answer.slides))
            if before and _have_same_slides(before, answer):
                _carry_over(before, answer, applied, has_outcomes=has_outcomes)
            for slide_id in answer.slides:
                self.left_out.pop(slide_id, None)
        self._drop(superseded)
        self.answers = sorted([*self.answers, *new], key=lambda answer: answer.name)

    def withdraw(self, slide_ids: Collection[str]) -> None:
        """Drop the answers that rest on any of these slides."""
        self._drop([answer for answer in self.answers if any(name in slide_ids for name in answer.slides)])

    def rows(self, order: Sequence[Name]) -> list[Row]:
        """Make the predictions table, with the models in that order."""
        fitted = {answer.patient for answer in self.answers if answer.rows[0].get("fitted")}
        rules = self._calling_rules()
        rows = []
        for answer in self.answers:
            for number, stored in enumerate(answer.rows):
                row = stored | {"answer": number == 0, "slides": "; ".join(answer.slides)}
                row["fitted"] = answer.patient in fitted
                if row["fitted"]:
                    row |= {title: None for title in _OUTCOME if title in row}
                if is_older(answer):
                    row |= rules.get(name_of(row), {})
                rows.append(row)
        names = dict.fromkeys([*order, *map(name_of, rows)])
        places = {name: place for place, name in enumerate(names)}
        return sorted(rows, key=lambda row: places[name_of(row)])

    def _calling_rules(self) -> dict[Name, Row]:
        """Collect each model's threshold or priors. They hold for all cases, and an earlier release left them out."""
        rules = {}
        for answer in self.answers:
            if is_older(answer):
                continue
            for row in answer.rows:
                rules[name_of(row)] = {
                    title: row[title] for title in row if title in _RULE or title.startswith("prior_")
                }
        return rules

    def save(self) -> None:
        content = {
            "format_version": _FORMAT_VERSION,
            "models": self.models,
            "answers": [asdict(answer) for answer in self.answers],
            "left_out": self.left_out,
        }
        write_json(self.folder.root / "answers.json", content, self.folder.work)

    def _earlier_answers(self, cases: Mapping[str, Sequence[str]]) -> list[CaseAnswer]:
        """Find the answers that share a name or a slide with any of these cases."""
        slides = {slide_id for slide_ids in cases.values() for slide_id in slide_ids}
        keys = {_key(name, slide_ids) for name, slide_ids in cases.items()}
        return [
            answer
            for answer in self.answers
            if answer.name in cases or _key(answer.name, answer.slides) in keys or not slides.isdisjoint(answer.slides)
        ]

    def _drop(self, answers: Iterable[CaseAnswer]) -> None:
        gone = {answer.name: answer for answer in answers}
        self.replaced += gone.values()
        self.answers = [answer for answer in self.answers if answer.name not in gone]


def _key(name: str, slide_ids: Collection[str]) -> str:
    """A patient is the same in any letter case, and as 17 or 017. A slide's name counts as it is written."""
    return name if name in slide_ids else value_key(name)


def is_older(answer: CaseAnswer) -> bool:
    """Whether an earlier release gave the answer. It kept no fingerprints."""
    return not any(answer.slides.values())


def _weights_agree(before: Mapping[str, str], now: Mapping[str, str]) -> bool:
    shared = before.keys() & now.keys()
    return bool(shared) and all(before[name] == now[name] for name in shared)


def _have_same_slides(before: CaseAnswer, now: CaseAnswer) -> bool:
    if before.slides.keys() != now.slides.keys():
        return False
    return all(set(before.slides[name]) & set(now.slides[name]) for name in now.slides)


def _carry_over(before: CaseAnswer, now: CaseAnswer, applied: Collection[Name], *, has_outcomes: bool) -> None:
    """Add to a new answer what only the earlier one has: the outcome, covariates, and the rows of other models."""
    if not has_outcomes:
        for row in now.rows:
            row |= {title: before.rows[0][title] for title in _OUTCOME if title in before.rows[0]}
    covariates = {title: value for title, value in before.rows[0].items() if title.startswith("covariate:")}
    for row in now.rows:
        row |= {title: value for title, value in covariates.items() if title not in row}
    first = now.rows[0]
    case_titles = [
        title
        for title in first
        if title in (*_OUTCOME, "case_id", "fitted")
        or title.startswith(("site:", "covariate:", "subgroup:", "describe:"))
    ]
    case_cells = {title: first[title] for title in case_titles}
    now.rows += [row | case_cells for row in before.rows if name_of(row) not in applied]


def _stored_answers(path: Path, trained: Trained, weights: Mapping[str, str]) -> dict[str, Any]:
    """Read answers.json, or what takes its place in a folder that has none."""
    if not path.exists():
        stamps = {", ".join(name_of(model.record)): model.record["stamp"] for model in trained.models}
        return migration.upgraded_answers(path.parent, stamps, weights, has_classes=bool(trained.target.classes))
    stored: dict[str, Any] = read_json(path)
    if stored["format_version"] > _FORMAT_VERSION:
        raise RunError(f"{path} was written by a newer wsi-features.", "Upgrade wsi-features.")
    return stored
