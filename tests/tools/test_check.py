import json
import re

import pytest

from benchmarks import stand_in
from tests.support import (
    DATA,
    extract,
    extract_arguments,
    glass,
    model,
    needs_data,
    run,
    tissue,
    write_bag,
    write_slide,
)
from wsi_features.base.options.extracting import Models
from wsi_features.cli.main import main
from wsi_features.jobs.job import Job
from wsi_features.tools.check.preflight import check


def findings_for(slides):
    preflights = check(Job.from_options(slides=slides).slides, Models())
    return preflights[""].slides  # without --grid, the one grid has no name


def test_every_row_is_resolved_or_explained_without_a_model_or_a_file_written(tmp_path):
    write_slide(tmp_path / "a.svs", tissue(1024, 512), 0.25)
    write_slide(tmp_path / "b.tif", tissue(512, 512), None)
    write_slide(tmp_path / "c.svs", tissue(512, 512), None)
    write_slide(tmp_path / "dark.svs", glass(512, 512) // 20)
    (tmp_path / "list.csv").write_text("slide_id,mpp\na,\nb,0.5\nc,\ndark,\ngone,\n")

    result = run("check", "--csv", "list.csv", "--json", cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 1
    assert " torch\n" not in result.stderr
    assert not (tmp_path / "features").exists()

    report = json.loads(result.stdout)
    a, b, *failed = report["slides"]
    assert a["scanner"] == "aperio"
    assert a["mpp"] == 0.25
    assert a["mpp_source"] == "scanner"
    assert a["field_of_view_um"] == 128
    assert a["patches"] == 2
    assert b["mpp_source"] == "list"
    assert b["patches"] == 4
    for row, words in zip(failed, ("resolution", "fluorescence", "not found"), strict=True):
        assert not row["ok"]
        assert words in row["reason"]
        assert row["remedy"]
    # Six patches, each with 1,024 float32 values in the .h5 and again in the .pt.
    assert report["disk_bytes"] == pytest.approx(6 * 2 * 1024 * 4, rel=0.01)


def test_mixed_resolutions_and_foreign_bags_are_flagged(cohort, tmp_path, caplog):
    write_slide(tmp_path / "s1.svs", tissue(300, 300), 0.25)
    write_slide(tmp_path / "s2.svs", tissue(300, 300))
    write_bag(cohort["bags"] / "s2.h5", [(0, 0)], level_dim=(400, 400))

    result = run("check", "--slides", tmp_path, "--bags", cohort["bags"])
    assert "Mixed resolutions: a patch spans from 16 µm (s1) to 32 µm (s0)" in result.stdout
    assert "s2: The bag's level_dim" in result.stdout
    assert "2 of 3 slides ready: 52 patches" in result.stdout

    extract(**cohort)
    assert "Mixed resolutions" in caplog.text


def test_a_large_cohort_is_estimated_from_a_sample_but_all_of_it_is_looked_at(tmp_path, monkeypatch):
    monkeypatch.setattr("wsi_features.tools.check.preflight._SEGMENTED_SLIDES", 1)
    for name, pixels in {"a": tissue(512, 512), "b": tissue(1024, 512), "c": glass(512, 512) // 20}.items():
        write_slide(tmp_path / f"{name}.svs", pixels)
    assert [(finding.patches, finding.estimated, finding.ok) for finding in findings_for(tmp_path)] == [
        (4, False, True),
        (8, True, True),
        (None, False, False),
    ]


@needs_data
def test_the_real_slides():
    findings = findings_for(DATA / "slides")
    assert len({finding.slide_id for finding in findings}) == 8
    assert {finding.slide_id for finding in findings if finding.ok} == {"1065626", "CMU-1-Small-Region", "highdicom"}


def test_measuring_forecasts_the_cohort_and_writes_nothing(cohort, monkeypatch, capsys):
    monkeypatch.setattr("wsi_features.tools.check.forecast._MODEL_SECONDS", 0.3)
    monkeypatch.setenv("TEST_ROW_SECONDS", "0.02")
    assert main(["check", "--measure", "--json", *extract_arguments(cohort)]) == 0
    assert not cohort["out"].exists()

    report = json.loads(capsys.readouterr().out)
    forecast = report["forecast"]
    patches = report["patches"]
    assert 20 < forecast["model_rate"] <= 50  # a patch takes at least TEST_ROW_SECONDS
    assert forecast["cores_per_gpu"] is None
    assert 0.02 * patches <= 3600 * forecast["hours"] < 0.1 * patches
    assert forecast["disk_bytes"] == patches * (2 * 12 * 4 + 16)  # two copies of 12 float32 values, and the x and y

    arguments = ["check", "--measure", "--csv", str(cohort["csv"]), "--encoder", model("means"), "--threads", "1"]
    assert stand_in.run(stand_in.Device(1e-5, 8), arguments) == 0
    output = capsys.readouterr().out
    assert re.search(r"on 1 GPU and 1 core.\nRequest \d+ cores for each GPU. With 1, it will wait", output)


def test_the_closing_advice_fits_the_device(cohort, monkeypatch, capsys):
    result = run("extract", *extract_arguments(cohort), env={"TEST_ROW_SECONDS": "0.02"})
    assert "It ran on the CPU" in result.stdout
    assert "faster GPUs" not in result.stdout

    arguments = ["extract", "--overwrite", *extract_arguments(cohort, device="cuda")]
    assert stand_in.run(stand_in.Device(0.02, 8), arguments) == 0
    assert "faster GPUs" in capsys.readouterr().out
