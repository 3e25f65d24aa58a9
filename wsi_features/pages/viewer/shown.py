"""What the viewer shows, kept for as long as the files behind it stay the same."""

import threading
from functools import cache, lru_cache, partial
from pathlib import Path

from wsi_features.base.errors import WsiFeaturesError, as_reportable
from wsi_features.base.options.reading import Showing
from wsi_features.evaluation.slide_answers import read_predictions
from wsi_features.features.cohort import Cohort
from wsi_features.features.feature_file import modified
from wsi_features.features.feature_sets import FeatureSet, PatchSet
from wsi_features.features.maps.colours import Palette
from wsi_features.features.pictures.feature_space import FeatureSpace
from wsi_features.features.slide import CohortSlide
from wsi_features.launch.crashes import stopped_a_worker
from wsi_features.pages.rendering import COLOURS
from wsi_features.pages.viewer.layers import SlideLayers
from wsi_features.pages.viewer.tiles import Pyramid
from wsi_features.store.index import state_of
from wsi_features.tables.disclosure import disclosure
from wsi_features.vectors.attention import model_folders, predicted_cohort

_OPEN_SLIDES = 8
_DESCRIBED_SLIDES = 2


class Shown:
    """The cohort, its predictions and the slides that are open, loaded again when their files change."""

    def __init__(self, cohort: Cohort, options: Showing) -> None:
        self._options = options
        self._lock = threading.Lock()
        self._load(cohort)

    def _load(self, cohort: Cohort) -> None:
        # What can fail comes first, so that an outage leaves the last state whole.
        sets = {patch_set.label: patch_set for patch_set in cohort.patch_sets(self._options.encoder)}
        columns = disclosure(cohort.table, self._options.column)
        self._models = model_folders(cohort.root, self._options.model)
        self.cohort = cohort
        self.sets = sets
        self.columns = columns
        self.predicted = self._predicted_slides()
        self._palette = cache(partial(Palette, colours=COLOURS))
        self._models_state = self._state_of_models()
        self.predictions = read_predictions(self._models, cohort.table.patient_of)
        self._space = cache(FeatureSpace)
        self._pyramid = lru_cache(_OPEN_SLIDES)(self._open)
        self._layers = lru_cache(_DESCRIBED_SLIDES)(self._describe)

    def _predicted_slides(self) -> dict[str, tuple[Cohort, PatchSet]]:
        """Find the slides that the cohort lacks and a --model has answered for, unless options choose the slides."""
        reading = self.cohort.options
        if reading.csv or reading.where or reading.inside or reading.outside:
            return {}
        known = set(self.cohort.all_ids)
        slides: dict[str, tuple[Cohort, PatchSet]] = {}
        for folder in self._options.model:
            cohort = predicted_cohort(folder)
            if not cohort:
                continue
            for features in cohort.whole_sets:
                more = {slide_id: (cohort, features) for slide_id in features.slide_ids if slide_id not in known}
                slides = more | slides  # the first model that has a slide keeps it
        return slides

    def cells(self, slide_id: str) -> dict[str, str]:
        """Return the slide's values in the columns that may be shown."""
        row = self.cohort.table.columns.get(slide_id, {})
        return {title: row[title] for title in self.columns.shown if title in row}

    def set_of(self, slide_id: str, usual: PatchSet) -> PatchSet:
        """Return the set that holds a slide's patches: the `usual` one, unless only a prediction's folder has it."""
        return self.predicted[slide_id][1] if slide_id in self.predicted else usual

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
        sets = [self.set_of(slide_id, patch_set) for patch_set in self.sets.values()]
        owner = next((patch_set for patch_set in sets if slide_id in patch_set.units), None)
        if owner is None:
            return "It has left the cohort."
        try:  # a failure is not kept, since the storage may come back
            return self._pyramid(owner, slide_id, _state(owner, slide_id))
        except (WsiFeaturesError, OSError) as error:
            return as_reportable(error).cause

    def layers(self, patch_set: PatchSet, slide_id: str, *, reload: bool = False) -> SlideLayers:
        if reload:
            self._layers.cache_clear()
        file = CohortSlide(patch_set, slide_id).file
        slide_state = _state(patch_set, slide_id)
        file_state = (file.modified, str(file.identity)) if file else None
        return self._layers(patch_set, slide_id, (slide_state, file_state))

    def _open(self, patch_set: PatchSet, slide_id: str, state: object) -> Pyramid | str:
        # Here and in `_describe`, `state` only serves as a part of the cache's key.
        outcome = patch_set.outcome(slide_id)
        if outcome.state == "failed" and stopped_a_worker(outcome.reason):
            return "It is not opened, since it stopped a worker."
        return Pyramid(CohortSlide(patch_set, slide_id).open())

    def _describe(self, patch_set: PatchSet, slide_id: str, state: object) -> SlideLayers:
        pyramid = self.pyramid(slide_id)
        info = pyramid.slide.info if isinstance(pyramid, Pyramid) else None
        space = self._space(patch_set) if isinstance(patch_set, FeatureSet) else None
        return SlideLayers(
            cohort=self.predicted[slide_id][0] if slide_id in self.predicted else self.cohort,
            slide=CohortSlide(patch_set, slide_id),
            info=info,
            space=space,
            models=self._models,
            predictions=self.predictions.get(slide_id, []),
            palette=self._palette(patch_set),
        )


def _state(patch_set: PatchSet, slide_id: str) -> str | None:
    slide = patch_set.entry(slide_id).slide
    paths = [patch_set.out.bag(slide_id)]
    if isinstance(slide, Path):
        paths.append(slide)
    return state_of(paths)
