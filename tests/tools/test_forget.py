"""`forget` on a folder in which every command has run, and the columns that may leave."""

import gzip
import json
import os
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest

from tests.support import extract, tissue, write_slide
from tests.training.cohorts import patients
from wsi_features import aggregate, train
from wsi_features.cli.main import main
from wsi_features.store.claims import Claims
from wsi_features.tables.disclosure import disclosure
from wsi_features.tables.slides import SlideTable
from wsi_features.tools.forget.names import Names
from wsi_features.tools.forget.withdrawal import Withdrawal

SLIDES = {"anna_1": "P-anna", "anna_2": "P-anna", "5": "7", "55": "77", "bob_1": "P-bob", "bob_1_b": "P-bob-2"}
LINEAR = ["--label=label", "--model=linear", "--folds=2"]


def cli(*words):
    return main([str(word) for word in words])


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    root = tmp_path_factory.mktemp("forget")
    slides = SLIDES | {"eve_1": "P-eve"}
    for seed, name in enumerate(slides):
        write_slide(root / f"{name}.svs", tissue(512, 512, seed))
    columns = {"slide_id": list(slides), "case_id": list(slides.values()), "label": list("xxxxyyy")}
    pd.DataFrame(columns | {"surname": "Quimby"}).to_csv(root / "list.csv", index=False)

    out = root / "out"
    extract(csv=root / "list.csv", out=out, grid=["128@0.5"])
    aggregate(out)
    aggregate(out, by="case_id")
    assert cli("map", out, "--name=kinds", "--clusters=2") == 0
    assert cli("train", out, *LINEAR, "--to", out / "models/first") == 0
    assert cli("predict", out / "models/first", out, "--to", out / "answers") == 0
    assert cli("evaluate", out / "models/first", "--to", out / "scores") == 0
    assert cli("report", out) == 0
    for name in ("trident", "stamp", "patches"):
        assert cli("export", out, "--format", name, "--to", out / "exports" / name) == 0
    return out


@pytest.fixture
def out(finished_study, tmp_path):
    return shutil.copytree(finished_study, tmp_path / "out", symlinks=True)


def holding(root, word):
    """List the paths under `root` that have the word in their name or their content."""
    paths = []
    for path in root.rglob("*"):
        content = path.read_bytes() if path.is_file() else b""
        if path.suffix == ".gz":
            content = gzip.decompress(content)
        if word in path.name or word.encode() in content:
            paths.append(str(path.relative_to(root)))
    return paths


def test_the_summary_of_several_labels_goes_with_their_pages(tmp_path):
    numbers = np.arange(12)
    out = patients(tmp_path, 12, y=numbers % 2, z=numbers // 6)
    train(out, ["y", "z"], out / "models", model="linear", folds=2)
    summaries = [out / "models/results.html", out / "models/metrics.json"]
    assert all(path.exists() for path in summaries)

    cli("forget", out, "11")

    assert not any(path.exists() for path in summaries)


def test_the_folder_of_several_labels_is_taken_and_her_files_in_it_stay(tmp_path):
    numbers = np.arange(12)
    out = patients(tmp_path / "out", 12, y=numbers % 2, z=numbers // 6)
    models = tmp_path / "models"
    train(out, ["y", "z"], models, model="linear", folds=2)
    (models / "results.html").write_text("my page")
    (models / "metrics.json").write_text('[{"mine": true}]')

    cli("forget", models, "11")

    for label in "yz":
        assert sorted(pd.read_csv(models / label / "predictions.csv").case_id) == list(range(11))
    assert (models / "results.html").read_text() == "my page"
    assert (models / "metrics.json").read_text() == '[{"mine": true}]'


def test_no_byte_is_left_and_the_model_is_out_of_date(out, capsys):
    (out / "answers/.0123456789abcdef.tmp").write_text("anna_1")
    encoder = next(out.glob("*/*/recipe.json")).parent
    others = [name for name in holding(out, "bob_1") if "bob_1" in name]

    assert cli("forget", encoder, "P-anna") == 0
    assert holding(out, "anna_") == []
    assert holding(out, "P-anna") == []
    assert all((out / name).exists() for name in others)

    model = out / "models/first"
    assert len(pd.read_csv(model / "predictions.csv")) == 5
    cli("status", model / "study.toml")
    assert "has been withdrawn" in capsys.readouterr().out
    assert cli("predict", model / "model.safetensors", out, "--to", out / "new") == 2
    assert "withdrawn" in capsys.readouterr().err

    assert cli("train", out, *LINEAR, "--to", model) == 0
    assert cli("predict", model, out, "--to", out / "new") == 0


@pytest.mark.parametrize("steps", [3, 20])
def test_a_killed_forget_is_finished_by_the_next(out, monkeypatch, steps):
    remove = Withdrawal.remove

    def dying(self, paths):
        if len(self.removed) > steps:
            raise SystemExit
        remove(self, paths)

    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(Withdrawal, "remove", dying)
        cli("forget", out, "P-anna")
    assert cli("forget", out, "P-anna") == 0
    assert holding(out, "anna_") == []


def test_what_is_not_theirs_stays(out):
    run = next(out.glob("*/*/runs/*.json"))
    run.write_text(json.dumps(json.loads(run.read_text()) | {"command": "extract 5.svs --mpp 0.5 --limit 5"}))
    log = out / "logs/1_0.log"
    log.parent.mkdir()
    kept = "[2/7] 55 done: 5 patches in 0.5 s\n[3/7] bob_1_b done: 7 patches\n"
    log.write_text(f"[1/7] 5 done: 9 patches\n{kept}[4/7] bob_1 done: 3 patches\n")

    assert cli("forget", out, "7", "P-bob") == 0
    assert log.read_text() == kept
    assert json.loads(run.read_text())["command"] == "extract (forgotten) --mpp 0.5 --limit 5"
    assert {path.stem for path in out.rglob("h5_files/*.h5")} == {"anna_1", "anna_2", "55", "bob_1_b", "eve_1"}
    assert set(pd.read_csv(out / "answers/predictions.csv").case_id) == {"P-anna", "77", "P-bob-2", "P-eve"}


def test_a_silent_run_is_not_taken_for_dead_and_her_own_file_is_listed(out, capsys):
    claims = Claims(out / ".work/claims", 60)
    claims.take("anna_1")
    os.utime(next(out.glob(".work/claims/*.lease")), (0, 0))
    assert cli("forget", out, "P-anna") == 2
    claims.close()

    (out / "notes.txt").write_text("Ask about anna_2.")
    assert cli("forget", out, "P-anna") == 1
    assert "notes.txt" in capsys.readouterr().out
    assert holding(out, "anna_") == ["notes.txt"]


def test_another_tools_features_and_their_model_are_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WSI_FEATURES_CACHE", str(tmp_path / "cache"))
    earlier = tmp_path / "cache/indexes/earlier.json.gz"
    earlier.parent.mkdir(parents=True)
    earlier.write_bytes(gzip.compress(b'{"another folder": "anna_1"}'))
    (tmp_path / "theirs").mkdir()
    for seed, name in enumerate(SLIDES):
        with h5py.File(tmp_path / f"theirs/{name}.h5", "w") as h5:
            h5["features"] = np.random.default_rng(seed).random((4, 8), np.float32)
    table = tmp_path / "list.csv"
    pd.DataFrame({"slide_id": SLIDES.keys(), "case_id": SLIDES.values(), "label": list("xxxyyy")}).to_csv(table)
    assert cli("train", tmp_path / "theirs", "--csv", table, *LINEAR, "--to", tmp_path / "fitted") == 0
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "cache").rglob("*"))  # only for its owner

    capsys.readouterr()
    assert cli("forget", tmp_path / "theirs", "P-anna", "--csv", table) == 1
    output = capsys.readouterr().out
    assert str(tmp_path / "fitted") in output
    assert "anna_1.h5" in output
    assert holding(tmp_path / "cache", "anna_") == ["indexes/earlier.json.gz"]

    assert cli("forget", tmp_path / "fitted", "P-anna") == 0
    assert holding(tmp_path / "fitted", "anna_") == []


def test_a_name_leaves_only_when_it_is_asked_for(out, tmp_path):
    assert holding(out, "Quimby") == ["128px_0.5mpp/lists/cohort.json"]
    assert cli("export", out, "--format=clam", "--column=surname", "--to", tmp_path / "clam") == 0
    assert holding(tmp_path / "clam", "Quimby") == ["128px_0.5mpp/dataset.csv"]


def test_a_patients_number_may_be_another_patients_slide():
    names = Names(patients={"5"}, slides={"12"}, files=[], other_patients={"12"}, other_slides={"5"})
    assert not names.are_in("[1/2] 5 done: 12 patches")
    assert not names.are_in("h5_files/5.h5")
    assert names.are_in("[2/2] 12 done: 5 patches")
    assert names.is_theirs(patient="5", slide_id="12")
    assert not names.is_theirs(patient="12", slide_id="5")
    assert not names.is_theirs(patient="12", slide_id="")


def test_the_vector_of_a_patient_with_their_slides_number_is_not_called_theirs(tmp_path):
    for seed in (1, 2):
        write_slide(tmp_path / f"{seed}.svs", tissue(512, 512, seed))
    (tmp_path / "list.csv").write_text("slide_id,case_id\n1,2\n2,1\n")
    extract(csv=tmp_path / "list.csv", out=tmp_path / "out")
    aggregate(tmp_path / "out", by="case_id")
    assert cli("forget", tmp_path / "out", "1") == 0
    assert [path.name for path in tmp_path.glob("out/*/vectors/*/*.h5")] == ["2.h5"]


def test_the_rule_for_columns():
    private = {
        "Nachname": ["Roth", "Roth", "Lang", "Lang"],
        "who": ["Ann Lee", "Bo Chan", "Cy Dunn", "Di Eve"],
        "DOB": ["1", "1", "2", "2"],
        "seen": ["2020-01-02"] * 4,
        "hospital_ref": ["4471234", "4471235", "4471236", "4471237"],
        "MRN": ["11", "12", "13", "14"],
        "diagnosis": ["adenocarcinoma, seen with her son Tom", "normal", "benign", "unclear"],
        "reach": ["+44 20 7946 0001"] * 4,
        "Sukunimi": ["Virtanen", "Virtanen", "Korhonen", "Korhonen"],
        "姓": ["田中", "田中", "佐藤", "佐藤"],
        "kod": ["SW1A 1AA", "SW1A 1AA", "N1 9GU", "N1 9GU"],
        "init": ["JK", "JK", "AN", "AN"],
        "Aktenz.": ["31", "34", "37", "140"],
        "notes": ["none given", "none given", "ring son", "ring son"],
    }
    plain = {
        "case_id": list("abcd"),
        "age": ["61", "72.5", "", "48"],
        "msi": ["high", "high", "low", "low"],
        "KRAS": ["wild-type", "mutated", "mutated", "wild-type"],
        "TNM": ["pT1a", "pT2", "T3 N1", "Tis"],
        "hospital": ["Leeds", "Leeds", "Oslo", "Oslo"],
        "Alter": ["61", "72", "55", "48"],
        "batch_id": ["1", "2", "3", "3"],
        "os_days": ["1200", "35", "4100", "800"],
    }
    rows = {}
    for row in range(4):
        rows[f"s{row}"] = {title: cells[row] for title, cells in (private | plain).items()}

    table = SlideTable(rows, "case_id")
    assert disclosure(table).shown == list(plain)
    assert disclosure(table, ["dob"]).shown == ["DOB", *plain]


def test_an_export_keeps_the_lists_columns_but_for_those_that_name_a_person(tmp_path):
    rows = {f"s{row}": {"case_id": f"p{row}", "block": f"B-2024-{row}", "surname": "Quimby"} for row in range(2)}
    (tmp_path / "clinical.csv").write_text("case_id,kod\np0,SW1A 1AA\np1,N1 9GU\n")
    table = SlideTable(rows)
    table.add_clinical(tmp_path / "clinical.csv", print)
    assert disclosure(table, keeps_list=True).shown == ["case_id", "block"]
    assert disclosure(table).shown == ["case_id"]
