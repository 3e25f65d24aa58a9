"""The submit command."""

import argparse
import os
import shlex

from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import flag
from wsi_features.base.remote.address import Address
from wsi_features.cli.options import given_options, whole_number
from wsi_features.jobs.job import Job


def add_slurm_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("SLURM (--workers is the size of the array; the rest is for each worker)")
    add = group.add_argument
    add("--partition", metavar="NAME")
    add("--gpus", metavar="[TYPE:]N", help="default: 1, or 0 with --device cpu")
    add("--cpus", "--cpus-per-task", metavar="N", type=whole_number("--cpus"), default=8, help="default: 8")
    memory = group.add_mutually_exclusive_group().add_argument
    memory("--mem", "--memory", metavar="SIZE", default="32G", help="default: 32G")
    memory("--mem-per-cpu", metavar="SIZE", help="in place of --mem")
    add("--time", metavar="LIMIT", default="4:00:00", help="at which it requeues itself (default: 4:00:00)")
    add("--sbatch", metavar="OPTION", action="append", default=[], help="any other, as in --sbatch=--account=lab")
    add("--dry-run", action="store_true", help="print the script, and neither fetch nor submit")
    add("further", nargs="*", metavar="-- OPTION", help="further sbatch options may also follow a --")


def submit(arguments: argparse.Namespace) -> int:
    from wsi_features.cli.text import console
    from wsi_features.launch import slurm

    options = given_options(arguments)
    command = arguments.command.partition(" ")[2] or "extract"
    job = Job.from_options(command, **options)
    if job.inputs.shard:
        raise RunError("With --shard, every task of the array would take the same part.", "Leave it out.")
    slides = job.inputs.slides
    if isinstance(slides, Address) and (slides.query or slides.user):
        raise RunError(
            "SLURM would store the key that is in --slides.", "Put signed addresses in the list's path column."
        )
    default_gpus = "0" if job.runtime.device == "cpu" else "1"
    request = slurm.Request(
        workers=job.runtime.workers or 1,
        gpus=arguments.gpus or default_gpus,
        cpus=arguments.cpus,
        memory=arguments.mem,
        time=arguments.time,
        partition=arguments.partition,
        extra=[*arguments.sbatch, *_paired(arguments.further)],
        memory_per_cpu=arguments.mem_per_cpu,
    )
    sbatch_options = slurm.sbatch_options(job.out, request)
    # With one mark for all, a requeued task does not redo what this submission has already redone.
    task_options = options | {"workers": None, "redo": job.redo}
    script = slurm.script(sbatch_options, [command, *_as_arguments(task_options)])
    ignored = slurm.overruling_variables(sbatch_options, os.environ)
    if ignored:
        what = "would overrule this script; unset before sbatch" if arguments.dry_run else "are set, and are ignored"
        console(errors=True).print(f"Warning: these variables {what}: {', '.join(ignored)}.", style="yellow")
    if arguments.dry_run:
        print(script, end="")
        return 0
    number = slurm.submit(job, script, ignored)
    out = shlex.quote(str(getattr(arguments, "dest", job.out)))
    print(f"Submitted job {number}, with {request.workers} worker(s).")
    print(f"  Queue:     squeue --job {number}")
    print(f"  Progress:  wsi-features status {out}")
    print(f"  Logs:      tail -f {shlex.quote(str(slurm.log_folder(job.out)))}/{number}_*.log")
    print(f"  Stop:      scancel {number}")
    return 0


def _paired(words: list[str]) -> list[str]:
    """Join each option with the values that follow it, so that `--qos high` is one option."""
    options: list[str] = []
    for word in words:
        if options and not word.startswith("-"):
            options[-1] += f" {word}"
        else:
            options.append(word)
    return options


def _as_arguments(options: dict[str, object]) -> list[str]:
    arguments = []
    for name, setting in options.items():
        values = setting if isinstance(setting, list) else [setting]
        for value in values:
            if value is True:
                arguments.append(flag(name))
            elif value is not None:
                arguments.append(f"{flag(name)}={value}")
    return arguments
