"""The commands for a finished folder: verify, report and export."""

import argparse
from pathlib import Path

from wsi_features.cli.text import console, counted, print_group, print_warnings, progress_bar
from wsi_features.cohort.stored import Cohort
from wsi_features.errors import RunError


def open_cohort(arguments: argparse.Namespace) -> Cohort:
    cohort = Cohort(Path(arguments.out), arguments.csv, arguments.id_column, getattr(arguments, "slides", None))
    print_warnings(console(errors=True), cohort.warnings)
    return cohort


def verify(arguments: argparse.Namespace) -> int:
    from wsi_features.cohort.verify import Verifier, Wishes

    cohort, out, faulty = open_cohort(arguments), console(), False
    if arguments.recompute < 0:
        raise RunError(f"--recompute {arguments.recompute} is out of range.", "Give the number of patches a slide.")
    only_one = arguments.encoder or arguments.against or arguments.weights
    folders = [cohort.folder(arguments.encoder)] if only_one else cohort.encoder_folders()
    wishes = Wishes(arguments.recompute, arguments.against, arguments.weights, arguments.trust_remote_code)
    for folder in folders:
        verifier, verdicts = Verifier(cohort, folder, wishes), []
        with progress_bar(f"Verifying {folder.name}") as advance:
            for verdict in verifier:
                verdicts.append(verdict)
                advance(len(verdicts), len(verifier.slide_ids))
        faults = [(item.slide_id, item.fault, item.remedy) for item in verdicts if item.fault]
        unchecked = [(item.slide_id, item.unchecked, "") for item in verdicts if item.unchecked]
        out.print(f"{folder.name}: {counted(len(verdicts), 'slide')}, {counted(len(faults), 'fault')}", style="bold")
        for asked, name, words in (
            (wishes.recompute, "recomputed", "Embedded again"),
            (wishes.against, "against", f"Compared with {wishes.against}"),
        ):
            if distances := [value for item in verdicts if (value := getattr(item, name)) is not None]:
                out.print(
                    f"{words}: {counted(len(distances), 'slide')}; the worst row differs by {max(distances):.3%}."
                )
            elif asked:
                out.print(f"{words}: no slide at all.", style="red")
                faulty = True
        print_group(out, "Not fully checked", "yellow", unchecked, "")
        doubts = [(item.slide_id, text, "") for item in verdicts for text in item.warnings]
        print_group(out, "Worth a look", "yellow", doubts, "", limit=None)
        print_group(out, "Faults", "red", faults, "", limit=None)
        faulty |= bool(faults)
    return int(faulty)


def report(arguments: argparse.Namespace) -> int:
    from wsi_features.cohort.report import write_report

    cohort = open_cohort(arguments)
    folder = cohort.folder(arguments.encoder) if arguments.encoder else cohort.encoder_folders()[0]
    with progress_bar("Drawing") as advance:
        path = write_report(cohort, folder, advance)
    console().print(f"Wrote {path}, for {folder.name}.")
    return 0


def export(arguments: argparse.Namespace) -> int:
    from wsi_features.cohort.export import export

    cohort, to, out = open_cohort(arguments), arguments.to, console()
    with progress_bar("Exporting") as advance:
        result = export(cohort, cohort.folder(arguments.encoder), arguments.format, to, advance)
    print_warnings(console(errors=True), result.warnings)
    out.print(f"Exported {counted(result.exported, 'slide')} to {result.features}. Train from {to / 'dataset.csv'}.")
    print_group(out, f"Left out (see {to / 'left_out.csv'})", "yellow", result.left_out, "")
    return int(not result.exported)
