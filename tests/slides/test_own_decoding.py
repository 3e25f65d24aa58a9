"""Every route by which we decode a slide ourselves, held to OpenSlide's very pixels."""

import io
from unittest import mock

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid

import wsi_features
from benchmarks.writers import aperio_ycbcr_tile, restart_stretches, write_dicom, write_ndpi
from tests.support import DATA, damage_tile, extract, model, needs_data, tissue, write_bag, write_slide
from wsi_features import WsiFeaturesError, load_features
from wsi_features.cli.main import main
from wsi_features.errors import ItemError
from wsi_features.pixels import WHITE, opaque, resample
from wsi_features.slides.bags.patches import SlidePatches
from wsi_features.slides.grid import PatchGrid
from wsi_features.slides.readers import jpeg_2000, open_slide, openslide_slide

# Noise, and both ends of the range, where a wrong rounding shows.
PIXELS = np.random.default_rng(0).integers(-60, 316, (616, 768, 3)).clip(0, 255).astype(np.uint8)
PIXELS[200:330, 300:500] = 255


def tiles_of(pixels, encode, side=96):
    padded = np.pad(pixels, ((0, -len(pixels) % side), (0, -pixels.shape[1] % side), (0, 0)))
    return {
        (x // side, y // side): encode(padded[y : y + side, x : x + side].copy())
        for y in range(0, len(pixels), side)
        for x in range(0, pixels.shape[1], side)
    }


def pyramid(pixels=PIXELS):
    return [pixels, pixels[:301, :381], pixels[:149, :190]]


def jpeg(tile):
    return imagecodecs.jpeg8_encode(tile, 90)


def dicom(folder, encode=jpeg, arrange=lambda frames: frames, **options):
    for number, pixels in enumerate(pyramid()):
        write_dicom(
            folder / f"{number}.dcm", arrange(tiles_of(pixels, encode)), pixels.shape[1::-1], 96, 0.5, **options
        )
    return folder / "0.dcm"


def concatenation(folder):
    frames = list(tiles_of(PIXELS, jpeg).items())
    for number, (name, start, stop) in enumerate((("b", 0, 20), ("a", 20, None))):
        more = {"ConcatenationUID": "1.9", "InConcatenationNumber": number + 1, "InConcatenationTotalNumber": 2}
        more |= {"ConcatenationFrameOffsetNumber": start, "SOPInstanceUIDOfConcatenationSource": "1.8"}
        write_dicom(folder / f"{name}.dcm", dict(frames[start:stop]), (768, 616), 96, 0.5, **more)
    return folder / "a.dcm"


def ndpi(folder):
    folder.mkdir()
    levels = np.tile(PIXELS[:608], (2, 2, 1)), PIXELS[:304, :384]
    stored = [(*pixels.shape[1::-1], *restart_stretches(pixels, 384)) for pixels in levels]
    return write_ndpi(folder / "a.ndpi", stored, 0.5)


def aperio_ycbcr(folder):
    folder.mkdir()
    with tifffile.TiffWriter(folder / "a.svs") as tiff:
        for pixels in pyramid():
            options = {"tile": (96, 96), "compression": 33003, "description": "Aperio x|MPP = 0.5", "metadata": None}
            tiff.write(iter(tiles_of(pixels, aperio_ycbcr_tile).values()), shape=pixels.shape, dtype="u1", **options)
    return folder / "a.svs"


MAKERS = {
    "svs": lambda folder: write_slide(folder / "a.svs", PIXELS, downsamples=(1, 2.013, 4.1), tile=80),
    "whole levels": lambda folder: write_slide(folder / "a.tif", PIXELS, downsamples=(1, 2, 4), tile=80),
    "33003": aperio_ycbcr,
    "ndpi": ndpi,
    "dicom": dicom,
    "no table": lambda folder: dicom(folder, table=None),
    "extended table": lambda folder: dicom(folder, table="extended"),
    "fragments": lambda folder: dicom(folder, fragments=3),
    "sparse": lambda folder: dicom(folder, arrange=lambda all_: dict(list(all_.items())[:0:-1]), sparse=True),
    "raw": lambda folder: dicom(
        folder, np.ndarray.tobytes, syntax=uid.ExplicitVRLittleEndian, PhotometricInterpretation="RGB"
    ),
    "dicom 2000": lambda folder: dicom(
        folder,
        lambda tile: imagecodecs.jpeg2k_encode(tile, codecformat="j2k", mct=False),
        syntax=uid.JPEG2000Lossless,
        PhotometricInterpretation="RGB",
    ),
    "concatenation": concatenation,
}


@pytest.fixture(scope="module", params=MAKERS)
def pair(request, tmp_path_factory):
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
            np.testing.assert_array_equal(strip.pixels[:, index], expected)


def test_openslide_is_not_needed_inside_a_level_once_it_is_checked(pair):
    ours, theirs = pair
    for level in range(min(3, theirs.level_count)):
        x = int(100 * theirs.level_downsamples[level]) + 1
        ours.read_patch(level, x, 7, 40)
        with mock.patch.object(type(ours), "_read_region", side_effect=AssertionError):
            ours.read_patch(level, x + 2, 9, 40)
            assert ours.read_strip(level, [x, x + 20], 9, 40, WHITE).shape == (40, 2, 40, 3)


def test_every_fraction_near_a_whole_pixel_and_seams_that_stay_translucent(tmp_path):
    path = write_slide(tmp_path / "a.svs", np.tile(PIXELS[:200], (1, 6, 1))[:, :4001], downsamples=(1, 2), tile=32)
    translucent = 0
    with open_slide(path) as ours, openslide.OpenSlide(path) as theirs:
        for x in [*range(60), *range(60, 3900, 7)]:
            for y in (0, 2, 41):
                pixels = ours.read_patch(1, x, y, 40)
                translucent += pixels.shape[2] == 4
                np.testing.assert_array_equal(rgba(pixels), theirs.read_region((x, y), 1, (40, 40)))
        assert ours._own(1).interpolates and translucent


def test_an_openslide_that_interpolates_differently_is_followed(tmp_path, monkeypatch):
    path, real = MAKERS["svs"](tmp_path), openslide_slide.interpolate
    monkeypatch.setattr(openslide_slide, "interpolate", lambda *given: (real(*given)[0] ^ 1, {}))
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
    outcome = extract(slides=tmp_path, bags=tmp_path / "bags", out=tmp_path / "out", max_bad_patches=0.5, threads=1)[
        "a"
    ]
    assert (outcome.patches, outcome.lost) == (7, 1)


@pytest.mark.parametrize("maker", [dicom, ndpi])
def test_damage_in_dicom_and_ndpi_is_noticed(tmp_path, maker):
    path = maker(tmp_path / "slide")
    with open_slide(path) as slide:
        _, offset, count = slide._own(0).tiles.stored.pieces(9)[0]
    with path.open("r+b") as file:
        file.seek(offset + count // 2)
        file.write(bytes(count // 3))
    with open_slide(path) as slide, pytest.raises(ItemError, match="Tile 9"):
        slide.read_patch(0, 0, 0, 600)


@pytest.mark.parametrize(
    "options",
    [{}, {"progression": "RPCL", "quality_layers": [20, 5], "precinct_size": (64, 64)}, {"irreversible": False}],
)
def test_half_size_jpeg_2000_equals_pillows_reduced_decoding(options):
    Image.fromarray(tissue(128, 96)).save(file := io.BytesIO(), "JPEG2000", **{"irreversible": True} | options)
    expected = Image.open(file)
    expected.reduce = 1
    expected.load()
    stream = file.getvalue()
    half = jpeg_2000.halving(lambda data, _: jpeg_2000.decode(data, 1 << 20))(stream, 0)
    assert half.shape == (48, 64, 3) and np.abs(half.astype(int) - expected).max() <= 1


@pytest.mark.parametrize("options", [{"quality_layers": [20, 5]}, {"tile_size": (64, 64)}])
def test_jpeg_2000_that_cannot_be_cut_short_is_shrunk_after_decoding(options):
    Image.fromarray(tissue(128, 96)).save(file := io.BytesIO(), "JPEG2000", **options)
    half = jpeg_2000.halving(lambda data, _: jpeg_2000.decode(data, 1 << 20))(file.getvalue(), 0)
    assert np.abs(half.astype(int) - Image.open(file).resize((64, 48), Image.BOX)).max() <= 1


@needs_data
@pytest.mark.parametrize("name", ["1065626.svs", "tcga-cr-7395-01a-01-ts1.svs", "test3-TRITC 2 (560).ndpi"])
def test_real_slides_at_half_size(name):
    with open_slide(DATA / "slides" / name) as slide:
        x, y = slide._own(0).tiles.fullest_corner()
        expected = Image.fromarray(slide.read_patch(0, x, y, 256)).resize((128, 128), Image.BOX)
        assert np.abs(slide.at_half_size(0).read_patch(0, x, y, 128).astype(int) - expected).mean() < 8


def test_half_size_is_recorded_and_each_encoder_gets_it_only_if_it_shrinks_that_much(tmp_path):
    write_slide(tmp_path / "a.svs", tissue(1536, 1024))
    write_bag(tmp_path / "bags" / "a.h5", [(x, y) for x in (0, 512, 1024) for y in (0, 512)], 512)
    cohort = {"slides": tmp_path, "bags": tmp_path / "bags"}

    both = [model("means"), model("unresized")]

    def features(out, encoders, **options):
        wsi_features.extract(**cohort, out=tmp_path / out, encoder=encoders, backend="eager", device="cpu", **options)
        return {
            path.name: load_features(path.parent, "a", path.name).features for path in tmp_path.glob(f"{out}/[mu]*")
        }

    full, mixed = features("full", both), features("mixed", both, half_size=True)
    np.testing.assert_array_equal(mixed["unresized"], full["unresized"])
    np.testing.assert_array_equal(mixed["means"], features("alone", both[:1], half_size=True)["means"])
    assert 0 < np.abs(mixed["means"] - full["means"]).max() < 0.02
    assert main(["verify", str(tmp_path / "mixed"), "--recompute", "1"]) == 0
    with pytest.raises(WsiFeaturesError, match="half_size"):
        features("mixed", both)
