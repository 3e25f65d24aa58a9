"""Other tools' features with a file of positions or a record beside them, or with a folder for each slide."""

import json
import os
import pickle
import shutil

import h5py
import joblib
import numpy as np
import pytest
import torch

from tests.features.test_other_tools import BAGS, h5, made, places, pt
from tests.support import DATA, needs_data
from wsi_features import BagDataset, WsiFeaturesError, aggregate, load_features, load_vectors, predict, train
from wsi_features.cli.main import main


def npy(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, values)


def slideflow(root, name, rows, encoder="uni.UNIFeatures", microns=128):
    pt(root / f"{name}.pt", torch.tensor(rows))
    np.savez(root / f"{name}.index.npz", places(rows) + 256)
    extractor = {"class": f"slideflow.model.extractors.{encoder}", "kwargs": {}}
    record = {"extractor": extractor, "normalizer": None, "tile_px": 256, "tile_um": microns}
    (root / "bags_config.json").write_text(json.dumps(record))


def tiatoolbox(root, name, rows):
    number = 7 - int(name[1])
    npy(root / f"{number}.features.0.npy", rows)
    npy(root / f"{number}.position.npy", np.hstack([places(rows), places(rows) + 512]))
    joblib.dump([[f"/wsi/s{7 - n}.svs", f"/elsewhere/{n}"] for n in range(8)], root / "file_map.dat")


def folder_with_coords(root, name, rows):
    npy(root / f"{name}.svs/features.npy", rows[:, :, None, None])
    npy(root / f"{name}.svs/mask.npy", np.ones((9, 9)))
    npy(root / f"{name}.svs/coords.npy", places(rows))


def folder_with_table(root, name, rows):
    pt(root / f"{name}/resnet50_features.pt", torch.tensor(rows))
    np.savetxt(root / f"{name}/tile_coords.csv", places(rows), "%d", ";", header="X;Y", comments="")


def untitled_table(root, name, rows):
    npy(root / f"{name}.npy", rows)
    np.savetxt(root / f"{name}_coords.csv", places(rows), delimiter=",")


def folders_apart(root, name, rows):
    npy(root / f"features/{name}.npy", rows)
    npy(root / f"coords/{name}.npy", places(rows))


def endings(root, name, rows):
    npy(root / f"{name}_features.npy", rows)
    npy(root / f"{name}_coords.npy", places(rows))


def folder_with_one_file(root, name, rows):
    h5(root / f"{name}/mine.h5", features=rows, coords=places(rows))


def fit(root):
    listed = root.with_name("list.csv")
    train(root, "y", root.with_name("model"), csv=listed, folds=2, epochs=1, patient_column="slide_id")
    return root.with_name("model")


def with_mpp(root, slide_id, mpp):
    (listed := root.with_name("mpp.csv")).write_text(f"slide_id,mpp\n{slide_id},{mpp}\n")
    return listed


@pytest.mark.parametrize(
    "write",
    [
        slideflow,
        tiatoolbox,
        folder_with_coords,
        folder_with_table,
        untitled_table,
        folders_apart,
        endings,
        folder_with_one_file,
    ],
)
def test_each_slide_gets_its_rows_and_corners(tmp_path, write):
    root = made(tmp_path / "theirs", write)
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    aggregate(root, "mean")
    assert main(["exclude", str(root), "s0", "--reason=blurred"]) == 0
    items = list(BagDataset(root))
    assert [item["slide_id"] for item in items] == list(BAGS)[1:]
    for item in items:
        np.testing.assert_array_equal(item["features"], BAGS[item["slide_id"]])
        np.testing.assert_array_equal(item["coords"], places(item["features"]))
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_model_meets_only_the_recorded_encoder_and_scale(tmp_path):
    model = fit(root := made(tmp_path / "theirs", slideflow))
    predict(model, root, to=tmp_path / "same")
    assert (tmp_path / "same/heatmaps/s3.png").exists()
    for change, words in (({"encoder": "virchow.VirchowFeatures"}, "encoder was uni"), ({"microns": 302}, "302 µm")):
        slideflow(tmp_path / "new", "n", BAGS["s1"], **change)
        with pytest.raises(WsiFeaturesError, match=words):
            predict(model, tmp_path / "new", to=tmp_path / "other")


def test_forget_names_a_slides_companions(tmp_path, capsys):
    root = made(tmp_path / "theirs", tiatoolbox)
    main(["forget", str(root), "s1", "--patient-column=slide_id"])
    said = "".join(capsys.readouterr())
    assert "6.features.0.npy" in said and "6.position.npy" in said and "5.position" not in said


@needs_data
@pytest.mark.parametrize(("write", "fits"), [(slideflow, True), (tiatoolbox, False)])
def test_patches_are_cut_from_the_slide_only_at_known_places(tmp_path, write, fits):
    root = made(tmp_path / "theirs", write)
    (slides := tmp_path / "slides").mkdir()
    (slides / "s0.svs").symlink_to(DATA / "slides/CMU-1-Small-Region.svs")
    found = load_features(root, "s0", slides=slides)
    if fits:  # 128 µm are 257 pixels there
        assert found.coords[4].tolist() == [768 - 128] * 2 and found.picture(4).size == (256, 256)
    else:
        with pytest.raises(WsiFeaturesError, match="at which resolution"):
            found.picture(4)


def test_overlapping_centres_become_corners_by_the_slides_mpp(tmp_path):
    root = made(tmp_path / "theirs", lambda *slide: slideflow(*slide, microns=256))
    found = load_features(root, "s1", csv=with_mpp(root, "s1", 0.25))
    assert found.patch_size_level0 == 1024
    np.testing.assert_array_equal(found.coords, places(BAGS["s1"]) + 256 - 512)


@pytest.mark.parametrize("companion", ["s1.index.npz", "bags_config.json"])
def test_vectors_go_stale_with_a_companion(tmp_path, companion):
    root = made(tmp_path / "theirs", slideflow)
    aggregate(root, "mean")
    assert len(load_vectors(root)) == 8
    if companion.endswith(".json"):
        (root / companion).write_text('{"extractor": "other"}')
    else:
        np.savez(root / companion, places(BAGS["s1"]) + 768)
    assert "s1" not in load_vectors(root).index


def test_boxes_of_an_unknown_resolution_reach_qupath_only_with_a_record(tmp_path, capsys):
    root = made(tmp_path / "theirs", tiatoolbox)
    listed = with_mpp(root, "s1", 0.25)
    export = ["export", str(root), "--format=qupath", f"--csv={listed}"]
    assert main([*export, f"--to={tmp_path / 'q'}"]) == 1
    assert "tile_mpp" in "".join(capsys.readouterr())
    (root / "metadata.json").write_text('{"tile_mpp": 0.5}')
    assert main([*export, f"--to={tmp_path / 'again'}"]) == 0
    np.testing.assert_array_equal(load_features(root, "s1", csv=listed).coords, places(BAGS["s1"]) * 2)


def test_clam_gets_level0_pixels_or_no_coordinates(tmp_path, capsys):
    root = made(tmp_path / "theirs", tiatoolbox)
    (root / "metadata.json").write_text('{"tile_mpp": 0.5}')
    for mpp, wanted in (("", np.full((len(BAGS["s1"]), 2), -1)), (0.25, places(BAGS["s1"]) * 2)):
        listed = with_mpp(root, "s1", mpp)
        options = ["--format=clam", f"--csv={listed}", "--patient-column=slide_id", f"--to={tmp_path / 'clam'}"]
        assert main(["export", str(root), *options]) == 0
        assert ("(-1, -1)" in "".join(capsys.readouterr())) == (not mpp)
        with h5py.File(tmp_path / "clam/h5_files/s1.h5") as exported:
            np.testing.assert_array_equal(exported["coords"], wanted)
            np.testing.assert_array_equal(exported["features"], BAGS["s1"])


def test_a_file_map_runs_no_code(tmp_path):
    class Harmful:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    root = made(tmp_path / "theirs", tiatoolbox)
    (root / "file_map.dat").write_bytes(pickle.dumps(Harmful()))
    with pytest.raises(WsiFeaturesError, match="could run code"):
        BagDataset(root)
    assert not (tmp_path / "ran").exists()


def test_owkins_leading_columns_are_no_features(tmp_path):
    def write(root, name, rows):
        npy(root / f"{name}.tif/features.npy", np.hstack([np.full((len(rows), 1), 16), places(rows) // 512, rows]))

    found = load_features(made(tmp_path / "theirs", write), "s2")
    np.testing.assert_array_equal(found.features, BAGS["s2"])
    np.testing.assert_array_equal(found.coords, places(BAGS["s2"]) // 512 * 224)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda root, name, rows: np.savetxt(root / f"{name}.csv", rows), r"8 CSV file\(s\), such as s0.csv"),
        (lambda root, name, rows: npy(root / name, rows.reshape(-1, 4, 4)), r"3 axes, of the shape \(6, 4, 4\)"),
        (lambda root, name, rows: (root / f"{name}.zarr").mkdir(), "8 Zarr"),
        (lambda root, name, rows: [npy(root / name / f"0_{n}", row) for n, row in enumerate(rows)], "for each patch"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, write, words):
    (tmp_path / "theirs").mkdir()
    with pytest.raises(WsiFeaturesError, match=words):
        BagDataset(made(tmp_path / "theirs", write))


def test_clams_step_of_224_is_not_taken_for_stamps(tmp_path):
    coords = places(BAGS["s1"]) // 512 * 224
    h5(tmp_path / "theirs/s1.h5", features=BAGS["s1"], coords=coords)
    found = load_features(tmp_path / "theirs", "s1", csv=with_mpp(tmp_path / "theirs", "s1", 0.25))
    np.testing.assert_array_equal(found.coords, coords)


@needs_data
def test_a_real_file_of_stamp_1_has_patches_of_256_microns(tmp_path):
    name = "TCGA-QG-A5YV.ctranspath"
    (root := tmp_path / "theirs").mkdir()
    shutil.copy(DATA / f"mil/{name}.h5", root)
    assert main(["export", str(root), "--format=qupath", f"--to={tmp_path / 'q'}"]) == 1
    found = load_features(root, name, csv=with_mpp(root, name, 0.25))
    assert found.patch_size_level0 == 1024
    assert found.coords[:2].tolist() == [[0, 1024], [0, 2048]]
