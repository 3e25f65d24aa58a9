"""One rule for who the patient is, which slides are usable, and what is current."""

import gzip
import io
import json
import shutil
import tarfile
import zipfile
from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from tests.support import extract, forge_features, make_cohort, tissue, write_slide
from wsi_features import BagDataset, WsiFeaturesError, aggregate, load_vectors, train
from wsi_features.cli.main import main
from wsi_features.tables.patients import find_patients

RANDOM = np.random.default_rng(0)
PATIENTS = [f"TCGA-ZZ-{number:04}" for number in range(12)]
SLIDES = [f"{patient}-01Z-00-DX{part}.0a1b" for patient, part in product(PATIENTS, (1, 2))]
# What each of the clinical tables says. They all lack the last patient.
KINDS = {patient: "ab"[number % 2] for number, patient in enumerate(PATIENTS[:-1])}


def forged(out, ids, **columns):
    forge_features(out, "resnet18", {name: RANDOM.normal(size=(5, 8)) for name in ids}, columns)
    return out


def exported(out, *options):
    assert main(["export", str(out), "--format", "clam", "--to", f"{out}-clam", *map(str, options)]) == 0
    return pd.read_csv(f"{out}-clam/dataset.csv", dtype=str)


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=1, max_size=12))
def test_slides_that_share_either_column_are_one_patient(pairs):
    table = {f"s{n}": {"case_id": f"a{case}", "patient_id": f"p{person}"} for n, (case, person) in enumerate(pairs)}
    linked = (np.array(pairs)[:, None] == np.array(pairs)).any(axis=2)
    _, expected = connected_components(linked)

    patient_of = find_patients(table)

    patients = np.array([patient_of[slide_id] for slide_id in table])
    np.testing.assert_array_equal(patients[:, None] == patients, expected[:, None] == expected)


def test_a_person_with_several_accessions_lies_in_one_fold(tmp_path):
    people = np.repeat(np.arange(40), 3)
    signatures = 3 * RANDOM.normal(size=(40, 32))
    labels = RANDOM.permutation(40) % 2
    features = {f"s{n}": signatures[person] + RANDOM.normal(size=(5, 32)) for n, person in enumerate(people)}
    columns = {"case_id": range(120), "patient_id": [f"P{n}" for n in people], "label": labels[people]}
    forge_features(tmp_path / "out", "resnet18", features, columns)

    result = train(tmp_path / "out", "label", tmp_path / "model", model="linear")

    assert sorted(result.predictions.case_id) == sorted({f"P{n}" for n in people})
    # The labels are random, so only a person who lay in two folds could be recognised and score well.
    assert result.metrics.query("metric == 'auroc'").value.item() < 0.75
    assert exported(tmp_path / "out").case_id.tolist() == columns["patient_id"]


def test_every_command_finds_the_same_patients(tmp_path):
    out = forged(tmp_path / "out", ["a", "b", *SLIDES[:2]], case_id=["p1", "P1", "", ""])
    wanted = ["p1", PATIENTS[0]]
    aggregate(out, by="case_id")

    assert load_vectors(out, by="case_id").index.tolist() == wanted
    assert list(BagDataset(out, by="case_id").bags) == wanted
    assert exported(out).case_id.tolist() == np.repeat(wanted, 2).tolist()


def test_missing_pt_files_hide_no_slide(cohort):
    extract(**cohort)
    shutil.rmtree(cohort["out"] / "means/pt_files")

    assert len(BagDataset(cohort["out"])) == 2
    assert len(exported(cohort["out"])) == 2


def test_aggregating_some_slides_keeps_the_others_vectors(tmp_path):
    out = forged(tmp_path / "out", "abc")
    aggregate(out)
    before = load_vectors(out)

    (tmp_path / "some.csv").write_text("slide_id\nb\n")
    aggregate(out, csv=tmp_path / "some.csv")

    pd.testing.assert_frame_equal(load_vectors(out), before)


def test_attention_goes_by_its_models_name_and_only_with_its_own_pixels(tmp_path):
    cohort = make_cohort(tmp_path, [200] * 4)
    cohort["csv"].write_text("slide_id,label\ns0,a\ns1,b\ns2,a\ns3,b\n")
    extract(**cohort)
    for name in ("er", "pr"):
        train(cohort["out"], "label", tmp_path / name / "model", folds=2, epochs=1, patient_column="slide_id")

    def measured(slide_id):
        models = [f"--model={tmp_path / name / 'model'}" for name in ("er", "pr")]
        assert main(["export", str(cohort["out"]), "--format=qupath", f"--to={tmp_path / 'q'}", *models]) == 0
        content = json.loads((tmp_path / "q" / f"{slide_id}.geojson").read_text())
        return set(content["features"][0]["properties"]["measurements"])

    assert {"attention_er/model", "attention_pr/model"} <= measured("s0")

    write_slide(tmp_path / "s0.svs", tissue(200, 200, seed=9))
    extract(**cohort, redo_changed=True)
    assert measured("s0") == {"cluster"}
    assert "attention_er/model" in measured("s1")


def cbioportal(folder):
    rows = "".join(f"{patient}\t{kind}\n" for patient, kind in KINDS.items())
    text = "#Patient Identifier\tKind\n#Identifier\tKind\n#STRING\tSTRING\n#1\t1\nPATIENT_ID\tKIND\n" + rows
    path = folder / "data_clinical_patient.txt"
    path.write_text(text)
    return path


def gdc_text(titles):
    lines = ["\t".join(titles)]
    for number, (patient, kind) in enumerate(KINDS.items()):
        for treatment in ("Radiation Therapy, NOS", "Pharmaceutical Therapy, NOS"):
            lines.append(f"{number:08x}-0000-0000-0000-000000000000\t{patient}\t{kind}\t{treatment}\t'--")
    return "\n".join(lines).encode()


def gdc_tar(folder):
    members = {
        "clinical.tsv": gdc_text(["case_id", "case_submitter_id", "kind", "treatment_type", "days_to_death"]),
        "exposure.tsv": b"case_id\tcase_submitter_id\tkind\n1\tTCGA-ZZ-0000\tother\n",
    }
    path = folder / "clinical.cart.tar.gz"
    with tarfile.open(path, "w:gz") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def gdc_zip(folder):
    titles = ["cases.case_id", "cases.submitter_id", "diagnoses.kind", "treatments.type", "demographic.days_to_death"]
    path = folder / "clinical.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("cart/clinical.tsv", gdc_text(titles))
    return path


def tcga_cdr(folder):
    table = pd.DataFrame({"bcr_patient_barcode": list(KINDS), "kind": list(KINDS.values())})
    path = folder / "TCGA-CDR.xlsx"
    with pd.ExcelWriter(path) as workbook:
        table.to_excel(workbook, sheet_name="TCGA-CDR")
        pd.DataFrame([["bcr_patient_barcode", "a patient's id"], ["kind", "x"]]).to_excel(workbook, sheet_name="Notes")
        table.rename(columns={"kind": "PFS"}).to_excel(workbook, sheet_name="ExtraEndpoints")
    return path


def stamp_gz(folder):
    rows = "".join(f"{patient.lower()};{kind}\r\n" for patient, kind in KINDS.items())
    path = folder / "clini.csv.gz"
    path.write_bytes(gzip.compress(f"Cohort 1\r\n\r\nPATIENT;Kind\r\n{rows}".encode()))
    return path


@pytest.mark.parametrize("write", [cbioportal, gdc_tar, gdc_zip, tcga_cdr, stamp_gz])
def test_clinical_tables_work_as_they_are_published(tmp_path, caplog, write):
    with caplog.at_level("INFO"):
        bags = BagDataset(forged(tmp_path / "out", SLIDES), label="kind", by="case_id", clinical=write(tmp_path))

    expected = [(patient, number % 2) for number, patient in enumerate(KINDS)]
    assert [(bag["slide_id"], bag["label"]) for bag in bags] == expected
    assert "matches 11 of 12 patients" in caplog.text
    assert f"no row for 1 patient(s): {PATIENTS[-1]}" in caplog.text
    assert list(bags.left_out) == SLIDES[-2:]
    assert "no row for its patient" in bags.left_out[SLIDES[-1]]


def test_a_clinical_table_joins_by_its_own_kind_of_number_and_may_link_accessions(tmp_path):
    out = forged(tmp_path / "out", "abc", case_id=[1, 2, 3], patient_id=[3, 3, 1])
    clinical = tmp_path / "clinical.csv"
    clinical.write_text("patient_id,y\n1,one\n2,two\n3,three\n")
    assert exported(out, "--clinical", clinical, "--column=y").y.tolist() == ["three", "three", "one"]

    out = forged(tmp_path / "other", "abc", case_id=[1, 2, 3])
    clinical.write_text("case_id,patient_id,y\n1,P,x\n2,P,x\n3,Q,x\n3,Q,z\n")
    assert exported(out, "--clinical", clinical).case_id.tolist() == ["P", "P", "Q"]
    assert "several values of y: 'x' and 'z'" in BagDataset(out, label="y", clinical=clinical).left_out["c"]


@pytest.mark.parametrize(
    ("option", "text", "words"),
    [
        ("clinical", "mrn,y\n1,a\n", "no column that names the patients"),
        ("clinical", "patient,y\nnobody,a\n", "has none of the patients: it has 'nobody'"),
        ("csv", f"id,y\n{PATIENTS[0]},a\n", "goes to --clinical"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(tmp_path, option, text, words):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(WsiFeaturesError, match=words):
        BagDataset(forged(tmp_path / "out", SLIDES), **{option: tmp_path / "table.csv"})


def test_a_class_keeps_the_digits_that_were_typed(tmp_path):
    out = forged(tmp_path / "out", SLIDES[::2], code=["254637007", "254637008", "007"] * 4)
    table = train(out, "code", tmp_path / "model", model="linear", folds=2).predictions
    assert [name for name in table if name.startswith("p_")] == ["p_007", "p_254637007", "p_254637008"]


def test_features_without_a_row_are_named_with_the_remedy(tmp_path, capsys):
    out = forged(tmp_path / "out", "ab")
    other = forged(tmp_path / "other", "cd")
    shutil.copytree(other, out, dirs_exist_ok=True)  # its table replaces that of a and b

    assert main(["status", str(out)]) == 0

    warnings = capsys.readouterr().err
    assert "2 slide(s) have features but no row" in warnings
    assert "a, b. Run extract" in warnings


def test_forget_leaves_no_trace_and_names_what_it_cannot_reach(tmp_path, capsys):
    names = ["anna_1", "anna_2", "b", "c", "d", "e"]
    for seed, name in enumerate(names):
        write_slide(tmp_path / f"{name}.svs", tissue(512, 512, seed))
    rows = zip(names, ["P-anna", "P-anna", *"BCDE"], "xxxyyy", strict=True)
    (tmp_path / "list.csv").write_text("slide_id,case_id,label\n" + "".join(",".join(row) + "\n" for row in rows))

    out = tmp_path / "out"
    extract(csv=tmp_path / "list.csv", out=out, grid=["128@0.5", "128@1"])
    extract(csv=tmp_path / "anna_1.svs", out=out, overwrite=True)
    aggregate(out)
    aggregate(out, by="case_id")
    train(out, "label", tmp_path / "model", model="linear", folds=2)
    assert main(["report", str(out)]) == 0
    assert main(["export", str(out), "--format=clam", f"--to={tmp_path / 'clam'}"]) == 0

    assert main(["forget", str(out), "P-anna", "nobody"]) == 2
    assert "Nothing was removed" in capsys.readouterr().err

    assert main(["forget", str(out), "p-anna"]) == 0
    output = capsys.readouterr().out
    for path in (tmp_path / "model", tmp_path / "clam", out / "128px_1mpp/patches/anna_2.h5"):
        assert str(path) in output

    for path in out.rglob("*"):
        assert "anna" not in path.name, path
        if path.is_dir():
            continue
        content = path.read_bytes()
        if path.suffix == ".gz":
            content = gzip.decompress(content)
        assert b"anna" not in content, path

    assert (tmp_path / "anna_1.svs").exists()
    assert main(["verify", str(out)]) == 0
    assert load_vectors(out / "128px_1mpp", "mean", by="case_id").index.tolist() == list("BCDE")
