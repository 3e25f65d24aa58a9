"""Every reading command with every reading option: each is honoured, or refused with one message."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from tests.drawings import qupath
from tests.support import extract, tissue, write_slide
from wsi_features import BagDataset, WsiFeaturesError, load_features, load_vectors, similar_patches, train
from wsi_features.base.options.declaring import flag
from wsi_features.cli.main import main
from wsi_features.pages.viewer.server import Viewer

pytestmark = pytest.mark.xdist_group("reading_options")
# Each slide has 4 × 2 patches. Tumor is drawn over three columns, and the first column is dark.
SLIDES = [f"k{number // 2}-{'ab'[number % 2]}" for number in range(20)]
UNDRAWN = SLIDES[2]
PATTERN = r"^k\d+"


def patient_of(slide_id):
    return slide_id.partition("-")[0]


@dataclass
class Choice:
    """Some options, and what they should leave."""

    options: dict
    slides: list
    patches: int  # of each slide
    patient_prefix: str = ""

    @property
    def with_patches(self):
        return [name for name in self.slides if name != UNDRAWN or "inside" not in self.options]

    @property
    def counts(self):
        return dict.fromkeys(self.with_patches, self.patches)

    @property
    def patients(self):
        return {self.patient_prefix + patient_of(name) for name in self.with_patches}

    def arguments(self, without=()):
        return [f"{flag(name)}={value}" for name, value in self.options.items() if name not in without]


@pytest.fixture(scope="module", autouse=True)
def without_figures():
    """They take most of a small training's time, and no reading option reaches them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("wsi_features.pages.results._figures", lambda _: [])
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    (folder / "drawn").mkdir()
    for number, name in enumerate(SLIDES):
        pixels = tissue(128, 64, number)
        pixels[:, :32, 1] //= 4
        write_slide(folder / f"scans/{name}.svs", pixels, tile=64)
        classes = {"Stroma": (96, 0, 128, 64)}
        if name != UNDRAWN:
            classes["Tumor"] = (0, 0, 96, 64)
        (folder / f"drawn/{name}.geojson").write_text(qupath(classes))

    donors = [f"d{patient_of(name)}" for name in SLIDES]
    table = pd.DataFrame({"slide_id": SLIDES, "donor": donors})
    table.to_csv(folder / "all.csv", index=False)
    table[:-2].to_csv(folder / "list.csv", index=False)
    for prefix in ("", "d"):
        rows = "".join(f"{prefix}k{number},{30 + number},{'xy'[number % 2]}\n" for number in range(10))
        (folder / f"{prefix}clinical.csv").write_text(f"case_id,age,grade\n{rows}")
    out = folder / "out"
    options = {"slides": folder / "scans", "annotations": folder / "drawn", "patch_size": 32, "min_tissue": 0}
    extract(csv=folder / "all.csv", out=out, **options)
    (folder / "scans").rename(folder / "moved")
    assert main(["map", str(out), "--name=kinds", "--clusters=2", "--patient-column=donor"]) == 0
    options = {"clinical": folder / "clinical.csv", "patient_pattern": PATTERN, "model": "linear", "folds": 2}
    train(out, "grade", folder / "model", **options)
    return folder


@pytest.fixture(params=["list, pattern, inside", "column, outside"])
def choice(request, folder):
    """Between them the two have every option, and each option changes the result."""
    options = {"slides": folder / "moved", "where": "age>30"}
    if "inside" in request.param:
        options |= {"csv": folder / "list.csv", "clinical": folder / "clinical.csv"}
        return Choice(options | {"patient_pattern": PATTERN, "inside": "Tumor"}, SLIDES[2:-2], 6)
    areas = pd.read_csv(folder / "out/means/maps/kinds/areas.csv")
    dark = areas.groupby("class").patches.sum().idxmin()
    options |= {"clinical": folder / "dclinical.csv", "patient_column": "donor", "outside": f"kinds:{dark}"}
    return Choice(options, SLIDES[2:], 6, "d")


@pytest.fixture
def out(folder, tmp_path):
    return shutil.copytree(folder / "out", tmp_path / "out")


def succeed(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def refusal(capsys, *arguments):
    """Run a command that must be refused, and return its message on one line."""
    capsys.readouterr()
    try:
        code = main([str(argument) for argument in arguments])
    except SystemExit as stop:
        code = stop.code
    assert code == 2
    return " ".join(capsys.readouterr().err.split())


def page_data(page):
    return json.loads(re.search(r'<script id="data".*?>(.*?)</script>', page, re.DOTALL)[1])


def row_counts(paths):
    counts = {}
    for path in paths:
        with h5py.File(path) as h5:
            counts[path.stem] = len(h5["coords"])
    return counts


@pytest.mark.parametrize("command", [["status"], ["verify"], ["forget", "k1"]], ids=lambda words: words[0])
def test_commands_about_whole_slides_refuse_a_class(command, out, choice, capsys):
    name, *more = command
    message = refusal(capsys, name, out, *more, *choice.arguments(without=["csv", "where"]))
    assert re.search("whole (slides|patients)", message)
    assert len(list(out.glob("means/h5_files/*"))) == len(SLIDES)


def test_status_and_verify(out, choice, capsys):
    arguments = choice.arguments(without=["inside", "outside"])
    capsys.readouterr()
    succeed("status", out, "--json", *arguments)
    rows = json.loads(capsys.readouterr().out)
    assert {row["slide_id"]: row["state"] for row in rows} == dict.fromkeys(choice.slides, "done")

    succeed("verify", out, "--recompute=1", *arguments)
    printed = capsys.readouterr().out
    assert f"{len(choice.slides)} slides, 0 faults" in printed
    assert f"Embedded again: {len(choice.slides)} slides" in printed


def test_report(out, choice):
    succeed("report", out, *choice.arguments())
    slides = page_data((out / "report.html").read_text())["slides"]
    assert [slide["id"] for slide in slides] == choice.slides
    assert {slide["id"]: slide["patches"] for slide in slides if slide["patches"]} == choice.counts
    assert not any(slide.get("is_drawn_on") for slide in slides if slide["patches"])


def test_view(out, choice, monkeypatch):
    viewers = []
    monkeypatch.setattr(Viewer, "serve", lambda viewer: viewers.append(viewer))
    main(["view", str(out), "--no-browser", *choice.arguments()])
    (viewer,) = viewers
    viewer._server.close()
    client = viewer.app.test_client()

    def get(path, **query):
        token = viewer.address.partition("=")[2]
        response = client.get(path, query_string={"token": token, "of": "means"} | query)
        assert response.status_code == 200, response.text
        return response

    assert [slide["id"] for slide in page_data(get("/").text)["slides"]] == choice.slides
    about = {name: get(f"/slide/{number}").json for number, name in enumerate(choice.slides)}
    assert {name: slide["patches"] for name, slide in about.items() if slide["patches"]} == choice.counts
    assert not any(slide.get("missing") for slide in about.values())

    similar = get("/similar/1", x=40, y=8).json["found"]
    assert similar
    assert {patch["slide_id"] for patch in similar} <= set(choice.with_patches)


def test_export(out, choice, tmp_path):
    succeed("export", out, "--format=clam", "--to", tmp_path / "e", *choice.arguments())
    assert row_counts((tmp_path / "e").rglob("h5_files/*.h5")) == choice.counts
    assert set(pd.read_csv(tmp_path / "e/dataset.csv").case_id) == choice.patients


def test_aggregate_and_load_vectors(out, choice):
    succeed("aggregate", out, "--with=mean", "--by=case_id", *choice.arguments())
    vectors = load_vectors(out, **choice.options)
    assert set(vectors.index) == choice.patients
    bags = BagDataset(out, by="case_id", **choice.options)
    for number, patient in enumerate(bags.bags):
        mean = bags[number]["features"].mean(0)
        assert vectors.loc[patient].tolist() == pytest.approx(mean.tolist(), abs=1e-5)


def test_map(out, choice):
    """A list chooses the slides that a map is fitted to, and the others are measured too."""
    succeed("map", out, "--name=again", "--clusters=2", *choice.arguments())
    areas = pd.read_csv(out / "means/maps/again/areas.csv")
    assert areas.groupby("slide_id").patches.sum().to_dict() == choice.counts | dict.fromkeys(SLIDES[-2:], 6)

    named = f"--where=slide_id={','.join(choice.slides)}"
    succeed("map", out, "--name=named", "--clusters=2", named, *choice.arguments(without=["csv", "where"]))
    maps = [load_file(out / f"means/maps/{name}/map.safetensors") for name in ("again", "named")]
    np.testing.assert_equal(*maps)


def test_train_and_predict(folder, out, choice, tmp_path, capsys):
    succeed("train", out, "--label=grade", "--model=linear", "--folds=2", "--to", tmp_path / "m", *choice.arguments())
    assert set(pd.read_csv(tmp_path / "m/predictions.csv").case_id) == choice.patients
    page = (tmp_path / "m/results.html").read_text()
    assert f"({len(choice.with_patches)} slides)" in page
    assert "regions of the class" in page
    assert "--at=k" in page
    assert "could not be shown" not in page

    arguments = [out, "--to", tmp_path / "p", *choice.arguments()]
    assert "other patches than the model was trained on" in refusal(capsys, "predict", folder / "model", *arguments)
    succeed("predict", tmp_path / "m", *arguments)
    assert set(pd.read_csv(tmp_path / "p/predictions.csv").case_id) == choice.patients
    assert row_counts((tmp_path / "p/attention").rglob("*.h5")) == choice.counts


def test_predict_says_what_to_do_with_one_file_of_features(folder, tmp_path, capsys):
    file = folder / "out/means/h5_files/k1-a.h5"
    message = refusal(capsys, "predict", folder / "model", file, "--to", tmp_path / "p")
    assert "one file of features" in message
    assert "--where slide_id=k1-a" in message

    succeed("predict", folder / "model", folder / "out", "--to", tmp_path / "p", "--where", "slide_id=k1-a")
    assert [path.stem for path in (tmp_path / "p/heatmaps").iterdir()] == ["k1-a"]


def test_exclude_takes_only_names(out, choice, capsys):
    assert "--where" in refusal(capsys, "exclude", out, SLIDES[3], "--reason=blurred", *choice.arguments())


def test_forget(out, choice):
    arguments = choice.arguments(without=["inside", "outside", "where", "csv"])
    succeed("forget", out, f"{choice.patient_prefix}k3", *arguments)
    assert set(SLIDES) - {path.stem for path in out.glob("means/h5_files/*")} == {"k3-a", "k3-b"}


def test_forget_leaves_no_slide_that_a_condition_hides(out):
    code = main(["forget", str(out), "k3", f"--patient-pattern={PATTERN}", "--where=slide_id!=k3-b"])
    files_left = len(list(out.glob("means/h5_files/k3-*")))
    # Either both of the patient's slides go, or the command is refused and both stay.
    assert (code, files_left) in ((0, 0), (2, 2))


def test_python_readers(folder, choice):
    out = folder / "out"
    bags = BagDataset(out, **choice.options)
    assert {name: len(bags[number]["features"]) for number, name in enumerate(bags.bags)} == choice.counts

    features = load_features(out, SLIDES[3], **choice.options)
    assert len(features.coords) == choice.patches
    assert features.picture(0).size == (32, 32)

    similar = similar_patches(out, SLIDES[3], (40, 8), k=1000, **choice.options)
    # The patch that is asked about is not among its own matches.
    assert similar.slide_id.value_counts().to_dict() == choice.counts | {SLIDES[3]: choice.patches - 1}

    for name in sorted(set(SLIDES) - set(choice.with_patches)):
        with pytest.raises(WsiFeaturesError, match=rf"{name} (is left out|cannot be loaded\. )"):
            load_features(out, name, **choice.options)
        with pytest.raises(WsiFeaturesError, match=rf"{name} (is left out|has no patch)"):
            similar_patches(out, name, (40, 8), **choice.options)


@pytest.mark.parametrize("name", ["csv", "clinical", "inside", "outside", "patient_column", "where"])
def test_a_wrong_value_is_named(folder, name, capsys, tmp_path):
    commands = [["report"], ["aggregate", "--with=max"], ["export", "--format=clam", "--to", Path(tmp_path, "e")]]
    value = "nonesuch=1" if name == "where" else "nonesuch"
    for command, *more in commands:
        assert "nonesuch" in refusal(capsys, command, folder / "out", *more, f"{flag(name)}={value}")


def test_a_missing_folder_of_slides_is_named(folder, capsys):
    main(["status", str(folder / "out"), "--slides=nonesuch"])
    assert "nonesuch, which does not exist" in " ".join(capsys.readouterr().err.split())
