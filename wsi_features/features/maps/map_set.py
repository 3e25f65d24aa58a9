"""The maps of a cohort, and their scores for its slides."""

import shlex
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from wsi_features.base.errors import RunError, UnitError
from wsi_features.features.compatibility import differences
from wsi_features.features.feature_file import FeatureFile
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.features.maps.names import one_called
from wsi_features.features.maps.patch_map import MAP_FILE, PatchMap, Scores, maps_folder, stored_map
from wsi_features.features.slide import rows_at


class BoundMap(NamedTuple):
    map: PatchMap
    features: FeatureSet  # which it is applied to

    @property
    def command(self) -> str:
        """Return the line for a shell to which `--rename OLD=NEW` can be added."""
        folder = str(self.features.out.root.absolute())
        words = ["wsi-features", "map", folder, f"--encoder={self.features.name}", f"--name={self.map.name}"]
        return shlex.join(words)


class MapSet:
    """A cohort's maps. One encoder's map serves all the encoders of its grid, since their rows line up."""

    def __init__(self, sets: Sequence[FeatureSet], patient_of: Callable[[str], str]) -> None:
        self._sets = sets
        self._patient_of = patient_of
        self._checked: set[BoundMap] = set()  # those that are known to suit their features

    @cached_property
    def maps(self) -> list[BoundMap]:
        """Read the stored maps. A trained model replaces them with those in its file."""
        maps = []
        for features in self._sets:
            for path in sorted(maps_folder(features).glob(f"*/{MAP_FILE}")):
                maps.append(BoundMap(stored_map(path.parent), features))
        return maps

    def of(self, features: FeatureSet) -> dict[str, BoundMap]:
        """Gather the maps that serve these features, by name. One that is out of date serves none."""
        return {name: bound for name, bound in self._by_name(features).items() if not bound.map.is_withdrawn}

    def _by_name(self, features: FeatureSet) -> dict[str, BoundMap]:
        """Gather the maps of the features' grid. Where names clash, that of the same encoder wins."""
        same_encoder = [bound for bound in self.maps if bound.features.label == features.label]
        same_grid = [bound for bound in self.maps if bound.features.grid == features.grid and bound.features.is_ours]
        return {bound.map.name: bound for bound in [*same_grid, *same_encoder]}

    def find(self, features: FeatureSet, text: str) -> tuple[BoundMap, int] | None:
        """Look up MAP:CLASS. Return None if no map has that name."""
        name, colon, wanted = text.partition(":")
        maps = self._by_name(features)
        map_name = one_called(name, maps) if colon else None
        if map_name is None:
            return None
        bound = maps[map_name]
        bound.map.require_current()
        return bound, bound.map.class_called(wanted)

    def scores(self, bound: BoundMap, slide_id: str, file: FeatureFile) -> Scores:
        """Score the rows of `file`, which may be another encoder's, or only some of the slide's."""
        map_input = bound.features.file(slide_id)
        self._require_same_features(bound)
        fit = bound.map.fit_for(slide_id, self._patient_of(slide_id)) or bound.map.fit_for_content(map_input)
        scores = bound.map.scores(map_input, fit)
        is_same_file = file.source.path == map_input.path
        rows = file.rows_of_source if is_same_file else rows_at(map_input.coords(), file.coords())
        if rows is None:
            return scores
        if np.any(rows < 0):
            raise UnitError(f"Its rows do not line up with those of {bound.features.label}.", "Extract both again.")
        return Scores(scores.classes, scores.probabilities[rows], scores.labels[rows])

    def _require_same_features(self, bound: BoundMap) -> None:
        if bound in self._checked:
            return
        changes, _ = differences(bound.map.about["features"], bound.features)
        if changes:
            raise RunError(f"The map {bound.map.name} was made for other features: {changes[0]}.", "Make it again.")
        self._checked.add(bound)
