import json
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pandas as pd
import pytest

import wsi_features
from tests.support import forge_features
from wsi_features.cli.main import main
from wsi_features.features.cohort import Cohort
from wsi_features.store.exclusions import add_exclusions, read_exclusions


def cli(*words):
    return main([str(word) for word in words])


@pytest.fixture
def out(tmp_path):
    """Eight slides of four patients. s0 and s7 have too little tissue."""
    random = np.random.default_rng(0)
    patch_counts = [2, 30, 30, 30, 30, 30, 30, 2]
    bags = {f"s{number}": random.normal(size=(count, 8)) for number, count in enumerate(patch_counts)}
    forge_features(tmp_path / "out", "resnet18", bags, {"case_id": [f"p{number // 2}" for number in range(8)]})
    return tmp_path / "out"


def test_a_slide_is_left_out_shown_and_taken_back(out, capsys):
    assert cli("exclude", out / "resnet18", "s1", "s2.svs", "--reason", "folded") == 0
    assert Cohort(out).slide_ids == ["s0", "s3", "s4", "s5", "s6", "s7"]

    capsys.readouterr()
    assert cli("status", out, "--json") == 0
    rows = json.loads(capsys.readouterr().out)
    assert {row["slide_id"] for row in rows if row["excluded"] == "folded"} == {"s1", "s2"}

    assert wsi_features.exclude(out, "s1", undo=True) == {"s1": "folded"}
    assert read_exclusions(out) == {"s2": "folded"}


@pytest.mark.parametrize(
    ("words", "said"),
    [(["s1", "s11", "--reason", "x"], "no slide s11"), (["p1", "--reason", "x"], "s2, s3"), (["s1"], "--reason")],
)
def test_a_wrong_request_changes_nothing(out, capsys, words, said):
    assert cli("exclude", out, *words) == 2
    assert said in capsys.readouterr().err
    assert read_exclusions(out) == {}


def test_several_at_once_lose_nothing(out):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: add_exclusions(out, {f"s{number}": "blurred"}), range(8)))
    assert len(read_exclusions(out)) == 8


def test_another_tools_folder_counts_at_each_level(tmp_path):
    inner = tmp_path / "job/20x_256px_0px_overlap/features_uni_v1"
    inner.mkdir(parents=True)
    for name in "abc":
        with h5py.File(inner / f"{name}.h5", "w") as file:
            file["features"] = np.ones((4, 8), np.float32)
            file["coords"] = np.arange(8).reshape(4, 2) * 256

    wsi_features.exclude(tmp_path / "job", "a", reason="ink")
    wsi_features.exclude(inner, pd.DataFrame({"slide_id": ["b"], "reason": ["folds"]}))
    assert Cohort(inner).slide_ids == ["c"]
    assert Cohort(tmp_path / "job").slide_ids == ["c"]


def test_the_flags_go_to_exclude_and_edits_are_kept(out):
    assert cli("report", out) == 0
    assert cli("exclude", out, out / "flags.csv") == 0
    assert read_exclusions(out) == {"s0": "little tissue", "s7": "little tissue"}
    assert cli("exclude", out, out / "flags.csv", "--undo") == 0

    edited = "\ufeffslide_id;reason;details\r\ns0;ink, mostly;\r\ns3;;\r\n;;\r\n".encode()
    (out / "flags.csv").write_bytes(edited)
    assert cli("exclude", out, out / "flags.csv", "--reason", "by eye") == 0
    assert read_exclusions(out) == {"s0": "ink, mostly", "s3": "by eye"}

    assert cli("report", out) == 0
    assert (out / "flags.csv").read_bytes() == edited
    assert pd.read_csv(out / "flags-2.csv").slide_id.tolist() == ["s7"]


def test_forget_reaches_the_exclusions_and_the_flags(out):
    assert cli("report", out) == 0
    wsi_features.exclude(out, ["s0", "s2"], reason="ink")
    assert cli("forget", out, "p0") == 0
    assert read_exclusions(out) == {"s2": "ink"}
    assert pd.read_csv(out / "flags.csv").slide_id.tolist() == ["s7"]
    assert not (out / "resnet18/h5_files/s0.h5").exists()
