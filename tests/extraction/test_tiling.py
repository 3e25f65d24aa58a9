"""Raw slides in, bags and features out."""

import json
import math
import tempfile
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support import (
    damage_tile,
    extract,
    extract_arguments,
    glass,
    peak_megabytes,
    position_coded,
    read_region,
    run,
    section,
    tissue,
    write_slide,
)
from wsi_features import WsiFeaturesError, load_features

CODED = position_coded(1400, 1000)
RECTANGLE = {"type": "Feature", "geometry": shapely.box(256, 0, 768, 512).__geo_interface__}


@settings(max_examples=15)
@given(
    slide_mpp=st.sampled_from([0.25, 0.265, 0.3, 0.5, 0.59]),
    downsample=st.sampled_from([1.9995, 2, 4.006]),
    mpp=st.sampled_from([0.5, 1, 1.3]),
    size=st.integers(48, 80),
    overlap=st.sampled_from([0, 16]),
)
def test_each_row_shows_the_place_and_the_field_of_view_that_it_claims(slide_mpp, downsample, mpp, size, overlap):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_slide(folder / "a.tif", CODED, slide_mpp, (1, downsample), compression=None)
        (folder / "m.json").write_text(json.dumps(shapely.box(300, 200, 1000, 600).__geo_interface__))
        (folder / "list.csv").write_text("slide_id,mask\na,m.json\n")
        extract("pixels", csv=folder / "list.csv", out=folder / "out", mpp=mpp, patch_size=size, overlap=overlap)
        bag = load_features(folder / "out", "a")

    side = bag.patch_size_level0
    assert bag.mpp == pytest.approx(mpp, rel=0.051)
    assert side * slide_mpp / size == pytest.approx(bag.mpp, rel=0.01)
    assert np.diff(np.unique(bag.coords[:, 0])) == pytest.approx(side * (1 - overlap / size), abs=0.5)

    seen = bag.features.reshape(-1, size, size, 3) * 8 + 4  # red codes x and green codes y, in steps of 8 pixels
    claimed = bag.coords[:, :, None] + (np.arange(size) + 0.5) * side / size
    inside = (bag.coords + side <= (1400, 1000)).all(axis=1)
    assert np.abs(seen[:, size // 2, :, 0] - claimed[:, 0])[inside].max() < 9
    assert np.abs(seen[:, :, size // 2, 1] - claimed[:, 1])[inside].max() < 9


def test_mixed_scanners_give_one_field_of_view_and_a_slide_without_mpp_is_named(tmp_path):
    fine = np.array(Image.fromarray(section()).resize((2048, 1536), Image.NEAREST))
    write_slide(tmp_path / "a.svs", fine, 0.25, (1, 4))
    write_slide(tmp_path / "b.svs", fine, 0.25, (1, 2))
    write_slide(tmp_path / "c.svs", section(), 0.5)
    write_slide(tmp_path / "d.svs", section(), None)
    write_slide(tmp_path / "blank.svs", glass(900, 900))
    outcomes = extract(slides=tmp_path, out=tmp_path / "out")
    assert outcomes["blank"].state == "empty"
    assert "mpp column" in outcomes["d"].remedy

    (tmp_path / "list.csv").write_text("slide_id;mpp\na;\nb;\nc;\nd;0,5\n")
    extract(csv=tmp_path / "list.csv", out=tmp_path / "out")
    for name, scale in (("a", 2), ("b", 2), ("c", 1), ("d", 1)):
        bag = load_features(tmp_path / "out", name)
        assert (bag.coords // scale).tolist() == [[256, 256], [512, 256]]
        assert (bag.mpp, bag.patch_size_level0) == (0.5, 256 * scale)
        np.testing.assert_allclose(bag.features, load_features(tmp_path / "out", "c").features, atol=0.03)


def test_a_slide_without_mpp_and_a_missing_one_are_named_before_any_work(tmp_path):
    write_slide(tmp_path / "large.svs", section())
    write_slide(tmp_path / "small.svs", tissue(99, 99), None)
    (tmp_path / "list.csv").write_text("slide_id\nlarge\nsmall\ngone\n")
    log = run("extract", *extract_arguments({"csv": tmp_path / "list.csv", "out": tmp_path / "out"})).stderr
    assert log.index("small failed: The slide does not say") < log.index("gone failed") < log.index("PyTorch on cpu")


def test_pixels_are_resampled_once(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (80, 80, 3), np.uint8)
    write_slide(tmp_path / "a.tif", noise, 0.25, compression=None)
    extract("resized_pixels", slides=tmp_path, out=tmp_path / "out", patch_size=40)
    (got,) = load_features(tmp_path / "out", "a").features.reshape(-1, 32, 32, 3)

    image = Image.fromarray(noise)
    once = image.resize((32, 32), Image.BILINEAR)
    twice = image.resize((40, 40), Image.BILINEAR).resize((32, 32), Image.BILINEAR)
    assert np.abs(got - once).max() <= 1
    assert np.abs(got - twice).max() > 5


def test_tile_writes_a_bag_that_reads_as_clam_reads_it_with_overlay_and_contours(tmp_path):
    slide = write_slide(tmp_path / "a.svs", section(2048, 1536), 0.25, (1, 2))
    result = run(
        "tile", "--slides", tmp_path, "--out", tmp_path / "out", "--mag", 20, "--patch-size", 64, "--min-tissue", 0.9
    )
    assert result.returncode == 0
    assert not list(tmp_path.glob("out/*/recipe.json"))

    with h5py.File(tmp_path / "out/patches/a.h5") as bag:
        coords = bag["coords"][:]
        attributes = dict(bag["coords"].attrs)
    assert len(coords) == 8 * 4
    assert attributes["name"] == "a"
    assert attributes["level_dim"].tolist() == [1024, 768]

    (feature,) = json.loads((tmp_path / "out/contours/a.geojson").read_text())["features"]
    assert shapely.geometry.shape(feature["geometry"]).bounds == pytest.approx((512, 512, 1536, 1024), abs=24)
    assert Image.open(tmp_path / "out/overlays/a.jpg").width >= 800

    extract("pixels", slides=tmp_path, out=tmp_path / "out")
    as_clam = [
        read_region(slide, xy, attributes["patch_level"], attributes["patch_size"]).convert("RGB") for xy in coords
    ]
    np.testing.assert_array_equal(load_features(tmp_path / "out", "a").features.reshape(-1, 64, 64, 3), as_clam)


def write_mask(path):
    values = np.zeros((96, 128), np.uint8)
    values[:64, 32:96] = 255 if path.suffix == ".jpg" else 1
    if path.suffix == ".geojson":
        path.write_text(json.dumps({"type": "FeatureCollection", "features": [RECTANGLE]}))
    else:
        Image.fromarray(values).save(path)


@pytest.mark.parametrize("name", ["m.geojson", "m.png", "m.tif", "m.jpg"])
def test_a_mask_replaces_the_segmentation(tmp_path, name):
    write_slide(tmp_path / "a.svs", section())
    write_mask(tmp_path / name)
    (tmp_path / "list.csv").write_text(f"slide_id,mask\na,{name}\n")
    extract(csv=tmp_path / "list.csv", out=tmp_path / "out")
    assert load_features(tmp_path / "out", "a").coords.tolist() == [[256, 0], [512, 0], [256, 256], [512, 256]]


@pytest.mark.parametrize(
    ("name", "make", "words"),
    [
        ("m.png", lambda path: Image.new("L", (100, 100)).save(path), "not the shape"),
        ("m.json", lambda path: path.write_text("{"), "Cannot read the mask"),
        (
            "m.json",
            lambda path: path.write_text(shapely.to_geojson(shapely.box(5e3, 5e3, 6e3, 6e3))),
            "outside the slide",
        ),
        ("m.png", lambda path: None, "does not exist"),
    ],
)
def test_a_wrong_mask_fails_its_slide(tmp_path, name, make, words):
    write_slide(tmp_path / "a.svs", section())
    make(tmp_path / name)
    (tmp_path / "list.csv").write_text(f"slide_id,mask\na,{name}\n")
    assert words in extract(csv=tmp_path / "list.csv", out=tmp_path / "out")["a"].reason


def test_another_grid_or_mpp_is_refused_and_the_bag_is_kept(tmp_path):
    write_slide(tmp_path / "a.svs", section())
    extract(slides=tmp_path, out=tmp_path / "out")
    bag = (tmp_path / "out/patches/a.h5").read_bytes()

    with pytest.raises(WsiFeaturesError, match=r"mpp was 0.5 and is now 1.*--mpp 0.5"):
        extract("small", slides=tmp_path, out=tmp_path / "out", mpp=1)
    (tmp_path / "list.csv").write_text("slide_id,mpp\na,0.25\n")
    assert "another bag" in extract(csv=tmp_path / "list.csv", out=tmp_path / "out")["a"].reason
    assert (tmp_path / "out/patches/a.h5").read_bytes() == bag

    (tmp_path / "out/patches/a.h5").unlink()
    assert extract(slides=tmp_path, out=tmp_path / "out")["a"].skipped
    assert (tmp_path / "out/patches/a.h5").read_bytes() == bag


@pytest.mark.parametrize(("downsamples", "page", "lost"), [((1,), 0, [[1280, 1280]]), ((1, 4), 1, [])])
def test_a_damaged_tile_does_not_stop_the_search_for_tissue(tmp_path, downsamples, page, lost):
    path = write_slide(tmp_path / "a.svs", section(4096, 3072), downsamples=downsamples)
    damage_tile(path, 10 * 32 + 10 if page == 0 else 2 * 8 + 2, page)
    extract("small", slides=tmp_path, out=tmp_path / "out")
    bag = load_features(tmp_path / "out", "a")
    assert bag.failed_coords.tolist() == lost
    assert len(bag.coords) == 8 * 4 - len(lost)


def write_sparse(path, side, levels):
    """Tissue in one corner at level 0, and no other tile stored."""
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for downsample in levels:
            width = side // downsample
            tiles_across = math.ceil(width / 512)
            tissue_side = 4096 // downsample
            tissue_tiles = math.ceil(8 / downsample)
            pixels = glass(512, 512)
            pixels[:tissue_side, :tissue_side] = tissue(512, 512)[:tissue_side, :tissue_side]
            data = imagecodecs.jpeg8_encode(pixels)
            stored = (
                data if max(divmod(index, tiles_across)) < tissue_tiles else b"" for index in range(tiles_across**2)
            )
            options = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER", "subfiletype": int(downsample > 1)}
            tiff.write(
                stored,
                shape=(width, width, 3),
                dtype="u1",
                tile=(512, 512),
                compression="jpeg",
                metadata=None,
                **options,
            )


@pytest.mark.parametrize("levels", [(1,), pytest.param((1, 16), marks=pytest.mark.slow)])
def test_memory_stays_flat_from_10_000_to_100_000_pixels(tmp_path, levels):
    peaks = []
    for side in (10_000, 100_000):
        folder = tmp_path / str(side)
        folder.mkdir()
        write_sparse(folder / "a.tif", side, levels)
        arguments = extract_arguments({"slides": folder, "out": folder / "out"}, "small")
        code, output, peak = peak_megabytes("extract", *arguments)
        assert code == 0, output
        assert 256 <= len(load_features(folder / "out", "a").coords) <= 17 * 17, output
        peaks.append(peak)
    assert peaks[1] < 1.15 * peaks[0]


@pytest.mark.parametrize(
    ("side", "options", "words"),
    [
        (210_000, [], "vips tiffsave"),
        (100_000, ["--patch-size", 8], "limit is 10,000,000"),
        (100_000, ["--mpp", 50], "limit is 8,192"),
        (10_000, ["--patch-size", 100_000], "out of range"),
    ],
)
def test_input_past_a_limit_is_refused_at_once(tmp_path, side, options, words):
    write_sparse(tmp_path / "a.tif", side, (1,))
    code, output, peak = peak_megabytes(
        "tile", "--slides", tmp_path, "--out", tmp_path / "out", *options, cap_gigabytes=2, timeout=20
    )
    assert code in (1, 2)
    assert words in output
    assert peak < 400
