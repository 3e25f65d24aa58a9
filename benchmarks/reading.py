"""Reading, with an encoder that costs next to nothing. Rates are per added patch, so start-up cancels out."""

import math
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import simplejpeg

from benchmarks import cohorts
from benchmarks.cohorts import JPEG_20X, encoded_tiles, make_cohort
from benchmarks.measure import interleave, last_line, measure, on_stand_in, ours, print_table, spread
from wsi_features.base.cores import usable_cores
from wsi_features.base.pixels import resample
from wsi_features.slides.readers.decoding import jpeg_2000

CONTENDER = Path(__file__).with_name("contender.py")
_FEW = 50
# The kind of slide, our options, and the patches for us and for the plain loop.
_READINGS = {
    "jpeg": (cohorts.JPEG_20X, [], 12_000, 2000),
    "jpeg-512": (cohorts.JPEG_40X, [], 6000, 1000),
    "fractional": (cohorts.FRACTIONAL, [], 6000, 1000),
    "fractional-fast": (cohorts.FRACTIONAL, ["--fast-pixels"], 6000, 1000),
    "dicom": (cohorts.DICOM, [], 12_000, 2000),
    "sparse-dicom": (cohorts.SPARSE_DICOM, [], 12_000, 2000),
    "ndpi": (cohorts.NDPI, [], 12_000, 2000),
    "33005": (cohorts.JPEG_2000, [], 3000, 800),
    "33003": (cohorts.YCBCR_2000, [], 3000, 800),
    "33003-fast": (cohorts.YCBCR_2000, ["--fast-pixels"], 3000, 800),
    "jpeg-half": (cohorts.JPEG_40X, ["--half-size"], 6000, 1000),
    "33005-512": (cohorts.JPEG_2000_40X, [], 800, 300),
    "33005-half": (cohorts.JPEG_2000_40X, ["--half-size"], 800, 300),
}


def free(*functions):
    return [f"--encoder={Path(__file__).with_name('free.py')}:{name}" for name in functions]


def decoder(kind, half_size):
    if "2000" not in kind.codec:
        least = kind.tile // 2 if half_size else 0
        return partial(simplejpeg.decode_jpeg, min_height=least, min_width=least)
    if not half_size:
        return imagecodecs.jpeg2k_decode
    halving = jpeg_2000.halving(lambda data, _: imagecodecs.jpeg2k_decode(data))
    return lambda data: halving(data, 0)


def limit(kind, patches, *, half_size=False, resizes=True):
    """Patches/s of decoding each needed tile once and resizing each patch, on all cores."""
    side = min(kind.tile, 256)  # NDPI has no tiles of its own
    tiles = [tile for row in encoded_tiles(kind.codec, side) for tile in row]
    decode = decoder(kind, half_size)
    needed = math.ceil(patches * (kind.patch / side) ** 2)
    decoded_side = kind.patch // 2 if half_size else kind.patch
    patch = np.zeros((decoded_side, decoded_side, 3), np.uint8)

    def work(share):
        for index in range(share, needed, usable_cores()):
            decode(tiles[index % len(tiles)])
        for _ in range(share, patches if resizes else 0, usable_cores()):
            resample(patch, (224, 224), "bilinear")

    resample(patch, (224, 224), "bilinear")
    began = time.perf_counter()
    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(work, range(usable_cores())))
    return patches / (time.perf_counter() - began)


def added_rates(root, cases, rounds):
    """A case is (kind, slides, patches a slide, a function that gives the command for a cohort and a folder)."""
    commands = {}
    for name, (kind, slides, patches, command) in cases.items():
        commands[name, "few"] = command(make_cohort(root, kind, 1, _FEW), root / "run")
        commands[name, "all"] = command(make_cohort(root, kind, slides, patches), root / "run")
    results = interleave(commands, dict.fromkeys(commands, root / "run"), rounds)
    rates = {}
    for name, (_, slides, patches, _) in cases.items():
        pairs = zip(results[name, "all"], results[name, "few"], strict=True)
        added_seconds = np.array([whole.seconds - few.seconds for whole, few in pairs])
        rates[name] = (slides * patches - _FEW) / added_seconds
    return rates, results


def with_options(*options):
    return lambda cohort, out: ours(cohort, out, *options)


def reading(root, arguments):
    def plain(cohort, out):
        return [sys.executable, CONTENDER, "plain", "free", cohort, out, 32, usable_cores()]

    rows = []
    for name in arguments.kinds or _READINGS:
        kind, options, patches, plain_patches = _READINGS[name]
        command = with_options(*free("free"), *options)
        turns = []
        best = partial(limit, kind, patches // 4, half_size="--half-size" in options)
        for _ in range(arguments.rounds):
            before = best()
            rates, _ = added_rates(root, {"ours": (kind, 1, patches, command)}, 1)
            most = (before + best()) / 2
            feeding = last_line(on_stand_in(fresh(command, make_cohort(root, kind, 1, patches), root), 0, 48))
            read = feeding["patches"] - feeding["first_batch"]  # which was read before the clock started
            turns.append([rates["ours"][0], most, read / feeding["seconds"], best(resizes=False)])
        our_rates, limits, fed, decoding = np.array(turns).T
        plain_rates, _ = added_rates(root, {"plain": (kind, 1, plain_patches, plain)}, 1)
        rows.append(
            [
                " ".join([str(kind), *options]),
                spread(plain_rates["plain"], 0),
                spread(our_rates, 0),
                spread(limits, 0),
                spread(our_rates / plain_rates["plain"]),
                spread(100 * our_rates / limits, 0),
                spread(100 * fed / decoding, 0),
            ]
        )
        print(rows[-1], file=sys.stderr)
    header = [
        "",
        "Plain loop",
        "wsi-features",
        "Limit",
        "Times plain",
        "% of limit",
        "Feeding a device, % of decoding alone",
    ]
    print_table("Reading, in added patches/s", header, rows)


def fresh(command, cohort, root):
    shutil.rmtree(root / "run", ignore_errors=True)
    return command(cohort, root / "run")


def scaling(root, arguments):
    one = with_options(*free("free"))
    three = with_options(*free("free", "second", "third"))
    cases = {
        "1 slide of 10,000 patches": (JPEG_20X, 1, 10_000, one),
        "the same, three encoders": (JPEG_20X, 1, 10_000, three),
        "200 slides of 50": (JPEG_20X, 200, 50, one),
        "the same, a worker per core": (JPEG_20X, 200, 50, with_options(*free("free"), f"--workers={usable_cores()}")),
        "1 slide of 1,000": (JPEG_20X, 1, 1000, one),
        "20 slides of 50": (JPEG_20X, 20, 50, one),
    }
    rates, results = added_rates(root, cases, arguments.rounds)
    first = next(iter(cases))
    rows = [
        [
            name,
            spread(run.seconds for run in results[name, "all"]),
            spread((run.megabytes for run in results[name, "all"]), 0),
            spread(100 * rates[name] / rates[first], 0) if slides * patches == 10_000 else "",
        ]
        for name, (_, slides, patches, _) in cases.items()
    ]
    print_table("Scaling", ["", "Seconds", "Peak MB", "Rate per added patch, % of the first"], rows)


def small_slides(root, arguments):
    """Unlike the rest, with a real model: the lightest preset."""
    command = with_options("--encoder", "resnet18")
    cases = {"1 slide of 10,000 patches": (JPEG_20X, 1, 10_000, command), "200 of 50": (JPEG_20X, 200, 50, command)}
    measure(command(make_cohort(root, JPEG_20X, 1, _FEW), root / "converted"))
    one, many = added_rates(root, cases, arguments.rounds)[0].values()
    row = ["ResNet-18", spread(one, 0), spread(many, 0), spread(100 * many / one, 0)]
    print_table("Small slides, in added patches/s", ["", *cases, "%"], [row])


def start_up(root, arguments):
    """A whole run on four patches with a cached ResNet-50, here and in the checkout that --beside names."""
    command = ours(make_cohort(root, JPEG_20X, 1, 4), root / "run")
    checkouts = {"this version": Path(__file__).parents[1], "the other": arguments.beside}
    commands = {name: ["env", "--chdir", path, *command] for name, path in checkouts.items() if path}
    outs = dict.fromkeys(commands, root / "run")
    interleave(commands, outs, 1)  # so that the model is converted
    results = interleave(commands, outs, arguments.rounds)
    rows = [[name, spread((run.seconds for run in runs), 2)] for name, runs in results.items()]
    print_table("Start-up", ["", "Seconds"], rows)
