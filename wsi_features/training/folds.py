"""Which bags each model is trained, stopped and tested on. A patient is always on one side only."""

import warnings
from dataclasses import dataclass

import numpy as np

from wsi_features.errors import RunError
from wsi_features.options.learning import Design
from wsi_features.tables.labels import folded
from wsi_features.training.cases import Cases
from wsi_features.training.models.protocol import InnerSplit
from wsi_features.training.targets import Target

USUAL_FOLDS = 5
INNER_FOLDS = 3
_ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "tune", "tuning"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "hold-out"), "test"),
}


@dataclass(frozen=True, eq=False)
class Folds:
    """The folds say which bags are tested together, in each repeat.

    `assigned` (repeats, bags) has each bag's fold as text. In a fixed split, that is train, val or test.
    """

    assigned: np.ndarray
    is_fixed: bool
    groups: np.ndarray  # bags of one group stay together, also within training

    @property
    def names(self) -> list[str]:
        """Return the folds that are tested."""
        own = sorted(set(self.assigned[0].tolist()))
        return [name for name in own if _role(name) == "test"] if self.is_fixed else own

    @property
    def numbers(self) -> np.ndarray:
        """Return each bag's fold as an index into `names`, or -1 if it is never tested."""
        numbers = {name: number for number, name in enumerate(self.names)}
        return np.array([[numbers.get(name, -1) for name in own] for own in self.assigned.tolist()])

    def with_role(self, role: str) -> np.ndarray:
        return np.flatnonzero([_role(name) == role for name in self.assigned[0].tolist()])

    def inner_splits(self, known: np.ndarray, target: Target, patients: np.ndarray, seed: int) -> list[InnerSplit]:
        """Split a fold's training bags, so that each is held out once. A given val set is held out every time."""
        if self.is_fixed and len(val := self.with_role("val")):
            return [InnerSplit(self.with_role("train"), val)] * INNER_FOLDS
        for groups in (self.groups, patients):
            count = min(INNER_FOLDS, len(set(groups[known])), np.bincount(target.of(known).strata(INNER_FOLDS)).max())
            inner = stratified(target.of(known), count, seed, groups[known]) if count > 1 else np.zeros(len(known))
            splits = [InnerSplit(known[inner != number], known[inner == number]) for number in np.unique(inner)]
            if not any(_lacking(target.of(split.fitted)) for split in splits):
                return splits
        return [InnerSplit(known, known)]  # so few that none can be spared


def stratified(target: Target, count: int, seed: int, groups: np.ndarray | None = None) -> np.ndarray:
    """Give each bag a fold, from 0, so that the folds share the outcomes alike. A group stays in one fold."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    if groups is not None and len(set(groups)) == len(groups):
        groups = None
    folds, strata = np.empty(len(target.values), int), target.strata(count)
    splitter = (StratifiedKFold if groups is None else StratifiedGroupKFold)(count, shuffle=True, random_state=seed)
    with warnings.catch_warnings(action="ignore"):  # of a stratum that is smaller than the number of folds
        for fold, (_, tested) in enumerate(splitter.split(strata, strata, groups)):
            folds[tested] = fold
    return folds


def without_fold(cases: Cases, design: Design) -> dict[int, str]:
    """Find the bags that the user's column puts in no fold."""
    name = design.fold_column or design.hold_out_by
    values = cases.column(name) if name else []
    return {bag: cases.table.why_blank(cases.slides[bag][0], name or "") for bag, own in enumerate(values) if not own}


def make_folds(cases: Cases, target: Target, design: Design) -> Folds:
    patients, is_fixed = cases.patients, False
    groups = _one_each(cases, design.hold_out_by) if design.hold_out_by else patients
    if design.fold_column:
        given = _one_each(cases, design.fold_column)
        is_fixed = _is_fixed_split(set(given.tolist()), design.fold_column)
        _require_enough(target, patients, 2)
        assigned = np.tile(given, (design.repeats, 1))
    else:
        distinct = len(set(groups))
        count = design.folds or (max(2, min(USUAL_FOLDS, distinct)) if design.hold_out_by else USUAL_FOLDS)
        if design.hold_out_by and distinct < count:
            raise RunError(
                f"{design.hold_out_by} has {distinct} value(s), too few for {count} folds.",
                "Each fold needs one of its own.",
            )
        _require_enough(target, patients, count)
        if distinct == count:
            assigned = np.tile(np.unique(groups, return_inverse=True)[1], (design.repeats, 1))
        else:
            assigned = np.stack([stratified(target, count, design.seed + n, groups) for n in range(design.repeats)])
    folds = Folds(assigned.astype(str), is_fixed, groups)
    for own in folds.assigned:
        for name in folds.names:
            if lacking := _lacking(target.of(folds.with_role("train") if is_fixed else own != name)):
                raise RunError(
                    f"Without the fold {name}, too few patients {lacking} are left to train on.",
                    f"The label is too closely tied to {design.hold_out_by or design.fold_column or 'the patient'}. "
                    "Add patients, or use other folds.",
                )
    return folds


def _role(name: str) -> str | None:
    return _ROLES.get(folded(name))


def _is_fixed_split(names: set[str], column: str) -> bool:
    roles = [_role(name) for name in names]
    if "train" in roles and (None in roles or roles.count("test") != 1):
        raise RunError(
            f"The column {column} has {', '.join(sorted(names))}, which is neither a set of folds nor a fixed split.",
            "A fixed split has train and test, and perhaps val. Leave the cell blank for a patient who is in none.",
        )
    return "train" in roles


def _lacking(target: Target) -> str | None:
    """Say which patients a model could not be trained without."""
    for number, name in enumerate(target.classes):
        if number not in target.values:
            return f"of the class {name!r}"
    if len(target.values) < 2 or (target.task == "survival" and not target.events.any()):
        return "with an outcome"
    return None


def _one_each(cases: Cases, name: str) -> np.ndarray:
    values = cases.column(name)
    by_patient: dict[str, set[str]] = {}
    for patient, own in zip(cases.patients, values, strict=True):
        by_patient.setdefault(patient, set()).update(own)
    for patient, all_values in by_patient.items():
        if len(all_values) > 1:
            raise RunError(
                f"The patient {patient} has {' and '.join(sorted(all_values))} in the column {name}.",
                "Each patient needs exactly one value there, so as to lie in one fold.",
            )
    return np.array([own[0] for own in values])


def _require_enough(target: Target, patients: np.ndarray, folds: int) -> None:
    if target.task == "classification" and len(target.classes) < 2:
        raise RunError(f"The label has only the class(es) {target.classes}.", "Choose a column with two or more.")
    if target.task == "regression" and len(np.unique(target.values)) < 2:
        raise RunError("The label has one value for all patients.", "Choose another column.")
    groups = {f"of the class {name!r}": target.values == number for number, name in enumerate(target.classes)}
    if not groups:
        groups = (
            {"with an event": target.events}
            if target.task == "survival"
            else {"with a label": np.isfinite(target.values)}
        )
    for words, members in sorted(groups.items(), key=lambda item: item[1].sum()):
        count = len(set(patients[members]))
        possible = count // 2 if target.task == "regression" else count
        if possible < folds:
            fewer = f"Give --folds {possible}, add" if possible > 1 else "Add"
            raise RunError(
                f"{count} patient(s) {words} are too few for {folds} folds.",
                f"{fewer} patients, or leave a rare class out of a list given with --csv.",
            )
