"""DICOM whose colour tag agrees with its frames, or contradicts them."""

import cv2
import imagecodecs
import numpy as np
import pytest
from pydicom import uid

from benchmarks.writers import aperio_ycbcr_tile, write_dicom
from tests.made_up_slides import tiles_of
from tests.support import extract, glass, run, tissue
from wsi_features.slides.readers import open_slide
from wsi_features.slides.readers.decoding.dicom_tiles import Instance

PIXELS = np.hstack([tissue(192, 192), glass(192, 192)])


def as_ycbcr(tile):
    return cv2.cvtColor(tile, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]].copy()


def jpeg_2000(tile, mct):
    return imagecodecs.jpeg2k_encode(tile, codecformat="J2K", mct=mct, reversible=True)


FRAMES = {
    "jfif": lambda tile: imagecodecs.jpeg8_encode(tile, 95),
    "rgb jpeg": lambda tile: imagecodecs.jpeg8_encode(tile, 95, colorspace="RGB", outcolorspace="RGB"),
    "j2k with its transform": lambda tile: jpeg_2000(tile, True),
    "j2k of rgb": lambda tile: jpeg_2000(tile, False),
    "j2k of ycbcr": lambda tile: jpeg_2000(as_ycbcr(tile), False),
    "j2k subsampled": aperio_ycbcr_tile,
}


def frames_and_tags():
    """Pair each kind of frame with the tag for RGB, and with its codec's tag for YCbCr."""
    pairs = []
    for name in FRAMES:
        ycbcr_tag = "YBR_ICT" if "j2k" in name else "YBR_FULL_422"
        pairs += [(name, "RGB"), (name, ycbcr_tag)]
    # Nothing in its stream or its tag says YCbCr, so it is left to the warning about odd colours.
    pairs.remove(("j2k of ycbcr", "RGB"))
    return pairs


def write(path, name, tag):
    syntax = uid.JPEG2000 if "j2k" in name else uid.JPEGBaseline8Bit
    write_dicom(path, tiles_of(PIXELS, FRAMES[name]), (384, 192), 96, 0.5, syntax=syntax, PhotometricInterpretation=tag)
    return path


@pytest.mark.parametrize(("name", "tag"), frames_and_tags())
def test_the_frames_own_word_counts_for_more_than_the_tag(tmp_path, name, tag):
    with open_slide(write(tmp_path / "a.dcm", name, tag)) as slide:
        patch = slide.read_patch(0, 48, 0, 192)[..., :3]
        np.testing.assert_allclose(patch.mean(axis=(0, 1)), PIXELS[:, 48:240].mean(axis=(0, 1)), atol=2)
        assert slide.info.mpp == (0.5, 0.5)
        assert slide.icc_profile()


def test_verify_finds_a_slide_that_was_embedded_by_its_tag(tmp_path, monkeypatch):
    path = write(tmp_path / "slides/a.dcm", "jfif", "RGB")
    with monkeypatch.context() as patched:
        patched.setattr(Instance, "may_hold_ycbcr", None)
        assert extract(csv=path, out=tmp_path / "out", patch_size=96)["a"].state == "done"

    assert "wrong colours" in run("verify", tmp_path / "out", "--recompute", 1).stdout
