"""What the report's page holds and says, read without a browser."""

import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

from tests.support import forge_features
from wsi_features.cli.main import main
from wsi_features.engine.events import Outcome
from wsi_features.engine.notes import write_note
from wsi_features.store.cohort_table import CohortTable, Row
from wsi_features.store.folder import OutputFolder

BATCHES = np.resize([1, 2, 3], 30)


def reported(out, *options):
    """Write the report, and return the page's text and the data inside it."""
    assert main(["report", str(out), *options]) == 0
    text = (out / "report.html").read_text()
    return text, json.loads(re.search(r'application/json">(.*?)</script>', text)[1])


def noise(shifts):
    """Make a slide's random features around each of these means."""
    random = np.random.default_rng(0)
    return {f"s{number}": random.standard_normal((9, 8)) + shift for number, shift in enumerate(shifts)}


def test_nothing_private_is_in_the_page_unless_it_is_named(tmp_path, capsys):
    out = tmp_path / "out"
    columns = {"name": [f"Ann Smith{n}" for n in range(12)], "mrn": range(7700100, 7700112), "grade": ["a", "b"] * 6}
    forge_features(out, "resnet18", noise([0] * 12), columns)
    slide = tmp_path / "Mary Jones" / "Jones, Mary.svs"
    table = CohortTable(OutputFolder(out))
    table.update(out / "more", [Row("lost", str(slide))])
    table.save()
    failure = Outcome(
        "lost",
        "",
        "failed",
        reason=f"Cannot open {slide}: it is cut.",
        remedy="See scans/Dr Who/x.log, or /home/Dr Who.",
    )
    write_note(OutputFolder(out).encoder("resnet18"), failure)
    assert main(["exclude", str(out), "s1", "--reason", "Mrs Brown withdrew"]) == 0

    text, data = reported(out)
    assert not re.search("Smith|77001|Jones|Who|Brown", text)
    assert str(tmp_path) not in text
    assert data["slides"][0]["columns"] == {"grade": "a"}
    assert "1 slide(s) are excluded" in text
    printed = "".join(capsys.readouterr())
    assert "the columns grade. Left out" in " ".join(printed.split())

    text, data = reported(out, "--where", "mrn!=7700100", "--where", "grade=a", "--column", "name")
    assert "77001" not in text
    assert "a condition on mrn and grade=a are shown, which leaves out 7" in text
    assert [slide["columns"]["name"] for slide in data["slides"]] == [f"Ann Smith{n}" for n in (2, 4, 6, 8, 10)]


def test_numbered_groups_are_groups_and_a_small_site_gets_no_all_clear(tmp_path):
    site = ["Oslo"] * 15 + ["Graz"] * 13 + ["Bern"] * 2
    columns = {"batch": BATCHES, "wave": BATCHES, "site": site, "centre": ["A"] * 28 + ["B"] * 2}
    forge_features(tmp_path, "resnet18", noise(3 * (BATCHES == 2)), columns)

    _, data = reported(tmp_path)
    by_title = {column["title"]: column for column in data["columns"]}
    for title in ("batch", "wave"):
        assert "tell 2 from the rest" in by_title[title]["verdict"]
    assert not by_title["batch"]["is_number"]
    assert "Too few patients have Bern" in by_title["site"]["verdict"]
    assert "Too few" in by_title["centre"]["verdict"]
    for title in ("site", "centre"):
        assert by_title[title]["is_open"]
        assert "Nothing" not in by_title[title]["verdict"]


def test_only_the_outlier_is_flagged(tmp_path):
    forge_features(tmp_path, "resnet18", noise([0] * 29 + [3]))
    reported(tmp_path)
    lines = (tmp_path / "flags.csv").read_text().splitlines()[1:]
    assert [line.split(",")[:2] for line in lines] == [["s29", "outlier"]]


@pytest.mark.parametrize(("option", "counts"), [("--inside", [9, 9, 7, 0]), ("--outside", [0, 0, 2, 9])])
def test_counts_and_pictures_are_of_the_chosen_patches(tmp_path, option, counts):
    features = noise([0, 0, 0, 20])
    features["s2"][:2] += 20
    forge_features(tmp_path, "resnet18", features)
    assert main(["map", str(tmp_path), "--name", "kinds", "--clusters", "2"]) == 0

    text, data = reported(tmp_path, option, "kinds:1")
    assert [slide["patches"] for slide in data["slides"]] == counts
    assert "It was embedded with" in text
    assert "little tissue" not in text
    for slide, count in zip(data["slides"], counts, strict=True):
        png = base64.b64decode(slide["tiled"]["image"].partition(",")[2])
        pixels = np.array(Image.open(io.BytesIO(png)))
        assert (pixels[..., 1] > 170).sum() == count  # a green pixel for each chosen patch
        assert (pixels[..., 3] > 0).sum() == 9  # the others are drawn too
        assert slide["state"] == ("done" if count else "empty")
