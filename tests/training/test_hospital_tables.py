"""Tables as hospitals export them: placeholders for dates, blank sites and blank folds."""

import numpy as np
import pandas as pd
import pytest

from tests.support import forge_features
from wsi_features import WsiFeaturesError, run, train
from wsi_features.api.training import resolve_training

NUMBERS = np.arange(40)
SLIDES = [f"s{number:02}" for number in NUMBERS]
ODD = NUMBERS % 2


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hospital") / "out"
    rows = np.random.default_rng(0).standard_normal((len(SLIDES), 4, 8))
    forge_features(folder, "resnet18", dict(zip(SLIDES, rows, strict=True)))
    return folder


def listed(**columns):
    return pd.DataFrame({"slide_id": SLIDES, "case_id": SLIDES, "y": ODD} | columns)


def resolved(out, table, **options):
    (study,) = resolve_training(out, out.parent / "model", {"csv": table, **options})
    return study


@pytest.mark.parametrize("placeholder", ["31.12.9999", "31.12.2099", "01.01.1900", "30.12.1899"])
def test_a_placeholder_is_no_date(out, placeholder):
    table = listed(surgery="13.03.2015", last_seen="13.03.2016", dead=ODD)
    table.loc[0, "surgery"] = placeholder
    table.loc[1, "last_seen"] = placeholder

    study = resolved(out, table, time="last_seen", event="dead", since="surgery")
    assert list(study.cases.ids) == SLIDES[2:]
    np.testing.assert_allclose(study.target.values, 366 / 30.4375)
    for condition in ("surgery<2100-01-01", "surgery>=1900-01-01"):
        assert list(resolved(out, table, label="y", where=condition).cases.ids) == SLIDES[1:]


def test_a_blank_site_is_not_counted_as_one(out):
    table = listed(centre=["A"] * 20 + ["B"] * 19 + [""])
    assert "Site: centre (2 values, and some unknown)." in resolved(out, table, label="y").summary


def test_the_remedy_for_blank_folds_works(out):
    table = listed(fold=np.where((ODD == 1) & (NUMBERS < 28), "", (NUMBERS // 2 % 2).astype(str)))
    with pytest.raises(WsiFeaturesError, match="--where 'COLUMN!='") as refusal:
        resolved(out, table, label="y", fold_column="fold")
    assert "patches" not in refusal.value.remedy
    assert len(resolved(out, table, label="y", fold_column="fold", where="fold!=").cases) == 26


def test_relabel_may_be_a_dict_and_the_study_file_repeats_it(out, tmp_path):
    csv = tmp_path / "list.csv"
    table = listed(grade=NUMBERS % 4)
    table.to_csv(csv, index=False)
    relabel = {0: None, 1: "low", 2: "low", 3: "high"}

    results = train(out, "grade", tmp_path / "model", csv=csv, relabel=relabel, model="linear", folds=2)
    assert results.predictions["label"].value_counts().to_dict() == {"low": 20, "high": 10}
    assert [step.state for step in run(tmp_path / "model/study.toml", dry_run=True)] == ["current"]

    table.loc[0, "grade"] = 3
    table.to_csv(csv, index=False)
    (step,) = run(tmp_path / "model/study.toml", dry_run=True)
    assert step.reason.startswith("Its patients, ")
    assert step.reason.count(" and ") == 1
