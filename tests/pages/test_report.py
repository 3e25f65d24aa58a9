"""The report's page, in a real browser."""

import json
import re
import shlex
import time

import numpy as np
import pytest

from tests.browser import HOSTILE, browser_page, fits_a_narrow_window
from tests.support import damage_tile, extract, forge_features, make_cohort, section, tissue, write_bag, write_slide
from wsi_features import __version__
from wsi_features.cli.main import main
from wsi_features.engine.events import Outcome
from wsi_features.engine.notes import write_note
from wsi_features.features.pictures.feature_space import Components
from wsi_features.pages import report
from wsi_features.pages.report import rows
from wsi_features.store.cohort_table import CohortTable, Row
from wsi_features.store.exclusions import read_exclusions
from wsi_features.store.folder import OutputFolder


@pytest.fixture
def visit():
    with browser_page() as page:

        def open_page(path):
            assert page.goto(path.as_uri())
            return page

        yield open_page


@pytest.fixture
def out(tmp_path):
    cohort = make_cohort(tmp_path, [700, 400, 450, 500, 100])
    write_slide(tmp_path / "s2.svs", tissue(450, 450) // 2, 0.25)
    write_slide(tmp_path / "s3.svs", 255 - tissue(500, 500))
    damage_tile(tmp_path / "s0.svs", 0)
    write_bag(cohort["bags"] / "s4.h5", [(0, 0)])
    lines = [f"s{number},,site {number % 2}" for number in range(5)]
    lines += [f"{HOSTILE},s1.svs,</script><b>", "gone,,"]
    cohort["csv"].write_text("slide_id,path,site\n" + "\n".join(lines))
    extract(**cohort)
    return cohort["out"]


def column(page, number):
    return page.locator(f"#rows td:nth-child({number})").all_text_contents()


@pytest.mark.parametrize("inline", [100, 0])
def test_the_page_shows_failures_flags_and_pictures_and_keeps_text_as_text(out, visit, monkeypatch, inline):
    monkeypatch.setattr(rows, "_INLINE_SLIDES", inline)
    assert main(["report", str(out)]) == 0
    assert (out / "report_files").exists() == (not inline)

    page = visit(out / "report.html")
    assert page.locator(".total b").all_text_contents()[:4] == ["7", "6", "0", "1"]
    assert re.search(r"gone: There is no bag.*Remedy", page.locator("#troubles").text_content())
    flags = dict(zip(column(page, 1), column(page, 4), strict=True))
    assert flags["s0"] == "lost patches"
    assert flags["s2"] == "odd resolution"
    assert flags["s3"] == "in doubt"
    assert flags["s4"] == "little tissue"
    assert flags["s1"] == "likely duplicate"
    assert flags[HOSTILE] == "likely duplicate"
    assert "</script><b>" in column(page, 5)

    page.get_by_role("button", name="lost patches (1)").click()
    assert column(page, 1) == ["s0"]
    assert page.text_content("#name") == "s0"
    page.get_by_role("button", name="lost patches (1)").click()
    assert str(out.parent) not in (out / "report.html").read_text()

    page.get_by_role("columnheader", name="Patches").dblclick()
    assert column(page, 1)[:2] == ["s0", "s3"]

    page.fill("#search", "ONERROR")
    page.locator("#rows tr").click()
    assert page.locator("#detail h2").text_content() == HOSTILE
    page.wait_for_load_state()
    widths = page.evaluate("Promise.all([...document.images].map(i => i.decode().then(() => i.naturalWidth)))")
    assert widths[0] == 1400

    page.check("#mark")
    page.fill("#reason", "it's $(blurred)")
    page.reload()
    words = shlex.split(page.text_content("#exclude"))
    assert words == ["wsi-features", "exclude", str(out), HOSTILE, "--reason=it's $(blurred)"]
    assert main(words[1:]) == 0
    assert read_exclusions(out) == {HOSTILE: "it's $(blurred)"}

    page.select_option("#colour", "site")
    assert page.locator("#legend button").all_text_contents() == ["</script><b> (1)", "site 0 (3)", "site 1 (2)"]
    assert fits_a_narrow_window(page)


def test_ten_thousand_slides_stay_quick(out, visit, monkeypatch):
    monkeypatch.setattr(rows, "_INLINE_SLIDES", 0)
    main(["report", str(out)])
    data = json.loads(re.search(r'application/json">(.*?)</script>', (out / "report.html").read_text())[1])
    data["slides"] = [data["slides"][number % 7] | {"id": f"slide {number}"} for number in range(10_000)]
    (out / "report.html").write_text(
        report.page_of(data, heading="", current="", pages={}, scope=[], facts={"Patches": ""}, methods="")
    )

    began = time.monotonic()
    page = visit(out / "report.html")
    page.get_by_role("columnheader", name="Slide").dblclick()
    page.click("#next")
    assert column(page, 1)[0] == "slide 9949"  # the second page of 50, from the last slide down
    assert len(column(page, 1)) == 50
    assert time.monotonic() - began < 8
    assert (out / "report.html").stat().st_size < 9e6


def test_components_equal_an_exact_decomposition():
    rows = np.random.default_rng(0).standard_normal((300, 60)) * 0.8 ** np.arange(60) + 5
    exact = np.linalg.svd(rows - rows.mean(0)).Vh[:3]
    np.testing.assert_allclose(np.abs(exact @ Components.fit(rows, 3).axes), np.eye(3), atol=1e-6)
    assert Components.fit(rows[:1], 3).project(rows[:1]).tolist() == [[0, 0, 0]]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Sixty slides of two labs, which the features tell apart, and 230 that fail."""
    out = tmp_path_factory.mktemp("large")
    random = np.random.default_rng(0)
    numbers = np.arange(60)
    columns = {
        "lab": np.array(["Zürich", "Oslo"])[numbers % 2],
        "site": [f"site {n % 15}" for n in numbers],
        "dose": np.resize(["0.5", "0.25", "-2", "0.125", "-10"], 60),
        "age": np.resize([40, 70, "NA", 55, 40, 55, 70], 60),
    }
    features = {f"s{n}": random.standard_normal((9, 8)) + 3 * (n % 2) for n in numbers}
    forge_features(out, "resnet18", features, columns)

    table = CohortTable(OutputFolder(out))
    table.update(out / "more", [Row(f"x{n}") for n in range(230)])
    table.save()
    for n in range(230):
        if n < 200:
            reason = f"Tile {n} of /data/x{n}.svs is damaged."
            remedy = "Copy it."
        else:
            reason = "It has no mpp."
            remedy = "Give one."
        write_note(OutputFolder(out).encoder("resnet18"), Outcome(f"x{n}", "", "failed", reason=reason, remedy=remedy))
    main(["report", str(out)])
    return out / "report.html"


def test_numbers_sort_and_colour_as_numbers(large, visit):
    page = visit(large)
    page.get_by_role("button", name="dose").click()
    assert list(dict.fromkeys(column(page, 7))) == ["-10", "-2", "0.125", "0.25", "0.5"]

    page.select_option("#colour", "age")
    assert page.locator("#legend .ramp").count() == 1
    assert "no value (9)" in page.text_content("#legend")

    page.select_option("#colour", "site")
    assert len(set(page.locator("circle").evaluate_all("dots => dots.map(dot => dot.style.fill)"))) == 15
    page.get_by_role("button", name="site 14 (4)").click()
    assert page.locator("circle:not(.faded)").count() == 4

    page.goto("data:text/html,elsewhere")
    page.go_back()
    assert page.locator("#colour option:checked").text_content() == "site"
    assert page.locator("#legend button").count() == 15


def test_a_batch_effect_is_flagged_and_shown_first(large, visit):
    page = visit(large)
    (verdict,) = page.locator("#batches p").all_text_contents()
    assert verdict.startswith("The features give lab away")
    assert page.locator("#colour option:checked").text_content() == "lab"
    assert re.search(r"PC 1: 9\d% of the variance", page.text_content("#scatter"))


def test_search_and_failures(large, visit):
    page = visit(large)
    assert page.locator("#troubles summary").all_text_contents() == [
        "200 slides: Tile # of … is damaged.",
        "30 slides: It has no mpp.",
    ]

    for words, count, first in [
        ("S7.svs", 1, "s7"),
        ("zurich", 30, "s0"),
        ("no mpp", 30, "x200"),
        ("nothing", 0, "No slide matches"),
    ]:
        page.fill("#search", words)
        assert len(column(page, 1)) == count
        assert page.text_content("#name") == first

    page.fill("#search", "x201")
    assert "Remedy: Give one." in page.text_content("#detail")
    page.click("#after")
    assert page.text_content("#name") == "x202"


def test_the_keyboard_does_everything_and_the_page_stays_put(large, visit):
    page = visit(large)
    row = page.locator("#rows tr").nth(45)
    row.scroll_into_view_if_needed()
    top = page.evaluate("scrollY")
    row.click()
    assert page.evaluate("scrollY") == top
    assert 0 < page.locator("#name").bounding_box()["y"] < 900

    page.keyboard.press("ArrowDown")
    page.get_by_role("button", name="Next slide").press("Enter")
    assert page.text_content("#name") == "s47"

    page.get_by_role("button", name="Enlarge").press("Enter")
    page.click("#zoom-in")
    assert page.locator("#large .stack").bounding_box()["height"] > 1400
    page.keyboard.press("Escape")

    page.focus("#colour")
    for key in ("Tab", "ArrowDown"):
        page.keyboard.press(key)
    assert page.evaluate("document.activeElement.slide.id") == page.text_content("#name")
    assert page.text_content("#name") != "s47"


def test_tiles_alone_and_each_encoder_have_their_pages(tmp_path, visit):
    slides = write_slide(tmp_path / "slides" / "a.svs", section()).parent
    out = tmp_path / "out"
    assert main(["tile", "--slides", str(slides), "--out", str(out), "--overlap", "64"]) == 0
    assert main(["report", str(out)]) == 0
    page = visit(out / "report.html")
    assert page.locator("#picture .layer").is_visible()
    assert "an overlap of 64 px" in page.text_content("#methods")

    extract("means", slides=slides, out=out)
    extract("small", slides=slides, out=out)
    assert main(["report", str(out)]) == 0
    assert main(["report", str(out), "--encoder", "small"]) == 0
    page = visit(out / "report-small.html")
    for text in ("resized to 32 px (bicubic)", "SHA-256", "torch 2", __version__):
        assert text in page.text_content("#methods")

    page.get_by_role("link", name="means").click()
    assert "resized to 224 px" in page.text_content("#methods")
