"""Every command but `extract` and `train` on slides of real size, beside only reading its input. All in CPU seconds."""

import contextlib
import io
import json
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import product
from urllib.request import urlopen

import h5py
import imagecodecs
import numpy as np
import shapely
import tifffile

import wsi_features
from benchmarks.cohorts import JPEG_40X, encode, encoded_tiles
from benchmarks.measure import print_table, spread
from tests.browser import viewing
from tests.support import command, forge_features
from wsi_features.cli.main import main
from wsi_features.extraction.status import SlideInputs, tiling_of
from wsi_features.slides.bags.dialects import read_bag
from wsi_features.slides.lists.entry import Entry
from wsi_features.store.feature_files import Placement, write_h5, write_pt
from wsi_features.store.folder import OutputFolder
from wsi_features.store.parts import Rows
from wsi_features.store.recipe import Recipe

_SLIDES = 3
_WIDTH = 100_000
_HEIGHT = 80_000
_SHRINKS = (1, 4, 16, 32)
_TILE = JPEG_40X.tile
_TISSUE = (8192, 8192, 90_112, 73_728)  # left, top, right and bottom: 160 × 128 patches
_STRIP = (8192, 8192, 28_672, 20_992)  # 1,000 patches
_ENCODER = "uni_v2"
_VALUES = 1536
_LIBRARIES = ("anndata", "pyarrow.parquet", "sklearn.cluster", "sklearn.decomposition", "torch")


@dataclass(frozen=True)
class Step:
    words: list
    read: Callable  # only reads the input
    made: tuple = ()  # removed before each run
    call: Callable | None = None  # in Python, where the command has a function of its own


def _write_slide(path, number):
    """Write Aperio's usual pyramid at 40x, from a few tiles that repeat."""
    tissue = [tile for row in encoded_tiles(JPEG_40X.codec, _TILE) for tile in row]
    glass = encode(np.full((_TILE, _TILE, 3), 243, np.uint8), JPEG_40X.codec)

    def tiles(step):
        left, top, right, bottom = _TISSUE
        random = np.random.default_rng(number)
        for y in range(0, _HEIGHT, step):
            for x in range(0, _WIDTH, step):
                yield tissue[random.integers(len(tissue))] if left <= x < right and top <= y < bottom else glass

    with tifffile.TiffWriter(path) as tiff:
        for shrink in _SHRINKS:
            tiff.write(
                tiles(_TILE * shrink),
                shape=(_HEIGHT // shrink, _WIDTH // shrink, 3),
                dtype="u1",
                tile=(_TILE, _TILE),
                compression="jpeg",
                description=f"Aperio benchmark {number}|AppMag = 40|MPP = 0.25",
                metadata=None,
            )


def _write_features(out, slide, random):
    """Write what `extract` would, but with made-up values that fall into clusters."""
    folder = out.encoder(_ENCODER)
    stored = json.loads((folder.root / "recipe.json").read_text())
    stored["patches"]["custom_downsample"] = None
    (folder.root / "recipe.json").write_text(json.dumps(stored))
    recipe = Recipe.from_json(stored, folder.root)
    inputs = SlideInputs(out, Entry(slide.stem, slide=slide), tiling_of(recipe))
    bag = read_bag(out.bag(slide.stem))
    source = {"bag": bag.digest, "bag_origin": inputs.bag_origin(inputs.fingerprint), "slide": inputs.fingerprint}
    attributes = {"patch_size": 256, "patch_size_level0": 512, "mpp": 0.5, "level0_mpp": 0.25, "scanner": "aperio"}
    attributes |= {"level0_width": _WIDTH, "level0_height": _HEIGHT}
    positions = np.arange(len(bag.coords))
    centres = np.random.default_rng(0).standard_normal((8, _VALUES), np.float32)
    regions = (bag.coords // 6000 + random.integers(2, size=bag.coords.shape)) @ (1, 3) % len(centres)
    values = centres[regions] + random.standard_normal((len(positions), _VALUES), np.float32)
    with folder.h5(slide.stem).open("w+b") as file:
        placement = Placement(positions, bag.coords, bag.coords[:0], attributes)
        write_h5(file, Rows([(positions, values)]), placement, recipe, source, "")
    folder.pt(slide.stem).parent.mkdir(exist_ok=True)
    with folder.pt(slide.stem).open("wb") as file:
        write_pt(file, folder.h5(slide.stem))


def make_study(folder):
    """Make the slides, their features, a strip of one slide that is only tiled, and a model."""
    if (folder / "model/model.safetensors").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "slides").mkdir(parents=True)
    slides = [folder / f"slides/s{number}.svs" for number in range(_SLIDES)]
    for number, slide in enumerate(slides):
        _write_slide(slide, number)
    random = np.random.default_rng(1)
    forge_features(folder / "out", _ENCODER, {})
    _in_this_process(["tile", "--slides", folder / "slides", "--out", folder / "out", "--encoder", _ENCODER])
    for slide in slides:
        _write_features(OutputFolder(folder / "out"), slide, random)
    strip = {"type": "Feature", "geometry": shapely.box(*_STRIP).__geo_interface__, "properties": {"name": "strip"}}
    drawn = folder / "drawn"
    drawn.mkdir()
    (drawn / "s0.geojson").write_text(json.dumps([strip]))
    _in_this_process(["tile", slides[0], "--annotations", drawn, "--inside", "strip", "--out", folder / "strip"])
    bags = {f"t{number}": random.standard_normal((8, _VALUES), np.float32) + number % 2 for number in range(12)}
    forge_features(folder / "training", _ENCODER, bags, {"label": "ab" * 6}, scan_mpp=dict.fromkeys(bags, 0.25))
    wsi_features.train(folder / "training", "label", folder / "model", epochs=1, folds=2, patient_column="slide_id")


def _read_features(out):
    for path in out.glob("*/h5_files/*.h5"):
        with h5py.File(path) as h5:
            h5["features"][:]
            h5["coords"][:]


def _read_both_copies(out):
    _read_features(out)
    for path in out.glob("*/pt_files/*.pt"):
        np.fromfile(path, np.uint8)


def _decode(slides, level, box):
    """Read and decode the tiles of one level that lie in a box."""
    side = _TILE * _SHRINKS[level]
    left, top, right, bottom = (math.ceil(edge / side) for edge in box)
    for slide in slides:
        with tifffile.TiffFile(slide) as tiff:
            page = tiff.pages[level]
            for row, column in product(range(top, bottom), range(left, right)):
                number = row * math.ceil(_WIDTH / side) + column
                tiff.filehandle.seek(page.dataoffsets[number])
                imagecodecs.jpeg8_decode(tiff.filehandle.read(page.databytecounts[number]))


def _read_overviews(slides):
    _decode(slides.iterdir(), 3, (0, 0, _WIDTH, _HEIGHT))


def _read_for_tiling(slides):
    """Sharpness is measured on the tissue in the second level."""
    _read_overviews(slides)
    _decode(slides.iterdir(), 1, _TISSUE)


def steps_of(folder):
    slides = folder / "slides"
    out = folder / "out"
    to = folder / "to"
    features = partial(_read_features, out)
    steps = {
        "check": Step(["check", "--slides", slides, "--out", to], partial(_read_overviews, slides), (to,)),
        "tile": Step(["tile", "--slides", slides, "--out", to], partial(_read_for_tiling, slides), (to,)),
        "verify": Step(["verify", out], partial(_read_both_copies, out)),
        "report": Step(["report", out], features, (out / ".work",)),
        "aggregate": Step(
            ["aggregate", out, "--with", "mean"],
            features,
            (out / _ENCODER / "vectors",),
            partial(wsi_features.aggregate, out),
        ),
        "predict": Step(
            ["predict", folder / "model", out, "--to", to, "--patient-column", "slide_id"],
            features,
            (to,),
            partial(wsi_features.predict, folder / "model", out, to, patient_column="slide_id"),
        ),
    }
    for name in ("clam", "trident", "stamp", "parquet", "anndata", "qupath"):
        steps[name] = Step(["export", out, "--format", name, "--to", to], features, (to,))
    steps["patches"] = Step(
        ["export", folder / "strip", "--format", "patches", "--to", to],
        partial(_decode, [slides / "s0.svs"], 0, _STRIP),
        (to,),
    )
    steps["map"] = Step(["map", out, "--name", "kinds", "--clusters", 8], features, (out / _ENCODER / "maps",))
    return steps


def _in_this_process(words):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        if main(list(map(str, words))):
            sys.exit(f"{words} failed:\n{printed.getvalue()}")


def _as_a_process(words):
    result = subprocess.run(command(*words), capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{words} failed:\n{result.stdout}{result.stderr}")


def _cpu_seconds(work, made=()):
    """Count this process's time and its children's. What the work made is removed, so that nothing is skipped."""
    began = sum(os.times()[:4])
    work()
    seconds = sum(os.times()[:4]) - began
    for path in made:
        shutil.rmtree(path, ignore_errors=True)
    return seconds


def _first_search(out):
    """Count the server's time from the click to the answer."""
    with viewing(out) as (address, process):
        request = address.replace("/?", "/similar/0?") + f"&of={_ENCODER}&x=20000&y=20000"
        began = sum(process.cpu_times()[:2])
        urlopen(request).read()
        return sum(process.cpu_times()[:2]) - began


def _row(name, rounds, ways):
    seconds = np.array([[way() for way in ways] for _ in range(rounds)])
    row = [name, *(spread(column, 2) for column in seconds.T)]
    print(*row, file=sys.stderr, flush=True)
    return row


def real_size(root, arguments):
    folder = root / "real-size"
    make_study(folder)
    for library in _LIBRARIES:
        import_module(library)
    _read_both_copies(folder / "out")  # into the page cache
    steps = steps_of(folder)
    parts = arguments.parts or [*steps, "search"]
    rows = []
    for name, step in steps.items():
        if name in parts:
            works = [
                step.read,
                partial(_as_a_process, step.words),
                step.call or partial(_in_this_process, step.words),
            ]
            rows.append(_row(name, arguments.rounds, [partial(_cpu_seconds, work, step.made) for work in works]))
    if "search" in parts:
        out = folder / "out"
        ways = [
            partial(_cpu_seconds, partial(_read_features, out)),
            partial(_first_search, out),
            partial(_cpu_seconds, partial(wsi_features.similar_patches, out, "s0", (20_000, 20_000))),
        ]
        rows.append(_row("search", arguments.rounds, ways))
    header = ["", "Only reading", "From the command line", "In a running Python"]
    print_table(f"CPU seconds for {_SLIDES} slides of {_WIDTH:,} × {_HEIGHT:,} pixels", header, rows)
