"""The commands for a finished folder: verify, report and export."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from wsi_features.cli.text import console, counted, print_group, print_warnings, progress_bar
from wsi_features.cohort.other_results import other_results
from wsi_features.cohort.stored import Cohort, grid_folders, sole_grid
from wsi_features.cohort.verify.verdict import Verdict
from wsi_features.engine.events import label_of
from wsi_features.errors import RunError
from wsi_features.remote.address import Access, Address


def open_cohorts(arguments: argparse.Namespace) -> dict[str, Cohort]:
    """By the name of the grid, which is empty without --grid."""
    slides, access = getattr(arguments, "slides", None), Access(bool(getattr(arguments, "anonymous", False)))
    moved_to = (Address.parse(slides) or Path(slides)) if slides else None
    folders = grid_folders(Path(arguments.out), getattr(arguments, "encoder", None))
    cohorts = {name: Cohort(out, arguments.csv, arguments.id_column, moved_to, access) for name, out in folders.items()}
    print_warnings(console(errors=True), dict.fromkeys(text for item in cohorts.values() for text in item.warnings))
    return cohorts


def verify(arguments: argparse.Namespace) -> int:
    if arguments.recompute < 0:
        raise RunError(f"--recompute {arguments.recompute} is out of range.", "Give the number of patches a slide.")
    cohorts = open_cohorts(arguments)
    if arguments.against:
        sole_grid(Path(arguments.out), arguments.encoder)
    return max(_verify(arguments, grid, cohort) for grid, cohort in cohorts.items())


def _verify(arguments: argparse.Namespace, grid: str, cohort: Cohort) -> int:
    from wsi_features.cohort.vectors.reading import verify_vectors
    from wsi_features.cohort.verify.others import verify_results
    from wsi_features.cohort.verify.slides import Verifier, VerifyOptions

    faulty = False
    if others := other_results(cohort):
        if arguments.recompute or arguments.against:
            raise RunError("--recompute and --against are for the features of slides.", "Leave them out.")
        if not (chosen := [results for results in others if arguments.encoder in (None, results.name)]):
            raise RunError(f"{arguments.out} holds no results of {arguments.encoder}.", "Check --encoder.")
        for results in chosen:
            noun = results.words.unit or results.words.item
            faulty |= _print_faults(
                _gather(label_of(grid, results.name), noun, verify_results(results), len(results.units))
            )
        return int(faulty)
    only_one = arguments.encoder or arguments.against or arguments.weights
    options = VerifyOptions(arguments.recompute, arguments.against, arguments.weights, arguments.trust_remote_code)
    for folder in [cohort.folder(arguments.encoder)] if only_one else cohort.encoder_folders():
        verifier = Verifier(cohort, folder, options)
        verdicts = _gather(label_of(grid, folder.name), "slide", verifier, len(verifier.slide_ids))
        if options.recompute:
            faulty |= not _print_distances("Embedded again", [item.recomputed for item in verdicts])
        if options.against:
            faulty |= not _print_distances(f"Compared with {options.against}", [item.against for item in verdicts])
        faulty |= _print_faults(verdicts)
        for vectors in folder.all_vectors():
            faulty |= _print_faults(
                _gather(label_of(grid, vectors.name), "vector", verify_vectors(cohort, folder, vectors), len(verdicts))
            )
    return int(faulty)


def _gather(name: str, noun: str, coming: Iterable[Verdict], total: int) -> list[Verdict]:
    verdicts = []
    with progress_bar(f"Verifying {name}") as advance:
        for verdict in coming:
            verdicts.append(verdict)
            advance(len(verdicts), total)
    faults = sum(bool(item.fault) for item in verdicts)
    console().print(f"{name}: {counted(len(verdicts), noun)}, {counted(faults, 'fault')}", style="bold")
    return verdicts


def _print_distances(title: str, distances: list[float | None]) -> bool:
    """Says whether there were any."""
    if found := [distance for distance in distances if distance is not None]:
        console().print(f"{title}: {counted(len(found), 'slide')}; the worst row differs by {max(found):.3%}.")
    else:
        console().print(f"{title}: no slide at all.", style="red")
    return bool(found)


def _print_faults(verdicts: list[Verdict]) -> bool:
    """Says whether there were any."""
    unchecked = [(item.slide_id, item.unchecked, "") for item in verdicts if item.unchecked]
    doubts = [(item.slide_id, text, "") for item in verdicts for text in item.warnings]
    faults = [(item.slide_id, item.fault, item.remedy) for item in verdicts if item.fault]
    print_group(console(), "Not fully checked", "yellow", unchecked, "")
    print_group(console(), "Worth a look", "yellow", doubts, "", limit=None)
    print_group(console(), "Faults", "red", faults, "", limit=None)
    return bool(faults)


def report(arguments: argparse.Namespace) -> int:
    from wsi_features.pages.report import write_index, write_report

    pages = {}
    for grid, cohort in open_cohorts(arguments).items():
        folder = cohort.folder(arguments.encoder) if arguments.encoder else cohort.encoder_folders()[0]
        with progress_bar("Drawing") as advance:
            pages[grid] = write_report(cohort, folder, advance)
        console().print(f"Wrote {pages[grid]}, for {folder.name}.")
    if "" not in pages:
        console().print(f"Wrote {write_index(Path(arguments.out))}, which links to each grid's page.")
    return 0


def export(arguments: argparse.Namespace) -> int:
    from wsi_features.cohort.export.writer import export

    chosen = [(grid, cohort, cohort.folder(arguments.encoder)) for grid, cohort in open_cohorts(arguments).items()]
    out, status = console(), 0
    for grid, cohort, folder in chosen:
        to = arguments.to / grid
        with progress_bar("Exporting") as advance:
            result = export(cohort, folder, arguments.format, to, advance)
        print_warnings(console(errors=True), result.warnings)
        out.print(
            f"Exported {counted(result.exported, 'slide')} to {result.features}. Train from {to / 'dataset.csv'}."
        )
        print_group(out, f"Left out (see {to / 'left_out.csv'})", "yellow", result.left_out, "")
        status |= not result.exported
    return status
