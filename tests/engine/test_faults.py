"""A bad input costs only itself, and a broken model only its own worker."""

import json

import pytest
from PIL import Image

from tests.inputs import embed, encoded, write_files
from tests.support import as_arguments, assert_clean_result, extract, extract_arguments, make_cohort, model, run, tissue
from wsi_features import WsiFeaturesError

CUBLAS = "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`"


@pytest.fixture
def pictures(tmp_path):
    def with_one(colour):
        files = {f"{number:02}.png": encoded(tissue(20, 20, number)) for number in range(12)}
        return write_files(tmp_path / "in", files | {"05.png": encoded(Image.new("RGB", (9, 9), colour))})

    return with_one


@pytest.mark.parametrize(
    ("encoder", "colour", "words"), [("nan_for_dark", "black", "NaN"), ("touchy", "lime", "green")]
)
def test_an_image_that_the_model_cannot_take_is_the_only_loss(tmp_path, pictures, encoder, colour, words):
    (outcome,), _ = embed("images", model(encoder), root=pictures(colour), out=tmp_path)
    ((name, reason),) = outcome.losses
    assert name == "05.png"
    assert words in reason
    assert outcome.embedded == 11


def test_an_image_that_crashes_the_worker_is_the_only_loss(tmp_path, pictures):
    options = {"root": pictures("red"), "out": tmp_path, "encoder": model("touchy"), "backend": "eager"}
    result = run("images", *as_arguments(options))
    assert result.returncode == 1
    assert "05.png: The worker crashed (Aborted) on it" in result.stdout
    assert len(list(tmp_path.glob("touchy/*.pt"))) == 11


@pytest.mark.parametrize("fault", [CUBLAS, "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", "no kernel today", "nan"])
def test_a_broken_model_stops_the_run_and_blames_no_slide(cohort, tmp_path, monkeypatch, fault):
    monkeypatch.setenv("TEST_FAULT", fault)
    monkeypatch.setenv("TEST_FAULT_MARK", str(tmp_path / "mark"))
    with pytest.raises(WsiFeaturesError, match="No input is to blame"):
        extract("sick", **cohort, batch_size=4)
    assert not list(cohort["out"].glob("sick/outcomes/*"))


def test_the_healthy_worker_finishes_the_sick_ones_slides(tmp_path):
    cohort = make_cohort(tmp_path, [400] * 6)
    environment = {"TEST_FAULT": CUBLAS, "TEST_FAULT_MARK": str(tmp_path / "mark"), "TEST_ROW_SECONDS": "0.005"}
    result = run("extract", *extract_arguments(cohort, "sick", workers=2), env=environment)
    assert result.returncode == 0, result.stderr
    assert "has stopped, and the others go on" in result.stderr, result.stderr
    assert_clean_result(cohort, "sick")


@pytest.mark.parametrize(("by_model", "state"), [(True, "done"), (False, "failed")])
def test_another_workers_failure_stands_unless_it_was_in_the_model(cohort, monkeypatch, by_model, state):
    from wsi_features.store.claims import Claims

    take = Claims.take
    note = {"id": "s1", "encoder": "means", "state": "failed", "by_model": by_model}

    def after_another_worker(claims, unit_id):
        if unit_id == "s1":
            write_files(cohort["out"], {"means/outcomes/s1.json": json.dumps(note).encode()})
        return take(claims, unit_id)

    monkeypatch.setattr(Claims, "take", after_another_worker)
    assert extract(**cohort)["s1"].state == state
