"""Maps, their areas, and choosing patches by them."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import shapely
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import wsi_features
from tests.drawings import qupath
from tests.inputs import tiny_clip
from tests.maps.drawn_slides import DRAWN, tumour_width, write_study
from tests.support import extract, forge_features, hub_file, run, tissue, write_slide
from wsi_features import BagDataset, WsiFeaturesError, aggregate, load_features, load_vectors, predict, train
from wsi_features.cli.main import main
from wsi_features.features.maps.areas import exclusive_shares
from wsi_features.features.maps.patch_map import read_map

COUNT = 10


def make_map(out, name, *options):
    result = run("map", out, "--name", name, *options)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("maps")
    extract(**write_study(folder, range(COUNT)), annotations=folder / "drawn", out=folder / "out")
    return folder, make_map(folder / "out", "kind", "--learn")


@pytest.fixture
def out(learned, tmp_path):
    return shutil.copytree(learned[0] / "out", tmp_path / "out")


def test_a_learned_map_measures_drawn_and_undrawn_slides_of_two_scanners(learned):
    folder, said = learned
    assert "undrawn tissue is learned as Background" in said
    assert "did not see" in said

    areas = pd.read_csv(folder / "out/means/maps/kind/areas.csv").set_index(["class", "slide_id"]).loc["Tumor"]
    widths = np.array([tumour_width(number) for number in range(COUNT)])
    assert areas.patches.tolist() == (widths // 64).tolist()
    np.testing.assert_allclose(areas.mm2, widths * 256 * 0.5**2 / 1e6, rtol=0.03)
    np.testing.assert_allclose(areas.share, widths / 768, rtol=0.03)
    assert Image.open(folder / "out/means/maps/kind/typical.png").height > 300
    assert b"s0" not in (folder / "out/means/maps/kind/map.safetensors").read_bytes()[:2000]


def test_a_drawn_slide_is_scored_without_its_patients_drawing(learned, tmp_path):
    options = write_study(tmp_path, range(4))
    scores = []
    for box in ((128, 128, 256, 384), (512, 128, 896, 384)):
        (tmp_path / "drawn/s0.geojson").write_text(qupath({"Tumor": box}))
        extract(**options, annotations=tmp_path / "drawn", out=tmp_path / "out")
        make_map(tmp_path / "out", "kind", "--learn")
        scores.append([load_features(tmp_path / "out", name).maps["kind"]["Tumor"] for name in ("s0", "s1")])

    (s0_before, s1_before), (s0_after, s1_after) = scores
    np.testing.assert_allclose(s0_before, s0_after, atol=1e-6)
    assert not np.allclose(s1_before, s1_after, atol=1e-2)


@pytest.mark.parametrize(("name", "count"), [("tumor", DRAWN), ("kind:Tumor", COUNT)])
def test_inside_chooses_among_stored_patches(out, name, count):
    bags = BagDataset(out, inside=name)
    whole = load_features(out, "s1")
    is_tumour = whole.coords[:, 0] < 2 * (128 + tumour_width(1))  # s1 is scanned twice as finely
    assert len(bags) == count
    assert len(bags.left_out) == COUNT - count
    np.testing.assert_array_equal(bags[1]["features"], whole.features[is_tumour])
    np.testing.assert_array_equal(load_features(out, "s1", outside=name).coords, whole.coords[~is_tumour])

    aggregate(out, "mean", inside=name)
    aggregate(out, "mean")
    vectors = [load_vectors(out, "mean", **choice).loc["s1"] for choice in ({"inside": name}, {})]
    np.testing.assert_allclose(vectors, [whole.features[is_tumour].mean(0), whole.features.mean(0)], atol=1e-5)
    assert run("verify", out).returncode == 0

    assert run("export", out, "--format", "parquet", "--to", out.parent / "e", "--inside", name).returncode < 2
    table = pd.read_parquet(out.parent / "e/s1.parquet")
    assert set(table.map_kind) == {"Tumor"}
    assert len(table) == is_tumour.sum()
    assert table["map_kind:Tumor"].min() > 0.5

    with pytest.raises(WsiFeaturesError, match="There are: Tumor, kind:Background, kind:Tumor"):
        BagDataset(out, inside="stroma")


def test_a_model_carries_its_maps_to_an_undrawn_slide(out, tmp_path):
    options = {"inside": "kind:Background", "covariate": "kind:Tumor", "model": "linear", "folds": 2}
    result = train(out, "label", tmp_path / "model", **options)
    assert result.metrics.query("model == 'clinical' and metric == 'auroc'").value.item() == 1

    write_study(tmp_path / "new", [21])
    encoder = json.loads((out / "means/origin.json").read_text())["encoder"]
    model = tmp_path / "model/model.safetensors"
    result = predict(model, tmp_path / "new/s21.svs", tmp_path / "answer", encoder=encoder, backend="eager")
    assert result.predictions.query("model == 'clinical'").prediction.item() == "b"


def test_losing_one_class_to_inside_is_refused(learned, tmp_path):
    options = write_study(tmp_path, range(16))
    for path in tmp_path.glob("drawn/*"):
        path.unlink()
    for number in [1, 3, *range(0, 16, 2)]:
        (tmp_path / f"drawn/s{number}.geojson").write_text(qupath({"Tumor": (0, 0, 900, 900)}))
    extract(**options, annotations=tmp_path / "drawn", out=tmp_path / "out")

    with pytest.raises(WsiFeaturesError, match="6 of 8 patients of the class b are left out"):
        train(tmp_path / "out", "label", tmp_path / "model", inside="Tumor", model="linear", folds=2)
    reasons = {outcome.id: outcome.reason for outcome in aggregate(tmp_path / "out", inside="Tumor")}
    assert reasons["s5"] == "It has no patch inside Tumor."


def test_outlines_can_be_learned_from_again(out, learned, tmp_path):
    assert run("export", out, "--format", "qupath", "--to", tmp_path / "e").returncode == 0
    outlines = tmp_path / "e/outlines/kind"
    shapes = shapely.get_parts(shapely.from_geojson((outlines / "s8.geojson").read_text()))
    assert [shape.bounds for shape in shapes] == [(256, 128, 896, 384), (128, 128, 256, 384)]

    extract(csv=learned[0] / "list.csv", annotations=outlines, out=out)
    assert "Undrawn tissue is not learned from" in make_map(out, "kind", "--learn")

    assert run("forget", out, "p8").returncode == 0
    assert not any("s8" in (out / "means/maps/kind" / name).read_text() for name in ("areas.csv", "held_out.json"))


def test_a_map_that_was_learned_from_a_forgotten_patient_is_not_used(out):
    path = out / "means/maps/kind/map.safetensors"
    digests = read_map(path, "kind").about["drawn"]

    assert main(["forget", str(out), "p0"]) == 0
    assert digests
    assert not any(digest.encode() in path.read_bytes() for digest in digests)
    with pytest.raises(WsiFeaturesError, match="has been withdrawn"):
        BagDataset(out, inside="kind:Tumor")
    assert not load_features(out, "s1").maps
    assert main(["map", str(out), "--name=kind"]) == 2
    assert main(["map", str(out), "--name=copy", f"--from={path}"]) == 2

    assert main(["map", str(out), "--name=kind", "--learn"]) == 0
    assert "kind" in load_features(out, "s1").maps


def test_a_map_keeps_its_protection_through_a_failed_overwrite_and_a_journey(out, tmp_path, monkeypatch):
    def fail(*_):
        raise WsiFeaturesError("The disk is full.", "Free some space.")

    folder = out / "means/maps/kind"
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with monkeypatch.context() as patched:
        patched.setattr("wsi_features.maps.making.typical_patches", fail)
        assert main(["map", str(out), "--name", "kind", "--clusters", "2", "--overwrite"]) == 2
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before

    scores = load_features(out, "s1").maps["kind"]["Tumor"]
    sent = shutil.copy(folder / "map.safetensors", tmp_path)
    shutil.rmtree(folder)
    assert main(["map", str(out), "--name", "back", "--from", str(sent)]) == 0
    np.testing.assert_array_equal(load_features(out, "s1").maps["back"]["Tumor"], scores)
    assert json.loads((folder.with_name("back") / "held_out.json").read_text()) == json.loads(before["held_out.json"])


def test_clusters_stay_put_get_names_and_travel(tmp_path):
    def features(numbers):
        """Draw slides with 12, 12 and 6 patches of three clusters."""
        slides = np.random.default_rng(numbers[0]).standard_normal((len(numbers), 30, 8))
        centres = 20 * np.eye(8)[np.arange(30) % 5 // 2]
        return {f"s{number}": noise + centres for number, noise in zip(numbers, slides, strict=True)}

    out = tmp_path / "out"
    forge_features(out, "resnet18", features([0, 1]))
    make_map(out, "c", "--clusters", 3)
    before = load_features(out, "s0").maps["c"]

    forge_features(out, "resnet18", features([2, 3, 4]))
    make_map(out, "c", "--clusters", 3, "--rename", "3=rare")
    np.testing.assert_array_equal(load_features(out, "s0").maps["c"]["rare"], before["3"])
    assert pd.read_csv(out / "resnet18/maps/c/areas.csv").patches.tolist() == [12, 12, 6] * 5
    assert "another map called c" in run("map", out, "--name", "c", "--clusters", 2).stderr

    saved = out / "resnet18/maps/c/map.safetensors"
    for name, grid, status in (("same", {}, 0), ("coarser", {"mpp": 1}, 2)):
        forge_features(tmp_path / name, "resnet18", features([9]), **grid)
        assert run("map", tmp_path / name, "--name", "d", "--from", saved).returncode == status
    assert load_features(tmp_path / "same", "s9").maps["d"]["rare"].round().tolist() == [0, 0, 0, 0, 1] * 6
    assert "plip, quiltnet_b32" in run("map", out, "--name", "t", "--text", "a", "--text", "b").stderr


@pytest.mark.parametrize("name", ["clip", pytest.param("google/siglip-base-patch16-224", marks=pytest.mark.slow)])
def test_text_gives_the_models_own_probabilities(tmp_path, name):
    if name == "clip":
        place = tiny_clip(tmp_path / "clip")
    else:
        place = name
        hub_file(name)  # it skips the test if the model cannot be had
    write_slide(tmp_path / "a.svs", tissue(448, 224), compression=None)
    wsi_features.extract(
        tmp_path / "a.svs", out=tmp_path / "out", encoder=f"hf:{place}", backend="eager", patch_size=224
    )
    texts = ["tumour", "pink stroma"]
    make_map(tmp_path / "out", "t", *(f"--text={text}" for text in texts))
    slide = load_features(tmp_path / "out", "a")

    model = transformers.AutoModel.from_pretrained(place)
    processor = transformers.AutoImageProcessor.from_pretrained(place)
    images = processor([slide.picture(0), slide.picture(1)], return_tensors="pt")
    length = model.config.text_config.max_position_embeddings
    tokenizer = transformers.AutoTokenizer.from_pretrained(place)
    tokens = tokenizer(texts, padding="max_length", max_length=length, return_tensors="pt")
    with torch.no_grad():
        wanted = model(**images, **tokens).logits_per_image.softmax(1)
    np.testing.assert_allclose(np.column_stack(list(slide.maps["t"].values())), wanted, atol=5e-3)


@given(st.sets(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1), st.sampled_from([64, 32, 48, 8]))
def test_overlapping_patches_add_up_to_their_union(cells, step):
    coords = np.array(sorted(cells)) * step + 7
    union = shapely.union_all(shapely.box(*coords.T, *(coords + 64).T))
    assert exclusive_shares(coords, 64).sum() * 64**2 == pytest.approx(union.area)
