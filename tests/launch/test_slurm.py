import json
import os
import re
import subprocess

import pytest

from tests.inputs import read_tar, samples, write_tar
from tests.support import IN_CI, assert_clean_result, extract_arguments, make_cohort, run, wait_until, work_files
from wsi_features import load_vectors
from wsi_features.launch.slurm import _seconds

needs_slurm = pytest.mark.skipif(
    not os.environ.get("WSI_FEATURES_TEST_SLURM") and not IN_CI, reason="run it under .ci/with-slurm"
)
pytestmark = pytest.mark.xdist_group("slurm")  # its one node has room for one test
AWKWARD = "a b'\"$(touch x)`touch y`;#%j"


def slurm(*words):
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout


def show_job(job):
    return slurm("scontrol", "show", "job", job)


def job_id(result):
    return re.search(r"job (\d+)", result.stdout)[1]


def submit(cohort, *more, **options):
    arguments = extract_arguments(cohort, cpus=1, mem="1G", **options)
    result = run("submit", *arguments, *more, env={"TEST_ROW_SECONDS": "0.03"})
    assert result.returncode == 0, result.stderr
    assert "squeue" in result.stdout, result.stderr
    return job_id(result)


def wait_until_two_slides_have_parts(cohort):
    wait_until(lambda: len({path.parent for path in work_files(cohort["out"], ".part")}) == 2)


def wait_for_end(job):
    wait_until(lambda: not slurm("squeue", "--noheader", "--jobs", job), 200)


def logs(cohort):
    return "".join(path.read_text() for path in (cohort["out"] / "logs").iterdir())


@needs_slurm
def test_an_array_that_is_warned_in_mid_slide_requeues_itself_and_finishes(tmp_path):
    cohort = make_cohort(tmp_path, [1350, 1350, 400]) | {"out": tmp_path / AWKWARD}
    job = submit(cohort, "--overwrite", f"--sbatch=--comment={AWKWARD}", workers=2, checkpoint_seconds=0.2)
    wait_until_two_slides_have_parts(cohort)
    assert f"Comment={AWKWARD}" in show_job(job)

    slurm("scancel", "--signal=USR2", job)
    wait_for_end(job)

    text = logs(cohort)
    assert text.count("Stopped by SIGUSR2") == 2, text
    assert "means: 3 done" in text, text
    embedded = sum(int(count) for count in re.findall(r"This run: (\d+) patch", text))
    assert embedded <= 441 * 2 + 36  # no patch twice
    assert show_job(job).count("JobState=COMPLETED") == 2
    assert_clean_result(cohort)


@needs_slurm
def test_scancel_does_not_requeue(tmp_path):
    cohort = make_cohort(tmp_path, [1350])
    job = submit(cohort, checkpoint_seconds=0.2)
    wait_until(lambda: work_files(cohort["out"], ".part"))

    slurm("scancel", job)
    wait_for_end(job)

    assert "JobState=CANCELLED" in show_job(job)
    assert json.loads(run("status", cohort["out"], "--json").stdout)[0]["state"] == "pending"


@needs_slurm
def test_an_array_makes_several_grids_and_then_their_vectors(tmp_path):
    cohort = make_cohort(tmp_path, [400, 300])
    options = {"csv": cohort["csv"], "out": tmp_path / "out"}

    job = submit(options, "--grid", "64@0.5", "--grid", "64@1", workers=2, slide_encoder="mean")
    wait_for_end(job)

    assert [load_vectors(path).shape for path in options["out"].glob("*mpp")] == [(2, 12)] * 2, logs(options)


@needs_slurm
def test_other_inputs_are_submitted_too(tmp_path):
    for number in range(2):
        write_tar(tmp_path / f"{number}.tar", samples(3, number))
    options = {"src": tmp_path, "dest": tmp_path / "dest", "key": "e", "cpus": 1, "mem": "1G", "workers": 2}

    result = run("submit", "shards", *extract_arguments(options))
    wait_for_end(job_id(result))

    assert list(read_tar(tmp_path / "dest/0.tar"))[-1] == "s0_2.e.npy"
    assert list(read_tar(tmp_path / "dest/1.tar"))[-1] == "s1_2.e.npy"


@needs_slurm
def test_a_refusal_by_sbatch_is_passed_on(cohort):
    result = run("submit", *extract_arguments(cohort, partition="nowhere"))
    assert result.returncode == 2
    assert "nvalid partition" in result.stderr


def test_users_text_stays_text_in_the_script(tmp_path):
    words = ["--csv", AWKWARD, "--id-column=-x\n#SBATCH --y", "--workers", 4, "--gpus", "a100:1", "--time", "2-00"]
    script = run("submit", *words, "--dry-run", "--", "--qos", "high", cwd=tmp_path).stdout
    for option in ("--array=0-3", "--gres=gpu:a100:1", "--signal=USR2@120", "--requeue", "--qos high"):
        assert f"\n#SBATCH {option}\n" in script

    printing_srun = "srun() { printf '%s\\0' \"$@\"; }\n"
    echo = subprocess.run(["bash", "-c", printing_srun + script], capture_output=True, text=True)
    assert echo.stdout.split("\0")[-4:] == ["extract", f"--csv={AWKWARD}", "--id-column=-x\n#SBATCH --y", ""]
    assert list(tmp_path.iterdir()) == []

    assert run("submit", "--csv", "x", "--partition", "a\ntouch x", "--dry-run").returncode == 2


def test_slurms_forms_of_time():
    forms = {"5": 300, "5:30": 330, "1:00:05": 3605, "1-2": 93_600, "1-2:03": 93_780, "1-2:03:04": 93_784}
    for text, seconds in forms.items():
        assert _seconds(text) == seconds


@needs_slurm
def test_the_last_task_requeues_only_itself_and_our_flags_beat_sbatchs_variables(tmp_path):
    cohort = make_cohort(tmp_path, [1350, 1350])
    arguments = extract_arguments(cohort, cpus=1, mem_per_cpu="500M", time="30", workers=2, checkpoint_seconds=0.2)
    variables = {"SBATCH_TIMELIMIT": "7", "SBATCH_MEM_PER_NODE": "1G", "SBATCH_NO_REQUEUE": "1", "SBATCH_WCKEY": ""}

    result = run("submit", *arguments, env={"TEST_ROW_SECONDS": "0.03"} | variables)
    assert "ignored: SBATCH_MEM_PER_NODE, SBATCH_NO_REQUEUE, SBATCH_TIMELIMIT." in result.stderr

    job = job_id(result)
    last_task = f"{job}_1"
    wait_until_two_slides_have_parts(cohort)
    description = show_job(last_task)
    assert "TimeLimit=00:30" in description
    assert "MinMemoryCPU=500M" in description
    assert f"JobId={job} " in description  # its id is that of the whole array

    slurm("scancel", "--signal=USR2", last_task)
    wait_until(lambda: "Restarts=1" in show_job(last_task))
    assert "Restarts=0" in show_job(f"{job}_0")

    slurm("scancel", job)
    wait_for_end(job)


def test_other_ways_to_ask_for_memory_and_gpus_replace_ours(tmp_path):
    script = run("submit", "--csv", "x", "--dry-run", "--", "--mem-per-gpu=9G", "--gpus-per-node", 2).stdout
    assert "--mem=" not in script
    assert "--gres" not in script
    assert "#SBATCH --mem-per-gpu=9G" in script
