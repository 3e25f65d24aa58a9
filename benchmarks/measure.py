"""Running commands in turn, and reporting what they took."""

import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Measurement:
    seconds: float
    megabytes: float
    files: int


def measure(command) -> Measurement:
    """Wall time of the whole command, and the peaks of its processes' summed memory (PSS) and open files."""
    megabytes = 0
    files = 0
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        while True:
            try:
                process.wait(0.5)
                break
            except subprocess.TimeoutExpired:
                with contextlib.suppress(psutil.Error):
                    head = psutil.Process(process.pid)
                    family = [head, *head.children(recursive=True)]
                    megabytes = max(megabytes, sum(member.memory_full_info().pss for member in family) / 1e6)
                    files = max(files, sum(member.num_fds() for member in family))
        seconds = time.perf_counter() - began
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()[-3000:]}")
    return Measurement(seconds, megabytes, files)


def interleave(commands: dict, outs: dict, rounds: int) -> dict:
    """Each command once a round, so that a drift in speed hits all alike. Its folder in `outs` is emptied first."""
    results = {name: [] for name in commands}
    for number in range(rounds):
        for name, command in commands.items():
            if name in outs:
                shutil.rmtree(outs[name], ignore_errors=True)
            results[name].append(measure(command))
            print(f"  round {number + 1}: {name}: {results[name][-1].seconds:.1f} s", file=sys.stderr, flush=True)
    return results


def ours(cohort: Path, out: Path, *options) -> list:
    inputs = ["--csv", cohort / "list.csv", "--slides", cohort / "slides", "--bags", cohort]
    return [sys.executable, "-m", "wsi_features", "extract", *inputs, "--out", out, *options]


def on_stand_in(command: list, seconds_a_patch: float, values: int) -> list:
    """A command that `ours` has made."""
    return [sys.executable, "-m", "benchmarks.stand_in", seconds_a_patch, values, *command[3:]]


def last_line(command: list):
    """Run it, and read the JSON that it prints last."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=Path(__file__).parents[1])
    if result.returncode:
        sys.exit(f"{command} failed:\n{(result.stdout + result.stderr)[-3000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def spread(values, digits=1) -> str:
    values = list(values)
    middle = f"{statistics.median(values):,.{digits}f}"
    return f"{middle} ({min(values):,.{digits}f} to {max(values):,.{digits}f})" if len(values) > 1 else middle


def print_table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
