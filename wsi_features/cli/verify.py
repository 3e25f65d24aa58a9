"""The verify command."""

import argparse
from collections.abc import Iterable

from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import build
from wsi_features.base.options.reading import Verifying
from wsi_features.cli.feature_folders import open_cohort, stored_outputs
from wsi_features.cli.options import given_options
from wsi_features.cli.progress import Display
from wsi_features.cli.text import console, counted, print_group
from wsi_features.engine.events import label_of, stepping
from wsi_features.features.cohort import Cohort
from wsi_features.features.feature_sets import FeatureSet, NativeFeatures, StoredOutput
from wsi_features.features.samples import describe_samples
from wsi_features.store.verdict import Verdict
from wsi_features.tools.verify.others import verify_results
from wsi_features.tools.verify.slides import Verifier
from wsi_features.vectors.reading import verify_vectors


def verify(arguments: argparse.Namespace) -> int:
    options = build(Verifying, given_options(arguments))
    cohort = open_cohort(arguments)
    chosen = cohort.called(stored_outputs(cohort), [arguments.encoder] if arguments.encoder else [])
    if (options.recompute or options.against) and not all(isinstance(results, NativeFeatures) for results in chosen):
        raise RunError("--recompute and --against are for our own features of slides.", "Leave them out.")
    if options.against:
        cohort.feature_set(arguments.encoder)
    if options.weights:
        cohort.one_for_each_grid(chosen)
    for results in chosen:
        results.distrust_index()
    passed = [_verify_output(cohort, results, options) for results in chosen]
    return 0 if all(passed) else 1


def _verify_output(cohort: Cohort, results: StoredOutput, options: Verifying) -> bool:
    """Verify one encoder's output and its vectors, print the findings, and say whether all passed."""
    checks = Verifier(results, options) if isinstance(results, NativeFeatures) else verify_results(results)
    verdicts = _gather(results.label, results.words.unit or results.words.item, checks, len(results.units))
    passed = []
    if options.recompute:
        distances = [verdict.recomputed for verdict in verdicts]
        passed.append(_print_distances("Embedded again", distances))
    if options.against:
        distances = [verdict.against for verdict in verdicts]
        passed.append(_print_distances(f"Compared with {options.against}", distances))
    passed.append(_print_faults(verdicts))
    if isinstance(results, FeatureSet):
        sample = describe_samples(results.files().values())
        if sample:
            console().print(sample)
        for vectors in results.folder.all_vectors():
            checks = verify_vectors(cohort, results, vectors)
            vector_verdicts = _gather(label_of(results.grid, vectors.name), "vector", checks, len(verdicts))
            passed.append(_print_faults(vector_verdicts))
    return all(passed)


def _gather(name: str, noun: str, checks: Iterable[Verdict], total: int) -> list[Verdict]:
    """Run the checks behind a bar, and print how many found a fault."""
    with Display() as display:
        verdicts = list(stepping(display, f"Verifying {name}", checks, total))
    faulty = [verdict for verdict in verdicts if verdict.fault]
    console().print(f"{name}: {counted(len(verdicts), noun)}, {counted(len(faulty), 'fault')}", style="bold")
    return verdicts


def _print_distances(title: str, distances: list[float | None]) -> bool:
    """Print the worst distance, and say whether any slide could be compared."""
    known = [distance for distance in distances if distance is not None]
    if not known:
        console().print(f"{title}: no slide at all.", style="red")
        return False
    console().print(f"{title}: {counted(len(known), 'slide')}; the worst row differs by {max(known):.3%}.")
    return True


def _print_faults(verdicts: list[Verdict]) -> bool:
    """Print the faults and doubts, and say whether all are free of faults."""
    unchecked = [(verdict.slide_id, verdict.unchecked, "") for verdict in verdicts if verdict.unchecked]
    doubts = [(verdict.slide_id, text, "") for verdict in verdicts for text in verdict.warnings]
    faults = [(verdict.slide_id, verdict.fault, verdict.remedy) for verdict in verdicts if verdict.fault]
    print_group(console(), "Not fully checked", "yellow", unchecked, "")
    print_group(console(), "Worth a look", "yellow", doubts, "")
    print_group(console(), "Faults", "red", faults, "", limit=None)
    return not faults
