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
    others = {_name(option) for option in request.extra}
    memory = f"--mem-per-cpu={request.memory_per_cpu}" if request.memory_per_cpu else f"--mem={request.memory}"
    return [
        "--job-name=wsi-features",
        f"--array=0-{request.workers - 1}",
        "--nodes=1",
        "--ntasks=1",
        *([] if "--cpus-per-gpu" in others else [f"--cpus-per-task={request.cpus}"]),
        *([] if others & _MEMORY else [memory]),
        f"--time={request.time}",
        *([f"--partition={request.partition}"] if request.partition else []),
        *([] if request.gpus == "0" or others & _GPUS else [f"--gres=gpu:{request.gpus}"]),
        f"--signal=USR2@{min(_WARNING_SECONDS, _seconds(request.time) // 4) or _WARNING_SECONDS}",
        "--requeue",
        "--open-mode=append",
        f"--output={str(log_folder(out)).replace('%', '%%')}/%A_%a.log",
        *request.extra,
    ]


def overruling_variables(options: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    # sbatch lets its variables win over a script's own lines. These are set, and concern what the options say.
    names = {_SHORT.get(name, name) for name in map(_name, options)} | _GPUS
    names |= _MEMORY if names & _MEMORY else set()
    names |= {"--no-requeue", "--requeue", "--cpus-per-gpu"}
    variables = {_VARIABLES.get(name, name.lstrip("-").upper().replace("-", "_")) for name in names}
    return sorted(name for name in environment if name.startswith("SBATCH_") and name[7:] in variables)


def script(options: Sequence[str], arguments: Sequence[str]) -> str:
    """Write the batch script. `arguments` follow `wsi-features`."""
    command = shlex.join([*_program(), *arguments])
    return "\n".join(
        [
            "#!/bin/bash",
            *map(_directive, options),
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
    return result.stdout.split()[-1].partition(";")[0]


def _program() -> list[str]:
    # From a clone that is not installed, the package has to be named.
    root = Path(__file__).parents[2]
    prefix = ["env", f"PYTHONPATH={root}"] if (root / "run_extract.py").exists() else []
    return [*prefix, sys.executable, "-m", "wsi_features"]


def _name(option: str) -> str:
    return re.split(r"[=\s]", option)[0] if option.startswith("--") else option[:2]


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
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)):
        raise RunError(f"--time cannot be {time!r}.", "Write it as SLURM does: 90, 4:00:00 or 2-00:00:00.")
    fields = list(map(int, match[2].split(":")))
    units = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    return int(match[1] or 0) * 86_400 + sum(field * unit for field, unit in zip(fields, units, strict=False))
