"""Answering from as many patches as a call needs, and from slides that state no scale."""

import threading

import numpy as np
import pandas as pd
import pytest

from benchmarks import quick as simulated
from tests.support import extract, model, run, write_slide
from wsi_features import WsiFeaturesError, predict, train
from wsi_features.api.prediction.running import run_prediction
from wsi_features.api.results import ignore
from wsi_features.jobs.worker import Worker
from wsi_features.training import quick_rule
from wsi_features.training.targets import Target
from wsi_features.training.trained import read_trained

ENCODING = {"encoder": model("small"), "backend": "eager"}
SIDE = 16


def write(path, blue, rows=24, columns=24, seed=0, mpp=0.5):
    """Write a slide that is all tissue, and whose patches scatter around that much blue."""
    colours = np.random.default_rng(seed).normal((190, 100, 165 + blue), 10, (rows, columns, 3))
    pixels = colours.clip(0, 255).astype(np.uint8).repeat(SIDE, axis=0).repeat(SIDE, axis=1)
    return write_slide(path, pixels, mpp=mpp, compression="zlib")


@pytest.mark.parametrize(
    "sign, pooling", [(simulated.everywhere, simulated.mean), (simulated.in_a_part, simulated.attention)]
)
def test_a_widespread_sign_takes_an_eighth_of_the_patches_and_keeps_its_calls(sign, pooling):
    result = simulated.simulate(sign, pooling, patients=60, patches=1000, trials=5, slides=400)
    assert result.changed <= 0.01
    assert result.used <= 1 / 8


@pytest.mark.parametrize("pooling", [simulated.attention, simulated.largest])
def test_small_lesions_are_found_as_by_the_whole_run(pooling):
    result = simulated.simulate(simulated.small_lesions, pooling, patients=60, patches=1000, trials=10, slides=300)
    assert result.missed == 0
    assert 0.4 < result.used < 0.8


@pytest.mark.parametrize("patients, patches", [(49, 1000), (100, 500)])
def test_few_or_small_bags_give_no_rule(patients, patches):
    rng = np.random.default_rng(0)
    tested = simulated.tested(rng, simulated.in_a_part, simulated.mean, np.full(patients, patches))
    assert "it takes 50" in quick_rule.stopping_rule(tested)["why_not"]


def test_the_leading_margin_is_the_call():
    chances = np.random.default_rng(0).dirichlet([1, 1, 1], 200)
    priors = np.array([0.6, 0.3, 0.1])
    three = Target("classification", np.empty(0), ["a", "b", "c"])
    assert (quick_rule.margins(three, chances, 0, priors).argmax(axis=1) == three.calls(chances / priors, 0)).all()

    chances = np.column_stack([chances[:, 0], 1 - chances[:, 0]])
    for positive in (0, 1):
        two = Target("classification", np.empty(0), ["a", "b"], positive=positive)
        assert (quick_rule.margins(two, chances, 0.2, None).argmax(axis=1) == two.calls(chances, 0.2)).all()

    risks = np.array([[-1.0], [2.0]])
    assert quick_rule.margins(Target("survival", np.empty(0)), risks, 0, None).tolist() == [[1, -1], [-2, 2]]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quick")
    for number in range(50):
        write(folder / f"slides/s{number}.svs", 8 if number % 2 else -8, seed=number)
    rows = [{"slide_id": f"s{n}", "case_id": f"p{n}", "label": "ab"[n % 2], "size": n / 7} for n in range(50)]
    pd.DataFrame(rows).to_csv(folder / "slides/list.csv", index=False)
    extract("small", csv=folder / "slides/list.csv", out=folder / "out", patch_size=SIDE, mpp=0.5)
    train(folder / "out", "label", folder / "model", folds=2, model="linear")
    return folder


@pytest.mark.slow
def test_a_sample_answers_and_is_later_filled_with_no_patch_embedded_twice(study, tmp_path):
    slides = [write(tmp_path / f"{name}.svs", blue, 40, 40, 60) for name, blue in [("clear", 8), ("odd", 70)]]
    log = tmp_path / "rows"
    arguments = ["predict", study / "model/model.safetensors", *slides, "--to", tmp_path / "p", "--backend", "eager"]
    arguments += ["--encoder", ENCODING["encoder"]]

    result = run(*arguments, "--quick", env={"TEST_ROW_LOG": str(log)})
    said = " ".join((result.stdout + result.stderr).split())
    assert result.returncode == 0, said
    assert "from 256 of 1,600 patches" in said, said
    assert "of 50 held-out cases, and changed 0" in said
    assert "since they are unlike" in said
    quick = pd.read_csv(tmp_path / "p/predictions.csv")
    assert quick.patches.tolist() == [256, 1600]
    assert log.stat().st_size <= 256 + 1600 + 8  # the encoder logs a byte for each patch

    assert run(*arguments, env={"TEST_ROW_LOG": str(log)}).returncode == 0
    whole = pd.read_csv(tmp_path / "p/predictions.csv")
    assert whole.patches.tolist() == [1600, 1600]
    assert log.stat().st_size <= 3200 + 16
    assert whole.prediction.tolist() == quick.prediction.tolist() == ["b", "b"]


def test_a_patients_slides_are_sampled_alike_and_filled_together(study, tmp_path):
    def answer(name, rows, **options):
        write(tmp_path / f"{name}.svs", -8, rows, 30, rows)
        (tmp_path / "list.csv").write_text(f"slide_id,case_id\n{name},new\n")
        return predict(study / "model", tmp_path / "list.csv", tmp_path / "p", **ENCODING, **options).predictions

    assert answer("large", 60, quick=True).patches.tolist() == [256]
    assert answer("small", 30, quick=True).patches.tolist() == [256 + 512]
    assert answer("small", 30).patches.tolist() == [2700]


def test_a_sample_that_could_not_be_filled_gives_no_answer(study, tmp_path):
    slides = [write(tmp_path / f"{name}.svs", blue, seed=90) for name, blue in [("clear", 8), ("doubtful", 0)]]

    def only_first_sample(job):
        if job.patches.sample == quick_rule.LADDER[0]:
            Worker(job, ignore).run(threading.Event())

    options = {"quick": True, "encoder": [ENCODING["encoder"]], "backend": "eager"}
    paths = [str(slide) for slide in slides]
    run_prediction(study / "model", paths, tmp_path / "p", options, only_first_sample, ignore, "")
    assert pd.read_csv(tmp_path / "p/predictions.csv").case_id.tolist() == ["clear"]
    assert "needs more patches" in (tmp_path / "p/left_out.csv").read_text()

    result = predict(study / "model", slides, tmp_path / "p", quick=True, **ENCODING)
    assert result.predictions.patches.tolist() == [256, 576]
    assert not result.left_out


def test_every_patch_is_used_where_no_rule_holds(study, tmp_path):
    train(study / "out", "size", tmp_path / "number", folds=2, model="linear")
    assert "why_not" in read_trained(tmp_path / "number").models[0].record["quick"]

    slide = write(tmp_path / "a.svs", 8, seed=70)
    result = predict(tmp_path / "number", slide, tmp_path / "p", quick=True, **ENCODING)
    assert result.predictions.patches.tolist() == [576]
    assert "no call to settle" in " ".join(result.warnings)

    result = predict(study / "model", study / "out", tmp_path / "f", quick=True, where="slide_id=s1")
    assert result.predictions.patches.tolist() == [576]
    assert "embedded already" in " ".join(result.warnings)


def test_mpp_serves_only_a_slide_that_states_none(study, tmp_path):
    bare = write(tmp_path / "bare.svs", 8, seed=80, mpp=None)
    stated = write(tmp_path / "stated.svs", 8, seed=80)
    with pytest.raises(WsiFeaturesError, match=r"stated states 0\.5"):
        predict(study / "model", stated, tmp_path / "refused", mpp=0.25, **ENCODING)

    table = predict(study / "model", [bare, stated], tmp_path / "p", mpp=0.5, **ENCODING).predictions
    assert table.patches.tolist() == [576, 576]
    assert table.p_b[0] == pytest.approx(table.p_b[1])

    mixed = predict(study / "model", [bare, stated], tmp_path / "mixed", mpp=0.25, **ENCODING)
    assert mixed.predictions.patches.tolist() == [144, 576]
    assert "keep their own scale" in " ".join(mixed.warnings)


@pytest.mark.slow
def test_each_of_several_grids_is_sampled_and_later_filled(tmp_path):
    for number in range(50):
        write(tmp_path / f"slides/s{number}.svs", 8 if number % 2 else -8, 48, 48, number)
    listed = pd.DataFrame({"slide_id": [f"s{n}" for n in range(50)], "case_id": range(50), "label": list("ab") * 25})
    listed.to_csv(tmp_path / "slides/list.csv", index=False)
    extract("small", csv=tmp_path / "slides/list.csv", out=tmp_path / "out", grid=[f"{SIDE}@0.5", f"{SIDE}@1"])
    train(tmp_path / "out", "label", tmp_path / "model", folds=2, model="linear")
    slide = write(tmp_path / "new.svs", 8, 48, 48, 60)

    quick = predict(tmp_path / "model", slide, tmp_path / "p", quick=True, **ENCODING).predictions
    whole = predict(tmp_path / "model", slide, tmp_path / "p", **ENCODING).predictions

    assert quick.patches.tolist() == [256, 256]
    assert sorted(whole.patches) == sorted(quick.all_patches) == [24 * 24, 48 * 48]
    assert whole.prediction.tolist() == quick.prediction.tolist() == ["b", "b"]
