"""Which patients of a cohort a model was fitted to. They get an answer, but are no test of it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import shapely

from wsi_features.base.errors import UnitError
from wsi_features.engine.units import Empty
from wsi_features.features.feature_file import FeatureFile
from wsi_features.features.shared_tissue import Outline
from wsi_features.tables.cells import folded
from wsi_features.training.bags import FeatureBags, SlideMoments, fingerprints_of
from wsi_features.training.cases import Cases
from wsi_features.training.trained import Trained

_MOST_PATCHES = 5000  # a row with more is no core, and stands for its whole file
_MOST_CORNERS = 1000


def fitted_outlines(bags: FeatureBags, slide_ids: Sequence[str]) -> dict[str, list[dict[str, Any]]]:
    """Record, by their fingerprints, the files of which a model saw only parts, such as some of an array's cores."""
    by_source = defaultdict(list)
    for slide_id in slide_ids:
        for source in bags.fingerprints[slide_id][1:]:
            by_source[source].append(slide_id)
    recorded = {}
    for source, names in by_source.items():
        entries = [bags.features.entry(name) for name in names]
        are_parts = all(entry.mask or entry.annotations or entry.bag_listed for entry in entries)
        if not are_parts and len(names) == 1:
            continue
        if any(bags.files[name].source.count > _MOST_PATCHES for name in names):
            continue
        outlines = [Outline.of_file(bags.files[name]) for name in names]
        if all(shapely.get_num_coordinates(outline.shape) <= _MOST_CORNERS for outline in outlines):
            recorded[source] = [outline.to_json() for outline in outlines]
    return recorded


def fitted_by_id(trained: Trained, patient_of: Mapping[str, str]) -> set[str]:
    """Find those who have a training patient's id, or a slide with a training slide's. Only the folder knows ids."""
    patients = {folded(name) for name in trained.patients}
    slides = {slide_id for slide_ids in trained.patients.values() for slide_id in slide_ids}
    return {name for slide_id, name in patient_of.items() if folded(name) in patients or slide_id in slides}


def fitted_by_content(trained: Trained, cases: Cases, patient_of: Mapping[str, str], moments: SlideMoments) -> set[str]:
    """Find those who have a training slide under any name, also if that slide is not among the chosen ones."""
    known = set(trained.about["fingerprints"])
    patients = set(cases.patients)
    fitted = set()
    for features in cases.files:
        for slide_id, patient in patient_of.items():
            if patient not in patients or patient in fitted:
                continue
            with suppress(UnitError, Empty):  # a slide that was not chosen may have no features
                read = moments.get((features, slide_id))
                of_values, *of_source = read.fingerprints if read else fingerprints_of(features.file(slide_id))
                has_known_file = not known.isdisjoint(of_source)
                if of_values in known or (has_known_file and _was_seen(trained, of_source[0], features.file(slide_id))):
                    fitted.add(patient)
    return fitted


def _was_seen(trained: Trained, source: str, file: FeatureFile) -> bool:
    """Say whether a row of one of the training's files shares tissue with a row that was trained on."""
    parts = trained.about.get("outlines", {}).get(source)
    if not parts:
        return True
    outline = Outline.of_file(file)
    return any(outline.shares_tissue(Outline.from_json(part)) for part in parts)


def fitted_warnings(by_id: set[str], by_content: set[str]) -> Iterator[str]:
    marked = "They get an answer, which is marked as fitted and is not scored."
    if by_content:
        yield (
            f"{len(by_content):,} patient(s) have a slide that the model was trained on, such as {min(by_content)}. "
            f"{marked}"
        )
    others = by_id - by_content
    if others:
        yield (
            f"{len(others):,} patient(s) have the id of one that the model was trained on, such as {min(others)}. "
            f"{marked} If they are other people who are only numbered alike, add --new-patients."
        )
