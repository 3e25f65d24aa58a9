import json
import shutil
import zlib

import h5py
import numpy as np
import pytest
import torch

import wsi_features
from tests.support import DATA, assert_clean_result, columns, damage_tile, extract, hub_file, needs_data, write_bag
from wsi_features.cli.main import main


@pytest.fixture
def verify(capsys):
    """A function that runs the command, and returns its exit code and its output."""

    def run(*words):
        code = main(["verify", *(str(word) for word in words)])
        return code, capsys.readouterr().out

    return run


def edit(folder, name, index, value):
    with h5py.File(folder / "h5_files/s0.h5", "r+") as h5:
        h5[name][index] = value


def zero_pt(folder):
    path = folder / "pt_files/s0.pt"
    payload = torch.load(path).numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(payload, bytes(len(payload))))


def cut(path):
    path.write_bytes(path.read_bytes()[:-500])


def swap(folder, *patterns):
    """Exchange the files of s0 and s1."""
    for pattern in patterns:
        first = folder / pattern.format("s0")
        second = folder / pattern.format("s1")
        first.rename(folder / "aside")
        second.rename(first)
        (folder / "aside").rename(second)


def change_recipe(folder):
    with h5py.File(folder / "h5_files/s0.h5", "r+") as h5:
        h5.attrs["recipe"] = json.dumps(json.loads(h5.attrs["recipe"]) | {"precision": "fp16"})


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (zero_pt, ".pt file do not match their checksum"),
        (lambda folder: edit(folder, "features", slice(None), 0), ".h5 file do not match their checksum"),
        (lambda folder: edit(folder, "features", (3, 2), np.nan), "NaN"),
        (lambda folder: edit(folder, "coords", 3, 7), "do not match the bag"),
        (lambda folder: cut(folder / "h5_files/s0.h5"), ".h5 file is truncated"),
        (lambda folder: cut(folder / "pt_files/s0.pt"), ".pt file is truncated"),
        (lambda folder: torch.save(torch.ones(36, 12), folder / "pt_files/s0.pt"), "other values than its .h5"),
        (lambda folder: (folder / "h5_files/s0.h5").unlink(), "no features"),
        (lambda folder: swap(folder, "h5_files/{}.h5", "pt_files/{}.pt"), "another slide"),
        (lambda folder: write_bag(folder.parents[1] / "bags/s0.h5", columns(400, 400)[::-1]), "do not match the bag"),
        (change_recipe, "another recipe: precision"),
    ],
)
def test_each_fault_is_named_and_the_next_run_repairs_it(cohort, verify, harm, words):
    extract(**cohort)
    harm(cohort["out"] / "means")

    for _ in range(2):  # the first one marks the slide, and the second must say the same
        code, text = verify(cohort["out"])
        assert code == 1
        assert words in text.partition("s0: ")[2]
    assert "s0" in wsi_features.BagDataset(cohort["out"]).left_out
    with pytest.raises(wsi_features.WsiFeaturesError, match="s0"):
        wsi_features.load_features(cohort["out"], "s0")

    assert not extract(**cohort)["s0"].skipped
    assert verify(cohort["out"]) == (0, "means: 2 slides, 0 faults\n")
    assert_clean_result(cohort)


def test_swapped_bags_of_our_own_are_made_again(cohort, verify):
    options = {"csv": cohort["csv"], "out": cohort["out"], "patch_size": 64}
    extract(**options)
    before = (cohort["out"] / "patches/s0.h5").read_bytes()
    swap(cohort["out"], "patches/{}.h5")
    _, text = verify(cohort["out"])
    assert "2 faults" in text

    extract(**options)
    code, _ = verify(cohort["out"])
    assert code == 0
    assert (cohort["out"] / "patches/s0.h5").read_bytes() == before


def test_only_recomputing_finds_wrong_values_in_whole_files(cohort, tmp_path, verify):
    damage_tile(tmp_path / "s0.svs", 0)
    extract(**cohort, max_bad_patches=0.2, store_dtype="float16")
    code, _ = verify(cohort["out"], "--recompute", 99)
    assert code == 0

    # Reverse the rows, and make the checksum and the .pt agree with that.
    with h5py.File(cohort["out"] / "means/h5_files/s0.h5", "r+") as h5:
        values = h5["features"][:][::-1].copy()
        h5["features"][:] = values
        h5["features"].attrs["crc32"] = zlib.crc32(values.data)
    torch.save(torch.from_numpy(values), cohort["out"] / "means/pt_files/s0.pt")
    code, _ = verify(cohort["out"])
    assert code == 0

    _, text = verify(cohort["out"], "--recompute", 5)
    assert "s0: Patches that were embedded again differ" in text
    code, _ = verify(cohort["out"])
    assert code == 1  # the mark stays


def test_slides_that_have_moved(cohort, tmp_path, verify):
    extract(**cohort)
    (tmp_path / "new/deep").mkdir(parents=True)
    for name in ("s0.svs", "s1.svs"):
        shutil.move(tmp_path / name, tmp_path / "new/deep")

    code, text = verify(cohort["out"], "--recompute", 2)
    assert code == 1
    assert "no slide at all" in text
    assert "--slides" in text

    code, _ = verify(cohort["out"], "--recompute", 2, "--slides", tmp_path / "new")
    assert code == 0


@needs_data
def test_against_clam_and_trident(tmp_path, verify):
    (tmp_path / "list.csv").write_text("slide_id\n1065626\n")
    weights = hub_file("timm/resnet50.a1_in1k")
    options = {"slides": DATA / "slides", "bags": DATA / "matched/clam", "transparent": "black", "backend": "eager"}
    wsi_features.extract(tmp_path / "list.csv", out=tmp_path / "out", weights=weights, **options)
    for tool in ("clam", "trident_10x"):  # the same patches; another grid
        code, text = verify(tmp_path / "out", "--against", DATA / "matched" / tool)
        assert code == 0, text
        assert "1 slide; the worst row differs by 0." in text

    (tmp_path / "theirs").mkdir()
    copy = shutil.copyfile(DATA / "matched/clam/features/1065626.h5", tmp_path / "theirs/1065626.h5")
    with h5py.File(copy, "r+") as h5:
        h5["features"][2] = h5["features"][3]
    code, text = verify(tmp_path / "out", "--against", tmp_path / "theirs")
    assert code == 1
    assert "differ from those in" in text
    assert not (tmp_path / "out/resnet50_trunc/faults").exists()
