"""What a map's areas, a report or an export was made from, since their own files do not say."""

import os
from dataclasses import dataclass
from pathlib import Path

from wsi_features.base.options.declaring import build
from wsi_features.base.options.reading import Exporting, Showing
from wsi_features.base.options.study_file import StudyStep
from wsi_features.base.options.training import MapMaking
from wsi_features.encoders.catalogue.names import folder_name
from wsi_features.features.cohort import Cohort
from wsi_features.features.derived import stamp_of
from wsi_features.features.feature_sets import FeatureSet, PatchSet, files_of
from wsi_features.features.maps.patch_map import AREAS_FILE, MAP_FILE, maps_folder
from wsi_features.store.files import read_json, write_json
from wsi_features.store.identity import digest, whole_digest
from wsi_features.tables.disclosure import disclosure
from wsi_features.vectors.attention import model_folders

NOT_MADE = "It has not been made yet."
_FILE = ".made_from.json"
_CHANGES = {
    "options": "Its options have changed.",
    "features": "Its slides or their features have changed.",
    "columns": "A table has changed.",
    "inputs": "A drawing, a map or a model that it uses has changed.",
    "results": "Its files have been changed or removed.",
}


@dataclass(frozen=True)
class StepReceipt:
    """Digests of all that decides a step's results. It names no patient and no path, so the study may move."""

    path: Path
    made_from: dict[str, str]
    results: list[Path]
    listed: Path | None = None  # a folder of further results, which may be huge, so that only their names are noted

    def why_outdated(self) -> str | None:
        stored = read_json(self.path)
        if not isinstance(stored, dict):
            return "No run has made it yet." if any(path.exists() for path in self.results) else NOT_MADE
        for name, value in self._current_digests().items():
            if stored.get(name) != value:
                return _CHANGES[name]
        return None

    def save(self) -> None:
        write_json(self.path, self._current_digests())

    def _current_digests(self) -> dict[str, str]:
        names = self._listed_names()
        return self.made_from | {"results": digest([_contents(self.results), names])}

    def _listed_names(self) -> list[str]:
        if not self.listed:
            return []
        names = []
        for path in self.listed.rglob("*"):
            relative = path.relative_to(self.listed)
            is_hidden = any(part.startswith(".") for part in relative.parts)
            if not is_hidden:
                names.append(str(relative))
        return sorted(names)


def receipt_of(step: StudyStep, cohort: Cohort) -> StepReceipt:
    """Work out the receipt that a map, a report or an export would get if it were made now."""
    make_receipt = {"map": _of_map, "report": _of_report, "export": _of_export}[step.command]
    return make_receipt(step, cohort)


def _of_map(step: StudyStep, cohort: Cohort) -> StepReceipt:
    options = build(MapMaking, step.options)
    features = cohort.feature_set(options.encoder)
    folder = maps_folder(features) / options.name
    inputs = _maps_that_choose(cohort)
    patients = {}
    if options.source:
        inputs.append(options.source / MAP_FILE if options.source.is_dir() else options.source)
    if options.learn:
        drawings = (cohort.entry(slide_id).annotations for slide_id in features.slide_ids)
        inputs += [path for path in drawings if isinstance(path, Path)]
        patients = {slide_id: cohort.table.patient_of.get(slide_id) for slide_id in features.slide_ids}
    inputs = [path for path in inputs if path.parent != folder]
    made_from = _made_from(step, [features], patients, inputs)
    return StepReceipt(folder / _FILE, made_from, [folder / MAP_FILE, folder / AREAS_FILE])


def _of_report(step: StudyStep, cohort: Cohort) -> StepReceipt:
    encoder = build(Showing, step.options).encoder
    sets = cohort.patch_sets(encoder)
    pages = []
    for patch_set in sets:
        has_siblings = sum(other.grid == patch_set.grid for other in cohort.patch_sets()) > 1
        name = f"report-{folder_name(patch_set.name)}.html" if has_siblings else "report.html"
        pages.append(patch_set.out.root / name)
    made_from = _made_from(step, sets, _columns(cohort), _maps_that_choose(cohort))
    return StepReceipt(cohort.root / f".report{folder_name(encoder or '')}{_FILE}", made_from, pages)


def _of_export(step: StudyStep, cohort: Cohort) -> StepReceipt:
    to = build(Exporting, step.options).to
    showing = build(Showing, step.options)
    inputs = [folder / "predictions.csv" for folder in model_folders(cohort.root, showing.model).values()]
    made_from = _made_from(step, cohort.patch_sets(showing.encoder), _columns(cohort), [*inputs, *_maps(cohort)])
    return StepReceipt(to / _FILE, made_from, [to / grid / "dataset.csv" for grid in cohort.outs], listed=to)


def _made_from(
    step: StudyStep, sets: list[PatchSet] | list[FeatureSet], columns: object, inputs: list[Path]
) -> dict[str, str]:
    return {
        "options": digest({key: value for key, value in step.written.items() if key != "overwrite"}),
        "features": digest([_stamp(patch_set) for patch_set in sets]),
        "columns": digest(columns),
        "inputs": _contents(inputs),
    }


def _stamp(patch_set: PatchSet) -> object:
    outcomes = (patch_set.outcome(slide_id) for slide_id in patch_set.slide_ids)
    states = {outcome.id: [outcome.state, outcome.patches] for outcome in outcomes}
    if not isinstance(patch_set, FeatureSet):
        return [states, _contents([patch_set.out.bag(slide_id) for slide_id in patch_set.slide_ids])]
    files, _ = files_of([patch_set], patch_set.slide_ids)
    return [patch_set.label, states, stamp_of(files)]


def _columns(cohort: Cohort) -> object:
    """Collect the slides' cells, and the withheld columns, which what an earlier release made may still hold."""
    cells = {slide_id: dict(cohort.table.columns.get(slide_id, {})) for slide_id in cohort.slide_ids}
    withheld = disclosure(cohort.table).withheld
    return [cells, withheld] if withheld else cells


def _maps(cohort: Cohort) -> list[Path]:
    paths = []
    for features in cohort.whole_sets:
        paths += sorted(maps_folder(features).glob(f"*/{MAP_FILE}"))
    return paths


def _maps_that_choose(cohort: Cohort) -> list[Path]:
    """List the maps that --inside and --outside name."""
    named = {text.partition(":")[0] for text in (*cohort.options.inside, *cohort.options.outside)}
    return [path for path in _maps(cohort) if path.parent.name in named]


def _contents(paths: list[Path]) -> str:
    return digest([whole_digest(path) if os.path.isfile(path) else None for path in paths])  # noqa: PTH113
