"""The bound of --max-error on made-up cohorts, through the code of `train` and `predict`. No page is drawn."""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from benchmarks.measure import print_table
from wsi_features.api.results import ignore
from wsi_features.base.options.reading import Reading
from wsi_features.base.options.training import Design, Predicting, Question, Selection
from wsi_features.evaluation.prediction_table import prediction_table
from wsi_features.features.cohort import Cohort
from wsi_features.training.predicting import Prediction
from wsi_features.training.trained import read_trained
from wsi_features.training.training import Training

WIDTH = 16
MAX_ERROR = 0.05
# The patients of each class, and how many standard deviations the classes lie apart.
COHORTS = {
    "100 and 100, AUROC 0.9": ((100, 100), 1.8),
    "270 and 30, AUROC 0.9": ((270, 30), 1.8),
    "100 and 100, no signal": ((100, 100), 0),
}


def write_cohort(folder, counts, separation, random, prefix="p"):
    """Write a slide of four patches for each patient, and return their list."""
    folder.mkdir(parents=True, exist_ok=True)
    labels = np.repeat(["wild", "mutant"], counts)
    names = [f"{prefix}{number}" for number in range(len(labels))]
    for name, label in zip(names, labels, strict=True):
        rows = 2 * random.standard_normal((4, WIDTH), np.float32)
        rows[:, :4] += separation / 2 * (label == "mutant")
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file["features"] = rows
            file["coords"] = 256 * np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
    table = pd.DataFrame({"slide_id": names, "case_id": names, "label": labels})
    table.to_csv(folder / "list.csv", index=False)
    return table


def cross_validated(features, to, model):
    cohort = Cohort(features, Reading(csv=features / "list.csv"), ignore)
    training = Training(cohort, Selection(threads=1), Design(model=(model,), max_error=MAX_ERROR))
    plan = training.plan(training.resolve(Question(label=("label",)), to, ignore), ignore)
    training.begin(plan)
    predictions = training.fit(plan, ignore)
    training.write_model(plan, {})
    return prediction_table(predictions)


def predicted(model, features, to):
    cohort = Cohort(features, Reading(csv=features / "list.csv"), ignore)
    job = Prediction(read_trained(model), cohort, to, Selection(), options=Predicting(), shown=(), emit=ignore)
    job.read()
    return prediction_table(job.run(saves=False))


def shares(table):
    """Give the share that is answered, and that of each class with a wrong call."""
    is_answered = table["call"] != "refer"
    errors = (is_answered & (table["call"] != table["label"])).groupby(table["label"]).mean()
    return [is_answered.mean(), errors["wild"], errors["mutant"]]


def trial(counts, separation, seed, model="linear"):
    """Return `shares` in cross-validation, and then for 100 new patients of each class."""
    random = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        write_cohort(root / "old/features", counts, separation, random)
        write_cohort(root / "new/features", (100, 100), separation, random, "new")
        tested = cross_validated(root / "old/features", root / "model", model)
        return [shares(tested), shares(predicted(root / "model", root / "new/features", root / "answers"))]


def simulate(counts, separation, trials, model="linear"):
    return np.array([trial(counts, separation, seed, model) for seed in range(trials)])


def referral(root, arguments):
    model = arguments.referral_model
    rows = []
    for name, (counts, separation) in COHORTS.items():
        trials = simulate(counts, separation, arguments.trials or 20, model)
        means = trials.mean(axis=0)
        errors = trials.std(axis=0, ddof=1) / np.sqrt(len(trials))
        for number, route in enumerate(("cross-validation", "predict")):
            cells = [f"{mean:.1%} ± {error:.1%}" for mean, error in zip(means[number], errors[number], strict=True)]
            rows.append([name, route, *cells])
    print_table(
        f"--max-error {MAX_ERROR}, {model}",
        ["Cohort", "Route", "Answered", "Wrong, first class", "Wrong, second class"],
        rows,
    )
