"""Labels and patients, as several lists leave them."""

import csv
import json
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import extract, make_cohort, tissue, write_slide
from wsi_features import BagDataset, WsiFeaturesError, load_features
from wsi_features.cli.main import main
from wsi_features.tables.labels import read_column

ALL = "slide_id,case_id,label\ns0,p1,tumour\ns1,p1,tumour\ns2,p2,normal\n"


@pytest.fixture
def study(tmp_path):
    """A function that saves a list and extracts it, into a folder that already has the slides of ALL."""
    cohort = make_cohort(tmp_path, [200, 200, 200])

    def run(name, text, **options):
        (tmp_path / name).write_text(text)
        arguments = cohort | {"csv": tmp_path / name} | options
        return extract(**arguments)

    run.out = cohort["out"]
    run("all.csv", ALL)
    return run


def exported(out, *more):
    to = out.with_name(f"{out.name}-clam")
    assert main(["export", str(out), "--format", "clam", "--to", str(to), *map(str, more)]) == 0
    with (to / "dataset.csv").open(newline="") as file:
        return [tuple(row.values()) for row in csv.DictReader(file)]


def test_a_later_list_updates_only_its_own_cells_and_says_so(study, caplog):
    study("retry.csv", "slide_id\ns1\n")
    assert exported(study.out) == [("p1", "s0", "tumour"), ("p1", "s1", "tumour"), ("p2", "s2", "normal")]

    study("fix.csv", "Slide ID,Label\ns2,tumour\ns0,\n")
    assert "changes the label of 2 slides (s2 from 'normal' to 'tumour', s0 from 'tumour' to '')" in caplog.text
    assert exported(study.out) == [("p1", "s0", ""), ("p1", "s1", "tumour"), ("p2", "s2", "tumour")]

    study("all.csv", ALL)
    assert [label for _, _, label in exported(study.out)] == ["tumour", "tumour", "normal"]


@pytest.mark.parametrize("direction", [1, -1])
def test_the_last_list_wins_whatever_the_file_times(study, tmp_path, direction):
    study("fix.csv", "slide_id,label\ns2,tumour\n")
    copy = shutil.copytree(study.out, tmp_path / "copy")
    for number, path in enumerate(sorted(copy.rglob("*"))[::direction]):
        os.utime(path, (number, number))

    assert exported(copy)[2] == ("p2", "s2", "tumour")


def test_a_requeued_task_does_not_undo_a_later_correction(study, monkeypatch):
    for submission, name, text in (
        ("7", "all.csv", ALL),
        ("", "fix.csv", "slide_id,label\ns2,x\n"),
        ("7", "all.csv", ALL),
    ):
        monkeypatch.setenv("WSI_FEATURES_SUBMISSION", submission)
        study(name, text)

    _, _, label = exported(study.out)[2]
    assert label == "x"


def test_a_mistyped_row_leaves_the_status_once_its_list_is_corrected(study, capsys):
    study("all.csv", ALL + "typo,p3,normal\n")
    assert main(["status", str(study.out)]) == 1

    study("all.csv", ALL)
    assert main(["status", str(study.out)]) == 0
    assert main(["verify", str(study.out)]) == 0


def test_a_retry_list_keeps_the_path_and_the_mpp(tmp_path):
    write_slide(tmp_path / "deep" / "scan 1.svs", tissue(512, 512), None)
    (tmp_path / "all.csv").write_text("slide_id,path,mpp\na,deep/scan 1.svs,0.5\n")
    (tmp_path / "retry.csv").write_text("slide_id\na\n")
    extract(csv=tmp_path / "all.csv", out=tmp_path / "out")

    assert extract(csv=tmp_path / "retry.csv", out=tmp_path / "out", overwrite=True)["a"].state == "done"
    assert load_features(tmp_path / "out", "a").mpp == 0.5


def test_version_1_lists_that_disagree_are_named_until_a_run_settles_it(study, capsys):
    rows = json.loads((study.out / "lists/cohort.json").read_text())["slides"]
    (study.out / "lists/cohort.json").unlink()
    s2 = {key: rows[2][key] for key in ("slide_id", "path", "bag", "mask", "mpp")}
    for name, columns in (("a", {"case_id": "p2", "label": "normal"}), ("b", {"label": "tumour"}), ("c", {})):
        row = s2 | {"columns": columns}
        (study.out / "lists" / f"{name * 16}.json").write_text(json.dumps({"origin": name, "slides": [row]}))

    assert exported(study.out)[0] == ("p2", "s2", "tumour")
    warnings = capsys.readouterr().err
    assert "disagree on the label of 1 slide (s2" in warnings
    assert "To settle it" in warnings

    study("retry.csv", "slide_id\ns2\n")
    with pytest.raises(WsiFeaturesError, match="disagree on the label of s2"):
        BagDataset(study.out, label="label")

    study("all.csv", ALL)
    assert ("p2", "s2", "normal") in exported(study.out)
    assert "disagree" not in capsys.readouterr().err


def test_every_reader_takes_a_list_of_its_own(study, tmp_path, capsys):
    chosen = tmp_path / "chosen.csv"
    chosen.write_text("Slide ID;label;age\ns2.svs;tumour;50\ns0;tumour;60\n")

    exported(study.out)  # it has s1, which the next export must remove
    assert exported(study.out, "--csv", chosen) == [("p2", "s2", "tumour", "50"), ("p1", "s0", "tumour", "60")]
    assert not list(tmp_path.glob("out-clam/*/s1.*"))

    bags = BagDataset(study.out, label="age", csv=chosen)
    assert [(bag["slide_id"], bag["label"]) for bag in bags] == [("s2", 50), ("s0", 60)]

    (study.out / "means/h5_files/s1.h5").write_bytes(b"")  # damage to a slide that is not chosen
    assert main(["verify", str(study.out), "--csv", str(chosen)]) == 0
    assert main(["report", str(study.out), "--csv", str(chosen)]) == 0
    assert '"id":"s1"' not in (study.out / "report.html").read_text()
    assert exported(study.out)[1] == ("p2", "s2", "normal")  # the folder's table is as it was

    chosen.write_text("slide_id\nother\n")
    assert main(["verify", str(study.out), "--csv", str(chosen)]) == 2
    assert "none of the slides" in capsys.readouterr().err


def test_classes_are_numbered_alike_across_splits_and_folders(study, tmp_path):
    split = tmp_path / "split.csv"
    split.write_text("slide_id,label\ns0,tumour\n")
    assert BagDataset(study.out, label="label", csv=split)[0]["label"] == 1  # the folder's class 0 is normal

    split.write_text("slide_id,label\ns0,0\n")
    assert BagDataset(study.out, label="label", csv=split)[0]["label"] == 0

    bags = BagDataset(study.out, label="Label", classes=["Tumour", "benign", "normal"])
    assert [bag["label"] for bag in bags] == [0, 0, 2]

    with pytest.raises(WsiFeaturesError, match="s2, 'normal', is not"):
        BagDataset(study.out, label="label", classes=["tumour"])


def column(text, classes=None):
    """Read the cells between the bars as a column. Return each one's value or None, and the classes."""
    cells = dict(enumerate(text.split("|")))
    labels = read_column("y", cells, classes)
    return [labels.values.get(row) for row in cells], labels.classes


@pytest.mark.parametrize(
    ("cells", "values", "classes"),
    [
        ("0|1|n/a|N/A|-|1.0", [0, 1, None, None, None, 1], None),
        ("1,234|0,5", [1.234, 0.5], None),
        ("1,234|1,234.5|7", [1234, 1234.5, 7], None),
        ("1.234|-2e3", [1.234, -2000], None),
        ("0,5|1.5", [0.5, 1.5], None),
        ("Tumour|tumour|normal|NA", [1, 1, 0, None], ["normal", "tumour"]),
        ("a|a|a.|b", [0, 0, 0, 1], ["a", "b"]),
        ("a|[Unknown]|not reported|[Not Available]|Not Reported|b", [0, None, None, None, None, 1], ["a", "b"]),
        ("12345678901234567|12345678901234568", [12345678901234567, 12345678901234568], None),
        ("+|-|None", [0, 1, 2], ["+", "-", "None"]),
    ],
)
def test_a_column_is_read_as_a_whole(cells, values, classes):
    assert column(cells) == (values, classes)


@pytest.mark.parametrize(
    ("cells", "words"),
    [("1,234|12", "could be 1.234 or 1234"), ("1.234|0,5", "could be"), ("0|1|weak", "mixes"), ("1|inf", "mixes")],
)
def test_an_ambiguous_column_is_refused(cells, words):
    with pytest.raises(WsiFeaturesError, match=words):
        column(cells)


def test_given_classes_settle_what_is_ambiguous():
    assert column("1.0|3a|NA", [1, "3a"]) == ([0, 1, None], ["1", "3a"])
    assert column("AA|Aa|aa", ["aa", "Aa", "AA"])[0] == [2, 1, 0]


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=5), st.sampled_from([".", ".,", ",", ",."]))
def test_numbers_in_any_style_are_read_right(cents, style):
    decimal_sign = style[0]
    thousands_sign = style[1:]
    numbers = [value / 100 for value in cents]
    cells = [f"{number:,.2f}".translate({ord("."): decimal_sign, ord(","): thousands_sign}) for number in numbers]

    values, _ = column("|".join(cells))

    assert values == numbers


def test_check_warns_of_two_labels_blank_patients_and_repeated_rows(tmp_path, capsys):
    make_cohort(tmp_path, [200] * 4)
    rows = "s0,p1,tumour,1\ns1,p1,normal,1.0\ns2,NA,normal,2\ns3,p2,a,2\ns3,p2,b,2\n"
    (tmp_path / "list.csv").write_text("slide_id,Patient ID,label,grade\n" + rows)

    assert main(["check", "--csv", str(tmp_path / "list.csv"), "--json"]) == 0

    repeated, blank, split = json.loads(capsys.readouterr().out)["warnings"]
    assert "s3 in lines 5 and 6" in repeated
    assert "blank patient (Patient ID), such as s2" in blank
    assert "two values of label, such as p1: s0 has 'tumour', and s1 has 'normal'" in split
