"""Hosts that share a folder through a real network file system, and are lost."""

import os
import shutil
import time
from contextlib import ExitStack

import h5py
import numpy as np
import pandas as pd
import pytest

from benchmarks.hosts import has_sshfs, sshfs, stalled
from tests.launch.meter import Meter
from tests.support import (
    IN_CI,
    assert_clean_result,
    command,
    extract_arguments,
    forge_features,
    make_cohort,
    run,
    section,
    wait_until,
    work_files,
    write_slide,
)

pytestmark = pytest.mark.skipif(not has_sshfs() and not IN_CI, reason="needs root and sshfs")
LEASE = ("--lease-seconds", 4)


class Cluster:
    """Hosts with one network folder. They see it as `shared`, and the test sees the same files as `server`."""

    def __init__(self, storage, folder, stack):
        self.shared = storage.path
        self.server = folder / "server"
        self._storage = storage
        self._stack = stack
        self._host_count = 0

    def start(self, *arguments, env=None, days_ahead=0):
        """Run a command on a new host, whose clock may be wrong."""
        self._host_count += 1
        environment = os.environ | (env or {})
        host = self._storage.start(f"node{self._host_count}", command(*arguments), days_ahead, env=environment)
        self._stack.enter_context(host)
        self._stack.callback(host.kill)
        return host

    def lose_one_and_finish(self, arguments, has_begun):
        """Kill a host once it has begun, and have two others finish, one with a clock that is a day behind."""
        lost = self.start(*arguments)
        wait_until(has_begun)
        lost.kill()
        assert lost.wait() < 0
        return finish([self.start(*arguments), self.start(*arguments, days_ahead=-1)])


@pytest.fixture
def cluster(tmp_path):
    with sshfs(tmp_path) as storage, ExitStack() as stack:
        yield Cluster(storage, tmp_path, stack)


def finish(hosts):
    """Wait for the hosts to succeed, and return what each has printed."""
    outputs = [host.communicate(timeout=200)[0] for host in hosts]
    assert [host.returncode for host in hosts] == [0] * len(hosts), "\n".join(text[-1500:] for text in outputs)
    return outputs


def extraction(cluster, cohort):
    options = cohort | {"out": cluster.shared / "out"}
    return "extract", *extract_arguments(options, checkpoint_seconds=0.3, threads=1), *LEASE


def test_a_cohort_finishes_however_many_hosts_are_lost(cluster, tmp_path):
    cohort = make_cohort(tmp_path, [1500, 1400, 1300, 700, 400])
    meter = Meter(tmp_path, 0.01)
    arguments = extraction(cluster, cohort)

    hosts = [cluster.start(*arguments, env=meter.env, days_ahead=days) for days in (0, 1)]
    for days in (-1, 0, 1):
        meter.wait_for(150)
        hosts.pop(0).kill()
        hosts.append(cluster.start(*arguments, env=meter.env, days_ahead=days))
    finish(hosts)

    assert_clean_result(cohort | {"out": cluster.server / "out"})


def test_a_stalled_server_and_wrong_clocks_cost_no_claim(cluster, tmp_path):
    cohort = make_cohort(tmp_path, [1500, 400])
    slow = Meter(tmp_path, 0.05)
    quick = Meter(tmp_path, 0)
    arguments = extraction(cluster, cohort)

    hosts = [cluster.start(*arguments, env=slow.env, days_ahead=-1)]
    slow.wait_for(1)
    hosts.append(cluster.start(*arguments, env=quick.env, days_ahead=1))
    wait_until(lambda: len(list(cluster.server.glob("out/.work/runs/*.lease"))) == 2)
    with stalled(hosts):
        time.sleep(6)  # longer than a lease
    _, second_output = finish(hosts)

    assert slow.rows == 529 + 36  # the meters share one log, so no patch was embedded twice
    assert "on node1 holds" in " ".join(second_output.split())
    assert_clean_result(cohort | {"out": cluster.server / "out"})


@pytest.mark.slow
def test_tiling_outlives_a_host(cluster, tmp_path):
    for number in range(30):
        write_slide(tmp_path / "slides" / f"s{number}.svs", section(1024 + 32 * number))
    out = cluster.server / "out"
    arguments = ("tile", "--slides", tmp_path / "slides", "--patch-size", 64, *LEASE)

    cluster.lose_one_and_finish((*arguments, "--out", cluster.shared / "out"), lambda: any(out.glob("patches/*")))

    assert run(*arguments, "--out", tmp_path / "unbroken").returncode == 0
    assert_same_files(out / "patches", tmp_path / "unbroken" / "patches", "coords", 30)
    assert work_files(out) == []


def assert_same_files(folder, reference, dataset, count):
    assert len(list(folder.iterdir())) == count
    assert len(list(reference.iterdir())) == count
    for path in reference.iterdir():
        with h5py.File(path) as wanted, h5py.File(folder / path.name) as got:
            np.testing.assert_array_equal(got[dataset][:], wanted[dataset][:])


@pytest.fixture
def features(cluster, tmp_path):
    """The same 60 slides in the shared folder and in a local one, which is returned."""
    random = np.random.default_rng(0)
    by_slide = {f"s{number}": random.normal(number % 2, 1, (300, 512)) for number in range(60)}
    forge_features(tmp_path / "local", "resnet18", by_slide, {"label": "ab" * 30, "case_id": list(by_slide)})
    shutil.copytree(tmp_path / "local", cluster.server / "out")
    return tmp_path / "local"


def test_aggregate_outlives_a_host(cluster, features):
    vectors = cluster.server / "out/resnet18/vectors"
    arguments = ("aggregate", cluster.shared / "out", "--with", "mean", *LEASE)

    cluster.lose_one_and_finish(arguments, lambda: any(vectors.glob("mean/*.h5")))

    assert run("aggregate", features, "--with", "mean").returncode == 0
    with h5py.File(vectors / "mean.h5") as got, h5py.File(features / "resnet18/vectors/mean.h5") as wanted:
        assert list(got["ids"]) == list(wanted["ids"])
        np.testing.assert_array_equal(got["features"][:], wanted["features"][:])


@pytest.mark.slow
def test_export_outlives_a_host(cluster, features, tmp_path):
    exported = cluster.server / "clam"
    unbroken = tmp_path / "unbroken"
    arguments = ("export", cluster.shared / "out", "--format", "clam", "--to", cluster.shared / "clam", *LEASE)

    cluster.lose_one_and_finish(arguments, lambda: any(exported.glob("h5_files/*")))

    assert run("export", features, "--format", "clam", "--to", unbroken).returncode == 0
    assert_same_files(exported / "h5_files", unbroken / "h5_files", "features", 60)
    assert (exported / "dataset.csv").read_text() == (unbroken / "dataset.csv").read_text()


def test_training_is_taken_up_by_another_host(cluster, features, tmp_path):
    options = ("--label", "label", "--folds", 3, "--epochs", 2, "--to")
    arguments = ("train", cluster.shared / "out", *options, cluster.shared / "model")

    lost = cluster.start(*arguments)
    wait_until(lambda: any(cluster.server.glob("model/**/*.*")))
    lost.kill()
    assert lost.wait() < 0
    finish([cluster.start(*arguments, days_ahead=-1)])

    assert run("train", features, *options, tmp_path / "unbroken").returncode == 0
    got = pd.read_csv(cluster.server / "model/predictions.csv")
    wanted = pd.read_csv(tmp_path / "unbroken/predictions.csv")
    pd.testing.assert_frame_equal(got, wanted, atol=1e-4)
