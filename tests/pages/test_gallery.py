"""The gallery, on slides whose one telling patch is known, and how short the results page is."""

import base64
import html
import io
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.browser import HOSTILE, browser_page, fits_a_narrow_window
from tests.support import extract, tissue, write_slide
from wsi_features import evaluate, predict, train
from wsi_features.cli.main import main
from wsi_features.evaluation.evidence import evidence_shares, highest_first, sums_by_class

pytestmark = pytest.mark.xdist_group("gallery")
COUNT = 32


def focus_of(number):
    return 64 * (number // 2 % 4), 64


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Of eight patches, one is dark on each odd slide. Those patients are ill, and die early."""
    folder = tmp_path_factory.mktemp("gallery")
    rows = []
    for number in range(COUNT):
        pixels = tissue(256, 128, number)
        is_ill = number % 2 == 1
        if is_ill:
            x, y = focus_of(number)
            pixels[y : y + 64, x : x + 64] //= 2
        write_slide(folder / f"s{number}.svs", pixels, tile=64)
        rows.append(
            {
                "slide_id": f"s{number}",
                "case_id": f"p{number}",
                "pair": f"q{number // 4}_{number % 2}",
                "state": HOSTILE if is_ill else "well",
                "months": number + (1 if is_ill else 50),
                "dead": 1,
                "part": "A" if number < 24 else "B",
            }
        )
    pd.DataFrame(rows).to_csv(folder / "list.csv", index=False)
    extract(csv=folder / "list.csv", out=folder / "out", patch_size=64, min_tissue=0)
    assert main(["map", str(folder / "out"), "--name=kinds", "--clusters=2"]) == 0
    train(folder / "out", "state", folder / "model", model="linear", folds=2, positive=HOSTILE)
    return folder


def gallery(folder):
    return re.search(r'<section id="gallery">.*?</section>', (folder / "results.html").read_text(), re.DOTALL)[0]


def patches(folder, answer):
    """List the slide's number, the place and the picture of each patch that is shown for that answer."""
    part = html.unescape(gallery(folder)).split(f"<h3>For {answer}</h3>")[1].split("<h3>")[0]
    matches = re.findall(r'--at=s(\d+)@(\d+),(\d+)"><img src="data:image/jpeg;base64,(.*?)"', part)
    shown = []
    for number, x, y, data in matches:
        picture = Image.open(io.BytesIO(base64.b64decode(data)))
        shown.append((int(number), (int(x), int(y)), picture))
    return shown


def test_the_planted_patch_of_many_patients_is_shown(folder):
    ill = patches(folder / "model", HOSTILE)
    well = patches(folder / "model", "well")

    assert len(ill) == 12
    assert len(well) == 12
    assert len({number for number, _, _ in ill}) == 12
    assert all(number % 2 == 1 for number, _, _ in ill)
    assert all(place == focus_of(number) for number, place, _ in ill)
    assert all(number % 2 == 0 for number, _, _ in well)
    palest_ill = max(np.mean(picture) for *_, picture in ill)
    darkest_well = min(np.mean(picture) for *_, picture in well)
    assert palest_ill < 0.6 * darkest_well


def test_the_evidence_lies_on_the_planted_class_of_the_map(folder):
    rows = re.findall(r'<th scope="row">.*?</tr>', gallery(folder / "model"), re.DOTALL)
    # Each row has the class's share of the patches, and then of the evidence for the ill and for the well.
    shares = []
    for row in rows:
        shares.append([float(share) for share in re.findall(r"--share: ([\d.]+)%", row)])
    dark, pale = sorted(shares)

    assert dark[0] == pytest.approx(100 / 16, abs=0.06)  # one patch of eight, on every other slide
    assert pale[0] == pytest.approx(1500 / 16, abs=0.06)
    assert dark[1] > 95
    assert dark[2] == 0
    assert f"in {COUNT} patients" in gallery(folder / "model")


def test_a_risk_has_both_ends_and_a_fixed_split_shows_only_its_test_patients(folder, tmp_path):
    train(folder / "out", to=tmp_path, time="months", event="dead", model="linear", test_on="part=B")

    high = patches(tmp_path, "a higher risk")
    assert {(number, focus_of(number)) for number in range(25, COUNT, 2)} <= {patch[:2] for patch in high}
    assert {number for number, _, _ in high} == set(range(25, COUNT, 2))
    assert {number for number, _, _ in patches(tmp_path, "a lower risk")} == set(range(24, COUNT, 2))
    assert "event at 26" in gallery(tmp_path)
    assert "in 8 patients" in gallery(tmp_path)


@pytest.mark.slow
def test_a_prediction_leaves_out_those_it_was_fitted_to(folder, tmp_path):
    train(folder / "out", "state", tmp_path / "model", model="linear", folds=2, where="part=A")
    predict(tmp_path / "model", folder / "out", tmp_path / "answers")
    assert {number for number, _, _ in patches(tmp_path / "answers", HOSTILE)} == set(range(25, COUNT, 2))
    assert "in 8 patients" in gallery(tmp_path / "answers")


def test_a_cohort_without_a_class_has_no_patches_for_it(folder, tmp_path):
    train(folder / "out", "state", tmp_path / "model", model="linear", folds=2, where="part=A")
    predict(tmp_path / "model", folder / "out", tmp_path / "answers", where=["part=B", "state!=well"])
    assert patches(tmp_path / "answers", HOSTILE)
    assert not patches(tmp_path / "answers", "well")
    assert "No patient with that answer" in gallery(tmp_path / "answers")


def test_a_patient_with_several_bags_is_shown_once(folder, tmp_path):
    train(folder / "out", "state", tmp_path, model="linear", folds=2, per_slide=True, patient_column="pair")
    assert sorted(number // 4 for number, _, _ in patches(tmp_path, HOSTILE)) == list(range(8))
    assert "in 16 patients" in gallery(tmp_path)


@pytest.mark.slow
def test_a_sample_of_a_large_cohort_is_called_one(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("wsi_features.pages.results.gallery._MAPPED_BYTES", 1)
    monkeypatch.setattr("wsi_features.pages.results.gallery._FEWEST_MAPPED", 10)
    train(folder / "out", "state", tmp_path, model="linear", folds=2)
    assert f"in 10 of {COUNT} patients, chosen at random" in gallery(tmp_path)
    assert "In a random sample of the held-out patients" in (tmp_path / "results.html").read_text()


@pytest.mark.slow
def test_a_damaged_map_costs_only_its_table(folder, tmp_path):
    out = shutil.copytree(folder / "out", tmp_path / "out")
    next(out.glob("*/maps/kinds/map.safetensors")).write_bytes(b"cut")
    train(out, "state", tmp_path / "model", model="linear", folds=2)

    text = gallery(tmp_path / "model")
    assert "The maps cannot be read" in text
    assert tmp_path.name not in text
    assert len(patches(tmp_path / "model", HOSTILE)) == 12


def test_a_table_alone_has_no_gallery(folder, tmp_path):
    evaluate(folder / "model/predictions.csv", to=tmp_path)
    assert 'id="gallery"' not in (tmp_path / "results.html").read_text()


def test_no_fold_fills_the_gallery_by_its_scale():
    order = highest_first(np.array([100.0, 300, 200, 3, 1, 2]), np.array([0, 0, 0, 1, 1, 1]))
    assert order.tolist() == [1, 3, 2, 5, 0, 4]


def test_shares_count_each_patient_alike_and_nothing_cancels():
    small = sums_by_class(np.array([0, 1]), np.array([[3.0, -1], [1, -1]]), 3)
    large = sums_by_class(np.ones(100, int), np.tile([[4.0, -1], [-9, -1]], (50, 1)), 3)
    shares = evidence_shares({"a": [small], "b": [large, large]})
    assert shares.patches.tolist() == [0.25, 0.75, 0]
    assert shares.evidence[:, 0].tolist() == [1.5 / 4, 2.5 / 4, 0]
    assert np.isnan(shares.evidence[:, 1]).all()


def test_the_page_is_short_until_it_is_opened(folder):
    with browser_page() as page:
        page.goto((folder / "model/results.html").as_uri())
        assert page.locator("#headline").bounding_box()["y"] < 200
        assert page.evaluate("document.documentElement.scrollHeight") < 2 * 900

        picture = page.locator(".gallery img").first
        assert not picture.is_visible()
        page.click("#unfold")
        picture.click()
        number, (x, y), _ = patches(folder / "model", HOSTILE)[0]
        assert shlex.split(page.text_content("#command"))[-1] == f"--at=s{number}@{x},{y}"
        assert page.text_content("#large-words") == f"p{number}: is {HOSTILE}."

        page.keyboard.press("Escape")
        assert fits_a_narrow_window(page)
