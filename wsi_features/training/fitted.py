"""Which patients of a cohort a model was fitted to. They get an answer, but are no test of it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from wsi_features.engine.units import Empty
from wsi_features.errors import UnitError
from wsi_features.tables.cells import folded
from wsi_features.training.bags import SlideMoments, fingerprints_of
from wsi_features.training.cases import Cases
from wsi_features.training.trained import Trained


def fitted_by_id(trained: Trained, patient_of: Mapping[str, str]) -> set[str]:
    """Find those who have a training patient's id, or a slide with a training slide's. Only the folder knows ids."""
    patients = set(map(folded, trained.patients))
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
                found = moments.get((features, slide_id))
                if known.intersection(found.fingerprints if found else fingerprints_of(features.file(slide_id))):
                    fitted.add(patient)
    return fitted


def fitted_warnings(by_id: set[str], by_content: set[str]) -> Iterator[str]:
    marked = "They get an answer, which is marked as fitted and is not scored."
    if by_content:
        yield (
            f"{len(by_content):,} patient(s) have a slide that the model was trained on, such as {min(by_content)}. "
            f"{marked}"
        )
    if others := by_id - by_content:
        yield (
            f"{len(others):,} patient(s) have the id of one that the model was trained on, such as {min(others)}. "
            f"{marked} If they are other people who are only numbered alike, add --new-patients."
        )
