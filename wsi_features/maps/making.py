"""The command `map`: making or keeping a map, and measuring every slide with it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from wsi_features.base.cores import usable_cores
from wsi_features.base.errors import NeedsOverwrite, RunError, UnitError
from wsi_features.base.options.training import MapMaking
from wsi_features.encoders.catalogue.names import folder_name
from wsi_features.engine.events import Emit, LeftOut, Note, stepping, warner
from wsi_features.engine.units import Empty
from wsi_features.features.cohort import Cohort
from wsi_features.features.compatibility import match_features, record_of
from wsi_features.features.feature_sets import FeatureSet, describe_left_out
from wsi_features.features.maps.areas import Areas, areas_of, summed
from wsi_features.features.maps.map_set import BoundMap
from wsi_features.features.maps.names import one_called, twins_of
from wsi_features.features.maps.patch_map import (
    AREAS_FILE,
    HELD_OUT_FILE,
    LEFT_OUT_FILE,
    MAP_FILE,
    PatchMap,
    maps_folder,
    read_map,
    stored_map,
)
from wsi_features.features.slide import CohortSlide
from wsi_features.maps.from_clusters import cluster
from wsi_features.maps.from_drawings import is_drawn, learn
from wsi_features.maps.layer import Layer
from wsi_features.maps.typical_patches import typical_patches
from wsi_features.store.exclusions import read_exclusions
from wsi_features.store.files import publish, read_json, storing
from wsi_features.store.gone import clear_away, remove
from wsi_features.store.sole_writer import sole_writer
from wsi_features.store.spreadsheet import write_table
from wsi_features.tables.cells import folded

_LONGEST_NAME = 100
_MOST_THREADS = 4
_TYPICAL_FILE = "typical.png"


@dataclass(frozen=True)
class Mapped:
    """A map, and what it measured on the slides."""

    map: PatchMap
    folder: Path
    features: FeatureSet
    areas: list[Areas]  # of each slide that was measured
    left_out: list[LeftOut]

    @property
    def total(self) -> Areas:
        return summed(self.areas, len(self.map.classes))


def make_map(cohort: Cohort, options: MapMaking, emit: Emit) -> Mapped:
    features = cohort.feature_set(options.encoder)
    features.require_pooled()
    if not options.name or folder_name(options.name) != options.name or len(options.name) > _LONGEST_NAME:
        raise RunError(f"--name cannot be {options.name!r}.", "Use a few letters, digits, _ and -.")
    _require_no_twin(cohort, features, options.name)
    folder = maps_folder(features) / options.name
    is_ours = (folder / MAP_FILE).exists() or (folder / HELD_OUT_FILE).exists()
    if not is_ours and any(folder.glob("[!.]*")):
        raise RunError(f"{folder} holds other files, which this could replace.", "Give another --name.")
    with sole_writer(folder):
        stored = None
        if (folder / MAP_FILE).exists() and not options.overwrite:
            stored = stored_map(folder)
        patch_map = _made(cohort, features, options, stored, emit)
        patch_map = _renamed(patch_map, options.rename)
        _require_distinct_classes(patch_map, stored)
        result = Mapped(patch_map, folder, features, [], [])
        staging = folder / ".work" / "new"
        clear_away(staging)
        try:
            _write(cohort, features, result, staging, emit)
            _move_in(staging, folder)
        finally:
            clear_away(staging)
    if result.left_out:
        warner(emit)(describe_left_out(result.left_out, listed_in=str(folder / LEFT_OUT_FILE)))
    return result


def _write(cohort: Cohort, features: FeatureSet, result: Mapped, staging: Path, emit: Emit) -> None:
    """Measure the slides, which fills `result`, and write all of the map's files into `staging`."""
    result.map.save(staging)
    rows = list(_measured(cohort, features, result, emit))
    titles = ["slide_id", "class", "patches", "mm2", "share"]
    if result.total.is_estimated:
        titles.append("estimated")
    write_table(staging / AREAS_FILE, titles, (row[: len(titles)] for row in rows))
    features.save_index()
    left_out = [(slide.slide_id, slide.reason, slide.remedy) for slide in result.left_out]
    write_table(staging / LEFT_OUT_FILE, ["slide_id", "reason", "remedy"], left_out)
    sheet = typical_patches(features, result.map)
    if sheet:
        publish(staging / _TYPICAL_FILE, lambda file: sheet.save(file, "PNG", compress_level=1))


def _move_in(staging: Path, folder: Path) -> None:
    """Put a whole map in place. Its own file leaves first and comes last, so a kill between leaves no map at all."""
    with storing(folder):
        is_same = all(
            (folder / name).is_file() and _content(folder / name) == _content(staging / name)
            for name in (MAP_FILE, HELD_OUT_FILE)
        )
        if not is_same:
            for name in (MAP_FILE, AREAS_FILE, LEFT_OUT_FILE, _TYPICAL_FILE):
                remove(folder / name)
        for name in (HELD_OUT_FILE, AREAS_FILE, LEFT_OUT_FILE, _TYPICAL_FILE, MAP_FILE):
            if (staging / name).exists():
                (staging / name).replace(folder / name)


def _content(path: Path) -> object:
    """Read one of a map's files, so as to compare it. Equal maps need not have equal bytes."""
    if path.name == HELD_OUT_FILE:
        return read_json(path)
    with suppress(RunError):
        patch_map = read_map(path, "")
        return patch_map.about, patch_map.weights.tobytes(), patch_map.biases.tobytes()
    return None


def _require_no_twin(cohort: Cohort, features: FeatureSet, name: str) -> None:
    """Refuse another spelling of a map's name. Some file systems would take the two for one folder."""
    names = []
    for other in cohort.whole_sets:
        if other.grid == features.grid:
            names += [path.parent.name for path in maps_folder(other).glob(f"*/{MAP_FILE}")]
    if name in names:
        return
    twins = twins_of(name, names)
    if twins:
        raise RunError(
            f"There is a map called {twins[0]}, and letter case does not tell two maps apart.",
            f"Write --name {twins[0]} for that map, or give another name.",
        )


def _require_distinct_classes(patch_map: PatchMap, stored: PatchMap | None) -> None:
    for name in patch_map.classes:
        twins = twins_of(name, patch_map.classes)
        is_stored = stored is not None and name in stored.classes
        if twins and not is_stored:
            raise RunError(
                f"The classes {name!r} and {twins[0]!r} differ only in letter case or spacing, which does not count.",
                "Spell them alike with --rename to make them one class, or give one another name.",
            )


def _made(cohort: Cohort, features: FeatureSet, options: MapMaking, stored: PatchMap | None, emit: Emit) -> PatchMap:
    """Make the map that the options ask for, unless the stored one is that map. A learned one follows the drawings."""
    ways = {"learn": options.learn, "clusters": options.clusters, "text": options.text, "from": options.source}
    asked = [way for way, is_given in ways.items() if is_given]
    if len(asked) > 1 or not (asked or stored):
        raise RunError("Say how to make the map.", "Give one of --learn, --clusters K, --text PROMPT or --from FILE.")
    if options.undrawn and not options.learn:
        raise RunError("--undrawn is for --learn.", "Leave it out.")
    if options.pool and not options.learn:
        raise RunError("--pool is for --learn.", "Leave it out.")
    if options.source:
        return _imported(cohort, features, options.source, options.name, stored, emit)
    request = list(options.text) or options.clusters or options.learn
    if stored and asked and stored.about.get("request") != request:
        raise _name_taken(options.name)
    if stored and not options.learn:
        stored.require_current()
        emit(Note(f"The map {options.name} stays as it is. --overwrite makes it anew."))
        return stored
    width = _feature_width(features)
    if width is None:
        raise RunError(f"No slide has finished features of {features.label}.", "See `wsi-features status`.")
    layer = _fitted(cohort, features, options, emit)
    about = {**layer.about, "request": request, "features": record_of(features, width)}
    return PatchMap(name=options.name, about=about, weights=layer.weights, biases=layer.biases, held_out=layer.held_out)


def _fitted(cohort: Cohort, features: FeatureSet, options: MapMaking, emit: Emit) -> Layer:
    if options.text:
        from wsi_features.maps.from_text import from_text  # it imports PyTorch

        return from_text(features, options.text, options.weights)
    if options.clusters:
        return cluster(features, options.clusters)
    return learn(cohort, features, options, emit)


def _imported(
    cohort: Cohort, features: FeatureSet, source: Path, name: str, stored: PatchMap | None, emit: Emit
) -> PatchMap:
    """Take a saved map. Patients that were drawn for it are still mapped by a fit that has not seen them."""
    path = source / MAP_FILE if source.is_dir() else source
    saved = read_map(path, name)
    saved.require_current()
    if stored:
        stored.require_current()
    match_features([saved.about["features"]], [features], warner(emit), "map")
    if stored and not np.array_equal(stored.weights[0], saved.weights[0]):
        raise _name_taken(name)
    if stored and len(stored.weights) >= len(saved.weights):
        return stored
    classes = stored.about["classes"] if stored else saved.about["classes"]
    about = {**saved.about, "classes": classes, "request": None}
    if saved.is_learned and classes != saved.first_names:
        about["first_names"] = saved.first_names
    for other in maps_folder(features).glob(f"*/{MAP_FILE}"):
        with suppress(RunError):
            twin = stored_map(other.parent)
            if twin.held_out and np.array_equal(twin.weights[0], saved.weights[0]):
                return replace(twin, name=name, about=about)
    if len(saved.weights) == 1:
        return replace(saved, about=about)
    return replace(saved, about=about, held_out=_held_out_here(cohort, features, saved, path))


def _held_out_here(cohort: Cohort, features: FeatureSet, saved: PatchMap, path: Path) -> dict[str, dict[str, int]]:
    """Find this cohort's patients that a map has learned from, and the fit that has not seen each."""
    patient_of = cohort.table.patient_of
    if "drawn" in saved.about:
        files = {slide_id: CohortSlide(features.whole, slide_id).file for slide_id in features.all_ids}
        fits = {slide_id: saved.fit_for_content(file) for slide_id, file in files.items() if file}
    else:  # an earlier release knew them only by name
        held_out = read_json(path.with_name(HELD_OUT_FILE))
        if not isinstance(held_out, dict) and any(is_drawn(features, slide_id) for slide_id in features.all_ids):
            raise RunError(
                f"{path} does not say which slides it learned from, and the drawn ones here may be among them.",
                f"Copy its {HELD_OUT_FILE} beside it, or make the map again with --learn.",
            )
        named = replace(saved, held_out=held_out if isinstance(held_out, dict) else {})
        fits = {slide_id: named.fit_for(slide_id, patient_of.get(slide_id, "")) for slide_id in features.all_ids}
    slides = {slide_id: fit for slide_id, fit in fits.items() if fit}
    patients = {folded(patient_of.get(slide_id, slide_id)): fit for slide_id, fit in slides.items()}
    return {"slides": slides, "patients": patients}


def _name_taken(name: str) -> NeedsOverwrite:
    return NeedsOverwrite(
        f"There is another map called {name}.", "Give another --name, or replace it with --overwrite."
    )


def _renamed(patch_map: PatchMap, renamings: tuple[str, ...]) -> PatchMap:
    names = {}
    for text in renamings:
        old, _, new = text.partition("=")
        old = old.strip()
        new = new.strip()
        if not new:
            raise RunError(f"--rename cannot be {text!r}.", "Write OLD=NEW, as in --rename 3=stroma.")
        is_done = new in patch_map.classes and one_called(old, patch_map.classes) is None
        if not is_done:
            class_number = patch_map.class_called(old)
            names[patch_map.classes[class_number]] = new
    about = {**patch_map.about, "classes": [names.get(name, name) for name in patch_map.about["classes"]]}
    if names and patch_map.is_learned:  # so that a class keeps the colour of its drawing
        about["first_names"] = patch_map.first_names
    return replace(patch_map, about=about)


def _measured(cohort: Cohort, features: FeatureSet, result: Mapped, emit: Emit) -> Iterator[list[str]]:
    """Measure every slide that is not left out, add it to `result`, and yield its rows of areas.csv."""
    bound = BoundMap(result.map, features.whole)
    taken_out = {}
    for slide_id, reason in read_exclusions(cohort.root).items():
        taken_out[slide_id] = LeftOut(slide_id, f"Excluded: {reason}")
    for slides in cohort.left_out.values():
        taken_out |= {slide.slide_id: slide for slide in slides}

    def measure(slide_id: str) -> Areas | LeftOut:
        if slide_id in taken_out:
            return taken_out[slide_id]
        try:
            file = features.file(slide_id)
            return areas_of(CohortSlide(features, slide_id, file), cohort.map_set.scores(bound, slide_id, file))
        except Empty as error:
            return LeftOut(slide_id, str(error))
        except UnitError as error:
            return LeftOut(slide_id, error.cause, error.remedy, is_fault=True)

    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
        in_order = pool.map(measure, features.all_ids)
        measured = list(stepping(emit, "Measuring", in_order, len(features.all_ids)))
    for slide_id, areas in zip(features.all_ids, measured, strict=True):
        if isinstance(areas, LeftOut):
            result.left_out.append(areas)
            continue
        result.areas.append(areas)
        estimated = "from a sample" if areas.is_estimated else "no"
        for number, name in enumerate(result.map.classes):
            mm2 = "" if areas.mm2 is None else f"{areas.mm2[number]:.6g}"
            yield [slide_id, name, str(areas.patches[number]), mm2, f"{areas.shares[number]:.6g}", estimated]


def _feature_width(features: FeatureSet) -> int | None:
    """Give the width of the first slide's features, or None if no slide has any."""
    for slide_id in features.slide_ids:
        file = CohortSlide(features, slide_id).file
        if file:
            return file.width
    return None
