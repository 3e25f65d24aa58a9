"""From a model's file and a slide to an answer."""

import json
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import safetensors
from PIL import Image
from safetensors.numpy import load_file, save_file

from tests.maps.drawn_slides import write_study
from tests.support import extract, forge_features, model, run
from wsi_features import WsiFeaturesError, aggregate, predict, train
from wsi_features.api.prediction.inputs import slide_inputs
from wsi_features.store.sealed_arrays import read_sealed, write_sealed
from wsi_features.training.trained import read_trained

ENCODING = {"encoder": model("means"), "backend": "eager"}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secret-place")
    extract(**write_study(folder, range(10)), out=folder / "out", overlap=32, transparent="black")
    train(folder / "out", "label", folder / "model", folds=2, model=["attention", "linear"], epochs=5)
    write_study(folder / "new", [20, 21])
    return folder


def test_the_file_alone_takes_slides_to_the_answers_that_their_features_get(study, tmp_path):
    file = shutil.copy(study / "model/model.safetensors", tmp_path)
    with safetensors.safe_open(file, "np") as opened:
        described = json.dumps(opened.metadata()) + " ".join(opened.keys())
    assert not any(word in described for word in ("secret", '"p1', '"s1', "/held_out", "/tested", ".py"))

    slides = [study / "new/s20.svs", study / "s3.svs"]
    options = ["--to", tmp_path / "p", "--encoder", ENCODING["encoder"], "--backend", "eager"]
    result = run("predict", file, *slides, *options)
    assert result.returncode == 0, result.stderr
    assert "a (the probability of b" in result.stdout, result.stderr
    assert "no medical device" in result.stdout
    assert "trained on, such as s3" in result.stderr
    assert Image.open(tmp_path / "p/heatmaps/s20.png").width > 1000

    from_slide = pd.read_csv(tmp_path / "p/predictions.csv").query("case_id == 's3'")
    from_features = predict(study / "model", study / "out", tmp_path / "f").predictions.query("case_id == 'p3'")
    np.testing.assert_allclose(from_slide.p_b, from_features.p_b, atol=1e-6)

    made = (tmp_path / "p/features/means/h5_files/s20.h5").stat().st_mtime_ns
    for source, names in ((study / "new", ["s20", "s21", "s3"]), (study / "new/list.csv", ["p20", "p21", "s3"])):
        result = predict(file, source, tmp_path / "p", models="linear", **ENCODING)
        assert sorted(result.predictions.query("answer").case_id) == names
        assert list(result.heatmaps) == ["s20", "s21"]
    assert (tmp_path / "p/features/means/h5_files/s20.h5").stat().st_mtime_ns == made
    pictures = {str(path.relative_to(tmp_path / "p/heatmaps")) for path in tmp_path.glob("p/heatmaps/**/*.png")}
    assert pictures == {"s3.png", "means/linear/s3.png", "s20.png", "s21.png"}


def test_further_changed_and_damaged_slides(study, tmp_path):
    def answers(source, **options):
        result = predict(study / "model", source, tmp_path / "p", models="linear", **ENCODING, **options)
        return result.predictions.set_index("case_id")

    for name in ("s20", "s21"):
        shutil.copy(study / f"new/{name}.svs", tmp_path)
        (tmp_path / "list.csv").write_text(f"slide_id,case_id\n{name},anna\n")
        table = answers(tmp_path / "list.csv")
    assert table.slides.to_dict() == {"anna": "s20; s21"}

    with h5py.File(tmp_path / "p/features/means/h5_files/s21.h5", "r+") as h5:
        h5["features"][0, 0] += 1
    assert answers(tmp_path / "list.csv").p_b.to_dict() == table.p_b.to_dict()

    shutil.copy(study / "s0.svs", tmp_path / "s21.svs")
    with pytest.raises(WsiFeaturesError, match="answer for anna, from another slide"):
        answers(tmp_path / "s21.svs")
    table = answers(tmp_path / "s21.svs", redo_changed=True)
    assert table.slides.to_dict() == {"anna": "s20", "s21": "s21"}
    assert table.fitted.to_dict() == {"anna": False, "s21": True}


def test_a_folder_of_slides_is_not_taken_for_the_features_below_it(study):
    trained = read_trained(study / "model")
    assert slide_inputs([str(study)], trained) == {"slides": str(study)}
    assert slide_inputs([str(study / "out")], trained) is None


def test_a_file_never_causes_code_to_run(study, tmp_path):
    about, arrays = read_sealed(study / "model/model.safetensors", "model")
    (tmp_path / "bad.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for record in about["arms"]:
        record["named"] = f"{tmp_path}/bad.py:means"
        record["recipe"]["encoder"] = record["named"]
    write_sealed(tmp_path / "bad.safetensors", "model", about, arrays)

    for file in (study / "model", tmp_path / "bad.safetensors"):
        with pytest.raises(WsiFeaturesError, match=r"--encoder FILE\.py"):
            predict(file, study / "s0.svs", tmp_path / "p")
    assert not (tmp_path / "ran").exists()


def test_other_code_is_refused_before_any_work(study, tmp_path):
    (tmp_path / "other.py").write_text(
        "import torch\ndef means(): return torch.nn.Sequential(torch.nn.AdaptiveMaxPool2d(1), torch.nn.Flatten())"
    )

    with pytest.raises(WsiFeaturesError, match="would not give the features that the model was trained on"):
        predict(study / "model", study / "s0.svs", tmp_path / "p", encoder=f"{tmp_path}/other.py:means")
    assert not list(tmp_path.rglob("*.h5"))


@pytest.mark.parametrize("harm", ["cut", "weight", "classes"])
def test_a_damaged_or_edited_model_is_refused(study, tmp_path, harm):
    path = shutil.copytree(study / "model", tmp_path / "model") / "model.safetensors"
    with safetensors.safe_open(path, "np") as opened:
        metadata = opened.metadata()
    arrays = load_file(path)

    if harm == "weight":
        arrays["arms/0/0/head.bias"] = arrays["arms/0/0/head.bias"] + 1
    if harm == "classes":
        metadata["wsi_features"] = metadata["wsi_features"].replace('["a", "b"]', '["b", "a"]')
    save_file(arrays, path, metadata)
    if harm == "cut":
        path.write_bytes(path.read_bytes()[:-10])

    with pytest.raises(WsiFeaturesError, match=r"Cannot read the model|damaged, or has been edited"):
        predict(path.parent, study / "out", tmp_path / "p")


def cohort(out, seed, shift=0, **options):
    """Write the features of 80 patients, of whom the first ten are shifted."""
    rows = np.random.default_rng(seed).standard_normal((80, 10, 16))
    rows[:10] += shift
    columns = {"case_id": [f"{seed}-{number:02}" for number in range(80)], "y": np.arange(80) % 2}
    forge_features(out, "resnet18", dict(zip(columns["case_id"], rows, strict=True)), columns, **options)
    return out


def test_slides_unlike_the_training_set_are_flagged_and_a_lower_precision_is_noted(tmp_path):
    train(cohort(tmp_path / "a", 0), "y", tmp_path / "model", model="linear")

    result = predict(tmp_path / "model", cohort(tmp_path / "b", 1, shift=1, dtype="float16"), tmp_path / "p")

    assert result.predictions.unlike_training[:10].all()
    assert result.predictions.unlike_training[10:].mean() < 0.1
    assert any("stored_dtype was float32 and is now float16" in text for text in result.warnings)


def test_vectors_of_other_weights_are_refused(tmp_path):
    for name, seed, sign in (("a", 0, 1), ("b", 1, -1)):
        (tmp_path / "pooling.py").write_text(f"def pool(features): return features.mean(0) * {sign}")
        aggregate(cohort(tmp_path / name, seed), f"{tmp_path}/pooling.py:pool")
    train(tmp_path / "a", "y", tmp_path / "model", model="linear", vectors="pool")

    with pytest.raises(WsiFeaturesError, match="vectors of pool are not made as the model's were: their code"):
        predict(tmp_path / "model", tmp_path / "b", tmp_path / "p")
