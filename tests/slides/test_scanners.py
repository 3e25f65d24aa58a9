"""The other scanners' formats, files with several scenes or planes, and what we cannot read."""

import subprocess
import sys
from itertools import product

import h5py
import numpy as np
import openslide
import pytest
import tifffile
from pylibCZIrw import czi

from tests.made_up_slides import philips, scn, ventana, write_czi, write_zarr
from tests.support import DATA, extract, glass, needs_data, run, section, tissue, write_bag, write_slide
from wsi_features import load_features
from wsi_features.base.errors import UnitError
from wsi_features.base.pixels import WHITE, opaque
from wsi_features.cli.main import main
from wsi_features.slides.readers import open_slide
from wsi_features.slides.readers.storage.files import slide_fingerprint

PIXELS = section(768, 600)
PLANES = PIXELS.transpose(2, 0, 1)
SIZES = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}


def assert_reads_as(path, pixels=PIXELS, mpp=0.5):
    with open_slide(path) as slide:
        np.testing.assert_array_equal(slide.read_patch(0, 100, 150, 400), pixels[150:550, 100:500])
        overhanging = slide.read_patch(0, 700, 500, 128)
        np.testing.assert_array_equal(overhanging[:100, :68, :3], pixels[500:, 700:])
        assert not overhanging[100:].any()
        assert slide.info.mpp == pytest.approx((mpp, mpp))
        return slide.info


@pytest.mark.parametrize("jpeg_xr", [False, True])
def test_czi_is_rgb_and_not_bgr(tmp_path, jpeg_xr):
    path = write_czi(tmp_path / "a.czi", [[(PIXELS, (-300, 70), 0)]], jpeg_xr)
    with czi.open_czi(str(path)) as file:
        np.testing.assert_array_equal(file.read()[..., ::-1], PIXELS)
    assert_reads_as(path)


def test_what_a_czi_has_not_scanned_is_white(tmp_path):
    path = write_czi(tmp_path / "a.czi", [[(PIXELS, (0, 0), 0), (PIXELS, (1000, 0), 0)]])
    with open_slide(path) as slide:
        pixels = slide.read_patch(0, 700, 0, 400)
    assert (pixels[:, 68:300] == 255).all()
    np.testing.assert_array_equal(pixels[:, 300:], PIXELS[:400, :100])


def stack():
    """Three focal planes, of which only the middle one shows tissue."""
    return np.stack([glass(768, 600), PIXELS, glass(768, 600) - 9])


@pytest.mark.parametrize(
    "write",
    [
        lambda path: write_czi(path / "a.czi", [[(pixels, (0, 0), z) for z, pixels in enumerate(stack())]]),
        lambda path: write_zarr(path / "a.zarr", stack().transpose(3, 0, 1, 2)[None], axes="tczyx"),
        lambda path: tifffile.imwrite(
            path / "a.ome.tif", stack(), photometric="rgb", metadata=SIZES | {"axes": "ZYXS"}
        ),
        lambda path: tifffile.imwrite(
            path / "a.ome.tif",
            stack().transpose(3, 0, 1, 2),
            photometric="minisblack",
            metadata=SIZES | {"axes": "CZYX"},
        ),
        lambda path: tifffile.imwrite(
            path / "a.tif", stack(), photometric="rgb", tile=(128, 128), metadata={"axes": "ZYXS", "mpp": 0.5}
        ),
    ],
)
def test_a_z_stack_gives_its_middle_plane_and_says_so(tmp_path, caplog, write):
    write(tmp_path)
    assert_reads_as(*tmp_path.iterdir())

    assert extract(slides=tmp_path, out=tmp_path / "out")["a"].state == "done"
    assert "focal plane 2 of 3" in caplog.text


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize(
    "write",
    [
        lambda path, wide: write_czi(path / "a.czi", [[(wide, (0, 0), 0)]]),
        lambda path, wide: write_zarr(path / "a.zarr", wide.transpose(2, 0, 1)),
        lambda path, wide: tifffile.imwrite(path / "a.ome.tif", wide, byteorder=">", metadata=SIZES),
        lambda path, wide: tifffile.imwrite(
            path / "a.tif", wide, tile=(128, 128), compression=8, metadata={"mpp": 0.5}
        ),
    ],
)
def test_sixteen_bit_rgb_whatever_the_camera_fills_of_it(tmp_path, write, bits):
    write(tmp_path, np.round(PIXELS * ((2**bits - 1) / 255)).astype(np.uint16))
    assert_reads_as(*tmp_path.iterdir())


@pytest.mark.parametrize("options", [{"version": "0.4"}, {"shards": (3, 256, 256)}, {"group": "0", "version": "0.4"}])
def test_ome_zarr_with_its_channels_in_any_order(tmp_path, options):
    path = write_zarr(tmp_path / "a.ome.zarr", PLANES[::-1], labels=("Blue", "Green", "Red"), **options)
    info = assert_reads_as(path)
    assert [level.downsample for level in info.levels] == [1, 2]

    other = write_zarr(tmp_path / "b.ome.zarr", PLANES[::-1, ::-1] - 1, labels=("Blue", "Green", "Red"), **options)
    assert slide_fingerprint(path) != slide_fingerprint(other)

    outcomes = extract(slides=tmp_path, out=tmp_path / "out")
    assert [outcome.state for outcome in outcomes.values()] == ["done"] * 2
    assert main(["verify", str(tmp_path / "out")]) == 0


def test_brightfield_qptiff(tmp_path):
    text = "<PerkinElmer-QPI-ImageDescription><ImageType>{}</ImageType></PerkinElmer-QPI-ImageDescription>".format
    options = {"software": "PerkinElmer-QPI", "metadata": None, "resolutionunit": "CENTIMETER", "compression": "lzw"}
    with tifffile.TiffWriter(tmp_path / "a.qptiff") as tiff:
        tiff.write(PIXELS, tile=(128, 128), description=text("FullResolution"), resolution=(2e4, 2e4), **options)
        tiff.write(PIXELS[::8, ::8], description=text("Thumbnail"), **options)
        tiff.write(PIXELS[::2, ::2], tile=(128, 128), description=text("ReducedResolution"), subfiletype=1, **options)
        tiff.write(glass(200, 90), description=text("Label"), **options)

    info = assert_reads_as(tmp_path / "a.qptiff")
    assert len(info.levels) == 2
    assert info.scenes == 1


@pytest.mark.parametrize(("maker", "vendor"), [(philips, "philips"), (ventana, "ventana"), (scn, "leica")])
@pytest.mark.parametrize("transparent", ["background", "black"])
def test_bounds_and_unscanned_areas_as_openslide_has_them(tmp_path, maker, vendor, transparent):
    path = maker(tmp_path / "slides")
    coords = list(product((40, 104, 230, 500), (40, 230)))
    write_bag(tmp_path / "bags" / "a.h5", coords)
    extract("pixels", slides=path.parent, bags=tmp_path / "bags", out=tmp_path / "out", transparent=transparent)

    with openslide.OpenSlide(path) as slide:
        expected = np.array([slide.read_region(xy, 0, (64, 64)) for xy in coords])
        assert slide.properties["openslide.vendor"] == vendor
    assert 0 < expected[..., 3].mean() < 255  # the patches lie on scanned and on unscanned areas

    stored = load_features(tmp_path / "out", "a")
    background = WHITE if transparent == "background" else None
    on_background = [opaque(pixels, background) for pixels in expected]
    np.testing.assert_array_equal(stored.features.reshape(-1, 64, 64, 3), on_background)
    assert stored.mpp == pytest.approx(0.5)


def two_scenes(folder, kind):
    first = tissue(512, 512, 1)
    second = tissue(768, 256, 2)
    if kind == "czi":
        write_czi(folder / "a.czi", [[(first, (0, 0), 0)], [(second, (3000, 900), 0)]])
    elif kind == "zarr":
        images = {"one": first, "two": second, "label image": first[:99]}
        for number, (name, pixels) in enumerate(images.items()):
            write_zarr(folder / "a.zarr", pixels.transpose(2, 0, 1), group=str(number), name=name)
    else:
        with tifffile.TiffWriter(folder / "a.ome.tif") as tiff:
            for pixels in (first, second):
                tiff.write(pixels, tile=(128, 128), metadata=SIZES)
    return first, second


@pytest.mark.parametrize("kind", ["czi", "zarr", "tiff"])
def test_all_scenes_are_embedded(tmp_path, caplog, kind):
    first, second = two_scenes(tmp_path, kind)
    extract("pixels", slides=tmp_path, out=tmp_path / "out", patch_size=128)

    with h5py.File(tmp_path / "out/patches/a.h5") as file:
        _, second_corner = file["coords"].attrs["scene_corners"]
    second_top = second_corner[1]
    stored = load_features(tmp_path / "out", "a")
    expected = []
    for x, y in stored.coords:
        rows = second[y - second_top :] if y >= second_top else first[y:]
        expected.append(rows[:128, x : x + 128])
    np.testing.assert_array_equal(stored.features.reshape(-1, 128, 128, 3), expected)
    assert len(expected) == 16 + 12  # 4 by 4 patches of the first scene, and 6 by 2 of the second
    assert "2 scenes, which are embedded as one" in caplog.text
    assert main(["verify", str(tmp_path / "out"), "--recompute", "9"]) == 0

    (tmp_path / "list.csv").write_text("slide_id,tiff_scene\na,1\n")
    assert "another bag" in extract("pixels", csv=tmp_path / "list.csv", out=tmp_path / "out")["a"].reason


def test_another_tools_bag_is_for_the_first_scene(tmp_path, caplog):
    two_scenes(tmp_path, "tiff")
    write_bag(tmp_path / "bags" / "a.h5", [(0, 0)], level_dim=(512, 512))
    assert extract(slides=tmp_path, bags=tmp_path / "bags", out=tmp_path / "out")["a"].patches == 1
    assert "let us read 1" in caplog.text


def test_a_scene_without_a_pyramid_is_shrunk_for_the_coarser_levels(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(PIXELS, tile=(128, 128), subifds=1, metadata=SIZES)
        tiff.write(PIXELS[::2, ::2], tile=(128, 128), subfiletype=1)
        tiff.write(PIXELS[:400, :700], tile=(128, 128), metadata=SIZES)

    with open_slide(tmp_path / "a.ome.tif") as slide:
        _, second_top = slide.info.scene_corners[1]
        patch = slide.read_patch(1, 200, second_top + 200, 100)

    halved = PIXELS[200:400, 200:400].reshape(100, 2, 100, 2, 3).mean((1, 3))
    assert np.abs(patch[..., :3] - halved).max() <= 1


@needs_data
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("vsi/vsi-ets-test-jpg2k.vsi", "C405, C488, as in fluorescence"),
        ("czi/RGB-multichannel.czi", "its channels are Bright, Pol_0"),
        ("czi/RGB-8bit.czi", "fluorescence"),
    ],
)
def test_real_fluorescence_is_refused_by_name(tmp_path, name, words):
    (tmp_path / "list.csv").write_text(f"path\n{DATA / 'formats' / name}\n")
    (outcome,) = extract(csv=tmp_path / "list.csv", out=tmp_path / "out", mpp=1).values()
    assert words in outcome.reason


@needs_data
def test_real_files_equal_their_own_libraries_reading():
    import zarr

    path = DATA / "formats/zarr/astronaut.ome.zarr"
    with open_slide(path) as slide:
        expected = zarr.open_array(path / "0/1", mode="r")[0, :, 0].transpose(1, 2, 0)
        np.testing.assert_array_equal(slide.read_block(1, 0, 0, 320, 240), expected)

    path = DATA / "formats/czi/RGB-8bit.czi"
    with open_slide(path) as slide, czi.open_czi(str(path)) as file:
        np.testing.assert_array_equal(opaque(slide.read_block(0, 0, 0, 924, 624), None), file.read()[..., ::-1])


def test_a_healthy_file_that_we_cannot_read_is_never_called_damaged(tmp_path, monkeypatch):
    import zarr

    write_czi(tmp_path / "a.czi", [[(PIXELS, (0, 0), 0)]])
    write_zarr(tmp_path / "b.zarr", PLANES, labels=("DAPI", "CD3", "CD8"))
    zarr.open_group(tmp_path / "c.zarr", mode="w")
    (tmp_path / "d.kfb").write_bytes(b"\xf1\x01\xee\xeeKFB" * 99)
    (tmp_path / "e.isyntax").write_bytes(b"<DataObject>" * 99)
    write_bag(tmp_path / "f.h5", [(0, 0)])
    (tmp_path / "g.vsi").write_bytes(write_slide(tmp_path / "g.tif", PIXELS).read_bytes())
    expected = {
        "b.zarr": "DAPI, CD3, CD8",
        "c.zarr": "unsupported: .* no OME-Zarr",
        "d.kfb": "unsupported: .*OME-TIFF",
        "e.isyntax": "unsupported kind of Philips iSyntax",
        "f.h5": "unsupported: .*bag or features",
        "g.vsi": "lacks its companion folder _g_",
    }

    def assert_refused(name, words):
        with pytest.raises(UnitError, match=words) as caught:
            open_slide(tmp_path / name)
        assert "damaged" not in str(caught.value)

    for name, words in expected.items():
        assert_refused(name, words)

    monkeypatch.setitem(sys.modules, "fastslide", None)  # as if it were not installed
    assert_refused("a.czi", r"\[scanners\]")

    monkeypatch.setitem(sys.modules, "zarr", None)
    assert_refused("b.zarr", r"\[zarr\]")


def test_features_given_as_a_bag_are_unsupported_and_not_damaged(cohort, tmp_path):
    extract(**cohort)
    features_as_bags = cohort | {"bags": cohort["out"] / "means/h5_files", "out": tmp_path / "again"}

    outcome = extract(**features_as_bags)["s0"]

    assert "features, which is unsupported as a bag" in outcome.reason
    assert "patches" in outcome.remedy


PACKAGE = """
import numpy as np

PRESET = {"loader": "timm", "architecture": "resnet10t", "pooling": "mean", "mpp": 0.5, "patch_size": 256,
          "preprocessing": {"resize": 64, "mean": [0.1] * 3, "std": [0.2] * 3}}


class Slide:
    level_downsamples, properties = [1], {"openslide.mpp-x": "0.5"}

    def __init__(self, path):
        self.pixels = np.load(path)
        self.level_dimensions = [self.pixels.shape[1::-1]]

    def read_region(self, corner, level, size):
        return self.pixels[corner[1] :, corner[0] :][: size[1], : size[0]]

    def close(self):
        pass
"""
PROJECT = """
[project]
name = "tiny-scanner"
version = "1"
[project.entry-points."wsi_features.readers"]
npy = "tiny_scanner:Slide"
[project.entry-points."wsi_features.presets"]
tiny_net = "tiny_scanner:PRESET"
broken = "tiny_scanner:ABSENT"
"""


def test_an_installed_package_adds_a_reader_and_a_preset(tmp_path):
    import timm
    from safetensors.torch import save_file

    source = tmp_path / "source"
    source.mkdir()
    (source / "tiny_scanner.py").write_text(PACKAGE)
    (source / "pyproject.toml").write_text(PROJECT)
    install = ["install", "--quiet", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", *install, "--target", tmp_path / "site", source], check=True)

    np.save(tmp_path / "a.npy", PIXELS)
    save_file(timm.create_model("resnet10t").state_dict(), tmp_path / "w.safetensors")
    options = ["--encoder", "tiny_net", "--weights", tmp_path / "w.safetensors", "--backend", "eager"]
    result = run(
        "extract", "--slides", tmp_path, "--out", tmp_path / "out", *options, env={"PYTHONPATH": tmp_path / "site"}
    )

    assert result.returncode == 0, result.stderr
    assert "The preset broken" in result.stderr
    stored = load_features(tmp_path / "out", "a")
    assert stored.features.shape[1] == 512
    assert stored.recipe["preprocessing"]["std"] == [0.2] * 3
