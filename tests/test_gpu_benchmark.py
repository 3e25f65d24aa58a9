"""`python -m benchmarks gpu`, which must not fail on the day that a card is at hand."""

import multiprocessing
import os
import re
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch

import benchmarks.gpu
from benchmarks import random_models
from benchmarks.gpu import parts, setup
from benchmarks.gpu.busy_share import BusyShare
from tests.support import ROOT, wait_until


def fake_nvidia_smi(folder, monkeypatch, script):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


def test_every_part_runs_without_a_card_and_prints_its_results(tmp_path, monkeypatch):
    fake_nvidia_smi(tmp_path, monkeypatch, "echo 97")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # the compiler takes a minute, and has tests of its own
    command = [sys.executable, "-m", "benchmarks", "gpu", "--folder", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    printed = dict(re.findall(r"### (\w+)\n(.*?)\n\1 took", result.stdout, re.DOTALL))

    distances = re.findall(r"on cpu:0 in (\w+): ([\d.]+)% from", printed["agreement"])
    assert len(distances) == 8
    assert all(0 < float(percent) < 2 for precision, percent in distances if precision in ("fp16", "bf16"))

    for race in ("resnet50", "vit_l", "jpeg_40x", "jpeg_2000", "compiled"):
        assert re.search(r"wsi-features: [1-9][\d,]* patches/s with 1 worker", printed[race])
        assert re.search(r"tuned loop: [1-9][\d,]* patches/s", printed[race])
    # On a crowded machine, a span as short as these may have no sample.
    assert "worker(s), 97.0% busy\n- target of 95% busy: met" in result.stdout
    assert "patches/s, 97.0% busy" in result.stdout
    assert re.search("target of twice the tuned loop: (met|missed)", printed["resnet50"])

    assert len(re.findall(r"patches/s, [\d.]+ times the first line; 0\.\d+% from", printed["settings"])) == 8
    assert "identical models" in printed["training"]
    assert "titan chose tf32, and is 0.0000% from" in printed["slide_encoders"]
    assert re.search(r"its 300 rows are at most 0\.0\d+% from", printed["kill"])


def test_a_part_that_hangs_or_fails_leaves_the_others_running(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(parts, "_CONTEXT", multiprocessing.get_context("fork"))
    monkeypatch.setattr(benchmarks.gpu, "preload_imports", lambda: None)  # the other tests' forks keep their own
    faulty = {
        "hangs": parts.Part(lambda _, processes: processes.call(time.sleep, 100), 1),
        "crashes": parts.Part(lambda _, processes: processes.call(os._exit, 3), 100),
        "raises": parts.Part(lambda _, processes: processes.call(int, "x"), 100),
        "works": parts.Part(lambda _, processes: parts.report(processes.call(abs, -7)), 100),
    }
    monkeypatch.setattr(benchmarks.gpu, "PARTS", faulty)
    monkeypatch.setattr(benchmarks.gpu, "find_setup", setup.without_card)

    with pytest.raises(SystemExit, match=r"--parts hangs crashes raises$"):
        benchmarks.gpu.gpu(tmp_path, SimpleNamespace(parts=None))
    printed = capsys.readouterr().out
    for words in ("stopped after its 1 s", "ended with the status 3", "ValueError", "- 7"):
        assert words in printed
    assert parts.run_parts(faulty, None, total_seconds=0) == list(faulty)


@pytest.mark.parametrize(("script", "expected"), [('test "$3" = --id=GPU-1 && echo 42', 42), ("echo '[N/A]'", None)])
def test_the_busy_share_is_that_of_the_chosen_card(tmp_path, monkeypatch, script, expected):
    fake_nvidia_smi(tmp_path, monkeypatch, f"touch {tmp_path}/asked; {script}")
    began = time.monotonic()
    with BusyShare("GPU-1") as card:
        wait_until((tmp_path / "asked").exists)
    assert card.between(began, time.monotonic()) == expected
    assert card.between(0, began) is None


def test_the_setup_for_a_card_names_models_that_exist(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="1"))
    on_card = setup.on_cards(tmp_path, ["cuda:0"])
    assert on_card.card_id == "GPU-1"
    assert all(callable(getattr(random_models, name)) for name in on_card.models.values())


def test_random_weights_are_the_same_each_time_and_give_finite_values():
    first = random_models.tiny_vit().state_dict()
    torch.testing.assert_close(first, random_models.tiny_vit().state_dict(), rtol=0, atol=0)

    with torch.no_grad():
        features = random_models.resnet50()(torch.randn(1, 3, 64, 64))
    assert 0 < features.abs().max() < 1000  # far within fp16's range
