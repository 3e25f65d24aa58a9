import os
import signal
import sys
import time

import psutil
import pytest

from tests.support import (
    alive,
    assert_clean_result,
    extract_arguments,
    make_cohort,
    run,
    running,
    section,
    wait_until,
    work_files,
    write_slide,
)
from wsi_features import load_vectors
from wsi_features.base.errors import RunError
from wsi_features.base.options.extracting import Runtime
from wsi_features.launch import ray_cluster


def actors(process):
    children = psutil.Process(process.pid).children(recursive=True)
    return [child for child in children if alive(child) and child.name().startswith("ray::Actor")]


def test_a_local_cluster_stops_on_a_signal_and_survives_a_killed_actor(tmp_path):
    cohort = make_cohort(tmp_path, [1100, 1100, 400])
    arguments = ["extract", *extract_arguments(cohort, ray="local", workers=2, checkpoint_seconds=0.2)]

    with running(*arguments, env={"TEST_ROW_SECONDS": "0.02"}, fresh=True) as process:
        wait_until(lambda: work_files(cohort["out"], ".part"))
        children = psutil.Process(process.pid).children(recursive=True)
        assert not any("dashboard.py" in " ".join(child.cmdline()) for child in children if alive(child))
        slow = actors(process)[0]
        slow.suspend()  # Ray's own handler of SIGTERM would abort a stop that takes over three seconds
        os.kill(process.pid, signal.SIGTERM)
        time.sleep(4)
        slow.resume()
        assert process.wait(30) == 128 + signal.SIGTERM
        assert not work_files(cohort["out"], ".lease")
        wait_until(lambda: not any(alive(child) for child in children), 15)

    with running(*arguments, env={"TEST_ROW_SECONDS": "0.02"}, fresh=True) as process:
        sealed = len(work_files(cohort["out"], ".part"))
        wait_until(lambda: len(work_files(cohort["out"], ".part")) > sealed + 4)
        first_actors = actors(process)
        first_actors[0].kill()
        wait_until(lambda: set(actors(process)) - set(first_actors), 30)
        assert process.wait(120) == 0

    assert_clean_result(cohort)


def planned(nodes, **options):
    """Plan for nodes that are given as (CPUs, GPUs) by name. Each actor comes back as (node, CPUs, GPUs)."""
    listed = [{"NodeID": name, "Resources": {"CPU": cpus, "GPU": gpus}} for name, (cpus, gpus) in nodes.items()]
    return sorted(ray_cluster.plan_actors(Runtime(**options), listed))


def test_an_actor_for_each_gpu_or_node_with_a_share_of_its_own_nodes_cores():
    assert planned({"a": (50, 4), "b": (50, 4)}) == [("a", 12, 1)] * 4 + [("b", 12, 1)] * 4
    assert planned(dict.fromkeys("abc", (16, 0))) == [(name, 16, 0) for name in "abc"]

    cluster = {"head": (8, 0)} | dict.fromkeys("abcd", (16, 1))
    assert planned(cluster) == [(name, 16, 1) for name in "abcd"]
    assert planned(cluster, device="cpu")[-1] == ("head", 8, 0)

    assert planned({"head": (0, 0), "a": (4, 0), "b": (64, 0)}, workers=3) == [("a", 4, 0), *[("b", 32, 0)] * 2]
    assert planned({"a": (8, 2), "b": (64, 4)}, workers=2) == [("a", 4, 1), ("b", 16, 1)]


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(RunError, match=r"\[ray\]"):
        ray_cluster.connect("local")


@pytest.mark.slow
def test_grids_and_their_vectors_are_made_on_ray(tmp_path):
    slide = write_slide(tmp_path / "slides/a.svs", section())
    options = {"slides": slide.parent, "out": tmp_path / "out"}
    grids = ["--grid", "64@0.5", "--grid", "64@1"]

    result = run("extract", *extract_arguments(options, ray="local", slide_encoder="mean"), *grids, fresh=True)

    assert result.returncode == 0, result.stderr
    assert "64px_1mpp/means/mean: 1 done" in result.stdout, result.stderr
    assert [load_vectors(path).shape for path in options["out"].glob("*mpp")] == [(1, 12)] * 2
