"""results.html: the page of a training or a prediction."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.metrics import confusion_matrix

from wsi_features.cohort.pictures import drawing
from wsi_features.cohort.slide import CohortSlide
from wsi_features.errors import WsiFeaturesError
from wsi_features.learning.evaluation import Arm, Evaluation
from wsi_features.learning.metrics import CHANCE, TITLES, main_score
from wsi_features.pages.charts import chart_of
from wsi_features.pages.methods import features_paragraph, training_paragraph
from wsi_features.pages.rendering import data_address, render
from wsi_features.store.files import write_text
from wsi_features.store.hdf5 import open_h5

_MISSES, _TOP_PATCHES, _LISTED = 6, 8, 200
_SIDE, _PATCH_SIDE = 720, 160


def write_results(result: Evaluation) -> Path:
    arms = sorted(result.arms, key=lambda arm: -arm.metrics[result.main].value if arm.metrics else 0)
    sets = dict.fromkeys(arm.bags.features for arm in arms)
    text = render(
        "results.html",
        result=result,
        titles=TITLES,
        chance=CHANCE[result.main],
        slides=sum(map(len, arms[0].bags.slides)),
        arms=[
            {"arm": arm, **(_judged(result, arm) if arm.metrics else {"listed": _listed(result, arm)})} for arm in arms
        ],
        methods=[
            *(features_paragraph(item, [result.vectors or ""]) for item in sets),
            training_paragraph(result),
        ],
    )
    write_text(path := result.folder.root / "results.html", text, result.folder.work)
    return path


def _judged(result: Evaluation, arm: Arm) -> dict[str, Any]:
    target, predictions = result.target, arm.predictions[result.labelled]
    numbers = np.arange(len(target.classes))
    by_site = {
        title: [
            (site, int(members.sum()), main_score(target.of(members), predictions[members]))
            for site in np.unique(sites)
            if (members := sites[result.labelled] == site).any()
        ]
        for title, sites in result.sites.items()
    }
    return {
        "chart": chart_of(target, predictions),
        "confusion": confusion_matrix(target.values, predictions.argmax(axis=1), labels=numbers)
        if len(numbers)
        else None,
        "by_site": by_site,
        "misses": [
            {"patient": result.patients.ids[row], "words": words, **_attention(result, arm, row)}
            for row, words in _worst(result, predictions)
        ],
    }


def _listed(result: Evaluation, arm: Arm) -> list[tuple[str, str]]:
    classes = result.target.classes
    return [
        (patient, f"{classes[own.argmax()]} ({own.max():.2f})" if classes else f"{own[0]:.4g}")
        for patient, own in zip(result.patients.ids[:_LISTED], arm.predictions, strict=False)
    ]


def _worst(result: Evaluation, predictions: np.ndarray) -> Iterator[tuple[int, str]]:
    target, first = result.target, predictions[:, 0]
    if target.classes:
        errors = 1 - predictions[np.arange(len(first)), target.values]
    elif target.task == "regression":
        errors = abs(first - target.values)
    else:  # a censored time shows only that a high risk was wrong
        early, risky = (rankdata(values) / len(first) for values in (-target.values, first))
        errors = np.where(target.events, abs(risky - early), risky - early)
    for number in np.argsort(-errors, kind="stable")[:_MISSES].tolist():
        truth, own = target.values[number], predictions[number]
        if target.classes:
            how = "rightly" if own.argmax() == truth else "wrongly"
            called = f"{target.classes[own.argmax()]}, with probability {own.max():.2f}"
            words = f"It is {target.classes[truth]}, and was {how} called {called}."
        elif target.task == "regression":
            words = f"It is {truth:.4g}, and was predicted as {own[0]:.4g}."
        else:
            fate = "The event came" if target.events[number] else "It was still without the event"
            words = (
                f"{fate} at {truth:.4g}, and its risk was above that of {(first < own[0]).mean():.0%} of the patients."
            )
        yield int(result.labelled[number]), words


def _attention(result: Evaluation, arm: Arm, row: int) -> dict[str, Any]:
    """Of the patient's slide that got the most."""
    features, found = arm.bags.features, {}
    for name in arm.bags.slides[row] if arm.model == "attention" else ():
        with open_h5(result.folder.attention(features.label, name)) as h5:
            if "coords" in h5 and h5["coords"].shape == (len(h5["scores"]), 2):
                found[name] = h5["attention"][:].sum(), h5["scores"][:], h5["coords"][:].round().astype(np.int64)
    if not found:
        return {"slide": None}
    name = max(found, key=lambda name: found[name][0])
    (_, scores, coords), slide = found[name], CohortSlide(features, name, arm.bags.files[name])
    background, patches = None, []
    with suppress(OSError, WsiFeaturesError), slide.open() as opened:
        slide.fit_to(opened)
        background = drawing.thumbnail_of(opened, _SIDE)
        for corner in coords[np.argsort(-scores)[:_TOP_PATCHES]]:
            patches.append(
                data_address(drawing.patch_picture(opened, corner, slide.attributes["patch_size_level0"], _PATCH_SIDE))
            )
    assert slide.placed
    heat = drawing.painted(background, slide.placed, drawing.heat_colours(scores), 0.55, _SIDE)
    return {"slide": name, "heat": data_address(heat), "patches": patches}
