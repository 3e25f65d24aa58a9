"""Tables and ids that could be misread get the right result, or a refusal."""

import numpy as np
import pandas as pd
import pytest

from tests.support import forge_features
from wsi_features import WsiFeaturesError, evaluate, predict, train
from wsi_features.evaluation.reading import read_predictions

TIMES = np.arange(1, 13)
TABLE = pd.DataFrame({"case_id": [f"p{time}" for time in TIMES], "label": TIMES, "prediction": -TIMES})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.assign(event=1, time=TIMES, label=TIMES // 4), "Both label and time"),
        (TABLE.assign(event=1, risk=TIMES), "Both prediction and risk"),
        (TABLE.assign(censorship=TIMES % 2), "censorship, but no column event"),
        (TABLE.assign(OS_STATUS=TIMES % 2), "OS_STATUS, but no column event"),
        (TABLE.rename(columns={"prediction": "risk"}), "risk, but no column event"),
    ],
)
def test_survival_is_not_scored_from_the_wrong_columns(table, message, tmp_path):
    with pytest.raises(WsiFeaturesError, match=message):
        evaluate(table, tmp_path)


def test_a_split_beside_a_fold_marks_the_training_rows(tmp_path):
    TABLE.assign(fold=0, split=["train", "val", "test"] * 4, event=1, time=TIMES).to_csv(tmp_path / "t.csv")
    assert read_predictions(tmp_path / "t.csv", print).fitted.tolist() == [True, True, False] * 4


def test_the_first_repeat_s_folds_are_not_called_other_folds(tmp_path):
    mine = TABLE.assign(fold=TIMES % 2)
    ours = pd.concat([mine.assign(repeat=0), mine.assign(repeat=1, fold=TIMES // 7)])
    warnings = " ".join(evaluate([mine, ours], tmp_path).warnings)
    assert "use the same folds" in warnings
    assert "are not those of" not in warnings


def test_a_patient_in_another_spelling_keeps_one_answer_and_its_label(tmp_path):
    random = np.random.default_rng(0)
    bags = {f"s{time}": random.standard_normal((4, 8)) for time in TIMES}
    forge_features(tmp_path / "old", "resnet18", bags, {"case_id": list(TABLE.case_id), "y": TIMES % 2})
    train(tmp_path / "old", "y", tmp_path / "model", model="linear", folds=2)

    first = {"first": random.standard_normal((4, 8))}
    forge_features(tmp_path / "a", "resnet18", first, {"case_id": ["q1"], "y": [1]})
    forge_features(tmp_path / "b", "resnet18", first, {"case_id": ["Q1"]})
    forge_features(tmp_path / "c", "resnet18", {"second": random.standard_normal((4, 8))}, {"case_id": ["q1"]})

    predict(tmp_path / "model", tmp_path / "a", tmp_path / "answers")
    table = predict(tmp_path / "model", tmp_path / "b", tmp_path / "answers").predictions
    assert table.label.notna().tolist() == [True]

    with pytest.raises(WsiFeaturesError, match="rests on first, which this run lacks"):
        predict(tmp_path / "model", tmp_path / "c", tmp_path / "answers")
