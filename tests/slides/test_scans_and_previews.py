"""A row gets the scan that it names: never another scene, a preview, or the upper bits of its pixels alone."""

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile

from tests.made_up_slides import jpeg, mirax, ventana, without_t_and_z, write_czi
from tests.support import extract, tissue, write_bag, write_slide
from wsi_features import load_features
from wsi_features.base.errors import UnitError
from wsi_features.extraction import status_index
from wsi_features.slides.readers import open_slide
from wsi_features.slides.readers.formats import czi as czi_reader

FIRST = tissue(512, 384, 1)
SECOND = tissue(640, 512, 2)


def whole(path, scene=None):
    with open_slide(path, scene=scene) as slide:
        width, height, _ = slide.info.levels[0]
        return slide.read_block(0, 0, 0, width, height)[..., :3]


def widened(pixels, bits):
    if bits == 8:
        return pixels
    return np.round(pixels * ((2**bits - 1) / 255)).astype(np.uint16)


@pytest.fixture(params=["with T and Z", "without"])
def czi(request, tmp_path):
    """A writer of CZI files. OpenSlide opens only those without the dimensions T and Z."""

    def write(scenes):
        path = write_czi(tmp_path / "a.czi", scenes)
        if request.param == "without":
            without_t_and_z(path)
            pixels, _, _ = scenes[0][0]
            if pixels.shape[2] == 3:
                openslide.OpenSlide(path).close()  # it raises if it cannot open the file
        return path

    return write


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize("corner", [(2000, 700), (100, 100)])
def test_each_scene_of_a_czi_is_its_own(czi, bits, corner):
    path = czi([[(widened(FIRST, bits), (-100, 50), 0)], [(widened(SECOND, bits), corner, 0)]])

    np.testing.assert_array_equal(whole(path, 1), FIRST)
    np.testing.assert_array_equal(whole(path, 2), SECOND)
    with open_slide(path) as slide:
        assert slide.info.mpp == pytest.approx((0.5, 0.5))
        np.testing.assert_array_equal(slide.read_patch(0, *slide.info.scene_corners[1], 512), SECOND[:, :512])
    with pytest.raises(UnitError, match=r"2 scene\(s\), and no scene 3"):
        open_slide(path, scene=3)


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_gaps_in_a_czi_do_not_darken_it(czi, bits):
    path = czi([[(widened(FIRST, bits), (-30, 9), 0), (widened(FIRST, bits), (1970, 9), 0)]])
    np.testing.assert_array_equal(whole(path)[:, 2000:], FIRST)
    with open_slide(path, scene=1) as slide:
        assert slide.info.mpp == pytest.approx((0.5, 0.5))
    with pytest.raises(UnitError, match="no scene 2"):
        open_slide(path, scene=2)


def test_a_grey_czi_is_refused(czi):
    with pytest.raises(UnitError, match="one grey channel"):
        open_slide(czi([[(FIRST[..., :1], (0, 0), 0)]]))


def test_another_tools_bag_counts_on_openslides_canvas(tmp_path):
    path = without_t_and_z(write_czi(tmp_path / "a.czi", [[(FIRST, (0, 0), 0)], [(SECOND, (2000, 700), 0)]]))
    with openslide.OpenSlide(path) as slide:
        write_bag(tmp_path / "bags/a.h5", [(2000, 700)], level_dim=slide.dimensions)

    extract("pixels", slides=tmp_path, bags=tmp_path / "bags", out=tmp_path / "out")

    patch = load_features(tmp_path / "out", "a").features.reshape(64, 64, 3)
    np.testing.assert_array_equal(patch, SECOND[:64, :64])


@pytest.mark.parametrize(("bits", "scene"), [(8, "1"), (12, "")])
def test_what_an_earlier_release_misread_is_not_done(tmp_path, monkeypatch, bits, scene):
    scenes = [[(widened(FIRST, bits), (0, 0), 0)], [(widened(SECOND, bits), (2000, 700), 0)]]
    without_t_and_z(write_czi(tmp_path / "a.czi", scenes))
    write_bag(tmp_path / "bags/a.h5", [(0, 0)])
    (tmp_path / "list.csv").write_text(f"slide_id,tiff_scene\na,{scene}")
    options = {"csv": tmp_path / "list.csv", "bags": tmp_path / "bags", "out": tmp_path / "out"}

    with monkeypatch.context() as earlier:
        earlier.setattr(czi_reader, "instead_of_openslide", lambda *_: None)
        earlier.setattr("wsi_features.slides.readers.OpenSlideSlide.regions", lambda _: [])
        earlier.setattr("wsi_features.slides.doubts.examine_colours", lambda *_, **__: None)
        earlier.setattr(status_index, "_FIELDS", "earlier")
        assert extract(**options)["a"].state == "done"

    assert "earlier release" in extract(**options)["a"].reason
    assert extract(**options, redo_changed=True)["a"].state == "done"
    assert extract(**options)["a"].skipped


def test_an_svs_whose_description_outlived_its_scale_is_in_doubt(tmp_path):
    write_slide(tmp_path / "a.svs", FIRST, mpp=0.25, resolution=(2e4, 2e4), resolutionunit="CENTIMETER")
    assert "description says 0.25" in extract(slides=tmp_path, out=tmp_path / "out")["a"].reason


def test_a_scene_as_pandas_writes_it(tmp_path):
    write_czi(tmp_path / "a.czi", [[(FIRST, (0, 0), 0)], [(SECOND, (2000, 700), 0)]])
    (tmp_path / "list.csv").write_text("slide_id,tiff_scene\na,2.0")
    assert extract(csv=tmp_path / "list.csv", out=tmp_path / "out", patch_size=128)["a"].patches == 20


def test_a_scene_is_one_region_of_openslides_canvas(tmp_path):
    path = ventana(tmp_path / "slides")
    with openslide.OpenSlide(path) as slide:
        for scene, left in ((1, 0), (2, 512)):
            expected = slide.read_region((left, 0), 0, (256, 256)).convert("RGB")
            np.testing.assert_array_equal(whole(path, scene), expected)
    with pytest.raises(UnitError, match="no scene 3"):
        open_slide(path, scene=3)


def test_twelve_bits_in_a_png_or_an_svs(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(widened(FIRST, 12)))
    tifffile.imwrite(tmp_path / "a.svs", widened(FIRST, 12), tile=(128, 128), description="Aperio x", metadata=None)
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(whole(path), FIRST)


@pytest.mark.parametrize(
    "names",
    [
        {},
        {"a.mrxs": "a.MRXS"},
        {"a/Slidedat.ini": "a/slidedat.ini"},
        {"a/Index.dat": "a/INDEX.DAT", "a/Data0000.dat": "a/data0000.dat"},
    ],
)
def test_a_mirax_slide_in_any_letter_case(tmp_path, names):
    mirax(tmp_path, FIRST, SECOND)
    for old, new in names.items():
        (tmp_path / old).rename(tmp_path / new)
    before = sorted(tmp_path.rglob("*"))

    (path,) = tmp_path.glob("a.*")
    np.testing.assert_array_equal(whole(path), FIRST)
    assert sorted(tmp_path.rglob("*")) == before

    (tmp_path / "a").rename(tmp_path / "b")
    with pytest.raises(UnitError, match="lacks its companion folder a,"):
        open_slide(path)


def test_previews_do_not_pass_for_a_scan(tmp_path):
    (tmp_path / "a.vms").write_bytes(jpeg(FIRST))
    tifffile.imwrite(tmp_path / "b.scn", FIRST)
    tifffile.imwrite(tmp_path / "c.svs", FIRST, description="Aperio Image Library\nlabel 512x384", metadata=None)
    bif = ventana(tmp_path / "made").read_bytes()
    (tmp_path / "d.bif").write_bytes(bif.replace(b"iScan", b"jScan"))

    for path in tmp_path.glob("*.*"):
        with pytest.raises(UnitError, match="no scan in it"):
            open_slide(path)


def test_pictures_that_belong_to_a_scan_are_no_slides(tmp_path):
    mirax(tmp_path / "slides", FIRST, SECOND)
    (tmp_path / "slides/a").rename(tmp_path / "slides/misnamed")
    for name in ("b.vms", "b(1,0).jpg", "b_map2.jpg", "a_label.jpg", "misnamed/x.jpg", "b2.jpg"):
        (tmp_path / "slides" / name).write_bytes(jpeg(FIRST))
    assert set(extract(slides=tmp_path / "slides", out=tmp_path / "out")) == {"a", "b", "b2"}


def test_the_bif_of_a_ventana_dp_200_is_refused_as_such(tmp_path):
    path = ventana(tmp_path / "slides")
    path.write_bytes(path.read_bytes().replace(b'"RIGHT"', b'"LEFT" '))
    with pytest.raises(UnitError, match=r"unsupported: .*DP 200"):
        open_slide(path)
