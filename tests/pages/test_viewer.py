"""The viewer's server, its tiles and its page, and the search for similar patches."""

import io
import json
import re
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import openslide
import pytest
from PIL import Image
from sklearn.neighbors import NearestNeighbors

from tests.browser import HOSTILE, browser_page, fits_a_narrow_window, viewing
from tests.drawings import qupath
from tests.support import damage_tile, extract, forge_features, position_coded, section, tissue, write_slide
from wsi_features import load_features, similar_patches, train
from wsi_features.pages.viewer.tiles import Pyramid
from wsi_features.slides.readers import open_slide

pytestmark = pytest.mark.xdist_group("viewer")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Serve four slides, of which s0 has a damaged tile and s2 is gone. The viewer must change no file."""
    folder = tmp_path_factory.mktemp("viewer")
    for number in range(4):
        pixels = section(2048, 1536)
        pixels[512:1024, 512:1536] = tissue(1024, 512, number) - 30 * (number % 2)
        pixels[512:640, 640 + 128 * number : 768 + 128 * number] = (150, 40, 140)
        write_slide(folder / f"s{number}.svs", pixels, downsamples=(1, 4))
    damage_tile(folder / "s0.svs", 7 * 16 + 11)
    (folder / "s0.geojson").write_text(qupath({HOSTILE: (0, 0, 900, 900)}))
    rows = [f"s0,s0.svs,{HOSTILE}", "s1,s1.svs,b", f"s2,s2.svs,{HOSTILE}", f"{HOSTILE},s3.svs,b"]
    (folder / "list.csv").write_text("\n".join(["slide_id,path,label", *rows]))

    out = folder / "out"
    extract(csv=folder / "list.csv", out=out, patch_size=128, annotations=folder)
    train(out, "label", out / "model", folds=2, epochs=2, patient_column="slide_id")
    (folder / "s2.svs").unlink()

    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    with viewing(out) as (address, process):
        yield address, process, out
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


def get(address, path, host=None):
    """Return the status and the body. The word TOKEN in the path stands for the address's token."""
    parts = urlsplit(address)
    headers = {"Host": host} if host else {}
    connection = HTTPConnection(parts.netloc)
    connection.request("GET", path.replace("TOKEN", parts.query), headers=headers)
    response = connection.getresponse()
    return response.status, response.read()


def get_json(address, path):
    _, body = get(address, path)
    return json.loads(body)


def test_only_the_holder_of_the_address_gets_anything_and_only_the_cohort(served):
    address, process, _ = served
    assert {connection.laddr.ip for connection in process.net_connections()} == {"127.0.0.1"}
    assert get(address, "/?TOKEN")[0] == 200
    assert get(address, "/tile/0?TOKEN&z=0&x=0&y=0", "localhost:9999")[0] == 200

    for path, host in [
        ("/", None),
        ("/tile/0?z=0&x=0&y=0&token=%C3%BC", None),  # ü, which is not ASCII
        ("/?TOKEN", "other.example"),
    ]:
        status, body = get(address, path, host)
        assert status == 403
        assert b"s0" not in body

    for path in (
        "/tile/9?z=0&x=0&y=0",
        "/tile/0?z=0&x=99&y=0",
        "/../list.csv?",
        "/static/style.css?",
        "/patch/0?x=0&y=0&side=9999999",
    ):
        assert get(address, f"{path}&TOKEN")[0] == 404
    assert get(address, "/tile/0?TOKEN&z=-1&x=0&y=0")[0] == 400

    assert get_json(address, "/slide/0?TOKEN&of=means")["layers"] == [
        "Tissue",
        "Patches",
        "Lost patches",
        "Annotations",
        "Features",
        "Clusters",
        "Sharpness",
        "Attention of model",
        "Evidence of model",
    ]


def test_a_slide_that_is_redone_meanwhile_is_shown_anew(tmp_path):
    for name in "ab":
        write_slide(tmp_path / f"{name}.svs", tissue(512, 512))
    options = {"slides": tmp_path, "out": tmp_path / "out", "patch_size": 128}
    extract(**options)
    with viewing(tmp_path / "out") as (address, _):
        for width, patches in ((512, 16), (1024, 32)):
            write_slide(tmp_path / "a.svs", tissue(width, 512, width))
            extract(**options, redo_changed=True)

            assert get_json(address, "/slide/0?TOKEN&of=means")["extent"] == [width, 512]
            layer = get_json(address, "/layer/0?TOKEN&of=means&name=Patches")
            assert len(layer["corners"]) == 2 * patches
            status, body = get(address, "/similar/1?TOKEN&of=means&x=5&y=5&others")
            assert status == 200
            assert len(json.loads(body)["found"]) == min(patches, 18)  # the viewer shows at most 18


def drawn_at(page, x, y):
    """Read the red, green, blue and alpha that the layers have at a point of the slide."""
    script = """([x, y]) => {
      const point = viewer.viewport.pixelFromPoint(new OpenSeadragon.Point(x / width(), y / width()), true);
      return [...byId("drawing").getContext("2d").getImageData(point.x, point.y, 1, 1).data];
    }"""
    return page.evaluate(script, [x, y])


def test_layers_search_and_the_address(served):
    start_address, _, _ = served
    with browser_page() as page:
        page.goto(start_address)
        page.get_by_label("Clusters", exact=True).check()
        page.get_by_label("Opacity of Clusters").fill("1")
        page.wait_for_function("() => isShown() && state.layers.has('Clusters')")
        assert drawn_at(page, 570, 570)[3] == 255
        assert drawn_at(page, 470, 570)[3] == 0
        assert drawn_at(page, 1470, 960)[3] == 0  # the lost patch
        assert drawn_at(page, 700, 570) != drawn_at(page, 570, 570)
        page.get_by_label("Annotations", exact=True).check()
        page.locator("#layers").get_by_text(HOSTILE).wait_for()

        page.get_by_label("On other slides only").check()
        page.evaluate("lookAt([700, 570, 800])")
        page.locator(".openseadragon-canvas").press("Enter")
        page.get_by_title("s1 at (768, 512)").click()
        page.wait_for_function("() => isShown() && location.hash.includes('slide=s1')")
        address = page.url
        page.goto("data:text/html,elsewhere")
        page.goto(address)
        page.wait_for_function("() => isShown() && state.layers.has('Clusters') && state.patch")
        assert page.text_content("#name") == "s1"
        assert page.evaluate("[centre().x, centre().y].map(Math.round)") == [832, 576]  # the middle of that patch

        page.click("#after")
        page.wait_for_function("() => isShown() && state.layers.has('Clusters')")
        assert "cannot be shown" in page.text_content("#about")
        assert drawn_at(page, 570, 570)[3] == 255
        page.click("#after")
        assert page.text_content("#name") == HOSTILE
        assert fits_a_narrow_window(page)


def test_the_results_page(served):
    _, _, out = served
    with browser_page() as page:
        page.goto((out / "model/results.html").as_uri())
        page.click("#unfold")
        assert HOSTILE in page.text_content("table:has(.called)")
        offered = page.locator("a[download$='.svg']").evaluate_all("links => links.map(link => link.download)")
        assert offered
        assert sorted(offered) == sorted(path.name for path in out.glob("model/figures/*.svg"))
        assert re.search(r"128 px at 0.5 µm/px.*Ilse", page.text_content("body"), re.DOTALL)
        assert fits_a_narrow_window(page)


@pytest.mark.parametrize("downsamples", [(1,), (1, 4.002)])
@pytest.mark.parametrize(("shrink", "column", "row"), [(1, 3, 1), (2, 1, 1), (4, 0, 0), (8, 0, 0)])
def test_tiles_show_what_openslide_reads_there(tmp_path, downsamples, shrink, column, row):
    pixels = position_coded(2040, 1500).repeat(2, 0).repeat(2, 1)
    path = write_slide(tmp_path / "a.svs", pixels, downsamples=downsamples)
    tile = Image.open(io.BytesIO(Pyramid(open_slide(path)).jpeg(shrink, column, row)))

    corner = np.array([column, row]) * 512 * shrink
    size = np.minimum(512 * shrink, (4080, 3000) - corner)
    wanted = openslide.OpenSlide(path).read_region(corner.tolist(), 0, size.tolist()).convert("RGB").reduce(shrink)
    assert tile.size == wanted.size
    assert np.abs(np.array(tile, int) - wanted).mean() < 1.5


def test_similar_patches_equal_scikit_learns(tmp_path):
    random = np.random.default_rng(0)
    features = {}
    for name, count in {"a": 3000, "b": 5, "c": 2500}.items():
        features[name] = random.standard_normal((count, 12)) * random.random((count, 1))
    forge_features(tmp_path, "resnet18", features, dtype="float16")

    loaded = [load_features(tmp_path, name) for name in features]
    rows = np.concatenate([slide.features for slide in loaded])
    places = np.concatenate([slide.coords for slide in loaded])
    query = rows[3002:3003]  # the third patch of b, which is its own nearest neighbour
    distances, wanted = NearestNeighbors(metric="cosine").fit(rows.astype(float)).kneighbors(query, 21)

    similar = similar_patches(tmp_path, "b", loaded[1].coords[2] + 100, k=20)
    np.testing.assert_array_equal(similar[["x", "y"]], places[wanted[0, 1:]])
    np.testing.assert_allclose(similar.similarity, 1 - distances[0, 1:], atol=1e-5)
    assert set(similar_patches(tmp_path, "a", (0, 0), k=50, other_slides=True).slide_id) <= {"b", "c"}
