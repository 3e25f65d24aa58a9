"""Maps and predictions: how quick they are, and how right."""

import json
import shutil
import sys
from timeit import timeit

import cv2
import h5py
import numpy as np
import pandas as pd
import shapely
from PIL import Image

import wsi_features
from benchmarks.cohorts import JPEG_20X, make_cohort
from benchmarks.measure import interleave, print_table, spread
from benchmarks.real_cohorts import write_bags
from tests.support import command, forge_features, peak_megabytes, write_slide
from wsi_features.base.options.training import MapMaking
from wsi_features.features.cohort import Cohort
from wsi_features.maps.making import make_map

_SIDE = 128
_ACROSS = 5
_DOWN = 4


def tiled_slides(folder, tiles, count=40):
    """Lay real tiles side by side, each used once, and outline them by their classes."""
    paths = np.random.default_rng(0).permutation(sorted(tiles.glob("*/*/*")))
    (folder / "drawn").mkdir(parents=True, exist_ok=True)
    for number, slide_tiles in enumerate(np.split(paths[: count * _ACROSS * _DOWN], count)):
        pixels = np.full(((_DOWN + 2) * _SIDE, (_ACROSS + 2) * _SIDE, 3), 243, np.uint8)
        features = []
        for index, path in enumerate(sorted(slide_tiles, key=lambda path: path.parent.name)):
            x = (1 + index % _ACROSS) * _SIDE
            y = (1 + index // _ACROSS) * _SIDE
            pixels[y : y + _SIDE, x : x + _SIDE] = cv2.resize(np.array(Image.open(path).convert("RGB")), (_SIDE, _SIDE))
            geometry = shapely.box(x, y, x + _SIDE, y + _SIDE).__geo_interface__
            features.append({"type": "Feature", "geometry": geometry, "properties": {"name": path.parent.name}})
        write_slide(folder / f"s{number:02}.svs", pixels)
        (folder / f"drawn/s{number:02}.geojson").write_text(json.dumps(features))
    return folder


def maps(root, arguments):
    _map_speed(root, arguments.rounds)
    if arguments.tiles:
        _map_accuracy(root, arguments.tiles)


def _map_speed(root, rounds):
    bag = np.random.default_rng(0).standard_normal((10_000, 1024), np.float32)
    out = root / "run-map"
    rows = []
    for count in (20, 80):
        shutil.rmtree(out, ignore_errors=True)
        forge_features(out, "uni_v1", {f"s{number}": bag for number in range(count)})
        make_map(Cohort(out), MapMaking(name="c", clusters=8), lambda _: None)

        def read(out=out):
            for path in out.glob("*/h5_files/*.h5"):
                with h5py.File(path) as h5:
                    h5["features"][:]
                    h5["coords"][:]

        def apply(out=out):
            make_map(Cohort(out), MapMaking(name="c"), lambda _: None)

        shares = [100 * timeit(read, number=1) / timeit(apply, number=1) for _ in range(rounds)]
        rows.append([count, spread(shares, 0), peak_megabytes("map", out, "--name", "c")[2]])
    print_table("A map of 8 classes, on slides of 10,000 × 1,024", ["Slides", "% of h5py's speed", "Peak MB"], rows)


def _map_accuracy(root, tiles):
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    slides = tiled_slides(root / "tiled-slides", tiles)
    out = root / "tiled-slides-out"
    wsi_features.extract(slides, annotations=slides / "drawn", out=out, encoder="resnet18", patch_size=_SIDE)
    held_out = make_map(Cohort(out), MapMaking(name="m", learn=True), lambda _: None).map.held_out["slides"]
    tables = []
    for name, fold in held_out.items():
        bag = wsi_features.load_features(out, name)
        drawn = pd.DataFrame(bag.class_shares)
        ours = pd.DataFrame(bag.maps["m"])
        columns = {"rows": list(bag.features), "drawn": drawn.idxmax(axis=1), "ours": ours.idxmax(axis=1), "fold": fold}
        tables.append(pd.DataFrame(columns)[drawn.max(axis=1) > 0.5])
    table = pd.concat(tables, ignore_index=True)
    rows = np.stack(table.rows)
    accuracies = [(table.ours == table.drawn).mean()]
    for steps in ([], [StandardScaler()]):
        model = make_pipeline(*steps, LogisticRegression(max_iter=5000))
        hits = 0
        for fold in set(table.fold):
            is_tested = table.fold == fold
            calls = model.fit(rows[~is_tested], table.drawn[~is_tested]).predict(rows[is_tested])
            hits += (calls == table.drawn[is_tested]).sum()
        accuracies.append(hits / len(table))
    header = ["Patches", "map --learn", "scikit-learn", "The same, standardised"]
    print_table("Accuracy on held-out slides", header, [[len(table), *(f"{value:.3f}" for value in accuracies)]])


def predicting(root, arguments):
    """One slide with the default encoder and model, against extracting it alone."""
    slide = next(make_cohort(root, JPEG_20X, 1, 1000).glob("slides/*"))
    out = root / "run"
    model = root / "run-model"
    forged = root / "run-forged"
    shutil.rmtree(out, ignore_errors=True)
    wsi_features.extract(slide, out=out)
    real = wsi_features.load_features(out, slide.stem)
    shutil.rmtree(forged, ignore_errors=True)
    bags = {f"s{number}": real.features[number::20] for number in range(20)}
    forge_features(forged, "resnet50_trunc", bags, {"label": "ab" * 10}, weights=real.recipe["model"]["weights_sha256"])
    wsi_features.train(forged, "label", model, overwrite=True, epochs=1, patient_column="slide_id")
    commands = {
        "extract": command("extract", slide, "--out", out),
        "predict": command("predict", model, slide, "--to", out),
    }
    results = interleave(commands, dict.fromkeys(commands, out), arguments.rounds)
    alone, whole = (np.array([run.seconds for run in runs]) for runs in results.values())
    row = [f"{len(real.coords):,}", spread(alone), spread(whole), spread(whole / alone, 2)]
    print_table("One slide", ["Patches", "extract, s", "predict, s", "Ratio"], [row])


def novelty(root, arguments):
    """A lung model, on lungs that it has not seen and on kidneys."""
    if not arguments.tcga:
        print("The suite `novelty` needs --tcga.", file=sys.stderr)
        return
    data = arguments.tcga
    trained = root / "trained.csv"
    tested = root / "tested.csv"
    rows = []
    lung, kidney = (write_bags(root / f"tcga-{name}", np.load(data / f"{name}.npz")) for name in ("lung", "kidney"))
    table = pd.read_csv(data / "lung_slides.csv").merge(pd.read_csv(data / "lung_patients.csv"))
    pool = {"pool": "sample_type"}  # a few of the slides are of normal tissue
    for title, column in (("other patients", "case_id"), ("other sites", "site")):
        is_held_out = pd.factorize(table[column])[0] % 4 == 0
        table[~is_held_out].to_csv(trained, index=False)
        table[is_held_out].to_csv(tested, index=False)
        wsi_features.train(lung, "subtype", root / "run-model", csv=trained, model="linear", overwrite=True, **pool)
        found = []
        for folder, csv in ((lung, tested), (kidney, None)):
            shutil.rmtree(root / "run-answers", ignore_errors=True)  # or the earlier answers would be counted too
            answers = wsi_features.predict(root / "run-model", folder, root / "run-answers", csv=csv, **pool)
            found.append(answers.predictions.unlike_training)
        rows.append([title, *(f"{flags.mean():.1%} of {len(flags)}" for flags in found)])
    print_table("Patients flagged", ["The held-out lungs are of", "Lungs", "Kidneys"], rows)
