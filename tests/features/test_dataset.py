import numpy as np
import pytest
import torch

from tests.support import extract
from wsi_features import BagDataset, WsiFeaturesError, load_features


@pytest.fixture
def out(cohort):
    cohort["csv"].write_text("slide_id,kind,age,grade\ns0,b,61.5,2\ns1,c,,1\ngone,a,3,1\n")
    extract(**cohort)
    return cohort["out"]


def test_labels_and_what_is_left_out(out):
    kinds, ages = BagDataset(out, label="kind"), BagDataset(out, label="age")
    assert kinds.classes == ["a", "b", "c"] and [item["label"] for item in kinds] == [1, 2]
    assert ages.classes is None and [item["label"] for item in ages] == [61.5] and set(ages.left_out) == {"s1", "gone"}
    assert BagDataset(out, label="kind", slide_ids=["s1"])[0]["label"] == 2
    for options, words in (({"label": "knid"}, "age, grade, kind"), ({"slide_ids": ["s9"]}, "no slide 's9'")):
        with pytest.raises(WsiFeaturesError, match=words):
            BagDataset(out, **options)


def test_a_subset_keeps_rows_with_their_coordinates_and_a_batch_is_padded(out):
    whole, bags = load_features(out, "s0"), BagDataset(out, label="grade", max_patches=20)
    (batch,) = torch.utils.data.DataLoader(bags, 2, collate_fn=BagDataset.collate)
    assert batch["features"].shape == (2, 20, 12) and batch["mask"].sum(1).tolist() == [20, 16]
    assert (
        batch["label"].tolist() == [2, 1]
        and batch["label"].dtype == torch.int64
        and not batch["features"][1, 16:].any()
    )
    rows = [whole.coords.tolist().index(xy) for xy in batch["coords"][0].tolist()]
    np.testing.assert_array_equal(batch["features"][0], whole.features[rows])
    assert not torch.equal(bags[0]["coords"], bags[0]["coords"])
