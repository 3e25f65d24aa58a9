"""HALO's annotations, and the files of shapes that we refuse."""

import json
from itertools import chain

import numpy as np
import pytest
import shapely

from tests.support import DATA
from wsi_features.base.errors import UnitError
from wsi_features.slides.grid import Level
from wsi_features.slides.lists.finding import annotation_files
from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.tissue.annotations import read_annotations
from wsi_features.slides.tissue.drawings import read_drawing
from wsi_features.slides.tissue.masks import read_mask

INFO = SlideInfo([Level(1000, 1000, 1)], "")


def region(kind, points, negative=0):
    vertices = "".join(f'<V X="{x}" Y="{y}"/>' for x, y in points)
    return f'<Region Type="{kind}" HasEndcaps="0" NegativeROA="{negative}"><Vertices>{vertices}</Vertices></Region>'


@pytest.mark.parametrize("name", ["a.xml", "a.annotations"])
def test_halo(tmp_path, name):
    layers = {
        "Tumor": region("Polygon", shapely.box(0, 0, 100, 100).exterior.coords)
        + region("Rectangle", [(10, 10), (50, 50)], negative=1)
        + region("Rectangle", [(30, 30), (20, 20)])
        + region("Ruler", [(0, 0), (900, 900)]),
        "Stroma": region("Ellipse", [(200, 0), (400, 100)]),
        "Mitoses": region("Pin", [(5, 5)]),
    }
    body = "".join(f'<Annotation Name="{key}"><Regions>{text}</Regions></Annotation>' for key, text in layers.items())
    (tmp_path / name).write_text(f"<Annotations>{body}</Annotations>")

    drawn = read_annotations(annotation_files(tmp_path)["a"][0], INFO, lambda _: None)

    areas = {}
    for class_name in drawn.classes:
        share_of_slide = drawn.region([class_name]).coverage(np.zeros(1), 0, 1000)[0]
        areas[class_name] = share_of_slide * 1e6
    # The tumour is a square of 100², less a hole of 40² that has an island of 10² in it.
    assert areas == pytest.approx({"Tumor": 8500, "Stroma": np.pi * 5000}, rel=1e-3)
    assert drawn.without_area == ["Mitoses"]


def test_a_real_halo_file():
    path = DATA / "formats/halo/HaloMultilayerTest.annotations"
    if not path.exists():
        pytest.skip("needs the shared data")
    polygons = read_drawing(path).polygons
    assert list(polygons) == ["TP1", *(f"Layer {number} voor Rolf" for number in (1, 2, 3))]
    assert any(polygon.interiors for polygon in chain.from_iterable(polygons.values()))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.json", {"images": [], "annotations": [], "categories": []}, "COCO"),
        ("a.json", {"shapes": [{"points": [], "shape_type": "polygon"}]}, "LabelMe"),
        ("a.json", {"a.png1": {"regions": [{"shape_attributes": {}}]}}, "VIA"),
        ("a.json", [{"location": "POINT (1 1)", "term": []}], "Cytomine"),
        ("a.json", [{"annotation": {"elements": [{"type": "polyline"}]}}], "Digital Slide Archive"),
        ("a.json", [{"type": "polygon", "points": []}], "keys type, points"),
        ("a.json", {"type": "FeatureCollection"}, "not GeoJSON"),
        ("a.json", {"positive": [], "negative": []}, "keys positive, negative"),
        ("a.json", [[[0, 0], [1, 1]]], "bare value"),
        ("a.geojson", {}, "an empty object"),
        ("a.xml", "<annotations><ndpviewstate/></annotations>", "NDP.view"),
        ("a.session.xml", "<session><image/></session>", "Sedeen"),
        ("a.xml", "<Annotations><Shape/></Annotations>", "<Annotations><Shape>"),
        (
            "a.xml",
            "<Annotations><Annotation><Regions><Region><Vertices><P/></Vertices></Region></Regions></Annotation></Annotations>",
            "neither",
        ),
        ("a.ndpi.ndpa", "<annotations/>", "NDP.view"),
        ("a.geojson.gz", "", "packed"),
    ],
)
def test_other_files_of_shapes_are_refused_as_what_they_are(tmp_path, name, content, words):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    for read in (read_annotations, read_mask):
        with pytest.raises(UnitError, match=words):
            read(annotation_files(tmp_path)["a"][0], INFO, lambda _: None)
