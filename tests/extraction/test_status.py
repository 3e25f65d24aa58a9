"""What counts as done, and what is never deleted."""

import json
import os
import shutil
import threading
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pytest
import shapely
import torch

import wsi_features
from tests.inputs import embed, encoded, read_tar, samples, write_files, write_tar
from tests.support import columns, extract, glass, model, run, section, tissue, work_files, write_bag, write_slide
from wsi_features import BagDataset, WsiFeaturesError, load_features
from wsi_features.cli.main import main
from wsi_features.engine.events import Advanced, Holding
from wsi_features.jobs.job import Job
from wsi_features.jobs.worker import Worker
from wsi_features.store import files
from wsi_features.store.claims import Claims


def box(width):
    return shapely.to_geojson(shapely.box(0, 0, width, 256))


@pytest.fixture
def study(tmp_path):
    for name in "ab":
        write_slide(tmp_path / f"{name}.svs", section())
    (tmp_path / "m.json").write_text(box(256))
    (tmp_path / "list.csv").write_text("slide_id,mask\na,m.json\nb,\n")
    return {"csv": tmp_path / "list.csv", "out": tmp_path / "out"}


def run_worker(options, on_event, stop=None, **more):
    defaults = {"encoders": [model("means")], "backend": "eager", "device": "cpu"}
    job = Job.from_options(**defaults | options | more)
    Worker(job, on_event).run(stop or threading.Event())


def states(out, capsys):
    capsys.readouterr()
    main(["status", str(out), "--json"])
    return {(row["slide_id"], row["encoder"]): row["state"] for row in json.loads(capsys.readouterr().out)}


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: write_slide(folder / "a.svs", 255 - section() // 2),
        lambda folder: (folder / "m.json").write_text(box(512)),
    ],
)
def test_every_command_agrees_on_a_changed_input_and_only_that_slide_is_redone(study, tmp_path, capsys, change):
    extract(**study)
    change(tmp_path)
    out = str(study["out"])

    assert states(out, capsys) == {("a", "means"): "failed", ("b", "means"): "done"}
    assert BagDataset(out).slide_ids == ["b"]
    main(["export", out, "--format", "clam", "--to", str(tmp_path / "clam")])
    assert [path.name for path in tmp_path.glob("clam/h5_files/*")] == ["b.h5"]
    with pytest.raises(WsiFeaturesError, match="--redo-changed"):
        load_features(out, "a")
    assert "--redo-changed" in extract(**study)["a"].remedy

    outcomes = extract(**study, redo_changed=True)
    assert [(outcome.state, outcome.skipped) for outcome in outcomes.values()] == [("done", False), ("done", True)]
    assert main(["verify", out, "--recompute", "2"]) == 0
    assert work_files(study["out"]) == []


def test_a_mask_that_gives_the_same_patches_changes_nothing(study, tmp_path):
    extract(**study)
    (tmp_path / "m.json").write_text(box(250))
    assert extract(**study)["a"].skipped
    assert BagDataset(study["out"]).slide_ids == ["a", "b"]


def test_a_new_mpp_for_a_given_bag_counts_as_a_change(cohort):
    extract(**cohort)
    cohort["csv"].write_text("slide_id,mpp\ns0,0.25\ns1,0.5\n")
    assert "the mpp 0.5, not 0.25" in extract(**cohort)["s0"].reason
    assert extract(**cohort, redo_changed=True)["s1"].skipped
    assert load_features(cohort["out"], "s0").mpp == 0.25


@pytest.mark.parametrize("together", [True, False])
def test_one_corrected_mask_in_a_folder_of_two_encoders(study, tmp_path, capsys, together):
    both = {"encoder": [model("means"), model("small")], "backend": "eager"}
    wsi_features.extract(**study, **both)
    (tmp_path / "m.json").write_text(box(512))

    if together:
        outcomes = wsi_features.extract(**study, **both, redo_changed=True)
    else:
        outcomes = list(extract(**study, redo_changed=True).values())
        assert states(study["out"], capsys)["a", "small"] == "pending"
        outcomes += extract("small", **study).values()
    assert sorted((outcome.id, outcome.skipped) for outcome in outcomes) == [("a", False)] * 2 + [("b", True)] * 2
    assert [len(load_features(study["out"], "a", name).coords) for name in ("means", "small")] == [2, 2]


def test_an_edited_contour_is_used_and_never_replaced(study):
    extract(**study)
    path = study["out"] / "contours/b.geojson"
    content = json.loads(path.read_text())
    content["features"][0]["geometry"] = json.loads(box(768))
    edited = json.dumps(content)
    path.write_text(edited)

    assert "its contours" in extract(**study)["b"].reason
    assert extract(**study, redo_changed=True)["b"].patches == 3

    assert run("tile", "--csv", study["csv"], "--out", study["out"], "--overwrite").returncode == 0
    assert path.read_text() == edited
    assert extract(**study)["b"].skipped

    path.unlink()
    assert extract(**study, redo_changed=True)["b"].patches == 2


def test_a_plain_run_leaves_the_parts_of_an_overwrite_run_and_of_a_claim_holder(cohort):
    extract(**cohort)
    stop = threading.Event()

    def stop_at_first_rows(event):
        if isinstance(event, Advanced):
            stop.set()

    run_worker(cohort, stop_at_first_rows, stop, overwrite=True, checkpoint_seconds=0)
    parts = work_files(cohort["out"], ".part")
    assert parts
    assert all(outcome.skipped for outcome in extract(**cohort).values())
    assert work_files(cohort["out"], ".part") == parts

    extract(**cohort, overwrite=True)
    write_files(cohort["out"] / ".work/parts/means/s0", {"x.0-1.part": b""})
    with closing(Claims(cohort["out"] / ".work/claims", 90)) as claims:
        claims.take("s0")
        extract(**cohort)
        assert len(work_files(cohort["out"], ".part")) == 1
    extract(**cohort)
    assert work_files(cohort["out"]) == []


@pytest.mark.parametrize("checkpoint_seconds", [0, 30])
def test_a_slide_that_is_overwritten_in_mid_run_fails_and_leaves_no_rows(tmp_path, checkpoint_seconds):
    path = write_slide(tmp_path / "a.tif", tissue(1024, 1024), compression=None)
    write_bag(tmp_path / "bags/a.h5", columns(1024, 1024))
    options = {"slides": tmp_path, "bags": tmp_path / "bags", "out": tmp_path / "out"}
    events = []

    def overwrite(event):
        events.append(event)
        if isinstance(event, Advanced) and event.position > 20 and event.position - event.embedded <= 20:
            with path.open("r+b") as file:  # between the samples that identify it
                file.seek(200_000)
                file.write(bytes(1000))

    run_worker(options, overwrite, checkpoint_seconds=checkpoint_seconds)
    assert any("changed while it was being read" in getattr(event, "reason", "") for event in events)
    assert not list(tmp_path.glob("out/means/h5_files/*"))
    assert not work_files(tmp_path / "out", ".part")


@pytest.mark.parametrize("early", [False, True])
def test_a_shard_with_one_corrected_label_is_not_done(tmp_path, early):
    members = {"pad.bin": bytes(300_000)} | samples(3) | {"z.bin": bytes(3_000_000)}
    options = {"src": write_tar(tmp_path / "src/0.tar", members), "dest": tmp_path / "dest"}
    embed("shards", **options)
    if early:  # such a receipt has no digest of the whole
        (path,) = tmp_path.glob("dest/.wsi-features/means/shards/*/*.json")
        receipt = json.loads(path.read_text())
        receipt.pop("content", None)
        path.write_text(json.dumps(receipt))
        os.utime(path, (0, 0))

    write_tar(options["src"], members)
    assert embed("shards", **options)[0][0].skipped

    write_tar(options["src"], members | {"s0_1.cls": b"7"})
    assert "another shard" in embed("shards", **options)[0][0].reason
    embed("shards", **options, redo_changed=True)
    assert read_tar(tmp_path / "dest/0.tar")["s0_1.cls"] == b"7"


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_files_that_the_program_has_open_are_not_damaged(cohort, mode):
    extract(**cohort)
    with h5py.File(cohort["out"] / "means/h5_files/s0.h5", mode), h5py.File(cohort["bags"] / "s0.h5", mode):
        assert len(BagDataset(cohort["out"])[0]["coords"]) == len(load_features(cohort["out"], "s0").coords) == 36
        assert extract(**cohort)["s0"].skipped
        assert extract("small", **cohort)["s0"].state == "done"


def test_verify_marks_no_slide_that_lacks_only_its_pt_or_is_being_written(cohort):
    extract(**cohort)
    (cohort["out"] / "means/pt_files/s0.pt").unlink()
    (cohort["out"] / "means/pt_files/s1.pt").write_bytes(b"PK")
    with closing(Claims(cohort["out"] / ".work/claims", 90)) as claims:
        claims.take("s1")
        assert main(["verify", str(cohort["out"])]) == 1
    assert not (cohort["out"] / "means/faults").exists()
    assert all(outcome.skipped for outcome in extract(**cohort).values())


def test_an_empty_slide_stays_empty_when_deleted_and_is_tiled_again_when_replaced(study, tmp_path, capsys):
    write_slide(tmp_path / "b.svs", glass(600, 600))
    extract(**study)
    (tmp_path / "b.svs").unlink()
    assert extract(**study)["b"].state == extract("small", **study)["b"].state == "empty"
    assert run("tile", "--csv", study["csv"], "--out", study["out"]).returncode == 0

    write_slide(tmp_path / "b.svs", section())
    assert states(study["out"], capsys)["b", "means"] == "pending"
    assert extract(**study)["b"].state == "done"


@pytest.mark.parametrize(("other", "words"), [({"patch_size": 128}, "another grid"), ({"icc": True}, "another run")])
def test_a_run_with_other_settings_is_refused_even_before_the_first_has_written_anything(study, other, words):
    refusals = []

    def start_another(event):
        if isinstance(event, Holding) and not refusals:
            with pytest.raises(WsiFeaturesError, match=words) as refusal:
                extract(**study, **other)
            refusals.append(refusal)

    run_worker(study, start_another)
    assert refusals
    assert all(outcome.skipped for outcome in extract(**study).values())


def test_a_worker_that_waited_sees_a_slide_that_nfs_still_remembers_as_missing(cohort, tmp_path, monkeypatch):
    extract(**cohort)
    (cohort["out"] / "means/.index.json.gz").unlink()  # the other worker has not saved it yet
    hidden = {cohort["out"] / "means/h5_files"}
    events = []
    exists = Path.exists
    scandir = os.scandir

    def refreshing_scandir(folder):
        """A listing shows the folder's files again, but only once the worker has claimed a slide."""
        if Holding("s1", False) in events:
            hidden.discard(folder)
        return scandir(folder)

    monkeypatch.setattr(Path, "exists", lambda path: path.parent not in hidden and exists(path))
    monkeypatch.setattr(files.os, "scandir", refreshing_scandir)

    run_worker(cohort, events.append)
    assert not hidden
    assert not any(isinstance(event, Advanced) for event in events)


def test_other_tools_files_are_never_replaced_unasked(study, tmp_path, capsys):
    out = study["out"]
    write_files(out, {"report.html": b"mine", "overlays/b.jpg": encoded(tissue(9, 9), "JPEG"), "means/pt_files/x": b""})
    torch.save(torch.ones(2, 3), out / "means/pt_files/a.pt")
    theirs = {path: path.read_bytes() for path in out.rglob("*.*")}

    assert "another tool" in extract(**study)["a"].reason
    assert main(["report", str(out)]) == 2
    assert {path: path.read_bytes() for path in theirs} == theirs

    for name in ("means/h5_files/b.h5", "patches/b.h5"):
        (out / "means/h5_files/b.h5").unlink(missing_ok=True)
        with h5py.File(out / name, "w") as h5:
            h5["feats"] = np.ones(3)
        assert "another tool" in extract(**study)["b"].reason
        assert list(h5py.File(out / name)) == ["feats"]


def test_an_images_place_that_holds_another_file_is_left_alone(tmp_path):
    root = write_files(tmp_path / "in", {name: encoded(tissue(9, 9)) for name in ("a.png", "b.png")})
    (tmp_path / "means").mkdir()
    torch.save(torch.ones(1), tmp_path / "means/a.png.pt")

    (outcome,), _ = embed("images", root=root, out=tmp_path)
    assert outcome.embedded == 1
    assert outcome.losses[0][0] == "a.png"
    assert len(torch.load(tmp_path / "means/a.png.pt")) == 1

    assert embed("images", root=root, out=tmp_path, overwrite=True)[0][0].embedded == 2


def test_check_and_tile_use_an_own_encoders_grid(study, capsys):
    words = ["--csv", str(study["csv"]), "--out", str(study["out"]), "--encoder", model("wide"), "--overlap", "300"]
    assert main(["check", *words]) == 0
    assert "of 512 px at 1 µm/px" in capsys.readouterr().out

    assert main(["tile", *words]) == 0
    shutil.rmtree(study["out"] / "overlays")
    assert extract("wide", **study, overlap=300)["b"].state == "done"
    assert not (study["out"] / "overlays").exists()


def test_status_and_verify_serve_a_folder_of_tiles(study, tmp_path, capsys):
    write_slide(tmp_path / "blank.svs", glass(600, 600))
    study["csv"].write_text("slide_id,mask\na,m.json\nb,\nblank,\ngone,\n")
    assert main(["tile", "--csv", str(study["csv"]), "--out", str(study["out"])]) == 1
    assert list(states(study["out"], capsys).values()) == ["done", "done", "empty", "failed"]
    assert main(["verify", str(study["out"])]) == 1
    assert "4 slides, 1 fault" in capsys.readouterr().out

    (tmp_path / "m.json").write_text(box(512))
    (tmp_path / "b.svs").unlink()
    assert list(states(study["out"], capsys).values())[:2] == ["pending", "done"]


def test_status_names_an_image_that_failed_or_has_changed(tmp_path, capsys):
    root = write_files(tmp_path / "in", {"a.png": encoded(tissue(9, 9)), "b.png": encoded(tissue(9, 9)), "c.png": b"x"})
    embed("images", root=root, out=tmp_path / "out")
    write_files(root, {"b.png": encoded(glass(9, 9))})
    assert list(states(tmp_path / "out", capsys).values()) == ["done", "pending", "failed"]
    assert main(["status", str(tmp_path / "out")]) == 1
    assert "c.png: It is not an image" in capsys.readouterr().out
