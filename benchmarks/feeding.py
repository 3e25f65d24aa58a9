"""Whether one worker can keep a GPU busy: across slides, and within the GIL."""

import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks import cohorts
from benchmarks.cohorts import make_cohort
from benchmarks.measure import last_line, measure, on_stand_in, ours, print_table, spread
from benchmarks.reading import free, fresh, with_options

_SAMPLES_A_SECOND = 250


def feeding(root, arguments):
    """The slides have no bags, so each is tiled while the one before it is on the device."""
    cohort, shares = make_cohort(root, cohorts.JPEG_20X, 4, 12_000), []
    for _ in range(arguments.rounds):
        command = fresh(with_options(*free("free")), cohort, root)
        del command[command.index("--bags") : command.index("--bags") + 2]
        result = last_line(on_stand_in(command, 1 / arguments.device_rate, 1536))
        shares.append(100 * result["patches"] / arguments.device_rate / result["seconds"])
    row = [f"{arguments.device_rate:,} patches/s", f"{result['patches']:,}", spread(shares)]
    print_table("A stand-in device, over 4 slides", ["Device", "Patches", "Busy, %"], [row])


def core_seconds(root, arguments):
    """Added patches for each second of CPU while feeding a device, here and in the checkout that --beside names."""
    checkouts, rows = [Path(__file__).parents[1], *filter(None, [arguments.beside])], []

    def cpu_seconds(checkout, kind, patches):
        command = fresh(with_options(*free("free")), make_cohort(root, kind, 1, patches), root)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(list(map(str, on_stand_in(command, 0, 48))), capture_output=True, cwd=checkout, check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    def rate(checkout, kind, patches):
        return (patches - 50) / (cpu_seconds(checkout, kind, patches) - cpu_seconds(checkout, kind, 50))

    for kind, patches in ((cohorts.JPEG_20X, 12_000), (cohorts.JPEG_40X, 6000)):
        own, *others = np.transpose(
            [[rate(checkout, kind, patches) for checkout in checkouts] for _ in range(arguments.rounds)]
        )
        beside = [spread(others[0], 0), spread(own / others[0], 2)] if others else ["", ""]
        rows.append([kind, spread(own, 0), *beside])
    print_table("Patches for each core-second", ["", "This version", "The other", "Ratio"], rows)


def grids(root, arguments):
    """Seconds of feeding a device that takes no time, once the slide is tiled. Both grids read level 0."""
    rows = []
    for kind, patches in ((cohorts.JPEG_20X, 12_000), (cohorts.JPEG_2000, 3000)):
        cohort = make_cohort(root, kind, 1, patches)

        def seconds(*asked, cohort=cohort):
            command = fresh(with_options(*free("free"), *(f"--grid={grid}" for grid in asked)), cohort, root)
            del command[command.index("--bags") : command.index("--bags") + 2]
            measure([*command[:3], "tile", *command[4:]])
            return last_line(on_stand_in(command, 0, 48))["seconds"]

        turns = [
            (seconds("256@0.5"), seconds("512@0.5"), seconds("256@0.5", "512@0.5")) for _ in range(arguments.rounds)
        ]
        fine, coarse, both = np.array(turns).T
        rows.append([kind, *map(spread, (fine, coarse, both)), spread(both / fine, 2)])
    print_table("Two grids, in seconds", ["", "256 px", "512 px", "Both", "Times 256 px alone"], rows)


def gil(root, arguments):
    """py-spy's samples of the thread that holds the GIL. One thread reads, or waits for a core would count too."""

    def held_seconds(kind, patches):
        shutil.rmtree(root / "run", ignore_errors=True)
        command = ours(make_cohort(root, kind, 1, patches), root / "run", *free("free"), "--threads", 1)
        spy = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking", "--format", "raw"]
        spy += ["--rate", _SAMPLES_A_SECOND, "--output", root / "samples", "--", *on_stand_in(command, 0, 1536)]
        subprocess.run(list(map(str, spy)), capture_output=True, cwd=Path(__file__).parents[1])
        stacks = [line.rsplit(" ", 1) for line in (root / "samples").read_text().splitlines()]
        # Start-up is on the main thread, outside the pipeline.
        ours_alone = (int(count) for stack, count in stacks if "Pipeline" in stack or "Thread._bootstrap" in stack)
        return sum(ours_alone) / _SAMPLES_A_SECOND

    rows = []
    for kind, patches in ((cohorts.JPEG_20X, 12_000), (cohorts.JPEG_40X, 6000), (cohorts.FRACTIONAL, 6000)):
        seconds = np.array([held_seconds(kind, patches) for _ in range(arguments.rounds)])
        rows.append([kind, spread(1e6 * seconds / patches, 0)])
    print_table("The GIL", ["", "µs a patch"], rows)
