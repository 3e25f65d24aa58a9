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
    assert main(["report", str(out), *options]) == 0
    text = (out / "report.html").read_text()
    return text, json.loads(re.search(r'application/json">(.*?)</script>', text)[1])


def noise(shifts):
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
    assert not re.search("Smith|77001|Jones|Who|Brown", text) and str(tmp_path) not in text
    assert data["slides"][0]["columns"] == {"grade": "a"} and "1 slide(s) are excluded" in text
    assert "the columns grade. Left out" in " ".join("".join(capsys.readouterr()).split())
    text, data = reported(out, "--where", "mrn!=7700100", "--where", "grade=a", "--column", "name")
    assert "77001" not in text and "a condition on mrn and grade=a are shown, which leaves out 7" in text
    assert [slide["columns"]["name"] for slide in data["slides"]] == [f"Ann Smith{n}" for n in (2, 4, 6, 8, 10)]


def test_numbered_groups_are_groups_and_a_small_site_gets_no_all_clear(tmp_path):
    site = ["Oslo"] * 15 + ["Graz"] * 13 + ["Bern"] * 2
    columns = {"batch": BATCHES, "wave": BATCHES, "site": site, "centre": ["A"] * 28 + ["B"] * 2}
    forge_features(tmp_path, "resnet18", noise(3 * (BATCHES == 2)), columns)
    found = {column["title"]: column for column in reported(tmp_path)[1]["columns"]}
    assert all("tell 2 from the rest" in found[title]["verdict"] for title in ("batch", "wave"))
    assert not found["batch"]["is_number"]
    assert "Too few patients have Bern" in found["site"]["verdict"] and "Too few" in found["centre"]["verdict"]
    assert all(found[title]["is_open"] and "Nothing" not in found[title]["verdict"] for title in ("site", "centre"))


def test_only_the_outlier_is_flagged(tmp_path):
    forge_features(tmp_path, "resnet18", noise([0] * 29 + [3]))
    reported(tmp_path)
    assert [line.split(",")[:2] for line in (tmp_path / "flags.csv").read_text().splitlines()[1:]] == [
        ["s29", "outlier"]
    ]


@pytest.mark.parametrize(("option", "counts"), [("--inside", [9, 9, 7, 0]), ("--outside", [0, 0, 2, 9])])
def test_counts_and_pictures_are_of_the_chosen_patches(tmp_path, option, counts):
    bags = noise([0, 0, 0, 20])
    bags["s2"][:2] += 20
    forge_features(tmp_path, "resnet18", bags)
    assert main(["map", str(tmp_path), "--name", "kinds", "--clusters", "2"]) == 0
    text, data = reported(tmp_path, option, "kinds:1")
    assert [slide["patches"] for slide in data["slides"]] == counts
    assert "It was embedded with" in text and "little tissue" not in text
    for slide, count in zip(data["slides"], counts, strict=True):
        pixels = np.array(Image.open(io.BytesIO(base64.b64decode(slide["tiled"]["image"].partition(",")[2]))))
        assert (pixels[..., 1] > 170).sum() == count and (pixels[..., 3] > 0).sum() == 9
        assert slide["state"] == ("done" if count else "empty")
