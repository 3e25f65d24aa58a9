"""Leaving slides out of every later result, and taking them back."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import home_expanded
from wsi_features.base.options.excluding import Excluding
from wsi_features.base.options.steps import is_table_name
from wsi_features.base.spelling import likely_meant
from wsi_features.engine.events import Emit, warner
from wsi_features.engine.reasons import some_of
from wsi_features.features.cohort import Cohort
from wsi_features.slides.lists.entries import read_labels
from wsi_features.slides.readers.storage.names import suffix_of
from wsi_features.store.exclusions import add_exclusions, read_exclusions, remove_exclusions
from wsi_features.tables.reading import read_table


def exclude(root: Path, names: Sequence[str], options: Excluding, emit: Emit) -> dict[str, str]:
    """Exclude slides or take them back, all or none. Return the reason for each one whose state has changed."""
    changes = pending_changes(root, names, options, emit)
    if changes and options.undo:
        remove_exclusions(root, changes)
    elif changes:
        add_exclusions(root, changes)
    return changes


def pending_changes(root: Path, names: Sequence[str], options: Excluding, emit: Emit) -> dict[str, str]:
    """Find what `exclude` would change. A name is a slide's, or that of a table of slides with their reasons."""
    if not names:
        raise RunError("No slide is named.", "Give their ids, or a table such as the report's flags.csv.")
    cohort = Cohort(root, keep_excluded=True)
    cohort.patch_sets()  # it refuses a folder of other inputs than slides
    excluded = read_exclusions(root)
    known = {*cohort.all_ids, *excluded}
    reasons: dict[str, str] = {}
    for name in names:
        if name not in known and is_table_name(name):
            reasons |= _listed(home_expanded(name), known, emit)
        else:
            reasons.setdefault(_slide_id(name, known), "")
    unknown = [name for name in reasons if name not in known]
    if unknown:
        raise RunError(f"{root} has no slide {some_of(unknown)}. Nothing was changed.", _remedy(cohort, unknown[0]))
    if options.undo:
        return {slide_id: excluded[slide_id] for slide_id in reasons if slide_id in excluded}
    reasons = {slide_id: " ".join((reason or options.reason or "").split()) for slide_id, reason in reasons.items()}
    lacking = [slide_id for slide_id, reason in reasons.items() if not reason]
    if lacking:
        raise RunError(
            f"There is no reason for {some_of(lacking)}. Nothing was changed.",
            'The methods will state it. Add, for example: --reason "out of focus"',
        )
    return {slide_id: reason for slide_id, reason in reasons.items() if excluded.get(slide_id) != reason}


def _slide_id(name: str, known: Collection[str]) -> str:
    """Take a slide's file name for its id."""
    suffix = suffix_of(name)
    if name in known or not suffix:
        return name
    stem = os.path.basename(name)[: -len(suffix)]  # noqa: PTH119
    return stem if stem in known else name


def _listed(path: Path, known: set[str], emit: Emit) -> dict[str, str]:
    rows = read_table(path, lambda _: 1)
    if len(rows) == 1 and rows[0].cells[0] == "slide_id":  # the report has flagged nothing
        return {}
    reasons = {}
    for entry in read_labels(path, None, known, warner(emit)):
        # Our own tables put an apostrophe before what a spreadsheet would run.
        slide_id = entry.id if entry.id in known else entry.id.removeprefix("'")
        cells = [cell for title, cell in entry.columns.items() if title.lower() == "reason"]
        reasons[slide_id] = cells[0] if cells else ""
    return reasons


def _remedy(cohort: Cohort, name: str) -> str:
    slides = [slide_id for slide_id, patient in cohort.table.patient_of.items() if patient == name]
    if slides:
        return f"{name} is a patient; give the slides, which are {some_of(slides)}."
    meant = likely_meant(name, cohort.all_ids)
    return f"Did you mean {meant}?" if meant else "`wsi-features status OUT --json` lists the slides."
