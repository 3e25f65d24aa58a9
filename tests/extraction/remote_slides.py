"""Comparing a slide at an address with its copy on the disk."""

import numpy as np

from wsi_features.slides.readers import open_slide
from wsi_features.slides.readers.storage.files import slide_fingerprint


def assert_same_pixels(path, address):
    assert slide_fingerprint(address) == slide_fingerprint(path)
    with open_slide(path) as local, open_slide(address) as remote:
        assert remote.info == local.info
        places = np.random.default_rng(0).integers(-40, local.info.levels[0][:2], (8, 2))
        for level, (_, _, downsample) in enumerate(local.info.levels):
            remote.expect(level, places[:4] / downsample, np.array(100))  # the other four are read unannounced
            for x, y in places.tolist():
                np.testing.assert_array_equal(remote.read_patch(level, x, y, 100), local.read_patch(level, x, y, 100))
        assert remote.icc_profile() == local.icc_profile()
