"""Which patients each model is tested on."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from wsi_features.errors import RunError
from wsi_features.learning.bags import PatientBags
from wsi_features.learning.patients import Patients
from wsi_features.learning.targets import Target

USUAL_FOLDS = 5


def stratified(target: Target, count: int, seed: int, groups: np.ndarray | None = None) -> np.ndarray:
    """Each patient's fold, from 0. A group stays in one fold."""
    folds, strata = np.empty(len(target.values), int), target.strata(count)
    splitter = (StratifiedKFold if groups is None else StratifiedGroupKFold)(count, shuffle=True, random_state=seed)
    with warnings.catch_warnings(action="ignore"):  # of a stratum that is smaller than the number of folds
        for fold, (_, tested) in enumerate(splitter.split(strata, strata, groups)):
            folds[tested] = fold
    return folds


def make_folds(
    patients: Patients, target: Target, count: int | None, seed: int, hold_out_by: str | None, fold_column: str | None
) -> np.ndarray:
    """Each patient's fold, as text."""
    if fold_column:
        _require_enough(target, 2)
        folds = _one_each(patients, fold_column)
    elif hold_out_by:
        groups = _one_each(patients, hold_out_by)
        count, sites = count or max(2, min(USUAL_FOLDS, len(set(groups)))), sorted(set(groups))
        if len(sites) < count:
            raise RunError(
                f"{hold_out_by} has {len(sites)} value(s), too few for {count} folds.",
                "Each fold needs one of its own.",
            )
        _require_enough(target, count)
        folds = np.searchsorted(sites, groups) if len(sites) == count else stratified(target, count, seed, groups)
    else:
        _require_enough(target, count or USUAL_FOLDS)
        folds = stratified(target, count or USUAL_FOLDS, seed)
    for fold in np.unique(folds):
        rest = target.of(folds != fold)
        lacking = [f"of the class {name!r}" for number, name in enumerate(target.classes) if number not in rest.values]
        if lacking or len(rest.values) < 2 or (target.task == "survival" and not rest.events.any()):
            raise RunError(
                f"Without the fold {fold}, too few patients {[*lacking, 'with an outcome'][0]} are left to train on.",
                f"The label is too closely tied to {hold_out_by or fold_column}. Add patients, or use other folds.",
            )
    return folds.astype(str)


def duplicates(patients: Patients, sets: Sequence[PatientBags]) -> Iterator[str]:
    """Warnings of a patient's slides that are the same. Those of two patients raise RunError."""
    owner = {slide: patient for patient, own in zip(patients.ids, patients.slides, strict=True) for slide in own}
    alike = defaultdict(list)
    for number, bags in enumerate(sets):
        for slide, fingerprints in bags.fingerprints.items():
            for fingerprint in fingerprints:
                alike[number, fingerprint].append(slide)
    pairs = sorted({(first, other) for first, *others in alike.values() for other in others})
    if across := [pair for pair in pairs if owner[pair[0]] != owner[pair[1]]]:
        listed = "; ".join(" and ".join(pair) for pair in across[:10]) + "; ..." * (len(across) > 10)
        raise RunError(
            f"{len(across):,} pair(s) of slides of two patients are the same file, or have the same features: "
            f"{listed}.",
            "Such a duplicate would be trained on and tested. Correct the patients, or leave one out with --csv.",
        )
    for first, second in pairs[:1]:
        yield f"{len(pairs):,} slide(s) are duplicates within one patient's bag, such as {first} and {second}."


def _one_each(patients: Patients, name: str) -> np.ndarray:
    values = patients.column(name)
    for patient, own in zip(patients.ids, values, strict=True):
        if len(own) != 1:
            raise RunError(
                f"The patient {patient} has {' and '.join(own) or 'nothing'} in the column {name}.",
                "Each patient needs exactly one value there, so as to lie in one fold.",
            )
    return np.array([own[0] for own in values])


def _require_enough(target: Target, folds: int) -> None:
    if target.task == "classification":
        if len(target.classes) < 2:
            raise RunError(f"The label has only the class(es) {target.classes}.", "Choose a column with two or more.")
        numbers = Counter(target.values.tolist())
        counts = {f"of the class {name!r}": numbers[number] for number, name in enumerate(target.classes)}
    elif target.task == "survival":
        counts = {"with an event": int(target.events.sum())}
    elif len(np.unique(target.values)) < 2:
        raise RunError("The label has one value for all patients.", "Choose another column.")
    else:
        counts = {"with a label": len(target.values) // 2}
    if (fewest := min(counts.items(), key=lambda item: item[1]))[1] < folds:
        count = len(target.values) if target.task == "regression" else fewest[1]
        fewer = f"Give --folds {fewest[1]}, add" if fewest[1] > 1 else "Add"
        raise RunError(
            f"{count} patient(s) {fewest[0]} are too few for {folds} folds.",
            f"{fewer} patients, or leave a rare class out of a list given with --csv.",
        )
