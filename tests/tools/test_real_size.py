"""The quick ways that real sizes need give what the plain ways do."""

import h5py
import numpy as np
import pytest

from tests.support import forge_features
from wsi_features import similar_patches
from wsi_features.cli.main import main


@pytest.mark.parametrize(("value", "fits"), [(65_519, True), (65_520, False), (-1e9, False), (1e-12, True)])
def test_stamp_leaves_out_only_what_float16_cannot_hold(tmp_path, value, fits):
    forge_features(tmp_path / "out", "resnet18", {"a": np.full((3, 40), value), "b": np.ones((3, 40))})
    main(["export", str(tmp_path / "out"), "--format", "stamp", "--to", str(tmp_path / "to")])

    written = list(tmp_path.glob("to/*/a.h5"))
    left_out = (tmp_path / "to/left_out.csv").read_text()
    if fits:
        assert "overflow" not in left_out
        (path,) = written
        with h5py.File(path) as h5:
            assert (h5["feats"][:] == np.float16(value)).all()
    else:
        assert "overflow" in left_out
        assert written == []


def test_of_equally_similar_patches_the_earlier_comes_first(tmp_path):
    forge_features(tmp_path, "resnet18", dict.fromkeys("abc", np.ones((2, 4))))
    nearest = similar_patches(tmp_path, "b", (0, 0), k=4)
    assert list(nearest.slide_id) == ["a", "a", "b", "c"]
    assert list(nearest.x) == [0, 256, 256, 0]
