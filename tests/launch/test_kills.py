"""Real processes, real signals."""

import json
import os
import random
import shlex
import signal
import subprocess
import time
from contextlib import ExitStack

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
    cohort, meter, dice = make_cohort(tmp_path, [1350, 700, 400]), Meter(tmp_path, 0.01), random.Random(0)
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
    assert meter.rows <= 441 + 100 + 36 + kills * (0.2 / 0.01 + 4)
    assert_clean_result(cohort)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR2])
def test_a_signal_seals_the_open_part_and_releases_the_claim(tmp_path, number):
    cohort, meter = make_cohort(tmp_path, [1350]), Meter(tmp_path, 0.02)
    with running("extract", *extract_arguments(cohort), env=meter.env, fresh=number == signal.SIGINT) as process:
        meter.wait_for(40)
        assert json.loads(run("status", cohort["out"], "--json").stdout)[0]["state"] == "running"
        children = psutil.Process(process.pid).children(recursive=True)
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)  # Ctrl-C goes to the whole group
        assert process.wait(6) == 128 + number and "Traceback" not in process.stdout.read()
        assert not any(map(alive, children))
    (part,) = work_files(cohort["out"])
    assert int(part.stem.partition(".0-")[2]) >= meter.rows - 24
    extract(**cohort)
    assert_clean_result(cohort)


def test_commands_that_share_a_folder_divide_the_work_and_each_waits_for_all_of_it(tmp_path):
    cohort, meter = make_cohort(tmp_path, [1350, 1000, 700, 700, 400]), Meter(tmp_path, 0.006)
    with ExitStack() as stack:
        processes = [
            stack.enter_context(running("extract", *extract_arguments(cohort), env=meter.env)) for _ in range(2)
        ]
        wait_until(lambda: any(process.poll() is not None for process in processes))
        assert len(list(cohort["out"].glob("means/pt_files/*"))) == 5
        assert [process.wait(30) for process in processes] == [0, 0]
        assert not any("This run: 0 patches" in process.stdout.read() for process in processes)
    assert meter.rows == 441 + 225 + 100 + 100 + 36
    assert_clean_result(cohort)


def test_workers_killed_at_random_are_replaced_and_no_slide_is_blamed(tmp_path):
    cohort, meter, dice = make_cohort(tmp_path, [1500, 1100, 700, 400]), Meter(tmp_path, 0.012), random.Random(1)
    with running("extract", *extract_arguments(cohort, workers=3, checkpoint_seconds=0.2), env=meter.env) as process:
        for _ in range(5):
            meter.wait_for(dice.randint(50, 100))
            dice.choice(psutil.Process(process.pid).children()).kill()
        output, _ = process.communicate(timeout=120)
    assert process.returncode == 0 and "4 done" in output and "was killed" in output
    assert_clean_result(cohort)


@pytest.mark.parametrize("woken", ["while the other runs", "after the other has finished"])
def test_a_worker_suspended_past_its_lease_does_no_harm_when_it_wakes(tmp_path, woken):
    cohort, meter = make_cohort(tmp_path, [1100, 400]), Meter(tmp_path, 0.007)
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
            assert (sleeper.returncode, other.wait(60)) == (0, 0) and "hung" not in output, output
    assert_clean_result(cohort)


@pytest.mark.parametrize(("sleeps", "other"), [("tile", "tile"), ("extract", "tile"), ("extract", "extract")])
def test_a_run_that_wakes_after_the_grid_has_changed_stops_and_harms_nothing(tmp_path, sleeps, other):
    for number in range(40 if sleeps == "tile" else 3):
        write_slide(tmp_path / "slides" / f"s{number}.svs", tissue(1100, 1100, number))
    meter, options = Meter(tmp_path, 0.01), {"slides": tmp_path / "slides", "out": (out := tmp_path / "out")}
    first = extract_arguments(options, patch_size=64, lease_seconds=2, threads=1)
    second = extract_arguments(options, "small", patch_size=128, lease_seconds=2)
    with running(sleeps, *first, env=meter.env) as sleeper:
        wait_until(lambda: meter.rows if sleeps == "extract" else any(out.glob("patches/*.h5")))
        os.killpg(sleeper.pid, signal.SIGSTOP)
        time.sleep(2.1)
        assert run(other, *second, "--overwrite").returncode == 0
        os.killpg(sleeper.pid, signal.SIGCONT)
        output, _ = sleeper.communicate(timeout=60)
    assert sleeper.returncode == 2 and "Another run has changed the grid" in output, output
    assert not any(out.glob("means/h5_files/*")) and not work_files(out, ".part")
    result = run(other, *second)
    assert result.returncode == 0 and "This run: 0 patches" in result.stdout


@pytest.mark.parametrize(("name", "words"), [("crash", "crashed (Segmentation fault)"), ("hang", "hung for 2 s")])
def test_a_reader_that_crashes_or_hangs_fails_only_its_slide_until_the_next_run(cohort, tmp_path, name, words):
    slide = write_slide(tmp_path / f"{name}.svs", tissue(350, 350))
    write_bag(cohort["bags"] / f"{name}.h5", columns(350, 350))
    cohort["csv"].write_text(f"slide_id\ns0\n{name}\ns1\n")
    arguments = extract_arguments(cohort, "with_faulty_reader", hang_seconds=2)
    result = run("extract", *arguments)
    assert (
        result.returncode == 1
        and f"{name}: The worker {words}" in result.stdout
        and "2 done, 1 failed" in result.stdout
    )
    cohort["csv"].write_text(f"slide_id,path\ns0,\n{name},{slide.rename(tmp_path / 'mended.svs')}\ns1,\n")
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
        return [(item.device, item.threads) for item in divide(Runtime(**options), ["cuda:0", "cuda:1"], 16)]

    assert shares() == [("cuda:0", 8), ("cuda:1", 8)]
    assert shares(workers=3) == [("cuda:0", 5), ("cuda:1", 5), ("cuda:0", 5)]
    assert shares(data_parallel=True) == [("cuda:0,cuda:1", 16)]


def with_own_mounts(script):
    if subprocess.run("unshare --map-root-user --mount true", shell=True, capture_output=True).returncode and not IN_CI:
        pytest.skip("no mount namespaces here")
    return subprocess.run(
        ["unshare", "--map-root-user", "--mount", "bash", "-c", script], capture_output=True, text=True, timeout=120
    )


def test_a_full_disk_or_read_only_folder_stops_the_run_and_loses_nothing_sealed(tmp_path):
    cohort = make_cohort(tmp_path, [700])
    out = cohort["out"]
    line = shlex.join(command("extract", *extract_arguments(cohort, "pixels", checkpoint_seconds=0)))
    result = with_own_mounts(
        f"""mkdir {out}; mount -t tmpfs -o size=64k tmpfs /dev/shm
        mount -t tmpfs -o size=2m,ro tmpfs {out}; {line}; echo status=$?
        for size in 2m 7m 12m 30m; do
            mount -o remount,rw,size=$size {out}; {line}; echo status=$?
        done
        cp -r {out} {tmp_path}/copy"""
    )
    assert [line for line in result.stdout.splitlines() if line.startswith("status=")] == ["status=2"] * 4 + [
        "status=0"
    ]
    assert result.stderr.count("No space left") == 3 and result.stderr.count("Read-only") == 1
    assert result.stderr.count("Error") == 4 and "Traceback" not in result.stderr
    assert "This run: 0 patches" in result.stdout
    extract("pixels", **cohort)
    assert_same_outputs(tmp_path / "copy/pixels", out / "pixels")
    assert work_files(tmp_path / "copy") == []


def test_it_works_where_flock_fails(cohort, tmp_path):
    source = "#include <errno.h>\nint flock(int file, int how) { errno = ENOLCK; return -1; }"
    if subprocess.run(
        f"cc -shared -fPIC -xc - -o {tmp_path}/noflock.so", shell=True, input=source, text=True
    ).returncode:
        pytest.skip("no C compiler")
    result = run(
        "extract", *extract_arguments(cohort, checkpoint_seconds=0), env={"LD_PRELOAD": f"{tmp_path}/noflock.so"}
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert_clean_result(cohort)
