"""Whether one worker can keep a GPU busy: across slides, and within the GIL."""

import os
import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import simplejpeg

from benchmarks import cohorts
from benchmarks.cohorts import encoded_tiles, make_cohort
from benchmarks.measure import last_line, measure, on_stand_in, ours, print_table, spread
from benchmarks.reading import free, fresh, with_options
from benchmarks.stand_in import RESNET_LAUNCHES, UNI_LAUNCHES
from wsi_features.base.cores import usable_cores

_SAMPLES_A_SECOND = 250
_DECODING_PASSES = 80
_FED_SLIDES = ((cohorts.JPEG_20X, 24_000), (cohorts.JPEG_40X, 12_000), (cohorts.DICOM, 36_000), (cohorts.NDPI, 36_000))


def feeding(root, arguments):
    """The slides have no bags, so each is tiled while the one before it is on the device."""
    cohort = make_cohort(root, cohorts.JPEG_20X, 4, 12_000)
    rows = []
    for launches in (RESNET_LAUNCHES, UNI_LAUNCHES):
        shares = []
        for _ in range(arguments.rounds):
            command = fresh(with_options(*free("free")), cohort, root)
            del command[command.index("--bags") : command.index("--bags") + 2]
            command = on_stand_in(command, 1 / arguments.device_rate, 1536)
            command.insert(3, f"--launches={launches}")
            result = last_line(command)
            shares.append(100 * result["patches"] / arguments.device_rate / result["seconds"])
        rows.append([f"{arguments.device_rate:,} patches/s", launches, f"{result['patches']:,}", spread(shares)])
    print_table("A stand-in device, over 4 slides", ["Device", "Launches a batch", "Patches", "Busy, %"], rows)


def core_seconds(root, arguments):
    """The CPU time of an added patch while feeding a device, here and in the checkout that --beside names."""
    checkouts = [Path(__file__).parents[1]]
    if arguments.beside:
        checkouts.append(arguments.beside)

    def cpu_seconds(checkout, kind, patches):
        command = fresh(with_options(*free("free")), make_cohort(root, kind, 1, patches), root)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(list(map(str, on_stand_in(command, 0, 48))), capture_output=True, cwd=checkout, check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    rows = []
    for kind, patches in _FED_SLIDES:
        for checkout in checkouts:
            rates = []
            ratios = []
            for _ in range(arguments.rounds):
                start_up = cpu_seconds(checkout, kind, 50)
                before = _decoding_seconds(root, kind)
                each = (cpu_seconds(checkout, kind, patches) - start_up) / (patches - 50)
                rates.append(1 / each)
                ratios.append(2 * each / (before + _decoding_seconds(root, kind)))
            rows.append([kind, checkout, spread(rates, 0), spread(ratios, 2)])
    print_table("Feeding a device", ["", "Checkout", "Patches a core-second", "Times the CPU of decoding alone"], rows)


def _decoding_seconds(root, kind):
    """The CPU time of only reading a patch's worth of tiles and decoding them into one buffer, with all cores busy."""
    side = min(kind.tile, 256)  # NDPI has no tiles of its own
    tiles = [tile for row in encoded_tiles(kind.codec, side) for tile in row]
    offsets = list(accumulate(map(len, tiles), initial=0))
    (root / "tiles").write_bytes(b"".join(tiles))

    def work(descriptor):
        buffer = np.empty((side, side, 3), np.uint8)
        for _ in range(_DECODING_PASSES):
            for start, stop in pairwise(offsets):
                simplejpeg.decode_jpeg(os.pread(descriptor, stop - start, start), buffer=buffer)

    with (root / "tiles").open("rb") as file, ThreadPoolExecutor(usable_cores()) as pool:
        began = time.process_time()
        list(pool.map(work, [file.fileno()] * usable_cores()))
        seconds = time.process_time() - began
    return seconds / (usable_cores() * _DECODING_PASSES * len(tiles)) * (kind.patch / side) ** 2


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
