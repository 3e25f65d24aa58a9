import json
import logging

import h5py
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.drawings import asap, qupath
from tests.support import damage_tile, extract, glass, run, tissue, write_scn, write_slide
from wsi_features import WsiFeaturesError, load_features
from wsi_features.slides.grid import Level
from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.tissue.annotations import classes_in, read_annotations
from wsi_features.slides.tissue.regions import Overlap, PolygonRegion, joined

TUMOR = (0, 0, 832, 1024)
STROMA = (832, 0, 2048, 1024)
ARTIFACT = (512, 256, 640, 384)
DRAWN = {"Tumor": TUMOR, "Stroma": STROMA, "Artifact": ARTIFACT}
TISSUE = {(x, y) for x in range(512, 1536, 128) for y in range(256, 768, 128)}
IN_TUMOR = {(x, y) for x, y in TISSUE if x < 832}


@pytest.fixture
def study(tmp_path):
    pixels = glass(2048, 1024)
    pixels[256:768, 512:1536] = tissue(1024, 512)
    write_slide(tmp_path / "slides" / "a.svs", pixels, downsamples=(1, 4))
    (tmp_path / "drawn").mkdir()
    (tmp_path / "drawn" / "a.geojson").write_text(qupath(DRAWN))
    folders = {"slides": tmp_path / "slides", "annotations": tmp_path / "drawn", "out": tmp_path / "out"}
    return folders | {"patch_size": 128, "min_tissue": 0.3}


def places(study, name="a"):
    return set(map(tuple, load_features(study["out"], name).coords.tolist()))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.geojson", qupath(DRAWN)),
        ("A.svs.JSON", qupath(DRAWN, old=True)),
        ("a.geojson", qupath(DRAWN).replace('"name"', '"Name"')),
        ("deeper/a.xml", asap(DRAWN)),
        ("a.xml", asap(DRAWN, ",")),
    ],
)
def test_classes_choose_among_the_tissue(study, name, text):
    (study["annotations"] / "a.geojson").unlink()
    (study["annotations"] / name).parent.mkdir(exist_ok=True)
    (study["annotations"] / name).write_text(text)

    extract(**study, inside="tumor ", outside=["Artifact"])
    assert places(study) == IN_TUMOR - {(512, 256)}
    slide = load_features(study["out"], "a")
    # The tumour's border, at 832, halves the patches at 768.
    np.testing.assert_allclose(slide.class_shares["Tumor"], np.where(slide.coords[:, 0] == 768, 0.5, 1))
    np.testing.assert_allclose(slide.class_shares["Stroma"], 1 - slide.class_shares["Tumor"])
    assert slide.tissue_share.min() > 0.9


def test_camelyons_exclusions_are_cut_out(study):
    (study["annotations"] / "a.geojson").unlink()
    (study["annotations"] / "a.xml").write_text(
        asap({"_0": (0, 0, 832, 512), "_1": (0, 512, 832, 1024), "_2": ARTIFACT})
    )
    extract(**study, inside="Tumor")
    assert places(study) == IN_TUMOR - {(512, 256)}


def test_a_column_names_a_label_image_and_a_column_of_labels_stays_one(study, tmp_path):
    labels = np.full((64, 128), 2, np.uint8)
    labels[:, :52] = 1
    Image.fromarray(labels).save(tmp_path / "labels.png")
    del study["annotations"]

    (tmp_path / "list.csv").write_text("slide_id,annotation\na,tumour\n")
    assert extract(**study | {"out": tmp_path / "plain"}, csv=tmp_path / "list.csv")["a"].patches == len(TISSUE)

    (tmp_path / "list.csv").write_text("slide_id,Annotations\na,labels.png\n")
    extract(**study, csv=tmp_path / "list.csv", inside=[1])
    assert places(study) == IN_TUMOR
    assert list(load_features(study["out"], "a").class_shares) == ["1", "2"]


def test_qupaths_coordinates_count_from_the_scan(tmp_path):
    write_scn(tmp_path / "a.scn", tissue(1024, 1024), (1024, 2048))
    (tmp_path / "a.geojson").write_text(qupath({"Tumor": (0, 0, 256, 256)}))
    extract(slides=tmp_path, annotations=tmp_path, inside="Tumor", out=tmp_path / "out")
    assert places({"out": tmp_path / "out"}) == {(1024, 2048)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inside": "Tumour"}, "class 'Tumour'. Their classes are: Artifact, Stroma, Tumor"),
        ({"outside": "Ink"}, "class 'Ink'"),
        ({"inside": "Tumor", "outside": "TUMOR"}, "both --inside and --outside"),
        ({"inside": "Tumor", "annotations": None}, "no slide has any"),
        ({"annotations": "nowhere"}, "not a folder"),
    ],
)
def test_wrong_choices_are_refused_before_any_work(study, options, message):
    with pytest.raises(WsiFeaturesError, match=message):
        extract(**study | options)
    assert not study["out"].exists()


def test_slides_without_a_file_are_named_and_a_damaged_file_fails_only_its_slide(study, caplog):
    for name in "bc":
        write_slide(study["slides"] / f"{name}.svs", tissue(256, 256))
    (study["annotations"] / "c.xml").write_text("<ASAP_Annotations>")

    outcomes = extract(**study, inside="Tumor")
    assert [outcome.state for outcome in outcomes.values()] == ["done", "empty", "failed"]
    assert "no annotations" in outcomes["b"].reason
    assert "c.xml" in outcomes["c"].reason
    assert "1 slide(s) have no annotations, such as b" in caplog.text


def test_a_folder_remembers_its_choice_and_notices_an_edit(study, caplog):
    extract(**study, inside="Tumor")
    plain = {name: value for name, value in study.items() if name != "annotations"}
    assert extract(**plain)["a"].skipped
    assert "--inside tumor, which holds" in caplog.text
    with pytest.raises(WsiFeaturesError, match="inside was tumor and is now stroma"):
        extract(**study, inside="Stroma")

    (study["annotations"] / "a.geojson").write_text(qupath({"Tumor": (0, 0, 640, 1024)}))
    assert "--redo-changed" in extract(**study)["a"].remedy
    extract(**study, redo_changed=True)
    assert places(study) == {(x, y) for x, y in TISSUE if x < 640}


def test_shares_are_added_to_a_finished_folder_and_line_up_past_a_lost_patch(study, tmp_path):
    damage_tile(study["slides"] / "a.svs", 2 * 16 + 5)
    assert extract(**study | {"annotations": None})["a"].lost == 1
    assert run("export", study["out"], "--format", "clam", "--to", tmp_path / "clam").returncode == 0

    assert extract(**study)["a"].skipped
    slide = load_features(study["out"], "a")
    wanted = np.clip((832 - slide.coords[:, 0]) / 128, 0, 1)
    np.testing.assert_allclose(slide.class_shares["Tumor"], wanted)

    assert run("export", study["out"], "--format", "clam", "--to", tmp_path / "clam").returncode == 0
    with h5py.File(tmp_path / "clam/h5_files/a.h5") as h5:
        column = list(h5["classes"].asstr()).index("Tumor")
        np.testing.assert_allclose(h5["class_shares"][:, column], wanted)
        assert len(h5["sharpness"]) == len(h5["features"])


def test_a_mask_with_classes_is_tiled_whole_with_a_warning(study, tmp_path, caplog):
    (tmp_path / "list.csv").write_text("slide_id,mask\na,drawn/a.geojson\n")
    with caplog.at_level(logging.WARNING):
        assert extract(**study | {"annotations": None}, csv=tmp_path / "list.csv")["a"].patches == 16 * 8
    assert "several classes (Artifact, Stroma, Tumor)" in caplog.text


def disc(x, y, radius):
    return shapely.Point(x, y).buffer(radius)


DISCS = st.builds(disc, st.floats(0, 300), st.floats(0, 300), st.floats(20, 200))


@given(DISCS, DISCS, st.booleans())
def test_an_overlap_agrees_with_shapely(first, second, inside):
    exact = first & second if inside else first - second
    xs = np.arange(0, 300, 100)
    shares = Overlap(PolygonRegion(first), PolygonRegion(second), inside=inside).coverage(xs, 100, 100)
    wanted = [(exact & shapely.box(x, 100, x + 100, 200)).area / 1e4 for x in xs]
    np.testing.assert_allclose(shares, wanted, atol=0.05)


def areas(path, text):
    """Write the annotations, and return each class's area in pixels."""
    path.write_text(text)
    drawn = read_annotations(path, SlideInfo([Level(10_000, 10_000, 1)], ""), lambda _: None)
    return {name: drawn.region([name]).coverage(np.zeros(1), 0, 10_000)[0] * 1e8 for name in drawn.classes}


def test_normal_is_a_hole_only_in_camelyon17(tmp_path):
    for name, area in (("metastases", 3600), ("tumour", 10_000)):
        text = asap({name: (0, 0, 100, 100), "normal": (10, 10, 90, 90)})
        assert areas(tmp_path / "a.xml", text) == pytest.approx({name: area, "normal": 6400})


def test_overlapping_parts_add_up_and_cells_are_no_regions(tmp_path):
    parts = shapely.MultiPolygon([shapely.box(0, 0, 512, 512), shapely.box(256, 256, 768, 768)])
    shapes = {"annotation": parts, "tile": shapely.box(1000, 0, 1256, 256), "cell": shapely.box(2000, 0, 2010, 10)}
    features = [
        {"type": "Feature", "geometry": shape.__geo_interface__, "properties": {"objectType": kind, "name": "Tumor"}}
        for kind, shape in shapes.items()
    ]

    # Two squares of 512 pixels, less the one of 256 that they share.
    assert areas(tmp_path / "a.json", json.dumps(features)) == pytest.approx({"Tumor": 458_752})
    # The tile and the cell count only where there is no annotation.
    assert areas(tmp_path / "a.json", json.dumps(features[1:])) == pytest.approx({"Tumor": 65_636})


def test_imagescope(tmp_path):
    def region(points, kind=0, negative=0, text=""):
        vertices = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in points)
        return f'<Region Type="{kind}" Text="{text}" NegativeROA="{negative}"><Vertices>{vertices}</Vertices></Region>'

    square = shapely.box(0, 0, 100, 100).exterior.coords
    hole = shapely.box(10, 10, 20, 20).exterior.coords
    layers = {
        "Tumor": region(square) + region(hole, 1, negative=1) + region([(0, 0), (900, 900)], 4),
        "": region([(200, 0), (400, 100)], 2, text="Stroma") + region(square),
    }
    body = "".join(
        f'<Annotation Id="{number}" Name="{name}"><Attributes/><Regions>{regions}</Regions></Annotation>'
        for number, (name, regions) in enumerate(layers.items(), 1)
    )

    by_class = areas(tmp_path / "a.xml", f'<Annotations MicronsPerPixel="0.25">{body}</Annotations>')
    assert by_class == pytest.approx({"Tumor": 9900, "Stroma": np.pi * 5000, "Layer 2": 10_000}, rel=1e-3)


def test_a_file_of_another_kind_is_refused_by_name(study, tmp_path):
    (tmp_path / "drawn/a.geojson").rename(tmp_path / "drawn/a.ndpi.ndpa")
    assert "no reader for .ndpa" in extract(**study)["a"].reason

    (tmp_path / "list.csv").write_text("slide_id,annotations\na,drawn/a.ndpi.ndpa\n")
    outcomes = extract(csv=tmp_path / "list.csv", slides=study["slides"], out=tmp_path / "other")
    assert "no reader for .ndpa" in outcomes["a"].reason


@given(st.lists(st.tuples(st.integers(0, 90), st.integers(0, 90), st.integers(1, 30)), max_size=30))
def test_many_shapes_cover_what_their_union_does(discs):
    shapes = [shapely.Point(x, y).buffer(radius, 2) for x, y, radius in discs]
    xs = np.arange(0, 100, 10)
    patches = shapely.box(xs, 40, xs + 16, 56)
    wanted = shapely.area(shapely.intersection(shapely.union_all(shapes), patches)) / 256
    np.testing.assert_allclose(PolygonRegion(joined(shapes)).coverage(xs, 40, 16), wanted, atol=1e-9)


def test_geojsons_types_in_another_letter_case_keep_their_classes(tmp_path):
    path = tmp_path / "a.geojson"
    path.write_text(qupath(DRAWN).replace('"Feature', '"FEATURE'))
    assert sorted(classes_in(path)) == sorted(DRAWN)
