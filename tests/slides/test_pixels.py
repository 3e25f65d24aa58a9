"""Files whose tags mislead: colours, scenes, fluorescence, bounds and resolution."""

import json
from itertools import product

import imagecodecs
import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image

from tests.support import DATA, extract, glass, needs_data, section, tissue, write_bag, write_scn, write_slide
from wsi_features import load_features
from wsi_features.cli.main import main
from wsi_features.slides.readers import open_slide
from wsi_features.slides.tissue.colours import oddity

CASES = DATA.parent / "cases"
PIXELS = section(512, 512)
CENTIMETRES = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}


def ycbcr(pixels):
    return np.asarray(Image.fromarray(pixels).convert("YCbCr"))


def write_tiles(path, encode, compression, photometric, **options):
    """Write tiles as `encode` gives them, under a photometric tag that may or may not fit them."""
    tiles = (encode(PIXELS[y : y + 256, x : x + 256].copy()) for y, x in product((0, 256), (0, 256)))
    if path.suffix == ".svs":
        options.update(description="Aperio x|MPP = 0.5", metadata=None)
    else:
        options.update(CENTIMETRES)
    if compression == 8:  # Deflate
        options.update(photometric="ycbcr", subsampling=(1, 1))
    tifffile.imwrite(path, tiles, shape=PIXELS.shape, dtype="u1", tile=(256, 256), compression=compression, **options)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["PhotometricInterpretation"].overwrite({"rgb": 2, "ycbcr": 6}[photometric])
    return path


def jpeg(**options):
    return lambda tile: imagecodecs.jpeg8_encode(tile, level=95, **options)


def rgb_jpeg_with_jfif(tile):
    """Its channels are stored untouched, under the markers of YCbCr."""
    return imagecodecs.jpeg8_encode(tile, level=95, colorspace="ycbcr", outcolorspace="ycbcr", subsampling="444")


def j2k(convert):
    return lambda tile: imagecodecs.jpeg2k_encode(convert(tile), codecformat="j2k")


@pytest.mark.parametrize(
    ("name", "encode", "compression", "tag"),
    [
        *(
            (name, jpeg(subsampling=kind), 7, "rgb")
            for name, kind in product(("a.ome.tif", "a.tif", "a.svs"), ("420", "444"))
        ),
        ("a.tif", jpeg(outcolorspace="rgb", subsampling="444"), 7, "ycbcr"),
        ("a.svs", rgb_jpeg_with_jfif, 7, "rgb"),
        ("a.tif", j2k(ycbcr), 33004, "rgb"),
        ("a.tif", j2k(np.asarray), 33004, "rgb"),
        ("a.ome.tif", j2k(ycbcr), 34712, "ycbcr"),
        ("a.ome.tif", lambda tile: imagecodecs.zlib_encode(ycbcr(tile)), 8, "ycbcr"),
        ("a.tif", imagecodecs.webp_encode, 50001, "rgb"),
        ("a.svs", imagecodecs.jpegxl_encode, 50002, "rgb"),
    ],
)
def test_colours_come_from_the_stream_and_every_readable_codec_is_read(tmp_path, name, encode, compression, tag):
    with open_slide(write_tiles(tmp_path / name, encode, compression, tag)) as slide:
        assert np.abs(slide.read_patch(0, 0, 0, 512).astype(int) - PIXELS).mean() < 1.5
        assert slide.info.mpp == (0.5, 0.5)


@needs_data
@pytest.mark.parametrize("name", ["vips_jp2k_subifd.tif", "vips_webp.tif"])
def test_what_libvips_writes(name):
    with open_slide(CASES / name) as slide:
        error = slide.read_patch(0, 0, 0, 512).astype(int) - np.asarray(Image.open(CASES / "vips_source.png"))
        assert np.abs(error.mean((0, 1))).max() < 1.5  # no channel is shifted
        assert np.abs(error).mean() < 6
        assert len(slide.info.levels) == 2


@needs_data
def test_the_reported_cases(tmp_path, caplog):
    with open_slide(CASES / "ycbcr_tagged_rgb.ome.tif") as slide:
        assert slide.read_patch(0, 0, 0, 512).mean((0, 1)) == pytest.approx((199, 123, 178), abs=1)

    write_bag(tmp_path / "bag.h5", [(0, 0)])
    rows = f"bounds,bounds.scn,{CASES}/bounds.geojson,\ntwo,two_scenes.ome.tif,,\nf,fluorescence.qptiff,,bag.h5\n"
    (tmp_path / "list.csv").write_text("slide_id,path,mask,bag\n" + rows)
    outcomes = extract(csv=tmp_path / "list.csv", slides=CASES, out=tmp_path / "out")
    coords = load_features(tmp_path / "out", "bounds").coords
    assert len(coords) == 16
    assert coords[0].tolist() == [512, 768]
    assert "two: Its file holds 2 scenes" in caplog.text
    assert "not a brightfield" in outcomes["f"].reason

    (tmp_path / "list.csv").write_text("slide_id,mpp\nbiopsies_on_black,16\n")
    outcomes = extract(csv=tmp_path / "list.csv", slides=CASES, out=tmp_path / "cores", mpp=16, patch_size=8)
    assert 380 <= outcomes["biopsies_on_black"].patches <= 520


@pytest.mark.parametrize(("name", "sides"), [("a.ome.tif", (768, 1024)), ("a.tif", (1024, 768)), ("b.tif", (512, 512))])
def test_each_scene_can_have_a_row_and_together_they_equal_the_joined_slide(tmp_path, caplog, name, sides):
    with tifffile.TiffWriter(tmp_path / name) as tiff:
        for seed, side in enumerate(sides):
            metadata = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5} if "ome" in name else None
            tiff.write(tissue(side, side, seed), tile=(256, 256), metadata=metadata, **CENTIMETRES)
        tiff.write(glass(90, 40), metadata={"Name": "label"} if "ome" in name else None)

    (both,) = extract(slides=tmp_path, out=tmp_path / "joined").values()
    assert "holds 2 scenes" in caplog.text

    caplog.clear()
    (tmp_path / "list.csv").write_text(
        f"slide_id,path,tiff_scene\n{name[0]},{name},1\nsecond,{name},2\nthird,{name},3\n"
    )
    first, second, third = extract(csv=tmp_path / "list.csv", out=tmp_path / "out").values()
    assert both.patches == first.patches + second.patches
    assert both.patches == sum(side**2 for side in sides) // 256**2
    assert "no scene 3" in third.reason
    assert "holds 2 scenes" not in caplog.text

    rows = [load_features(tmp_path / "out", slide_id).features[0] for slide_id in (name[0], "second")]
    assert not np.allclose(*rows)
    assert main(["verify", str(tmp_path / "out"), "--recompute", "1"]) == 1  # the third row has failed


def test_a_pyramids_levels_are_no_scenes(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        for shrink in (1, 2, 4):
            sizes = dict.fromkeys(("PhysicalSizeX", "PhysicalSizeY"), 0.5 * shrink)
            tiff.write(PIXELS[::shrink, ::shrink], tile=(128, 128), metadata=sizes)
    for path in (tmp_path / "a.ome.tif", write_slide(tmp_path / "b.tif", PIXELS, downsamples=(1, 2, 4))):
        with open_slide(path) as slide:
            assert slide.info.scenes == 1


def test_fluorescence_is_refused_with_a_bag_too_but_tissue_on_a_black_canvas_is_not(tmp_path):
    glow = (tissue(512, 512).astype(int) - (190, 110, 170)).clip(0).astype(np.uint8) * 2
    write_slide(tmp_path / "glow.svs", glow // 2)
    tifffile.imwrite(tmp_path / "stack.tif", np.moveaxis(glow // 2, 2, 0), imagej=True, metadata={"axes": "CYX"})
    canvas = np.zeros((4096, 4096, 3), np.uint8)
    canvas[:512, :512] = section(512, 512)
    write_slide(tmp_path / "canvas.svs", canvas)
    for name in ("glow", "stack", "canvas"):
        write_bag(tmp_path / "bags" / f"{name}.h5", [(0, 0), (200, 200), (400, 400)])

    for out, options in (("with_bags", {"bags": tmp_path / "bags"}), ("tiled", {})):
        outcomes = extract(slides=tmp_path, out=tmp_path / out, **options)
        assert outcomes["canvas"].state == "done"
        assert "fluorescence" in outcomes["glow"].reason
        assert outcomes["stack"].state == "failed"


def as_ycbcr_would_show(pixels):
    return np.asarray(Image.frombytes("YCbCr", pixels.shape[1::-1], pixels.tobytes()).convert("RGB"))


@pytest.mark.parametrize("fault", [ycbcr, as_ycbcr_would_show, np.invert, lambda pixels: pixels[..., [1, 1, 1]]])
def test_colours_of_no_stain_are_named_by_every_command(tmp_path, capsys, caplog, fault):
    pixels = glass(768, 768)
    pixels[:, :600] = 242 - (242 - np.array([130, 50, 150])) * (tissue(600, 768)[..., 1:2] - 50) // 100
    write_slide(tmp_path / "odd.svs", np.ascontiguousarray(fault(pixels)))
    write_slide(tmp_path / "usual.svs", pixels)

    outcomes = extract(slides=tmp_path, out=tmp_path / "out")
    main(["check", "--slides", str(tmp_path)])
    main(["verify", str(tmp_path / "out"), "--recompute", "1"])

    output = caplog.text + capsys.readouterr().out
    assert output.count("Its colours are no usual") >= 3  # once by each command
    assert "usual: Its colours" not in output
    has_failed = outcomes["odd"].state == "failed"
    is_misread = fault in (ycbcr, as_ycbcr_would_show)
    assert has_failed == is_misread


@needs_data
def test_real_stains_get_no_warning_and_their_misreadings_do():
    paths = []
    for folder in ("thumbnails", "pen"):
        paths += [path for path in (DATA / folder).rglob("*.*g") if "label" not in path.name]
    pictures = [np.asarray(Image.open(path).convert("RGB").resize((200, 200), Image.NEAREST)) for path in paths]
    assert len(pictures) > 30

    for fault, expected in ((np.asarray, False), (ycbcr, True), (as_ycbcr_would_show, True)):
        for path, picture in zip(paths, pictures, strict=True):
            is_odd = bool(oddity(fault(picture).reshape(-1, 3)))
            assert is_odd == expected, path.name


def square(x, y, properties):
    feature = {"type": "Feature", "geometry": shapely.box(x, y, x + 512, y + 256).__geo_interface__}
    return json.dumps({"type": "FeatureCollection", "features": [feature | {"properties": properties}]})


@pytest.mark.parametrize(
    "mask",
    [
        square(0, 0, {"objectType": "annotation", "classification": {"name": "Tumor"}}),
        square(512, 768, {"objectType": "annotation", "classification": {"name": "Tissue"}}),  # version 1's
        square(512, 768, {"tissue_id": 0}),
        square(0, 0, {}),
    ],
)
def test_masks_and_contours_land_right_on_a_slide_with_bounds(tmp_path, mask):
    write_scn(tmp_path / "a.scn", tissue(1024, 512), (512, 768))
    (tmp_path / "m.geojson").write_text(mask)

    # The second run takes the contours that the first has written as its mask.
    for out, name in (("first", "m.geojson"), ("second", "first/contours/a.geojson")):
        (tmp_path / "list.csv").write_text(f"slide_id,mask\na,{name}\n")
        extract(csv=tmp_path / "list.csv", out=tmp_path / out)
        assert load_features(tmp_path / out, "a").coords.tolist() == [[512, 768], [768, 768]]
        (feature,) = json.loads((tmp_path / out / "contours/a.geojson").read_text())["features"]
        assert shapely.geometry.shape(feature["geometry"]).bounds == (0, 0, 512, 256)


def test_a_picture_of_only_the_scanned_part_is_a_mask_too(tmp_path):
    write_scn(tmp_path / "a.scn", tissue(1024, 512), (512, 768))
    Image.fromarray(np.pad(np.ones((32, 32), np.uint8), ((32, 0), (0, 96)))).save(tmp_path / "m.png")
    (tmp_path / "list.csv").write_text("slide_id,mask\na,m.png\n")
    extract(csv=tmp_path / "list.csv", out=tmp_path / "out")
    assert load_features(tmp_path / "out", "a").coords.tolist() == [[512, 1024]]


@pytest.mark.parametrize("tile", [None, (64, 64)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.tif", {"description": "ImageJ=1.54\nunit=micron\n", "resolution": (4, 4), "resolutionunit": "NONE"}),
        ("a.tif", {"description": "ImageJ=1.54\nunit=\\u00B5m\n", "resolution": (4, 4), "resolutionunit": "NONE"}),
        ("a.tif", {"description": "Converted|AppMag = 40|MPP = 0,25", "resolution": (72, 72)}),
        ("a.tif", {"description": "<Root><PixelSizeMicrons>0.25</PixelSizeMicrons></Root>"}),
        ("a.tif", {"description": '<name>openslide.mpp-x</name>\n<value type="VipsRefString">0.25</value>'}),
        ("a.tif", {"metadata": {"mpp": 0.25}}),
        ("a.tif", {"metadata": {"PhysicalSizeX": 0.25, "PhysicalSizeXUnit": "µm"}}),
        ("a.ome.tif", {"metadata": {"PhysicalSizeX": 2500, "PhysicalSizeXUnit": "Å"}}),
        ("a.svs", {"description": "Aperio x|MPP = 0.25"}),
    ],
)
def test_the_resolution_is_read_wherever_writers_put_it(tmp_path, name, options, tile):
    tifffile.imwrite(tmp_path / name, tissue(64, 64), tile=tile, **{"metadata": None} | options)
    with open_slide(tmp_path / name) as slide:
        assert slide.info.mpp == pytest.approx((0.25, 0.25))


def test_a_pictures_dpi_counts_only_if_it_is_a_microscopes_and_two_resolutions_fail(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png", dpi=(50_800, 50_800))
    Image.fromarray(PIXELS).save(tmp_path / "b.png", dpi=(1200, 1200))
    write_slide(tmp_path / "c.tif", PIXELS, description="MPP = 0.25")

    outcomes = extract(slides=tmp_path, out=tmp_path / "out")

    assert load_features(tmp_path / "out", "a").mpp == pytest.approx(0.5)  # an inch has 25,400 µm
    assert outcomes["b"].state == "failed"
    assert "Its TIFF resolution gives 0.5" in outcomes["c"].reason
