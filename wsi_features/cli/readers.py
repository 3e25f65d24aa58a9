"""The commands that read a folder of features: status, report, view, export and forget."""

import argparse
import json
import shlex
import signal

from wsi_features.cli.options import given_options
from wsi_features.cli.progress import Display
from wsi_features.cli.text import console, counted, print_group, print_left_out, print_totals, print_troubles
from wsi_features.cohort.reader import Cohort
from wsi_features.options.declaring import build, home_expanded
from wsi_features.options.extracting import Sharing
from wsi_features.options.reading import Exporting, Reading, Serving, Showing


def open_cohort(arguments: argparse.Namespace) -> Cohort:
    return Cohort(home_expanded(arguments.out), build(Reading, given_options(arguments)), Display())


def status(arguments: argparse.Namespace) -> int:
    from wsi_features.cohort.checks.status import status

    cohort = open_cohort(arguments)
    outcomes = [outcome for results in cohort.results for outcome in status(results).values()]
    if arguments.json:
        names = ["encoder", "state", "patches", "lost", "reason", "remedy", *([] if "" in cohort.outs else ["grid"])]
        rows = [{"slide_id": item.id} | {name: getattr(item, name) for name in names} for item in outcomes]
        print("[" + ",\n ".join(map(json.dumps, rows)) + "]")
    else:
        item = cohort.results[0].words.item
        print_totals(console(), outcomes, item)
        print_troubles(console(), outcomes, f"`wsi-features status {shlex.quote(arguments.out)} --json`", item)
    return int(any(outcome.state == "failed" for outcome in outcomes))


def report(arguments: argparse.Namespace) -> int:
    from wsi_features.pages.report import write_index, write_report

    cohort = open_cohort(arguments)
    for grid in cohort.outs:
        sets = [patch_set for patch_set in cohort.patch_sets(arguments.encoder) if patch_set.grid == grid]
        for patch_set in reversed(sets):
            with Display() as display:
                path = write_report(
                    cohort, patch_set, display, is_main=patch_set is sets[0], siblings=not arguments.encoder
                )
            console().print(f"Wrote {path}, for {patch_set.name}.")
    if "" not in cohort.outs:
        console().print(f"Wrote {write_index(cohort.root)}, which links to each grid's page.")
    return 0


def view(arguments: argparse.Namespace) -> int:
    from wsi_features.pages.viewer.server import Viewer

    given = given_options(arguments)
    serving = build(Serving, given)
    viewer = Viewer(open_cohort(arguments), build(Showing, given), serving.port, serving.at)
    print(viewer.address, flush=True)
    tunnel = f"ssh -L {viewer.port}:127.0.0.1:{viewer.port} THIS_MACHINE"
    console(errors=True).print(
        f"Open that address in a browser. From another machine, first run: {tunnel}\nCtrl-C stops it."
    )
    if not serving.no_browser:
        viewer.open_browser()
    viewer.serve()
    return 128 + signal.SIGINT


def export(arguments: argparse.Namespace) -> int:
    from wsi_features.cohort.export.writer import export

    given, out = given_options(arguments), console()
    options, showing, sharing = build(Exporting, given), build(Showing, given), build(Sharing, given)
    cohort = open_cohort(arguments)
    with Display() as display:
        results = list(export(cohort, options, showing, sharing.lease_seconds, display))
    for result in results:
        slides = counted(result.exported, "slide")
        out.print(f"Exported {slides} to {result.features}. {result.to / 'dataset.csv'} lists them.")
        print_left_out(out, result.left_out, result.to / "left_out.csv")
    return int(not all(result.exported for result in results))


def forget(arguments: argparse.Namespace) -> int:
    from wsi_features.cohort.forget import forget

    result, out = forget(open_cohort(arguments), arguments.patients), console()
    for patient, slides in result.patients.items():
        out.print(f"{patient}: removed the rows of {', '.join(slides)}.")
    out.print(f"Removed {counted(len(result.removed), 'file')}:")
    for path in result.removed:
        out.print(f"  {path}")
    for path in result.edited:
        out.print(f"Took them out of {path}.")
    beyond = [(str(path), reason, "") for path, reason in result.beyond_reach.items()]
    print_group(out, "Not removed, and still holding their data", "yellow", beyond, "", limit=None)
    out.print(
        "\nAlso take them out of your own lists, or the next extract brings them back. Copies, and any model or export "
        "that this folder has no note of, are beyond its reach."
    )
    return 0
