"""The lines that tell the user how a study was read, who is left out, and which slides are used with a doubt."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from wsi_features.base.options.training import Design
from wsi_features.engine.events import Emit, Note
from wsi_features.features.feature_file import NativeFile
from wsi_features.features.feature_sets import describe_left_out
from wsi_features.features.samples import describe_samples
from wsi_features.tables.cells import some
from wsi_features.training.cases import Cases
from wsi_features.training.folds import Folds
from wsi_features.training.new_sites import NewSites
from wsi_features.training.site_effects import UNKNOWN
from wsi_features.training.study import Study

_MOST_DOUBTS = 8


def announce(study: Study, emit: Emit) -> None:
    """Say how the tables were read, and who is left out. The cohort has already counted the user's own criteria."""
    for line in study.summary:
        emit(Note(line))
    if study.why_no_new_sites:
        emit(Note(study.why_no_new_sites, warning=True))
    left_out = []
    for step, slides in study.cases.left_out.items():
        if step not in study.criteria:
            left_out += slides
    if left_out:
        emit(Note(describe_left_out(left_out, listed_in="left_out.csv"), warning=True))
    for text in _doubt_lines(study.cases):
        emit(Note(text, warning=True))


def _doubt_lines(cases: Cases) -> Iterator[str]:
    """Sum up the doubts that are kept with the slides' features, the most common first."""
    doubted = _slides_by_doubt(cases)
    texts = sorted(doubted, key=lambda text: (-len(doubted[text]), text))
    for text in texts[:_MOST_DOUBTS]:
        yield f"{len(doubted[text]):,} slide(s) are used with a doubt ({some(sorted(doubted[text]))}): {text}"
    others = sorted({slide_id for text in texts[_MOST_DOUBTS:] for slide_id in doubted[text]})
    if others:
        yield f"{len(others):,} slide(s) are used with other doubts ({some(others)}), which `status` lists."


def _slides_by_doubt(cases: Cases) -> dict[str, set[str]]:
    doubted: dict[str, set[str]] = defaultdict(set)
    for files in cases.files.values():
        for slide_id in cases.slide_ids:
            file = files[slide_id].source
            if not isinstance(file, NativeFile):
                continue
            for text in file.header.doubts:
                doubted[text].add(slide_id)
            if file.header.lost:
                doubted["Some of its patches could not be read, and are left out."].add(slide_id)
    return doubted


def sample_lines(cases: Cases) -> list[str]:
    texts = {features.label: describe_samples(cases.files_of(features)) for features in cases.files}
    return [f"Patches of {label}: {text}" for label, text in texts.items() if text]


def site_line(sites: Mapping[str, np.ndarray]) -> str:
    named = []
    for title, values in sites.items():
        known = len(set(values) - {UNKNOWN})
        noun = "value" if known == 1 else "values"
        blank = ", and some unknown" if UNKNOWN in values else ""
        named.append(f"{title} ({known:,} {noun}{blank})")
    return f"Site: {', '.join(named) or 'none is known to differ'}."


def new_sites_lines(new_sites: NewSites) -> list[str]:
    if not new_sites.folds:
        return []
    return [
        f"New sites: the column {new_sites.title!r} predicts the outcome, so each model is also tested with its sites "
        f"held out, in {len(new_sites.folds.names)} folds."
    ]


def fold_line(cases: Cases, folds: Folds, design: Design) -> str:
    count = f"{len(cases):,} {cases.noun}s"
    if folds.is_fixed:
        tested = len(folds.with_role("test"))
        return f"Folds: a fixed split of {count} by {design.test_on or design.fold_column}, which tests {tested:,}."
    by = design.fold_column or design.hold_out_by or "patient"
    return f"Folds: {count} in {len(folds.names)} folds, by {by}."
