"""TITAN, PRISM and GigaPath, against what their authors' code gave for weights that can be made again."""

import json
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
        self.values, self.coords, self.side = values, np.array(coords), side

    def blocks(self):
        yield self.values


def checkpoint(name, folder):
    """Write the checkpoint as it is published, and return it with the reference."""
    recipe, reference = runpy.run_path(REFERENCES / "weights.py"), json.loads((REFERENCES / f"{name}.json").read_text())
    state = {key: torch.from_numpy(values) for key, values in recipe["state"](reference).items()}
    if name == "gigapath":
        torch.save({"model": state}, path := folder / "slide_encoder.pth")
    else:
        save_file(state | {"text_encoder.weight": torch.zeros(1)}, path := folder / "model.safetensors")
    return path, reference["cases"], recipe["features"]


@needs_data
@pytest.mark.parametrize(("name", "tolerance"), [("titan", 1e-5), ("prism", 5e-5), ("gigapath", 1e-5)])
def test_the_networks_give_their_authors_answers(tmp_path, monkeypatch, name, tolerance):
    monkeypatch.setattr(titan, "_DISTANCES_AT_ONCE", 100_000)  # so that the large bag takes several blocks
    path, cases, features = checkpoint(name, tmp_path)
    model = large_model(methods()[name][0], [path], cases[0]["width"], "cpu")
    for case in cases[1:2] if name == "prism" else cases:  # each call of PRISM takes seconds
        vector = model([Rows(features(case), case["coords"], case["side"])]).vector
        assert relative_distance(vector[None], np.array([case["expected"]])) < tolerance, case["name"]


def test_dilated_attention_equals_one_masked_softmax_over_several_segments(monkeypatch):
    monkeypatch.setattr(gigapath, "_BRANCHES", branches := ((8, 1), (13, 2), (22, 4), (100, 16)))
    queries, keys, values = torch.randn(3, 16, 47, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    wanted = torch.zeros_like(values)
    for head, token in np.ndindex(16, 47):
        seen = []
        for longest, dilation in branches:
            length, offset = min(longest, 47), head * dilation // 16
            if token % length % dilation == offset:
                places = range(offset, dilation * -(-length // dilation), dilation)
                seen += [token - token % length + place if place < length else 47 for place in places]
        own_keys, own_values = (torch.cat([part[head], torch.zeros(20, 4)])[seen] for part in (keys, values))
        wanted[head, token] = (own_keys @ queries[head, token] / 2).softmax(0) @ own_values
    torch.testing.assert_close(gigapath._dilated_attention(queries, keys, values), wanted)


@needs_data
def test_titan_takes_a_patients_slides_side_by_side_and_a_sample(tmp_path):
    path, out = checkpoint("titan", tmp_path)[0], tmp_path / "out"
    rows = np.random.default_rng(0).standard_normal((5, 768)).astype(np.float16)
    forge_features(out, "conch_v15", {"a": rows[:3], "b": rows[3:]}, {"case_id": "pp"}, {"a": 0.25}, "float16")
    aggregate(out, "titan", by="case_id", weights=tmp_path)
    side_by_side = Rows(rows, [[0, 0], [1, 0], [0, 1], [3, 0], [4, 0]], 1)
    wanted = large_model(methods()["titan"][0], [path], 768, "cpu")([side_by_side]).vector
    np.testing.assert_allclose(load_vectors(out).loc["p"], wanted, atol=1e-5)
    outcomes = aggregate(out, "titan", weights=path, max_patches=1)
    assert [item.state for item in outcomes] == ["done"] * 2
    assert json.loads((out / "conch_v15/vectors/titan/method.json").read_text())["max_patches"] == 1


def test_a_checkpoint_that_does_not_fit_is_refused_before_any_feature_is_made(tmp_path):
    write_slide(tmp_path / "slides/a.svs", section())
    save_file({"vision_encoder.cls_token": torch.zeros(1, 1, 768)}, tmp_path / "model.safetensors")
    arguments = ["--slides", tmp_path / "slides", "--out", tmp_path / "out", "--weights", f"slide={tmp_path}"]
    result = run("extract", *arguments, "--slide-encoder", "titan")
    assert result.returncode == 2 and "does not fit the slide encoder titan" in result.stderr
    assert not (tmp_path / "out").exists()
