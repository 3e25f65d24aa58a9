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
    kinds = BagDataset(out, label="kind")
    assert kinds.classes == ["a", "b", "c"]
    assert [bag["label"] for bag in kinds] == [1, 2]

    ages = BagDataset(out, label="age")
    assert ages.classes is None
    assert [bag["label"] for bag in ages] == [61.5]
    assert set(ages.left_out) == {"s1", "gone"}

    assert BagDataset(out, label="kind", slide_ids=["s1"])[0]["label"] == 2
    with pytest.raises(WsiFeaturesError, match="age, grade, kind"):
        BagDataset(out, label="knid")
    with pytest.raises(WsiFeaturesError, match="no slide 's9'"):
        BagDataset(out, slide_ids=["s9"])


def test_a_subset_keeps_rows_with_their_coordinates_and_a_batch_is_padded(out):
    whole = load_features(out, "s0")
    bags = BagDataset(out, label="grade", max_patches=20)
    (batch,) = torch.utils.data.DataLoader(bags, 2, collate_fn=BagDataset.collate)
    assert batch["features"].shape == (2, 20, 12)
    assert batch["mask"].sum(1).tolist() == [20, 16]  # s1 has only 16 patches
    assert batch["label"].tolist() == [2, 1]
    assert batch["label"].dtype == torch.int64
    assert not batch["features"][1, 16:].any()

    rows = [whole.coords.tolist().index(xy) for xy in batch["coords"][0].tolist()]
    np.testing.assert_array_equal(batch["features"][0], whole.features[rows])
    assert not torch.equal(bags[0]["coords"], bags[0]["coords"])  # each access draws another subset
