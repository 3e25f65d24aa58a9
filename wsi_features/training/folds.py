"""Which cases each model is trained, stopped and tested on. A patient is always on one side only."""

import re
import shlex
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from wsi_features.base.errors import RunError
from wsi_features.base.options.training import Design
from wsi_features.tables.cells import folded
from wsi_features.training.cases import Candidates
from wsi_features.training.meanings import flag_of, words_of
from wsi_features.training.models.protocol import InnerSplit
from wsi_features.training.targets import Target

NOT_TESTED = -1
USUAL_FOLDS = 5
INNER_FOLDS = 3
_ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "tune", "tuning"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "hold-out"), "test"),
}
_PARTS_OF_A_SPLIT = r"(train|val|test|hold|discover|develop|deriv|internal|external).*"
_TITLE_OF_FOLDS = r"(k|cv )?(folds?|cv)( id| number| no)?"
_TITLE_OF_A_SPLIT = rf"{_PARTS_OF_A_SPLIT}|split|set|subset|partition"


class Part(NamedTuple):
    """The cases that one fold's model is trained on, and those that it answers for."""

    repeat: int  # of the predictions
    known: np.ndarray
    tested: np.ndarray


@dataclass(frozen=True, eq=False)
class Folds:
    """Which cases are tested together, in each repeat.

    `assigned` (repeats, cases) has each case's fold as text. In a fixed split, that is train, val or test, and there is
    one repeat: its models are those of a cross-validation of the training cases, and they answer together.
    """

    assigned: np.ndarray
    is_fixed: bool
    groups: np.ndarray  # cases of one group stay together, also within training
    trained_on: tuple[np.ndarray, ...] = ()  # each model's cases, unless they are all that it does not test
    percent: int = 100  # of the training patients; less at the points of a learning curve

    @cached_property
    def parts(self) -> list[Part]:
        """List each fold's cases, in the order in which the models are saved."""
        if self.is_fixed:
            return [Part(0, known, self.with_role("test")) for known in self.trained_on]
        parts = []
        for repeat, numbers in enumerate(self.numbers):
            for fold in range(len(self.names)):
                parts.append(Part(repeat, np.flatnonzero(numbers != fold), np.flatnonzero(numbers == fold)))
        if self.trained_on:
            return [part._replace(known=known) for part, known in zip(parts, self.trained_on, strict=True)]
        return parts

    @property
    def names(self) -> list[str]:
        """Return the folds that are tested."""
        names = sorted(set(self.assigned[0].tolist()))
        if self.is_fixed:
            return [name for name in names if _role(name) == "test"]
        return names

    @property
    def numbers(self) -> np.ndarray:
        """Return each case's fold in each repeat as an index into `names`, or NOT_TESTED."""
        numbers = {name: number for number, name in enumerate(self.names)}
        return np.array([[numbers.get(name, NOT_TESTED) for name in repeat] for repeat in self.assigned.tolist()])

    @property
    def is_trainable(self) -> np.ndarray:
        """Whether models may learn from each case, which holds for all but the test cases of a fixed split."""
        if self.is_fixed:
            return np.asarray(self.numbers[0] == NOT_TESTED)
        return np.ones(self.assigned.shape[1], bool)

    def with_role(self, role: str) -> np.ndarray:
        return np.flatnonzero([_role(name) == role for name in self.assigned[0].tolist()])

    def inner_splits(self, known: np.ndarray, target: Target, patients: np.ndarray, seed: int) -> list[InnerSplit]:
        """Split a fold's training cases, so that each is held out once. A given val set is held out every time."""
        if self.is_fixed:
            validation = self.with_role("val")
            if len(validation):
                return [InnerSplit(np.setdiff1d(known, validation), validation)] * INNER_FOLDS
        known_target = target.of(known)
        largest_stratum = np.bincount(known_target.strata(INNER_FOLDS)).max()
        for groups in (self.groups, patients):
            count = min(INNER_FOLDS, len(set(groups[known])), largest_stratum)
            inner = stratified(known_target, count, seed, groups[known]) if count > 1 else np.zeros(len(known))
            splits = [InnerSplit(known[inner != number], known[inner == number]) for number in np.unique(inner)]
            if not any(lacking_patients(target.of(split.fitted)) for split in splits):
                return splits
        return [InnerSplit(known, known)]  # so few that none can be spared


def stratified(target: Target, count: int, seed: int, groups: np.ndarray | None = None) -> np.ndarray:
    """Give each case a fold, from 0, so that the folds share the outcomes alike. A group stays in one fold."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    if groups is not None and len(set(groups)) == len(groups):
        groups = None
    folds = np.empty(len(target.values), int)
    strata = target.strata(count)
    splitter_class = StratifiedKFold if groups is None else StratifiedGroupKFold
    splitter = splitter_class(count, shuffle=True, random_state=seed)
    with warnings.catch_warnings(action="ignore"):  # of a stratum that is smaller than the number of folds
        for fold, (_, tested) in enumerate(splitter.split(strata, strata, groups)):
            folds[tested] = fold
    return folds


def without_fold(cases: Candidates, design: Design) -> Candidates:
    """Leave out the cases that the user's column or condition puts in no fold."""
    if design.test_on:
        reason = f"It is not known whether {design.test_on} holds for it."
        unknown = {case: reason for case, roles in enumerate(_roles(cases, design.test_on)) if not roles}
        return cases.without(f"with no value to tell whether {design.test_on}", unknown)
    name = design.fold_column or design.hold_out_by
    if not name:
        return cases
    title = cases.table.title(name)
    blank = [case for case, values in enumerate(cases.column(title)) if not values]
    reasons = {case: cases.table.why_blank(cases.slides[case][0], title) for case in blank}
    return cases.without(f"without a value of {title}", reasons)


def make_folds(cases: Candidates, target: Target, design: Design) -> Folds:
    """Take the folds from the user's condition or column, or else draw them."""
    patients = cases.patients
    is_fixed = False
    groups = patients
    if design.hold_out_by:
        groups = _one_each(cases, cases.column(design.hold_out_by), f"in the column {design.hold_out_by}")
    if design.test_on:
        roles = _one_each(cases, _roles(cases, design.test_on), f"slides by --test-on {design.test_on}")
        if len(set(roles)) < 2:
            who = "every" if roles[0] == "test" else "no"
            raise RunError(f"--test-on {design.test_on} holds for {who} patient.", "It must hold for only some.")
        is_fixed = True
        _require_enough(target, patients, 2)
        assigned = roles[None]
    elif design.fold_column:
        names = _one_each(cases, cases.column(design.fold_column), f"in the column {design.fold_column}")
        is_fixed = _is_fixed_split(set(names.tolist()), cases.table.title(design.fold_column))
        _require_enough(target, patients, 2)
        repeats = 1 if is_fixed else design.repeats
        assigned = np.tile(names, (repeats, 1))
    else:
        count = _fold_count(groups, design)
        _require_enough(target, patients, count)
        assigned = _drawn(target, groups, count, design)
    folds = Folds(assigned.astype(str), is_fixed, groups)
    _require_trainable(folds, target, design)
    if is_fixed:
        return replace(folds, trained_on=_trained_on(folds, target, design))
    return folds


def _fold_count(groups: np.ndarray, design: Design) -> int:
    if not design.hold_out_by:
        return design.folds or USUAL_FOLDS
    distinct = len(set(groups))
    count = design.folds or max(2, min(USUAL_FOLDS, distinct))
    if distinct < count:
        raise RunError(
            f"{design.hold_out_by} has {distinct} value(s), too few for {count} folds.",
            "Each fold needs one of its own.",
        )
    return count


def _require_trainable(folds: Folds, target: Target, design: Design) -> None:
    """Refuse folds of which one leaves too few patients of some outcome to train on."""
    for repeat in folds.assigned:
        for name in folds.names:
            training = folds.with_role("train") if folds.is_fixed else repeat != name
            lacking = lacking_patients(target.of(training))
            if lacking:
                tie = design.hold_out_by or design.fold_column or design.test_on or "the patient"
                raise RunError(
                    f"Without the fold {name}, too few patients {lacking} are left to train on.",
                    f"The label is too closely tied to {tie}. Add patients, or use other folds.",
                )


def _drawn(target: Target, groups: np.ndarray, count: int, design: Design) -> np.ndarray:
    """Draw each case's fold in each repeat."""
    if len(set(groups)) == count:
        _, group_numbers = np.unique(groups, return_inverse=True)
        return np.tile(group_numbers, (design.repeats, 1))
    return np.stack([stratified(target, count, design.seed + repeat, groups) for repeat in range(design.repeats)])


def _trained_on(split: Folds, target: Target, design: Design) -> tuple[np.ndarray, ...]:
    """Give a fixed split the models of a training on its training patients alone, so that it agrees with `predict`.

    With a val set, or with too few patients for two folds, each repeat has one model of them all.
    """
    known = np.flatnonzero(split.is_trainable)
    patients = split.groups[known]
    count = min(USUAL_FOLDS, scarcest(target.of(known), patients).folds)
    if count > 1 and not len(split.with_role("val")):
        drawn = _drawn(target.of(known), patients, count, design)
        parts = [known[numbers != fold] for numbers in drawn for fold in np.unique(numbers)]
        if not any(lacking_patients(target.of(part)) for part in parts):
            return tuple(parts)
    return (known,) * design.repeats


def is_fitted_to(assigned: list[str]) -> list[bool]:
    """Tell from one repeat's folds whether any model was fitted to each case, or tuned on it."""
    roles = [_role(name) for name in assigned]
    is_fixed = "train" in roles
    return [not is_fixed or role != "test" for role in roles]


def _role(name: str) -> str | None:
    """Read a fold's name as train, val or test, if it is one of those."""
    return _ROLES.get(folded(name))


def _roles(cases: Candidates, condition: str) -> list[list[str]]:
    """List the sides of a fixed split on which the condition puts each case's slides."""
    holds = cases.table.holds(condition, cases.slide_ids)
    roles = {slide_id: "test" if answer else "train" for slide_id, answer in holds.items() if answer is not None}
    return [sorted({roles[slide_id] for slide_id in slides if slide_id in roles}) for slides in cases.slides]


def _is_fixed_split(names: set[str], column: str) -> bool:
    """Tell a fixed split from a set of folds, and refuse a column that could be either."""
    roles = [_role(name) for name in names]
    if "train" in roles and None not in roles and roles.count("test") == 1:
        return True
    if "train" not in roles and not _may_be_a_split(names, column):
        return False
    choices = " or ".join(f"--test-on {shlex.quote(f'{column}={name}')}" for name in sorted(names)[:4])
    raise RunError(
        f"The column {column} has {', '.join(sorted(names))}, which is neither a set of folds nor a fixed split.",
        f"A fixed split has train and test, and perhaps val. Or say who is tested, with {choices}. To test each "
        f"value in turn, give --hold-out-by {shlex.quote(column)}.",
    )


def _may_be_a_split(names: set[str], column: str) -> bool:
    words = words_of(column)
    if any(_role(name) or re.fullmatch(_PARTS_OF_A_SPLIT, folded(name)) for name in names):
        return len(names) <= 3
    are_flags = all(flag_of(name) is not None for name in names)
    are_numbers = all(re.fullmatch(r"-?[\d.,]+", name) for name in names)
    if are_numbers and re.fullmatch(_TITLE_OF_FOLDS, " ".join(words)):
        return False
    is_titled_so = any(re.fullmatch(_TITLE_OF_A_SPLIT, word) for word in words)
    return are_flags or (is_titled_so and len(names) <= 3)


def lacking_patients(target: Target) -> str | None:
    """Say which patients a model could not be trained without."""
    for number, name in enumerate(target.classes):
        if number not in target.values:
            return f"of the class {name!r}"
    if len(target.values) < 2 or (target.task == "survival" and not target.events.any()):
        return "with an outcome"
    return None


def _one_each(cases: Candidates, values: list[list[str]], where: str) -> np.ndarray:
    """Return each case's one value, and refuse a patient who has several."""
    by_patient: dict[str, set[str]] = {}
    for patient, case_values in zip(cases.patients, values, strict=True):
        by_patient.setdefault(patient, set()).update(case_values)
    for patient, all_values in by_patient.items():
        if len(all_values) > 1:
            raise RunError(
                f"The patient {patient} has {' and '.join(sorted(all_values))} {where}.",
                "Each patient needs exactly one value there, so as to lie in one fold.",
            )
    return np.array([case_values[0] for case_values in values])


def _require_enough(target: Target, patients: np.ndarray, folds: int) -> None:
    if target.task == "classification" and len(target.classes) < 2:
        raise RunError(f"The label has only the class(es) {target.classes}.", "Choose a column with two or more.")
    if target.task == "regression" and len(np.unique(target.values)) < 2:
        raise RunError("The label has one value for all patients.", "Choose another column.")
    words, count, possible = scarcest(target, patients)
    if possible < folds:
        fewer = f"Give --folds {possible}, add" if possible > 1 else "Add"
        raise RunError(
            f"{count} patient(s) {words} are too few for {folds} folds.",
            f"{fewer} patients, or leave a rare class out with --relabel CLASS=.",
        )


class Scarcest(NamedTuple):
    words: str  # such as "with an event"
    patients: int
    folds: int  # the most that they allow


def scarcest(target: Target, patients: np.ndarray) -> Scarcest:
    """Find the kind of patient that limits the number of folds."""
    if target.classes:
        groups = {f"of the class {name!r}": target.values == number for number, name in enumerate(target.classes)}
    elif target.task == "survival":
        groups = {"with an event": target.events}
    else:
        groups = {"with a label": np.isfinite(target.values)}
    counts = {words: len(set(patients[members])) for words, members in groups.items()}
    words = min(counts, key=lambda group: counts[group])
    most_folds = counts[words] // 2 if target.task == "regression" else counts[words]
    return Scarcest(words, counts[words], most_folds)
