"""Makes its own slides, runs the contenders in turn, and prints Markdown tables."""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path

SUITES = {
    "resnet50": "models",
    "dinov2": "models",
    "reading": "reading",
    "feeding": "feeding",
    "gil": "feeding",
    "core_seconds": "feeding",
    "start_up": "reading",
    "grids": "feeding",
    "gpu": "gpu",
    "tissue": "tissue",
    "remote": "remote",
    "half_size": "precision",
    "tiles": "tiles",
    "scaling": "reading",
    "small_slides": "reading",
    "precision": "precision",
    "vectors": "studies",
    "training": "studies",
    "slide_encoders": "studies",
    "intervals": "simulations",
    "learning_curve": "learning_curve",
    "horizon": "horizon",
    "effects": "effects",
    "referral": "referral",
    "quick": "quick",
    "tcga": "real_cohorts",
    "classic_mil": "real_cohorts",
    "maps": "using",
    "predicting": "using",
    "novelty": "using",
    "viewer": "viewing",
    "real_size": "real_size",
    "samples": "samples",
    "large_bags": "large_bags",
    "foci": "large_bags",
    "mining": "mining",
    "kills": "resilience",
    "lost_hosts": "lost_hosts",
    "many": "resilience",
    "finished": "resilience",
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "wsi-features-benchmarks"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--patches", type=int, default=1000, help="for the suites with real models")
    parser.add_argument("--batch", type=int, help="the other tools' best batch (default: found by trial)")
    parser.add_argument(
        "--peers", nargs="*", default=["lazyslide", "slide2vec"], help="installed from PyPI on first use"
    )
    parser.add_argument("--without", nargs="*", default=[], metavar="PRECISION")
    parser.add_argument("--tiles", type=Path, help="labelled tiles for `precision`, as train/CLASS/* and test/CLASS/*")
    parser.add_argument("--models", nargs="*", default=["resnet50", "dinov2"], help="for `precision`")
    parser.add_argument("--dimensions", type=int, nargs="*", default=[128, 512], help="for `mining`")
    parser.add_argument("--real-slides", type=Path, nargs="*", default=[], help="for `half_size`")
    parser.add_argument("--pen", type=Path, help="thumbnails with pen outlines, for `tissue`")
    parser.add_argument("--mil", type=Path, help="musk1, musk2 and elephant as .npz, for `classic_mil`")
    parser.add_argument("--tcga", type=Path, help="HIPT's features and tables for lung and kidney, for `tcga`")
    parser.add_argument(
        "--trials", type=int, help="for `intervals` (default: 400), `effects` (200), `quick` (40) and `referral` (20)"
    )
    parser.add_argument("--referral-model", default="linear", help="the model that `referral` trains")
    parser.add_argument("--with-attention", action="store_true", help="for `intervals`; it takes ten times as long")
    parser.add_argument("--kinds", nargs="*", help="for `reading`, such as jpeg, fractional or ndpi (default: all)")
    parser.add_argument("--device-rate", type=int, default=1000, help="patches/s of the stand-in for a GPU")
    parser.add_argument("--parts", nargs="*", help="for `gpu` or `real_size`, such as kill or report (default: all)")
    parser.add_argument("--tile-files", type=int, default=100_000, help="for the suite `tiles`")
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--host-kills", type=int, default=40, help="for each file system of `lost_hosts`")
    parser.add_argument("--slides", type=int, default=10_000, help="for the suite `many`")
    parser.add_argument("--finished-slides", type=int, default=30_000, help="for the suite `finished`")
    parser.add_argument("--beside", type=Path, help="a checkout of another version, to compare with")
    arguments = parser.parse_args()
    unknown = set(arguments.suites) - SUITES.keys()
    if unknown:
        parser.error(f"there is no suite {min(unknown)}")
    for suite in arguments.suites or SUITES:
        module = import_module(f"benchmarks.{SUITES[suite]}")
        getattr(module, suite)(arguments.folder.absolute(), arguments)


if __name__ == "__main__":
    main()
