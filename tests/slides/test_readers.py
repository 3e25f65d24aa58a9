"""The readers' pixels and resolutions, and what they do with damaged or unusual files."""

import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support import DATA, columns, damage_tile, needs_data, read_region, tissue, write_slide
from wsi_features.base.errors import ItemError, UnitError
from wsi_features.slides.bags.patches import SlidePatches
from wsi_features.slides.grid import PatchGrid
from wsi_features.slides.readers import open_slide
from wsi_features.slides.readers.decoding.tiles import TiledLevel
from wsi_features.slides.readers.resolution import resolution_of

PIXELS = tissue(700, 520)


def rgba(pixels):
    return np.asarray(Image.fromarray(pixels).convert("RGBA"))


@pytest.fixture(scope="module")
def pyramids(tmp_path_factory):
    """A slide in each codec, opened by us and by OpenSlide."""
    folder = tmp_path_factory.mktemp("pyramids")
    kinds = {
        "ycbcr.svs": {},
        "rgb.svs": {"compressionargs": {"outcolorspace": "rgb"}, "subsampling": (1, 1)},
        "j2k.svs": {"compression": 33005},
        "deflate.tif": {"compression": "zlib", "predictor": True},
        "raw.tif": {"compression": None, "tile": 96},
    }
    paths = [
        write_slide(folder / name, PIXELS, downsamples=(1, 2, 4.1), **{"tile": 112} | options)
        for name, options in kinds.items()
    ]
    return [(open_slide(path), openslide.OpenSlide(path)) for path in paths]


@given(level=st.integers(0, 2), x=st.integers(-80, 760), y=st.integers(-80, 560), size=st.integers(1, 300))
def test_any_patch_has_exactly_openslides_pixels(pyramids, level, x, y, size):
    for ours, theirs in pyramids:
        expected = theirs.read_region((x, y), level, (size, size))
        np.testing.assert_array_equal(rgba(ours.read_patch(level, x, y, size)), expected)


def test_those_slides_take_the_fast_route(pyramids):
    for ours, _ in pyramids:
        for level in range(3):
            assert ours._direct_level(level)


@needs_data
@pytest.mark.parametrize(
    ("name", "fast"),
    [
        ("CMU-1-Small-Region.svs", True),
        ("tcga-cr-7395-01a-01-ts1.svs", True),
        ("1065626.svs", True),
        ("slaid-patch.tif", False),
        ("test3-TRITC 2 (560).ndpi", True),
        ("dicom/highdicom/sm_image.dcm", True),
        ("dicom/camelyon_jpeg/multi_frame_jpeg_camelyon_challenge_image.dcm", True),
    ],
)
def test_real_slides_have_exactly_openslides_pixels(name, fast):
    with open_slide(DATA / "slides" / name) as slide:
        assert bool(slide._direct_level(0)) == fast
        for level in range(len(slide.info.levels)):
            for x, y in np.random.default_rng(0).integers(0, slide.info.levels[0][:2], (8, 2)).tolist():
                expected = read_region(DATA / "slides" / name, (x, y), level, 300)
                np.testing.assert_array_equal(rgba(slide.read_patch(level, x, y, 300)), expected)


@needs_data
@pytest.mark.parametrize(
    ("name", "level"), [("1065626.svs", 0), ("1065626.svs", 1), ("tcga-cr-7395-01a-01-ts1.svs", 1)]
)
def test_fast_pixels_stay_within_rounding_of_openslide_and_do_without_it(name, level, monkeypatch):
    mean_tolerance = 0.01 if name.startswith("tcga") else 0.8
    with open_slide(DATA / "slides" / name, fast_pixels=True) as slide:
        assert slide._direct_level(level)
        monkeypatch.delattr(type(slide), "_read_region")
        for x, y in np.random.default_rng(0).integers(1000, 2800, (8, 2)).tolist():
            expected = np.asarray(read_region(DATA / "slides" / name, (x, y), level, 256))[..., :3]
            error = np.abs(slide.read_patch(level, x, y, 256).astype(int) - expected)
            assert error.max() <= 3
            assert error.mean() < mean_tolerance


@pytest.mark.parametrize("shuffled", [False, True])
def test_each_tile_is_decoded_once_whatever_the_order(tmp_path, monkeypatch, shuffled):
    coords = np.array(columns(1500, 1500, step=100))
    if shuffled:
        coords = np.random.default_rng(0).permutation(coords)
    slide = open_slide(write_slide(tmp_path / "a.svs", tissue(1500, 1500)))
    patches = SlidePatches(slide, PatchGrid(coords, 0, 140, 140, 140), "black", icc=False)
    decoded = []
    cache_sizes = []
    decode = TiledLevel._decode

    def counting(level, index, *rest):
        decoded.append(index)
        cache_sizes.append(len(level._cache))
        return decode(level, index, *rest)

    monkeypatch.setattr(TiledLevel, "_decode", counting)
    patches.expect(patches.order)  # it decodes a sample, which the patches then share
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(patches.read, patches.order))

    # The slide has 12 rows of 12 tiles, of which at most three rows wait in the cache.
    assert Counter(decoded) == dict.fromkeys(range(12 * 12), 1)
    assert max(cache_sizes) <= 3 * 12
    assert not slide._direct_level(0).tiles._cache


@pytest.mark.parametrize("level", [0, 1])
def test_a_damaged_tile_costs_only_the_patches_on_it_in_any_thread(tmp_path, level):
    path = write_slide(tmp_path / "a.svs", tissue(1001, 1001), downsamples=(1, 2))
    damage_tile(path, 1, page=level, filler=b"\xff\xd9" if level else b"\0")
    side = 128 << level  # of a tile, at level 0
    places = [(x * side + 9, y * side + 9) for y, x in product(range(3), range(3))] * 4

    def read(place):
        try:
            return slide.read_patch(level, *place, 100)
        except ItemError:
            return None

    with open_slide(path) as slide, ThreadPoolExecutor(4) as pool:
        for place, pixels in zip(places, pool.map(read, places), strict=True):
            if place == (side + 9, 9):
                assert pixels is None
            else:
                np.testing.assert_array_equal(rgba(pixels), read_region(path, place, level, 100))


@pytest.mark.parametrize("index", range(9))
def test_a_zeroed_tile_is_noticed_even_where_openslide_overlooks_it(tmp_path, index):
    path = write_slide(tmp_path / "a.svs", tissue(384, 384, index))
    damage_tile(path, index)
    with open_slide(path) as slide, pytest.raises(ItemError):
        slide.read_patch(0, index % 3 * 128, index // 3 * 128, 128)


def test_raw_tiles_of_a_size_that_openslide_fails_on(tmp_path):
    with open_slide(write_slide(tmp_path / "a.tif", PIXELS, tile=240, compression=None)) as slide:
        np.testing.assert_array_equal(slide.read_patch(0, 100, 100, 300), PIXELS[100:400, 100:400])


@pytest.mark.parametrize("name", ["a.svs", "a.tif"])
def test_unscanned_tiles_are_transparent_as_in_openslide(tmp_path, name):
    tile = imagecodecs.jpeg8_encode(PIXELS[:128, :128].copy())
    tiles = iter([tile, tile, b"", tile])  # the bottom left one is unscanned
    description = "Aperio x|MPP = 0.5" if name.endswith("svs") else ""
    tifffile.imwrite(
        tmp_path / name,
        tiles,
        shape=(256, 256, 3),
        dtype="u1",
        tile=(128, 128),
        compression="jpeg",
        description=description,
        metadata=None,
    )

    with open_slide(tmp_path / name) as slide:
        pixels = slide.read_patch(0, 60, 60, 128)

    assert pixels[-1, 0, 3] == 0
    np.testing.assert_array_equal(pixels, read_region(tmp_path / name, (60, 60), 0, 128))


def write_ome(path, layout, names=None, **options):
    metadata = {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.25}
    options.update(tile=(128, 128), photometric="rgb")
    if layout == "pages":
        options["photometric"] = "minisblack"
        metadata["axes"] = "CYX"
        if names:
            metadata["Channel"] = {"Name": names}
    elif layout == "planar":
        options["planarconfig"] = "separate"

    full = PIXELS[..., ::-1] if names == ["Blue", "Green", "Red"] else PIXELS
    half = full[::2, ::2]
    if layout != "interleaved":
        full = np.moveaxis(full, 2, 0)
        half = np.moveaxis(half, 2, 0)
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(full, subifds=1, metadata=metadata, **options)
        tiff.write(half, subfiletype=1, **options)
    return path


@pytest.mark.parametrize(
    ("layout", "names", "compression"),
    [
        ("interleaved", None, "zlib"),
        ("interleaved", None, "jpeg"),
        ("planar", None, "lzw"),
        ("pages", None, None),
        ("pages", ["R", "G", "B"], "jpeg"),
        ("pages", ["Blue", "Green", "Red"], "zstd"),
    ],
)
def test_ome_tiff_has_its_true_colours_levels_and_mpp(tmp_path, layout, names, compression):
    path = write_ome(tmp_path / "a.ome.tiff", layout, names, compression=compression)
    tolerance = 9 if compression == "jpeg" else 0

    with open_slide(path) as slide:
        assert [level.downsample for level in slide.info.levels] == [1, 2]
        assert slide.info.mpp == (0.25, 0.25)
        for level, expected in ((0, PIXELS[40:240, 100:300]), (1, PIXELS[40:440:2, 100:500:2])):
            error = np.abs(slide.read_patch(level, 100, 40, 200).astype(int) - expected).mean()
            assert error <= tolerance


@pytest.mark.parametrize(
    "options", [{}, {"rowsperstrip": 7}, {"rowsperstrip": 48, "compression": "lzw"}, {"planarconfig": "separate"}]
)
def test_striped_tiff(tmp_path, options):
    pixels = np.moveaxis(PIXELS, 2, 0) if "planarconfig" in options else PIXELS
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb", **options)
    with open_slide(tmp_path / "a.tif") as slide:
        np.testing.assert_array_equal(slide.read_patch(0, 33, 320, 200), PIXELS[320:, 33:233])
        assert slide.info.mpp is None


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".bmp"])
def test_pictures(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    Image.fromarray(PIXELS).save(path, dpi=(72, 72))

    with open_slide(path) as slide, Image.open(path) as image:
        for x, y in ((10, 20), (650, -30), (900, 900)):
            expected = image.convert("RGBA").crop((x, y, x + 99, y + 99))
            np.testing.assert_array_equal(rgba(slide.read_patch(0, x, y, 99)), expected)
        assert slide.info.mpp is None


def truncated(path):
    write_slide(path, PIXELS)
    path.write_bytes(path.read_bytes()[:60])


@pytest.mark.parametrize(
    ("name", "make", "words"),
    [
        ("a.ome.tif", lambda path: write_ome(path, "pages", ["DAPI", "FITC", "CY5"]), "not a brightfield RGB.*DAPI"),
        ("a.ome.tif", lambda path: tifffile.imwrite(path, np.zeros((5, 64, 64), "u2")), "not a brightfield RGB"),
        ("a.tif", lambda path: write_slide(path, PIXELS[..., 0]), "not a brightfield RGB"),
        (
            "a.tif",
            lambda path: tifffile.imwrite(path, PIXELS.astype("f4"), photometric="rgb"),
            "not a brightfield RGB.*float32",
        ),
        ("a.png", lambda path: Image.new("L", (9, 9)).save(path), "not a brightfield RGB"),
        ("a.png", lambda path: Image.new("1", (13_000, 13_000)).save(path), "vips tiffsave"),
        ("a.png", lambda path: Image.new("1", (20_000, 20_000)).save(path), "vips tiffsave"),
        ("a.mrxs", lambda path: Image.new("RGB", (9, 9)).save(path, "JPEG"), "companion folder"),
        ("a.isyntax", lambda path: path.write_text("<DataObject>"), "unsupported.*OME-TIFF"),
        ("a.svs", lambda path: path.touch(), "empty file"),
        ("a.svs", truncated, "damaged"),
    ],
)
def test_what_cannot_be_read_says_so(tmp_path, name, make, words):
    make(tmp_path / name)
    with pytest.raises(UnitError, match=words):
        open_slide(tmp_path / name)


@pytest.mark.parametrize(
    ("x", "y", "shown"),
    [(352.8, 352.8, "352.8"), (1000, 1000, "1000"), (0.025, 0.025, "0.025"), (0.25, 0.5, "0.25 in x")],
)
def test_an_implausible_mpp_is_not_believed_and_the_list_corrects_it(tmp_path, x, y, shown):
    path = write_slide(tmp_path / "a.tif", PIXELS, resolution=(1e4 / x, 1e4 / y))
    with open_slide(path) as slide, pytest.raises(UnitError, match=f"{shown}.*mpp column"):
        resolution_of(slide.info, None).required()
    assert resolution_of(slide.info, 0.25).required() == 0.25


@needs_data
def test_the_real_striped_tiff_equals_pillows_reading(tmp_path):
    path = shutil.copy(DATA / "slides" / "kidney-48-5.tif", tmp_path / "k.tif")
    with open_slide(path) as slide, Image.open(path) as image:
        np.testing.assert_array_equal(slide.read_patch(0, 250, 450, 256), image.crop((250, 450, 506, 706)))


@pytest.mark.parametrize(("unit", "pixels"), [("CENTIMETER", 20_000), ("MILLIMETER", 2000), ("MICROMETER", 2)])
def test_a_striped_tiffs_resolution_in_each_of_tifffiles_units(tmp_path, unit, pixels):
    tifffile.imwrite(tmp_path / "s.tif", tissue(64, 64), resolution=(pixels, pixels), resolutionunit=unit)
    with open_slide(tmp_path / "s.tif") as slide:
        assert slide.info.mpp == (0.5, 0.5)
