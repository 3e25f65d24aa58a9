"""Outputs of format version 1, with their inputs, as that version wrote them. They are never regenerated."""

import dataclasses
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.inputs import embed
from tests.support import read_region
from wsi_features import BagDataset, extract, load_features, prompt_file
from wsi_features.cli.main import main
from wsi_features.jobs.job import Job
from wsi_features.jobs.worker import Worker
from wsi_features.store.folder import OutputFolder
from wsi_features.store.identity import digest
from wsi_features.store.recipe import Recipe

ENCODER = "tiny.py:tiny"
SAVED_ROWS = 20  # in the part that the slide `unfinished` has


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "study"))


def test_slides_open():
    slide = load_features("features", "done")
    assert slide.features.shape == (76, 12)
    assert slide.mpp == 2
    assert slide.patch_size_level0 == 32
    assert slide.recipe["format_version"] == 1

    # The encoder gives the mean colour of each quarter of a patch, normalised as for ImageNet.
    pixels = np.asarray(read_region("done.svs", slide.coords[30], 0, 32))[..., :3] / 255
    quarters = pixels.reshape(2, 16, 2, 16, 3).mean((1, 3))
    normalised = (quarters - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    np.testing.assert_allclose(slide.features[30], normalised.transpose(2, 0, 1).ravel(), atol=1e-4)

    dataset = BagDataset("features", label="label")
    assert dataset.slide_ids == ["done"]
    assert dataset[0]["label"] == 1
    assert set(dataset.left_out) == {"empty", "unfinished"}
    np.testing.assert_array_equal(dataset[0]["features"], slide.features)

    assert main(["export", "features", "--format", "clam", "--to", "clam", "--patient-column", "slide_id"]) == 0
    assert main(["report", "features"]) == 0


def test_a_stopped_run_goes_on_from_its_part(capsys):
    assert main(["extract", "--csv", "slides.csv", "--encoder", ENCODER, "--backend", "eager"]) == 0
    remaining = len(load_features("features", "unfinished").coords) - SAVED_ROWS
    assert f"This run: {remaining} patches" in capsys.readouterr().out

    outcomes = extract("slides.csv", encoder=ENCODER)
    assert [outcome.state for outcome in outcomes] == ["done", "empty", "done"]
    assert [outcome.skipped for outcome in outcomes] == [True, False, True]
    assert main(["verify", "features", "--recompute", "76"]) == 0


def test_the_other_inputs_count_as_done():
    for command, encoder, options in (
        ("images", ENCODER, {"root": "images", "out": "image_features"}),
        ("shards", ENCODER, {"src": "tars", "dest": "shard_features"}),
        ("prompts", "bert", {"jsonl": "prompts.jsonl", "out": "prompt_features", "max_length": 8}),
    ):
        outcomes = embed(command, encoder, **options)[0]
        assert [outcome.skipped for outcome in outcomes] == [True]
    assert torch.load(prompt_file("prompt_features", "a photo of a tumour"))["prompt_embeds"].shape == (8, 16)


MISREAD = {"csv": "misread/slides.csv", "out": "misread/features", "encoder": ENCODER, "backend": "eager"}


def test_what_version_1_misread_is_found_by_recomputing_and_redone(capsys):
    assert all(outcome.skipped for outcome in extract(**MISREAD))
    assert main(["verify", "misread/features"]) == 0

    assert main(["verify", "misread/features", "--recompute", "1"]) == 1
    output = capsys.readouterr().out
    assert "3 faults" in output
    assert "colours: It was embedded with the wrong" in output
    assert "bounds: Its patches lie" in output
    assert "glow: The slide has a" in output

    outcomes = {outcome.id: (outcome.state, outcome.skipped) for outcome in extract(**MISREAD)}
    assert outcomes == {
        "bounds": ("done", False),
        "colours": ("done", False),
        "glow": ("failed", False),
        "right": ("done", True),
    }

    extract(**MISREAD | {"out": "fresh"})
    for name in ("bounds", "colours", "right"):
        old = load_features("misread/features", name)
        new = load_features("fresh", name)
        assert new.recipe["patches"]["grid"].pop("rules") > 1  # the old folder keeps the first rules for tissue
        for field in ("features", "coords", "failed_coords", "patch_size_level0", "mpp", "recipe"):
            np.testing.assert_equal(getattr(old, field), getattr(new, field))


@pytest.mark.parametrize("edited", [False, True])
def test_version_1_contours_count_as_edited_only_if_they_are(edited):
    path = Path("features/contours/done.geojson")
    content = json.loads(path.read_text())
    if edited:
        content["features"][0]["geometry"] = {"type": "Polygon", "coordinates": [[[0, 0], [64, 0], [64, 32], [0, 32]]]}
    path.write_text(json.dumps(content))  # newer than the bag, as a copy can leave it

    done = extract("slides.csv", encoder=ENCODER, backend="eager", redo_changed=True)[0]
    if edited:
        assert not done.skipped
        assert done.patches == 2
    else:
        assert done.skipped
        assert done.patches == 76


def test_a_new_recipe_field_that_is_unset_orphans_no_part(monkeypatch):
    newer = dataclasses.make_dataclass("Newer", [("stain", str | None, None)], bases=(Recipe,), frozen=True)
    for module in ("jobs.embedding", "store.folder", "store.feature_files"):
        monkeypatch.setattr(f"wsi_features.{module}.Recipe", newer)

    events = []
    job = Job.from_options(csv="slides.csv", encoders=[ENCODER], backend="eager")
    Worker(job, events.append).run(threading.Event())
    embedded = sum(getattr(event, "embedded", 0) for event in events)
    assert embedded == len(load_features("features", "unfinished").coords) - SAVED_ROWS

    plain = Recipe("e", {}, {}, "", "fp32", {"grid": None})
    assert dataclasses.replace(plain, patches={"grid": None, "new": None}).to_json() == plain.to_json()


def test_an_int8_model_keeps_its_name_when_the_recipe_gains_a_setting(tmp_path):
    patches = {"grid": None, "transparent": "background", "icc": None, "fast_pixels": None, "custom_downsample": None}
    released = digest([{}, {}, "mean", patches])[:8]
    recipe = Recipe("e", {}, {}, "mean", "int8", patches | {"half_size": None})
    assert OutputFolder(tmp_path).encoder("e").quantised(recipe).name == f"int8-{released}.npz"
