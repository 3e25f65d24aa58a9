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
    assert bool(written) == fits
    assert ("overflow" in (tmp_path / "to/left_out.csv").read_text()) != fits
    for path in written:
        with h5py.File(path) as h5:
            assert (h5["feats"][:] == np.float16(value)).all()


def test_of_equally_similar_patches_the_earlier_comes_first(tmp_path):
    forge_features(tmp_path, "resnet18", dict.fromkeys("abc", np.ones((2, 4))))
    found = similar_patches(tmp_path, "b", (0, 0), k=4)
    assert list(zip(found.slide_id, found.x, strict=True)) == [("a", 0), ("a", 256), ("b", 256), ("c", 0)]
