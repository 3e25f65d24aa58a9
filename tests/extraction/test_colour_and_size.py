import json

import numpy as np
import pytest
import torchstain

from tests.support import DATA, extract, glass, make_cohort, needs_data, read_region, run, write_bag, write_slide
from wsi_features import BagDataset, WsiFeaturesError, load_features
from wsi_features.slides.stain import LAB_TARGET


def as_torchstain(method, pixels):
    if method == "macenko":
        return torchstain.normalizers.MacenkoNormalizer(backend="numpy").normalize(pixels, stains=False)[0]
    normaliser = torchstain.normalizers.ReinhardNormalizer(backend="numpy")
    # It keeps L in 0 to 100, and a and b around 0, as CIELAB does.
    normaliser.target_means, normaliser.target_stds = LAB_TARGET
    return normaliser.normalize(pixels)


@needs_data
@pytest.mark.parametrize("method", ["macenko", "reinhard"])
@pytest.mark.parametrize(("name", "corner"), [("tcga-cr-7395-01a-01-ts1", 1024), ("CMU-1-Small-Region", 1024)])
def test_stains_agree_with_torchstain_on_all_patches_together(tmp_path, method, name, corner):
    path = DATA / "slides" / f"{name}.svs"
    coords = [(corner + x, corner + y) for y in (0, 128) for x in (0, 128, 256)]
    write_bag(tmp_path / "bags" / f"{name}.h5", coords, 128)
    (tmp_path / "list.csv").write_text(f"path\n{path}\n")
    options = {"csv": tmp_path / "list.csv", "bags": tmp_path / "bags", "out": tmp_path / "out"}

    extract("pixels", **options, stain=method)
    slide = load_features(tmp_path / "out", name)
    original = np.concatenate([read_region(path, xy, 0, 128).convert("RGB") for xy in coords])
    ours = slide.features.reshape(original.shape)
    assert np.abs(ours - original).mean() > 3
    assert np.abs(ours - as_torchstain(method, original)).max() <= 2
    assert slide.recipe["patches"]["stain"] == method

    assert run("verify", tmp_path / "out", "--recompute", 3).returncode == 0
    with pytest.raises(WsiFeaturesError, match=f"stain was {method}"):
        extract("pixels", **options)


@pytest.mark.parametrize("method", ["macenko", "reinhard"])
def test_a_slide_without_stain_fails_alone(tmp_path, method):
    cohort = make_cohort(tmp_path, [400, 400])
    write_slide(tmp_path / "s1.svs", glass(400, 400))
    outcomes = extract(**cohort, stain=method)
    assert outcomes["s0"].state == "done"
    assert "cannot be fitted" in outcomes["s1"].reason


def test_without_pt_files_everything_works_and_a_plain_run_adds_them(tmp_path):
    cohort = make_cohort(tmp_path, [400])
    out = cohort["out"]
    assert extract(**cohort, no_pt=True)["s0"].state == "done"
    assert extract(**cohort, no_pt=True)["s0"].skipped

    assert json.loads(run("status", out, "--json").stdout)[0]["state"] == "done"
    assert run("verify", out).returncode == 0
    assert run("export", out, "--format", "clam", "--to", tmp_path / "e").returncode == 0
    np.testing.assert_array_equal(BagDataset(out)[0]["features"], load_features(out, "s0").features)
    assert not list(out.rglob("*.pt"))

    assert extract(**cohort)["s0"].skipped
    assert (out / "means/pt_files/s0.pt").exists()
