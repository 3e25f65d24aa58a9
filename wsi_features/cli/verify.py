"""The verify command."""

import argparse
from collections.abc import Iterable

from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import build
from wsi_features.base.options.reading import Verifying
from wsi_features.cli.options import given_options
from wsi_features.cli.progress import Display
from wsi_features.cli.readers import open_cohort, stored_outputs
from wsi_features.cli.text import console, counted, print_group
from wsi_features.engine.events import label_of, stepping
from wsi_features.features.feature_sets import FeatureSet, OwnFeatures
from wsi_features.store.verdict import Verdict
from wsi_features.tools.verify.others import verify_results
from wsi_features.tools.verify.slides import Verifier
from wsi_features.vectors.reading import verify_vectors


def verify(arguments: argparse.Namespace) -> int:
    options, cohort = build(Verifying, given_options(arguments)), open_cohort(arguments)
    chosen = cohort.called(stored_outputs(cohort), [arguments.encoder] if arguments.encoder else [])
    faulty = False
    if (options.recompute or options.against) and not all(isinstance(results, OwnFeatures) for results in chosen):
        raise RunError("--recompute and --against are for our own features of slides.", "Leave them out.")
    if options.against:
        cohort.feature_set(arguments.encoder)
    if options.weights:
        cohort.one_for_each_grid(chosen)
    for results in chosen:
        results.distrust_index()
    for results in chosen:
        coming = Verifier(results, options) if isinstance(results, OwnFeatures) else verify_results(results)
        verdicts = _gather(results.label, results.words.unit or results.words.item, coming, len(results.units))
        if options.recompute:
            faulty |= not _print_distances("Embedded again", [item.recomputed for item in verdicts])
        if options.against:
            faulty |= not _print_distances(f"Compared with {options.against}", [item.against for item in verdicts])
        faulty |= _print_faults(verdicts)
        if isinstance(results, FeatureSet):
            for vectors in results.folder.all_vectors():
                coming = verify_vectors(cohort, results, vectors)
                faulty |= _print_faults(_gather(label_of(results.grid, vectors.name), "vector", coming, len(verdicts)))
    return int(faulty)


def _gather(name: str, noun: str, coming: Iterable[Verdict], total: int) -> list[Verdict]:
    with Display() as display:
        verdicts = list(stepping(display, f"Verifying {name}", coming, total))
    faults = sum(bool(item.fault) for item in verdicts)
    console().print(f"{name}: {counted(len(verdicts), noun)}, {counted(faults, 'fault')}", style="bold")
    return verdicts


def _print_distances(title: str, distances: list[float | None]) -> bool:
    """Print them, and say whether there were any."""
    if found := [distance for distance in distances if distance is not None]:
        console().print(f"{title}: {counted(len(found), 'slide')}; the worst row differs by {max(found):.3%}.")
    else:
        console().print(f"{title}: no slide at all.", style="red")
    return bool(found)


def _print_faults(verdicts: list[Verdict]) -> bool:
    """Print them, and say whether there were any."""
    unchecked = [(item.slide_id, item.unchecked, "") for item in verdicts if item.unchecked]
    doubts = [(item.slide_id, text, "") for item in verdicts for text in item.warnings]
    faults = [(item.slide_id, item.fault, item.remedy) for item in verdicts if item.fault]
    print_group(console(), "Not fully checked", "yellow", unchecked, "")
    print_group(console(), "Worth a look", "yellow", doubts, "")
    print_group(console(), "Faults", "red", faults, "", limit=None)
    return bool(faults)
