"""All that one run on a GPU should tell us, in under ten minutes, offline and without OpenVINO.

Without a card the same lines run on the CPU, with tiny models and sizes. That checks the benchmark, and no more.
"""

import sys
from functools import partial

from benchmarks.cohorts import JPEG_20X, JPEG_40X, JPEG_2000
from benchmarks.gpu import backends, extraction, learning
from benchmarks.gpu.parts import Part, Processes, preload_imports, run_parts
from benchmarks.gpu.setup import find_setup
from wsi_features.base.cores import usable_cores

_TOTAL_SECONDS = 570
_SETUP_SECONDS = 120

# The most important come first. Each is allowed about twice the time that it should take on an H100.
PARTS = {
    "agreement": Part(backends.agreement, 100),
    "resnet50": Part(partial(extraction.race, model="resnet50", kind=JPEG_20X), 120),
    # A long run compiles by itself after some minutes, so this is the rate at which it goes on.
    "compiled": Part(partial(extraction.race, model="resnet50", kind=JPEG_20X, compile=True), 160),
    "vit_l": Part(partial(extraction.race, model="vit_l", kind=JPEG_20X), 120),
    "settings": Part(partial(backends.settings, model="resnet50"), 160),
    "jpeg_40x": Part(partial(extraction.race, model="resnet50", kind=JPEG_40X), 90),
    "training": Part(learning.training, 60),
    "slide_encoders": Part(learning.slide_encoders, 60),
    "kill": Part(extraction.kill, 90),
    "jpeg_2000": Part(partial(extraction.race, model="resnet50", kind=JPEG_2000), 90),
    "vit_settings": Part(partial(backends.settings, model="vit_l"), 160),
}
_ONLY_IF_NAMED = ("vit_settings",)  # it would not fit into the ten minutes


def gpu(root, arguments):
    names = arguments.parts or [name for name in PARTS if name not in _ONLY_IF_NAMED]
    unknown = set(names) - PARTS.keys()
    if unknown:
        sys.exit(f"There is no part {min(unknown)}. Choose from {', '.join(PARTS)}.")
    root.mkdir(parents=True, exist_ok=True)
    preload_imports()
    setup = Processes(_SETUP_SECONDS).call(find_setup, root)
    print(f"{setup.description}; {usable_cores()} cores", flush=True)
    failed = run_parts({name: PARTS[name] for name in names}, setup, _TOTAL_SECONDS)
    if failed:
        sys.exit(f"These parts did not finish. Run them again with --parts {' '.join(failed)}")
