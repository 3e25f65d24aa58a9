"""TITAN, PRISM and GigaPath, against what their authors' code gave for weights that can be made again."""

import json
import math
import runpy

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.support import DATA, forge_features, needs_data, relative_distance, run, section, write_slide
from wsi_features import aggregate, load_vectors
from wsi_features.encoders.slide.methods import methods
from wsi_features.encoders.slide.networks import gigapath, titan
from wsi_features.encoders.slide.whole_bag import large_model

REFERENCES = DATA / "slide_encoders"


class Rows:
    def __init__(self, values, coords, side):
        self.values = values
        self.coords = np.array(coords)
        self.side = side

    def blocks(self):
        yield self.values


def checkpoint(name, folder):
    """Write the checkpoint as it is published. Return its path, the cases, and the maker of a case's features."""
    recipe = runpy.run_path(REFERENCES / "weights.py")
    reference = json.loads((REFERENCES / f"{name}.json").read_text())
    state = {key: torch.from_numpy(values) for key, values in recipe["state"](reference).items()}
    if name == "gigapath":
        path = folder / "slide_encoder.pth"
        torch.save({"model": state}, path)
    else:
        path = folder / "model.safetensors"
        save_file(state | {"text_encoder.weight": torch.zeros(1)}, path)
    return path, reference["cases"], recipe["features"]


@needs_data
@pytest.mark.parametrize(("name", "tolerance"), [("titan", 1e-5), ("prism", 5e-5), ("gigapath", 1e-5)])
def test_the_networks_give_their_authors_answers(tmp_path, monkeypatch, name, tolerance):
    monkeypatch.setattr(titan, "_DISTANCES_AT_ONCE", 100_000)  # so that the large bag takes several blocks
    path, cases, features = checkpoint(name, tmp_path)
    model = large_model(methods()[name][0], [path], cases[0]["width"], "cpu")
    if name == "prism":  # each call of it takes seconds
        cases = cases[1:2]
    for case in cases:
        vector = model([Rows(features(case), case["coords"], case["side"])]).vector
        assert relative_distance(vector[None], np.array([case["expected"]])) < tolerance, case["name"]


def test_dilated_attention_equals_one_masked_softmax_over_several_segments(monkeypatch):
    branches = ((8, 1), (13, 2), (22, 4), (100, 16))
    monkeypatch.setattr(gigapath, "_BRANCHES", branches)
    queries, keys, values = torch.randn(3, 16, 47, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

    padding = torch.zeros(20, 4)  # it follows the 47 tokens
    expected = torch.zeros_like(values)
    for head, token in np.ndindex(16, 47):
        seen = []
        for longest, dilation in branches:
            length = min(longest, 47)
            offset = head * dilation // 16
            if token % length % dilation == offset:
                segment_start = token - token % length
                padded_length = dilation * math.ceil(length / dilation)
                for place in range(offset, padded_length, dilation):
                    seen.append(segment_start + place if place < length else 47)
        seen_keys = torch.cat([keys[head], padding])[seen]
        seen_values = torch.cat([values[head], padding])[seen]
        expected[head, token] = (seen_keys @ queries[head, token] / 2).softmax(0) @ seen_values

    torch.testing.assert_close(gigapath._dilated_attention(queries, keys, values), expected)


@needs_data
def test_titan_takes_a_patients_slides_side_by_side_and_a_sample(tmp_path):
    path, _, _ = checkpoint("titan", tmp_path)
    out = tmp_path / "out"
    rows = np.random.default_rng(0).standard_normal((5, 768)).astype(np.float16)
    forge_features(out, "conch_v15", {"a": rows[:3], "b": rows[3:]}, {"case_id": "pp"}, {"a": 0.25}, "float16")

    aggregate(out, "titan", by="case_id", weights=tmp_path)
    side_by_side = Rows(rows, [[0, 0], [1, 0], [0, 1], [3, 0], [4, 0]], 1)
    wanted = large_model(methods()["titan"][0], [path], 768, "cpu")([side_by_side]).vector
    np.testing.assert_allclose(load_vectors(out).loc["p"], wanted, atol=1e-5)

    outcomes = aggregate(out, "titan", weights=path, max_patches=1)
    assert [outcome.state for outcome in outcomes] == ["done"] * 2
    assert json.loads((out / "conch_v15/vectors/titan/method.json").read_text())["max_patches"] == 1


def test_a_checkpoint_that_does_not_fit_is_refused_before_any_feature_is_made(tmp_path):
    write_slide(tmp_path / "slides/a.svs", section())
    save_file({"vision_encoder.cls_token": torch.zeros(1, 1, 768)}, tmp_path / "model.safetensors")
    arguments = ["--slides", tmp_path / "slides", "--out", tmp_path / "out", "--weights", f"slide={tmp_path}"]
    result = run("extract", *arguments, "--slide-encoder", "titan")
    assert result.returncode == 2
    assert "does not fit the slide encoder titan" in result.stderr
    assert not (tmp_path / "out").exists()
