import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from wsi_features.store.scratch import Scratch


def test_a_copy_waits_for_room_and_keeps_its_companions(tmp_path):
    (tmp_path / "a").mkdir()
    files = [tmp_path / "a.mrxs", tmp_path / "a" / "Data0.dat"]
    for file in files:
        file.write_bytes(b"x" * 30)
    scratch = Scratch(tmp_path / "scratch", capacity=100)  # room for one copy of the 60 bytes
    first = scratch.copy("one", files)
    assert (first.parent / "a" / "Data0.dat").read_bytes() == b"x" * 30

    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(scratch.copy, "two", files)
        with pytest.raises(TimeoutError):
            second.result(0.3)
        scratch.release("one")
        assert second.result(5).exists()
        assert not first.exists()

    scratch.close()
    assert list((tmp_path / "scratch").iterdir()) == []


def test_a_dead_workers_copies_are_removed(tmp_path):
    left = tmp_path / f"wsi-features-{socket.gethostname()}-99999999-x"
    left.mkdir()
    (tmp_path / "someone-elses").mkdir()
    Scratch(tmp_path, 1).close()
    assert [path.name for path in tmp_path.iterdir()] == ["someone-elses"]
