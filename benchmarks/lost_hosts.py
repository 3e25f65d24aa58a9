"""The kill benchmark on real network file systems, where each kill takes a whole host."""

import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.cohorts import TINY, make_cohort
from benchmarks.hosts import has_sshfs, moosefs, sshfs
from benchmarks.measure import ours, print_table
from benchmarks.resilience import TINY_ENCODER, compare

_HOSTS = 3
_DAYS_AHEAD = [0, 1, -1]
_OPTIONS = [
    "--encoder",
    TINY_ENCODER,
    "--backend=eager",
    "--threads=1",
    "--checkpoint-seconds=0.1",
    "--lease-seconds=4",
]


def lost_hosts(root, arguments):
    if not has_sshfs():
        sys.exit("This suite needs root and sshfs.")
    cohort = make_cohort(root, TINY, 40, 900)
    reference = root / "unbroken"
    shutil.rmtree(reference, ignore_errors=True)
    subprocess.run(ours(cohort, reference, *_OPTIONS), check=True, capture_output=True)
    servers = {"sshfs": sshfs}
    if shutil.which("mfsmaster"):
        servers["MooseFS"] = moosefs
    table = []
    all_faults = []
    for name, serve in servers.items():
        shutil.rmtree(root / name, ignore_errors=True)
        killed = 0
        cohorts = 0
        rows = 0
        faults = []
        with serve(root / name) as storage:
            while killed < arguments.host_kills:
                out = storage.path / f"out{cohorts}"
                copy = root / name / f"copy{cohorts}"
                killed += _kill_until_done(storage, ours(cohort, out, *_OPTIONS), random.Random(cohorts), faults)
                storage.run("reader", ["cp", "-r", out, copy]).check_returncode()
                # A host that is killed just before the end still seems alive. The next run clears its lease away.
                for lease in copy.glob(".work/runs/*.lease"):
                    lease.unlink()
                rows += compare(copy, reference, faults)
                cohorts += 1
        table.append([name, killed, cohorts, f"{rows:,}", len(faults)])
        all_faults += faults
    header = [
        "",
        "Hosts killed",
        "Cohorts finished",
        "Rows compared",
        "Wrong or lost rows, failures and files left over",
    ]
    print_table("Lost hosts", header, table)
    if all_faults:
        sys.exit("\n".join(all_faults))


def _kill_until_done(storage, command, dice, faults):
    """Kill one working host after another, and replace it, until one of them finishes. Return the number killed."""
    started = 0

    def start():
        nonlocal started
        started += 1
        log = Path(storage.path.parent, f"node{started}.log")
        with log.open("w") as file:
            return storage.start(f"node{started}", command, dice.choice(_DAYS_AHEAD), stdout=file), log

    hosts = [start() for _ in range(_HOSTS)]
    while all(host.poll() is None for host, _ in hosts):
        oldest, log = hosts[0]
        while oldest.poll() is None and "patches" not in log.read_text():
            time.sleep(0.1)
        time.sleep(dice.uniform(0, 3))
        if oldest.poll() is None:
            oldest.kill()
            oldest.wait()
            hosts = [*hosts[1:], start()]
    faults += [log.read_text() for host, log in hosts if host.wait()]
    return started - _HOSTS
