"""The commands that read a folder of features: status, report, view, export, exclude and forget."""

import argparse
import json
import shlex
import signal

from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import build, home_expanded
from wsi_features.base.options.excluding import Excluding
from wsi_features.base.options.extracting import Sharing
from wsi_features.base.options.reading import Exporting, Reading, Serving, Showing
from wsi_features.cli.options import given_options
from wsi_features.cli.progress import Display
from wsi_features.cli.text import console, counted, print_group, print_left_out, print_totals, print_troubles
from wsi_features.engine.events import Outcome
from wsi_features.features.cohort import Cohort
from wsi_features.features.feature_sets import StoredOutput
from wsi_features.other_inputs.stored import open_stored
from wsi_features.store.exclusions import read_exclusions


def open_cohort(arguments: argparse.Namespace) -> Cohort:
    reading = build(Reading, given_options(arguments))
    keep_excluded = arguments.command in ("status", "verify")
    if keep_excluded and (reading.inside or reading.outside):
        raise RunError(
            f"{arguments.command} is about whole slides, so --inside and --outside do not apply.", "Leave them out."
        )
    return Cohort(home_expanded(arguments.out), reading, Display(), keep_excluded=keep_excluded)


def stored_outputs(cohort: Cohort) -> list[StoredOutput]:
    """Return all that `status` and `verify` look at: what was made of slides, or of another kind of input."""
    return [*cohort.results, *(open_stored(out, folder) for out, folder in cohort.other_inputs)]


def status(arguments: argparse.Namespace) -> int:
    from wsi_features.tools.status import status

    if arguments.out.lower().endswith(".toml") and not home_expanded(arguments.out).is_dir():
        from wsi_features.cli.studies import print_status

        return print_status(arguments)
    cohort = open_cohort(arguments)
    outputs = stored_outputs(cohort)
    excluded = read_exclusions(cohort.root)
    outcomes = [outcome for results in outputs for outcome in status(results).values()]
    if arguments.json:
        _print_status_json(outcomes, excluded, has_grids="" not in cohort.outs)
    else:
        item = outputs[0].words.item
        print_totals(console(), outcomes, item)
        more = f"`wsi-features status {shlex.quote(arguments.out)} --json`"
        doubts = [(outcome.id, text, "") for outcome in outcomes for text in outcome.doubts]
        print_group(console(), "Worth a look", "yellow", doubts, more)
        print_troubles(console(), outcomes, more, item)
        listed = dict.fromkeys(outcome.id for outcome in outcomes)
        _print_excluded("Excluded", {slide_id: excluded[slide_id] for slide_id in listed if slide_id in excluded})
    return int(any(outcome.state == "failed" and outcome.id not in excluded for outcome in outcomes))


def _print_status_json(outcomes: list[Outcome], excluded: dict[str, str], *, has_grids: bool) -> None:
    """Print a list with one outcome on each line."""
    names = ["encoder", "state", "patches", "lost", "reason", "remedy", "doubts", "sample_of"]
    if has_grids:
        names.append("grid")
    lines = []
    for outcome in outcomes:
        fields = {name: getattr(outcome, name) for name in names}
        lines.append(json.dumps({"slide_id": outcome.id, **fields, "excluded": excluded.get(outcome.id, "")}))
    print("[" + ",\n ".join(lines) + "]")


def exclude(arguments: argparse.Namespace) -> int:
    from wsi_features.tools.exclude import exclude

    root = home_expanded(arguments.out)
    options = build(Excluding, given_options(arguments))
    changes = exclude(root, arguments.names, options, Display())
    _print_excluded("Taken back" if options.undo else "Excluded", changes)
    if changes:
        console().print("Results that were made before are as they were. Make them again, for example with `run`.")
    else:
        console().print("Nothing has changed.")
    console().print(f"Excluded from {root}: {counted(len(read_exclusions(root)), 'slide')}.")
    return 0


def _print_excluded(title: str, reasons: dict[str, str]) -> None:
    rows = [(slide_id, reason, "") for slide_id, reason in reasons.items()]
    print_group(console(), title, "yellow", rows, "`status --json`")


def report(arguments: argparse.Namespace) -> int:
    from wsi_features.pages.report import write_reports

    cohort = open_cohort(arguments)
    with Display() as display:
        showing = build(Showing, given_options(arguments))
        pages = list(write_reports(cohort, showing.encoder, display, showing.column))
    for path, about in pages:
        console().print(f"Wrote {path}, {about}.")
    return 0


def view(arguments: argparse.Namespace) -> int:
    from wsi_features.pages.viewer.server import Viewer

    options = given_options(arguments)
    serving = build(Serving, options)
    viewer = Viewer(open_cohort(arguments), build(Showing, options), serving.port, serving.at)
    print(viewer.address, flush=True)
    console(errors=True).print(str(viewer.columns))
    tunnel = f"ssh -L {viewer.port}:127.0.0.1:{viewer.port} THIS_MACHINE"
    console(errors=True).print(
        f"Open that address in a browser. From another machine, first run: {tunnel}\nCtrl-C stops it."
    )
    if not serving.no_browser:
        viewer.open_browser()
    viewer.serve()
    return 128 + signal.SIGINT


def export(arguments: argparse.Namespace) -> int:
    from wsi_features.tools.export.writer import export

    options = given_options(arguments)
    exporting = build(Exporting, options)
    showing = build(Showing, options)
    sharing = build(Sharing, options)
    cohort = open_cohort(arguments)
    with Display() as display:
        results = list(export(cohort, exporting, showing, sharing.lease_seconds, display))
    out = console()
    for result in results:
        slides = counted(result.exported, "slide")
        out.print(f"Exported {slides} to {result.features}. {result.to / 'dataset.csv'} lists them.")
        print_left_out(out, result.left_out, result.to / "left_out.csv")
    return int(not all(result.exported for result in results))


def forget(arguments: argparse.Namespace) -> int:
    from wsi_features.tools.forget.running import forget

    reading = build(Reading, given_options(arguments))
    result = forget(home_expanded(arguments.out), arguments.patients, reading, Display())
    out = console()
    for patient, slides in result.patients.items():
        out.print(f"{patient}: removed the rows of {', '.join(slides) or 'that patient'} from {result.root}.")
    out.print(f"Removed {counted(len(result.removed), 'file')}:")
    for path in result.removed:
        out.print(f"  {path}")
    for path in dict.fromkeys(result.edited):
        out.print(f"Took them out of {path}.")
    groups = {
        "Out of date": result.outdated,
        "Outside the folder, and still holding their data": result.elsewhere,
        "Not removed, and still holding their data": result.left,
    }
    for title, reasons in groups.items():
        rows = [(str(path), reason, "") for path, reason in reasons.items()]
        print_group(out, title, "yellow", rows, "", limit=None)
    out.print(
        "\nAlso take them out of your own lists, or the next extract brings them back. Copies, and any model or export "
        "that this folder has no note of, are beyond its reach."
    )
    return int(bool(result.left))
