"""Why a step is out of date, found by reading alone. Each command's own stamps decide."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from wsi_features.api.evaluation import why_evaluation_outdated
from wsi_features.api.prediction.running import why_prediction_outdated
from wsi_features.api.results import ignore
from wsi_features.api.studies.receipts import NOT_MADE, receipt_of
from wsi_features.api.training import why_training_outdated
from wsi_features.base.errors import UnitError
from wsi_features.base.options.declaring import build
from wsi_features.base.options.excluding import Excluding
from wsi_features.base.options.reading import Reading
from wsi_features.base.options.study_file import StudyStep
from wsi_features.encoders.vision.resolve import own_grids
from wsi_features.engine.reasons import some_of
from wsi_features.engine.units import Empty
from wsi_features.extraction.grid_plan import GridPlan
from wsi_features.extraction.selection import SlideSelection
from wsi_features.features.cohort import Cohort
from wsi_features.features.derived import stamp_of
from wsi_features.features.feature_sets import NativeFeatures, PatchSet
from wsi_features.features.tiled_slides import TiledSlides
from wsi_features.jobs.embedding import Embedding
from wsi_features.jobs.job import Job
from wsi_features.store.exclusions import read_exclusions
from wsi_features.store.files import read_json
from wsi_features.store.samples import sample_to_record
from wsi_features.store.vector_files import read_table
from wsi_features.tools.exclude import pending_changes
from wsi_features.vectors.plan import VectorPlan
from wsi_features.vectors.unit import VectorOutput


def why_outdated(step: StudyStep) -> str | None:
    """Say why a step is out of date, or return None if it is current.

    Raises RunError if it could not be run as things stand.
    """
    options: dict[str, Any] = {**step.options, "overwrite": None}
    if step.command == "train":
        return why_training_outdated(Path(options["features"]), Path(options["to"]), options)
    if step.command == "predict":
        return why_prediction_outdated(Path(options["trained"]), options["features"], Path(options["to"]), options)
    if step.command == "evaluate":
        return why_evaluation_outdated(options["tables"], Path(options["to"]), options)
    if step.command == "exclude":
        changes = pending_changes(Path(options["out"]), options["slides"], build(Excluding, options), ignore)
        return f"It is still to do for {some_of(list(changes))}." if changes else None
    if step.command == "aggregate":
        return _why_vectors_outdated(job_of(step, overwrite=None))
    if step.command in ("extract", "tile"):
        return _why_slides_outdated(job_of(step, overwrite=None))
    cohort = Cohort(Path(step.options["out"]), build(Reading, step.options))
    return receipt_of(step, cohort).why_outdated()


def job_of(step: StudyStep, **changes: object) -> Job:
    """Make the job of an extract, a tile or an aggregate. A slide whose inputs have changed is out of date."""
    if step.command == "aggregate":
        options = {"methods": "mean", **step.options, **changes}
        return Job.from_options("aggregate", **options)
    options = {"redo_changed": True, **step.options, **changes}
    return Job.from_options(**options, only_tiles=step.command == "tile")


def has_other_vectors(job: Job) -> bool:
    """Whether the job's vectors exist, but were made with other weights or settings."""
    for output in _vector_outputs(job):
        stored = read_json(output.folder.recipe_path)
        if stored is not None and stored != output.recipe:
            return True
    return False


def _why_slides_outdated(job: Job) -> str | None:
    selections = GridPlan(job.slides, job.models.encoders, ignore).selections
    if not all(selection.table.rows for selection in selections.values()):
        return NOT_MADE
    sets: list[PatchSet] = []
    if job.only_tiles:
        for name, selection in selections.items():
            # This refuses another grid than the folder's.
            selection.choose_tiling(own_grids(selection.encoders), fetch=False)
            sets.append(TiledSlides(selection.out, name))
    else:
        for output in Embedding(job, ignore).planned:
            if output.folder.stored_recipe() != output.recipe:
                return f"There are no features of {output.label} yet."
            if output.folder.keeps_pt == job.no_pt:
                return "no_pt has changed."
            if sample_to_record(output.sample, output.folder, in_use=False) != output.folder.stored_sample():
                return "sample has changed."
            features = NativeFeatures(selections[output.grid].out, output.folder, output.grid)
            features.sample = output.sample
            sets.append(features)
    reasons = []
    for patch_set in sets:
        reasons += _unfinished_slides(patch_set, selections[patch_set.grid])
    for selection in selections.values():
        reasons += _list_changes(job, selection)
    if not reasons and job.vectors.methods and not job.only_tiles:
        return _why_vectors_outdated(job)
    return " ".join(dict.fromkeys(reasons)) or None


def _list_changes(job: Job, selection: SlideSelection) -> list[str]:
    """Say in sentences how the job's list differs from the table that the folder keeps."""
    reasons = []
    rows = [entry.as_row() for entry in selection.entries]
    stored = selection.table.rows
    if any(row.path and row.slide_id in stored and stored[row.slide_id].path != row.path for row in rows):
        reasons.append("The slides have moved, and the folder must note where they lie.")
    # This changes the table in memory only.
    changes = selection.table.update(job.inputs.origin, rows, partial=job.inputs.limit is not None)
    return [*reasons, *changes.additions, *changes.corrections]


def _unfinished_slides(patch_set: PatchSet, selection: SlideSelection) -> list[str]:
    """Say in sentences how many slides are pending, and how many have failed."""
    excluded = read_exclusions(selection.out.root)  # a slide that always fails should not outdate every run
    entries = {entry.id: entry for entry in selection.share if entry.id not in excluded}
    patch_set.choose(list(entries), entries.__getitem__)
    states = Counter[str](outcome.state for outcome in patch_set.outcomes().values())
    words = {"pending": "are still to do", "failed": "have changed or failed"}
    return [f"{states[state]:,} slide(s) of {patch_set.label} {words[state]}." for state in words if states[state]]


def _vector_outputs(job: Job) -> list[VectorOutput]:
    plan = VectorPlan(job.vectors, job.runtime.device, ignore)
    return plan.outputs(job.out, job.reading, overwrite=True)


def _why_vectors_outdated(job: Job) -> str | None:
    for output in _vector_outputs(job):
        try:
            table = read_table(output.folder.table)
        except (UnitError, OSError):
            return NOT_MADE
        table_has_recipe = table.recipe | output.recipe == table.recipe
        if read_json(output.folder.recipe_path) != output.recipe or not table_has_recipe:
            return "Its weights or settings have changed."
        stored = dict(zip(table.ids, table.sources, strict=True))
        wanted = {}
        for name in output.groups:
            with suppress(UnitError, Empty):  # it cannot have a vector
                wanted[name] = stamp_of(output.files(name))
        names = output.groups if output.has_user_table else dict.fromkeys([*output.groups, *stored])
        changed = [name for name in names if stored.get(name) != wanted.get(name)]
        if changed:
            return f"The slides or features of {some_of(changed)} are new or have changed."
    return None
