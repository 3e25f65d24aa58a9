"""The command run: study files, and which of their steps are done again."""

import inspect
import json
import shutil

import numpy as np
import pandas as pd
import pytest

import wsi_features
from tests.support import columns, forge_features, model, tissue, write_bag, write_slide
from wsi_features.base.options.steps import step_options
from wsi_features.base.options.study_file import read_study, write_study
from wsi_features.cli.main import main

TRAIN = """
[[train]]
features = "out"
clinical = "patients.csv"
model = "linear"
folds = 2
"""


def states(path, **options):
    return [status.state for status in wsi_features.run(path, **options)]


def snapshot(root):
    return {path: path.stat().st_mtime_ns for path in root.rglob("*") if path.is_file()}


def forge(root, count):
    features = {f"s{n}": np.random.default_rng(n).normal(n % 2, size=(12, 8)) for n in range(count)}
    forge_features(root / "out", "resnet18", features, {"case_id": [f"p{n}" for n in range(count)]})


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "tree"
    forge(root, 12)
    table = {
        "case_id": [f"p{n}" for n in range(16)],
        "status": ["normal", "tumour"] * 8,
        "grade": ["low", "low", "high", "high"] * 4,
        "centre": ["A"] * 12 + ["B"] * 4,
    }
    pd.DataFrame(table).to_csv(root / "patients.csv", index=False)
    return root


@pytest.mark.parametrize("command", ["extract", "aggregate", "train", "predict", "exclude"])
def test_the_keys_are_the_python_arguments(command):
    parameters = inspect.signature(getattr(wsi_features, command)).parameters
    assert parameters.keys() <= step_options()[command].keys()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[trian]", "Did you mean train?"),
        (TRAIN + 'lable = "status"', "Did you mean label?"),
        (TRAIN + 'label = "status"\nseed = "1"', "seed cannot be '1'"),
        (TRAIN + 'label = "status"\nper_slide = "false"', "true or false"),
        (TRAIN, "Say what to predict"),
        ('[train]\nlabel = "status"', "features is missing"),
        (2 * (TRAIN + 'label = "status"'), "its own `to`"),
        ('[extract]\ncsv = "gone.csv"', "does not exist"),
        ("[train", "not valid TOML"),
    ],
)
def test_a_wrong_file_is_refused_before_any_step(tmp_path, capsys, text, said):
    (tmp_path / "patients.csv").touch()
    (tmp_path / "study.toml").write_text('[report]\nout = "out"\n' + text)
    assert main(["run", str(tmp_path / "study.toml")]) == 2
    printed = capsys.readouterr()
    assert said in printed.err
    assert printed.out == ""


def test_steps_keep_the_files_order_and_paths_count_from_it(tmp_path):
    text = '[[extract]]\nencoder = "own.py:net"\nweights = {net = "w.pt"}\n[report]\nout = "a"\n[[extract]]\nout = "b"'
    (tmp_path / "study.toml").write_text(text)
    first, *others = read_study(tmp_path / "study.toml")
    assert [step.command for step in others] == ["report", "extract"]
    assert first.options == {
        "out": f"{tmp_path}/features",
        "encoders": [f"{tmp_path}/own.py:net"],
        "weights": [f"net={tmp_path}/w.pt"],
    }


def test_a_written_file_holds_no_secret_and_no_table_and_loses_no_edit(tmp_path):
    path = tmp_path / "study.toml"
    arguments = {"features": tmp_path, "to": tmp_path, "label": "a", "slides": "https://me:key@example.org/x?sig=key"}
    write_study(path, "train", arguments)
    assert "key" not in path.read_text()

    edited = path.read_text() + "# mine\n"
    path.write_text(edited)
    write_study(path, "train", arguments)
    assert path.read_text() == edited

    write_study(path, "train", arguments | {"clinical": pd.DataFrame({"case_id": ["Smith"]})})
    assert (tmp_path / "study-edited-1.toml").read_text() == edited
    assert "Smith" not in path.read_text()
    with pytest.raises(wsi_features.WsiFeaturesError, match="clinical was a pandas table"):
        wsi_features.run(path)


def test_extract_embeds_only_the_new_slides(tmp_path, capsys):
    for number in range(3):
        write_slide(tmp_path / f"s{number}.svs", tissue(300, 300, number))
        write_bag(tmp_path / f"bags/s{number}.h5", columns(300, 300))
    (tmp_path / "list.csv").write_text("slide_id,case_id,grade\ns0,a,1\ns1,b,2\n")
    study = tmp_path / "study.toml"
    study.write_text(f"""
        [extract]
        csv = "list.csv"
        bags = "bags"
        encoder = "{model("means")}"
        backend = "eager"
        device = "cpu"
        [aggregate]
        out = "features"
        [map]
        out = "features"
        name = "kinds"
        clusters = 2
        [report]
        out = "features"
        [export]
        out = "features"
        format = "clam"
        to = "clam"
        """)

    assert states(study, dry_run=True) == ["outdated"] * 5
    assert states(study) == ["done"] * 5
    before = snapshot(tmp_path)
    assert states(study, dry_run=True) == ["current"] * 5
    assert snapshot(tmp_path) == before
    assert main(["run", str(study)]) == 0
    assert "Nothing to do" in capsys.readouterr().out

    # A grade is corrected.
    (tmp_path / "list.csv").write_text("slide_id,case_id,grade\ns0,a,1\ns1,b,3\n")
    assert states(study) == ["done", "current", "current", "done", "done"]

    # A slide is added.
    (tmp_path / "list.csv").write_text("slide_id,case_id,grade\ns0,a,1\ns1,b,3\ns2,c,1\n")
    assert main(["status", str(study), "--json"]) == 0
    assert "adds" in json.loads(capsys.readouterr().out)[0]["reason"]
    assert states(study) == ["done"] * 5
    old = tmp_path / "features/means/h5_files/s0.h5"
    assert old.stat().st_mtime_ns == before[old]
    assert len(wsi_features.load_vectors(tmp_path / "features")) == 3

    study.write_text(study.read_text().replace("clusters = 2", "clusters = 3"))
    assert states(study)[:4] == ["current", "current", "done", "current"]
    assert pd.read_csv(tmp_path / "features/means/maps/kinds/areas.csv")["class"].nunique() == 3


def test_only_the_trainings_that_depend_on_a_change_are_redone(tree):
    study = tree / "study.toml"
    study.write_text(
        f'{TRAIN}label = "status"\nto = "status"\n{TRAIN}label = "grade"\nwhere = "centre=A"\nto = "grade"\n'
        '[predict]\nmodel = "status"\nfeatures = "out"\nto = "answers"'
    )
    assert states(study) == ["done"] * 3
    assert states(study) == ["current"] * 3

    patients = tree / "patients.csv"
    patients.write_text(patients.read_text().replace("p0,normal", "p0,tumour"))
    before = snapshot(tree)
    assert states(study, dry_run=True) == ["outdated", "current", "waiting"]
    assert snapshot(tree) == before

    forge(tree, 16)
    assert states(study) == ["done"] * 3
    # The training of grade is of centre A alone. Its models stay, and only its flow of patients counts the new ones.
    folds = list(tree.glob("grade/models/**/fold_*.safetensors"))
    assert [path.stat().st_mtime_ns == before[path] for path in folds] == [True, True]
    assert pd.read_csv(tree / "grade/left_out.csv").slide_id.tolist() == ["s12", "s13", "s14", "s15"]
    labels = pd.read_csv(tree / "status/predictions.csv").set_index("case_id").label
    assert len(labels) == 16
    assert labels["p0"] == "tumour"


def test_a_training_repeats_after_a_move_and_resumes_after_a_kill(tree, tmp_path, monkeypatch):
    monkeypatch.chdir(tree)
    wsi_features.train("out", "status", "model", clinical="patients.csv", model="linear", folds=2, seed=3)
    monkeypatch.chdir(tmp_path)
    folder = shutil.move(tree, tmp_path / "moved") / "model"
    assert states(folder / "study.toml") == ["current"]

    predictions = (folder / "predictions.csv").read_text()
    kept, lost = sorted(folder.glob("models/**/fold_*.safetensors"))
    made = kept.stat().st_mtime_ns
    for path in (lost, *folder.glob("*.csv"), folder / "model.safetensors", folder / "results.html"):
        path.unlink()

    assert main(["run", "moved/model/study.toml"]) == 0
    assert (folder / "predictions.csv").read_text() == predictions
    assert kept.stat().st_mtime_ns == made
