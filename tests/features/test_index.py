"""The index saves opening files, and is never the truth."""

import json
import os
import re
import shutil
import subprocess
from collections import Counter

import pytest

from tests.support import IN_CI, command, extract, extract_arguments, section, tissue, write_slide
from wsi_features.cli.main import main

needs_strace = pytest.mark.skipif(not shutil.which("strace") and not IN_CI, reason="needs strace")


@pytest.fixture
def tiled(tmp_path):
    for number in range(3):
        write_slide(tmp_path / f"slide{number}.svs", section(1024 + 64 * number))
    (tmp_path / "list.csv").write_text("slide_id\nslide0\nslide1\nslide2\n")
    options = {"csv": tmp_path / "list.csv", "out": tmp_path / "out", "patch_size": 64}
    extract(**options)
    return options


def count_opens(log, *arguments):
    """Count how often the kernel opened each file of slide1."""
    trace = ["strace", "-f", "--seccomp-bpf", "-z", "-e", "trace=openat,open", "-o", log]
    subprocess.run([*trace, *command(*arguments)], check=True, capture_output=True)
    return Counter(re.findall(r'([^/]+/slide1\.\w+)"', log.read_text()))


def states(out, capsys):
    main(["status", str(out), "--json"])
    return [row["state"] for row in json.loads(capsys.readouterr().out)]


@needs_strace
def test_a_finished_slide_costs_no_open_and_work_on_it_few(tiled, tmp_path):
    log = tmp_path / "trace"
    out = tiled["out"]
    assert count_opens(log, "status", out) == {}
    assert count_opens(log, "extract", *extract_arguments(tiled)) == {}

    for arguments in (["report", out], ["export", out, "--format=qupath", "--to", tmp_path / "q"]):
        counts = count_opens(log, *arguments)
        assert "h5_files/slide1.h5" in counts
        assert max(counts.values()) <= 3, counts


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("out/means/h5_files/slide1.h5", "pending"),
        ("out/means/pt_files/slide1.pt", "pending"),
        ("slide1.svs", "failed"),
    ],
)
def test_a_change_is_noticed_though_the_size_and_time_are_kept(tiled, tmp_path, capsys, name, state):
    path = tmp_path / name
    before = path.stat()
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert states(tiled["out"], capsys) == ["done", state, "done"]


@pytest.mark.parametrize("harm", ["remove", "cut", "flip", "folder", "stale"])
def test_a_spoilt_index_costs_only_time(tiled, tmp_path, capsys, harm):
    index = tiled["out"] / "means/.index.json.gz"
    content = bytearray(index.read_bytes())
    write_slide(tmp_path / "slide2.svs", tissue(512, 512))
    patches = extract(**tiled, redo_changed=True)["slide2"].patches

    index.unlink()
    if harm == "cut":
        index.write_bytes(content[:50])
    elif harm == "flip":
        content[len(content) // 2] ^= 1
        index.write_bytes(content)
    elif harm == "folder":
        index.mkdir()
    elif harm == "stale":  # it describes slide2 as it was before
        index.write_bytes(content)

    assert states(tiled["out"], capsys) == ["done"] * 3
    assert patches == 64
    assert extract(**tiled)["slide2"].patches == patches
