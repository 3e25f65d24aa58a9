"""Folders of features that other tools made, as they really are."""

import json
import shutil

import numpy as np
import pytest
import torch

from tests.features.foreign_files import FEATURES, corners, write_cohort, write_h5, write_pt
from tests.support import DATA, needs_data, read_region
from wsi_features import BagDataset, WsiFeaturesError, aggregate, load_features, load_vectors, similar_patches, train
from wsi_features.cli.main import main


def clam(root, name, rows):
    write_h5(root / f"h5_files/{name}.h5", features=rows.astype(np.float32), coords=corners(rows).astype(np.int32))
    write_pt(root / f"pt_files/{name}.pt", torch.tensor(rows).float())


def trident(root, name, rows, encoder="uni_v2", size=256):
    grid = {"patch_size": size, "patch_size_level0": 512.0, "level0_magnification": 40}
    attributes = {"coords": grid | {"target_magnification": size * 40 / 512}, "features": {"encoder": encoder}}
    folder = root / "20x_256px_0px_overlap"
    write_h5(folder / f"features_{encoder}/{name}.h5", attributes, features=rows, coords=corners(rows))
    write_h5(folder / f"patches/{name}_patches.h5", {"coords": grid}, coords=corners(rows))


def stamp(root, name, rows):
    stated = {"extractor": "uni2", "unit": "um", "tile_size_um": 256.0, "tile_size_px": 512}
    microns = corners(rows) / np.float32(2)
    write_h5(root / f"uni2-0a1b2c3d/{name}-uuid/{name}.h5", {"/": stated}, feats=rows, coords=microns)


def subtype_of(name):
    return "LUAD" if name < "s4" else "LUSC"


def split_by_subtype(root, name, rows):
    clam(root / subtype_of(name), name, rows)


def pt_beside_bags(root, name, rows):
    write_pt(root / f"pt_files/{name}.pt", torch.tensor(rows)[None])
    write_h5(root / f"patches/{name}.h5", {"coords": {"patch_size": 512, "patch_level": 0}}, coords=corners(rows))


def transposed_h5(root, name, rows):
    write_h5(root / f"{name}.svs.h5", Embeddings=rows.T, coordinates=corners(rows).T)


def dict_of_tensors(root, name, rows):
    write_pt(root / f"{name}_features.pt", {"feats": torch.tensor(rows), "coords": torch.tensor(corners(rows))})


LAYOUTS = [clam, trident, stamp, split_by_subtype, pt_beside_bags, transposed_h5, dict_of_tensors]


@pytest.mark.parametrize("write", LAYOUTS)
def test_every_command_reads_them_and_changes_none(tmp_path, write):
    root = write_cohort(tmp_path / "theirs", write)
    listed = tmp_path / "list.csv"
    (root / "loop").symlink_to(root)
    (root / "up").symlink_to(tmp_path)
    before = {path: path.read_bytes() for path in root.rglob("*.*") if path.is_file()}

    for command in (["status"], ["verify"], ["report"], ["aggregate", "--with=mean"], ["verify"]):
        assert main([*command, str(root), "--csv", str(listed)]) == 0
    assert main(["export", str(root), "--format=clam", f"--to={tmp_path / 'clam'}"]) == 0

    for folder in (root, tmp_path / "clam"):
        is_placed = folder == root or write is not stamp  # its µm need the slide's scale to become CLAM's pixels
        for bag in BagDataset(folder, label="y", csv=listed):
            np.testing.assert_array_equal(bag["features"], FEATURES[bag["slide_id"]])
            np.testing.assert_array_equal(bag["coords"], corners(bag["features"]) if is_placed else -1)
    np.testing.assert_allclose(load_vectors(root).loc["s3"], FEATURES["s3"].mean(axis=0, dtype=float), atol=1e-5)
    assert load_features(root, "s3").patch_size_level0 == 512
    assert len(similar_patches(root, "s0", (0, 0))) == 10

    result = train(root, "y", tmp_path / "model", csv=listed, folds=2, epochs=1, patient_column="slide_id")
    assert result.predictions.encoder.nunique() == 1
    assert len(result.predictions) == 8

    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.parametrize("suffix", [".pt", ".npy"])
def test_bare_arrays_have_no_places_and_that_is_said(tmp_path, caplog, suffix):
    def write(root, name, rows):
        root.mkdir(exist_ok=True)
        if suffix == ".pt":
            write_pt(root / f"{name}.pt", torch.tensor(rows.T))
        else:
            np.save(root / name, rows)

    root = write_cohort(tmp_path / "theirs", write)
    bags = BagDataset(root)
    assert bags[2]["features"].shape == (8, 16)
    assert (bags[2]["coords"] == -1).all()
    assert "do not say which encoder made them, or where the patches lie" in caplog.text

    assert main(["report", str(root)]) == 0
    assert main(["export", str(root), "--format=qupath", f"--to={tmp_path / 'q'}"]) == 1


def test_two_encoders_of_a_split_cohort_stay_two(tmp_path, capsys):
    for name, rows in FEATURES.items():
        clam(tmp_path / subtype_of(name) / "first", name, rows)
        clam(tmp_path / subtype_of(name) / "second", name, -rows)

    main(["status", str(tmp_path), "--json"])
    assert [row["encoder"] for row in json.loads(capsys.readouterr().out)] == ["first"] * 8 + ["second"] * 8
    np.testing.assert_array_equal(load_features(tmp_path, "s7", "second").features, -FEATURES["s7"])


def test_files_that_do_not_fit_are_left_out_with_the_reason(tmp_path):
    root = write_cohort(tmp_path / "theirs", clam)
    write_h5(root / "h5_files/s1.h5", features=FEATURES["s1"], coords=corners(FEATURES["s2"]))
    write_h5(root / "h5_files/s2.h5", features=np.ones((3, 5)), coords=corners(range(3)))
    (root / "h5_files/s3.h5").write_bytes(b"half")
    write_h5(root / "h5_files/s4.h5", features=np.full((3, 16), np.nan), coords=corners(range(3)))

    bags = BagDataset(root)
    assert bags.left_out.keys() == {"s1", "s2", "s3"}
    assert "7 rows of features, but 8 coordinates" in bags.left_out["s1"]
    assert "other features than" in bags.left_out["s2"]
    assert "damaged" in bags.left_out["s3"]
    with pytest.raises(WsiFeaturesError, match="NaN"):
        bags[1]  # this is s4, whose fault shows only when its values are read


@pytest.mark.parametrize(
    ("encoder", "size", "words"), [("uni_v1", 256, "has 20x"), ("conch_v15", 256, "256 px at 0.5")]
)
def test_a_slide_encoder_checks_what_the_tool_recorded(tmp_path, encoder, size, words):
    trident(tmp_path, "s", np.ones((4, 768), np.float32), encoder, size)
    with pytest.raises(WsiFeaturesError, match=f"trained on conch_v15 at 512 px.*{words}"):
        aggregate(tmp_path, "titan")


@needs_data
@pytest.mark.parametrize("tool", ["clam", "trident_20x"])
def test_the_tools_own_files_find_their_patches_on_the_slide(tmp_path, tool):
    root = shutil.copytree(DATA / "matched" / tool, tmp_path / tool)
    slide = load_features(root, "CMU-1-Small-Region", slides=DATA / "slides")
    expected = read_region(DATA / "slides/CMU-1-Small-Region.svs", slide.coords[7], 0, 256).convert("RGB")
    np.testing.assert_array_equal(slide.picture(7), expected)

    assert main(["report", str(root), "--slides", str(DATA / "slides")]) == 0
    assert (root / "report.html").read_text().count('"thumbnail":') == 3
