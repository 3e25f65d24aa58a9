"""Real fields of breast tissue, from their pixels to a result. Colour alone tells much, so it proves no accuracy."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.support import DATA, extract, model
from wsi_features import predict, train

FIELDS = DATA / "ucsb_breast"


@pytest.mark.skipif(not FIELDS.is_dir(), reason="the real fields are not here")
def test_benign_and_malignant_fields_are_told_apart(tmp_path):
    fields = pd.read_csv(FIELDS / "slides.csv", index_col="slide_id")
    outcomes = extract("small", csv=FIELDS / "slides.csv", out=tmp_path / "out", mpp=0.5, patch_size=224, no_pt=True)
    assert {name: outcome.state for name, outcome in outcomes.items()} == dict.fromkeys(fields.index, "done")

    options = {"patient_column": "block", "per_slide": True, "model": "linear", "folds": 3}
    train(tmp_path / "out", "label", tmp_path / "model", **options)
    held_out = pd.read_csv(tmp_path / "model/predictions.csv", index_col="slide_id").loc[fields.index]
    assert held_out.groupby(fields.block).fold.nunique().max() == 1
    # As the manual defines it: the share of a fold's malignant and benign pairs that are in the right order.
    scores = held_out[["fold", "p_malignant"]].assign(label=fields.label)
    pairs = scores[scores.label == "malignant"].merge(scores[scores.label == "benign"], on="fold")
    auroc = (np.sign(pairs.p_malignant_x - pairs.p_malignant_y).mean() + 1) / 2
    metrics = json.loads((tmp_path / "model/metrics.json").read_text())
    assert [row["value"] for row in metrics if row["metric"] == "auroc"] == [pytest.approx(auroc, abs=1e-4)]
    assert auroc > 0.7

    name = fields.index[0]
    (tmp_path / "one.csv").write_text(f"slide_id,path,block,mpp\n{name},{FIELDS / name}.jpg,{fields.block[name]},0.5\n")
    from_features = predict(tmp_path / "model", tmp_path / "out", tmp_path / "stored", csv=tmp_path / "one.csv")
    from_pixels = predict(
        tmp_path / "model", tmp_path / "one.csv", tmp_path / "new", encoder=model("small"), backend="eager"
    )
    assert from_pixels.predictions.p_malignant.item() == pytest.approx(
        from_features.predictions.p_malignant.item(), abs=1e-4
    )
