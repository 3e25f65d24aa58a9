"""The choice of OpenVINO or PyTorch, precision, and the checks that a device must pass."""

import inspect
import logging
import os
import re
import time
from contextlib import suppress
from functools import partial
from operator import attrgetter

import numpy as np
import pytest
import torch
from torch import nn

from tests.models import convolution
from tests.support import relative_distance, tissue
from wsi_features.base.cores import usable_cores
from wsi_features.base.errors import RunError, WorkerError
from wsi_features.encoders.backends import openvino_runner, pytorch_runner
from wsi_features.encoders.backends.arithmetic import float32_arithmetic
from wsi_features.encoders.backends.backend import Backend, Hardware
from wsi_features.encoders.backends.network import Network
from wsi_features.encoders.backends.pytorch_runner import PyTorchRunner
from wsi_features.encoders.encoder import EncoderSpec
from wsi_features.encoders.preprocessing import Preprocessing

RECIPE = Preprocessing(resize=32)
PATCHES = [tissue(32, 32, seed) for seed in range(6)] + [np.zeros((32, 32, 3), np.uint8)]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WSI_FEATURES_CACHE", str(tmp_path))


def plain(module):
    """Return the module's features for PATCHES, computed without our code."""
    images = torch.from_numpy(np.stack(PATCHES)).permute(0, 3, 1, 2).contiguous() / 255
    mean = torch.tensor(RECIPE.mean).view(3, 1, 1)
    std = torch.tensor(RECIPE.std).view(3, 1, 1)
    with torch.no_grad():
        return module.eval()((images - mean) / std).numpy()


def embed(build, devices=("cpu",), precision="fp32", openvino=True):
    """Return the features of PATCHES, and the backend's last message."""
    said = []
    spec = EncoderSpec(name="m", preprocessing=RECIPE, pooling="model", identity={}, build=build)
    backend = Backend(spec, precision, Hardware(devices, 2, 8, openvino), said.append)
    features = backend.submit(PATCHES)()
    return features, said[-1]


def test_a_converted_model_is_true_fp32_and_is_cached_and_a_damaged_cache_is_rebuilt(tmp_path):
    expected = plain(convolution())
    for build in (convolution, lambda: pytest.fail("built again")):
        features, said = embed(build)
        assert "OpenVINO" in said
        assert relative_distance(features, expected) < 1e-5

    (weights,) = tmp_path.glob("openvino/*/model.bin")
    weights.write_bytes(bytes(weights.stat().st_size))
    features, said = embed(convolution)
    assert "OpenVINO" in said
    assert relative_distance(features, expected) < 1e-5
    assert any(weights.read_bytes())


class Branching(nn.Module):
    def forward(self, images):
        return torch.stack([image.mean((1, 2)) if image.mean() > -1.5 else image[:, 0, 0] + 9 for image in images])


class Disagreeing(nn.Module):
    def forward(self, images):
        return images.mean((2, 3)) + torch.compiler.is_exporting()


class Viewing(nn.Module):
    def forward(self, images):
        return images.view(len(images), -1)


@pytest.mark.parametrize(("kind", "openvino"), [(Branching, True), (Disagreeing, True), (Viewing, False)])
def test_pytorch_runs_what_cannot_be_sped_up_safely(kind, openvino, capfd):
    features, said = embed(kind, openvino=openvino)
    assert "PyTorch" in said
    assert relative_distance(features, plain(kind())) < 1e-5
    assert capfd.readouterr() == ("", "")


class Eigenvalues(nn.Module):
    """PyTorch exports it, and OpenVINO has no such operation."""

    def forward(self, images):
        return torch.linalg.eigvalsh(images[:, 0])


def test_a_failed_conversion_leaves_the_programs_logging_as_it_was(caplog):
    caplog.set_level(logging.INFO)
    before = (logging.root.level, list(logging.root.filters), list(logging.root.handlers))
    _, said = embed(Eigenvalues)
    assert "PyTorch" in said
    assert (logging.root.level, logging.root.filters, logging.root.handlers) == before


def test_openvino_has_only_its_silent_telemetry_stub():
    assert openvino_runner.telemetry_utils.tm is openvino_runner.telemetry_stub
    with pytest.raises(ImportError):
        import openvino_telemetry  # noqa: F401


def test_bf16_is_close_to_fp32_and_is_not_fp32():
    features, _ = embed(convolution, precision="bf16")
    assert 1e-4 < relative_distance(features, plain(convolution())) < 3e-2


class Cramped(nn.Module):
    """Runs out of memory on a batch of more than `room` patches."""

    def __init__(self, room):
        super().__init__()
        self.room = room

    def forward(self, images):
        if len(images) > self.room:
            raise torch.OutOfMemoryError
        return images.mean((2, 3))


def test_the_batch_shrinks_with_a_warning_after_running_out_of_memory_and_grows_again(monkeypatch):
    monkeypatch.setattr(pytorch_runner, "_REGROW_SECONDS", 0)
    module = Cramped(1)
    warnings = []
    runner = PyTorchRunner(Network(module, RECIPE), ["cpu"], "fp32", 4, warnings.append)
    assert relative_distance(runner.submit(PATCHES)(), plain(Cramped(9))) < 1e-5
    assert "ran out of memory, so batches of 1 take the place of 4" in warnings[-1]

    module.room = 9
    sizes = []
    module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    runner.submit(PATCHES)()
    assert sizes == [4, 3]

    module.room = 0
    with pytest.raises(RunError, match="even for one patch"):
        runner.submit(PATCHES)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/step", {"job/cpu.max": "350000 100000", "job/step/cpu.max": "max 100000"}, 4),
        ("4:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "400000", "cpu/job/cpu.cfs_period_us": "100000"}, 4),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_threads_follow_the_affinity_mask_and_the_cgroup(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path, tmp_path / "membership") == expected


@pytest.mark.parametrize("setting", ["ieee", "tf32"])
def test_fp32_holds_whatever_the_calling_program_has_set(request, setting):
    convolutions = torch.backends.cudnn.conv
    products = torch.backends.cuda.matmul
    for switch in (convolutions, products):
        request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
        switch.fp32_precision = setting

    with float32_arithmetic("fp32"):
        assert convolutions.fp32_precision == products.fp32_precision == "ieee"
    with float32_arithmetic("tf32"):
        assert convolutions.fp32_precision == products.fp32_precision == "tf32"
    assert convolutions.fp32_precision == products.fp32_precision == setting

    for openvino in (False, True):
        features, _ = embed(convolution, openvino=openvino)
        assert relative_distance(features, plain(convolution())) < 1e-5


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
@pytest.mark.parametrize(
    "setting",
    [
        "",
        "torch.set_float32_matmul_precision('medium'); torch.backends.cudnn.allow_tf32 = False",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'; torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    ],
)
def test_a_model_may_read_the_older_tf32_switches_and_they_are_put_back(precision, setting):
    def switches():
        names = ["cudnn.allow_tf32", "cuda.matmul.allow_tf32", "cudnn.benchmark"]
        names += [f"{name}.fp32_precision" for name in ("cudnn.conv", "cudnn.rnn", "cuda.matmul", "mkldnn.matmul")]
        values = {}
        for name in names:
            with suppress(RuntimeError):
                values[name] = attrgetter(name)(torch.backends)
        return values

    with float32_arithmetic("fp32"):  # undoes the test's own setting
        torch.backends.cudnn.allow_tf32 = True
        exec(setting)
        before = switches()
        with float32_arithmetic(precision, time_kernels=True):
            allowed = precision == "tf32"
            assert torch.backends.cudnn.allow_tf32 is allowed
            assert torch.backends.cuda.matmul.allow_tf32 is allowed
            assert torch.get_float32_matmul_precision() == ("high" if allowed else "highest")
            with torch.backends.cudnn.flags(enabled=False):
                pass
        assert switches() == before


CARD = "cpu:0"  # any name but "cpu" takes a GPU's route


class Faulty(nn.Module):
    """From the moment that it is moved to a device, `fault` is applied to its answers."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.is_moved = False

    def _apply(self, function, *more):
        # `Module.to` passes a closure, whose `device` is None if only the layout changes.
        if inspect.getclosurevars(function).nonlocals.get("device") is not None:
            self.is_moved = True
        return super()._apply(function, *more)

    def forward(self, images):
        means = images.mean((2, 3))
        return self.fault(means) if self.is_moved else means


def test_a_card_proves_itself_and_tf32_on_a_cpu_is_fp32():
    features, said = embed(convolution, [CARD], "bf16")
    assert re.search(
        r"cpu:0, bf16, channels (first|last)(, batch norm folded)?, batches of 4; 0.\d\d% from the CPU's fp32", said
    )
    assert relative_distance(features, plain(convolution())) < 3e-2

    _, said = embed(convolution, precision="tf32")
    assert said == "m: OpenVINO on cpu, fp32"


@pytest.mark.parametrize(
    ("fault", "precision", "words"),
    [
        (lambda rows: rows * 1.01, "fp32", "1.0% off.*may be faulty"),
        (lambda rows: rows * 2, "bf16", "may be faulty"),
        (
            lambda rows: rows * (torch.inf if torch.is_autocast_enabled("cpu") else 1),
            "fp16",
            "--precision bf16 or fp32",
        ),
        (lambda rows: rows + torch.ones(3, device="meta"), "fp32", "fails on cpu:0.*buffer"),
    ],
)
def test_a_card_that_fails_is_not_used(fault, precision, words):
    with pytest.raises(WorkerError, match=words):
        embed(lambda: Faulty(fault), [CARD], precision)


class Picky(nn.Module):
    """Is slow on images in one memory layout."""

    def __init__(self, slow_layout):
        super().__init__()
        self.slow_layout = slow_layout
        self.last_was_slow = None

    def forward(self, images):
        self.last_was_slow = images.is_contiguous(memory_format=self.slow_layout)
        if self.last_was_slow:
            time.sleep(0.05)
        return images.mean((2, 3))


@pytest.mark.parametrize("slow_layout", [torch.channels_last, torch.contiguous_format])
def test_the_layout_that_is_faster_on_the_card_is_chosen(slow_layout):
    module = Picky(slow_layout)
    embed(lambda: module, [CARD])
    assert module.last_was_slow is False
