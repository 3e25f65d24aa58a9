"""What a pilot on a tenth of the patches costs, and what filling it costs, in CPU seconds."""

import os
import shutil

from benchmarks.cohorts import JPEG_20X, make_cohort
from benchmarks.measure import measure, ours, print_table
from benchmarks.models import encoder_options


def cpu_seconds(command) -> float:
    before = os.times()
    measure(command)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def samples(root, arguments):
    """Start-up is the cost of a sample of one patch. A run pays it once, however many slides it has."""
    cohort = make_cohort(root, JPEG_20X, 1, arguments.patches)
    runs = root / "runs" / "samples"
    shutil.rmtree(runs, ignore_errors=True)
    options = [*encoder_options("resnet50"), "--threads", 1, "--device", "cpu"]

    def cost(folder, sample):
        return cpu_seconds(ours(cohort, runs / folder, *options, "--sample", sample))

    cost("warming", 1)  # the model is converted once, and cached
    start_up = cost("start", 1)
    whole = cost("whole", "all")
    pilot = cost("pilot", arguments.patches // 10)
    filling = cost("pilot", "all")
    rows = [
        [name, f"{seconds:.1f}", f"{seconds / whole:.0%}", f"{(seconds - starts * start_up) / (whole - start_up):.0%}"]
        for name, seconds, starts in (
            ("Start-up", start_up, 1),
            ("Whole run", whole, 1),
            ("A tenth", pilot, 1),
            ("A tenth, then the rest", pilot + filling, 2),
        )
    ]
    title = f"ResNet-50 on {arguments.patches:,} patches"
    print_table(title, ["", "CPU seconds", "Of the whole run", "Without start-up"], rows)
