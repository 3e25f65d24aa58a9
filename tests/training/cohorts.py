"""Made-up cohorts to train on, and short ways to read a result."""

import json

import numpy as np
import pandas as pd

from tests.support import forge_features
from wsi_features.base.memory_table import MemoryTable
from wsi_features.base.options.evaluating import Evaluating
from wsi_features.evaluation.joining import joined_table
from wsi_features.evaluation.judging import Evaluation

COUNT = 40


def study(out, count=COUNT, seed=0, encoder="resnet18", signal=4, prefix="s", **patient_columns):
    """Write features of patients with two slides each. In a tumour, the first slide's first three patches stand out."""
    random = np.random.default_rng(seed)
    features = {f"{prefix}{number:03}": random.standard_normal((20, 16), np.float32) for number in range(2 * count)}
    for number, rows in enumerate(features.values()):
        if number % 4 == 2:
            rows[:3, :4] += signal

    patient_numbers = np.repeat(np.arange(count), 2)
    labels = patient_numbers % 2
    columns = {
        "case_id": [f"{prefix}-{number:02}" for number in patient_numbers],
        "label": np.array(["normal", "tumour"])[labels],
        "site": np.array(list("ABCD"))[patient_numbers // 2 % 4],
        "size": (10 * labels + patient_numbers / 50).round(2),
        "days": 900 - 600 * labels + patient_numbers,
        "status": np.where(patient_numbers % 5, "Dead", "Alive"),
    }
    for title, values in patient_columns.items():
        columns[title] = np.repeat(values, 2)
    forge_features(out, encoder, features, columns)
    return out


def patients(out, count, signal=None, **columns):
    """Write features of patients with one slide each, whose first value is shifted by `signal`."""
    slides = np.random.default_rng(count).standard_normal((count, 6, 8))
    if signal is not None:
        slides[..., 0] += np.asarray(signal)[:, None]
    features = {f"s{number:03}": rows for number, rows in enumerate(slides)}
    forge_features(out, "resnet18", features, {"case_id": range(count)} | columns)
    return out


def metric_value(result, metric, **cells):
    """Return the value in the one row of a result's metrics that has these cells."""
    conditions = [f"{title} == {cell!r}" for title, cell in {"metric": metric, **cells}.items()]
    return result.metrics.query(" and ".join(conditions)).value.item()


def read_checks(folder):
    return json.loads((folder / "checks.json").read_text())


def judged(*tables, root=None, warnings=None, **options):
    """Evaluate without the page, whose figures take most of the time."""
    if warnings is None:
        warnings = []
    sources = [MemoryTable.of(table) if isinstance(table, pd.DataFrame) else table for table in tables]
    joined = joined_table(sources, Evaluating(**options), warnings.append)
    return Evaluation(joined, root, warnings.append)
