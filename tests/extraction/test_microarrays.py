import json

import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

import wsi_features
from tests.support import as_arguments, extract, glass, tissue, write_slide
from wsi_features import WsiFeaturesError, load_features
from wsi_features.cli.main import main
from wsi_features.features.shared_tissue import Outline
from wsi_features.slides.tissue.microarrays import cores_called

PITCH = 384
CORNERS = {
    f"{row}-{column + 1}": (column * PITCH, line * PITCH) for line, row in enumerate("ABC") for column in range(5)
}
CORES = list(CORNERS)
MISSING = CORES[-1]


def array_text(type_key="objectType", object_type="tmaCore"):
    """The array's GeoJSON, as QuPath writes it."""
    features = []
    for name, (x, y) in CORNERS.items():
        outline = shapely.Point(x + PITCH / 2, y + PITCH / 2).buffer(PITCH / 2)
        properties = {type_key: object_type, "name": name}
        if object_type != "annotation":
            properties["isMissing"] = name == MISSING
        features.append({"type": "Feature", "geometry": outline.__geo_interface__, "properties": properties})
    return json.dumps({"type": "FeatureCollection", "features": features})


def tissue_of(core):
    x, y = CORNERS[core]
    return {(x + right, y + down) for right in (64, 128, 192) for down in (64, 128, 192, 256)}


@pytest.fixture
def listed(tmp_path):
    """Write an array, and return a function that lists rows of it and returns extract's options for that list."""
    pixels = glass(5 * PITCH, 3 * PITCH)
    for seed, (x, y) in enumerate(CORNERS.values()):
        pixels[y + 64 : y + 320, x + 64 : x + 256] = tissue(192, 256, seed)
    write_slide(tmp_path / "tma.svs", pixels, mpp=2, downsamples=(1, 4))
    (tmp_path / "drawn").mkdir()
    (tmp_path / "drawn/tma.geojson").write_text(array_text())

    def options(header, rows, out="out"):
        (tmp_path / f"{out}.csv").write_text("\n".join([f"path,{header}", *(f"tma.svs,{row}" for row in rows)]))
        return {"csv": tmp_path / f"{out}.csv", "out": tmp_path / out, "patch_size": 64, "mpp": 2, "min_tissue": 0.5}

    return options


def places(options, slide_id):
    return set(map(tuple, load_features(options["out"], slide_id).coords.tolist()))


@pytest.mark.parametrize("form", [("objectType", "tmaCore"), ("object_type", "tma_core"), ("objectType", "annotation")])
def test_each_row_gets_the_tissue_of_its_core(listed, tmp_path, form):
    (tmp_path / "drawn/tma.geojson").write_text(array_text(*form))
    rows = [f"{name},{core},drawn/tma.geojson" for name, core in (("x", "a01"), ("y", "B-2"), ("z", "Q7"))]
    options = listed("slide_id,TMA core,mask", rows)
    outcomes = extract(**options)
    assert places(options, "x") == tissue_of("A-1")
    assert places(options, "y") == tissue_of("B-2")
    assert "'Q7' names none" in outcomes["z"].reason

    options["csv"].write_text("slide_id\ny\n")
    assert extract(**options)["y"].skipped


def test_ids_name_the_cores_in_annotations(listed, tmp_path):
    options = listed("slide_id", ["tma_A2", "B-1", f"tma_{MISSING}", "patient"])
    outcomes = extract(**options, annotations=tmp_path / "drawn")
    assert places(options, "tma_A2") == tissue_of("A-2")
    assert places(options, "B-1") == tissue_of("B-1")
    assert outcomes[f"tma_{MISSING}"].state == "empty"
    assert "marked as missing" in outcomes[f"tma_{MISSING}"].reason
    assert outcomes["patient"].state == "failed"


@pytest.mark.parametrize(
    ("header", "rows"),
    [("slide_id,mask", ["x,drawn/tma.geojson", "y,drawn/tma.geojson"]), ("slide_id,core", ["x,A1", "y,A2"])],
)
def test_no_row_gets_the_whole_array(listed, header, rows):
    outcomes = extract(**listed(header, rows))
    for outcome in outcomes.values():
        assert outcome.state == "failed"
        assert "core column" in outcome.remedy


def test_a_row_gets_one_core_or_fails(listed, tmp_path):
    array = json.loads(array_text())
    for name in ("first", "same"):
        (tmp_path / f"{name}.geojson").write_text(json.dumps(array["features"][0]))
    rows = ["x,B1,drawn/tma.geojson", "unmasked,A2,", "two,A1/A2,drawn/tma.geojson", "mixed_up,C2,same.geojson"]
    outcomes = extract(**listed("slide_id,core,mask", rows))
    assert {name for name, outcome in outcomes.items() if outcome.state != "failed"} == {"x"}

    options = listed("slide_id,mask", ["patient,first.geojson"], out="single")
    extract(**options)
    assert places(options, "patient") == tissue_of("A-1")
    assert extract(**options)["patient"].skipped


def test_a_lone_row_gets_all_cores_only_if_vouched_for(listed):
    header = "slide_id,mask,vouched"
    options = listed(header, ["patient,drawn/tma.geojson,"])
    assert main(["check", *as_arguments(options)]) == 1
    assert "names none" in extract(**options)["patient"].reason
    assert extract(**listed(header, ["patient,drawn/tma.geojson,yes"]))["patient"].state == "done"


def test_forget_lists_the_pictures_that_show_the_array(listed, capsys):
    options = listed("slide_id,case_id,core,mask", ["x,anna,A1,drawn/tma.geojson", "y,bert,A2,drawn/tma.geojson"])
    extract(**options)
    assert main(["forget", str(options["out"]), "anna"]) == 1
    assert "y.jpg" in "".join(capsys.readouterr())


def test_cores_train_and_only_those_trained_on_count_as_seen(listed, tmp_path):
    header = "slide_id,case_id,core,mask,grade"
    rows = [f"s{n},p{n},{core},drawn/tma.geojson,{'low' if n % 2 else 'high'}" for n, core in enumerate(CORES[:12])]
    options = listed(header, rows)
    extract(**options)
    assert main(["report", str(options["out"])]) == 0
    assert "is the same file as" not in (options["out"] / "report.html").read_text()
    design = {"label": "grade", "model": "linear", "folds": 2}
    wsi_features.train(options["out"], to=tmp_path / "model", **design)

    # The box is the first core's again, with other patches and so with other features.
    (tmp_path / "box.geojson").write_text(json.dumps(shapely.box(0, 0, 384, 256).__geo_interface__))
    again = "again,other,,box.geojson,low"
    new = listed(header, [again, f"new,unseen,{CORES[12]},drawn/tma.geojson,low"], out="new")
    extract(**new)
    wsi_features.predict(tmp_path / "model", new["out"], to=tmp_path / "answers")
    answers = pd.read_csv(tmp_path / "answers/predictions.csv")
    assert dict(zip(answers.case_id, answers.fitted, strict=True)) == {"other": True, "unseen": False}

    extract(**listed(header, [*rows, again]))
    with pytest.raises(WsiFeaturesError, match=r"1 pair.* share tissue.*(s0 and again|again and s0)"):
        wsi_features.train(options["out"], to=tmp_path / "second", **design)
    assert main(["report", str(options["out"])]) == 0
    assert "is the same file as s0" in (options["out"] / "report.html").read_text()


def test_a_folder_that_is_only_tiled_flags_a_core_that_is_listed_twice(listed):
    options = listed("slide_id,core,mask", [f"{row},drawn/tma.geojson" for row in ("x,A1", "y,A2", "z,A-1")])
    assert main(["tile", *as_arguments(options)]) == 0
    assert main(["report", str(options["out"])]) == 0
    page = (options["out"] / "report.html").read_text()
    assert "is the same file as x" in page
    assert "is the same file as y" not in page


def test_names_of_cores():
    names = ["A-1", "A-11", "AA-1", "B-1"]
    assert cores_called("a1", names) == ["A-1"]
    assert cores_called("TMA3_A-11", names) == ["A-11"]
    assert cores_called("tma2aa01", names) == ["AA-1"]
    assert cores_called("slideA1", names) == []
    assert cores_called("1", names) == []


@settings(max_examples=25)
@given(st.floats(2, 9), st.floats(0, 6.3), st.floats(0, 1), st.floats(0, 1))
def test_cores_that_touch_share_no_tissue(radius, angle, x, y):
    def outline(distance):
        centre = 100 * np.array([30 + x + distance * np.cos(angle), 30 + y + distance * np.sin(angle)])
        coords = np.mgrid[:60, :60].reshape(2, -1).T * 100
        core = shapely.Point(centre).buffer(100 * radius)
        is_touched = shapely.intersects(core, shapely.box(*coords.T, *coords.T + 100))
        return Outline.of_patches(coords[is_touched], 100)

    assert not outline(0).shares_tissue(outline(2 * radius + 0.05))
    assert outline(0).shares_tissue(Outline.from_json(outline(radius).to_json()))
