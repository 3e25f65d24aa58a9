"""The status command."""

import argparse
import json
import shlex
from dataclasses import replace

from wsi_features.cli.text import console, print_totals, print_troubles


def status(arguments: argparse.Namespace) -> int:
    from wsi_features.cli.after_the_run import open_cohorts
    from wsi_features.cohort.status import status

    outcomes = []
    for grid, cohort in open_cohorts(arguments).items():
        found, words = status(cohort)
        outcomes += [replace(outcome, grid=grid) for outcome in found]
    if arguments.json:
        names = ("encoder", "state", "patches", "lost", "reason", "remedy", *["grid"] * bool(grid))
        rows = [{"slide_id": item.id} | {name: getattr(item, name) for name in names} for item in outcomes]
        print(json.dumps(rows, indent=2))
    else:
        print_totals(console(), outcomes, words.item)
        print_troubles(console(), outcomes, f"`wsi-features status {shlex.quote(arguments.out)} --json`", words.item)
    return int(any(outcome.state == "failed" for outcome in outcomes))
