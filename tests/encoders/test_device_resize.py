"""The resize for a GPU is plain tensor operations, so a CPU can check it too."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from wsi_features.base.pixels import Picture
from wsi_features.encoders.backends import device_resize
from wsi_features.encoders.preprocessing import Preprocessing, Unresized

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def noise(side):
    return np.random.default_rng(side).integers(0, 256, (side, side, 3), np.uint8)


@given(
    side=st.integers(8, 700),
    resize=st.sampled_from([32, 224, 235, 256, 448]),
    margin=st.sampled_from([None, 0, 11, 13]),
    rounds_down=st.booleans(),
    interpolation=st.sampled_from(["bilinear", "bicubic"]),
)
def test_it_gives_the_cpus_pixels(side, resize, margin, rounds_down, interpolation):
    crop = None if margin is None else resize - margin
    steps = Preprocessing(resize=resize, crop=crop, crop_rounds_down=rounds_down, interpolation=interpolation)
    picture = Picture(noise(side), (side, side))
    batch = torch.from_numpy(Unresized(steps).prepare(picture))[None].to(DEVICE)
    resized = device_resize.DeviceResize(steps, DEVICE, pytest.fail)(batch)
    np.testing.assert_array_equal(resized[0].cpu().numpy(), steps.prepare(picture))


def test_a_device_that_gives_other_pixels_leaves_the_resize_to_the_cpu(monkeypatch):
    real = device_resize.exact_resize

    def slightly_wrong(*arguments):
        return lambda patches: real(*arguments)(patches) | 1

    monkeypatch.setattr(device_resize, "exact_resize", slightly_wrong)
    steps = Preprocessing(resize=32)
    warnings = []
    batch = torch.from_numpy(noise(64))[None].to(DEVICE)

    resized = device_resize.DeviceResize(steps, DEVICE, warnings.append)(batch)
    np.testing.assert_array_equal(resized[0].cpu().numpy(), steps.prepare(Picture(noise(64), (64, 64))))
    assert "the CPU resizes" in warnings[0]
