"""What older releases stored is read in today's form, and no file changes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from wsi_features.base.errors import RunError
from wsi_features.store import migration
from wsi_features.store.cohort_table import CohortTable
from wsi_features.store.folder import OutputFolder
from wsi_features.training.answer_log import AnswerLog
from wsi_features.training.model_folder import ModelFolder
from wsi_features.training.trained import read_trained

SAMPLES = Path(__file__).parent
TODAY = SAMPLES / "study_0_6/split"
OLDER_MODELS = ["study_0_3/model", "study_0_4/model", "study_0_5/model"]


def snapshot(folder):
    states = {}
    for path in folder.rglob("*"):
        content = path.read_bytes() if path.is_file() else None
        states[path] = (path.stat().st_mtime_ns, content)
    return states


@pytest.mark.parametrize("sample", OLDER_MODELS)
def test_an_older_training_and_its_model_have_all_that_todays_have(tmp_path, sample):
    folder = shutil.copytree(SAMPLES / sample, tmp_path / "model")
    before = snapshot(tmp_path)
    training = ModelFolder(folder).read_training()
    trained = read_trained(folder)
    assert training.keys() >= ModelFolder(TODAY).read_training().keys()
    assert trained.about.keys() >= {"balanced_calls", "patient_pattern", "pooled", "kinds", "fingerprints"}
    assert trained.patients == training["study"]["patients"]
    assert snapshot(tmp_path) == before


def test_todays_training_is_read_as_it_is():
    stored = json.loads((TODAY / "training.json").read_text())
    assert migration.upgraded_training(stored, TODAY) == stored | {"assumed": []}


def test_what_a_training_left_unsaid_is_taken_from_its_other_files(tmp_path):
    (tmp_path / "predictions.csv").write_text("slide_id,case_id\na,p0\nb,p0\n")
    checks = {"subgroups": [{"column": "sex"}, {"column": "centre"}], "site_alone": [{"column": "centre"}]}
    (tmp_path / "checks.json").write_text(json.dumps(checks))
    training = migration.upgraded_training({"format_version": 2, "per_slide": True}, tmp_path)
    assert training["patient_of"] == {"a": "p0", "b": "p0"}
    assert training["subgroups"] == ["sex"]


def test_the_first_releases_lists_become_the_table(tmp_path):
    folder = shutil.copytree(SAMPLES / "format_1/features", tmp_path / "features")
    before = snapshot(tmp_path)
    assert set(CohortTable(OutputFolder(folder)).rows) == {"done", "empty", "unfinished"}
    assert snapshot(tmp_path) == before


def test_a_lone_table_of_answers_belongs_only_to_the_model_that_made_it(tmp_path):
    folder = shutil.copytree(SAMPLES / "study_0_5/predicted", tmp_path / "predicted")
    (folder / "answers.json").unlink()
    before = snapshot(tmp_path)
    log = AnswerLog.read(ModelFolder(folder), read_trained(SAMPLES / "study_0_5/model"))
    assert sorted(answer.name for answer in log.answers) == ["p0", "p1", "p2", "p3"]
    for answer in log.answers:
        assert answer.rows[0]["encoder"] == "tiny"
        assert all(row["label"] is None for row in answer.rows)

    with pytest.raises(RunError, match="answers of another model"):
        AnswerLog.read(ModelFolder(folder), read_trained(TODAY))
    assert snapshot(tmp_path) == before


def test_a_covariate_without_a_range_gets_one_from_the_folds():
    covariates = [
        {"column": "sex", "classes": ["f", "m"]},
        {"column": "age", "classes": None},
        {"column": "size", "classes": None, "low": 1, "high": 3},
    ]
    folds = [
        {"mean": np.array([0.5, 0.5, 60, 2]), "deviation": np.array([0.5, 0.5, 10, 1])},
        {"mean": np.array([0.5, 0.5, 64, 2]), "deviation": np.array([0.5, 0.5, 10, 1])},
    ]
    _, age, size = migration.covariates_with_ranges(covariates, folds)
    assert (age["low"], age["high"]) == (35, 89)  # 2.5 deviations below the lower mean, and above the higher
    assert (size["low"], size["high"]) == (1, 3)


def test_an_older_model_says_why_it_has_no_quick_rule():
    model = read_trained(SAMPLES / "study_0_5/model").models[0]
    assert "earlier release" in migration.quick_rule(model.record)["why_not"]


def test_the_positive_class_of_an_older_training_is_in_its_metrics():
    assert migration.positive_class(SAMPLES / "study_0_4/model") == "tumour"
