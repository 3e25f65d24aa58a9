"""What a model sees: the patches that speak most for each answer, and where on a map its evidence lies."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from wsi_features.base.errors import RunError, UnitError, WsiFeaturesError
from wsi_features.engine.units import Empty
from wsi_features.evaluation.evidence import EvidenceShares, evidence_shares, highest_first, sums_by_class
from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.scored import ModelResult
from wsi_features.features.maps.map_set import BoundMap, MapSet
from wsi_features.features.pictures.drawing import patch_picture
from wsi_features.features.slide import CohortSlide
from wsi_features.pages.rendering import data_address
from wsi_features.pages.results import explaining
from wsi_features.pages.results.explaining import PATCH_SIDE
from wsi_features.pages.results.misses import image_model, viewer_arguments
from wsi_features.pages.results.paths import without_paths
from wsi_features.training.predictions import ModelPredictions
from wsi_features.training.study import Study

PATCHES = 12  # for each answer
_MAPPED_BYTES = 2 << 30  # a map reads the features again, so of a larger cohort it takes a sample
_FEWEST_MAPPED = 100  # patients in that sample
_MOST_TRIED = 3 * PATCHES  # cases, for each answer


class _Answer(NamedTuple):
    """A class, or an end of the scale of a number or a risk."""

    name: str
    column: int  # of the model's outputs
    sign: int = 1


class _Candidate(NamedTuple):
    evidence: float
    slide_id: str
    row: int


def gallery_of(result: Evaluation, models: Sequence[ModelResult]) -> dict[str, Any] | None:
    """Explain the first of these models that gives evidence for each patch."""
    for model in models:
        source = image_model(result, model)
        if not (result.study and source and source.bags):
            continue
        gallery = _Gallery(result.study, source).for_page()
        if gallery:
            return gallery
    return None


def gallery_methods(gallery: dict[str, Any] | None) -> list[str]:
    """Give the paragraph on what the gallery shows, or none if it shows nothing."""
    if not gallery:
        return []
    sentences = []
    if any(gallery["patches"]):
        sentences.append(
            f"For each answer, the patch with the most evidence was shown from up to {PATCHES} held-out patients, "
            "those with the highest scores in their folds; where they were few, two patches were."
        )
    if gallery["maps"]:
        sample = "a random sample of " if gallery["is_sampled"] else ""
        sentences.append(
            f"In {sample}the held-out patients, the positive evidence "
            "was summed over the patches of each class of a map, divided by the patient's number of patches, and "
            "summed over the patients."
        )
    if not sentences:
        return []
    first = f'A patch\'s evidence was the output of "{gallery["name"]}" for that patch alone, minus a neutral output.'
    return [" ".join([first, *sentences])]


class _Gallery:
    """One model of the image, on the patients that it was not fitted to, in the first repeat."""

    def __init__(self, study: Study, model: ModelPredictions) -> None:
        assert model.bags
        self._study = study
        self._model = model
        self._features = model.bags.features
        self._files = model.bags.files
        self._patients = self._study.cases.patients
        patient_of = self._study.cases.patient_of
        self._map_set = MapSet(study.all_features, lambda slide_id: patient_of.get(slide_id, slide_id))
        self._evidence = cache(self._read_evidence)
        is_held_out = np.isfinite(model.predictions[0]).all(axis=1)
        if model.fitted is not None:
            is_held_out &= ~model.fitted
        self._cases = np.flatnonzero(is_held_out)
        self._answers = [_Answer(name, column) for column, name in enumerate(self._study.target.classes)]
        if not self._answers:
            amount = explaining.amount_of(self._study)
            self._answers = [_Answer(f"a higher {amount}", 0), _Answer(f"a lower {amount}", 0, -1)]

    def for_page(self) -> dict[str, Any] | None:
        """Return None if the model gives patches no evidence, or if there are no patients to compare."""
        patients = sorted(set(self._patients[self._cases]))
        if len(patients) < 2:
            return None
        first_case = int(self._cases[0])
        first_slide = self._study.cases.slides[first_case][0]
        if self._evidence(first_case, first_slide) is None:
            return None
        mapped = self._patients_to_map(patients)
        page: dict[str, Any] = {
            "patients": len(patients),
            "is_sampled": len(mapped) < len(patients),
            "name": self._model.name,
            "answers": [answer.name for answer in self._answers],
            "patches": [self._best_patches(answer) for answer in self._answers],
            "has_slides": any(self._has_pixels(slide_id) for slide_id in self._study.cases.slide_ids),
            "maps": [],
            "problems": [],
        }
        try:
            maps = self._map_set.of(self._features)
        except RunError as error:
            return page | {"problems": [without_paths(f"The maps cannot be read. {error.cause}")]}
        for name, bound in maps.items():
            try:
                page["maps"].append((bound.map, self._shares(bound, mapped)))
            except RunError as error:
                page["problems"].append(without_paths(f"The map {name} is left out. {error.cause}"))
        return page

    def _read_evidence(self, case: int, slide_id: str) -> np.ndarray | None:
        """Return the evidence by patch and answer."""
        evidence = explaining.patch_values(self._study, self._model, case, slide_id).get("evidence")
        if evidence is None:
            return None
        return np.column_stack([answer.sign * evidence[:, answer.column] for answer in self._answers])

    def _has_pixels(self, slide_id: str) -> bool:
        entry = self._features.entry(slide_id)
        return bool(entry.tiles or (entry.slide and self._files[slide_id].has_coords))

    def _best_patches(self, answer: _Answer) -> list[dict[str, Any]]:
        """Take a patch from each of the patients who were rated highest, or two where there are few of them."""
        cases = self._highest_cases(answer)
        per_patient = 2 if len(set(self._patients[cases])) <= PATCHES // 2 else 1
        shown_patients: set[str] = set()
        shown = []
        for case in cases[:_MOST_TRIED]:
            patient = self._patients[case]
            if patient in shown_patients or len(shown_patients) == PATCHES:
                continue
            for patch in self._strongest(case, answer, per_patient):
                picture = self._picture(case, patch)
                if picture:
                    shown.append(picture)
                    shown_patients.add(patient)
        return shown

    def _highest_cases(self, answer: _Answer) -> list[int]:
        """List the top half of the cases, or of three answers the top third, as far as their slides are at hand."""
        scores = answer.sign * self._model.predictions[0, self._cases, answer.column]
        ordered = self._cases[highest_first(scores, self._study.fold_numbers[0, self._cases])]
        count = max(len(ordered) // len(self._answers), 1)
        top = ordered[:count].tolist()
        if self._study.target.classes:  # a cohort may have few of a class, or none
            calls = self._model.calls(self._study.target)[0]
            top = [case for case in top if calls[case] == answer.column]
        return [case for case in top if not self._model.is_unlike(case) and self._slides_with_pixels(case)]

    def _slides_with_pixels(self, case: int) -> list[str]:
        return [slide_id for slide_id in self._study.cases.slides[case] if self._has_pixels(slide_id)]

    def _strongest(self, case: int, answer: _Answer, count: int) -> list[_Candidate]:
        """Find that many of a case's patches with the most evidence for an answer."""
        candidates = []
        for slide_id in self._slides_with_pixels(case):
            evidence = self._evidence(case, slide_id)
            if evidence is not None:
                values = evidence[:, self._answers.index(answer)]
                rows = np.argsort(-values, kind="stable")[:count].tolist()
                candidates += [_Candidate(float(values[row]), slide_id, row) for row in rows if values[row] > 0]
        return sorted(candidates, reverse=True)[:count]

    def _picture(self, case: int, patch: _Candidate) -> dict[str, Any] | None:
        slide = CohortSlide(self._features, patch.slide_id, self._files[patch.slide_id])
        picture = _cut_out(slide, patch.row)
        if picture is None:
            return None
        corner = slide.places[0][patch.row].tolist()
        return {
            **viewer_arguments(self._study, self._features, slide.id, corner),
            "patient": self._patients[case],
            "outcome": self._outcome(case),
            "evidence": patch.evidence,
            "address": data_address(picture),
        }

    def _outcome(self, case: int) -> str:
        target = self._study.target
        rows = np.flatnonzero(self._study.labelled == case)
        if not len(rows):
            return "no label"
        value = target.values[rows[0]]
        if target.classes:
            return f"is {target.classes[value]}"
        if target.task == "regression":
            return f"is {value:.4g}"
        outcome = "event" if target.events[rows[0]] else "censored"
        return f"{outcome} at {value:.4g}"

    def _patients_to_map(self, patients: list[str]) -> set[str]:
        """Choose all the patients, or a random sample if their features are too large to read again."""
        bags = self._model.bags
        assert bags
        total_bytes = int(bags.counts[self._cases].sum()) * bags.width * 4
        count = max(_FEWEST_MAPPED, len(patients) * _MAPPED_BYTES // total_bytes)
        shuffled = np.random.default_rng(0).permutation(patients)
        return set(shuffled[:count].tolist())

    def _shares(self, bound: BoundMap, chosen: set[str]) -> EvidenceShares:
        sums = defaultdict(list)
        for case in self._cases.tolist():
            patient = self._patients[case]
            if patient not in chosen:
                continue
            for slide_id in self._study.cases.slides[case]:
                evidence = self._evidence(case, slide_id)
                if evidence is None:
                    continue
                with suppress(Empty, UnitError):  # the map is of another encoder, which lacks this slide
                    labels = self._map_set.scores(bound, slide_id, self._files[slide_id]).labels
                    sums[patient].append(sums_by_class(labels, evidence, len(bound.map.classes)))
        if not sums:
            raise RunError("It covers none of these slides.", "Finish the features that it was made for.")
        return evidence_shares(sums)


def _cut_out(slide: CohortSlide, row: int) -> Image.Image | None:
    with suppress(OSError, WsiFeaturesError):
        if slide.entry.tiles:
            return slide.tile(row).resize((PATCH_SIDE, PATCH_SIDE))
        if slide.placed:
            with slide.open() as opened:
                return patch_picture(opened, slide.placed.coords[row], slide.placed.side, PATCH_SIDE)
    return None
