"""Why a step is out of date, found by reading alone. Each command's own stamps decide."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from wsi_features.api import evaluation as evaluating
from wsi_features.api import training as study
from wsi_features.api.prediction import running as predicting
from wsi_features.api.studies.receipts import NOT_MADE, receipt_of
from wsi_features.base.errors import UnitError
from wsi_features.base.options.declaring import build
from wsi_features.base.options.excluding import Excluding
from wsi_features.base.options.reading import Reading
from wsi_features.base.options.study_file import Step
from wsi_features.encoders.vision.resolve import own_grids
from wsi_features.engine.events import Event
from wsi_features.engine.reasons import some_of
from wsi_features.engine.units import Empty
from wsi_features.extraction.grid_plan import GridPlan
from wsi_features.extraction.selection import SlideSelection
from wsi_features.features.cohort import Cohort
from wsi_features.features.derived import stamp_of
from wsi_features.features.feature_sets import OwnFeatures, PatchSet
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


def why_outdated(step: Step) -> str | None:
    """Say why, or return None if the step is current. Raises RunError if it could not be run as things stand."""
    options: dict[str, Any] = {**step.options, "overwrite": None}
    if step.command == "train":
        return study.why_training_outdated(Path(options["features"]), Path(options["to"]), options)
    if step.command == "predict":
        return predicting.why_prediction_outdated(
            Path(options["trained"]), options["features"], Path(options["to"]), options
        )
    if step.command == "evaluate":
        return evaluating.why_evaluation_outdated(options["tables"], Path(options["to"]), options)
    if step.command == "exclude":
        changes = pending_changes(Path(options["out"]), options["slides"], build(Excluding, options), _quiet)
        return f"It is still to do for {some_of(list(changes))}." if changes else None
    if step.command == "aggregate":
        return _of_vectors(job_of(step, overwrite=None))
    if step.command in ("extract", "tile"):
        return _of_slides(job_of(step, overwrite=None))
    return receipt_of(step, cohort_of(step)).why_outdated()


def job_of(step: Step, **changes: object) -> Job:
    """Make the job of an extract, a tile or an aggregate. A slide whose inputs have changed is out of date."""
    if step.command == "aggregate":
        return Job.from_options("aggregate", **{"methods": "mean"} | step.options | changes)
    return Job.from_options(**{"redo_changed": True} | step.options | changes, only_tiles=step.command == "tile")


def cohort_of(step: Step) -> Cohort:
    return Cohort(Path(step.options["out"]), build(Reading, step.options))


def has_other_vectors(job: Job) -> bool:
    """Whether the job's vectors exist, but were made with other weights or settings."""
    recipes = ((read_json(output.folder.recipe_path), output.recipe) for output in _vector_outputs(job))
    return any(stored not in (None, wanted) for stored, wanted in recipes)


def _quiet(_: Event) -> None:
    pass


def _of_slides(job: Job) -> str | None:
    selections = GridPlan(job.slides, job.models.encoders, _quiet).selections
    if not all(selection.table.rows for selection in selections.values()):
        return NOT_MADE
    sets: list[PatchSet] = []
    if job.only_tiles:
        for name, selection in selections.items():
            # This refuses another grid than the folder's.
            selection.choose_tiling(own_grids(selection.encoders), fetch=False)
            sets.append(TiledSlides(selection.out, name))
    else:
        for output in Embedding(job, _quiet).planned:
            if output.folder.stored_recipe() != output.recipe:
                return f"There are no features of {output.label} yet."
            if output.folder.keeps_pt == job.no_pt:
                return "no_pt has changed."
            if sample_to_record(output.sample, output.folder, in_use=False) != output.folder.stored_sample():
                return "sample has changed."
            features = OwnFeatures(selections[output.grid].out, output.folder, output.grid)
            features.sample = output.sample
            sets.append(features)
    reasons = [text for patch_set in sets for text in _unfinished(patch_set, selections[patch_set.grid])]
    for selection in selections.values():
        rows = [entry.as_row() for entry in selection.entries]
        stored = selection.table.rows
        if any(row.path and row.slide_id in stored and stored[row.slide_id].path != row.path for row in rows):
            reasons.append("The slides have moved, and the folder must note where they lie.")
        changes = selection.table.update(job.inputs.origin, rows, partial=job.inputs.limit is not None)
        reasons += [*changes.additions, *changes.corrections]  # the table has changed in memory only
    if not reasons and job.vectors.methods and not job.only_tiles:
        return _of_vectors(job)
    return " ".join(dict.fromkeys(reasons)) or None


def _unfinished(patch_set: PatchSet, selection: SlideSelection) -> list[str]:
    excluded = read_exclusions(selection.out.root)  # a slide that always fails should not outdate every run
    entries = {entry.id: entry for entry in selection.share if entry.id not in excluded}
    patch_set.choose(list(entries), entries.__getitem__)
    states = Counter[str](outcome.state for outcome in patch_set.outcomes().values())
    words = {"pending": "are still to do", "failed": "have changed or failed"}
    return [f"{states[state]:,} slide(s) of {patch_set.label} {words[state]}." for state in words if states[state]]


def _vector_outputs(job: Job) -> list[VectorOutput]:
    return VectorPlan(job.vectors, job.runtime.device, _quiet).outputs(job.out, job.reading, overwrite=True)


def _of_vectors(job: Job) -> str | None:
    for output in _vector_outputs(job):
        try:
            table = read_table(output.folder.table)
        except (UnitError, OSError):
            return NOT_MADE
        if read_json(output.folder.recipe_path) != output.recipe or table.recipe | output.recipe != table.recipe:
            return "Its weights or settings have changed."
        stored = dict(zip(table.ids, table.sources, strict=True))
        wanted = {}
        for name in output.groups:
            with suppress(UnitError, Empty):  # it cannot have a vector
                wanted[name] = stamp_of(output.files(name))
        names = output.groups if output.has_own_table else dict.fromkeys([*output.groups, *stored])
        if changed := [name for name in names if stored.get(name) != wanted.get(name)]:
            return f"The slides or features of {some_of(changed)} are new or have changed."
    return None
