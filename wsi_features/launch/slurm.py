"""A job as a SLURM array whose tasks requeue themselves at the time limit."""

import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wsi_features.base.errors import RunError, brief
from wsi_features.jobs.job import Job
from wsi_features.store.cohort_table import SUBMISSION_VARIABLE
from wsi_features.store.files import make_folder, storing

_WARNING_SECONDS = 120
_THIS_TASK = "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"  # the last task's own id is that of the whole array
_MEMORY = {"--mem", "--mem-per-cpu", "--mem-per-gpu"}
_GPUS = {"--gres", "--gpus", "-G", "--gpus-per-node", "--gpus-per-task"}
_SHORT = {
    "-A": "--account",
    "-p": "--partition",
    "-q": "--qos",
    "-C": "--constraint",
    "-e": "--error",
    "-M": "--clusters",
}
_VARIABLES = {"--array": "ARRAY_INX", "--time": "TIMELIMIT", "--mem": "MEM_PER_NODE"}  # the others are named alike


@dataclass(frozen=True)
class Request:
    """What each task of the array asks for. `extra` holds further sbatch options, which win over ours."""

    workers: int
    gpus: str
    cpus: int
    memory: str
    time: str
    partition: str | None = None
    extra: Sequence[str] = ()
    memory_per_cpu: str | None = None


def log_folder(out: Path) -> Path:
    return out.absolute() / "logs"


def sbatch_options(out: Path, request: Request) -> list[str]:
    """Return our options for sbatch, less those that the user's own would clash with, and then the user's."""
    extra_names = {_name(option) for option in request.extra}
    options = ["--job-name=wsi-features", f"--array=0-{request.workers - 1}", "--nodes=1", "--ntasks=1"]
    if "--cpus-per-gpu" not in extra_names:
        options.append(f"--cpus-per-task={request.cpus}")
    if not extra_names & _MEMORY:
        memory = f"--mem-per-cpu={request.memory_per_cpu}" if request.memory_per_cpu else f"--mem={request.memory}"
        options.append(memory)
    options.append(f"--time={request.time}")
    if request.partition:
        options.append(f"--partition={request.partition}")
    if request.gpus != "0" and not extra_names & _GPUS:
        options.append(f"--gres=gpu:{request.gpus}")
    warning_seconds = min(_WARNING_SECONDS, _seconds(request.time) // 4) or _WARNING_SECONDS
    logs = str(log_folder(out)).replace("%", "%%")
    options += [f"--signal=USR2@{warning_seconds}", "--requeue", "--open-mode=append", f"--output={logs}/%A_%a.log"]
    return [*options, *request.extra]


def overruling_variables(options: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """List the SBATCH_ variables that are set and concern these options. sbatch lets them win over the script."""
    written = [_name(option) for option in options]
    names = {_SHORT.get(name, name) for name in written} | _GPUS
    if names & _MEMORY:
        names |= _MEMORY
    names |= {"--no-requeue", "--requeue", "--cpus-per-gpu"}
    return sorted({_variable_of(name) for name in names} & environment.keys())


def _variable_of(option_name: str) -> str:
    usual = option_name.lstrip("-").upper().replace("-", "_")
    return "SBATCH_" + _VARIABLES.get(option_name, usual)


def script(options: Sequence[str], arguments: Sequence[str]) -> str:
    """Write the batch script. `arguments` follow `wsi-features`."""
    command = shlex.join([*_program(), *arguments])
    return "\n".join(
        [
            "#!/bin/bash",
            *(_directive(option) for option in options),
            "",
            f"cd {shlex.quote(str(Path.cwd()))} || exit 2",
            f'export {SUBMISSION_VARIABLE}="$SLURM_ARRAY_JOB_ID"',
            "trap : USR2",
            f'srun --ntasks=1 ${{SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"}} {command}',
            "status=$?",
            "# Only the warning of the time limit leads to a requeue; scancel sends SIGTERM.",
            f'if [ "$status" -eq {128 + signal.SIGUSR2} ]; then scontrol requeue "{_THIS_TASK}"; fi',
            'exit "$status"',
            "",
        ]
    )


def submit(job: Job, text: str, ignored: Collection[str]) -> str:
    """Check the job and fetch its weights here, where there is a network, and queue it. Returns the job's id.

    `ignored` are variables that sbatch must not see.
    """
    from wsi_features.jobs.worker import Worker

    Worker(replace(job, runtime=replace(job.runtime, device="cpu")), lambda _: None)
    with storing(log_folder(job.out)):
        make_folder(log_folder(job.out))
    # Inside another job, its memory variables would reach our srun, which refuses a mixture of them.
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ignored and not name.startswith("SLURM_MEM_PER_")
    }
    try:
        result = subprocess.run(
            ["sbatch", "--parsable"], input=text, env=environment, capture_output=True, text=True, check=False
        )
    except OSError as error:
        raise RunError(
            f"Cannot run sbatch: {brief(error)}.", "Submit from a login node, or print the script with --dry-run."
        ) from error
    if result.returncode:
        said = " ".join(result.stderr.replace("sbatch: error:", "").split())
        raise RunError(
            f"sbatch refused the job: {said}", "Check --partition, --gpus, --cpus, --mem and --time with sinfo."
        )
    job_id, _, _cluster = result.stdout.split()[-1].partition(";")
    return job_id


def _program() -> list[str]:
    # From a clone that is not installed, the package has to be named.
    root = Path(__file__).parents[2]
    prefix = ["env", f"PYTHONPATH={root}"] if (root / "run_extract.py").exists() else []
    return [*prefix, sys.executable, "-m", "wsi_features"]


def _name(option: str) -> str:
    """Return an option without its value: --mem for --mem=4G, and -p for -pgpu."""
    if option.startswith("--"):
        return re.split(r"[=\s]", option)[0]
    return option[:2]


def _directive(option: str) -> str:
    # sbatch reads these lines itself, with quotes and backslashes but no expansion.
    if not option.startswith("-") or not option.isprintable():
        raise RunError(f"{option!r} is not an sbatch option.", "Write it on one line, like --account=lab.")
    name, separator, value = re.split(r"(=|\s+|$)", option, maxsplit=1)
    if not re.fullmatch(r"[\w%@:,./+=-]*", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH {name}{separator}{value}"


def _seconds(time: str) -> int:
    """Read a time in one of SLURM's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. 0 stands for no limit."""
    if time.lower() in ("infinite", "unlimited"):
        return 0
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)
    if not match:
        raise RunError(f"--time cannot be {time!r}.", "Write it as SLURM does: 90, 4:00:00 or 2-00:00:00.")
    days, clock = match.groups()
    fields = [int(field) for field in clock.split(":")]
    starts_with_hours = days or len(fields) == 3
    units = (3600, 60, 1) if starts_with_hours else (60, 1)
    seconds = sum(field * unit for field, unit in zip(fields, units, strict=False))
    return int(days or 0) * 86_400 + seconds
