"""Reading, with an encoder that costs next to nothing. Rates are per added patch, so start-up cancels out."""

import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imagecodecs
import numpy as np
import simplejpeg

from benchmarks.cohorts import FRACTIONAL, JPEG_20X, JPEG_40X, JPEG_2000, encoded_tiles, make_cohort
from benchmarks.measure import interleave, measure, ours, print_table, spread
from wsi_features.cores import usable_cores
from wsi_features.pixels import resample

CONTENDER = Path(__file__).with_name("contender.py")
_FEW = 50


def free(*functions):
    return [f"--encoder={Path(__file__).with_name('free.py')}:{name}" for name in functions]


def limit(kind, patches):
    """Patches/s of decoding each needed tile once and resizing each patch, on all cores."""
    tiles = [tile for row in encoded_tiles(kind.codec, kind.tile) for tile in row]
    decode = imagecodecs.jpeg2k_decode if "2000" in kind.codec else simplejpeg.decode_jpeg
    needed, patch = math.ceil(patches * (kind.patch / kind.tile) ** 2), np.zeros((kind.patch, kind.patch, 3), np.uint8)

    def work(share):
        for index in range(share, needed, usable_cores()):
            decode(tiles[index % len(tiles)])
        for _ in range(share, patches, usable_cores()):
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
    rates = {
        name: [
            (slides * patches - _FEW) / (a.seconds - b.seconds)
            for a, b in zip(results[name, "all"], results[name, "few"], strict=True)
        ]
        for name, (_, slides, patches, _) in cases.items()
    }
    return {name: np.array(values) for name, values in rates.items()}, results


def with_options(*options):
    return lambda cohort, out: ours(cohort, out, *options)


def reading(root, arguments):
    def plain(cohort, out):
        return [sys.executable, CONTENDER, "plain", "free", cohort, out, 32, usable_cores()]

    rows = []
    for kind, options, patches, plain_patches in (
        (JPEG_20X, [], 10_000, 2500),
        (JPEG_40X, [], 6000, 1000),
        (JPEG_2000, [], 1500, 600),
        (FRACTIONAL, [], 1500, 1000),
        (FRACTIONAL, ["--fast-pixels"], 10_000, 1000),
    ):
        cases = {
            "plain": (kind, 1, plain_patches, plain),
            "ours": (kind, 1, patches, with_options(*free("free"), *options)),
        }
        turns = [(added_rates(root, cases, 1)[0], limit(kind, patches // 4)) for _ in range(arguments.rounds)]
        plains, own = (np.concatenate([rates[name] for rates, _ in turns]) for name in cases)
        limits = np.array([most for _, most in turns])
        rates = [spread(values, 0) for values in (plains, own, limits)]
        rows.append([" ".join([str(kind), *options]), *rates, spread(own / plains), spread(100 * own / limits, 0)])
    print_table(
        "Reading, in added patches/s", ["", "Plain loop", "wsi-features", "Limit", "Times plain", "% of limit"], rows
    )


def scaling(root, arguments):
    one, three = with_options(*free("free")), with_options(*free("free", "second", "third"))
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
