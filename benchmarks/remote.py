"""Slides in a real SeaweedFS, behind a front that delays each request. Both servers share the cores with the run."""

import math
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import h5py
import numpy as np
import tifffile

from benchmarks.cohorts import JPEG_20X, make_cohort
from benchmarks.measure import last_line, on_stand_in, ours, print_table, spread
from benchmarks.reading import free
from benchmarks.servers import KEY, SECRET, WEED, Front, client_settings, seaweedfs
from wsi_features.base.pixels import resample

_SLIDES = 3
_PLACES = 10_000
_DELAY = 0.03


def remote(root, arguments):
    if not WEED:
        print("The suite `remote` needs SeaweedFS's `weed` on the PATH.", file=sys.stderr)
        return
    import s3fs

    whole = make_cohort(root, JPEG_20X, _SLIDES, _PLACES)
    cohort = root / "remote"
    shutil.rmtree(cohort, ignore_errors=True)
    coords = _write_round_bags(whole, cohort)
    slides = sorted((whole / "slides").iterdir())
    patches = _SLIDES * len(coords)
    needed = sum(_needed_bytes(path, coords) for path in slides)
    with seaweedfs(cohort / "store") as (port, files), Front(port, _DELAY) as front:
        files.put(str(whole / "slides"), "private/slides", recursive=True)
        os.environ.update(client_settings(front.url))
        delayed = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=front.url)

        def run(where, seconds_a_patch):
            shutil.rmtree(root / "run", ignore_errors=True)
            last_line(on_stand_in(ours(cohort, root / "run", *free("free"), "--slides", where), seconds_a_patch, 1536))

        def download_and_run(seconds_a_patch):
            shutil.rmtree(cohort / "copy", ignore_errors=True)
            delayed.get("private/slides", str(cohort / "copy"), recursive=True)
            run(cohort / "copy", seconds_a_patch)

        ways = {
            "On a disk": lambda seconds: run(whole / "slides", seconds),
            "At the address": lambda seconds: run("s3://private/slides", seconds),
            "Downloaded first": download_and_run,
        }
        devices = {"no cost": 0, f"{arguments.device_rate:,}/s": 1 / arguments.device_rate}
        rates = {(way, device): [] for device in devices for way in ways}
        fetched = {}
        for _ in range(arguments.rounds):
            for (way, device), measured in rates.items():
                seconds, fetched[way] = _timed(front, ways[way], devices[device])
                measured.append(patches / seconds)
        seconds, fetched_by_loop = _timed(front, _tifffile_loop, delayed, coords)
    rows = [
        [
            way,
            device,
            spread(values, 0),
            spread(100 * np.divide(values, rates["On a disk", device]), 0),
            f"{fetched[way] / needed:.2f}",
        ]
        for (way, device), values in rates.items()
    ]
    loop = ["tifffile over s3fs, one slide", "no cost", f"{len(coords) / seconds:,.0f}", ""]
    rows.append([*loop, f"{_SLIDES * fetched_by_loop / needed:.2f}"])
    header = ["", "Device", "Patches/s", "% of the disk's", "Bytes fetched, times those needed"]
    print_table(
        f"{_SLIDES} slides of {len(coords):,} patches, with {1000 * _DELAY:g} ms for each request", header, rows
    )


def _timed(front, function, *given):
    front.sent.clear()
    began = time.perf_counter()
    function(*given)
    return time.perf_counter() - began, sum(front.sent)


def _write_round_bags(whole, cohort):
    """Tissue on half of each slide."""
    with h5py.File(whole / "patches" / "s0.h5") as bag:
        coords = bag["coords"][:]
        attributes = dict(bag["coords"].attrs)
    distances = np.linalg.norm(coords - coords.mean(axis=0), axis=1)
    coords = coords[distances <= np.median(distances)]
    (cohort / "patches").mkdir(parents=True)
    shutil.copy(whole / "list.csv", cohort)
    for number in range(_SLIDES):
        with h5py.File(cohort / "patches" / f"s{number}.h5", "w") as bag:
            bag.create_dataset("coords", data=coords).attrs.update(attributes)
    return coords


def _tiles_under(page, x, y):
    side = page.tilewidth
    columns = math.ceil(page.imagewidth / side)
    rows, across = (range(start // side, (start + JPEG_20X.patch - 1) // side + 1) for start in (y, x))
    return [[row * columns + column for column in across] for row in rows]


def _needed_bytes(path, coords):
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[0]
        indices = set()
        for x, y in coords.tolist():
            for row in _tiles_under(page, x, y):
                indices.update(row)
        return sum(page.databytecounts[index] for index in indices)


def _tifffile_loop(files, coords):
    """Row by row on 16 threads, with a request for each tile and a cache of decoded ones. It has no start-up."""
    with files.open("private/slides/s0.svs", block_size=1 << 16) as file, tifffile.TiffFile(file) as tiff:
        page = tiff.pages[0]
        decode = page.decode
        offsets = page.dataoffsets
        counts = page.databytecounts

    @lru_cache(1000)
    def tile(index):
        data = files.cat_file("private/slides/s0.svs", start=offsets[index], end=offsets[index] + counts[index])
        return decode(data, index, jpegtables=page.jpegtables)[0][0]

    def patch(place):
        block = np.vstack([np.hstack(list(map(tile, row))) for row in _tiles_under(page, *place)])
        x, y = (start % page.tilewidth for start in place)
        resample(block[y : y + JPEG_20X.patch, x : x + JPEG_20X.patch], (224, 224), "bilinear")

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(patch, sorted(coords.tolist(), key=lambda place: place[::-1])))
