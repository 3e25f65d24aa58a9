"""The commands for a finished folder: verify, report and export."""

import argparse
import signal
from collections.abc import Iterable
from pathlib import Path

from wsi_features.cli.text import console, counted, print_group, print_warnings, progress_bar
from wsi_features.cohort.other_results import other_results
from wsi_features.cohort.stored import Cohort, grid_folders, sole_grid
from wsi_features.cohort.verify.verdict import Verdict
from wsi_features.engine.events import label_of
from wsi_features.errors import RunError
from wsi_features.options import Runtime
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
    from wsi_features.pages.subjects import subjects_of

    cohorts = open_cohorts(arguments)
    for cohort in cohorts.values():
        for number, subject in reversed(list(enumerate(subjects_of(cohort, arguments.encoder)))):
            with progress_bar("Drawing") as advance:
                path = write_report(subject, advance, is_main=not number, siblings=not arguments.encoder)
            console().print(f"Wrote {path}, for {subject.name}.")
    if "" not in cohorts:
        console().print(f"Wrote {write_index(Path(arguments.out))}, which links to each grid's page.")
    return 0


def view(arguments: argparse.Namespace) -> int:
    from wsi_features.cohort.attention import model_folders
    from wsi_features.pages.subjects import subjects_of
    from wsi_features.pages.viewer.server import Viewer

    cohorts, out = open_cohorts(arguments), Path(arguments.out)
    subjects = {
        label_of(grid, item.name): item
        for grid, cohort in cohorts.items()
        for item in subjects_of(cohort, arguments.encoder)
    }
    viewer = Viewer(out.resolve().name, subjects, model_folders(out, arguments.model), arguments.port)
    print(viewer.address, flush=True)
    tunnel = f"ssh -L {viewer.port}:127.0.0.1:{viewer.port} THIS_MACHINE"
    console(errors=True).print(
        f"Open that address in a browser. From another machine, first run: {tunnel}\nCtrl-C stops it."
    )
    if not arguments.no_browser:
        viewer.open_browser()
    viewer.serve()
    return 128 + signal.SIGINT


def export(arguments: argparse.Namespace) -> int:
    from wsi_features.cohort.attention import model_folders
    from wsi_features.cohort.export.writer import Request, export

    if arguments.format != "patches" and (arguments.shards or arguments.image_format != "png"):
        raise RunError("--shards and --image-format are for --format patches.", "Leave them out.")
    models, chosen = model_folders(Path(arguments.out), arguments.model), []
    for grid, cohort in open_cohorts(arguments).items():
        is_only_tiled = arguments.format == "patches" and not any(cohort.out.encoders()) and other_results(cohort)
        chosen.append((grid, cohort, None if is_only_tiled else cohort.folder(arguments.encoder)))
    out, status = console(), 0
    for grid, cohort, folder in chosen:
        request = Request(
            arguments.format,
            to := arguments.to / grid,
            models,
            arguments.shards,
            arguments.image_format,
            arguments.lease_seconds or Runtime.lease_seconds,
        )
        with progress_bar("Exporting") as advance:
            result = export(cohort, folder, request, advance)
        print_warnings(console(errors=True), result.warnings)
        out.print(
            f"Exported {counted(result.exported, 'slide')} to {result.features}. {to / 'dataset.csv'} lists them."
        )
        print_group(out, f"Left out (see {to / 'left_out.csv'})", "yellow", result.left_out, "")
        status |= not result.exported
    return status
