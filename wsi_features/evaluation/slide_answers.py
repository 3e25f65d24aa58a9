"""What trained models have said of each slide, from their predictions.csv."""

import csv
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from wsi_features.store import migration
from wsi_features.store.files import read_json
from wsi_features.training.referral import REFER


class ShownPrediction(NamedTuple):
    """One model's answer for one slide, as the viewer and the exports get it."""

    folder: str  # the model's, by name
    title: str
    words: str
    error: float | None  # how far off it is, where the slide has a label
    is_wrong: bool
    classes: list[str]
    model: tuple[str, str]  # its encoder and its name
    positive: str | None  # of two classes

    @property
    def evidence_columns(self) -> dict[str | None, int]:
        """Choose the columns of the patches' evidence to show, by class. None stands for a higher value or risk.

        Of two classes it is always the positive one, so that a number means the same on every slide.
        """
        if not self.classes:
            return {None: 0}
        shown = [self.positive] if self.positive else self.classes
        return {name: self.classes.index(name) for name in shown}


def prediction_behind(name: str, predictions: Sequence[ShownPrediction]) -> ShownPrediction | None:
    """Find the prediction behind attention that is named after a model's folder, or after a model in it."""
    for prediction in predictions:
        if prediction.folder == name.removesuffix(" (model)"):
            return prediction
    for prediction in predictions:
        if name == f"{prediction.folder} ({prediction.model[1]})":
            return prediction
    return None


def read_predictions(models: Mapping[str, Path], patient_of: Mapping[str, str]) -> dict[str, list[ShownPrediction]]:
    """Gather the predictions by slide. Of several repeats it takes the first."""
    by_patient = defaultdict(list)
    by_slide = defaultdict(list)
    for slide_id, patient in patient_of.items():
        by_patient[patient].append(slide_id)
    for name, folder in models.items():
        path = folder / "predictions.csv"
        with suppress(OSError, KeyError, TypeError, ValueError):  # it is unfinished, or has been edited
            training = read_json(folder / "training.json") or {}
            trained = training.get("study", {}).get("patients", {})
            with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
                rows = [row for row in csv.DictReader(file) if row.get("repeat", "0") == "0"]
            has_several = len({(row["encoder"], row["model"]) for row in rows}) > 1
            positive = migration.positive_class(folder)
            rows = [row for row in rows if row["prediction"]]
            for row in sorted(rows, key=lambda row: row.get("answer") == "False"):
                title = f"{name} ({row['encoder']}, {row['model']})" if has_several else name
                for slide_id in _slides_of(row, trained, by_patient):
                    by_slide[slide_id].append(_prediction(name, title, row, positive))
    return dict(by_slide)


def _slides_of(
    row: Mapping[str, str], trained: Mapping[str, list[str]], by_patient: Mapping[str, list[str]]
) -> list[str]:
    if "slide_id" in row:
        return [row["slide_id"].removeprefix("'")]
    patient = row["case_id"].removeprefix("'")
    if "slides" not in row:
        return trained.get(patient) or by_patient.get(patient, [])
    return row["slides"].removeprefix("'").split("; ")


def _prediction(folder: str, title: str, row: Mapping[str, str], positive: str | None) -> ShownPrediction:
    label = row["label"].removeprefix("'")
    call = row["prediction"].removeprefix("'")
    shares = {name.removeprefix("p_"): float(cell) for name, cell in row.items() if name.startswith("p_") and cell}
    if "event" in row:  # p_event is no class
        shares = {}
    is_referred = bool(row.get("max_error")) and row.get("call") == REFER
    error = None
    is_wrong = bool(shares and label and label != call and not is_referred)
    if is_referred:
        call = "no class, and refers this patient"
    if shares:
        listed_shares = ", ".join(f"{name} {share:.3f}" for name, share in shares.items())
        words = f"{call} ({listed_shares})"
        error = 1 - shares.get(label, 0) if label else None
    elif "event" in row:
        words = f"{row.get('risk_group', 'a')} risk ({float(call):+.2f})"
    else:
        words = f"{float(call):.4g}"
        error = abs(float(call) - float(label)) if label else None
    if is_wrong:
        words += f". That is wrong: it is {label}"
    if row.get("unlike_training") == "True":
        words += ". It is unlike the training slides"
    if row.get("fitted") == "True":
        words += ". The model was fitted to this patient"
    classes = list(shares)
    positive = row.get("positive", "").removeprefix("'") or positive
    if len(classes) == 2 and positive not in classes:
        positive = classes[1]
    if len(classes) != 2:
        positive = None
    model = (row["encoder"], row["model"])
    return ShownPrediction(folder, title, f"{words}.", error, is_wrong, classes, model, positive)
