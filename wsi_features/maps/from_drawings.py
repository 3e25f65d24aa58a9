"""Fitting a map to the drawn regions, and testing it on patients that it did not see."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from wsi_features.base.errors import RunError, UnitError
from wsi_features.base.options.training import MapMaking
from wsi_features.engine.events import Emit, LeftOut, Note, stepping, warner
from wsi_features.engine.reasons import some_of
from wsi_features.engine.units import Empty
from wsi_features.features.cohort import Cohort
from wsi_features.features.feature_sets import FeatureSet, describe_left_out
from wsi_features.features.kinds import require_alike
from wsi_features.features.maps.choosing import MOSTLY
from wsi_features.features.maps.patch_map import core_fingerprint_of, fingerprint_of
from wsi_features.features.slide import CohortSlide
from wsi_features.maps.layer import Layer
from wsi_features.slides.tissue.annotations import class_key
from wsi_features.tables.cells import folded

UNKNOWN = "unknown"
BACKGROUND = "Background"
_IGNORED = "ignore*"
_HOLE = "exclusion"
_UNDRAWN = ""  # the key of a patch that lies in no drawing
_BARELY = 0.1  # a patch with less than this drawn is undrawn, and one with more is of an unclear class
_FOLDS = 5
_SAMPLE_BYTES = 512 << 20
_MOST_PATCHES = 200_000
_FEWEST_OF_A_CLASS = 500
_INVERSE_PENALTY = 0.03
_USUAL_WIDTH = 512  # fewer features need less of a penalty
_NEVER = -1e4  # the bias of a class that a fit had no patch of


class _Sample(NamedTuple):
    rows: np.ndarray
    labels: np.ndarray
    weights: np.ndarray  # how many patches each stands for
    patients: np.ndarray


def learn(cohort: Cohort, features: FeatureSet, options: MapMaking, emit: Emit) -> Layer:
    """Fit the map to all drawn patients, and once more without each fold of them, which that fit then maps."""
    drawn = [slide_id for slide_id in features.slide_ids if is_drawn(features, slide_id)]
    if drawn:
        cohort.table.require_patients(drawn)
    unknown = cohort.table.without_patient(drawn)
    if unknown:  # left out of the learning, they might still be of a patient whom it has seen
        raise RunError(
            f"The patient of {len(unknown):,} drawn slide(s) is unknown: {some_of(list(unknown))}.",
            "Fill in their patient, or leave them out with `wsi-features exclude`.",
        )
    classes, labels = _labels(features, drawn, options.undrawn, emit)
    require_alike(cohort.table, [labels], options.pool, "The map")
    patient_of = cohort.table.patient_of
    if len({patient_of[slide_id] for slide_id in labels}) < 2:
        raise RunError("Only one patient has drawn patches, so nothing could test the map.", "Draw on another's slide.")
    sample = _sample(features, labels, len(classes), patient_of, emit)
    folds = _folds(sample)
    _require_every_class(sample, folds, classes)
    trained_on = [np.ones(len(folds), bool)]  # fit 0 sees every patch, and fit k + 1 all but fold k
    trained_on += [folds != fold for fold in range(folds.max() + 1)]
    fits = [_fit(sample, used, len(classes)) for used in stepping(emit, "Learning", trained_on, len(trained_on))]
    calls = np.empty(len(folds), int)
    for fold, (weights, bias) in enumerate(fits[1:]):
        logits = sample.rows[folds == fold] @ weights.T + bias
        calls[folds == fold] = logits.argmax(axis=1)
    tested = [_tested(name, sample.labels == number, calls == number, sample) for number, name in enumerate(classes)]
    fit_of_patient = dict(zip(sample.patients.tolist(), (folds + 1).tolist(), strict=True))
    fit_of_slide = {
        slide_id: fit_of_patient[patient] for slide_id, patient in patient_of.items() if patient in fit_of_patient
    }
    fit_of_content = _fits_by_content(features, fit_of_slide)
    return Layer(
        about={"method": "learn", "classes": classes, "tested": tested, "drawn": fit_of_content},
        weights=np.stack([weights for weights, _ in fits]),
        biases=np.stack([bias for _, bias in fits]),
        held_out={
            "slides": fit_of_slide,
            "patients": {folded(patient): fit for patient, fit in fit_of_patient.items()},
        },
    )


def _fits_by_content(features: FeatureSet, fit_of_slide: dict[str, int]) -> dict[str, int]:
    """Index the slides' fits by the fingerprints of their features, so that the map's file names no slide."""
    files = {}
    for slide_id in features.all_ids:
        if slide_id in fit_of_slide:
            file = CohortSlide(features.whole, slide_id).file
            if file:
                files[slide_id] = file
    fits = {fingerprint_of(file): fit_of_slide[slide_id] for slide_id, file in files.items()}
    for slide_id, file in files.items():
        if fits[fingerprint_of(file)] != fit_of_slide[slide_id]:  # it shares its file with another patient's core
            fits[core_fingerprint_of(file)] = fit_of_slide[slide_id]
    return dict(sorted(fits.items()))


def _require_every_class(sample: _Sample, folds: np.ndarray, classes: list[str]) -> None:
    """Refuse a class that a fit would lack, since the very slides that have it would be mapped without it."""
    for number, name in enumerate(classes):
        has_class = sample.labels == number
        if len(np.unique(folds[has_class])) < 2:
            patients = some_of(sorted(set(sample.patients[has_class])))
            raise RunError(
                f"Too few patients have {name}: {patients}. A patient is mapped by a fit that has not seen them, so "
                f"their slides would be given no {name} at all.",
                f"Draw {name} on another patient's slide too, or take it out of the drawings, and run extract again.",
            )


def is_drawn(features: FeatureSet, slide_id: str) -> bool:
    slide = CohortSlide(features, slide_id)
    return bool(slide.entry.annotations or (slide.bag and "annotations" in slide.bag.made_with))


def _labels(
    features: FeatureSet, slide_ids: list[str], undrawn: str | None, emit: Emit
) -> tuple[list[str], dict[str, np.ndarray]]:
    """Return the classes, and for each drawn slide each patch's class, or -1."""
    names, keys_by_slide = _read_drawings(features, slide_ids, emit)
    if not names:
        raise RunError(
            f"No patch of {features.label} lies in a drawn class.",
            "Run extract again with --annotations DIR. It embeds nothing anew.",
        )
    if not undrawn:
        needs_second_class = len(names) == 1 and class_key(BACKGROUND) not in names
        undrawn = BACKGROUND if needs_second_class else UNKNOWN
    if class_key(undrawn) == UNKNOWN:
        emit(Note("Undrawn tissue is not learned from, and gets the likeliest class. --undrawn CLASS changes that."))
    else:
        emit(Note(f"On drawn slides, undrawn tissue is learned as {undrawn}. --undrawn unknown changes that."))
        if any(_UNDRAWN in keys for keys in keys_by_slide.values()):
            names[_UNDRAWN] = names.get(class_key(undrawn), undrawn)
    classes = sorted(set(names.values()))
    if len(classes) < 2:
        raise RunError(f"All the patches to learn from are {classes[0]}.", "Draw a second class, or give --undrawn.")
    numbers = {key: classes.index(name) for key, name in names.items()}
    labels_by_slide = {}
    for slide_id, keys in keys_by_slide.items():
        labels = np.array([numbers.get(key, -1) for key in keys], np.int16)
        if labels.max() >= 0:
            labels_by_slide[slide_id] = labels
    return classes, labels_by_slide


def _read_drawings(
    features: FeatureSet, slide_ids: list[str], emit: Emit
) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    """Return each class's name by its key, as it was first spelled, and for each slide the key of each patch."""
    names: dict[str, str] = {}
    keys_by_slide = {}
    left_out = []
    for slide_id in stepping(emit, "Reading the drawings", slide_ids, len(slide_ids)):
        slide = CohortSlide(features, slide_id)
        try:
            slide.file = features.file(slide_id)
            drawn = {name: values for name, values in slide.drawn_shares().items() if class_key(name) != _HOLE}
        except Empty:
            continue
        except UnitError as error:
            left_out.append(LeftOut(slide_id, error.cause, error.remedy))
            continue
        keys = _patch_keys(drawn, len(slide.places[0]))
        keys_by_slide[slide_id] = keys
        spellings = {class_key(name): name for name in drawn if class_key(name) in keys}
        names = spellings | names
    if left_out:
        warner(emit)(describe_left_out(left_out, "drawn slide"))
    names.pop(_IGNORED, None)
    return names, keys_by_slide


def _patch_keys(drawn: dict[str, np.ndarray], patch_count: int) -> np.ndarray:
    """Give each patch the key of the class that covers most of it. `drawn` has each class's share of each patch."""
    shares = np.column_stack([np.zeros(patch_count), *drawn.values()])  # the zeros serve a slide without any class
    column_keys = np.array([UNKNOWN, *(class_key(name) for name in drawn)], object)
    is_clear = shares.max(axis=1) >= MOSTLY
    keys = np.where(is_clear, column_keys[shares.argmax(axis=1)], _IGNORED)
    keys[shares.sum(axis=1) < _BARELY] = _UNDRAWN
    return keys


def _sample(
    features: FeatureSet,
    labels_by_slide: dict[str, np.ndarray],
    class_count: int,
    patient_of: dict[str, str],
    emit: Emit,
) -> _Sample:
    """Read all the labelled patches, or as many as fit. A rare class keeps more than its share, at a lower weight."""
    counts = [np.bincount(labels[labels >= 0], minlength=class_count) for labels in labels_by_slide.values()]
    totals = np.sum(counts, axis=0)
    first_slide = next(iter(labels_by_slide))
    row_bytes = 4 * features.file(first_slide).width
    room = min(_MOST_PATCHES, _SAMPLE_BYTES // row_bytes)
    rates = np.minimum(np.maximum(room / totals.sum(), _FEWEST_OF_A_CLASS / totals), 1)
    random = np.random.default_rng(0)
    parts = []
    for slide_id, labels in stepping(emit, "Reading the drawn patches", labels_by_slide.items(), len(labels_by_slide)):
        is_labelled = labels >= 0
        is_taken = is_labelled & (random.random(len(labels)) < rates[labels])
        is_taken[np.argmax(is_labelled)] = True  # so that every drawn patient is held out of some fit
        file = features.file(slide_id)
        file.check()
        rows = np.flatnonzero(is_taken)
        part = _Sample(
            rows=file.take(rows),
            labels=labels[rows],
            weights=1 / rates[labels[rows]],
            patients=np.full(len(rows), patient_of[slide_id], object),
        )
        parts.append(part)
    return _Sample(
        rows=np.concatenate([part.rows for part in parts]),
        labels=np.concatenate([part.labels for part in parts]),
        weights=np.concatenate([part.weights for part in parts]),
        patients=np.concatenate([part.patients for part in parts]),
    )


def _folds(sample: _Sample) -> np.ndarray:
    """Give each patch the fold of its patient. With few patients, each is a fold."""
    from sklearn.model_selection import StratifiedGroupKFold

    patients = np.unique(sample.patients, return_inverse=True)[1]
    if patients.max() < _FOLDS:
        return patients
    folds = np.empty(len(patients), int)
    with warnings.catch_warnings(action="ignore"):  # of a class with fewer patches than folds
        splits = StratifiedGroupKFold(_FOLDS).split(patients, sample.labels, patients)
        for fold, (_, tested) in enumerate(splits):
            folds[tested] = fold
    return np.unique(folds, return_inverse=True)[1]


def _fit(sample: _Sample, is_used: np.ndarray, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Fit logistic regression on centred and scaled features, and return it as a layer on the stored ones."""
    from sklearn.linear_model import LogisticRegression

    rows = sample.rows[is_used]
    labels = sample.labels[is_used]
    present = np.unique(labels)
    weights = np.zeros((class_count, rows.shape[1]), np.float32)
    bias = np.full(class_count, _NEVER, np.float32)
    bias[present] = 0
    if len(present) < 2:
        return weights, bias
    mean = rows.mean(axis=0)
    # One scale for all features, since standardising each would amplify those that hold only noise.
    std = np.sqrt(rows.var(axis=0).mean()) or 1
    rows -= mean
    rows /= std
    inverse_penalty = _INVERSE_PENALTY * max(1, _USUAL_WIDTH / len(mean))
    regression = LogisticRegression(C=inverse_penalty, max_iter=200)
    with warnings.catch_warnings(action="ignore"):  # it is as accurate well before it has converged
        regression.fit(rows, labels, sample.weights[is_used])
    fitted = present[-len(regression.coef_) :]  # of two classes, the first stays at zero
    weights[fitted] = regression.coef_ / std
    bias[fitted] = regression.intercept_ - weights[fitted] @ mean
    return weights, bias


def _tested(name: str, has_class: np.ndarray, is_called: np.ndarray, sample: _Sample) -> dict[str, Any]:
    """Say how well one class was found in the held-out patients."""
    drawn = sample.weights[has_class].sum()
    called = sample.weights[is_called].sum()
    correct = sample.weights[has_class & is_called].sum()
    return {
        "class": name,
        "patches": round(drawn),
        "patients": len(set(sample.patients[has_class])),
        "accuracy": correct / drawn,
        "precision": correct / called if called else None,
    }
