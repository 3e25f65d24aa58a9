"""Training and predicting from end to end, on made-up features."""

import json
import os
import signal

import h5py
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from sklearn import metrics

from benchmarks.simulations import MemoryBags
from tests.support import DATA, forge_features, needs_data, run, running, wait_until
from tests.training.cohorts import COUNT, metric_value, study
from wsi_features import BagDataset, WsiFeaturesError, aggregate, predict, train
from wsi_features.training.models import network
from wsi_features.training.models.attention import Attention
from wsi_features.training.models.protocol import FittingTask, InnerSplit, ModelInputs
from wsi_features.training.targets import Target


def test_the_command_compares_encoders_on_the_same_folds(tmp_path):
    out = study(tmp_path / "out")
    study(out, encoder="phikon", signal=0, seed=1)
    to = tmp_path / "model"

    models = ["--model", "attention", "--model", "linear"]
    result = run("train", out, "--label", "Label", "--to", to, *models, "--epochs", 12)
    assert result.returncode == 0
    assert "fold 5 of 5" in result.stderr
    assert "minus that of phikon" in result.stdout

    table = pd.read_csv(to / "predictions.csv")
    assert list(table)[:8] == ["encoder", "model", "case_id", "fold", "label", "prediction", "p_normal", "p_tumour"]
    assert len(table) == 4 * COUNT
    assert (table.groupby("case_id").fold.nunique() == 1).all()
    assert (table.groupby(["fold", "label"]).size() == 16).all()  # four patients, each with four models

    stored = pd.read_json(to / "metrics.json").set_index(["encoder", "model", "metric"])
    for (encoder, model, fold), rows in table.groupby(["encoder", "model", "fold"]):
        wanted = {
            "auroc": metrics.roc_auc_score(rows.label == "tumour", rows.p_tumour),
            "average_precision": metrics.average_precision_score(rows.label == "tumour", rows.p_tumour),
            "sensitivity": metrics.recall_score(rows.label, rows.prediction, pos_label="tumour"),
            "brier": metrics.brier_score_loss(rows.label == "tumour", rows.p_tumour),
            "balanced_accuracy": metrics.balanced_accuracy_score(rows.label, rows.prediction),
        }
        for name, number in wanted.items():
            assert stored.folds[encoder, model, name][fold] == pytest.approx(number, abs=1e-6)
    assert stored.low["resnet18", "attention", "auroc"] > 0.75
    assert stored.low["phikon", "attention", "auroc"] < 0.5

    assert len(list((to / "attention/resnet18").iterdir())) == 2 * COUNT
    with h5py.File(to / "attention/resnet18/s002.h5") as h5:
        assert set(np.argsort(h5["attention"][:])[-3:]) == {0, 1, 2}
        assert int(h5.attrs["fold"]) == table.fold[table.case_id == "s-01"].iloc[0]

    suffixes = {path.suffix for path in to.rglob("*.*") if path.is_file()}
    assert suffixes == {".csv", ".toml", ".json", ".html", ".h5", ".safetensors", ".svg", ".pdf"}
    assert b"/FontFile2" in (to / "figures/comparison.pdf").read_bytes()  # TrueType, which journals ask for


@pytest.mark.parametrize("model", ["attention", "linear"])
def test_regression_and_survival(tmp_path, model):
    from lifelines.utils import concordance_index

    out = study(tmp_path / "out")
    result = train(out, "size", tmp_path / "size", model=model, epochs=20)
    table = result.predictions
    r2 = metric_value(result, "r2")
    assert r2 > 0.6
    assert r2 == pytest.approx(metrics.r2_score(table.label, table.prediction))

    result = train(out, time="days", event="status", to=tmp_path / "days", model=model, epochs=20)
    folds = [rows for _, rows in result.predictions.groupby("fold")]
    wanted = [concordance_index(rows.label, -rows.prediction, rows.event) for rows in folds]
    pairs = [sum((rows.label > time).sum() for time in rows.label[rows.event == 1]) for rows in folds]
    c_index = metric_value(result, "c_index")
    assert c_index > 0.65
    assert c_index == pytest.approx(np.average(wanted, weights=pairs))

    figure = (tmp_path / f"days/figures/resnet18-{model}-kaplan-meier.svg").read_text()
    assert "Number at risk" in figure
    assert "Log-rank p" in figure
    if model == "linear":  # with attention, a risk group may have no event
        assert "Hazard ratio" in figure

    new = study(tmp_path / "new", 20, 5, prefix="n")
    assert metric_value(predict(tmp_path / "days", new, tmp_path / "p"), "c_index") > 0.65


def test_labels_that_only_a_leak_could_predict_are_not_predicted(tmp_path):
    random = np.random.default_rng(0)
    signatures = np.repeat(3 * random.standard_normal((60, 64)), 3, axis=0)  # a patient's three slides share one
    labels = np.repeat(random.permutation(60) % 2, 3)
    bags = {f"s{number}": signature + random.standard_normal((5, 64)) for number, signature in enumerate(signatures)}
    columns = {
        "Patient ID": [f"{'pP'[n % 2]}{n // 3}" for n in range(180)],
        "label": labels,
        "slide_number": range(180),
    }
    forge_features(tmp_path / "out", "resnet18", bags, columns)

    options = {"model": ["attention", "linear"], "epochs": 8}
    honest = train(tmp_path / "out", "label", tmp_path / "a", **options)
    leaking = train(tmp_path / "out", "label", tmp_path / "b", **options, patient_column="slide_number")

    for model in options["model"]:
        assert metric_value(honest, "auroc", model=model) < 0.7
        assert metric_value(leaking, "auroc", model=model) > 0.85


def test_a_folds_model_knows_nothing_of_its_test_patients(tmp_path):
    states = []
    for name in "ab":
        out = study(tmp_path / name, fold=np.arange(COUNT) // 14)
        csv = None
        if name == "b":  # other features and another label for a patient of the first fold
            forge_features(out, "resnet18", {"s000": np.full((9, 16), 50.0)})
            labels = ["tumour" if number < 4 or number % 4 > 1 else "normal" for number in range(80)]
            rows = "".join(f"s{number:03},{label}\n" for number, label in enumerate(labels))
            csv = tmp_path / "list.csv"
            csv.write_text("slide_id,label\n" + rows)
        train(out, "label", out / "m", csv=csv, fold_column="fold", model=["attention", "linear"], epochs=2)
        states.append([safetensors.numpy.load_file(path) for path in sorted(out.rglob("fold_0.safetensors"))])

    for first, second in zip(*states, strict=True):
        assert not np.array_equal(first.pop("tested"), second.pop("tested"))
        np.testing.assert_equal(first, second)


def test_a_site_that_predicts_the_label_is_named_and_can_be_held_out(tmp_path):
    numbers = np.arange(COUNT)
    out = study(tmp_path / "out", hospital=np.where(numbers < 4, numbers // 2, numbers % 2))

    result = train(out, "label", tmp_path / "a", model="linear", hold_out_by="site")

    assert "hospital" in result.warnings[0]
    assert pd.crosstab(result.predictions.fold, numbers // 2 % 4).to_numpy().tolist() == (10 * np.eye(4)).tolist()
    checks = json.loads((tmp_path / "a/checks.json").read_text())
    (of_site,) = [index for index in checks["robustness_index"] if index["column"] == "site"]
    assert of_site["value"] > 0.9


def test_a_kill_loses_one_fold_and_the_seed_decides_the_result(tmp_path):
    arguments = ["train", study(tmp_path / "out"), "--label", "label", "--epochs", 30, "--to"]
    with running(*arguments, tmp_path / "a") as process:
        wait_until(lambda: list(tmp_path.glob("a/models/*/*/fold_1.*")))
        os.killpg(process.pid, signal.SIGKILL)
    assert "fold 2 of 5 is done already" in run(*arguments, tmp_path / "a").stderr

    run(*arguments, tmp_path / "b")
    for name in ("predictions.csv", "metrics.json"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
    assert "differs in its seed, folds" in run(*arguments, tmp_path / "a", "--seed", 1).stderr


def test_predict(tmp_path):
    out = study(tmp_path / "out")
    model = tmp_path / "model"
    aggregate(out, "max")
    train(out, "label", model, classes=["tumour", "normal"], model=["attention", "linear"], vectors="max", epochs=12)

    new = study(tmp_path / "new", 12, seed=7, prefix="n")
    aggregate(new, "max")
    result = predict(model, new, tmp_path / "a")
    assert list(result.predictions.filter(regex="^p_")) == ["p_tumour", "p_normal"]
    assert not result.warnings
    assert metric_value(result, "auroc", model="attention") > 0.9
    assert metric_value(result, "auroc", model="linear") > 0.9

    (tmp_path / "list.csv").write_text("slide_id,label\nn002,\nn003,\n")
    result = predict(model, new, tmp_path / "one", csv=tmp_path / "list.csv")
    assert result.metrics.empty
    assert result.predictions.prediction.tolist() == ["tumour"] * 2
    assert "n-01" in repr(result)

    renamed = study(tmp_path / "renamed", 4, prefix="r")
    aggregate(renamed, "max")
    assert predict(model, renamed, tmp_path / "b").predictions.fitted.all()

    forge_features(tmp_path / "other", "resnet18", {"a": np.ones((2, 16))}, mpp=1)
    with pytest.raises(WsiFeaturesError, match=r"another recipe: patches\.grid\.mpp was 0\.5 and is now 1"):
        predict(model, tmp_path / "other", tmp_path / "c")

    (model / "model.safetensors").unlink()
    with pytest.raises(WsiFeaturesError, match="has not finished"):
        predict(model, new, tmp_path / "c")


@pytest.mark.parametrize("tool", ["clam", "trident", "stamp"])
def test_other_tools_folders_give_the_same_result(tmp_path, tool):
    out = study(tmp_path / "out", 20)
    run("export", out, "--format", tool, "--to", tmp_path / "theirs")
    for path in tmp_path.glob("theirs/h5_files/*.h5"):  # CLAM itself stores them in chunks
        with h5py.File(path, "r+") as h5:
            h5.create_dataset("features", data=h5.pop("features")[:], chunks=(1, 16))

    options = {"model": ["attention", "linear"], "epochs": 2, "folds": 2}
    ours = train(out, "label", tmp_path / "a", **options).predictions
    csv = tmp_path / "theirs/dataset.csv"
    theirs = train(tmp_path / "theirs", "label", tmp_path / "b", csv=csv, **options).predictions

    assert theirs.case_id.tolist() == ours.case_id.tolist()
    np.testing.assert_allclose(theirs.p_tumour, ours.p_tumour, atol=0.01)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("s001,tumour", {}, "patient s-00 has two values of label: s000 has 'normal', and s001 has 'tumour'"),
        ("s000,rare\ns001,rare", {}, r"1 patient\(s\) of the class 'rare' are too few for 5 folds"),
        ("", {"label": "grade"}, "no column 'grade'"),
        ("", {"label": None}, "Say what to predict"),
        ("", {"folds": 30}, "Give --folds 20"),
        ("", {"hold_out_by": "label"}, "too closely tied to label"),
        ("", {"label": None, "time": "days", "event": "site"}, "Write 1 if the event happened"),
        ("", {"task": "regression"}, "Regression needs numbers"),
        ("", {"encoder": "uni"}, "no features called uni"),
    ],
)
def test_what_would_spoil_a_result_is_refused(tmp_path, rows, options, message):
    cells = {f"s{number:03}": ["normal", "tumour"][number // 2 % 2] for number in range(80)}
    for row in rows.split():
        slide_id, label = row.split(",")
        cells[slide_id] = label
    pd.Series(cells, name="label").rename_axis("slide_id").to_csv(tmp_path / "list.csv")

    with pytest.raises(WsiFeaturesError, match=message):
        train(study(tmp_path / "out"), **{"label": "label"} | options, to=tmp_path / "m", csv=tmp_path / "list.csv")
    assert not (tmp_path / "m").exists()


def test_duplicates_missing_labels_and_foreign_files(tmp_path):
    out = study(tmp_path / "out", label=["", "NA", *["normal", "tumour"] * 19])
    (out / "resnet18/h5_files/s079.h5").unlink()
    result = train(out, "label", tmp_path / "a", model="linear")
    assert len(result.predictions) == COUNT - 3
    assert list(result.left_out) == ["s000", "s001", "s002", "s003", "s079", "s078"]
    assert "s000, s001, s002, s003: It has no label." in result.warnings[0]

    (out / "resnet18/h5_files/s079.h5").write_bytes((out / "resnet18/h5_files/s010.h5").read_bytes())
    with pytest.raises(WsiFeaturesError, match="s010 and s079"):
        train(out, "label", tmp_path / "b", model="linear")
    with pytest.raises(WsiFeaturesError, match="holds other files"):
        train(out, "label", out)


def test_the_dataset_gives_patients_bags(tmp_path):
    study(tmp_path, 3)
    (tmp_path / "resnet18/h5_files/s005.h5").unlink()

    dataset = BagDataset(tmp_path, label="label", by="case_id")
    assert dataset.bags == {"s-00": ["s000", "s001"], "s-01": ["s002", "s003"]}
    assert set(dataset.left_out) == {"s004", "s005"}

    batch = BagDataset.collate([dataset[0], dataset[1]])
    assert batch["features"].shape == (2, 40, 16)
    assert batch["label"].tolist() == [0, 1]
    assert batch["slide"].sum() == 40  # each patient's second slide has the number 1, and 20 patches


def test_a_bag_in_blocks_gives_in_numpy_what_the_trained_network_gave_whole():
    bags = MemoryBags(list(5 * np.random.default_rng(0).standard_normal((8, 100, 8), np.float32)))
    bags.blocks = lambda case: np.split(bags.rows[case], [3, 60])
    target = Target("classification", np.arange(8) % 2, ["a", "b"])
    task = FittingTask(target=target, splits=[InnerSplit(np.arange(4), np.arange(4, 8))], epochs=3)
    mean, std = bags.scaling(task.fitted)
    fit = network.train_network(bags, task, mean, std, 0)

    state = {name: values[None] for name, values in fit.state.items()} | {"mean": mean, "deviation": std}
    answers = [Attention().apply(state, ModelInputs(bags=bags), case).outputs for case in range(4, 8)]
    np.testing.assert_allclose(answers, fit.held_out, atol=1e-5)


def test_each_class_weighs_the_same_in_the_networks_loss():
    bags = MemoryBags([np.ones((2, 4), np.float32)] * 200)  # so that it can learn only how common the classes seem
    everyone = np.arange(200)
    target = Target("classification", (everyone < 20).astype(int), ["a", "b"])
    task = FittingTask(target=target, splits=[InnerSplit(everyone, everyone)])
    fit = network.train_network(bags, task, np.zeros(4, np.float32), np.ones(4, np.float32), 0)
    assert target.predictions(fit.held_out)[0, 1] == pytest.approx(0.5, abs=0.1)


@needs_data
def test_musk1_with_the_defaults(tmp_path):
    from benchmarks.real_cohorts import as_folder

    features = as_folder(DATA / "mil/musk1.npz", tmp_path / "musk")
    result = train(features, "label", tmp_path / "m", csv=tmp_path / "musk/list.csv")
    assert metric_value(result, "accuracy") > 0.8
