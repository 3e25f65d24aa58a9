"""From a list or a folder to the slides' ids and files."""

import shutil

import pytest

from tests.support import DATA, needs_data
from wsi_features.base.errors import RunError
from wsi_features.base.options.extracting import Inputs
from wsi_features.slides.lists.entries import find_entries
from wsi_features.slides.readers.storage.files import slide_fingerprint


def entries(folder, files, text=None):
    """Make files that hold their names, and find the slides of a list with this text, or else of the folder."""
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    if text is None:
        return find_entries(Inputs(slides=folder))
    (folder / "list.csv").write_text(text)
    return find_entries(Inputs(csv=folder / "list.csv"))


def files_by_id(folder, files, text=None):
    """Say which of the files each id stands for, or None for a missing slide."""
    return {entry.id: entry.slide.read_text() if entry.slide else None for entry in entries(folder, files, text)}


def test_one_list_may_mix_every_way_of_naming_a_slide(tmp_path):
    files = [
        "deep/er/bare.svs",
        "deep/name.ndpi",
        "abs.svs",
        "UP.SVS",
        "../x.svs",
        "win/dows.svs",
        "site/moved.svs",
        "sub/short.svs",
    ]
    rows = [
        "bare",
        "name.ndpi",
        tmp_path / "in/abs.svs",
        "UP.svs",
        "../x",
        r"win\dows.svs",
        "/old/site/moved.svs",
        "sub/short",
    ]
    ids = ["bare", "name", "abs", "UP", "x", "dows", "moved", "short"]
    text = "slide_id\n" + "\n".join(str(row) for row in rows)

    assert files_by_id(tmp_path / "in", files, text) == dict(zip(ids, files, strict=True))


def test_only_known_extensions_are_stripped(tmp_path):
    files = ["a.1.svs", "a.2.svs", "x.ome.tiff", "007.svs", "7.svs"]
    expected = dict(zip(["a.1", "a.2", "x", "007", "7"], files, strict=True))
    assert files_by_id(tmp_path, files) == expected
    assert files_by_id(tmp_path, files, "slide_id\na.1\na.2.h5\nx\n007\n7\n") == expected


@pytest.mark.parametrize("text", [None, "slide_id\ns\n", "wsi\nsite1/s.svs\nsite2/s.svs\n"])
def test_two_slides_with_one_id_stop_the_run(tmp_path, text):
    with pytest.raises(RunError, match=r"site1/s.svs.*site2/s.svs"):
        entries(tmp_path, ["site1/s.svs", "site2/s.svs"], text)


def test_repeats_and_copies_are_one_slide_and_previews_are_none(tmp_path):
    entries(tmp_path, ["a.svs", "a.png", "out/overlays/b.jpg", "m.mrxs", "m/preview.jpg"])
    (tmp_path / "backup").mkdir()
    shutil.copy(tmp_path / "a.svs", tmp_path / "backup")
    (tmp_path / "backup" / "loop").symlink_to(tmp_path)

    assert files_by_id(tmp_path, []) == {"a": "a.svs", "m": "m.mrxs"}
    assert files_by_id(tmp_path, [], "slide_id\na\na.svs\na\nb\n") == {"a": "a.svs", "b": None}


def test_a_missing_slide_shows_where_it_was_sought_and_never_takes_a_namesake(tmp_path):
    (entry,) = entries(tmp_path, ["site2/s.svs"], "wsi\nsite1/s.svs\n")
    assert entry.slide is None
    assert str(tmp_path / "site1/s.svs") in entry.no_slide.cause


def test_no_id_leads_out_of_the_output_folder(tmp_path):
    result = entries(tmp_path, ["a.svs"], "slide_id,path\n../../up,a.svs\n..,a.svs\nS24/117,a.svs\n/etc/x,a.svs\n")
    assert [entry.id for entry in result] == [".._.._up", "__", "S24_117", "_etc_x"]


def test_rows_of_one_id_must_agree_and_a_bad_mpp_fails_only_its_row(tmp_path):
    with pytest.raises(RunError, match="differ in their mpp"):
        entries(tmp_path, ["a.svs"], "slide_id,mpp\na,0.25\na,0.5\n")

    bad, good = entries(tmp_path, ["b.svs"], "slide_id,mpp\na,40x\nb,0.5\n")
    assert "'40x' in line 2" in bad.problem.cause
    assert good.problem is None


@needs_data
def test_a_dicom_series_is_one_slide(tmp_path):
    one, other = sorted((DATA / "slides" / "dicom").glob("*/*.dcm"))
    for source, name in ((one, "case/1.dcm"), (one, "case/2.dcm"), (one, "mixed/p.dcm"), (other, "mixed/q.dcm")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(source, tmp_path / name)
    assert [entry.id for entry in entries(tmp_path, [])] == ["case", "p", "q"]

    case, mixed = entries(tmp_path, [], "slide_id\ncase\nmixed\n")
    assert slide_fingerprint(case.slide) == slide_fingerprint(tmp_path / "case" / "2.dcm")
    assert "2 DICOM series" in mixed.no_slide.cause
