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

UNKNOWN, BACKGROUND = "unknown", "Background"
_IGNORED, _HOLE = "ignore*", "exclusion"
_BARELY = 0.1  # a patch with less than this drawn is undrawn, and one with more is of an unclear class
_FOLDS = 5
_SAMPLE_BYTES, _MOST_PATCHES, _FEWEST_OF_A_CLASS = 512 << 20, 200_000, 500
_INVERSE_PENALTY = 0.03
_USUAL_WIDTH = 512  # fewer features need less of a penalty
_NEVER = -1e4  # the bias of a class that a fit had no patch of


class _Sample(NamedTuple):
    rows: np.ndarray
    labels: np.ndarray
    weights: np.ndarray  # how many patches each stands for
    patients: np.ndarray


def learn(cohort: Cohort, features: FeatureSet, options: MapMaking, emit: Emit) -> Layer:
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
    trained_on = [folds >= 0, *(folds != fold for fold in range(folds.max() + 1))]
    fits = [_fit(sample, used, len(classes)) for used in stepping(emit, "Learning", trained_on, len(trained_on))]
    calls = np.empty(len(folds), int)
    for fold, (weights, bias) in enumerate(fits[1:]):
        calls[folds == fold] = (sample.rows[folds == fold] @ weights.T + bias).argmax(axis=1)
    tested = [_tested(name, sample.labels == number, calls == number, sample) for number, name in enumerate(classes)]
    fit_of = dict(zip(sample.patients.tolist(), (folds + 1).tolist(), strict=True))
    slides = {slide_id: fit_of[patient] for slide_id, patient in patient_of.items() if patient in fit_of}
    files = {
        slide_id: CohortSlide(features.whole, slide_id).file for slide_id in features.all_ids if slide_id in slides
    }
    by_content = {fingerprint_of(file): slides[slide_id] for slide_id, file in files.items() if file}
    for slide_id, file in files.items():
        if file and by_content[fingerprint_of(file)] != slides[slide_id]:
            by_content[core_fingerprint_of(file)] = slides[slide_id]
    return Layer(
        about={"method": "learn", "classes": classes, "tested": tested, "drawn": dict(sorted(by_content.items()))},
        weights=np.stack([weights for weights, _ in fits]),
        biases=np.stack([bias for _, bias in fits]),
        held_out={
            "slides": slides,
            "patients": {folded(patient): fit for patient, fit in fit_of.items()},
        },
    )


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
    names, found = dict[str, str](), {}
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
        else:
            shares = np.column_stack([np.zeros(len(slide.places[0])), *drawn.values()])
            keys = np.array([UNKNOWN, *map(class_key, drawn)], object)
            found[slide_id] = np.where(shares.max(axis=1) >= MOSTLY, keys[shares.argmax(axis=1)], _IGNORED)
            found[slide_id][shares.sum(axis=1) < _BARELY] = ""
            names = {class_key(name): name for name in drawn if class_key(name) in found[slide_id]} | names
    if left_out:
        warner(emit)(describe_left_out(left_out, "drawn slide"))
    names.pop(_IGNORED, None)
    if not names:
        raise RunError(
            f"No patch of {features.label} lies in a drawn class.",
            "Run extract again with --annotations DIR. It embeds nothing anew.",
        )
    undrawn = undrawn or (BACKGROUND if len(names) == 1 and class_key(BACKGROUND) not in names else UNKNOWN)
    if class_key(undrawn) == UNKNOWN:
        emit(Note("Undrawn tissue is not learned from, and gets the likeliest class. --undrawn CLASS changes that."))
    else:
        emit(Note(f"On drawn slides, undrawn tissue is learned as {undrawn}. --undrawn unknown changes that."))
        if any("" in own for own in found.values()):
            names[""] = names.get(class_key(undrawn), undrawn)
    classes = sorted(set(names.values()))
    if len(classes) < 2:
        raise RunError(f"All the patches to learn from are {classes[0]}.", "Draw a second class, or give --undrawn.")
    numbers = {key: classes.index(name) for key, name in names.items()}
    labels = {slide_id: np.array([numbers.get(key, -1) for key in own], np.int16) for slide_id, own in found.items()}
    return classes, {slide_id: own for slide_id, own in labels.items() if own.max() >= 0}


def _sample(
    features: FeatureSet, labels: dict[str, np.ndarray], count: int, patient_of: dict[str, str], emit: Emit
) -> _Sample:
    """Read all the labelled patches, or as many as fit. A rare class keeps more than its share, at a lower weight."""
    totals = np.sum([np.bincount(own[own >= 0], minlength=count) for own in labels.values()], axis=0)
    room = min(_MOST_PATCHES, _SAMPLE_BYTES // (4 * features.file(next(iter(labels))).width))
    rates = np.minimum(np.maximum(room / totals.sum(), _FEWEST_OF_A_CLASS / totals), 1)
    random, parts = np.random.default_rng(0), []
    for slide_id, own in stepping(emit, "Reading the drawn patches", labels.items(), len(labels)):
        is_taken = (own >= 0) & (random.random(len(own)) < rates[own])
        is_taken[np.argmax(own >= 0)] = True  # so that every drawn patient is held out of some fit
        (file := features.file(slide_id)).check()
        rows = np.flatnonzero(is_taken)
        parts.append(
            (file.take(rows), own[rows], 1 / rates[own[rows]], np.full(len(rows), patient_of[slide_id], object))
        )
    return _Sample(*map(np.concatenate, zip(*parts, strict=True)))


def _folds(sample: _Sample) -> np.ndarray:
    from sklearn.model_selection import StratifiedGroupKFold

    patients = np.unique(sample.patients, return_inverse=True)[1]
    if patients.max() < _FOLDS:
        return patients
    folds = np.empty(len(patients), int)
    with warnings.catch_warnings(action="ignore"):  # of a class with fewer patches than folds
        for fold, (_, tested) in enumerate(StratifiedGroupKFold(_FOLDS).split(patients, sample.labels, patients)):
            folds[tested] = fold
    return np.unique(folds, return_inverse=True)[1]


def _fit(sample: _Sample, is_used: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Fit logistic regression on centred and scaled features, and return it as a layer on the stored ones."""
    from sklearn.linear_model import LogisticRegression

    rows, labels, present = sample.rows[is_used], sample.labels[is_used], np.unique(sample.labels[is_used])
    weights, bias = np.zeros((count, rows.shape[1]), np.float32), np.full(count, _NEVER, np.float32)
    bias[present] = 0
    if len(present) > 1:
        # One scale for all features, since standardising each would amplify those that hold only noise.
        mean, std = rows.mean(axis=0), np.sqrt(rows.var(axis=0).mean()) or 1
        rows -= mean
        rows /= std
        with warnings.catch_warnings(action="ignore"):  # it is as accurate well before it has converged
            found = LogisticRegression(C=_INVERSE_PENALTY * max(1, _USUAL_WIDTH / len(mean)), max_iter=200).fit(
                rows, labels, sample.weights[is_used]
            )
        fitted = present[-len(found.coef_) :]  # of two classes, the first stays at zero
        weights[fitted] = found.coef_ / std
        bias[fitted] = found.intercept_ - weights[fitted] @ mean
    return weights, bias


def _tested(name: str, is_drawn: np.ndarray, is_called: np.ndarray, sample: _Sample) -> dict[str, Any]:
    drawn, called, both = (sample.weights[rows].sum() for rows in (is_drawn, is_called, is_drawn & is_called))
    counts = {"patches": round(drawn), "patients": len(set(sample.patients[is_drawn]))}
    return {"class": name, **counts, "accuracy": both / drawn, "precision": both / called if called else None}
