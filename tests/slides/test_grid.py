"""The arithmetic of patches: their scale, their lattice, and how much of each a region covers."""

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from wsi_features.slides.grid import Level, choose_scale, lattice
from wsi_features.slides.tissue.regions import PolygonRegion, RasterRegion


def pyramid(*downsamples):
    return [Level(int(1e5 / downsample), int(1e5 / downsample), downsample) for downsample in downsamples]


@pytest.mark.parametrize(
    ("downsamples", "wanted", "expected"),
    [
        ((1, 1.9995), 2, (1, 256, 512)),
        ((1, 4.006), 4, (1, 256, 1026)),
        ((1, 4), 2, (0, 512, 512)),
        ((1, 2), 0.5 / 0.265, (0, 483, 483)),
        ((1, 4), 0.5 / 0.59, (0, 217, 217)),
        ((1, 3.9995, 16), 8, (1, 512, 2048)),
        ((1,), 0.5 / 0.485, (0, 256, 256)),
    ],
)
def test_known_scales(downsamples, wanted, expected):
    assert choose_scale(pyramid(*downsamples), wanted, 256) == expected


@given(st.lists(st.floats(1.5, 4.1), max_size=4), st.floats(0.3, 50), st.integers(128, 1024))
def test_the_field_of_view_is_within_five_percent_and_detail_is_not_invented(steps, wanted, size):
    scale = choose_scale(pyramid(1, *np.cumprod(steps)), wanted, size)
    assert abs(scale.footprint - size * wanted) <= 0.05 * size * wanted + 1
    assert scale.level == 0 or scale.read_size >= size


@given(st.integers(1, 5000), st.integers(1, 600), st.floats(0.1, 1))
def test_a_lattice_covers_the_length_with_no_patch_to_spare(length, footprint, stride):
    starts = lattice(length, footprint, max(1, int(footprint * stride)))
    assert starts[0] == 0
    assert starts[-1] < length <= starts[-1] + footprint
    if len(starts) > 1:
        assert starts[-2] + footprint < length


@given(st.integers(0, 19), st.integers(0, 19), st.integers(1, 20), st.integers(1, 90), st.integers(0, 250))
def test_raster_and_polygon_coverage_equal_the_overlap_of_rectangles(left, top, extent, side, y):
    shares = np.zeros((40, 40), np.uint8)
    shares[top : top + extent, left : left + extent] = 255
    box = shapely.box(left * 7.5, top * 6, (left + extent) * 7.5, (top + extent) * 6)
    xs = np.arange(0, 320, 23)
    expected = [box.intersection(shapely.box(x, y, x + side, y + side)).area / side**2 for x in xs]

    for region in (RasterRegion(shares, (7.5, 6)), PolygonRegion(box)):
        np.testing.assert_allclose(region.coverage(xs, y, side), expected, atol=1e-9)
