"""What the report concludes about batch effects, and how it reads a table's columns."""

import shutil

import numpy as np
import pytest

from tests.browser import BROWSERS, browser_page
from tests.support import forge_features, section, write_slide
from wsi_features import train
from wsi_features.cli.main import main
from wsi_features.evaluation.statistics.recognition import Neighbourhood

pytestmark = pytest.mark.xdist_group("verdicts")


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """Forty-two slides of three sites, of which only Bern has a stain of its own."""
    out = tmp_path_factory.mktemp("verdicts")
    random = np.random.default_rng(0)
    ages = [str(age) for age in random.permutation(41) + 40]
    columns = {
        "site": np.resize(["Oslo", "Bern", "Graz"], 42),
        "fixative": ["formalin"] * 41 + ["ethanol"],
        "age": [*ages, ">89"],
        "year": random.integers(2001, 2016, 42),
        "grade": np.resize(["G1", "g1", "G2", "G2"], 42),
    }
    features = {}
    for number, site in enumerate(columns["site"]):
        stain = 3 if site == "Bern" else 0
        features[f"s{number}"] = random.standard_normal((9, 8)) + stain
    forge_features(out, "resnet18", features, columns)
    assert main(["report", str(out), "--column", "year"]) == 0
    return out


@pytest.mark.parametrize("browser", BROWSERS)
def test_the_one_site_that_stands_out_is_named_and_columns_are_read_as_in_training(out, browser):
    with browser_page(browser) as page:
        page.goto((out / "report.html").as_uri())
        (verdict,) = page.locator("#batches p").all_text_contents()
        assert "tell Bern from the rest" in verdict
        assert "batch effect" in verdict
        assert page.text_content("#colour option:checked") == "site"

        page.select_option("#colour", "age")
        assert page.locator("#legend .ramp").count() == 1

        page.select_option("#colour", "year")
        assert "200" in page.text_content("#legend")
        assert "2,0" not in page.text_content("#legend")

        page.select_option("#colour", "grade")
        assert page.locator("#legend button").count() == 2


def test_training_gives_the_reports_verdict(out, tmp_path):
    results = train(out, "grade", tmp_path / "model", model="linear", folds=3, patient_column="slide_id")
    assert "tell Bern from the rest" in results.page.read_text()


def test_on_noise_a_site_is_rarely_flagged():
    random = np.random.default_rng(0)
    flagged = []
    for _ in range(100):
        neighbourhood = Neighbourhood(random.standard_normal((30, 8)), np.arange(30))
        flagged.append(neighbourhood.recognition(np.resize(list("abc"), 30), np.ones(30, bool)).is_flagged)
    assert np.mean(flagged) <= 0.08


def test_a_narrow_report_hides_no_control_and_keeps_the_slides_name(out):
    is_uncovered = """control => {
      control.focus();
      const { x, y, width, height } = control.getBoundingClientRect();
      return !width || control.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }"""
    with browser_page() as page:
        page.set_viewport_size({"width": 700, "height": 800})
        page.goto((out / "report.html").as_uri())
        controls = page.locator("#means :is(button, select), #search, #flagged, #methods button").all()
        assert len(controls) > 5
        assert all(control.evaluate(is_uncovered) for control in controls)

        name = page.locator("#rows td").first
        before = name.bounding_box()["x"]
        page.locator("#table").evaluate("table => table.scrollTo(9999, 0)")
        assert name.bounding_box()["x"] == pytest.approx(before, abs=1)
        page.wait_for_selector("#rows td.covered")
        assert page.evaluate("""() => {
          const [pinned, ...cells] = document.querySelector("#rows tr").cells;
          const edge = pinned.getBoundingClientRect().right - 10;
          return cells.every(cell => cell.matches(".covered") === cell.getBoundingClientRect().left < edge);
        }""")

        page.click("#enlarge")
        page.click("#large-after")
        assert page.text_content("#large-name") == "s1"


def test_a_folder_that_is_only_tiled_flags_duplicates(tmp_path):
    slide = write_slide(tmp_path / "slides/a.svs", section())
    shutil.copy(slide, tmp_path / "slides/b.svs")
    assert main(["tile", "--slides", str(tmp_path / "slides"), "--out", str(tmp_path / "out"), "--patch-size=64"]) == 0
    assert main(["report", str(tmp_path / "out")]) == 0
    with browser_page() as page:
        page.goto((tmp_path / "out/report.html").as_uri())
        assert page.locator("#rows td:nth-child(4)").all_text_contents() == ["likely duplicate"] * 2
        assert page.text_content(".total .flagged") == "2"
