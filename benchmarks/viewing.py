"""The viewer: its first view, its tiles, its search, and its memory."""

import io
import shutil
import sys
import time
from itertools import product
from timeit import timeit

import h5py
import numpy as np
import openslide
from openslide.deepzoom import DeepZoomGenerator
from playwright.sync_api import sync_playwright

from benchmarks import cohorts
from benchmarks.measure import print_table, spread
from benchmarks.studies import features
from tests.browser import OFFLINE, viewing
from wsi_features.features.cohort import Cohort
from wsi_features.features.similar import neighbours
from wsi_features.pages.viewer.tiles import TILE, Pyramid
from wsi_features.slides.readers import open_slide

_IS_LOADED = "isShown() && viewer.world.getItemAt(0).getFullyLoaded()"
_PAN = """async () => {
  const gaps = [];
  for (let step = 0, last = performance.now(); step < 240; step++) {
    viewer.viewport.panBy(new OpenSeadragon.Point(viewer.viewport.getBounds().width / 60, 0), true);
    await new Promise(requestAnimationFrame);
    gaps.push(-last + (last = performance.now()));
  }
  return gaps;
}"""


def _large_slide(root):
    """Aperio's usual pyramid under 100,000 patches, from a few tiles that repeat."""
    import tifffile

    path = root / "large.svs"
    if not path.exists():
        tiles = [tile for row in cohorts.encoded_tiles(cohorts.JPEG_20X.codec, 256) for tile in row]
        with tifffile.TiffWriter(path, bigtiff=True) as tiff:
            for side in (81_152 // shrink for shrink in (1, 4, 16, 32)):
                stored = (tiles[index % len(tiles)] for index in range((-(-side // 256)) ** 2))
                options = {
                    "tile": (256, 256),
                    "compression": "jpeg",
                    "compressionargs": {"outcolorspace": "rgb"},
                    "metadata": None,
                }
                tiff.write(
                    stored, shape=(side, side, 3), dtype="u1", description="Aperio benchmark|MPP = 0.5", **options
                )
    return path


def _tile_ratio(path, shrink):
    places = list(product(range(2, 10), repeat=2))
    theirs = DeepZoomGenerator(openslide.OpenSlide(path), TILE, 0)
    ours = Pyramid(open_slide(path))
    ours.jpeg(shrink, 0, 0)
    level = theirs.level_count - shrink.bit_length()
    plain = timeit(
        lambda: [theirs.get_tile(level, xy).save(io.BytesIO(), "JPEG", quality=85) for xy in places], number=1
    )
    return plain / timeit(lambda: [ours.jpeg(shrink, *xy) for xy in places], number=1)


def viewer(root, arguments):
    slide = _large_slide(root)
    rounds = range(arguments.rounds)
    rows = [
        [f"Tiles at 1:{n}, times DeepZoomGenerator", spread(_tile_ratio(slide, n) for _ in rounds)] for n in (1, 2, 4)
    ]

    out = features(root, "uni_v1", 200, 5000, 1024)
    feature_set = Cohort(out).feature_set()

    def read():
        for path in out.glob("*/h5_files/*"):
            with h5py.File(path) as h5:
                h5["features"][:]

    def search():
        neighbours(feature_set, "s00000", (0, 0), 18, other_slides=False)

    read()
    turns = np.array([(timeit(read, number=1), timeit(search, number=1)) for _ in rounds])
    rows += [
        ["Search of 1,000,000 × 1,024, seconds", spread(turns[:, 1], 2)],
        ["The same, % of h5py's reading speed", spread(100 * turns[:, 0] / turns[:, 1], 0)],
    ]
    if not shutil.which("chromium"):
        print("The rest of the suite `viewer` needs Chromium.", file=sys.stderr)
        return print_table("The viewer", ["", ""], rows)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        firsts = []
        for _ in rounds:
            with viewing(features(root, "resnet18", 1, 100_000, 512, slide)) as (address, _):
                page = browser.new_page(viewport={"width": 1440, "height": 900})
                began = time.perf_counter()
                page.goto(address)
                page.wait_for_function(f"() => {_IS_LOADED}")
                firsts.append(time.perf_counter() - began)
                page.get_by_label("Patches", exact=True).check()
                page.evaluate("lookAt([20000, 20000, 2000])")
                page.wait_for_function(f"() => state.layers.has('Patches') && {_IS_LOADED}")
                gaps = page.evaluate(_PAN)
                page.close()
        rows.append(["First view of 100,000 patches, seconds", spread(firsts, 2)])
        rows.append(["Frames while panning, ms: median and longest", f"{np.median(gaps):.0f} and {max(gaps):.0f}"])
        for count in (100, arguments.slides):
            with viewing(features(root, "resnet18", count, 4, 512, slide)) as (address, process):
                page = browser.new_page()
                page.goto(address)
                for _ in range(20):
                    page.wait_for_function(f"() => {_IS_LOADED}")
                    page.click("#after")
                rows.append(
                    [f"MB after looking at 20 of {count:,} slides", f"{process.memory_full_info().pss / 1e6:.0f}"]
                )
                page.close()
    return print_table("The viewer", ["", ""], rows)
