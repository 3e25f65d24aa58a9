"""CLAM's command lines, which must work unchanged."""

import threading

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import (
    DATA,
    hub_file,
    model,
    needs_data,
    read_region,
    relative_distance,
    run,
    tissue,
    write_bag,
    write_slide,
)
from wsi_features.base.errors import RunError
from wsi_features.cli.clam import with_clam_options
from wsi_features.cli.main import parse
from wsi_features.cli.options import given_options
from wsi_features.jobs.job import Job
from wsi_features.jobs.worker import Worker


@needs_data
@pytest.mark.parametrize("tool", ["clam", "clam_level1"])
def test_clams_command_line_gives_clams_features(tmp_path, tool):
    references = sorted((DATA / "matched" / tool / "features").iterdir())
    assert references
    (tmp_path / "list.csv").write_text("slide_id,process\n" + "".join(f"{path.stem}.svs,0\n" for path in references))

    result = run(
        "extract", "--data_h5_dir", DATA / "matched" / tool, "--data_slide_dir", DATA / "slides", "--csv_path",
        tmp_path / "list.csv", "--feat_dir", tmp_path / "out", "--batch_size", 512, "--slide_ext", ".svs",
        "--model_name", "resnet50_trunc", "--weights", hub_file("timm/resnet50.a1_in1k"),
    )  # fmt: skip
    assert result.returncode == 0, result.stderr

    for path in references:
        with h5py.File(path) as theirs, h5py.File(tmp_path / "out/h5_files" / path.name) as ours:
            np.testing.assert_array_equal(ours["coords"], theirs["coords"])
            tensor = torch.load(tmp_path / "out/pt_files" / f"{path.stem}.pt", weights_only=True)
            assert relative_distance(tensor.numpy(), theirs["features"][:]) < 0.003
    assert f"{len(references)} done" in run("status", tmp_path / "out").stdout


def job_of(*words):
    arguments = parse(["extract", *(str(word) for word in words)])
    return Job.from_options(**with_clam_options(arguments, given_options(arguments)))


def run_here(folder, *words):
    """Run a command line in this process, with an encoder whose features are the patch's pixels."""
    files = ["--csv_path", folder / "list.csv", "--feat_dir", folder / "out"]
    job = job_of(*files, "--encoder", model("pixels"), "--backend", "eager", *words)
    Worker(job, lambda _: None).run(threading.Event())


@pytest.mark.parametrize(
    ("flags", "side", "resample"),
    [
        ([], 224, Image.BILINEAR),
        (["--target_patch_size", -1], 64, None),
        (["--custom_downsample", 1], 64, None),
        (["--custom_downsample", 3], 21, Image.BICUBIC),
        (["--custom_downsample", 2, "--target_patch_size", 48], 48, Image.BICUBIC),
    ],
)
def test_old_and_new_resizing_with_black_beyond_the_edge(tmp_path, flags, side, resample):
    slide = write_slide(tmp_path / "a.1.tif", tissue(200, 200))
    write_bag(tmp_path / "patches" / "a.1.h5", [(170, 10)])
    (tmp_path / "list.csv").write_text("slide_id\na.1.tif.tif\n")
    run_here(tmp_path, "--data_h5_dir", tmp_path, "--data_slide_dir", tmp_path, "--slide_ext", ".tif", *flags)

    expected = read_region(slide, (170, 10), 0, 64).convert("RGB").resize((side, side), resample)
    pixels = torch.load(tmp_path / "out/pt_files/a.1.pt").numpy().reshape(side, side, 3)
    assert np.abs(pixels - expected).max() <= 2


@needs_data
def test_a_real_bag_of_pixels_is_not_resized(tmp_path):
    (tmp_path / "patches").symlink_to(DATA / "bags" / "clam_2020_imgs")
    (tmp_path / "list.csv").write_text("slide_id\nimg1.bmp\n")
    run_here(tmp_path, "--data_dir", tmp_path, "--slide_ext", ".bmp")
    with h5py.File(tmp_path / "patches/img1.h5") as bag, h5py.File(tmp_path / "out/h5_files/img1.h5") as ours:
        np.testing.assert_array_equal(ours["features"], bag["imgs"][:].reshape(7, -1))
        np.testing.assert_array_equal(ours["coords"], bag["coords"])


def test_no_auto_skip_overwrites():
    assert job_of("--csv_path", "l", "--data_dir", "d", "--feat_dir", "f", "--no_auto_skip").slides.overwrite


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--csv l --feat_dir f", "with --csv_path"),
        ("--csv_path l --feat_dir f", "incomplete"),
        ("--csv_path l --feat_dir f --out o", "only one"),
    ],
)
def test_mixed_or_incomplete_command_lines(words, message):
    with pytest.raises(RunError, match=message):
        job_of(*words.split())
