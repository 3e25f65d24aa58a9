"""Whether the viewer says what the files say: areas, colours, evidence, answers and outages."""

import csv
import shlex
from contextlib import contextmanager

import pytest

from tests.drawings import qupath
from tests.support import extract, model, section, tissue, write_slide
from wsi_features import predict, train
from wsi_features.base.options.reading import Showing
from wsi_features.cli.main import main
from wsi_features.features.cohort import Cohort
from wsi_features.pages.viewer.server import Viewer

pytestmark = pytest.mark.xdist_group("viewer_truth")


def draw_slide(path, number):
    pixels = section(768, 768)
    pixels[128:600, 128:560] = tissue(432, 472, number) - 20 * (number % 3)
    pixels[128:384, 128:384] -= 25
    write_slide(path, pixels)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("truth") / "her study"
    (folder / "slides").mkdir(parents=True)
    rows = ["slide_id,case_id,label,surname"]
    for number in range(6):
        draw_slide(folder / f"slides/s{number}.svs", number)
        rows.append(f"s{number},p{number},{'abc'[number % 3]},Quimby{number}")
    both = {"Stroma": (384, 128, 640, 640), "Tumor": (128, 128, 384, 384)}
    for name, drawn in {"s0": both, "s1": both, "s2": {"Tumor": both["Tumor"]}}.items():
        (folder / f"{name}.geojson").write_text(qupath(drawn))
    (folder / "list.csv").write_text("\n".join(rows))

    out = folder / "out"
    extract(csv=folder / "list.csv", out=out, patch_size=128, annotations=folder)
    train(out, "label", out / "model", folds=2, epochs=1)
    assert main(["map", str(out), "--name=drawn", "--learn"]) == 0
    return out


@contextmanager
def client(root, **options):
    viewer = Viewer(Cohort(root), Showing(**options), 0)
    token = viewer.address.partition("token=")[2]

    def get(path, **values):
        response = viewer.app.test_client().get(path, query_string={"token": token, "of": "means", **values})
        return response.json or response.text

    yield get
    viewer._server.close()


@contextmanager
def out_of_reach(*paths):
    for path in paths:
        path.rename(path.with_name(f".{path.name}.away"))
    try:
        yield
    finally:
        for path in paths:
            path.with_name(f".{path.name}.away").rename(path)


def test_the_viewer_the_table_and_the_terminal_give_one_area(out, capsys):
    assert main(["map", str(out), "--name=kinds", "--clusters=2"]) == 0
    printed = capsys.readouterr().out
    rows = list(csv.DictReader((out / "means/maps/kinds/areas.csv").read_text("utf-8-sig").splitlines()))

    with client(out) as get:
        legend = get("/layer/0", name="Map kinds")["legend"]
    assert [words for words, _ in legend] == [
        f"{row['class']}: {float(row['mm2']):.3g} mm², {float(row['share']):.1%}" for row in rows[:2]
    ]

    first_area = sum(float(row["mm2"]) for row in rows if row["class"] == "1")
    whole_area = sum(float(row["mm2"]) for row in rows)
    lines = [line for line in printed.splitlines() if line.startswith("1 ")]
    assert lines[0].split()[2:] == [f"{first_area:.3g}", f"{first_area / whole_area:.1%}"]

    naming = shlex.split(printed.partition("To name a cluster: ")[2])
    assert main(naming[1:]) == 0
    words, colour = legend[0]
    with client(out) as get:
        assert get("/layer/0", name="Map kinds")["legend"][0] == ["NAME" + words[1:], colour]


def test_a_colour_stays_whatever_is_opened_first_and_however_it_is_named(out):
    with client(out) as get:
        tumour = dict(get("/layer/2", name="Annotations")["legend"])["Tumor"]
    with client(out) as get:
        drawn = dict(get("/layer/0", name="Annotations")["legend"])
        assert drawn["Tumor"] == tumour
        assert drawn["Stroma"] != tumour
        command = get("/layer/0", name="Map drawn")["naming"]["command"]

    assert main([*shlex.split(command)[1:], "--rename=Tumor=Cancer"]) == 0
    with client(out) as get:
        legend = get("/layer/0", name="Map drawn")["legend"]
    assert {words.partition(":")[0]: colour for words, colour in legend} == {
        "Stroma": drawn["Stroma"],
        "Cancer": tumour,
    }


def test_evidence_is_for_the_same_class_on_every_slide(out):
    with client(out) as get:
        for number in range(3):
            assert get(f"/layer/{number}", name="Evidence of model for b")["note"] == "Evidence for b"


def test_an_outage_is_not_taken_for_absence_and_passes(out):
    with client(out) as get:
        before = get("/slide/0")
        with out_of_reach(out.parent / "slides", out / "means/h5_files"):
            during = get("/slide/0")
        assert during["missing"]
        assert not during["predictions"][0]["is_outdated"]
        assert "has annotations" in during["why_absent"]["Annotations"]
        assert not any("no answer" in reason for reason in during["why_absent"].values())

        with out_of_reach(out / "model/predictions.csv"):
            assert get("/slide/0")["unreadable_models"] == ["model"]
        assert get("/slide/0") == before


def test_the_answers_of_a_predict_on_slides_are_shown(out, tmp_path):
    draw_slide(tmp_path / "new.svs", 7)
    slides = [out.parent / "slides/s1.svs", tmp_path / "new.svs"]
    predict(out / "model", slides, tmp_path / "answer", encoder=model("means"), device="cpu", backend="eager")
    with client(out, model=(tmp_path / "answer",)) as get:
        for number in (1, 6):  # one that the cohort has, and one that it lacks
            about = get(f"/slide/{number}")
            answers = [prediction for prediction in about["predictions"] if prediction["folder"] == "answer"]
            assert [answer["is_outdated"] for answer in answers] == [False]
            assert "Evidence of answer for a" in about["layers"]
        assert "similarity" in get("/similar/6", x=200, y=200)["found"][0]


def test_only_columns_that_may_leave_are_served(out):
    with client(out) as get:
        assert "Quimby" not in get("/")
        assert '"label":"b"' in get("/")
    with client(out, column=("surname",)) as get:
        assert "Quimby3" in get("/")
