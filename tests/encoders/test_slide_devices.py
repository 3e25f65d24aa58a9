"""Slide encoders on a GPU's route, which PyTorch's device cpu:0 takes too."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from wsi_features.base.errors import ModelError, WorkerError
from wsi_features.encoders.catalogue.user_function import UserFunction
from wsi_features.encoders.slide import whole_bag
from wsi_features.encoders.slide.whole_bag import LargeModel, user_model


class Mean(nn.Module):
    """`fault` may raise, or return a factor for the answer."""

    width = 4

    def __init__(self, fault=lambda features: 1):
        super().__init__()
        self.fault = fault

    def forward(self, features, coords, side):
        return features.mean(dim=0) * self.fault(features)


def bag(count):
    return [SimpleNamespace(coords=np.zeros((count, 2), int), side=1, blocks=lambda: [np.ones((count, 4), np.float32)])]


def raising(error, least_patches=0):
    def fault(features):
        if len(features) >= least_patches:
            raise error
        return 1

    return fault


@pytest.mark.parametrize(
    ("device", "error", "used"), [("cpu:0", 1e-4, "tf32"), ("cpu:0", 0.02, "fp32"), ("cpu", 1e-4, "fp32")]
)
def test_tensor_cores_are_kept_only_where_they_give_the_cpus_values(device, error, used):
    def off_in_tf32(_):
        return 1 + error if torch.backends.cuda.matmul.allow_tf32 else 1

    model = LargeModel("mean", Mean(off_in_tf32), device)
    assert model.precision == used
    expected = 1 + error if used == "tf32" else 1
    np.testing.assert_allclose(model(bag(3)).vector, expected, rtol=1e-6)


def test_a_card_that_gives_other_values_stops_its_worker():
    factors = iter([1, 2, 2])  # on the CPU, and then on the card in tf32 and in fp32
    with pytest.raises(WorkerError, match="does not give the CPU's answer"):
        LargeModel("mean", Mean(lambda _: next(factors)), "cpu:0")


@pytest.mark.parametrize(
    ("fault", "expected", "words"),
    [
        (raising(torch.AcceleratorError("CUDA error: unspecified launch failure")), WorkerError, "cpu:0 failed"),
        (raising(RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED"), 1000), WorkerError, "cpu:0 failed"),
        (raising(torch.OutOfMemoryError("out of memory")), WorkerError, "even on a small test bag"),
        (lambda _: torch.nan, WorkerError, "not finite for a test bag too"),
        (raising(torch.OutOfMemoryError("out of memory"), 1000), ModelError, "out of memory on 1,000 patches"),
        (raising(ValueError("too long"), 1000), ModelError, "too long"),
    ],
)
def test_a_broken_card_stops_the_worker_and_a_bad_bag_fails_alone(fault, expected, words):
    network = Mean()
    model = LargeModel("mean", network, "cpu:0")
    network.fault = fault
    with pytest.raises(expected, match=words):
        model(bag(1000))


def test_a_bag_is_not_blamed_for_memory_that_other_programs_hold(monkeypatch):
    monkeypatch.setattr(whole_bag, "is_mostly_taken", lambda _: True)
    model = LargeModel("mean", Mean(raising(torch.OutOfMemoryError("out of memory"), 1000)), "cpu:0")
    with pytest.raises(WorkerError, match="is full"):
        model(bag(1000))


def test_a_users_module_on_a_broken_card_stops_the_worker(tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\n"
        "class Broken(torch.nn.Module):\n"
        "    def forward(self, features):\n"
        "        raise torch.AcceleratorError('CUDA error: uncorrectable ECC error')\n"
        "def broken():\n"
        "    return Broken()\n"
    )
    with pytest.raises(WorkerError, match="ECC"):
        user_model(UserFunction(tmp_path / "model.py", "broken"), [], 4, "cpu:0")
