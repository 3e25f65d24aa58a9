"""Training on bags that are too large for one step: small foci, the number of readings, and no leak."""

from collections import Counter

import h5py
import numpy as np
import pytest
import safetensors.numpy

from benchmarks.large_bags import bags_with_foci, score_foci
from benchmarks.real_cohorts import write_bags
from wsi_features import predict, train
from wsi_features.features.feature_file import FeatureFile
from wsi_features.store.sealed_arrays import under
from wsi_features.training import pools
from wsi_features.training.models import extremes

COUNT = 24


def correlated(count, random, focus=0):
    """Draw rows that share three strong factors. A focus is hidden by them in each single value."""
    mixing = np.random.default_rng(0).standard_normal((4, 32)) * [[1], [1], [1], [0.05]]
    hidden = random.standard_normal((count, 4)) + np.array([0, 0, 0, focus])
    return np.float32(hidden @ mixing + 0.01 * random.standard_normal((count, 32)))


def cohort(root, changed=()):
    """Write features and a list, and return the options that train on them. The `changed` slides are all focus."""
    bags = {}
    lines = ""
    for number in range(COUNT):
        focus = 9 if number in changed else 0
        bags[f"s{number}"] = correlated(1100, np.random.default_rng(number), focus)
        part = "test" if number < 12 else "train"
        lines += f"s{number},p{number},{number % 2},{number // 2 % 2},{part}\n"
    write_bags(root / "features", bags)
    (root / "list.csv").write_text("slide_id,case_id,label,other,part\n" + lines)
    return {"features": root / "features", "csv": root / "list.csv", "to": root / "model", "epochs": 1}


def test_two_patches_in_a_thousand_are_learned_and_shown(tmp_path):
    random = np.random.default_rng(1)
    bags = bags_with_foci(correlated(50_000, random), correlated(100, random, focus=10), 1000, random)
    auroc, reference, top_is_focus = score_foci(tmp_path, bags, seed=0, epochs=2, folds=3)
    assert auroc > max(0.85, reference - 0.05)
    assert top_is_focus > 0.9


@pytest.mark.parametrize("spread", [0.3, 1])
def test_extremes_do_not_grow_beyond_the_sizes_that_were_trained_on(tmp_path, spread):
    random = np.random.default_rng(0)

    def slide(count):
        return np.float32(spread * random.standard_normal((count, 32)) + random.standard_normal(32))

    options = cohort(tmp_path)
    options["features"] = write_bags(tmp_path / "b", {f"s{number}": slide(500) for number in range(COUNT)})
    train(**options, label="label", fold_column="part")
    fold = safetensors.numpy.load_file(next(tmp_path.glob("model/**/fold_0.safetensors")))
    state = under("extremes.", fold)

    def mean_extreme(count):
        return np.mean([extremes.measure(state, [slide(count)]) for _ in range(20)])

    small = mean_extreme(5)
    usual = mean_extreme(500)
    large = mean_extreme(10_000)
    assert small == pytest.approx(usual, abs=0.15 * usual)  # uncorrected, it is 0.6 of it smaller
    assert large == pytest.approx(usual, abs=0.05 * usual)  # and this 0.27 of it larger


def test_a_file_is_read_three_times_whatever_is_trained(tmp_path, monkeypatch):
    readings = Counter()
    blocks = FeatureFile._blocks

    def counted(file, size):
        readings[file.path.name] += 1
        return blocks(file, size)

    monkeypatch.setattr(FeatureFile, "_blocks", counted)
    monkeypatch.delattr(FeatureFile, "take")
    train(**cohort(tmp_path), label=["label", "other"], folds=2, repeats=2)
    assert list(readings.values()) == [3] * COUNT


def test_a_fold_depends_on_no_test_patient_no_thread_count_and_no_room_in_memory(tmp_path, monkeypatch):
    options = {"label": "label", "fold_column": "part"}
    train(**cohort(tmp_path / "a"), **options, threads=1)
    monkeypatch.setattr(pools, "_KEPT_BYTES", 0)
    train(**cohort(tmp_path / "b", changed=range(0, 12, 2)), **options, threads=3)

    first, second = (safetensors.numpy.load_file(path) for path in tmp_path.glob("?/**/fold_0.safetensors"))
    assert "extremes.axes" in first
    assert [name for name in first if not np.array_equal(first[name], second[name])] == ["tested"]


@pytest.mark.slow
def test_a_fold_that_was_fitted_before_a_kill_is_only_tested(tmp_path, monkeypatch):
    options = cohort(tmp_path) | {"label": "label", "folds": 2}
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr("wsi_features.training.model_folder.ModelFolder.save_attention")
        train(**options)

    with monkeypatch.context() as patch:
        patch.delattr("wsi_features.training.models.attention.Attention.fit")
        resumed = train(**options)
    assert resumed.predictions.equals(train(**options | {"to": tmp_path / "whole"}).predictions)

    predict(tmp_path / "model", options["features"], tmp_path / "new", csv=options["csv"])
    with h5py.File(next(tmp_path.glob("new/attention/**/s0.h5"))) as h5:
        assert h5["attention"][:].sum() == pytest.approx(1, abs=1e-4)


def test_a_pool_has_the_unusual_rows_of_every_part_of_a_long_slide():
    random = np.random.default_rng(0)
    rows = correlated(20_000, random)
    rare = [3, 9000, 19_999]
    rows[rare] = correlated(3, random, focus=12)

    builder = pools.PoolBuilder(len(rows))
    for block in np.array_split(rows, 37):
        builder.add(block)
    kept, unusual = builder.gathered()

    assert len(kept) <= 1024
    assert {row.tobytes() for row in rows[rare]} <= {row.tobytes() for row in kept[unusual]}
