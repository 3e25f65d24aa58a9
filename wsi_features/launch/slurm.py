"""A job as a SLURM array whose tasks requeue themselves at the time limit."""

import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wsi_features.errors import RunError, brief
from wsi_features.job import Job
from wsi_features.store.files import storing

_WARNING_SECONDS = 120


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


def log_folder(job: Job) -> Path:
    return job.out.absolute() / "logs"


def script(job: Job, request: Request, arguments: Sequence[str]) -> str:
    """`arguments` follow `wsi-features`."""
    options = [
        "--job-name=wsi-features",
        f"--array=0-{request.workers - 1}",
        "--nodes=1",
        "--ntasks=1",
        f"--cpus-per-task={request.cpus}",
        f"--mem={request.memory}",
        f"--time={request.time}",
        *([f"--partition={request.partition}"] if request.partition else []),
        *([f"--gres=gpu:{request.gpus}"] if request.gpus != "0" else []),
        f"--signal=USR2@{min(_WARNING_SECONDS, _seconds(request.time) // 4) or _WARNING_SECONDS}",
        "--requeue",
        "--open-mode=append",
        f"--output={str(log_folder(job)).replace('%', '%%')}/%A_%a.log",
        *request.extra,
    ]
    command = shlex.join([*_program(), *arguments])
    return "\n".join(
        [
            "#!/bin/bash",
            *map(_directive, options),
            "",
            f"cd {shlex.quote(str(Path.cwd()))} || exit 2",
            "trap : USR2",
            f'srun --ntasks=1 ${{SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"}} {command}',
            "status=$?",
            "# Only the warning of the time limit leads to a requeue; scancel sends SIGTERM.",
            f'if [ "$status" -eq {128 + signal.SIGUSR2} ]; then scontrol requeue "$SLURM_JOB_ID"; fi',
            'exit "$status"',
            "",
        ]
    )


def submit(job: Job, text: str) -> str:
    """Check the job and fetch its weights here, where there is a network, and queue it. Returns the job's id."""
    from wsi_features.launch.worker import Worker

    Worker(replace(job, runtime=replace(job.runtime, device="cpu")), lambda _: None)
    with storing(log_folder(job)):
        log_folder(job).mkdir(parents=True, exist_ok=True)
    try:
        result = subprocess.run(["sbatch", "--parsable"], input=text, capture_output=True, text=True, check=False)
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
    """From a clone that is not installed, the package has to be named."""
    root = Path(__file__).parents[2]
    prefix = ["env", f"PYTHONPATH={root}"] if (root / "run_extract.py").exists() else []
    return [*prefix, sys.executable, "-m", "wsi_features"]


def _directive(option: str) -> str:
    """sbatch reads these lines itself, with quotes and backslashes but no expansion."""
    if not option.startswith("-") or not option.isprintable():
        raise RunError(f"{option!r} is not an sbatch option.", "Write it on one line, like --account=lab.")
    name, separator, value = re.split(r"(=|\s+|$)", option, maxsplit=1)
    if not re.fullmatch(r"[\w%@:,./+=-]*", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH {name}{separator}{value}"


def _seconds(time: str) -> int:
    """SLURM's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. 0 stands for no limit."""
    if time.lower() in ("infinite", "unlimited"):
        return 0
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)):
        raise RunError(f"--time cannot be {time!r}.", "Write it as SLURM does: 90, 4:00:00 or 2-00:00:00.")
    fields = list(map(int, match[2].split(":")))
    units = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    return int(match[1] or 0) * 86_400 + sum(field * unit for field, unit in zip(fields, units, strict=False))
