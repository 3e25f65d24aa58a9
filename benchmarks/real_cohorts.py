"""The default model on real cohorts: TCGA lung and kidney with HIPT's features, and three classic MIL sets."""

import shutil
import sys

import h5py
import numpy as np
import pandas as pd

from benchmarks.measure import print_table, spread
from wsi_features import train

_SURVIVAL = {"time": "months", "event": "dead"}
# Each task's cohort, its options, and the published result.
_TASKS = {
    "Lung subtype, five folds": ("lung", {"label": "subtype"}, None),
    "Lung subtype, sites held out": ("lung", {"label": "subtype", "hold_out_by": "site"}, None),
    "Lung, TP53 mutation": ("lung", {"label": "TP53"}, None),
    "Kidney subtype, five folds": ("kidney", {"label": "subtype"}, 0.980),
    "KIRC survival": ("kidney", _SURVIVAL | {"fold_column": "kirc_fold", "where": "kirc_fold!="}, 0.642),
    "KIRP survival": ("kidney", _SURVIVAL | {"fold_column": "kirp_fold", "where": "kirp_fold!="}, 0.670),
    "LUAD survival": ("lung", _SURVIVAL | {"fold_column": "luad_fold", "where": "luad_fold!="}, 0.538),
}
_ALL_SAMPLES = {"pool": "sample_type"}  # the published cohorts include a few slides of normal tissue
_MODELS = ["attention", "linear"]


def write_bags(folder, bags):
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in bags.items():
        with h5py.File(folder / f"{name}.h5", "w") as h5:
            h5["features"] = rows
    return folder


def as_folder(source, folder):
    """Store a classic MIL set as CLAM would."""
    with np.load(source) as arrays:
        rows = arrays["features"]
        bags = arrays["bag"]
        labels = arrays["label"]
    write_bags(folder, {f"b{number}": rows[bags == bag] for number, bag in enumerate(np.unique(bags))})
    lines = "".join(f"b{number},b{number},{label}\n" for number, label in enumerate(labels))
    (folder / "list.csv").write_text("slide_id,case_id,label\n" + lines)
    return folder


def _main_metric(root, folder, **options):
    shutil.rmtree(root / "run-model", ignore_errors=True)
    metrics = train(folder, to=root / "run-model", model=_MODELS, **options).metrics
    return metrics.groupby("model").value.first()[_MODELS].to_numpy()


def _row(name, published, found):
    print(f"  {name}: {np.mean(found, axis=0).round(3)}", file=sys.stderr, flush=True)
    return [name, f"{published:.3f}" if published else "", *(spread(values, 3) for values in np.transpose(found))]


def tcga(root, arguments):
    if not arguments.tcga:
        print("The suite `tcga` needs --tcga.", file=sys.stderr)
        return
    seeds = range(arguments.rounds)
    data = arguments.tcga
    folders = {name: write_bags(root / f"tcga-{name}", np.load(data / f"{name}.npz")) for name in ("lung", "kidney")}
    # The paper split by slide, so some patients lie on both sides. To compare with it, each slide counts as a patient.
    slides = pd.read_csv(data / "lung_slides.csv").merge(pd.read_csv(data / "lung_patients.csv"))
    slide_list = root / "lung-by-slide.csv"
    numbered = [f"slide {number}" for number in slides.index]  # a barcode would give its patient away
    slides.assign(as_patient=numbered).drop(columns="site").to_csv(slide_list, index=False)
    options = {"label": "subtype", "csv": slide_list, "patient_column": "as_patient"} | _ALL_SAMPLES
    scores = []
    for seed in seeds:
        by_split = [
            _main_metric(root, folders["lung"], **options, fold_column=f"split{n}", seed=seed) for n in range(10)
        ]
        scores.append(np.mean(by_split, 0))
    rows = [_row("Lung subtype, the paper's ten splits", 0.952, scores)]
    for name, (cohort, options, published) in _TASKS.items():
        tables = {"clinical": data / f"{cohort}_patients.csv"} | _ALL_SAMPLES
        scores = [_main_metric(root, folders[cohort], **options, **tables, seed=seed) for seed in seeds]
        rows.append(_row(name, published, scores))
    print_table("AUROC or C-index, over seeds", ["", "Published", *_MODELS], rows)


def classic_mil(root, arguments):
    if not arguments.mil:
        print("The suite `classic_mil` needs --mil.", file=sys.stderr)
        return
    rows = []
    for name in ("musk1", "musk2", "elephant"):
        folder = as_folder(arguments.mil / f"{name}.npz", root / name)
        options = {"label": "label", "csv": folder / "list.csv"}
        rows.append(
            _row(name, None, [_main_metric(root, folder, **options, seed=seed) for seed in range(arguments.rounds)])
        )
    print_table("AUROC, over seeds", ["", "Published", *_MODELS], rows)
