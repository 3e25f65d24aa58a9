"""Other tools' bags of patch coordinates, and the grids that they give."""

import h5py
import numpy as np
import pytest

from tests.support import DATA, needs_data, write_bag
from wsi_features.base.errors import UnitError
from wsi_features.slides.bags.dialects import read_bag
from wsi_features.slides.grid import Level

LEVELS = [Level(8000, 4000, 1), Level(4000, 2000, 2), Level(2000, 1000, 4)]
COORDS = [(900, 20), (10, 700), (10, 20)]


def geometry(grid):
    return grid.level, grid.read_size, grid.size, grid.footprint


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"level": 2, "level_dim": (2000, 1000)}, (2, 256, 256, 1024)),
        ({"level": 1, "level_dim": (2000, 1000), "downsample": (4, 4)}, (2, 256, 256, 1024)),
        ({"custom_downsample": 2}, (0, 512, 256, 512)),
        ({"custom_downsample": 2, "target_patch_size": 128}, (0, 256, 128, 256)),
        ({"patch_size_to_resize_to_for_desired_mpp": 224}, (0, 256, 224, 256)),
        ({"level0_magnification": 40, "target_magnification": 20.0}, (1, 256, 256, 512)),
        ({"level0_magnification": 60, "target_magnification": 20.0}, (1, 384, 256, 768)),
    ],
)
def test_dialects(tmp_path, attributes, expected):
    grid = read_bag(write_bag(tmp_path / "a.h5", COORDS, 256, **attributes)).grid(LEVELS)
    assert geometry(grid) == expected
    assert grid.coords.tolist() == [list(corner) for corner in COORDS]


@pytest.mark.parametrize(
    ("coords", "attributes", "words"),
    [
        (COORDS, {"level_dim": (4000, 2000), "downsample": (1, 1)}, "level_dim is 4000 × 2000.*8000 × 4000"),
        (COORDS, {"level": 3}, "wants level 3"),
        (COORDS, {"level": -1}, "patch_level"),
        (COORDS, {"size": 100_000}, "limit"),
        (COORDS, {"size": 0}, "limit"),
        ([(0, 0), (9000, 0)], {}, "outside the slide"),
        (
            COORDS,
            {"level0_magnification": 20, "target_magnification": 20, "level0_width": 5, "level0_height": 5},
            "another slide",
        ),
    ],
)
def test_a_bag_that_does_not_fit(tmp_path, coords, attributes, words):
    with pytest.raises(UnitError, match=words):
        read_bag(write_bag(tmp_path / "a.h5", coords, **attributes)).grid(LEVELS)


def test_a_huge_or_damaged_bag_is_refused_without_reading_it(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as bag:
        bag.create_dataset("coords", (10**11, 2), np.int64, chunks=(1000, 2))
    with pytest.raises(UnitError, match="limit is 10,000,000"):
        read_bag(tmp_path / "a.h5")

    (tmp_path / "a.h5").write_bytes(b"half")
    with pytest.raises(UnitError, match="damaged"):
        read_bag(tmp_path / "a.h5")


def test_the_coordinates_of_stored_pixels_are_brought_to_level_0(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as bag:
        bag["imgs"] = np.zeros((1, 32, 32, 3), np.uint8)
        bag["coords"] = [[10, 20]]
        bag["imgs"].attrs.update(downsample=(4.001, 4.001), level_dim=(1000, 1000), downsampled_level_dim=(500, 500))

    bag = read_bag(tmp_path / "a.h5")

    # The level's downsample of 4 and CLAM's further one of 2 make a factor of 8.
    assert bag.coords.tolist() == [[80, 160]]
    assert bag.footprint == 256


@needs_data
def test_published_bags():
    hs2p = read_bag(DATA / "bags/slide2vec/test-wsi.coordinates.meta.json").grid([Level(46_000, 32_914, 1)])
    arrays = np.load(DATA / "bags/slide2vec/test-wsi.coordinates.npz")
    assert geometry(hs2p) == (0, 444, 224, 444)
    np.testing.assert_array_equal(hs2p.coords.T, [arrays["x"], arrays["y"]])

    clam = read_bag(next(DATA.glob("bags/clam_coords/*.h5"))).grid([Level(14_280, 15_171, 1)])
    assert len(clam.coords) == 1702
    assert geometry(clam) == (0, 256, 256, 256)
