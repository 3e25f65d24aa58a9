import os
import signal
import sys

import psutil
import pytest

from tests.support import alive, assert_clean_result, extract_arguments, make_cohort, running, wait_until, work_files
from wsi_features.errors import RunError
from wsi_features.job import Job
from wsi_features.launch import ray_cluster


def actors(process):
    return [
        child
        for child in psutil.Process(process.pid).children(recursive=True)
        if alive(child) and child.name().startswith("ray::Actor")
    ]


def test_a_local_cluster_stops_on_a_signal_and_survives_a_killed_actor(tmp_path):
    cohort = make_cohort(tmp_path, [1350, 1350, 400])
    arguments = ["extract", *extract_arguments(cohort, ray="local", workers=2, checkpoint_seconds=0.2)]
    with running(*arguments, env={"TEST_ROW_SECONDS": "0.03"}) as process:
        wait_until(lambda: work_files(cohort["out"], ".part"))
        children = psutil.Process(process.pid).children(recursive=True)
        assert not any("dashboard.py" in " ".join(child.cmdline()) for child in children if alive(child))
        os.kill(process.pid, signal.SIGTERM)
        assert process.wait(20) == 143 and not work_files(cohort["out"], ".lease")
        wait_until(lambda: not any(map(alive, children)), 15)
    with running(*arguments, env={"TEST_ROW_SECONDS": "0.03"}) as process:
        sealed = len(work_files(cohort["out"], ".part"))
        wait_until(lambda: len(work_files(cohort["out"], ".part")) > sealed + 4)
        first = actors(process)
        first[0].kill()
        wait_until(lambda: set(actors(process)) - set(first), 30)
        assert process.wait(120) == 0
    assert_clean_result(cohort)


def test_an_actor_for_each_gpu():
    assert ray_cluster._actors(Job(), {"GPU": 8, "CPU": 100}, 2) == (8, {"num_gpus": 1, "num_cpus": 12})
    assert ray_cluster._actors(Job(), {"CPU": 48}, 3) == (3, {"num_gpus": 0, "num_cpus": 16})


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(RunError, match=r"\[ray\]"):
        ray_cluster.connect("local")
