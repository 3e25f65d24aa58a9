"""The demo: a whole small study, made of the commands that it prints."""

import argparse
import shlex
from pathlib import Path

from wsi_features.cli.demo_slides import make_cohort, make_new_slide
from wsi_features.cli.main import parse, run_command
from wsi_features.cli.text import console


def demo(arguments: argparse.Namespace) -> int:
    out = Path(arguments.out)
    screen = console()
    console(errors=True).print(f"Drawing six slides in {out / 'slides'}")
    weights = ["--weights", arguments.weights] if arguments.weights else []
    steps = [
        ["extract", "--csv", make_cohort(out / "slides"), "--out", out, "--encoder", "resnet18", *weights],
        ["aggregate", out, "--with", "mean"],
        ["train", out, "--label", "label", "--folds", 3, "--to", out / "model"],
        ["report", out],
        ["predict", out / "model/model.safetensors", make_new_slide(out / "new"), "--to", out / "new/answer", *weights],
    ]
    for step in steps:
        words = [str(word) for word in step]
        screen.print(f"\n$ wsi-features {shlex.join(words)}", style="bold")
        status = run_command(parse(words))
        if status:
            return status
    screen.print("\nThe slides are drawings, so that result says nothing about real tissue. To go on:", style="bold")
    screen.print(f"  Open {out / 'model' / 'results.html'} and {out / 'report.html'} in a browser.")
    screen.print(f"  Zoom into the slides and the model's attention: wsi-features view {shlex.quote(str(out))}")
    screen.print("  Try your own slides: wsi-features check --slides FOLDER")
    return 0
