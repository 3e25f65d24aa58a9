import io
import json
import re

import anndata
import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
import webdataset
from PIL import Image

import wsi_features
from tests.drawings import qupath
from tests.support import (
    damage_tile,
    extract,
    extract_arguments,
    make_cohort,
    read_region,
    run,
    section,
    tissue,
    write_scn,
    write_slide,
)
from tests.training.cohorts import patients
from tests.vectors.user_methods import USER_METHODS
from wsi_features import aggregate, load_features


@pytest.fixture
def out(tmp_path):
    for name in ("a.1", "b"):
        write_slide(tmp_path / "slides" / f"{name}.svs", section(2048, 1536), downsamples=(1, 4))
    damage_tile(tmp_path / "slides/a.1.svs", 5 * 16 + 6)
    (tmp_path / "a.1.geojson").write_text(qupath({"In/situ": (0, 0, 832, 1536)}))
    extract(slides=tmp_path / "slides", out=tmp_path / "out", patch_size=128, annotations=tmp_path)
    return tmp_path / "out"


def export(out, name, *options):
    result = run("export", out, "--format", name, "--to", out.parent / name, *options)
    assert result.returncode == 0, result.stdout + result.stderr
    return out.parent / name


def bounds_of_each(geojson):
    return shapely.bounds(shapely.get_parts(shapely.from_geojson(geojson)))


def test_parquet_and_anndata(out):
    stored = load_features(out, "a.1")
    path = export(out, "parquet") / "a.1.parquet"
    table = pd.read_parquet(path)
    np.testing.assert_array_equal(np.stack(table.features), stored.features)
    np.testing.assert_array_equal(table[["x", "y"]], stored.coords)
    np.testing.assert_array_equal(table["share_In/situ"], stored.class_shares["In/situ"])
    assert set(table.slide_id) == {"a.1"}

    written = path.stat().st_mtime_ns
    path.with_name("b.parquet").write_bytes(b"")
    assert len(pd.read_parquet(export(out, "parquet") / "b.parquet")) == 32
    assert path.stat().st_mtime_ns == written

    table = anndata.read_h5ad(export(out, "anndata") / "a.1.h5ad")
    np.testing.assert_array_equal(table.X, stored.features)
    np.testing.assert_array_equal(table.obsm["spatial"], stored.coords + 64)  # the centres
    np.testing.assert_array_equal(table.obs.sharpness, stored.sharpness)
    tiles = (out.parent / "anndata/tiles/a.1.geojson").read_text()
    np.testing.assert_array_equal(bounds_of_each(tiles)[:, :2], stored.coords)
    assert table.uns["spatialdata_attrs"]["instance_key"] == "tile_id"
    assert "share_In\N{FULLWIDTH SOLIDUS}situ" in table.obs


def test_each_scene_gets_a_file_of_its_own_for_qupath(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        for side in (512, 256):
            tiff.write(tissue(side, side), tile=(128, 128), metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
    extract(csv=tmp_path / "a.ome.tif", out=tmp_path / "out", patch_size=128)
    to = export(tmp_path / "out", "qupath")
    bounds = [shapely.from_geojson((to / name).read_text()).bounds for name in ("a.geojson", "scene_2/a.geojson")]
    assert bounds == [(0, 0, 512, 512), (0, 0, 256, 256)]


def test_qupath(out, tmp_path):
    (tmp_path / "own.py").write_text(USER_METHODS)
    aggregate(out, f"{tmp_path}/own.py:leftmost")
    stored = load_features(out, "a.1")
    text = (export(out, "qupath") / "a.1.geojson").read_text()
    np.testing.assert_array_equal(bounds_of_each(text), np.hstack([stored.coords, stored.coords + 128]))

    table = pd.DataFrame(tile["properties"]["measurements"] for tile in json.loads(text)["features"])
    assert table.attention_leftmost.tolist() == list(range(31))  # of 32 patches, one is damaged
    assert table.cluster.between(1, 8).all()
    np.testing.assert_allclose(table["share_In/situ"], stored.class_shares["In/situ"])


def test_qupath_gets_a_linear_models_evidence(tmp_path):
    labels = np.arange(16) % 2
    out = patients(tmp_path / "out", 16, 3 * labels, y=labels)
    wsi_features.train(out, "y", tmp_path / "model", model="linear", folds=2)
    answers = wsi_features.predict(tmp_path / "model", out, tmp_path / "answers").predictions

    to = export(out, "qupath", "--model", tmp_path / "answers")

    means = []
    for slide_id in answers.slides:
        tiles = json.loads((to / f"{slide_id}.geojson").read_text())["features"]
        means.append(np.mean([tile["properties"]["measurements"]["evidence_answers:1"] for tile in tiles]))
    # Not exactly, since the folds' probabilities are averaged, and not their logits.
    assert np.corrcoef(means, np.log(answers.p_1 / answers.p_0))[0, 1] > 0.95


def test_qupath_names_each_labels_model_that_has_no_values_for_the_patches(tmp_path):
    numbers = np.arange(16)
    out = patients(tmp_path / "out", 16, y=numbers % 2, z=numbers // 8)
    wsi_features.train(out, ["y", "z"], tmp_path / "models", model="linear", folds=2)
    wsi_features.predict(tmp_path / "models/y", out, tmp_path / "answers")
    models = ["--model", tmp_path / "models", "--model", tmp_path / "answers"]

    result = run("export", out, "--format", "qupath", "--to", tmp_path / "qupath", *models)

    warned = re.findall(r"(\d+) slide.*without the values of (\w+)", result.stderr)
    assert warned == [("16", "y"), ("16", "z")]


def test_qupaths_patches_count_from_the_scan(tmp_path):
    slide = write_scn(tmp_path / "a.scn", tissue(512, 512), (1024, 2048))
    extract(csv=slide, out=tmp_path / "out")
    text = (export(tmp_path / "out", "qupath") / "a.geojson").read_text()
    assert shapely.from_geojson(text).bounds == (0, 0, 512, 512)

    slide.unlink()
    result = run("export", tmp_path / "out", "--format", "qupath", "--to", tmp_path / "e")
    assert "where QuPath counts from" in result.stdout


def test_pictures_as_files_and_as_shards(out, tmp_path):
    stored = load_features(out, "a.1")
    slide = tmp_path / "slides/a.1.svs"
    files = {path.stem: Image.open(path) for path in (export(out, "patches") / "a.1").iterdir()}
    assert set(files) == {f"{x}_{y}" for x, y in stored.coords}
    np.testing.assert_array_equal(files["640_768"], read_region(slide, (640, 768), 0, 128).convert("RGB"))

    run("export", out, "--format", "patches", "--shards", "--to", tmp_path / "shards")
    samples = list(webdataset.WebDataset(str(tmp_path / "shards/a.1.tar"), shardshuffle=False))
    assert len(samples) == 31
    for sample in samples:
        place = json.loads(sample["json"])
        picture = Image.open(io.BytesIO(sample["png"]))
        np.testing.assert_array_equal(picture, files[f"{place['x']}_{place['y']}"])

    run("tile", tmp_path / "slides/b.svs", "--out", tmp_path / "tiled" / "out")
    pictures = export(tmp_path / "tiled/out", "patches", "--image-format", "jpg")
    assert len(list(pictures.glob("b/*.jpg"))) == 8


def test_a_notebook_gets_pictures_heatmaps_and_tables(out, tmp_path):
    stored = load_features(out, "a.1")
    expected = read_region(tmp_path / "slides/a.1.svs", stored.coords[-1], 0, 128).convert("RGB")
    np.testing.assert_array_equal(stored.picture(-1), expected)

    xs = stored.coords[:, 0]
    picture = stored.heatmap(np.where(xs == 640, np.nan, xs), opacity=1)  # at half the slide's size
    assert picture.getpixel((570 // 2, 280)) == (68, 1, 84)  # viridis begins with violet
    assert picture.getpixel((1470 // 2, 280)) == (253, 231, 37)  # and ends with yellow
    assert len(set(picture.getpixel((350, 280)))) == 1  # the slide, in grey
    with pytest.raises(wsi_features.WsiFeaturesError, match="2 values for 31 patches"):
        stored.heatmap([1, 2])

    outcomes = aggregate(out)
    assert re.search(r"id +encoder +state +patches\n *a.1 +means/mean +done +31", repr(outcomes))
    assert "<table" in outcomes._repr_html_()


def test_extract_takes_a_table_some_paths_or_one_slide(out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame({"path": ["slides/b.svs"], "label": ["Zürich, 1"]}, pd.Index(["007"], name="slide_id"))
    ways = [
        ({"csv": table}, ["007"]),
        ({"csv": sorted(tmp_path.glob("slides/*"))}, ["a.1", "b"]),
        ({"slides": "slides/b.svs"}, ["b"]),
    ]
    for number, (options, slide_ids) in enumerate(ways):
        outcomes = extract(**options, out=f"out{number}", patch_size=128)
        assert {name: outcome.state for name, outcome in outcomes.items()} == dict.fromkeys(slide_ids, "done")
    assert wsi_features.BagDataset("out0", label="label").classes == ["Zürich, 1"]

    arguments = extract_arguments({"out": "each", "patch_size": 128})
    for name in ("a.1", "b"):  # as a workflow manager would
        assert run("extract", f"slides/{name}.svs", *arguments).returncode == 0
    assert "2 done" in run("status", "each").stdout


def test_a_run_is_recorded_once_and_only_if_it_did_something(tmp_path):
    cohort = make_cohort(tmp_path, [200] * 6)
    assert run("extract", *extract_arguments(cohort, workers=2)).returncode == 0
    assert run("extract", *extract_arguments(cohort)).returncode == 0

    (record_path,) = cohort["out"].glob("means/runs/*")
    record = json.loads(record_path.read_text())
    assert record["command"].endswith("--workers 2")
    assert record["libraries"]["numpy"] == np.__version__
    assert record["wsi_features"] == wsi_features.__version__
    assert "CPU" in record["device"].upper()

    for path in tmp_path.glob("*.svs"):
        path.unlink()
    output = run("verify", cohort["out"]).stdout
    assert output.count("Its slide is not there") == 1
    assert "s0, s1, s2, s3, s4, s5" in output
