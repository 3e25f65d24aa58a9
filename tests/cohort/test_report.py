"""In a real browser."""

import json
import re
import shutil
import time

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from tests.support import IN_CI, damage_tile, extract, make_cohort, tissue, write_bag, write_slide
from wsi_features.cli.main import main
from wsi_features.pages import report
from wsi_features.pages.report.components import Components

HOSTILE = "<img src=x onerror=alert(1)>"
OFFLINE = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture
def visit():
    if not shutil.which("chromium") and not IN_CI:
        pytest.skip("no chromium")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE).new_page()
        problems = []
        for event in ("pageerror", "dialog", "requestfailed"):
            page.on(event, lambda what: problems.append(what))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request))
        yield lambda path: page.goto(path.as_uri()) and page
        assert problems == []


@pytest.fixture
def out(tmp_path):
    cohort = make_cohort(tmp_path, [700, 400, 450, 500, 100])
    write_slide(tmp_path / "s2.svs", tissue(450, 450) // 2, 0.25)
    write_slide(tmp_path / "s3.svs", 255 - tissue(500, 500))
    damage_tile(tmp_path / "s0.svs", 0)
    write_bag(cohort["bags"] / "s4.h5", [(0, 0)])
    rows = [f"s{number},,site {number % 2}" for number in range(5)] + [f"{HOSTILE},s1.svs,</script><b>", "gone,,"]
    cohort["csv"].write_text("slide_id,path,site\n" + "\n".join(rows))
    extract(**cohort)
    return cohort["out"]


def column(page, number):
    return page.locator(f"#rows td:nth-child({number})").all_text_contents()


@pytest.mark.parametrize("inline", [100, 0])
def test_the_page_shows_failures_flags_and_pictures_and_keeps_text_as_text(out, visit, monkeypatch, inline):
    monkeypatch.setattr(report, "_INLINE_SLIDES", inline)
    assert main(["report", str(out)]) == 0 and (out / "report_files").exists() == (not inline)
    page = visit(out / "report.html")
    assert page.locator(".total b").all_text_contents()[:4] == ["7", "6", "0", "1"]
    assert re.search(r"gone: There is no bag.*Remedy", page.locator("#troubles").text_content())
    flags = dict(zip(column(page, 1), column(page, 4), strict=True))
    assert (flags["s0"], flags["s2"], flags["s3"], flags["s4"]) == (
        "lost patches",
        "odd resolution",
        "",
        "little tissue",
    )
    assert flags["s1"] == flags[HOSTILE] == "likely duplicate" and "</script><b>" in column(page, 8)
    page.get_by_role("columnheader", name="Patches").dblclick()
    assert column(page, 1)[:2] == ["s0", "s3"]
    page.fill("#search", "ONERROR")
    page.locator("#rows tr").click()
    assert page.locator("#detail h2").text_content() == HOSTILE
    page.wait_for_load_state()
    assert page.evaluate("Promise.all([...document.images].map(i => i.decode().then(() => i.naturalWidth)))") == [
        560,
        560,
    ]
    page.select_option("#colour", "site")
    assert page.locator("#legend span").all_text_contents() == ["site 0", "site 1", "</script><b>"]


def test_ten_thousand_slides_stay_quick(out, visit, monkeypatch):
    monkeypatch.setattr(report, "_INLINE_SLIDES", 0)
    main(["report", str(out)])
    data = json.loads(re.search(r'application/json">(.*?)</script>', (out / "report.html").read_text())[1])
    data["slides"] = [data["slides"][number % 7] | {"id": f"slide {number}"} for number in range(10_000)]
    (out / "report.html").write_text(report._page(data))
    began = time.monotonic()
    page = visit(out / "report.html")
    page.get_by_role("columnheader", name="Slide").dblclick()
    page.click("#next")
    assert column(page, 1)[0] == "slide 9949" and len(column(page, 1)) == 50
    assert time.monotonic() - began < 8 and (out / "report.html").stat().st_size < 6e6


def test_components_equal_an_exact_decomposition():
    rows = np.random.default_rng(0).standard_normal((300, 60)) * 0.8 ** np.arange(60) + 5
    exact = np.linalg.svd(rows - rows.mean(0)).Vh[:3]
    np.testing.assert_allclose(np.abs(exact @ Components.fit(rows, 3).axes), np.eye(3), atol=1e-6)
    assert Components.fit(rows[:1], 3).project(rows[:1]).tolist() == [[0, 0, 0]]
