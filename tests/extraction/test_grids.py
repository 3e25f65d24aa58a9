import json
import os
import signal
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wsi_features
from tests.support import (
    assert_same_outputs,
    damage_tile,
    extract,
    extract_arguments,
    model,
    run,
    running,
    section,
    wait_until,
    work_files,
    write_slide,
)
from wsi_features import BagDataset, WsiFeaturesError, load_features
from wsi_features.slides.grid import Level
from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.readers.decoding.tiles import TiledLevel
from wsi_features.slides.tissue.search import Search
from wsi_features.slides.tissue.tiling import Tiling, plan_scale

GRIDS = {"64px_0.5mpp": (64, 0.5), "128px_0.5mpp": (128, 0.5), "64px_2mpp": (64, 2)}
ASKED = [f"{size}@{mpp}" for size, mpp in GRIDS.values()]
FLAGS = [word for grid in ASKED for word in ("--grid", grid)]


@pytest.fixture
def study(tmp_path):
    write_slide(tmp_path / "a.svs", section(2048, 1536), downsamples=(1, 4))
    write_slide(tmp_path / "b.tif", section(1500, 1200), downsamples=(1, 4))
    (tmp_path / "list.csv").write_text("slide_id,label\na,x\nb,y\n")
    return {"csv": tmp_path / "list.csv", "out": tmp_path / "out"}


def assert_like_separate_runs(study, tmp_path, **options):
    for name, (size, mpp) in GRIDS.items():
        extract(**study | {"out": tmp_path / name}, patch_size=size, mpp=mpp, **options)
        assert_same_outputs(study["out"] / name / "means", tmp_path / name / "means")


@pytest.mark.parametrize("options", [{}, {"stain": "reinhard"}, {"half_size": True}])
def test_each_grid_equals_a_run_of_its_own(study, tmp_path, options):
    damage_tile(tmp_path / "a.svs", 5 * 16 + 6)
    extract(**study, grid=ASKED, **options)
    assert len(load_features(study["out"] / "128px_0.5mpp", "a").failed_coords) == 1
    assert_like_separate_runs(study, tmp_path, **options)


def test_tissue_is_found_once_and_each_tile_is_decoded_once(study, monkeypatch):
    decoded = Counter()
    searches = []
    decode = TiledLevel._decode
    search = Search.run

    def counted_search(*arguments):
        tissue = search(*arguments)
        searches.append(1)
        decoded.clear()  # the tiles that the search itself reads do not count
        return tissue

    def counted_decode(level, number, target):
        decoded.update([(level.stored.width, number)])
        return decode(level, number, target)

    monkeypatch.setattr("wsi_features.slides.doubts.examine_colours", lambda *_, **__: None)
    monkeypatch.setattr(Search, "run", counted_search)
    monkeypatch.setattr(TiledLevel, "_decode", counted_decode)

    extract(**study, grid=["64@0.5", "256@0.5"], limit=1)
    counts = [count for (width, _), count in decoded.items() if width == 2048]
    assert len(searches) == 1
    assert len(counts) > 20
    assert sum(counts) <= len(counts) + 4  # some are checked against OpenSlide


def test_a_killed_run_resumes_through_the_parent(study, tmp_path):
    arguments = extract_arguments(study, checkpoint_seconds=0.1, lease_seconds=2)
    with running("extract", *arguments, *FLAGS, env={"TEST_ROW_SECONDS": "0.02"}) as process:
        wait_until(lambda: len(work_files(study["out"] / "128px_0.5mpp", ".part")) > 1)
        assert "running" in run("status", study["out"]).stdout
        os.killpg(process.pid, signal.SIGKILL)

    result = run("extract", *arguments)  # the folder knows its grids
    assert result.returncode == 0
    assert "64px_2mpp/means: 2 done" in result.stdout
    assert_like_separate_runs(study, tmp_path)


def test_every_command_takes_the_parent(study, tmp_path):
    out = study["out"]
    arguments = [*extract_arguments(study), *FLAGS]
    assert list(json.loads(run("check", *arguments, "--json").stdout)["grids"]) == list(GRIDS)

    assert run("tile", *arguments).returncode == 0
    assert "64px_2mpp/tiling: 2 done" in run("status", out).stdout

    assert run("extract", *arguments).returncode == 0
    rows = json.loads(run("status", out, "--json").stdout)
    assert Counter((row["grid"], row["state"]) for row in rows) == {(name, "done"): 2 for name in GRIDS}
    assert run("verify", out, "--recompute", 2).stdout.count("0 faults") == 3

    assert run("report", out).returncode == 0
    assert run("export", out, "--format", "clam", "--to", tmp_path / "e", "--patient-column=slide_id").returncode == 0
    for name in GRIDS:
        assert f'href="{name}/report.html"' in (out / "report.html").read_text()
        assert (tmp_path / "e" / name / "pt_files" / "b.pt").exists()

    with pytest.raises(WsiFeaturesError, match=f"several grids: {', '.join(GRIDS)}"):
        load_features(out, "a")
    assert "--grid=64@2" in run("submit", *arguments, "--dry-run").stdout


def test_own_gives_each_encoder_its_grid_and_labels_reach_every_grid(study):
    options = study | {"backend": "eager", "device": "cpu", "grid": "own"}
    outcomes = wsi_features.extract(**options, encoder=[model("means"), model("coarse")])
    pairs = {(outcome.grid, outcome.encoder) for outcome in outcomes}
    assert pairs == {("256px_0.5mpp", "means"), ("128px_2mpp", "coarse")}

    study["csv"].write_text("slide_id,label\na,z\nb,y\n")
    wsi_features.extract(**options, encoder=model("means"))
    assert BagDataset(study["out"], "coarse", label="label").classes == ["y", "z"]
    assert load_features(study["out"], "a", "coarse").patch_size_level0 == 512


def test_a_slide_that_suits_only_one_grid_gets_that_one(study, tmp_path):
    write_slide(tmp_path / "b.tif", section(), mpp=4)
    outcomes = wsi_features.extract(**study, encoder=model("means"), backend="eager", grid=["64@0.5", "64@4"])
    assert [outcome.state for outcome in outcomes] == ["done", "done", "failed", "done"]
    assert "too coarse" in outcomes[2].reason


def test_muddles_are_refused(study, tmp_path):
    assert "--grid 256@0.5" in run("extract", *extract_arguments(study), "--mag", 20, "--mag", 5).stderr
    for options, message in [({"grid": "256"}, "SIZE@MPP"), ({"grid": "64@1", "mpp": 1}, "takes no --mpp")]:
        with pytest.raises(WsiFeaturesError, match=message):
            extract(**study, **options)
    extract(**study)
    with pytest.raises(WsiFeaturesError, match="holds one grid already"):
        extract(**study, grid=ASKED)


@given(st.floats(0.1, 0.6), st.floats(3.9, 4.1), st.sampled_from([(512, 0.5), (256, 1), (256, 2), (512, 2)]))
def test_grids_nest_on_any_scanner(mpp, downsample, coarse):
    info = SlideInfo([Level(50_000, 50_000, 1), Level(12_500, 12_500, downsample)], "test")
    _, fine_step = plan_scale(info, mpp, Tiling())
    size, coarse_mpp = coarse
    scale, step = plan_scale(info, mpp, Tiling(coarse_mpp, size, nest=(256, 0.5)))
    assert step == scale.footprint == fine_step * np.prod(coarse) / 128  # a fine patch spans 128 µm
    assert abs(scale.read_size * info.levels[scale.level].downsample - step) <= downsample / 2
