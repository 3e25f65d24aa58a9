"""What the results page shows of a miss, and what it keeps to itself."""

import base64
import re
import shlex
import zlib

import numpy as np
import pandas as pd
import pytest

from tests.browser import browser_page
from tests.support import extract, tissue, write_slide
from wsi_features import evaluate, predict, train
from wsi_features.pages.results.paths import way_to_features, without_paths

pytestmark = pytest.mark.xdist_group("misses")
CLASSES = [
    "Invasive breast carcinoma of no special type, with medullary pattern",
    "Invasive lobular carcinoma, pleomorphic and solid variants",
    "Metaplastic carcinoma with heterologous mesenchymal differentiation",
]
PRIVATE = {"name": "Quillfeather", "birth_date": "1931-07-", "record": "MRN77", "notes": "ring the daughter"}
USER = "jbloggs"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A class is dark in one colour. s0 looks like the second class, but for one patch of its own at (128, 64)."""
    folder = tmp_path_factory.mktemp("misses") / USER
    for number in range(24):
        pixels = tissue(256, 128, number)
        dark_channel = 1 if number == 0 else number % 3
        pixels[..., dark_channel] //= 2
        if number == 0:
            pixels[64:, 128:192] = tissue(64, 64) // (2, 1, 1)
        write_slide(folder / f"s{number}.svs", pixels, tile=64)

    numbers = np.arange(25)  # the last has no slide
    patients = [f"p{number}" for number in numbers]
    slide_ids = [f"s{number}" for number in numbers]
    pd.DataFrame({"slide_id": slide_ids, "case_id": patients}).to_csv(folder / "list.csv", index=False)

    table = {title: [f"{text}{number + 1:02}" for number in numbers] for title, text in PRIVATE.items()}
    sites = np.where(numbers < 22, np.where(numbers % 2, "North", "South"), "Island")
    table |= {"case_id": patients, "kind": np.array(CLASSES)[numbers % 3], "site": sites}
    pd.DataFrame(table).to_csv(folder / "hospital.csv", index=False)

    extract(csv=folder / "list.csv", out=folder / "out", patch_size=64, min_tissue=0)
    train(folder / "out", "kind", folder / "my model", clinical=folder / "hospital.csv", model="linear", folds=3)
    return folder


def test_a_linear_model_shows_the_best_patches_for_the_true_class(folder):
    with browser_page() as page:
        page.goto((folder / "my model/results.html").as_uri())
        page.click("#unfold")
        miss = page.locator(".miss-slide[data-slide=s0]")
        assert miss.locator("h4").all_text_contents() == [
            f"The best patches for {CLASSES[0]}, the true class",
            f"The best patches for {CLASSES[1]}, the wrong answer",
        ]
        assert miss.locator(".patches img").count() == 12

        miss.locator(".patches img").first.click()
        assert shlex.split(page.text_content("#command")) == [
            "wsi-features",
            "view",
            f"{folder}/out",
            f"--model={folder}/my model/",
            "--at=s0@128,64",
        ]

        page.keyboard.press("Escape")
        for width in (1400, 700, 400):
            page.set_viewport_size({"width": width, "height": 900})
            assert page.locator(".calls .scroll").evaluate("box => box.scrollWidth <= box.clientWidth")
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_small_site_gets_no_all_clear(folder):
    assert "too few patients to tell for Island" in (folder / "my model/results.html").read_text()


def all_bytes(path):
    """Also unpack what a page embeds, and a PDF's streams."""
    content = path.read_bytes()
    parts = [content]
    for embedded in re.findall(rb"base64,([\w+/=]+)", content):
        parts.append(base64.b64decode(embedded))
    if path.suffix == ".pdf":
        for stream in re.findall(rb"\nstream\n(x.*?)endstream", content, re.DOTALL):
            parts.append(zlib.decompressobj().decompress(stream))
    return b"".join(parts)


def test_pages_and_pictures_hold_no_private_cell_and_no_path(folder):
    options = {"clinical": folder / "hospital.csv", "where": "slide_id=s0,s1,s2,s24"}
    predict(folder / "my model", folder / "out", folder / "predicted", **options)
    evaluate(folder / "my model/predictions.csv", to=folder / "judged")

    paths = [path for path in folder.rglob("*") if path.suffix in (".html", ".svg", ".pdf", ".png")]
    assert len({path.suffix for path in paths}) == 4
    private_texts = (*PRIVATE.values(), USER, folder.parent.name)
    for path in paths:
        content = all_bytes(path)
        leaked = [text for text in private_texts if text.encode() in content]
        assert leaked == [], path


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("/home/jo/My Study/t.csv has 0.5 µm/px.", "… has 0.5 µm/px."),
        ("Give '../jo/out', or s3://jo/a/b.svs", "Give '…', or …"),
        ("Cannot read /scans/Ann Smith.svs: it is cut.", "Cannot read …: it is cut."),
        ("It is not under /home/jo. Look.", "It is not under …. Look."),
        ("jo/tables/t.xlsx lacks 3/4 of 256px_0.5mpp/uni.", "… lacks 3/4 of 256px_0.5mpp/uni."),
    ],
)
def test_a_message_loses_its_paths(message, shown):
    assert without_paths(message) == shown


def test_the_way_to_the_features_names_no_other_folder(tmp_path):
    assert way_to_features(tmp_path / "out/model", tmp_path / "out", is_grid=False) == ".."
    assert way_to_features(tmp_path / "model", tmp_path / USER / "out", is_grid=False) == ""
