"""A slide in doubt is not done, and one that was damaged is noticed once it is whole."""

import json
import os

import numpy as np
import pytest
from PIL import Image

from tests.support import damage_tile, extract, glass, section, tissue, write_bag, write_slide
from wsi_features import load_features
from wsi_features.cli.main import main
from wsi_features.extraction.unit import SlideItems
from wsi_features.slides.lists.vouching import is_vouched
from wsi_features.store.identity import fingerprint


def status(out, capsys):
    capsys.readouterr()
    main(["status", str(out), "--json"])
    return {row["slide_id"]: row for row in json.loads(capsys.readouterr().out)}


def write_doubted(folder, kind):
    if kind == "scale":
        write_slide(folder / "a.tif", section(), description="MPP = 0.25")
    else:
        misread = Image.frombytes("YCbCr", (1024, 768), section().tobytes()).convert("RGB")
        write_slide(folder / "a.svs", np.asarray(misread))


@pytest.mark.parametrize("kind", ["scale", pytest.param("colours", marks=pytest.mark.slow)])
def test_a_slide_in_doubt_fails_for_as_long_as_the_list_does_not_vouch_for_it(tmp_path, capsys, kind):
    slides = tmp_path / "slides"
    out = tmp_path / "out"
    listing = tmp_path / "list.csv"
    write_doubted(slides, kind)

    for command in ("check", "tile", "tile"):
        assert main([command, "--slides", str(slides), "--out", str(tmp_path / "tiled")]) == 1
    failed = extract(slides=slides, out=out)["a"]
    assert failed.state == "failed"
    assert "--csv list.csv" in failed.remedy
    assert not list(tmp_path.rglob("a.h5"))

    listing.write_text("slide_id;Vouched\na;TRUE\n")
    assert extract(slides=slides, csv=listing, out=out)["a"].state == "done"
    assert extract("small", slides=slides, out=out)["a"].state == "done"
    assert "vouches" in status(out, capsys)["a"]["doubts"][-1]

    listing.write_text("slide_id;Vouched\na;no\n")
    assert extract(slides=slides, csv=listing, out=out)["a"].state == "failed"

    listing.write_text("slide_id;Vouched\na;yes\n")
    assert extract(slides=slides, csv=listing, out=out)["a"].skipped


def test_an_mpp_settles_the_scale_but_not_the_colours(tmp_path):
    (tmp_path / "list.csv").write_text("slide_id,mpp\na,0.25\n")
    for kind, state in {"scale": "done", "colours": "failed"}.items():
        write_doubted(tmp_path / kind, kind)
        write_bag(tmp_path / "bags/a.h5", [(0, 0), (400, 300)])
        options = {"slides": tmp_path / kind, "bags": tmp_path / "bags", "out": tmp_path / f"{kind}_out"}
        assert extract(**options)["a"].state == "failed"
        assert extract(**options, csv=tmp_path / "list.csv")["a"].state == state


@pytest.mark.parametrize(("cell", "meant"), {"Yes": True, "1": True, "x": True, "": False, "no": False}.items())
def test_only_a_yes_vouches(cell, meant):
    assert is_vouched({"VOUCHED": cell, "tumour": "yes"}) == meant


def test_a_lesser_doubt_stays_with_its_slide(tmp_path, capsys):
    for number in range(8):
        pixels = glass(512, 256)
        pixels[:, :256] = tissue(256, 256, number)
        write_slide(tmp_path / f"s{number}.svs", pixels if number else tissue(512, 256))
    rows = "".join(f"s{number},p{number},{'ab'[number % 2]}\n" for number in range(8))
    (tmp_path / "list.csv").write_text(f"slide_id,patient,label\n{rows}")
    out = tmp_path / "out"
    model = tmp_path / "model"

    extract(csv=tmp_path / "list.csv", out=out, patch_size=64)
    assert [name for name, row in status(out, capsys).items() if row["doubts"]] == ["s0"]
    main(["report", str(out)])
    assert "Nearly all of the slide" in (out / "report.html").read_text()

    training = ["train", out, "--label", "label", "--to", model, "--model", "linear", "--folds", 2]
    for command in (["status", out], training):
        assert main([str(word) for word in command]) == 0
        printed = "".join(capsys.readouterr())
        assert "Nearly all of the slide" in " ".join(printed.split())
    assert any("Nearly all of the slide" in page.read_text() for page in model.glob("*.html"))


def test_an_empty_slide_keeps_its_doubt(tmp_path, capsys):
    write_slide(tmp_path / "a.svs", section()[..., [1, 1, 1]])
    assert extract(slides=tmp_path, out=tmp_path / "out", patch_size=768)["a"].state == "empty"
    for _ in ("from the files", "from the index"):
        assert "grey throughout" in status(tmp_path / "out", capsys)["a"]["doubts"][0]


@pytest.fixture
def damaged(tmp_path):
    """A slide with a damaged tile of tissue and one of glass, which its fingerprint misses; and its whole content."""
    pixels = glass(1024, 512)
    pixels[:, :512] = tissue(512, 512)
    path = write_slide(tmp_path / "slides/a.svs", pixels)
    with path.open("ab") as file:
        file.write(bytes(2 << 20))
    whole = path.read_bytes()
    before = fingerprint(path)
    damage_tile(path, 26)
    damage_tile(path, 31)
    assert fingerprint(path) == before
    return path, whole


@pytest.mark.parametrize("is_tiled", [True, False])
def test_a_damaged_slide_is_redone_when_it_is_whole_and_not_before(tmp_path, capsys, damaged, is_tiled):
    path, whole = damaged
    write_bag(tmp_path / "bags/a.h5", [(0, 0), (256, 384), (64, 0)])
    options = {"slides": path.parent, "max_bad_patches": 0.5}
    if is_tiled:
        options["patch_size"] = 64
    else:
        options["bags"] = tmp_path / "bags"
    out = tmp_path / "out"
    assert extract(**options, out=out)["a"].lost

    os.utime(path, (1, 1))
    assert extract(**options, out=out, redo_changed=True)["a"].skipped
    path.write_bytes(whole)
    assert "damaged copy" in status(out, capsys)["a"]["reason"]
    assert "--redo-changed" in extract(**options, out=out)["a"].remedy

    redone = extract(**options, out=out, redo_changed=True)["a"]
    assert (redone.state, redone.lost) == ("done", 0)
    assert extract(**options, out=out)["a"].skipped

    extract(**options, out=tmp_path / "clean")
    np.testing.assert_array_equal(load_features(out, "a").features, load_features(tmp_path / "clean", "a").features)


def test_a_slide_that_failed_is_tiled_again_when_it_is_whole(tmp_path, damaged):
    path, whole = damaged
    options = {"slides": path.parent, "patch_size": 64, "max_bad_patches": 0}
    assert extract(**options, out=tmp_path / "out")["a"].state == "failed"
    path.write_bytes(whole)
    again = extract(**options, out=tmp_path / "out")["a"]
    clean = extract(**options, out=tmp_path / "clean")["a"]
    assert (again.state, again.patches) == ("done", clean.patches)


def test_saved_losses_do_not_outlive_the_damaged_copy(tmp_path, damaged, monkeypatch):
    path, whole = damaged
    write_bag(tmp_path / "bags/a.h5", [(0, 0), (256, 384), (0, 448)])
    options = {"slides": path.parent, "bags": tmp_path / "bags", "out": tmp_path / "out", "max_bad_patches": 0.5}
    with monkeypatch.context() as patched:
        patched.setattr(SlideItems, "publish", lambda *_: 1 / 0)
        extract(**options, checkpoint_seconds=0)
    assert list(options["out"].rglob("*.part"))
    path.write_bytes(whole)
    assert extract(**options)["a"].patches == 3
