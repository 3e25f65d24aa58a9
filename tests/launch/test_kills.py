"""Real processes, real signals."""

import json
import os
import random
import shlex
import signal
import subprocess
import time

import psutil
import pytest

from tests.launch.meter import Meter
from tests.support import (
    IN_CI,
    alive,
    assert_clean_result,
    assert_same_outputs,
    columns,
    command,
    extract,
    extract_arguments,
    make_cohort,
    run,
    running,
    tissue,
    wait_until,
    work_files,
    write_bag,
    write_slide,
)
from wsi_features.base.errors import RunError
from wsi_features.base.options.extracting import Runtime
from wsi_features.launch.crashes import CrashLog
from wsi_features.launch.shares import divide


def test_killed_runs_resume_inside_a_slide_and_redo_at_most_a_checkpoint(tmp_path):
    cohort = make_cohort(tmp_path, [1350, 700, 400])
    meter = Meter(tmp_path, 0.01)
    dice = random.Random(0)
    arguments = extract_arguments(cohort, checkpoint_seconds=0.2, batch_size=4)
    kills = 5

    for _ in range(kills):
        with running("extract", *arguments, env=meter.env) as process:
            meter.wait_for(dice.randint(60, 100))
            time.sleep(dice.random() * 0.05)
            (worker,) = psutil.Process(process.pid).children()
            process.kill()  # only the supervisor: its worker must follow
            wait_until(lambda: not alive(worker), 5)  # noqa: B023
    assert run("extract", *arguments, env=meter.env).returncode == 0

    patches = 441 + 100 + 36
    redone_per_kill = 0.2 / 0.01 + 4  # the rows of one checkpoint, and one batch
    assert meter.rows <= patches + kills * redone_per_kill
    assert_clean_result(cohort)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR2])
def test_a_signal_seals_the_open_part_and_releases_the_claim(tmp_path, number):
    cohort = make_cohort(tmp_path, [1350])
    meter = Meter(tmp_path, 0.02)
    is_ctrl_c = number == signal.SIGINT

    with running("extract", *extract_arguments(cohort), env=meter.env, fresh=is_ctrl_c) as process:
        meter.wait_for(40)
        assert json.loads(run("status", cohort["out"], "--json").stdout)[0]["state"] == "running"
        children = psutil.Process(process.pid).children(recursive=True)
        if is_ctrl_c:  # a terminal sends it to the whole group
            os.killpg(process.pid, number)
        else:
            os.kill(process.pid, number)
        assert process.wait(6) == 128 + number
        assert "Traceback" not in process.stdout.read()
        assert not any(alive(child) for child in children)

    (part,) = work_files(cohort["out"])
    sealed_rows = int(part.stem.partition(".0-")[2])
    assert sealed_rows >= meter.rows - 24

    extract(**cohort)
    assert_clean_result(cohort)


def test_commands_that_share_a_folder_divide_the_work_and_each_waits_for_all_of_it(tmp_path):
    cohort = make_cohort(tmp_path, [1350, 1000, 700, 700, 400])
    meter = Meter(tmp_path, 0.006)
    arguments = ["extract", *extract_arguments(cohort)]

    with running(*arguments, env=meter.env) as first, running(*arguments, env=meter.env) as second:
        wait_until(lambda: first.poll() is not None or second.poll() is not None)
        assert len(list(cohort["out"].glob("means/pt_files/*"))) == 5
        for process in (first, second):
            assert process.wait(30) == 0
            assert "This run: 0 patches" not in process.stdout.read()

    assert meter.rows == 441 + 225 + 100 + 100 + 36  # each patch once
    assert_clean_result(cohort)


def test_workers_killed_at_random_are_replaced_and_no_slide_is_blamed(tmp_path):
    cohort = make_cohort(tmp_path, [1500, 1100, 700, 400])
    meter = Meter(tmp_path, 0.012)
    dice = random.Random(1)

    with running("extract", *extract_arguments(cohort, workers=3, checkpoint_seconds=0.2), env=meter.env) as process:
        for _ in range(5):
            meter.wait_for(dice.randint(50, 100))
            dice.choice(psutil.Process(process.pid).children()).kill()
        output, _ = process.communicate(timeout=120)

    assert process.returncode == 0
    assert "4 done" in output
    assert "was killed" in output
    assert_clean_result(cohort)


@pytest.mark.parametrize("woken", ["while the other runs", "after the other has finished"])
def test_a_worker_suspended_past_its_lease_does_no_harm_when_it_wakes(tmp_path, woken):
    cohort = make_cohort(tmp_path, [1100, 400])
    meter = Meter(tmp_path, 0.007)
    arguments = extract_arguments(cohort, checkpoint_seconds=0.1, lease_seconds=2, hang_seconds=3)

    with running("extract", *arguments, env=meter.env) as sleeper:
        meter.wait_for(100)
        os.killpg(sleeper.pid, signal.SIGSTOP)
        with running("extract", *arguments, env=meter.env) as other:
            meter.wait_for(100)
            if woken.startswith("after"):
                other.wait(60)
            os.killpg(sleeper.pid, signal.SIGCONT)
            output, _ = sleeper.communicate(timeout=60)
            assert sleeper.returncode == 0, output
            assert other.wait(60) == 0, output
            assert "hung" not in output, output

    assert_clean_result(cohort)


@pytest.mark.parametrize(
    ("sleepers_command", "other_command"), [("tile", "tile"), ("extract", "tile"), ("extract", "extract")]
)
def test_a_run_that_wakes_after_the_grid_has_changed_stops_and_harms_nothing(tmp_path, sleepers_command, other_command):
    slide_count = 40 if sleepers_command == "tile" else 3  # enough to be caught at work
    for number in range(slide_count):
        write_slide(tmp_path / "slides" / f"s{number}.svs", tissue(1100, 1100, number))
    meter = Meter(tmp_path, 0.01)
    out = tmp_path / "out"
    options = {"slides": tmp_path / "slides", "out": out}
    old_grid = extract_arguments(options, patch_size=64, lease_seconds=2, threads=1)
    new_grid = extract_arguments(options, "small", patch_size=128, lease_seconds=2)

    with running(sleepers_command, *old_grid, env=meter.env) as sleeper:
        if sleepers_command == "extract":
            wait_until(lambda: meter.rows)
        else:
            wait_until(lambda: any(out.glob("patches/*.h5")))
        os.killpg(sleeper.pid, signal.SIGSTOP)
        time.sleep(2.1)  # past its lease
        assert run(other_command, *new_grid, "--overwrite").returncode == 0
        os.killpg(sleeper.pid, signal.SIGCONT)
        output, _ = sleeper.communicate(timeout=60)

    assert sleeper.returncode == 2, output
    assert "Another run has changed the grid" in output, output
    assert not any(out.glob("means/h5_files/*"))
    assert not work_files(out, ".part")

    result = run(other_command, *new_grid)
    assert result.returncode == 0
    assert "This run: 0 patches" in result.stdout


@pytest.mark.parametrize(("name", "words"), [("crash", "crashed (Segmentation fault)"), ("hang", "hung for 2 s")])
def test_a_reader_that_crashes_or_hangs_fails_only_its_slide_until_the_next_run(cohort, tmp_path, name, words):
    slide = write_slide(tmp_path / f"{name}.svs", tissue(350, 350))
    write_bag(cohort["bags"] / f"{name}.h5", columns(350, 350))
    cohort["csv"].write_text(f"slide_id\ns0\n{name}\ns1\n")
    arguments = extract_arguments(cohort, "with_faulty_reader", hang_seconds=2)

    result = run("extract", *arguments)
    assert result.returncode == 1
    assert f"{name}: The worker {words}" in result.stdout
    assert "2 done, 1 failed" in result.stdout

    mended = slide.rename(tmp_path / "mended.svs")  # the reader's fault goes by the file's name
    cohort["csv"].write_text(f"slide_id,path\ns0,\n{name},{mended}\ns1,\n")
    assert run("extract", *arguments).returncode == 0
    assert_clean_result(cohort, "with_faulty_reader")


def test_only_a_slide_that_crashes_alone_is_given_up():
    crashes = CrashLog()
    for _ in range(10):
        crashes.death(crashes.fault_of(-signal.SIGTERM), ["a"])
        crashes.death("crashed", ["a", "b"])
    assert not crashes.history.given_up

    crashes.death("crashed", ["b"])
    assert list(crashes.history.given_up) == ["b"]

    with pytest.raises(RunError, match="loading the model"):
        for _ in range(3):
            crashes.death("crashed", [])


def test_each_gpu_gets_a_worker_and_a_share_of_the_cores():
    def shares(**options):
        runtimes = divide(Runtime(**options), ["cuda:0", "cuda:1"], 16)
        return [(runtime.device, runtime.threads) for runtime in runtimes]

    assert shares() == [("cuda:0", 8), ("cuda:1", 8)]
    assert shares(workers=3) == [("cuda:0", 5), ("cuda:1", 5), ("cuda:0", 5)]
    assert shares(data_parallel=True) == [("cuda:0,cuda:1", 16)]


def run_in_mount_namespace(script):
    """Run a shell script whose mounts no other process sees."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    trial = subprocess.run(shlex.join([*unshare, "true"]), shell=True, capture_output=True)
    if trial.returncode and not IN_CI:
        pytest.skip("no mount namespaces here")
    return subprocess.run([*unshare, "bash", "-c", script], capture_output=True, text=True, timeout=120)


def test_a_full_disk_or_read_only_folder_stops_the_run_and_loses_nothing_sealed(tmp_path):
    cohort = make_cohort(tmp_path, [700])
    out = cohort["out"]
    extracting = shlex.join(command("extract", *extract_arguments(cohort, "pixels", checkpoint_seconds=0)))

    # Five runs: on a read-only disk, on three that are too small, and on one that is large enough.
    result = run_in_mount_namespace(
        f"""mkdir {out}; mount -t tmpfs -o size=64k tmpfs /dev/shm
        mount -t tmpfs -o size=2m,ro tmpfs {out}; {extracting}; echo status=$?
        for size in 2m 7m 12m 30m; do
            mount -o remount,rw,size=$size {out}; {extracting}; echo status=$?
        done
        cp -r {out} {tmp_path}/copy"""
    )

    statuses = [line for line in result.stdout.splitlines() if line.startswith("status=")]
    assert statuses == ["status=2"] * 4 + ["status=0"]
    assert result.stderr.count("No space left") == 3
    assert result.stderr.count("Read-only") == 1
    assert result.stderr.count("Error") == 4
    assert "Traceback" not in result.stderr
    assert "This run: 0 patches" in result.stdout

    extract("pixels", **cohort)
    assert_same_outputs(tmp_path / "copy/pixels", out / "pixels")
    assert work_files(tmp_path / "copy") == []


def test_it_works_where_flock_fails(cohort, tmp_path):
    source = "#include <errno.h>\nint flock(int file, int how) { errno = ENOLCK; return -1; }"
    library = f"{tmp_path}/noflock.so"
    compiled = subprocess.run(f"cc -shared -fPIC -xc - -o {library}", shell=True, input=source, text=True)
    if compiled.returncode:
        pytest.skip("no C compiler")

    result = run("extract", *extract_arguments(cohort, checkpoint_seconds=0), env={"LD_PRELOAD": library})

    assert result.returncode == 0, result.stdout + result.stderr
    assert_clean_result(cohort)
