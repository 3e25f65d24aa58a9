"""NFS says ESTALE, on any call, of a file that another host has removed or replaced."""

import errno
import io
import os
import random
import shutil
import threading
from contextlib import contextmanager

import h5py
import pytest

from tests.support import assert_same_outputs, extract, make_cohort, work_files
from wsi_features.store.gone import clear_away, exists, remove, retry_if_stale
from wsi_features.store.hdf5 import open_h5
from wsi_features.store.parts import Parts

BY_NAME = ("stat", "lstat", "unlink", "rmdir", "mkdir", "rename", "replace", "link", "utime", "listdir", "scandir")
BY_DESCRIPTOR = ("fstat", "fsync", "pread")


def stale(path=None):
    return OSError(errno.ESTALE, os.strerror(errno.ESTALE), path)


class Nfs:
    """A mock file system that records the operations under `folder`, and fails the one whose index is `number`."""

    def __init__(self, folder, number=None):
        self.folder = str(folder)
        self.number = number
        self.operations = []
        self._lock = threading.Lock()

    def operate(self, name, path):
        if isinstance(path, int):
            path = os.path.realpath(f"/proc/self/fd/{path}")
        if str(path).startswith(self.folder):
            with self._lock:
                self.operations.append((name, str(path)))
                if len(self.operations) - 1 == self.number:
                    raise stale(str(path))

    def failing(self, name, function):
        def call(path, *arguments, **keywords):
            self.operate(name, path)
            return function(path, *arguments, **keywords)

        return call

    @contextmanager
    def mounted(self):
        with pytest.MonkeyPatch.context() as patch:
            for name in (*BY_NAME, *BY_DESCRIPTOR):
                patch.setattr(os, name, self.failing(name, getattr(os, name)))
            patch.setattr(io, "open", self.failing("open", self.opener(io.open)))
            patch.setattr(h5py.File, "__init__", self.h5_opener(h5py.File.__init__))
            yield self

    def h5_opener(self, real):
        def open_h5_file(file, path, *arguments, **keywords):
            self.operate("h5py", path)
            real(file, path, *arguments, **keywords)

        return open_h5_file

    def opener(self, real):
        def open_file(path, mode="r", *arguments, **keywords):
            file = real(path, mode, *arguments, **keywords)
            if "b" in mode and str(path).startswith(self.folder):
                return StaleFile(file, self)
            return file

        return open_file


class StaleFile:
    """An open file whose reads and writes count as operations of the `Nfs`."""

    def __init__(self, file, nfs):
        self._file = file
        self._nfs = nfs

    def __getattr__(self, name):
        method = getattr(self._file, name)
        if name not in ("read", "readinto", "write", "flush"):
            return method

        def call(*arguments):
            self._nfs.operate(name, self._file.name)
            return method(*arguments)

        return call

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self._nfs.operate("close", self._file.name)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The options of a small run that tiles and saves parts, and its output and operations when nothing goes wrong."""
    cohort = make_cohort(tmp_path_factory.mktemp("stale"), [256])
    options = {"csv": cohort["csv"], "patch_size": 64, "mpp": 0.5, "batch_size": 8, "checkpoint_seconds": 0}
    with Nfs(cohort["out"]).mounted() as nfs:
        extract(**options, out=cohort["out"])
    return options, cohort["out"], nfs.operations


def assert_survives(study, out, numbers):
    options, reference, _ = study
    for number in numbers:
        with Nfs(out, number).mounted() as nfs:
            outcomes = extract(**options, out=out)
        assert [outcome.state for outcome in outcomes.values()] == ["done"], (nfs.operations[number], outcomes)
        assert_same_outputs(out / "means", reference / "means")
        assert not list(out.glob("means/outcomes/*"))
        shutil.rmtree(out)


def test_each_kind_of_operation_may_go_stale(study, tmp_path):
    _, _, operations = study
    numbers = {}
    for number, (name, _) in enumerate(operations):
        numbers.setdefault(name, []).append(number)
    assert {"stat", "open", "read", "write", "fsync", "close", "replace", "link", "scandir", "h5py"} <= set(numbers)

    generator = random.Random(0)
    one_of_each_kind = [generator.choice(of_one_kind) for of_one_kind in numbers.values()]
    assert_survives(study, tmp_path / "out", one_of_each_kind)


@pytest.mark.slow
def test_every_operation_may_go_stale(study, tmp_path):
    _, _, operations = study
    assert_survives(study, tmp_path / "out", range(len(operations)))


def test_a_slide_whose_parts_are_swept_away_is_done_again(study, tmp_path, monkeypatch):
    options, reference, _ = study
    segments = Parts.segments
    swept = []

    def segments_after_sweep(parts):
        if not swept:
            swept.extend(work_files(tmp_path, ".part"))
            shutil.rmtree(tmp_path / ".work/parts")
        return segments(parts)

    monkeypatch.setattr(Parts, "segments", segments_after_sweep)
    assert extract(**options, out=tmp_path)["s0"].state == "done"
    assert swept
    assert work_files(tmp_path) == []
    assert_same_outputs(tmp_path / "means", reference / "means")


def test_what_stays_stale_is_gone(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise stale()

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", fail)
        patch.setattr(os, "unlink", fail)
        assert not exists(tmp_path)
        remove(tmp_path / "file")
    with pytest.raises(FileNotFoundError, match="Stale"):
        retry_if_stale(fail)


def test_an_hdf5_file_that_is_replaced_under_its_reader_is_not_called_damaged(tmp_path):
    for value in (1, 2):
        with h5py.File(tmp_path / f"{value}.h5", "w") as file:
            file["value"] = value

    def read():
        with open_h5(tmp_path / "1.h5") as file:
            if (tmp_path / "2.h5").exists():
                (tmp_path / "2.h5").replace(tmp_path / "1.h5")
                raise OSError("Can't synchronously read data (fread failed)")
            return file["value"][()]

    assert retry_if_stale(read) == 2


def test_a_folder_that_goes_stale_is_still_cleared_away(tmp_path):
    for number in range(8):
        (tmp_path / "work/unit").mkdir(parents=True, exist_ok=True)
        with Nfs(tmp_path, number).mounted():
            clear_away(tmp_path / "work")
        clear_away(tmp_path / "work")
        assert not (tmp_path / "work").exists()
