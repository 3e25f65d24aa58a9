"""Every route by which we decode a slide ourselves, held to OpenSlide's very pixels."""

import io
from itertools import product
from unittest import mock

import numpy as np
import openslide
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import wsi_features
from tests.made_up_slides import MAKERS, PIXELS, dicom, ndpi
from tests.support import DATA, damage_tile, extract, model, needs_data, tissue, write_bag, write_slide
from wsi_features import WsiFeaturesError, load_features
from wsi_features.base.errors import ItemError
from wsi_features.base.pixels import WHITE, opaque, resample
from wsi_features.cli.main import main
from wsi_features.slides.bags.patches import SlidePatches
from wsi_features.slides.grid import PatchGrid
from wsi_features.slides.readers import open_slide
from wsi_features.slides.readers.decoding import between_pixels, jpeg_2000
from wsi_features.slides.readers.formats import openslide_slide


@pytest.fixture(scope="module", params=MAKERS)
def pair(request, tmp_path_factory):
    """A slide of each format, opened by us and by OpenSlide."""
    path = MAKERS[request.param](tmp_path_factory.mktemp("slide") / "slide")
    with open_slide(path) as ours, openslide.OpenSlide(path) as theirs:
        yield ours, theirs


def rgba(pixels):
    return np.asarray(Image.fromarray(pixels).convert("RGBA"))


@settings(max_examples=150)
@given(level=st.integers(0, 6), x=st.integers(-30, 800), y=st.integers(-30, 640), size=st.integers(1, 130))
def test_any_patch_across_seams_and_edges(pair, level, x, y, size):
    ours, theirs = pair
    level %= theirs.level_count
    expected = theirs.read_region((x, y), level, (size, size))
    np.testing.assert_array_equal(rgba(ours.read_patch(level, x, y, size)), expected)


@given(
    level=st.integers(0, 2),
    corner=st.tuples(st.integers(0, 300), st.integers(0, 300)),
    size=st.integers(9, 60),
    overlap=st.sampled_from([0, 0, 5]),
)
def test_strips_hold_the_same_patches(pair, level, corner, size, overlap):
    ours, theirs = pair
    level %= theirs.level_count
    footprint = round(size * theirs.level_downsamples[level])
    coords = np.array([(corner[0] + number * (footprint - overlap), corner[1]) for number in range(4)])
    patches = SlidePatches(ours, PatchGrid(coords, level, size, size, footprint), "background", icc=False)

    for run, strip in patches.strips(np.arange(4)):
        for index, place in enumerate(coords[run].tolist()):
            expected = opaque(np.asarray(theirs.read_region(place, level, (size, size))), WHITE)
            np.testing.assert_array_equal(np.asarray(strip.pixels)[:, index], expected)


def test_openslide_is_not_needed_inside_a_level_once_it_is_checked(pair):
    ours, theirs = pair
    for level in range(min(3, theirs.level_count)):
        x = int(100 * theirs.level_downsamples[level]) + 1
        ours.read_patch(level, x, 7, 40)
        with mock.patch.object(type(ours), "_read_region", side_effect=AssertionError):
            ours.read_patch(level, x + 2, 9, 40)
            assert ours.read_strip(level, [x, x + 20], 9, 40, WHITE).shape == (40, 2, 40, 3)


@pytest.mark.parametrize("is_compiled", [True, False])
def test_every_fraction_near_a_whole_pixel_and_seams_that_stay_translucent(tmp_path, monkeypatch, is_compiled):
    if not is_compiled:
        monkeypatch.setattr(between_pixels, "compiled_kernel", lambda: None)
    elif not between_pixels.compiled_kernel():
        pytest.skip("the install had no compiler")
    path = write_slide(tmp_path / "a.svs", np.tile(PIXELS[:200], (1, 6, 1))[:, :4001], downsamples=(1, 2), tile=32)
    has_translucent_seam = False

    with open_slide(path) as ours, openslide.OpenSlide(path) as theirs:
        for x in [*range(60), *range(60, 3900, 7)]:
            for y in (0, 2, 41):
                pixels = ours.read_patch(1, x, y, 40)
                if pixels.shape[2] == 4:
                    has_translucent_seam = True
                np.testing.assert_array_equal(rgba(pixels), theirs.read_region((x, y), 1, (40, 40)))
        assert ours._direct_level(1).interpolates
    assert has_translucent_seam


def test_a_lone_pixel_of_a_tile_at_a_nearly_whole_position(tmp_path):
    path = write_slide(tmp_path / "a.svs", np.tile(PIXELS, (7, 6, 1))[:4001, :4001], downsamples=(1, 2), tile=16)
    with open_slide(path) as ours, openslide.OpenSlide(path) as theirs:
        for x, y, size in product(range(6, 40, 2), range(6, 40, 2), (1, 2, 3, 11)):
            expected = theirs.read_region((x, y), 1, (size, size))
            np.testing.assert_array_equal(rgba(ours.read_patch(1, x, y, size)), expected)


def test_an_openslide_that_interpolates_differently_is_followed(tmp_path, monkeypatch):
    path = MAKERS["svs"](tmp_path)
    interpolate = openslide_slide.interpolate

    def off_by_one(*arguments):
        strip, _ = interpolate(*arguments)
        return strip ^ 1, []

    monkeypatch.setattr(openslide_slide, "interpolate", off_by_one)
    with open_slide(path) as ours, openslide.OpenSlide(path) as theirs:
        np.testing.assert_array_equal(rgba(ours.read_patch(1, 33, 71, 99)), theirs.read_region((33, 71), 1, (99, 99)))
        assert ours.read_strip(1, [33, 99], 71, 99, WHITE) is None


@given(
    size=st.integers(8, 90),
    target=st.integers(4, 100),
    interpolation=st.sampled_from(["bilinear", "bicubic"]),
    count=st.integers(1, 5),
)
def test_a_strip_is_resized_to_the_very_values_of_its_patches(size, target, interpolation, count):
    strip = PIXELS[:size, : count * size].reshape(size, count, size, 3)
    singly = [resample(strip[:, index], (target, target), interpolation) for index in range(count)]
    np.testing.assert_array_equal(resample(strip, (target, target), interpolation), np.stack(singly, axis=1))


def test_a_damaged_tile_in_a_strip_costs_only_its_patch(tmp_path):
    damage_tile(write_slide(tmp_path / "a.svs", tissue(1024, 128)), 3)
    write_bag(tmp_path / "bags" / "a.h5", [(x, 0) for x in range(0, 1024, 128)], 128)

    outcomes = extract(slides=tmp_path, bags=tmp_path / "bags", out=tmp_path / "out", max_bad_patches=0.5, threads=1)

    assert outcomes["a"].patches == 7
    assert outcomes["a"].lost == 1


@pytest.mark.parametrize("maker", [dicom, ndpi])
def test_damage_in_dicom_and_ndpi_is_noticed(tmp_path, maker):
    path = maker(tmp_path / "slide")
    with open_slide(path) as slide:
        _, offset, count = slide._direct_level(0).tiles.stored.pieces(9)[0]
    with path.open("r+b") as file:
        file.seek(offset + count // 2)
        file.write(bytes(count // 3))

    with open_slide(path) as slide, pytest.raises(ItemError, match="Tile 9"):
        slide.read_patch(0, 0, 0, 600)


def saved_as_jpeg_2000(options):
    file = io.BytesIO()
    Image.fromarray(tissue(128, 96)).save(file, "JPEG2000", **options)
    return file


def decoded_at_half_size(file):
    decode_half = jpeg_2000.halving(lambda data, _: jpeg_2000.decode(data, 1 << 20))
    return decode_half(file.getvalue(), 0)


@pytest.mark.parametrize(
    "options",
    [{}, {"progression": "RPCL", "quality_layers": [20, 5], "precinct_size": (64, 64)}, {"irreversible": False}],
)
def test_half_size_jpeg_2000_equals_pillows_reduced_decoding(options):
    file = saved_as_jpeg_2000({"irreversible": True} | options)
    expected = Image.open(file)
    expected.reduce = 1
    expected.load()

    half = decoded_at_half_size(file)

    assert half.shape == (48, 64, 3)
    assert np.abs(half.astype(int) - expected).max() <= 1


@pytest.mark.parametrize("options", [{"quality_layers": [20, 5]}, {"tile_size": (64, 64)}])
def test_jpeg_2000_that_cannot_be_cut_short_is_shrunk_after_decoding(options):
    file = saved_as_jpeg_2000(options)
    half = decoded_at_half_size(file)
    expected = Image.open(file).resize((64, 48), Image.BOX)
    assert np.abs(half.astype(int) - expected).max() <= 1


@needs_data
@pytest.mark.parametrize("name", ["1065626.svs", "tcga-cr-7395-01a-01-ts1.svs", "test3-TRITC 2 (560).ndpi"])
def test_real_slides_at_half_size(name):
    with open_slide(DATA / "slides" / name) as slide:
        x, y = slide._direct_level(0).tiles.fullest_corner()
        expected = Image.fromarray(slide.read_patch(0, x, y, 256)).resize((128, 128), Image.BOX)
        half = slide.at_half_size(0).read_patch(0, x, y, 128)
        assert np.abs(half.astype(int) - expected).mean() < 8


def test_half_size_is_recorded_and_each_encoder_gets_it_only_if_it_shrinks_that_much(tmp_path):
    write_slide(tmp_path / "a.svs", tissue(1536, 1024))
    write_bag(tmp_path / "bags" / "a.h5", list(product((0, 512, 1024), (0, 512))), 512)
    cohort = {"slides": tmp_path, "bags": tmp_path / "bags"}
    both = [model("means"), model("unresized")]

    def features(out, encoders, **options):
        wsi_features.extract(**cohort, out=tmp_path / out, encoder=encoders, backend="eager", device="cpu", **options)
        names = [folder.name for folder in tmp_path.glob(f"{out}/[mu]*")]  # means and unresized
        return {name: load_features(tmp_path / out, "a", name).features for name in names}

    full = features("full", both)
    mixed = features("mixed", both, half_size=True)
    alone = features("alone", both[:1], half_size=True)

    np.testing.assert_array_equal(mixed["unresized"], full["unresized"])
    np.testing.assert_array_equal(mixed["means"], alone["means"])
    assert 0 < np.abs(mixed["means"] - full["means"]).max() < 0.02
    assert main(["verify", str(tmp_path / "mixed"), "--recompute", "1"]) == 0
    with pytest.raises(WsiFeaturesError, match="half_size"):
        features("mixed", both)
