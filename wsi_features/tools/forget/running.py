"""A withdrawal from start to finish: finding the patients, removing what is ours, and searching for the rest."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from wsi_features.base.errors import RunError
from wsi_features.base.options.reading import Reading
from wsi_features.engine.events import Emit
from wsi_features.features.cohort import Cohort
from wsi_features.features.derived import recorded_uses
from wsi_features.store.claims import possible_holder
from wsi_features.store.cohort_table import CohortTable, Row
from wsi_features.store.exclusions import home_of, remove_exclusions
from wsi_features.store.files import storing
from wsi_features.store.folder import OutputFolder
from wsi_features.store.gone import is_gone
from wsi_features.tables.cells import folded
from wsi_features.tools.forget import results, traces
from wsi_features.tools.forget.features import forget_features
from wsi_features.tools.forget.names import Names
from wsi_features.tools.forget.withdrawal import Withdrawal

_ELSEWHERE = "It was made from this folder, and has them. Run forget on it too, or remove it."
_SAME_SCAN = "It is another row's picture of the same scan, and may show their tissue. You can delete it."


def forget(folder_given: Path, patients: Sequence[str], options: Reading, emit: Emit) -> Withdrawal:
    """Remove the patients' files and then their rows, so that a run which is cut short can be repeated.

    An encoder's or a grid's folder stands for the whole output folder, whose bags and table it shares.
    """
    if options.inside or options.outside or options.where:
        raise RunError("forget removes whole patients, with all their slides.", "Leave out the classes and --where.")
    if not folder_given.is_dir():
        raise RunError(
            f"{folder_given} is not a folder.", "Give the folder that was extract's --out, or another tool's."
        )
    root = home_of(folder_given)
    files = list(_files_under(root))
    _require_no_run(root, files)
    folders = _result_folders(files)
    cohorts = _cohorts(root, files, options, emit)
    withdrawal = Withdrawal(_patients_called(patients, cohorts, folders, root), root)
    names = _names(withdrawal.patients, cohorts, folders)
    slides = {cohort: _slides_in(cohort, names) for cohort in cohorts}
    on_their_scans: set[str] = set()
    uses: set[Path] = set()
    for cohort in cohorts:
        on_their_scans |= _sharing_a_scan(cohort, slides[cohort])
        if slides[cohort]:
            uses.update(recorded_uses(cohort.patch_sets()))

    with storing(root):
        traces.forget_in_notes(files, names, withdrawal)
        for cohort in cohorts:
            forget_features(cohort, slides[cohort], names, withdrawal)
            for out in {OutputFolder(cohort.root), *cohort.outs.values()}:
                traces.forget_in_reports(out, names, slides[cohort], withdrawal)
                traces.forget_in_logs(out, names, withdrawal)
            withdrawal.edited.extend(remove_exclusions(cohort.root, slides[cohort]))
        traces.forget_in_cache(root, files, withdrawal)
        for folder in folders:
            theirs = results.slides_in(folder, names, is_of_this_cohort=folder in uses)
            if results.mark_of(folder) == "export.json":
                results.forget_in_export(folder, names, theirs, withdrawal)
            else:
                results.forget_in_results(folder, names, theirs, withdrawal)
        for cohort in reversed(cohorts):
            _forget_rows(cohort, slides[cohort])

    for place in sorted(uses):
        if not place.is_relative_to(root) and results.holds(place, names, names.slides):
            withdrawal.elsewhere[place] = _ELSEWHERE
    _search(root, names, on_their_scans, withdrawal)
    return withdrawal


def _result_folders(files: Sequence[Path]) -> list[Path]:
    """Find the folders of our trainings, predictions, evaluations and exports."""
    return sorted({path.parent for path in files if path.name in results.MARKS and results.mark_of(path.parent)})


def _forget_rows(cohort: Cohort, slides: Sequence[str]) -> None:
    for out in cohort.outs.values():
        table = CohortTable(out)
        if not table.rows.keys().isdisjoint(slides):
            table.forget(slides)


def _files_under(root: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        if not is_gone(error):
            raise RunError(f"Cannot look into {error.filename}: {error.strerror}.", "Make it readable.") from error

    for place, _, names in os.walk(root, onerror=refuse):
        yield from (Path(place, name) for name in names)


def _require_no_run(root: Path, files: Sequence[Path]) -> None:
    """Refuse while a run may hold a claim.

    No clock decides: a run that is paused, or whose host keeps another time, would write the patients again.
    """
    for path in files:
        holder = possible_holder(path) if path.suffix == ".lease" else None
        if holder:
            raise RunError(
                f"A run is at work in {root}, or is paused ({holder}), and could write them again.",
                f"Stop it, or let it end. If you are sure that it has ended, delete the folder {path.parent}.",
            )


def _cohorts(root: Path, files: Sequence[Path], options: Reading, emit: Emit) -> list[Cohort]:
    """Open the folder's features, and then each output folder inside it, such as that of a prediction on slides."""
    ours = {home_of(path.parents[1]) for path in files if path.parts[-2:] == ("lists", "cohort.json")}
    cohorts = []
    if not results.mark_of(root) and not results.has_several_labels(root):
        cohorts.append(Cohort(root, options, emit, keep_excluded=True))
        cohorts[0].patch_sets()  # it refuses other inputs than slides
    cohorts += [Cohort(place, Reading(), keep_excluded=True) for place in sorted(ours - {root})]
    return [cohort for cohort in cohorts if cohort.results]


def _members(cohorts: Sequence[Cohort], folders: Sequence[Path]) -> Iterator[tuple[str, str, list[str]]]:
    """Yield each slide's patient, its id, and what else the patient is called. The first cohort comes first."""
    for cohort in cohorts:
        for slide_id, called in cohort.table.identifiers().items():
            yield cohort.table.patient_of[slide_id], slide_id, list(called.values())
    for folder in folders:
        yield from ((patient, slide_id, []) for patient, slide_id in results.members_of(folder) if patient)


def _patients_called(
    names: Sequence[str], cohorts: Sequence[Cohort], folders: Sequence[Path], root: Path
) -> dict[str, list[str]]:
    """Find the patient whom each name means, with their slides. An unknown or ambiguous name is refused."""
    members = list(_members(cohorts, folders))
    owners = {slide_id: patient for patient, slide_id, _ in members if patient != slide_id}
    everyone: dict[str, dict[str, None]] = {}  # each patient's slides, in order and each once
    by_alias: dict[str, set[str]] = {}
    for patient, slide_id, aliases in members:
        if patient == slide_id and slide_id in owners and not aliases:  # this folder only did not know whose it is
            continue
        everyone.setdefault(patient, {})[slide_id] = None
        for alias in (patient, *aliases):
            by_alias.setdefault(folded(alias), set()).add(patient)
    slides_of: dict[str, list[str]] = {}
    for name in names:
        patients = {name} if name in everyone else by_alias.get(folded(name), set())
        if len(patients) > 1:
            choices = " or ".join(sorted(patients))
            raise RunError(f"{name} could be {choices}. Nothing was removed.", "Give one of those.")
        if not patients:
            owner = owners.get(name)
            remedy = f"That is a slide of {owner}; give the patient." if owner else "Check it against the list."
            raise RunError(f"{root} has no patient {name!r}. Nothing was removed.", remedy)
        (patient,) = patients
        slides_of[patient] = [slide_id for slide_id in everyone[patient] if slide_id]
    return slides_of


def _names(patients: Mapping[str, list[str]], cohorts: Sequence[Cohort], folders: Sequence[Path]) -> Names:
    """Gather all that these patients, their slides and their files are called, and what everyone else is."""
    slides = {slide_id for slide_ids in patients.values() for slide_id in slide_ids}
    theirs = set(patients)
    other_patients = set()
    other_slides = set()
    for patient, slide_id, aliases in _members(cohorts, folders):
        # A folder that did not know whose a slide is has put the slide's id for its patient.
        is_their_slide = patient in slides and not aliases and slide_id in ("", patient)
        if patient in patients:
            theirs.update(aliases)
        elif not is_their_slide:
            other_patients.update([patient, *aliases])
            other_slides.add(slide_id)
    entries = [cohort.entry(slide_id) for cohort in cohorts for slide_id in slides]
    # A microarray's file is other patients' too, so its name tells nothing of who is withdrawn.
    shared = {row.path for cohort in cohorts for row in _rows_of(cohort) if row.slide_id not in slides}
    files = [entry.slide.name for entry in entries if entry.slide and entry.as_row().path not in shared]
    return Names(theirs, slides, files, other_patients - theirs, other_slides)


def _rows_of(cohort: Cohort) -> list[Row]:
    """List the rows of the tables of all its grids."""
    return [row for table in cohort.tables.values() for row in table.rows.values()]


def _slides_in(cohort: Cohort, names: Names) -> list[str]:
    return [slide_id for slide_id, patient in cohort.table.patient_of.items() if names.is_theirs(patient, slide_id)]


def _sharing_a_scan(cohort: Cohort, slides: Sequence[str]) -> set[str]:
    """Find the other rows on the scans of these, such as a microarray's other cores."""
    rows = [row for row in _rows_of(cohort) if row.path]
    scans = {(row.path, row.scene) for row in rows if row.slide_id in slides}
    return {row.slide_id for row in rows if (row.path, row.scene) in scans} - set(slides)


def _search(root: Path, names: Names, on_their_scans: set[str], withdrawal: Withdrawal) -> None:
    """List all that is still theirs, whoever wrote it."""
    withdrawal.left = {path: reason for path, reason in withdrawal.left.items() if path.exists()}
    for path in _files_under(root):
        if path in withdrawal.left or path in withdrawal.of_others:
            continue
        reason = traces.why_still_theirs(path, root, names)
        if reason:
            withdrawal.left[path] = reason
        elif path.stem in on_their_scans and not {"overlays", "heatmaps"}.isdisjoint(path.relative_to(root).parts):
            withdrawal.left[path] = _SAME_SCAN
