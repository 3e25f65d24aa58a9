"""Checking the features that an earlier prediction extracted, before they are used again."""

from collections.abc import Sequence
from pathlib import Path

from wsi_features.base.errors import UnitError
from wsi_features.features.cohort import Cohort
from wsi_features.features.feature_sets import files_of
from wsi_features.slides.lists.entries import Entry
from wsi_features.slides.readers.storage.files import slide_fingerprint
from wsi_features.store.cohort_table import CohortTable
from wsi_features.store.feature_files import read_header
from wsi_features.store.folder import OutputFolder
from wsi_features.training.answer_log import AnswerLog


def require_same_files(root: Path, listed: Sequence[Entry], log: AnswerLog, *, replaces: bool) -> None:
    """Keep a new slide under an old file's name from taking that slide's answer, or its patient's name and columns."""
    answered = log.by_slide
    tables = [CohortTable(out) for out in _grids(root)]
    changed = []
    for entry in listed:
        rows = [table.rows[entry.id] for table in tables if entry.id in table.rows]
        if not entry.slide or not (rows or entry.id in answered):
            continue
        stored_scene = rows[0].scene if rows else None
        try:
            fingerprint = slide_fingerprint(entry.slide, entry.scene or stored_scene)[:16]
        except (UnitError, OSError):  # extracting it will say what is wrong
            continue
        earlier = _extracted_from(root, entry.id)
        if not replaces:
            log.require_same_slides({entry.id: [fingerprint]})
        if entry.id in answered:
            earlier.update(answered[entry.id].slides[entry.id])
        if fingerprint not in earlier:
            changed.append(entry.id)
    for table in tables:
        if not table.rows.keys().isdisjoint(changed):
            table.forget(changed)


def mark_damaged(root: Path, slide_ids: Sequence[str]) -> None:
    """Have the extraction make again those features whose values are damaged, which only reading them shows."""
    if not any(any(out.encoders()) for out in _grids(root)):
        return
    for features in Cohort(root, keep_excluded=True).whole_sets:
        files, _ = files_of([features], slide_ids)
        for slide_id, (file,) in files.items():
            try:
                file.check()
                file.places()
            except UnitError as error:
                features.folder.mark_faulty(slide_id, error.cause)


def _grids(root: Path) -> list[OutputFolder]:
    out = OutputFolder(root)
    return out.grids() or [out]


def _extracted_from(root: Path, slide_id: str) -> set[str]:
    """Collect the short digests of the files that the slide's stored features were made from."""
    digests = set()
    for out in _grids(root):
        for folder in out.encoders():
            path = folder.h5(slide_id)
            header = read_header(path) if path.exists() else None
            if header:
                digests.add(header.source.get("slide", "")[:16])
    return digests
