"""What trained models have said of each slide, from their predictions.csv."""

import csv
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from wsi_features.store.files import read_json


class Prediction(NamedTuple):
    folder: str  # the model's, by name
    title: str
    words: str
    error: float | None  # how far off it is, where the slide has a label
    is_wrong: bool
    call: str | None
    classes: list[str]


def read_predictions(models: Mapping[str, Path], patient_of: Mapping[str, str]) -> dict[str, list[Prediction]]:
    """Gather the predictions by slide. Of several repeats it takes the first."""
    by_patient, found = defaultdict(list), defaultdict(list)
    for slide_id, patient in patient_of.items():
        by_patient[patient].append(slide_id)
    for name, folder in models.items():
        path = folder / "predictions.csv"
        with suppress(OSError, KeyError, TypeError, ValueError):  # it is unfinished, or has been edited
            trained = (read_json(folder / "training.json") or {}).get("study", {}).get("patients", {})
            with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
                rows = [row for row in csv.DictReader(file) if row.get("repeat", "0") == "0"]
            has_several = len({(row["encoder"], row["model"]) for row in rows}) > 1
            for row in rows:
                title = f"{name} ({row['encoder']}, {row['model']})" if has_several else name
                bag = row.get("slide_id", row["case_id"]).removeprefix("'")
                for slide_id in [bag] if "slide_id" in row else trained.get(bag) or by_patient.get(bag, ()):
                    found[slide_id].append(_prediction(name, title, row))
    return dict(found)


def _prediction(folder: str, title: str, row: Mapping[str, str]) -> Prediction:
    label, call = (row[name].removeprefix("'") for name in ("label", "prediction"))
    shares = {name.removeprefix("p_"): float(value) for name, value in row.items() if name.startswith("p_")}
    error, is_wrong = None, bool(shares and label and label != call)
    if shares:
        words = f"{call} (" + ", ".join(f"{name} {share:.3g}" for name, share in shares.items()) + ")"
        error = 1 - shares[label] if label else None
    elif "event" in row:
        words = f"{row.get('risk_group', 'a')} risk ({float(call):+.2f})"
    else:
        words = f"{float(call):.4g}"
        error = abs(float(call) - float(label)) if label else None
    if is_wrong:
        words += f". That is wrong: it is {label}"
    if row.get("unlike_training") == "True":
        words += ". It is unlike the training slides"
    return Prediction(folder, title, f"{words}.", error, is_wrong, call if shares else None, list(shares))
