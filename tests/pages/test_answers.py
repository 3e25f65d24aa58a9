"""Whether the viewer and the results page show what a model said, and why, in real browsers."""

import shlex

import pytest
from playwright.sync_api import expect

from tests.browser import BROWSERS, browser_page, viewing
from tests.drawings import qupath
from tests.support import extract, section, tissue, write_slide
from wsi_features import train

pytestmark = pytest.mark.xdist_group("answers")
FIRST_SEARCH_MS = 60_000  # it imports PyTorch
MISSED = ["B21-000", "B21-001"]  # one patient's slides, which look normal and are labelled tumour


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    rows = ["slide_id,case_id,label,months"]
    months = 16.2 + 3e-15  # with a rounding error, which the viewer should not show
    for number in range(14):
        name = f"B21-{number:03}"
        is_dark = number >= 8
        pixels = section(1024, 1024)
        pixels[256:768, 256:768] = tissue(512, 512, number) - (40 if is_dark else 0)
        write_slide(folder / f"{name}.svs", pixels)
        patient = f"p{max(number, 1)}"  # the first two slides are one patient's
        label = "tumour" if is_dark or name in MISSED else "normal"
        rows.append(f"{name},{patient},{label},{months}")
    (folder / "B21-002.geojson").write_text(qupath({"Stroma": (0, 0, 500, 500), "Tumor": (500, 500, 900, 900)}))
    (folder / "B21-003.geojson").write_text(qupath({"Tumor": (0, 0, 900, 900)}))
    (folder / "list.csv").write_text("\n".join(rows))

    extract(csv=folder / "list.csv", out=folder / "out", patch_size=128, annotations=folder)
    train(folder / "out", "label", folder / "out/model", folds=3, epochs=2)
    return folder / "out"


@pytest.fixture(scope="module")
def address(out):
    with viewing(out) as (address, _):
        yield address


def show(page, address, slide):
    page.goto(f"{address}#slide={slide}")
    wait_for(page, slide)


def wait_for(page, slide):
    page.wait_for_function("name => isShown() && state.slide.id === name && location.hash.includes('view=')", arg=slide)


@pytest.mark.parametrize("browser", BROWSERS)
def test_the_viewer_shows_a_miss_and_keeps_its_place(address, browser):
    with browser_page(browser, requests_may_fail=browser != "chromium") as page:
        show(page, address, "B21-009")
        expect(page.locator(".prediction")).to_contain_text("model predicts tumour")
        page.select_option("#order", label="Error of model")
        wait_for(page, MISSED[0])
        assert page.locator("#list button").all_text_contents()[:2] == MISSED
        expect(page.locator(".prediction.failed")).to_contain_text("That is wrong: it is tumour")

        page.locator(".openseadragon-canvas").press("Enter")
        expect(page.locator("#similar button")).to_have_count(19, timeout=FIRST_SEARCH_MS)
        patch = page.text_content("#values")
        assert "Attention of model" in patch
        assert "Evidence of model" in patch
        expect(page.locator("#labels")).to_be_in_viewport()
        expect(page.locator("#similar button").nth(1)).to_be_in_viewport(ratio=0.9)

        page.evaluate("state.jumped = { ...state.patch, x: 0 }; remember()")
        page.reload()
        expect(page.locator("#values")).to_have_text(patch)
        assert page.evaluate("state.jumped.x") == 0

        # A browser drops a step back if the page rewrites its address at that very moment, as it does while it loads.
        expect(page.locator("#similar button")).to_have_count(19)
        wait_for(page, MISSED[0])
        page.wait_for_timeout(600)
        page.evaluate("history.back()")
        wait_for(page, "B21-009")


def test_an_unknown_slide_is_named_and_a_search_finds_ids_first(address):
    with browser_page() as page:
        page.goto(f"{address}#slide=nobody")
        expect(page.locator("#about")).to_contain_text("no such slide")
        assert page.text_content("#name") == "nobody"
        assert page.text_content("#labels") == ""

        page.fill("#search", "003")
        assert page.locator("#list button").all_text_contents() == ["B21-003"]
        page.press("#search", "Enter")
        wait_for(page, "B21-003")
        page.reload()
        wait_for(page, "B21-003")
        assert page.input_value("#search") == "003"
        assert page.locator("#labels dd").last.text_content() == "16.2"
        page.click("#after")
        wait_for(page, "B21-004")

        page.set_viewport_size({"width": 1400, "height": 500})
        page.wait_for_function("() => viewer.viewport.getContainerSize().y < 500")
        page.wait_for_function("() => viewer.viewport.getBounds(true).height > 0.999")  # the slide is still whole


def test_a_class_keeps_its_colour_and_an_absent_layer_is_explained(address):
    with browser_page() as page:
        show(page, address, "B21-002")
        page.get_by_label("Annotations", exact=True).check()
        swatch = page.locator("#layers .legend span", has_text="Tumor").locator("i")
        colour = swatch.get_attribute("style")
        page.click("#after")
        wait_for(page, "B21-003")
        assert swatch.get_attribute("style") == colour
        page.click("#after")
        expect(page.locator("#layers")).to_contain_text("Annotations: This slide has no annotations.")


def test_tiles_come_back_after_a_dropped_connection_and_a_stop_is_noticed(out):
    with viewing(out) as (address, process), browser_page(requests_may_fail=True) as page:
        page.route("**/tile/**", lambda route: route.abort())
        page.goto(address)
        page.wait_for_function("() => state.lacksTiles")
        page.unroute("**/tile/**")
        page.wait_for_function("() => !state.lacksTiles && isShown() && viewer.world.getItemAt(0).getFullyLoaded()")

        process.kill()
        expect(page.locator("#offline")).to_contain_text("cannot be reached", timeout=10_000)


def test_a_narrow_window_and_any_keyboard(address):
    with browser_page() as page:
        page.set_viewport_size({"width": 700, "height": 900})
        show(page, address, "B21-004")
        slide = page.locator(".openseadragon-canvas")
        before = page.evaluate("currentView()[2]")
        slide.dispatch_event("keydown", {"key": "+", "code": "BracketRight", "keyCode": 171})  # a German keyboard's
        page.wait_for_function("before => currentView()[2] < 0.9 * before", arg=before)

        slide.press("Enter")
        assert page.locator("#stage").evaluate("stage => getComputedStyle(stage).outlineStyle") == "solid"
        expect(page.locator("#values")).to_contain_text("Patch")
        expect(page.locator("#similar button").first).to_be_in_viewport(ratio=0.9, timeout=FIRST_SEARCH_MS)
        page.get_by_label("Evidence of model", exact=True).check()
        expect(page.locator("#stage")).to_be_in_viewport(ratio=0.99)


@pytest.mark.parametrize("browser", BROWSERS)
def test_a_miss_opens_larger_and_leads_to_the_viewer(out, browser):
    with browser_page(browser) as page:
        page.goto((out / "model/results.html").as_uri())
        page.click("#unfold")
        assert page.locator(".miss-slide").evaluate_all("parts => parts.map(part => part.dataset.slide)") == MISSED
        patches = page.locator(".miss-slide").last.locator(".patches").first.locator("img")
        assert patches.count() == 6
        assert patches.first.bounding_box()["width"] >= 160

        patches.first.click()
        expect(page.locator("#large-name")).to_contain_text(MISSED[1])
        words = shlex.split(page.text_content("#command"))
        page.keyboard.press("Escape")

        page.get_by_role("button", name="Copy the methods").press("Enter")
        assert "attention" in page.evaluate("getSelection().toString()")

        assert words[:2] == ["wsi-features", "view"]
        x, y = words[-1].rpartition("@")[2].split(",")
        with viewing(*words[2:]) as (address, _):
            page.goto(address)
            expect(page.locator("#values")).to_contain_text(f"{MISSED[1]} at ({x}, {y})")
            page.wait_for_function("() => isShown() && viewer.world.getItemAt(0).getFullyLoaded()")
            expect(page.locator("#similar button")).to_have_count(19, timeout=FIRST_SEARCH_MS)
            page.wait_for_function("() => [...document.images].every(picture => picture.complete)")
            page.goto("data:text/html,elsewhere")


def test_printing_keeps_every_column(out):
    with browser_page() as page:
        page.goto((out / "model/results.html").as_uri())
        page.click("#unfold")
        page.set_viewport_size({"width": 700, "height": 1000})
        page.emulate_media(media="print")
        assert page.locator("table").evaluate_all("all => all.every(one => one.getBoundingClientRect().right <= 700)")
