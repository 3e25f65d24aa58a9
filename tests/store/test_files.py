import errno
import os
import shutil

import pytest

from wsi_features.base.errors import RunError
from wsi_features.store.files import publish
from wsi_features.store.identity import fingerprint


@pytest.mark.parametrize("has_links", [True, False])
def test_the_first_writer_wins(tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    publish(tmp_path / "a", lambda file: file.write(b"first"), replace=False)
    publish(tmp_path / "a", lambda file: file.write(b"second"), replace=False)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def write(file):
        file.write(b"half")
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(RunError, match="quota"):
        publish(tmp_path / "a", write)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_writer_whose_folder_is_tidied_away_writes_again(tmp_path):
    is_first_try = True

    def write(file):
        nonlocal is_first_try
        if is_first_try:
            is_first_try = False
            shutil.rmtree(tmp_path / "staging")
        file.write(b"whole")

    publish(tmp_path / "a", write, tmp_path / "staging")
    assert (tmp_path / "a").read_bytes() == b"whole"


def test_published_files_follow_the_umask(tmp_path):
    (tmp_path / "plain").touch()
    publish(tmp_path / "a", lambda file: None)
    assert (tmp_path / "a").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_large_files_fingerprint_covers_both_ends(tmp_path):
    body = bytes(3 << 20)
    (tmp_path / "a").write_bytes(b"0" + body + b"0")
    (tmp_path / "b").write_bytes(b"1" + body + b"0")
    (tmp_path / "c").write_bytes(b"0" + body + b"1")
    assert len({fingerprint(tmp_path / name) for name in "abc"}) == 3
