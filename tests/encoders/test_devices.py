"""Choosing devices, with a made-up nvidia-smi, and PyTorch's view of the cards replaced."""

import os

import pytest
import torch

from wsi_features.base.errors import RunError, WorkerError
from wsi_features.encoders.backends import devices

# A card's name, and the two parts of its compute capability.
V100 = ("Tesla V100", 7, 0)
A100 = ("NVIDIA A100", 8, 0)
B200 = ("NVIDIA B200", 10, 0)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Give a function that makes up a machine, and returns the devices chosen on it and the warnings."""
    for name in devices._GRANTS:
        monkeypatch.delenv(name, raising=False)

    def choose(cards, asked="auto", driver=580, cuda="13.0", usable=None, start_error=None):
        lines = "".join(f"echo '{name}, {major}.{minor}, {driver}.65.06'\n" for name, major, minor in cards)
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + lines)
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

        is_available = bool(cards and cuda and driver >= 580 and os.environ.get("CUDA_VISIBLE_DEVICES") != "")
        monkeypatch.setattr(devices, "_may_have_gpu", lambda: bool(cards))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
        counts = [len(cards)]  # NVML's, and then that of CUDA itself

        def start_cuda():
            if start_error:
                raise start_error
            counts.append(usable or len(cards))

        monkeypatch.setattr(torch.cuda, "init", start_cuda)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: counts[-1])
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90", "sm_100", "compute_120"])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: cards[index][0])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: cards[index][1:])
        warnings = []
        return devices.choose_devices(asked, warnings.append), " ".join(warnings)

    return choose


def test_naming_devices(machine):
    cards = [A100, ("NVIDIA L40", 8, 9), ("Future", 13, 0)]
    assert machine(cards, "cuda") == (["cuda:0", "cuda:1", "cuda:2"], "")
    assert machine(cards, "cuda:2,0")[0] == ["cuda:2", "cuda:0"]
    for wrong in ("cuda:3", "gpu"):
        with pytest.raises(RunError, match="--device"):
            machine(cards, wrong)


@pytest.mark.parametrize(
    ("card", "driver", "words"),
    [
        (A100, 550, r"needs NVIDIA's driver 580.*has 550.*pip install .*whl/cu126$"),
        (V100, 580, r"no kernels for the Tesla V100 \(capability 7.0\).*whl/cu126$"),
        (B200, 570, "driver updated to 580"),
        (A100, 515, "driver updated to 525"),
    ],
)
@pytest.mark.parametrize("asked", ["auto", "cuda"])
def test_a_pytorch_that_does_not_fit_is_named_with_the_one_that_does(machine, card, driver, words, asked):
    with pytest.raises(RunError, match=words):
        machine([card], asked, driver)


@pytest.mark.parametrize(("card", "expected"), [(A100, "bf16"), (V100, "tf32")])
def test_bf16_is_chosen_only_where_the_card_has_it(monkeypatch, card, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card[1:])
    assert devices.automatic_precision("bf16", "cuda:0") == expected
    assert devices.automatic_precision("fp16", "cuda:0") == "fp16"
    assert devices.automatic_precision("bf16", "cpu") == "fp32"


@pytest.mark.parametrize("reason", ["out of memory", "CUDA-capable device(s) is/are busy or unavailable"])
def test_a_card_that_refuses_a_context_stops_only_its_worker(reason):
    with pytest.raises(WorkerError, match="is full, or another program"), devices.using_device("cpu:0"):
        raise torch.AcceleratorError(f"CUDA error: {reason}")


def test_a_fault_of_a_cuda_library_stops_the_worker_and_a_models_own_error_does_not():
    with pytest.raises(WorkerError, match="cpu:0 failed: cuDNN error"), devices.using_device("cpu:0"):
        raise RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")
    with pytest.raises(RuntimeError, match="shapes"), devices.using_device("cpu:0"):
        raise RuntimeError("mat1 and mat2 shapes cannot be multiplied")


def test_cards_are_counted_once_cuda_has_started_as_a_mig_slice_needs(machine):
    assert machine([A100] * 4, usable=1) == (["cuda:0"], "")
    with pytest.raises(RunError, match="cannot start CUDA"):
        machine([A100], start_error=RuntimeError("CUDA unknown error"))


def test_one_old_card_among_others_is_left_out(machine):
    chosen, warned = machine([V100, A100])
    assert chosen == ["cuda:1"]
    assert "cuda:0 is not used" in warned


def test_a_job_with_a_gpu_says_so_if_it_runs_on_the_cpu(machine, monkeypatch):
    assert machine([]) == (["cpu"], "")

    chosen, warned = machine([A100], cuda=None)
    assert chosen == ["cpu"]
    assert "built without CUDA" in warned
    assert "whl/cu130" in warned

    monkeypatch.setenv("SLURM_JOB_GPUS", "2")
    _, warned = machine([])
    assert "was given a GPU (SLURM_JOB_GPUS=2)" in warned
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert machine([A100]) == (["cpu"], "")
