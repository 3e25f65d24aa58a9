"""What the viewer shows, kept for as long as the files behind it stay the same."""

import re
import threading
from functools import cache, lru_cache
from pathlib import Path

from wsi_features.cohort.attention import model_folders
from wsi_features.cohort.feature_file import modified
from wsi_features.cohort.feature_sets import FeatureSet, PatchSet
from wsi_features.cohort.pictures.feature_space import FeatureSpace
from wsi_features.cohort.reader import Cohort
from wsi_features.cohort.slide import CohortSlide
from wsi_features.errors import WsiFeaturesError, as_reportable
from wsi_features.options.reading import Showing
from wsi_features.pages.viewer.layers import Palette, SlideLayers
from wsi_features.pages.viewer.predictions import read_predictions
from wsi_features.pages.viewer.tiles import Pyramid
from wsi_features.store.index import state_of

_OPEN_SLIDES, _DESCRIBED_SLIDES = 8, 2


class Shown:
    def __init__(self, cohort: Cohort, options: Showing) -> None:
        self._options = options
        self._lock = threading.Lock()
        self._palette = Palette()
        self._load(cohort)

    def _load(self, cohort: Cohort) -> None:
        self.cohort = cohort
        self.sets = {patch_set.label: patch_set for patch_set in cohort.patch_sets(self._options.encoder)}
        self._models = model_folders(cohort.root, self._options.model)
        self._models_state = self._state_of_models()
        self.predictions = read_predictions(self._models, cohort.table.patient_of)
        self._space = cache(FeatureSpace)
        self._pyramid = lru_cache(_OPEN_SLIDES)(self._open)
        self._layers = lru_cache(_DESCRIBED_SLIDES)(self._describe)

    def refresh(self) -> None:
        """Read the folder's table again if a run has changed it."""
        with self._lock:
            if not self.cohort.is_current() or self._models_state != self._state_of_models():
                self._load(Cohort(self.cohort.root, self.cohort.options))

    def _state_of_models(self) -> list[object]:
        paths = [
            *self.cohort.root.glob("*/predictions.csv"),
            *(path / "predictions.csv" for path in self._options.model),
        ]
        return [modified(path.stat()) for path in sorted(paths) if path.exists()]

    def pyramid(self, slide_id: str) -> Pyramid | str:
        """Return the open slide, or why it cannot be opened."""
        owner = next((own for own in self.sets.values() if slide_id in own.units), None)
        return self._pyramid(owner, slide_id, _state(owner, slide_id)) if owner else "It has left the cohort."

    def layers(self, patch_set: PatchSet, slide_id: str) -> SlideLayers:
        file = CohortSlide(patch_set, slide_id).file
        return self._layers(patch_set, slide_id, (_state(patch_set, slide_id), file and file.modified))

    def _open(self, patch_set: PatchSet, slide_id: str, state: object) -> Pyramid | str:
        outcome = patch_set.outcome(slide_id)
        if outcome.state == "failed" and re.search(r"crashed|hung for", outcome.reason):
            return "It is not opened, since it stopped a worker."
        try:
            return Pyramid(CohortSlide(patch_set, slide_id).open())
        except (WsiFeaturesError, OSError) as error:
            return as_reportable(error).cause

    def _describe(self, patch_set: PatchSet, slide_id: str, state: object) -> SlideLayers:
        pyramid = self.pyramid(slide_id)
        info = pyramid.slide.info if isinstance(pyramid, Pyramid) else None
        space = self._space(patch_set) if isinstance(patch_set, FeatureSet) else None
        return SlideLayers(
            cohort=self.cohort,
            slide=CohortSlide(patch_set, slide_id),
            info=info,
            space=space,
            models=self._models,
            predictions=self.predictions.get(slide_id, []),
            palette=self._palette,
        )


def _state(patch_set: PatchSet, slide_id: str) -> str | None:
    slide = patch_set.entry(slide_id).slide
    return state_of([patch_set.out.bag(slide_id), *([slide] if isinstance(slide, Path) else [])])
