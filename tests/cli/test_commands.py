"""The program as a user runs it: its start, its refusals, its progress, its summary and the demo."""

import contextlib
import json
import os
import pty
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT, command, extract, extract_arguments, hub_file, run, tissue, write_bag, write_slide
from wsi_features.api.tally import Tally
from wsi_features.engine.events import Advanced, Outcome, Planned


def test_help_imports_nothing_heavy_and_works_from_any_folder(tmp_path):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / "run_extract.py", "--help"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0
    assert "--csv" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert not {"torch", "numpy", "pandas", "h5py", "rich"} & imported


def test_the_public_api_but_for_the_dataset_is_there_without_torch():
    script = (
        "import sys, wsi_features as w; [getattr(w, name) for name in w.__all__[1:]]; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("extract", "--csv FILE"),
        ("extract --csv nowhere.csv", "Cannot read the list"),
        ("extract --csv list.csv --bags nowhere", "does not exist"),
        ("extract --csv list.csv --bags bags --mpp 1", "the bags decide"),
        ("extract --csv list.csv --max-bad-patches 5", "out of range"),
        ("extract --csv list.csv --encodr x", "did you mean --encoder"),
        ("extract --csv list.csv --shard 3/2", "I/N"),
        ("tile --csv list.csv --overlap 300", "not less than"),
        ("tile --csv list.csv --out list.csv", "Cannot write"),
        ("status bags", "holds no features"),
        ("extract --csv bags --slides list.csv", "The list goes to --csv"),
        ("extract --csv list.csv --encoder uni,conch", "Repeat --encoder"),
        ("extract --csv list.csv --encoder owner/model", "write hf:owner/model"),
        ("extract list.csv", "needs its own option"),
        ("extrakt", "did you mean extract"),
        ("", "mine"),
    ],
)
def test_a_wrong_command_gets_one_message_and_status_2(cohort, tmp_path, words, message):
    result = run(*words.split(), cwd=tmp_path)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "features").exists()


def test_a_wrong_folder_prints_a_screenful_and_a_magnification_as_mpp_is_refused(tmp_path):
    (tmp_path / "list.csv").write_text("slide_id\n" + "".join(f"s{number}\n" for number in range(500)))
    result = run("tile", "--csv", "list.csv", "--mpp", 20, cwd=tmp_path)
    assert result.returncode == 2
    assert "write --mag" in result.stderr

    result = run("tile", "--csv", "list.csv", cwd=tmp_path)
    assert result.returncode == 1
    assert "500 failed" in result.stdout
    assert f"under {tmp_path}." in result.stdout
    assert len((result.stdout + result.stderr).splitlines()) < 60


def test_summary_and_status_name_each_failure_with_its_remedy(cohort, tmp_path):
    write_bag(cohort["bags"] / "[red]x.h5", [(0, 0)])
    write_bag(cohort["bags"] / "none.h5", [])
    cohort["csv"].write_text("slide_id\n[red]x\nnone\ns0\ns1\n")
    result = run("extract", *extract_arguments(cohort))
    assert result.returncode == 1
    assert "\x1b" not in result.stdout + result.stderr
    for words in (
        "[red]x: The slide was not found",
        "Remedy: Correct the row",
        "2 done, 1 empty, 1 failed; 52 patches",
        "Bottleneck",
    ):
        assert words in result.stdout

    shutil.rmtree(cohort["out"] / ".work")
    (cohort["out"] / "means/pt_files/s1.pt").write_bytes(b"PK")
    rows = json.loads(run("status", cohort["out"], "--json").stdout)
    assert [(row["slide_id"], row["encoder"], row["state"], row["patches"], bool(row["reason"])) for row in rows] == [
        ("[red]x", "means", "failed", 0, True),
        ("none", "means", "empty", 0, True),
        ("s0", "means", "done", 36, False),
        ("s1", "means", "pending", 0, True),
    ]

    write_slide(tmp_path / "[red]x.svs", tissue(99, 99))
    extract(**cohort)
    assert "3 done, 1 empty;" in run("status", cohort["out"]).stdout


def test_a_terminal_gets_bars_with_rate_and_time_left(cohort):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "110", "TEST_ROW_SECONDS": "0.04"}
    line = command("extract", *extract_arguments(cohort))
    with subprocess.Popen(line, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        screen = b""
        with contextlib.suppress(OSError):
            while block := os.read(ours, 4096):
                screen += block
    os.close(ours)

    for words in ("━", "patches/s, ", " left", "/36 patches"):
        assert words.encode() in screen


def test_time_left_ignores_skipped_slides_and_repeated_reports(monkeypatch):
    tally = Tally()
    for now, event in [
        (0, Planned({"old": 9999, "a": 99, "b": 99}, ("e",))),
        (0, Outcome("old", "e", "done", skipped=True)),
        (0, Outcome("old", "e", "done", skipped=True)),
        (50, Advanced("a", 10, 100, 10)),
        (54, Advanced("a", 50, 100, 40)),
    ]:
        monkeypatch.setattr("time.monotonic", lambda now=now: now)
        tally.add(event)

    assert tally.finished == 1
    assert tally.pace() == "10 patches/s, 15 s left"  # 40 patches took 4 s, and 149 are to come


def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    hub_file("timm/resnet18.a1_in1k")
    source = shutil.copytree(
        ROOT,
        tmp_path / "source",
        ignore=shutil.ignore_patterns(".*", "demo", "features", "build", "node_modules", "*.egg-info"),
    )
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")

    environment = {"PYTHONPATH": str(tmp_path / "site")}
    first = run("demo", cwd=tmp_path, env=environment)
    assert first.returncode == 0, first.stderr
    assert "resnet18: 6 done" in first.stdout, first.stderr
    assert len(list(tmp_path.glob("demo/resnet18/pt_files/*.pt"))) == 6
    assert run("report", "demo", cwd=tmp_path, env=environment).returncode == 0

    again = run("demo", cwd=tmp_path, env=environment | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "6 skipped" in again.stdout
    assert " torch\n" not in again.stderr
    assert " h5py\n" in again.stderr  # so the imports were listed
