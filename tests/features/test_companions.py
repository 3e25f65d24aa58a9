"""Other tools' features with a file of positions or a record beside them, or with a folder for each slide."""

import json
import os
import pickle
import shutil
from functools import partial

import h5py
import joblib
import numpy as np
import pytest
import torch

from tests.features.foreign_files import FEATURES, corners, write_cohort, write_h5, write_pt
from tests.support import DATA, needs_data
from wsi_features import BagDataset, WsiFeaturesError, aggregate, load_features, load_vectors, predict, train
from wsi_features.cli.main import main


def write_npy(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, values)


def slideflow(root, name, rows, encoder="uni.UNIFeatures", microns=128):
    write_pt(root / f"{name}.pt", torch.tensor(rows))
    np.savez(root / f"{name}.index.npz", corners(rows) + 256)  # it stores the patches' centres
    extractor = {"class": f"slideflow.model.extractors.{encoder}", "kwargs": {}}
    record = {"extractor": extractor, "normalizer": None, "tile_px": 256, "tile_um": microns}
    (root / "bags_config.json").write_text(json.dumps(record))


def tiatoolbox(root, name, rows):
    number = 7 - int(name[1])  # backwards, so that only the file map tells whose a file is
    write_npy(root / f"{number}.features.0.npy", rows)
    write_npy(root / f"{number}.position.npy", np.hstack([corners(rows), corners(rows) + 512]))
    joblib.dump([[f"/wsi/s{7 - n}.svs", f"/elsewhere/{n}"] for n in range(8)], root / "file_map.dat")


def folder_with_coords(root, name, rows):
    write_npy(root / f"{name}.svs/features.npy", rows[:, :, None, None])
    write_npy(root / f"{name}.svs/mask.npy", np.ones((9, 9)))
    write_npy(root / f"{name}.svs/coords.npy", corners(rows))


def folder_with_table(root, name, rows):
    write_pt(root / f"{name}/resnet50_features.pt", torch.tensor(rows))
    np.savetxt(root / f"{name}/tile_coords.csv", corners(rows), "%d", ";", header="X;Y", comments="")


def untitled_table(root, name, rows):
    write_npy(root / f"{name}.npy", rows)
    np.savetxt(root / f"{name}_coords.csv", corners(rows), delimiter=",")


def folders_apart(root, name, rows):
    write_npy(root / f"features/{name}.npy", rows)
    write_npy(root / f"coords/{name}.npy", corners(rows))


def endings(root, name, rows):
    write_npy(root / f"{name}_features.npy", rows)
    write_npy(root / f"{name}_coords.npy", corners(rows))


def folder_with_one_file(root, name, rows):
    write_h5(root / f"{name}/mine.h5", features=rows, coords=corners(rows))


def list_with_mpp(root, slide_id, mpp):
    listed = root.with_name("mpp.csv")
    listed.write_text(f"slide_id,mpp\n{slide_id},{mpp}\n")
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
    root = write_cohort(tmp_path / "theirs", write)
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    aggregate(root, "mean")
    assert main(["exclude", str(root), "s0", "--reason=blurred"]) == 0

    bags = list(BagDataset(root))
    assert [bag["slide_id"] for bag in bags] == list(FEATURES)[1:]
    for bag in bags:
        np.testing.assert_array_equal(bag["features"], FEATURES[bag["slide_id"]])
        np.testing.assert_array_equal(bag["coords"], corners(bag["features"]))
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_model_meets_only_the_recorded_encoder_and_scale(tmp_path):
    root = write_cohort(tmp_path / "theirs", slideflow)
    model = tmp_path / "model"
    train(root, "y", model, csv=tmp_path / "list.csv", folds=2, epochs=1, patient_column="slide_id")
    predict(model, root, to=tmp_path / "same")
    assert (tmp_path / "same/heatmaps/s3.png").exists()

    slideflow(tmp_path / "new", "n", FEATURES["s1"], encoder="virchow.VirchowFeatures")
    with pytest.raises(WsiFeaturesError, match="encoder was uni"):
        predict(model, tmp_path / "new", to=tmp_path / "other")

    slideflow(tmp_path / "new", "n", FEATURES["s1"], microns=302)
    with pytest.raises(WsiFeaturesError, match="302 µm"):
        predict(model, tmp_path / "new", to=tmp_path / "other")


def test_forget_names_a_slides_companions(tmp_path, capsys):
    root = write_cohort(tmp_path / "theirs", tiatoolbox)
    main(["forget", str(root), "s1", "--patient-column=slide_id"])
    output = "".join(capsys.readouterr())
    assert "6.features.0.npy" in output
    assert "6.position.npy" in output
    assert "5.position" not in output


@needs_data
@pytest.mark.parametrize(("write", "fits"), [(slideflow, True), (tiatoolbox, False)])
def test_patches_are_cut_from_the_slide_only_at_known_places(tmp_path, write, fits):
    root = write_cohort(tmp_path / "theirs", write)
    slides = tmp_path / "slides"
    slides.mkdir()
    (slides / "s0.svs").symlink_to(DATA / "slides/CMU-1-Small-Region.svs")

    slide = load_features(root, "s0", slides=slides)
    if fits:  # 128 µm are 257 pixels there
        assert slide.coords[4].tolist() == [768 - 128] * 2
        assert slide.picture(4).size == (256, 256)
    else:
        with pytest.raises(WsiFeaturesError, match="at which resolution"):
            slide.picture(4)


def test_overlapping_centres_become_corners_by_the_slides_mpp(tmp_path):
    root = write_cohort(tmp_path / "theirs", partial(slideflow, microns=256))
    slide = load_features(root, "s1", csv=list_with_mpp(root, "s1", 0.25))
    assert slide.patch_size_level0 == 1024
    centres = corners(FEATURES["s1"]) + 256
    np.testing.assert_array_equal(slide.coords, centres - 512)


@pytest.mark.parametrize("companion", ["s1.index.npz", "bags_config.json"])
def test_vectors_go_stale_with_a_companion(tmp_path, companion):
    root = write_cohort(tmp_path / "theirs", slideflow)
    aggregate(root, "mean")
    assert len(load_vectors(root)) == 8

    if companion.endswith(".json"):
        (root / companion).write_text('{"extractor": "other"}')
    else:
        np.savez(root / companion, corners(FEATURES["s1"]) + 768)
    assert "s1" not in load_vectors(root).index


def test_boxes_of_an_unknown_resolution_reach_qupath_only_with_a_record(tmp_path, capsys):
    root = write_cohort(tmp_path / "theirs", tiatoolbox)
    listed = list_with_mpp(root, "s1", 0.25)
    export = ["export", str(root), "--format=qupath", f"--csv={listed}"]
    assert main([*export, f"--to={tmp_path / 'q'}"]) == 1
    assert "tile_mpp" in "".join(capsys.readouterr())

    (root / "metadata.json").write_text('{"tile_mpp": 0.5}')
    assert main([*export, f"--to={tmp_path / 'again'}"]) == 0
    np.testing.assert_array_equal(load_features(root, "s1", csv=listed).coords, corners(FEATURES["s1"]) * 2)


def test_clam_gets_level0_pixels_or_no_coordinates(tmp_path, capsys):
    root = write_cohort(tmp_path / "theirs", tiatoolbox)
    (root / "metadata.json").write_text('{"tile_mpp": 0.5}')
    unknown = np.full((len(FEATURES["s1"]), 2), -1)
    at_level0 = corners(FEATURES["s1"]) * 2

    for mpp, expected in (("", unknown), (0.25, at_level0)):
        listed = list_with_mpp(root, "s1", mpp)
        options = ["--format=clam", f"--csv={listed}", "--patient-column=slide_id", f"--to={tmp_path / 'clam'}"]
        assert main(["export", str(root), *options]) == 0
        has_warned = "(-1, -1)" in "".join(capsys.readouterr())
        assert has_warned == (expected is unknown)
        with h5py.File(tmp_path / "clam/h5_files/s1.h5") as exported:
            np.testing.assert_array_equal(exported["coords"], expected)
            np.testing.assert_array_equal(exported["features"], FEATURES["s1"])


def test_a_file_map_runs_no_code(tmp_path):
    class Harmful:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    root = write_cohort(tmp_path / "theirs", tiatoolbox)
    (root / "file_map.dat").write_bytes(pickle.dumps(Harmful()))
    with pytest.raises(WsiFeaturesError, match="could run code"):
        BagDataset(root)
    assert not (tmp_path / "ran").exists()


def test_owkins_leading_columns_are_no_features(tmp_path):
    def owkin(root, name, rows):
        level = np.full((len(rows), 1), 16)
        column_and_row = corners(rows) // 512
        write_npy(root / f"{name}.tif/features.npy", np.hstack([level, column_and_row, rows]))

    slide = load_features(write_cohort(tmp_path / "theirs", owkin), "s2")
    np.testing.assert_array_equal(slide.features, FEATURES["s2"])
    np.testing.assert_array_equal(slide.coords, corners(FEATURES["s2"]) // 512 * 224)


def csv_files(root, name, rows):
    np.savetxt(root / f"{name}.csv", rows)


def three_axes(root, name, rows):
    write_npy(root / name, rows.reshape(-1, 4, 4))


def zarr_folders(root, name, rows):
    (root / f"{name}.zarr").mkdir()


def file_for_each_patch(root, name, rows):
    for number, row in enumerate(rows):
        write_npy(root / name / f"0_{number}", row)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (csv_files, r"8 CSV file\(s\), such as s0.csv"),
        (three_axes, r"3 axes, of the shape \(6, 4, 4\)"),
        (zarr_folders, "8 Zarr"),
        (file_for_each_patch, "for each patch"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, write, words):
    (tmp_path / "theirs").mkdir()
    root = write_cohort(tmp_path / "theirs", write)
    with pytest.raises(WsiFeaturesError, match=words):
        BagDataset(root)


def test_clams_step_of_224_is_not_taken_for_stamps(tmp_path):
    root = tmp_path / "theirs"
    coords = corners(FEATURES["s1"]) // 512 * 224
    write_h5(root / "s1.h5", features=FEATURES["s1"], coords=coords)
    slide = load_features(root, "s1", csv=list_with_mpp(root, "s1", 0.25))
    np.testing.assert_array_equal(slide.coords, coords)


@needs_data
def test_a_real_file_of_stamp_1_has_patches_of_256_microns(tmp_path):
    name = "TCGA-QG-A5YV.ctranspath"
    root = tmp_path / "theirs"
    root.mkdir()
    shutil.copy(DATA / f"mil/{name}.h5", root)
    assert main(["export", str(root), "--format=qupath", f"--to={tmp_path / 'q'}"]) == 1

    slide = load_features(root, name, csv=list_with_mpp(root, name, 0.25))
    assert slide.patch_size_level0 == 1024
    assert slide.coords[:2].tolist() == [[0, 1024], [0, 2048]]
