import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsi_features.store.parts import Parts

COUNT = 40
ROWS = np.arange(COUNT * 3, dtype=np.float32).reshape(COUNT, 3)


def advance(parts, stop, lost=()):
    """Add the rows up to `stop`, but for the `lost` ones."""
    positions = np.array([position for position in range(parts.covered, stop) if position not in lost], np.int64)
    losses = {position: f"lost {position}" for position in lost if position < stop}
    parts.append(stop, positions, ROWS[positions], losses)


@given(
    lost=st.sets(st.integers(0, COUNT - 1), max_size=10),
    steps=st.lists(
        st.tuples(st.integers(0, 1), st.sampled_from(["work", "seal", "kill"]), st.integers(1, 9)), max_size=25
    ),
)
def test_two_writers_killed_at_any_time_leave_every_row_once(lost, steps):
    with tempfile.TemporaryDirectory() as name:
        writers = [Parts(Path(name), "key"), Parts(Path(name), "key")]
        for who, action, size in steps:
            advance(writers[who], min(COUNT, writers[who].covered + size), lost)
            if action == "seal":
                writers[who].seal()
            elif action == "kill":
                writers[who] = Parts(Path(name), "key")

        last = Parts(Path(name), "key")
        advance(last, COUNT, lost)
        kept = np.array(sorted(set(range(COUNT)) - lost))
        assert last.rows().positions.tolist() == kept.tolist()
        shuffled = np.random.default_rng(0).permutation(kept)
        np.testing.assert_array_equal(last.rows().take(shuffled), ROWS[shuffled])


@pytest.mark.parametrize("harm", [lambda data: data[:-20], lambda data: data[:-20] + bytes(20)])
def test_a_damaged_part_is_computed_again(tmp_path, harm):
    parts = Parts(tmp_path, "key")
    for stop in (10, 20, 30):
        advance(parts, stop)
        parts.seal()

    path = tmp_path / "key.10-20.part"
    path.write_bytes(harm(path.read_bytes()))
    assert Parts(tmp_path, "key").covered == 10


def test_parts_for_other_inputs_are_not_used(tmp_path):
    parts = Parts(tmp_path, "key")
    advance(parts, 10)
    parts.seal()
    assert Parts(tmp_path, "key").covered == 10
    assert Parts(tmp_path, "other").covered == 0
